"""How release 0.1 planned, in which its states finish their epochs."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes, Step
from ..plans.order import plain_order, ranges
from ..plans.population import Population, Recipe
from ..rules.buckets.aspect import AspectBuckets
from ..rules.buckets.assign import Assign, Assigned, by_size, outcome_of, with_refusals
from ..rules.buckets.length import LengthBuckets
from ..rules.buckets.tiers import ListedTier
from ..rules.lengths import LengthRule
from ..rules.rule import Rule
from ..rules.scheduled import EpochScheduleRule
from ..rules.shapes import ShapeRule
from .planner_2 import OldShapeRule

# A state of version 1 names no planner: it had the first, and one block.
RECIPE = Recipe(planner=1, blocks=1)
_CHUNK = 128
_GROUP = 8
# With fewer shards a rank than this, groups span ranks: otherwise a sample would meet the same few
# batch-mates in every epoch.
_OWN_SHARDS = 4


def rule_of(rule: Rule) -> Rule:
    """It passed over a subclass's `at` and, where there was a shortcut, its `assign`; and it counted no sides."""
    if isinstance(rule, LengthRule):
        return replace(rule, sided=False)
    if type(rule) is ShapeRule:
        kind = LengthRule if isinstance(rule.buckets, LengthBuckets) else _ShapeRule
        return kind(**vars(rule))
    return _ScheduleRule(**vars(rule)) if type(rule) is EpochScheduleRule else rule


def selection(population: Population) -> int:
    """Its checksum of the samples that the filters chose."""
    return zlib.crc32(population.stored(population.rows(np.arange(len(population)))).data)


class _ScheduleRule(EpochScheduleRule):
    @property
    def choices(self) -> Sequence[Step] | None:
        return getattr(self.schedule, "choices", None)


@dataclass(frozen=True)
class _ShapeRule(OldShapeRule):
    def assigned(self, sizes: Sizes, rng: np.random.Generator) -> Assigned:
        buckets = self.buckets
        if isinstance(buckets, AspectBuckets):  # of a tier's shapes with one ratio, it used only the smallest
            tiers = [ListedTier(tier.smallest) for tier in buckets._listed_tiers()]
            buckets = buckets._with(_tiers=tiers or buckets._tiers)
        if (in_bulk := getattr(buckets, "assign_all", None)) is None:
            return _fixed_draws(functools.partial(outcome_of, buckets), sizes, rng)
        return with_refusals(buckets, sizes, *in_bulk(sizes, rng))


def _fixed_draws(assign: Assign, sizes: Sizes, rng: np.random.Generator) -> Assigned:
    """Only samples of the very same size traded shapes."""
    fixed = generator("assign")
    labels = np.full(len(sizes), -1, np.int32)
    found: dict[Shape, int] = {}
    refused: dict[int, str] = {}
    for size, rows in by_size(sizes):
        before = fixed.bit_generator.state
        drawn = [assign(size, fixed)]
        while len(drawn) < len(rows) and isinstance(drawn[-1], Shape) and fixed.bit_generator.state != before:
            drawn.append(assign(size, fixed))
        if isinstance(drawn[-1], str):
            refused.update(dict.fromkeys(rows.tolist(), drawn[-1]))
        else:
            labels[rows] = rng.permutation([found.setdefault(s, len(found)) for s in drawn if isinstance(s, Shape)])
    return Assigned(labels, list(found), refused)


def reading_order(population: Population, world_size: int, rng: np.random.Generator) -> Array:
    """Shuffles the shards, cuts them into chunks of neighbours, and shuffles those within a group of shards."""
    count, shards = len(population), population.member_shards()
    if shards is None:
        return plain_order(count, rng)
    dtype = np.int32 if count < 2**31 else np.int64
    turn = rng.permutation(np.flatnonzero(shards))
    starts, counts = (np.cumsum(shards) - shards)[turn], shards[turn]
    chunk = min(_CHUNK, max(1, count // (8 * world_size)))
    # Each shard's first chunk is cut short at random, so that chunks differ between epochs.
    phase = rng.integers(chunk, size=len(turn))
    chunks = -(-(counts + phase) // chunk)
    shard = np.repeat(np.arange(len(turn)), chunks)
    edge = ranges(np.zeros_like(chunks), chunks) * chunk - phase[shard]
    first, stop = np.maximum(edge, 0), np.minimum(edge + chunk, counts[shard])
    groups = max(1, len(turn) // _GROUP)
    if len(turn) >= _OWN_SHARDS * world_size:
        groups = world_size * max(1, groups // world_size)
    group = ((np.cumsum(counts) - counts / 2) * groups // count)[shard]
    mixed = np.argsort(group + rng.random(len(shard)))
    return ranges((starts[shard] + first)[mixed], (stop - first)[mixed], dtype)
