"""Makes each rank's share of a stretch once, in a file that its workers map."""

from __future__ import annotations

import contextlib
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...core.memory import release_freed
from ...plans.course import Course, Stretch, refusal
from ...plans.population import Recipe
from ...plans.position import Position
from ...plans.share import Share
from ...storage import arrayfile
from ...storage.files import digest, locked
from ...storage.scratch import Scratch
from .census import Census, Settings

# Shares kept for each rank: the current one, and the one that workers may still be finishing. In an epoch of
# several there are also the next, and the first, which the main process goes back to.
_KEPT, _KEPT_OF_SEVERAL = 2, 4


class Prepared(NamedTuple):
    """A stretch on one rank. `share` is None if it has no steps. The rank's workers may keep files in `folder`."""

    stretch: Stretch
    share: Share | None
    folder: Path


class Shares:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.scratch = settings, Scratch()
        self._censuses: dict[Recipe, Census] = {}

    @cached_property
    def recipe(self) -> Recipe:
        return self.settings.recipe()

    def census(self, recipe: Recipe | None = None) -> Census:
        """Under a state's recipe, or today's."""
        today, recipe = self.recipe, recipe or self.recipe
        if recipe not in self._censuses:
            if recipe != today and recipe.blocks > self.settings.source.extent(self.settings.request()):
                raise refusal(f"it has {recipe.blocks} blocks, which is more than there are samples")
            self._censuses[recipe] = Census(self.settings, recipe)
        return self._censuses[recipe]

    def course(self, position: Position, world_size: int, epoch_steps: int | None) -> Course:
        return self.settings.rule.course(self.census(position.recipe), world_size, epoch_steps)

    def prepare(self, position: Position, rank: int, world_size: int, epoch_steps: int | None) -> Prepared:
        """Whichever process asks first makes the plan; the others wait, and map its file."""
        root = self.scratch.folder() / f"{rank}-{world_size}"
        folder = root / digest(self.recipe, self.settings.source.shards.identity, position, epoch_steps)
        with contextlib.suppress(OSError):
            return _loaded(folder)
        # One lock for all the rank's plans, since workers on different passes remove each other's.
        with locked(root):
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "share").exists():
                stretch, share = self.course(position, world_size, epoch_steps).stretch(position, rank)
                arrayfile.save(folder / "share", stretch.plain(), {} if share is None else share.arrays())
                release_freed()
            prepared = _loaded(folder)
            kept = _KEPT if prepared.stretch.steps == prepared.stretch.length else _KEPT_OF_SEVERAL
            for old in sorted(set(root.iterdir()) - {folder}, key=_age)[kept - 1 :]:
                shutil.rmtree(old, ignore_errors=True)
        return prepared


def _loaded(folder: Path) -> Prepared:
    meta, arrays = arrayfile.load(folder / "share", verify=False)
    return Prepared(Stretch.parse(meta), Share.of(arrays) if arrays else None, folder)


def _age(folder: Path) -> Any:
    share = folder / "share"
    return -share.stat().st_mtime_ns if share.exists() else 0
