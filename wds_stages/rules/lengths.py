"""The rule for lengths, where a batch's shape is its longest sample."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.shape import Array, Shape, Sizes
from ..plans.course import Refuse, Tally
from ..plans.plan import Plan
from ..plans.population import Population
from .buckets.length import LengthBuckets
from .grouping import Grouping, StreamPlace
from .pooled import PooledRule, Pools
from .queues import Queues, SortedPool
from .waste import Waste

# A band of lengths holds at least this many steps and batches, so that batch-mates change between epochs.
_BAND_STEPS, _BAND_BATCHES = 2, 16
# A band takes in all lengths this close to its longest. That costs next to no padding, and keeps the
# bands of a large dataset few, so that a batch's samples lie near each other in the shards.
_BAND_WIDTH = 0.01
# Outliers are too few, within this share of the longest, to give each batch of a band one. They would make
# some ranks wait, so they get batches of their own, which share steps with others of like cost.
_OUTLIER_GAP = 0.25
# In blocks, lengths this close are planned as one, so that a block's tally is small.
_GRAIN = 1 / 1024


class Rising:
    """Sorted lengths, held as a histogram."""

    def __init__(self, values: Array, counts: Array) -> None:
        self.values, self._ends = values, np.concatenate([[0], np.cumsum(counts)])

    def at(self, place: Any) -> Any:
        return self.values[self._ends.searchsorted(place, "right") - 1]

    def up_to(self, length: Any) -> int:
        """How many are no longer than this."""
        return int(self._ends[self.values.searchsorted(length, "right")])


@dataclass(frozen=True)
class LengthRule(PooledRule):
    """A pool is a band of neighbouring lengths, or with boundaries a bucket."""

    buckets: LengthBuckets

    def __post_init__(self) -> None:
        super().__post_init__()
        for shape in self.buckets.shapes:
            self.capacity.count(shape)  # a mapping must have an entry for each
        if not self.buckets.shapes and isinstance(self.capacity.batch_size, dict):
            raise ValueError("batch_size by shape needs LengthBuckets(boundaries); or pass budget")

    def items(self, population: Population) -> Population:
        if population.recipe.blocks == 1 or population.sizes is None or not len(population):
            return population
        heights, widths, lengths = population.sizes.columns()
        rows = population.rows(np.arange(len(population)))
        strata = self.strata(population.member_sizes())
        rows, strata = rows[strata >= 0], strata[strata >= 0]
        if not rows.size:
            return population
        grain = (np.log(lengths[rows] / lengths[rows].min()) / _GRAIN).astype(np.int64) + strata
        longest = np.zeros(grain.max() + 1, lengths.dtype)
        np.maximum.at(longest, grain, lengths[rows])
        lengths = lengths.copy()
        lengths[rows] = longest[grain]
        return replace(population, sizes=Sizes(heights, widths, lengths), real_sizes=population.true_sizes)

    def strata(self, sizes: Sizes) -> Array:
        lengths = sizes.columns()[2]
        fitting = self._fitting(np.unique(lengths))
        return np.where(lengths <= fitting, np.searchsorted(self.buckets.boundaries or [], lengths), -1)

    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator, planner: int) -> Pools:
        lengths = sizes.columns()[2]
        pools, order = Pools(np.full(len(lengths), -1, np.int32), [], [], {}), np.argsort(lengths, kind="stable")
        ordered = lengths[order]
        firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        rising = Rising(ordered[firsts], np.diff(firsts, append=len(ordered)))
        fitting = rising.up_to(self._fitting(rising.values))
        for row in order[fitting:].tolist():
            pools.refused[row] = self.capacity.over_budget(self.buckets.padded(lengths[row].item()))
        for start, stop, size in self._bands(rising, fitting, world_size):
            pools.labels[order[start:stop]] = len(pools.shapes)
            pools.shapes.append(self.buckets.padded(ordered[stop - 1].item()))
            pools.batch_sizes.append(size)
        return pools

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        return replace(super().plan(population, world_size, epoch, first_step, refuse), shape_for=self.buckets.padded)

    def room_for(self, size: Shape) -> tuple[Shape, int]:
        return self.buckets.padded(size.length), self._count(size.length)

    def tally(self, population: Population) -> Tally:
        values, counts = np.unique(population.member_sizes().columns()[2], return_counts=True)
        fits = values <= self._fitting(values)
        return {"length": values[fits], "counts": counts[fits]}

    def tally_key(self) -> Any:
        key, cost = super().tally_key(), self.capacity.cost
        # These decide which samples fit.
        return key and [*key, self.capacity.budget, getattr(cost, "__qualname__", None) or repr(cost)]

    def steps(self, tally: Tally, world_size: int) -> int:
        bands = list(self._bands(Rising(tally["length"], tally["counts"]), int(tally["counts"].sum()), world_size))
        counts = np.array([stop - start for start, stop, _ in bands], np.int64)
        return self.steps_of(counts, [size for *_, size in bands], world_size)

    def grouping(self, place: StreamPlace) -> Grouping:
        if self.buckets.boundaries is None:
            return SortedPool(self.capacity, place.most_bytes, self.buckets.padded, place.rng)
        return Queues(
            self.capacity,
            place.most_bytes,
            lambda size: (Shape(length=self.buckets.label(size.length)), *self.room_for(size)),
        )

    def waste(self, plan: Plan) -> Waste:
        longest = np.stack([plan.share(rank).lengths for rank in range(plan.world_size)], axis=1)  # steps × ranks
        values, which = np.unique(longest, return_inverse=True)
        costs = np.array([self.cost_of(self.buckets.padded(length)) for length in values.tolist()])
        assert plan.population.true_sizes is not None
        real = plan.population.true_sizes.columns()[2][plan.samples].sum()
        padded = 1 - real / (longest * plan.totals()).sum()
        return Waste(costs[which.reshape(longest.shape)] * plan.totals(), padded=float(padded))

    def _count(self, length: float) -> int:
        return self.buckets.count(length, self.capacity)

    def _fitting(self, rising: Array) -> float:
        """The longest of some rising lengths that fits in a batch; 0 if none does."""
        if len(rising) and self._count(rising[-1].item()):
            return rising[-1].item()  # type: ignore[no-any-return]
        over = bisect.bisect_left(range(len(rising)), True, key=lambda at: not self._count(rising[at].item()))
        return rising[over - 1].item() if over else 0

    def _bands(self, rising: Rising, stop: int, world_size: int) -> Iterator[tuple[int, int, int]]:
        """Cuts the `stop` shortest into pools, from the longest down: each one's start, stop and batch size.

        With the boundaries [4] and a budget of 8, the lengths 2 3 4 8 give (3, 4, 1) and (0, 3, 2).
        """
        edges = self.buckets.boundaries
        least = self._least_band_steps(rising, stop, world_size) if stop and edges is None else 0
        while stop:
            longest = rising.at(stop - 1)
            size = self._count(longest.item())
            if edges is None:
                start = stop - self._band(rising, stop, size, least, world_size)
            else:
                label = self.buckets.label(longest.item())
                start = rising.up_to(edges[label - 1]) if label else 0
            yield start, stop, size
            stop = start

    def _band(self, rising: Rising, left: int, size: int, least: int, world_size: int) -> int:
        """How many of the longest among the `left` shortest form the next band, whose batches hold `size`."""
        longest = rising.at(left - 1)

        def within(share: float) -> int:
            return left - min(left, rising.up_to(longest.dtype.type(longest * (1 - share))))

        step, peers = size * world_size, within(_OUTLIER_GAP)
        if self.sync == "cost" and self.remainder != "drop" and peers < min(least * world_size, left // size):
            return max(1, peers // size) * size
        count = max(least, within(_BAND_WIDTH) // step) * step
        # A last band that would be dropped whole, or leave a rank empty, joins this one.
        return left if left - count < (step if self.remainder == "drop" else world_size) else count

    def _least_band_steps(self, rising: Rising, count: int, world_size: int) -> int:
        """The usual least band, or a smaller one when that would leave a small dataset under eight bands."""
        spread = rising.at(np.arange(0, count, math.ceil(count / 256))).tolist()
        per_sample = np.mean([1 / max(1, self._count(length)) for length in spread])
        steps = int(count * per_sample / world_size)
        usual = max(_BAND_STEPS, math.ceil(_BAND_BATCHES / world_size))
        return max(min(usual, steps // 8), math.ceil(2 / world_size))
