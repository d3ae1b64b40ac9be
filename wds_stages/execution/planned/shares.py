"""Makes each rank's share of a stretch once, in a file that its workers map."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...catalog.choose.labels import with_axes
from ...core.process import release_freed
from ...plans.course import Course, Stretch, refusal
from ...plans.population import PLANNER, Recipe
from ...plans.position import Outset, Position
from ...plans.share import Share
from ...sizing.axis import Axis
from ...storage import arrayfile
from ...storage.files import digest, locked
from ...storage.scratch import Scratch
from ..generators import globals_kept
from .blocks import Settings, SourceBlocks

# Shares kept for each rank: the current one, and the one that workers may still be finishing. In an epoch of
# several there are also the next, and the first, which the main process goes back to.
_KEPT, _KEPT_OF_SEVERAL = 2, 4
_START = Position()
_LARGE = 50_000  # samples. A smaller plan frees too little to be worth the page faults that follow


class Prepared(NamedTuple):
    """A stretch on one rank. `share` is None if it has no steps. The rank's workers may keep files in `folder`."""

    stretch: Stretch
    share: Share | None
    folder: Path


class Shares:
    def __init__(self, settings: Settings, resolve: Callable[[], Axis | None]) -> None:
        """`settings` lack their axis, which `resolve` gives at first use, since that may read samples."""
        self._unresolved, self._resolve, self.rule, self.scratch = settings, resolve, settings.rule, Scratch()
        self._outset: Outset | None = None  # of a mix. The rest is for it alone
        self._blocks: dict[Recipe, SourceBlocks] = {}
        self._today: dict[tuple[int, int], Recipe] = {}

    @cached_property
    def settings(self) -> Settings:
        with globals_kept():  # it tries the user's steps on a few samples
            axis, source = self._resolve(), self._unresolved.source
        return replace(self._unresolved, axis=axis, source=with_axes(source, axis) if axis and axis.others else source)

    def blocks(self, position: Position = _START, planner: int = PLANNER) -> SourceBlocks:
        """Under a state's recipe, or that which a planner gives an epoch today."""
        recipe, outset, epoch = position.recipe, position.outset, min(position.epoch, self.settings.source.steady_from)
        if outset != self._outset:
            self._outset, self._blocks, self._today = outset, {}, {}
        if recipe is None and (recipe := self._today.get((epoch, planner))) is None:
            today = replace(self.settings, outset=outset).of_planner(planner).recipe(epoch)
            recipe = self._today[epoch, planner] = today._replace(planner=planner)
        if recipe not in self._blocks:
            blocks = SourceBlocks(replace(self.settings, outset=outset), recipe)
            if recipe.blocks > max(1, blocks.settings.source.extent(blocks.settings.request(epoch))):
                raise refusal(f"it has {recipe.blocks} blocks, which is more than there are samples")
            self._blocks[recipe] = blocks
        return self._blocks[recipe]

    def course(self, position: Position, world_size: int, epoch_steps: int | None) -> Course:
        blocks = self.blocks(position)
        return blocks.settings.rule.course(blocks, world_size, epoch_steps)

    def prepare(self, position: Position, rank: int, world_size: int, epoch_steps: int | None) -> Prepared:
        """Whichever process asks first makes the plan; the others wait, and map its file."""
        root = self.scratch.folder() / f"{rank}-{world_size}"
        folder = root / digest(
            self.blocks(position).recipe, self.settings.source.shards.identity, position, epoch_steps
        )
        with contextlib.suppress(OSError):
            return _loaded(folder)
        # One lock for all the rank's plans, since workers on different passes remove each other's.
        with locked(root):
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "share").exists():
                stretch, share = self.course(position, world_size, epoch_steps).stretch(position, rank)
                arrayfile.save(folder / "share", stretch.plain(), {} if share is None else share.arrays())
                if self.settings.source.shards.starts[-1] > _LARGE:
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
