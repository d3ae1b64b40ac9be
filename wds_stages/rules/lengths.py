"""The rule for lengths, where a batch's shape is its longest sample."""

from __future__ import annotations

import bisect
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..core.cost import cost_name
from ..core.errors import Problem
from ..core.shape import Array, Shape, Sizes
from ..plans.course import Tally
from ..plans.plan import Plan
from ..plans.population import Population
from .axes import Padding
from .buckets.length import LengthBuckets
from .grouping import Grouping, Queues, Sided, SortedPool, StreamPlace
from .overlong import Overlong
from .pooled import PooledRule, Pools
from .rule import Rule, distinct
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
_SLICE = 1 << 16
_SIZES_KEPT = 1 << 14


@dataclass(frozen=True)
class LengthRule(PooledRule):
    """A pool is a band of neighbouring lengths, or with boundaries a bucket.

    If `sided`, heights and widths count too: a batch has those of its tallest and widest samples.
    """

    buckets: LengthBuckets
    overlong: Overlong | None = None
    padding: Padding | None = None
    sided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for shape in self.buckets.shapes:
            self.capacity.count(shape)  # a mapping must have an entry for each
        if not self.buckets.shapes and isinstance(self.capacity.batch_size, dict):
            raise ValueError("batch_size by shape needs LengthBuckets(boundaries); or pass budget")

    def padded_by(self, padding: Padding) -> LengthRule:
        """The rule that leaves room in its budget for a collate's padding."""
        as_buckets = not (padding.least or padding.rate or self.buckets.pad_multiple % padding.multiple)
        # Padding that alone is over the budget is in another unit, or else every sample will be told of.
        if (budget := self.capacity.budget) is None or as_buckets or (not padding.rate and padding.least > budget):
            return self
        return replace(self, padding=padding)

    def with_sides(self) -> LengthRule:
        return replace(self, sided=self.capacity.budget is not None)

    @property
    def cutting(self) -> Overlong | None:
        return self.overlong if self.overlong and self.overlong.cuts else None

    def items(self, population: Population) -> Population:
        population = self.overlong.items(population) if self.overlong else population
        if population.recipe.blocks == 1 or population.sizes is None or self._has_sides(population.sizes):
            return population
        heights, widths, lengths = population.sizes.columns()
        rows = np.arange(population.count) if population.members is None else population.members
        rows = rows[self._fits(population.member_sizes())]
        if not rows.size:
            return population
        # A slice at a time, since whole arrays between these steps would be the peak of a rank's memory.
        slices, shortest = np.array_split(rows, -(-len(rows) // _SLICE)), lengths[rows].min()
        grains = [self._grains(lengths[each], shortest) for each in slices]
        longest, lengths = np.zeros(max(map(np.max, grains)) + 1, lengths.dtype), lengths.copy()
        for each, grain in zip(slices, grains):
            np.maximum.at(longest, grain, lengths[each])
        for each, grain in zip(slices, grains):
            lengths[each] = longest[grain]
        return replace(population, sizes=Sizes(heights, widths, lengths), real_sizes=population.true_sizes)

    def strata(self, sizes: Sizes) -> Array:
        sizes, pieces = self.cutting.strata(sizes) if self.cutting else (sizes, np.zeros(len(sizes), np.int64))
        labels = self._labels(sizes)
        strata = labels + pieces * (len(self.buckets.shapes) + 1)
        if self._has_sides(sizes):
            strata = distinct(Sizes(sizes.height, sizes.width, strata))[1]
        return np.where(labels < 0, -1, strata)

    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator) -> Pools:
        heights, widths, lengths = sizes.columns()
        pools, fits = Pools(np.full(len(lengths), -1, np.int32), [], [], {}), self._fits(sizes)
        pools.refused = {row: self._problem(sizes[row]) for row in np.flatnonzero(~fits).tolist()}
        order = np.argsort(lengths, kind="stable")
        order = order[fits[order]] if pools.refused else order
        ordered = lengths[order]
        firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(order)])
        rising = SortedLengths(ordered[firsts], np.diff(firsts, append=len(ordered)))
        if len(order) and self._has_sides(sizes):
            rising.sides = np.stack([np.maximum.reduceat(side[order], firsts) for side in (heights, widths)], axis=1)
            if self._drops_from_all:  # a sample may then move to a band of longer ones
                rising.sides = np.maximum.accumulate(rising.sides)
        bands = list(self._bands(rising, len(order), world_size))
        if self._drops_from_all and self._filled(bands, world_size)[0]:
            gone, bands = self._dropped(rising, bands, world_size, rng)
            order, rising, pools.dropped = np.delete(order, gone), rising.without(gone), len(gone)
        for start, stop, size in bands:
            pools.labels[order[start:stop]] = len(pools.shapes)
            pools.shapes.append(self._shape(rising.greatest(start, stop)))
            pools.batch_sizes.append(size)
        return pools

    @property
    def _drops_from_all(self) -> bool:
        """With no boundaries every band but the last fills its steps, so dropping by pool would take the shortest."""
        return self.remainder == "drop" and self.buckets.boundaries is None

    def _dropped(
        self, rising: SortedLengths, bands: list[Band], world_size: int, rng: np.random.Generator
    ) -> tuple[Array, list[Band]]:
        """The places of the samples to drop, drawn from all alike, and bands of the rest that fill as many steps.

        What is over in the last band is counted in short samples, and fewer of all lengths make up for it. So it
        drops as many as leave the steps their number. Any that are still over go too, and the bands move down to
        shorter samples, which fit wherever longer ones did.
        """
        count, (steps, over) = bands[0].stop, self._filled(bands, world_size)
        turns = rng.permutation(count)

        def without(gone: int) -> list[Band]:
            return list(self._bands(rising.without(turns[:gone]), count - gone, world_size))

        gone = bisect.bisect(range(1, over + 1), False, key=lambda n: self._filled(without(n), world_size)[0] != steps)
        over = self._filled(bands := without(gone), world_size)[1]
        moved = [Band(max(0, start - over), stop - over, size) for start, stop, size in bands if stop > over]
        return turns[: gone + over], moved

    @staticmethod
    def _filled(bands: list[Band], world_size: int) -> tuple[int, int]:
        """The steps that the bands fill, and the samples that are over."""
        each = [divmod(stop - start, size * world_size) for start, stop, size in bands]
        return sum(steps for steps, _ in each), sum(over for _, over in each)

    @property
    def shape_for(self) -> Callable[[Shape], Shape]:
        return self._shape

    def _room_for(self, size: Shape) -> tuple[Shape, int]:
        return self._shape(size), self._count(size)

    def tally(self, population: Population) -> Tally:
        sizes = population.member_sizes()
        if self._has_sides(sizes):
            return super().tally(population)
        values, counts = np.unique(sizes.columns()[2], return_counts=True)
        fits = self._fits(Sizes(length=values))
        return {"length": values[fits], "counts": counts[fits]}

    def tally_key(self) -> Any:
        key, cost = super().tally_key(), self.capacity.cost
        # These decide which samples fit. A cost of the user's has no name that would change with its code.
        limits = [self.capacity.budget, self.overlong and self.overlong.most, self.padding]
        return key and [*key, *limits, cost_name(cost) or self._longest_that_fits()]

    def _longest_that_fits(self) -> float:
        """All that a tally depends on of a cost, which grows with the length."""

        def fits(length: float) -> bool:
            try:
                return self._count(Shape(length=length)) > 0
            except (LookupError, TypeError, ValueError, OverflowError):  # a cost need not take every length
                return False

        whole = bisect.bisect_left(range(1, 1 << 40), True, key=lambda length: not fits(length))
        return whole + bisect.bisect_left(range(1, 1 << 20), True, key=lambda n: not fits(whole + n / 2**20)) / 2**20

    def steps(self, tally: Tally, world_size: int) -> int:
        if "height" in tally:
            return super().steps(tally, world_size)
        bands = list(
            self._bands(SortedLengths(tally["length"], tally["counts"]), int(tally["counts"].sum()), world_size)
        )
        counts = np.array([stop - start for start, stop, _ in bands], np.int64)
        return self.steps_of(counts, [size for *_, size in bands], world_size)

    def grouping(self, place: StreamPlace) -> Grouping:
        @functools.lru_cache(_SIZES_KEPT, typed=True)
        def queue_for(*size: Any) -> tuple[Shape, Shape, int]:
            shape, count = self._room_for(Shape(*size))
            if not count:
                raise Problem(self._problem(Shape(*size)))
            return Shape(length=self.buckets.label(size[2])), shape, count

        grouping: Grouping
        if self.buckets.boundaries is None:
            grouping = SortedPool(self.capacity, place.most_bytes, lambda size: queue_for(*size), place.rng)
        else:
            grouping = Queues(self.capacity, place.most_bytes, lambda size: queue_for(*size))
        return Sided(grouping, self._room_for) if self.sided else grouping

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.overlong:
            settings.update(kind=settings["kind"] + self.overlong.kind, max_length=self.overlong.most)
        return settings | ({"padding": list(self.padding)} if self.padding else {})

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        most, padding = settings.get("max_length"), settings.get("padding")
        overlong = most and Overlong(most, self.overlong.choice if self.overlong else "error", "max_length")
        return PooledRule.with_settings(
            replace(self, overlong=overlong, padding=padding and Padding(*padding)), settings
        )

    def evaluation(self) -> Rule:
        return PooledRule.evaluation(replace(self, overlong=self.overlong and self.overlong.evaluation()))

    def cost_of(self, shape: Shape) -> float:
        return self.capacity.cost_of(self._costed(shape))

    def waste(self, plan: Plan) -> Waste:
        shares = [plan.share(rank) for rank in range(plan.world_size)]
        shapes = np.stack([np.column_stack([share.sides, share.lengths]) for share in shares], axis=1)
        values, which = np.unique(shapes.reshape(-1, 3), axis=0, return_inverse=True)
        unit = type(shares[0].lengths[0].item())
        costed = [
            self._costed(Shape(int(height), int(width), unit(length))) for height, width, length in values.tolist()
        ]
        each = np.array([(self.capacity.cost_of(shape), shape.length) for shape in costed])
        costs, lengths = (column[which].reshape(shapes.shape[:2]) * plan.totals() for column in each.T)
        assert plan.population.true_sizes is not None
        real = plan.population.true_sizes.columns()[2][plan.seen(len(plan))].sum()
        return Waste(costs, padded=float(1 - real / lengths.sum()))

    def _shape(self, size: Shape) -> Shape:
        """Of a batch, from the greatest of its sizes."""
        padded = self.buckets.padded(size.length)
        return Shape(int(size.height), int(size.width), padded.length) if self.sided else padded

    def _costed(self, size: Shape) -> Shape:
        """The same, with the collate's padding."""
        shape = self._shape(size)
        return shape._replace(length=max(shape.length, self.padding.of(size.length))) if self.padding else shape

    def _count(self, size: Shape) -> int:
        if self.overlong and size.length > self.overlong.most:
            return 0
        costed = [self._costed(size)] if self.padding or self.sided else []
        return self.buckets.count(size.length, self.capacity, *costed)

    def _problem(self, size: Shape) -> str:
        if self.overlong and size.length > self.overlong.most:
            return self.overlong.problem(size.length)
        return self.capacity.over_budget(self._costed(size))

    def _has_sides(self, sizes: Sizes) -> bool:
        return self.sided and any((side != 1).any() for side in sizes.columns()[:2])

    def _grains(self, lengths: Array, shortest: float) -> Array:
        """A number that lengths share if they are within a grain of each other, in one bucket."""
        buckets = np.searchsorted(self.buckets.boundaries or [], lengths)
        grains: Array = (np.log(lengths / shortest) / _GRAIN).astype(np.int32) + buckets.astype(np.int32)
        return grains

    def _labels(self, sizes: Sizes) -> Array:
        """Each size's bucket, or -1 if it fits no batch."""
        return np.where(self._fits(sizes), np.searchsorted(self.buckets.boundaries or [], sizes.columns()[2]), -1)

    def _fits(self, sizes: Sizes) -> Array:
        """Whether each size fits a batch by itself."""
        if not len(sizes) or self._count(Shape(*(column.max().item() for column in sizes.columns()))):
            return np.ones(len(sizes), bool)
        if self._has_sides(sizes):
            firsts, which = distinct(sizes)
            result: Array = np.array([self._count(sizes[first]) > 0 for first in firsts.tolist()])[which]
            return result
        lengths = sizes.columns()[2]
        rising = np.unique(lengths)
        over = bisect.bisect_left(rising, True, key=lambda length: not self._count(Shape(length=length.item())))
        return np.ones(len(sizes), bool) if over == len(rising) else np.less(lengths, rising[over])

    def _bands(self, rising: SortedLengths, stop: int, world_size: int) -> Iterator[Band]:
        """Cuts the `stop` shortest into pools, from the longest down.

        With the boundaries [4] and a budget of 8, the lengths 2 3 4 8 give (3, 4, 1) and (0, 3, 2).
        """
        edges = self.buckets.boundaries
        least = self._least_band_steps(rising, stop, world_size) if stop and edges is None else 0
        while stop:
            start, size = stop - 1, math.inf
            # Wider samples lower the batch size, which moves the band's start. Each sample fits by itself.
            while (fewer := max(1, self._count(rising.greatest(start, stop)))) < size:
                size = fewer
                if edges is None:
                    start = stop - self._band(rising, stop, size, least, world_size)
                else:
                    label = self.buckets.label(rising.at(stop - 1).item())
                    start = rising.up_to(edges[label - 1]) if label else 0
            yield Band(start, stop, int(size))
            stop = start

    def _band(self, rising: SortedLengths, left: int, size: int, least: int, world_size: int) -> int:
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

    def _least_band_steps(self, rising: SortedLengths, count: int, world_size: int) -> int:
        """The usual least band, or a smaller one when that would leave a small dataset under eight bands."""
        spread = range(0, count, math.ceil(count / 256))
        per_sample = np.mean([1 / max(1, self._count(rising.greatest(at, at + 1))) for at in spread])
        steps = int(count * per_sample / world_size)
        usual = max(_BAND_STEPS, math.ceil(_BAND_BATCHES / world_size))
        return max(min(usual, steps // 8), math.ceil(2 / world_size))


class Band(NamedTuple):
    """A pool, by its places among the sorted lengths."""

    start: int
    stop: int
    batch_size: int


class SortedLengths:
    """Sorted lengths, held as a histogram."""

    sides: Array | None = None  # the greatest height and width at each length

    def __init__(self, values: Array, counts: Array) -> None:
        self.values, self._ends = values, np.concatenate([[0], np.cumsum(counts)])

    def at(self, place: Any) -> Any:
        return self.values[self._ends.searchsorted(place, "right") - 1]

    def without(self, places: Array) -> SortedLengths:
        rest = copy.copy(self)
        rest._ends = self._ends - np.sort(places).searchsorted(self._ends)
        return rest

    def greatest(self, start: int, stop: int) -> Shape:
        """The greatest height, width and length from one place to another."""
        first, last = self._ends.searchsorted([start, stop - 1], "right") - 1
        height, width = (1, 1) if self.sides is None else self.sides[first : last + 1].max(0).tolist()
        return Shape(height, width, self.values[last].item())

    def up_to(self, length: Any) -> int:
        """How many are no longer than this."""
        return int(self._ends[self.values.searchsorted(length, "right")])
