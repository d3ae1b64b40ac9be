"""Makes the plan that a rule asks for."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from ..core.checks import whole
from ..core.errors import sample_error
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes, as_sizes, describe
from ..core.step import Step
from ..plans.epoch import EpochPlan, deal
from ..plans.layout import Layout, bucket_layout, evenly
from ..plans.population import Population
from ..plans.stream import RunPlan
from .buckets.length import LengthBuckets
from .pools import Pools, make_pools
from .rule import BucketRule, HasRule, ScheduleRule, rule_of

Plan: TypeAlias = EpochPlan | RunPlan
# Is told a sample and why it fits no batch; answers as a handler does.
Refuse: TypeAlias = Callable[[int, str], bool]

REPEAT_WARNING = 0.05


def plan_epoch(
    sizes: Sizes | Iterable[Shape] | int,
    stage: HasRule,
    *,
    world_size: int = 1,
    seed: int = 0,
    epoch: int = 0,
    shards: Iterable[int] | None = None,
    shuffle: bool = True,
) -> Plan:
    """The batches of every rank for one epoch: each sample once, and as many steps on all ranks.

    `shards` gives the samples in each shard, so that each rank reads its own run of them. A schedule
    needs only the number of samples as `sizes`. A multigrid plan covers the steps to its last milestone.

    >>> import wds_stages as ws
    >>> stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2)
    >>> plan = plan_epoch(Sizes(length=[3, 4, 5, 6, 7]), stage, world_size=2)
    >>> len(plan), sum(int(plan.batch(step, rank).real.sum()) for step in (0, 1) for rank in (0, 1))
    (2, 5)
    """
    population = population_of(sizes, shards, seed, shuffle)
    return plan_population(population, stage, whole("world_size", world_size), whole("epoch", epoch, 0))


def plan_population(population: Population, stage: HasRule, world_size: int, epoch: int) -> Plan:
    rule = rule_of(stage)
    if isinstance(rule, BucketRule):
        return plan_buckets(
            population, rule, world_size, epoch, lambda row, problem: stage.handler(sample_error(row, None, problem))
        )
    if rule.continuous:
        steps = rule.run_length(None)
        return RunPlan(population, rule, world_size, first=epoch * steps, stop=(epoch + 1) * steps)
    return plan_schedule(population, rule, world_size, epoch, first_step(population, rule, world_size, epoch))


def population_of(
    sizes: Sizes | Iterable[Shape] | int, shards: Iterable[int] | None, seed: int, shuffle: bool
) -> Population:
    table = None if isinstance(sizes, (int, np.integer)) else as_sizes(sizes)
    count = whole("the number of samples", sizes if table is None else len(table))
    counts = None if shards is None else np.array([whole("a shard's count", n, 0) for n in shards], np.int64)
    if counts is not None and counts.sum() != count:
        raise ValueError(f"shards must give the samples in each shard: they sum to {counts.sum()}, not {count}")
    return Population(count, table, counts, None, whole("seed", seed, 0), shuffle)


def plan_buckets(population: Population, rule: BucketRule, world_size: int, epoch: int, refuse: Refuse) -> EpochPlan:
    sizes = population.member_sizes()
    rng = generator("plan", population.seed, epoch) if population.shuffle else None
    pools = make_pools(sizes, rule, world_size, rng or generator("plan", population.seed))
    for row, problem in sorted(pools.refused.items()):
        if not refuse(int(population.ids(np.array(row))), problem):
            pools.labels[row:] = -1
            break
    counts = pools.counts()
    if not counts.any():
        raise ValueError(f"none of the {len(sizes)} samples fits a batch; the handler was told why for each")
    costs = [rule.capacity.cost_of(shape) for shape in pools.shapes]
    layout = bucket_layout(
        counts, pools.batch_sizes, costs, world_size=world_size, sync=rule.sync, remainder=rule.remainder, rng=rng
    )
    kinds = [Step(shape, size) for shape, size in zip(pools.shapes, pools.batch_sizes)]
    plan = _fill(population, pools.labels, layout, layout.pool, kinds, rule.remainder, epoch, rng)
    if isinstance(rule.buckets, LengthBuckets) and population.sizes is not None:
        plan.by_length = rule.buckets, population.sizes.columns()[2]
    _warn_of_waste(plan, pools, counts, rule)
    return plan


def plan_schedule(population: Population, rule: ScheduleRule, world_size: int, epoch: int, first: int) -> EpochPlan:
    kinds, kind, left = _scheduled(len(population), rule, world_size, first)
    rng = generator("plan", population.seed, epoch) if population.shuffle else None
    if rng and hasattr(rule.schedule, "choices"):
        rng.shuffle(kind[: len(kind) - bool(left)])
    count = np.array([k.batch_size for k in kinds], np.int32)[kind, None].repeat(world_size, 1)
    if left:
        count[-1] = evenly(left, world_size)
    layout = Layout(np.broadcast_to(np.int32(0), count.shape), count)
    return _fill(
        population, None, layout, np.broadcast_to(kind[:, None], count.shape), kinds, rule.remainder, epoch, rng
    )


def first_step(population: Population, rule: ScheduleRule, world_size: int, epoch: int) -> int:
    """The global step at which an epoch begins."""
    if hasattr(rule.schedule, "choices"):
        return epoch and epoch * len(_scheduled(len(population), rule, world_size, 0)[1])
    first = 0
    for _ in range(epoch):
        first += len(_scheduled(len(population), rule, world_size, first)[1])
    return first


def _scheduled(count: int, rule: ScheduleRule, world_size: int, first: int) -> tuple[list[Step], Array, int]:
    """The kinds of step, the kind of each step that `count` samples take, and the samples of a short last one."""
    choices: Sequence[Step] | None = getattr(rule.schedule, "choices", None)
    if choices is not None:
        kinds = list(choices)
        rounds = count // (world_size * sum(kind.batch_size for kind in kinds)) + 1
        kind = np.tile(np.arange(len(kinds), dtype=np.int32), rounds)
    else:
        kinds, taken = [], 0
        for step in itertools.count(first):
            kinds.append(rule.step(step))
            if (taken := taken + kinds[-1].batch_size * world_size) > count:
                break
        kind = np.arange(len(kinds), dtype=np.int32)
    ends = np.cumsum(np.array([k.batch_size * world_size for k in kinds])[kind])
    full = int(ends.searchsorted(count, "right"))
    left = 0 if rule.remainder == "drop" else count - (int(ends[full - 1]) if full else 0)
    return kinds, kind[: full + bool(left)], left


class NothingLeftError(ValueError):
    """With remainder="drop", the samples fill no step."""


def _fill(
    population: Population,
    labels: Array | None,
    layout: Layout,
    kind: Array,
    kinds: list[Step],
    remainder: str,
    epoch: int,
    rng: np.random.Generator | None,
) -> EpochPlan:
    steps, world_size = layout.count.shape
    if not steps:
        raise NothingLeftError(
            f'remainder="drop" leaves nothing: {len(population)} samples fill no step on {world_size} rank(s); '
            'lower the batch size, or pass remainder="partial"'
        )
    order = population.order(world_size, rng)
    samples, starts = deal(order, labels, layout, rng, windowed=population.shards is not None)
    placed = len(order) if labels is None else int(np.count_nonzero(labels >= 0))
    return EpochPlan(
        population.ids(samples), starts, layout, kind, kinds, remainder == "pad", epoch, placed - len(samples)
    )


def _warn_of_waste(plan: EpochPlan, pools: Pools, counts: Array, rule: BucketRule) -> None:
    if rule.remainder == "drop":
        least = np.array(pools.batch_sizes) * (plan.world_size if rule.sync == "shape" else 1)
        unseen = np.flatnonzero((counts > 0) & (counts < least))
        if unseen.size:
            names = ", ".join(f"{describe(pools.shapes[p])} ({counts[p]})" for p in unseen[:10])
            warnings.warn(
                f'with remainder="drop", {counts[unseen].sum()} samples in {len(unseen)} bucket(s) are never seen, '
                f'as their buckets fill no batch or step: {names}; use fewer buckets, or remainder="partial"',
                stacklevel=4,
            )
    elif rule.sync == "shape" and (share := plan.totals().sum() / len(plan.samples) - 1) > REPEAT_WARNING:
        warnings.warn(
            f'sync="shape" on {plan.world_size} rank(s) adds {share:.1%} repeats; use sync="cost" or fewer buckets',
            stacklevel=4,
        )
