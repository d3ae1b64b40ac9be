"""Makes each rank's share of an epoch once, in a file that its workers map."""

from __future__ import annotations

import contextlib
import functools
import shutil
import uuid
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from ...catalog.columns import SizeColumn
from ...catalog.shards import Corpus
from ...catalog.where import Filter
from ...core.errors import Handler, sample_error
from ...core.shape import Array
from ...media.measure import Measure
from ...plans.epoch import EpochPlan
from ...plans.population import Population
from ...plans.share import Share
from ...rules.rule import Rule
from ...storage import arrayfile
from ...storage.files import digest, locked
from .fetches import Fetches, plan_fetches
from .legs import resume
from .position import Position

# Shares kept for each rank: the current one, and the one that workers may still be finishing.
_KEPT = 2


@dataclass
class Prepared:
    """The rest of an epoch on one rank. `share` is None if there is nothing left."""

    position: Position
    done: int
    remaining: int
    dropped: int  # this and `skipped` are over all ranks
    skipped: int
    data: dict[str, Any]
    share: Share | None
    fetches: Fetches | None
    folder: Path

    @property
    def global_step(self) -> int:
        """Of the share's first batch."""
        return (self.position.first_step or 0) + self.done


class Planning:
    def __init__(
        self,
        corpus: Corpus,
        filters: tuple[Filter, ...],
        rule: Rule,
        measure: Measure | None,
        handler: Handler,
        seed: int,
        shuffle: bool,
    ) -> None:
        self.corpus, self.filters, self.rule, self.measure = corpus, filters, rule, measure
        self.handler, self.seed, self.shuffle = handler, seed, shuffle
        self._token = uuid.uuid4().hex
        self._answers: dict[int, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("population", "data")}

    @functools.cached_property
    def population(self) -> Population:
        """The samples that pass the filters and can be measured."""
        sizes = functools.cache(lambda: self.corpus.sizes(self.measure or Measure()))
        column: SizeColumn | None = sizes() if self.measure else None
        count, members, unmeasured = int(self.corpus.counts.sum()), None, []
        for each in self.filters:
            members, unjudged = each.apply(range(count) if members is None else members.tolist(), self.corpus, sizes)
            unmeasured += unjudged
        population = Population(
            count, column.sizes if column else None, self.corpus.counts, members, self.seed, self.shuffle
        )
        if column is not None:
            bad = np.array(list(column.problems), np.int64)
            unmeasured += (bad if members is None else np.intersect1d(bad, members)).tolist()
        if unmeasured:
            stop = next((at for at in sorted(unmeasured) if not self._refuse(at, sizes().problems[at])), count)
            population = population.without(np.concatenate([unmeasured, np.arange(stop, count)]))
        if not len(population):
            cause = f"; the first {sizes().problems[min(unmeasured)]}" if unmeasured else "; loosen where()"
            raise ValueError(f"none of the {count} samples is left after the filters and the handler{cause}")
        return population

    @property
    def skipped(self) -> int:
        """The samples that the handler has let go so far."""
        return len(self._answers)

    def prepare(self, position: Position, rank: int, world_size: int, steps: int | None) -> Prepared:
        """Whichever process asks first makes the plan; the others wait, and map its file."""
        root = self.corpus.scratch.folder() / f"{self._token}-{rank}-{world_size}"
        if self.measure is not None and not root.exists():
            _ = self.population  # indexes and sizes in one pass over the shards
        stamps = [(entry.url, entry.stamp) for entry in self.corpus.entries]
        folder = root / digest(stamps, position, steps)
        # One lock for all the rank's plans, since workers on different passes remove each other's.
        with locked(root):
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "share").exists():
                arrayfile.save(folder / "share", *self._plan(position, rank, world_size, steps))
            meta, arrays = arrayfile.load(folder / "share", verify=False)
            for old in sorted(set(root.iterdir()) - {folder}, key=lambda path: -path.stat().st_mtime_ns)[_KEPT - 1 :]:
                shutil.rmtree(old, ignore_errors=True)
        meta["position"] = Position.parse(meta["position"])
        return Prepared(**meta, share=_part(Share, arrays), fetches=_part(Fetches, arrays), folder=folder)

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """What a saved state must agree with. It takes a pass over the shards and samples, so it is kept."""
        members = self.population.members
        return self.corpus.identity() | {
            "samples in use": len(self.population),
            "selection": 0 if len(self.population) == self.population.count else zlib.crc32(np.asarray(members).data),
            "seed": self.seed,
            "shuffle": self.shuffle,
        }

    def _plan(self, position: Position, rank: int, world_size: int, steps: int | None) -> tuple[Any, Any]:
        resumed = resume(position, self.population, self.rule, world_size, steps, self._refuse)
        plan, arrays = resumed.plan, {}
        if plan is not None:
            share = plan.share(rank, resumed.start)
            with contextlib.closing(self.corpus.reader()) as reader:
                fetches = plan_fetches(share, reader)
            arrays = vars(share) | (vars(fetches) if fetches else {})
        meta = {
            "position": resumed.position.plain(),
            "done": resumed.done,
            "remaining": 0 if plan is None else len(plan) - resumed.start,
            "dropped": plan.dropped if isinstance(plan, EpochPlan) else 0,
            "skipped": self.skipped,
            "data": self.data,
        }
        return meta, arrays

    def _refuse(self, sample: int, problem: str) -> bool:
        """Asks the handler once for each sample, not once an epoch."""
        if sample not in self._answers:
            with contextlib.closing(self.corpus.reader()) as reader:
                self._answers[sample] = self.handler(sample_error(*reader.key_and_url(sample), problem))
        return self._answers[sample]


def _part(kind: Any, arrays: dict[str, Array]) -> Any:
    names = [field.name for field in fields(kind)]
    return kind(*(arrays[name] for name in names)) if names[0] in arrays else None
