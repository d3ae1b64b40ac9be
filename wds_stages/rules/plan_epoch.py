"""A plan from sizes alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..core.checks import whole
from ..core.cost import cost_name
from ..core.errors import sample_error
from ..core.shape import Array, Shape, Sizes
from ..plans.course import Course, Refuse
from ..plans.population import Population, Shuffle
from ..plans.position import Position
from ..plans.share import PlannedBatch, Share, check_place
from .lengths import LengthRule
from .rule import HasRule, Rule, rule_of, sizes_for

# The samples' sizes; for named axes, an array for each; for a schedule, just their number.
Table: TypeAlias = Sizes | Iterable[Shape] | Mapping[str, Any] | int


class EpochPlan(Protocol):
    """`len(plan)` steps, the same on every rank."""

    def __len__(self) -> int: ...

    def batch(self, step: int, rank: int = 0) -> PlannedBatch: ...

    def share(self, rank: int) -> Share: ...

    def checksum(self) -> int: ...


def plan_epoch(
    sizes: Table,
    stage: HasRule,
    *,
    world_size: int = 1,
    seed: int = 0,
    epoch: int = 0,
    shards: Iterable[int] | None = None,
    shuffle: Shuffle = True,
) -> EpochPlan:
    """The batches of every rank for one epoch: each sample once, and as many steps on all ranks.

    `shards` gives the samples in each shard, so that each rank reads its own, unless `shuffle` is "full". A schedule
    needs only the number of samples as `sizes`. A multigrid plan covers the steps to its last milestone.

    >>> import wds_stages as ws
    >>> stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2)
    >>> plan = plan_epoch(Sizes(length=[3, 4, 5, 6, 7]), stage, world_size=2)
    >>> len(plan), sum(int(plan.batch(step, rank).real.sum()) for step in (0, 1) for rank in (0, 1))
    (2, 5)
    """
    population = population_of(sizes, stage, shards, seed, shuffle)
    return plan_population(population, stage, whole("world_size", world_size), whole("epoch", epoch, 0))


def plan_population(population: Population, stage: HasRule, world_size: int, epoch: int) -> EpochPlan:
    rule = table_rule(stage)
    blocks = _OneBlock(population, lambda row, problem: stage.handler(sample_error(row, None, problem)))
    if steps := rule.epoch_steps(None):
        return _StretchedPlan(rule.course(blocks, world_size, steps), Position(epoch), steps, world_size)
    first = rule.first_step(blocks, world_size, epoch) or 0
    return rule.plan(rule.items(population), world_size, epoch, first, blocks.refuser(0))


def table_rule(stage: HasRule) -> Rule:
    """A table of sizes stands in place of the stage's `size=`, so its heights and widths reach the user's cost."""
    rule = rule_of(stage)
    return rule.with_sides() if isinstance(rule, LengthRule) and cost_name(rule.capacity.cost) is None else rule


def checked_shuffle(shuffle: object) -> Shuffle:
    if isinstance(shuffle, str) and shuffle != "full":
        raise ValueError(f'shuffle must be True, False or "full", not {shuffle!r}')
    return "full" if isinstance(shuffle, str) else bool(shuffle)


def population_of(
    sizes: Table, stage: HasRule, shards: Iterable[int] | None, seed: int, shuffle: Shuffle
) -> Population:
    table = (
        None if isinstance(sizes, (int, np.integer)) and not rule_of(stage).axes else sizes_for(rule_of(stage), sizes)
    )
    count = whole("the number of samples", sizes if table is None else len(table))
    counts = None if shards is None else np.array([whole("a shard's count", n, 0) for n in shards], np.int64)
    if counts is not None and counts.sum() != count:
        raise ValueError(f"shards must give the samples in each shard: they sum to {counts.sum()}, not {count}")
    return Population(count, table, counts, None, whole("seed", seed, 0), checked_shuffle(shuffle))


class _OneBlock:
    """A population as `Blocks`."""

    may_be_empty = in_order = False
    steady_from = 0

    def __init__(self, population: Population, refuse: Refuse) -> None:
        self._population, self._refuse = population, refuse
        self.recipe, self.seed, self.shuffle = population.recipe, population.seed, population.shuffle

    def population(self, block: int, epoch: int) -> Population:
        return self._population

    def counts(self, epoch: int) -> Array:
        return np.array([len(self._population)])

    def steps(self, world_size: int, epoch: int) -> Sequence[int]:
        raise AssertionError("a single block is planned, not counted")

    def spare(self, world_size: int, epoch: int) -> Sequence[int]:
        return [0]

    def miscounted(self, epoch: int) -> Exception:
        return AssertionError("a single block is planned, not counted")

    def refuser(self, block: int) -> Refuse:
        return self._refuse

    def skipped(self, block: int) -> int:
        return 0


@dataclass
class _StretchedPlan:
    """An epoch of an endless course, planned for one rank at a time."""

    course: Course
    start: Position
    steps: int
    world_size: int

    def __post_init__(self) -> None:
        self._shares: dict[int, Share] = {}

    def __len__(self) -> int:
        return self.steps

    def batch(self, step: int, rank: int = 0) -> PlannedBatch:
        check_place(step, rank, self.steps, self.world_size)
        return self.share(rank).batch(step)

    def share(self, rank: int) -> Share:
        if rank not in self._shares:
            parts: list[Share | None] = []
            position: Position | None = self.start
            while position is not None:
                stretch, share = self.course.stretch(position, rank)
                parts, position = [*parts, share], stretch.following
            self._shares[rank] = Share.join([part for part in parts if part is not None])
        return self._shares[rank]

    def checksum(self) -> int:
        return self.course.stretch(self.start, 0)[0].position.legs[-1].plan or 0
