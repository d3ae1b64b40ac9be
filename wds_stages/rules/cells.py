"""The rule for `LengthBuckets()` on named axes, where a batch is padded to its longest on each."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..core.checks import MOST_IN_BATCH
from ..core.cost import Capacity, checked_cost
from ..core.errors import Problem
from ..core.lengths import Lengths, NamedSizes, lengths_of, named_sizes
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes, describe
from ..plans.cells import Cutting, Points
from ..plans.course import Tally
from ..plans.plan import Plan
from ..plans.population import Population
from .axes import Axes, NamedCost
from .buckets.length import LengthBuckets
from .grouping import Grouping, Ready, StreamPlace
from .pooled import PooledRule, Pools
from .rule import Rule
from .waste import AxisWaste, Waste

# The batches on each side of a cut. A stream's own order gives new batch-mates, so its cells can be smaller.
_PLANNED_BATCHES, _STREAMED_BATCHES = 3.8, 2
# A stream is cut into cells once it holds this many batches' worth. No sample waits for more rounds than these.
_HELD_BATCHES, _ROUNDS = 300, 3


def _total(lengths: Lengths) -> float:
    return float(sum(lengths.values()))


@dataclass(frozen=True, kw_only=True)
class CellRule(PooledRule):
    """`capacity` has the batch size and a lone budget, which is for `named_cost`. `budgets` are for the axes."""

    named: Axes
    named_cost: NamedCost | None
    budgets: tuple[float | None, ...]
    longest: tuple[float | None, ...]  # that a sample may be

    @classmethod
    def checked(
        cls, buckets: Any, axes: Axes, batch_size: Any, budget: Any, multiple: Any, cost: Any, most: Any, **more: Any
    ) -> CellRule:
        if type(buckets) is not LengthBuckets or buckets.boundaries or isinstance(batch_size, Mapping):
            raise ValueError("a size with named axes needs LengthBuckets() with no boundaries, and one batch_size")
        each, none = isinstance(budget, Mapping), (None,) * len(axes.names)
        if cost is not None:
            axes.check_cost(cost)
        elif budget is not None and not each and len(set(axes.seconds)) > 1:
            added = " + ".join(f"n.{name}" for name in axes.names)
            raise ValueError(
                f"one budget cannot add seconds to a count; pass cost=, as in lambda n: {added} with a factor for "
                "each, or give budget a number for each axis"
            )
        if each and cost is not None:
            raise ValueError("a budget for each axis leaves nothing for cost; remove it, or pass one number as budget")
        capacity = Capacity.checked(
            MOST_IN_BATCH if each and batch_size is None else batch_size, None if each else budget, multiple, None
        )
        budgets, longest = (
            axes.limits("budget", budget) if each else none,
            none if most is None else axes.limits("max_length", most),
        )
        return cls(buckets, capacity, named=axes, named_cost=cost, budgets=budgets, longest=longest, **more)

    @property
    def axes(self) -> Axes:
        return self.named

    def _cost(self, box: Any) -> float:
        """Of one sample in a batch with these longest lengths."""
        shape = self.named.padded(box)
        if any(self.budgets):
            return max(1e-9, *(length / most for length, most in zip(shape.lengths.values(), self.budgets) if most))
        if self.named_cost is None and len(set(self.named.seconds)) > 1:
            return float(math.prod(shape.lengths.values()) ** (1 / len(box)))  # there is no budget, and no common unit
        return checked_cost(lambda each: (self.named_cost or _total)(lengths_of(each)), shape)

    def _count(self, box: Any) -> int:
        if any(most is not None and length > most for length, most in zip(box, self.longest)):
            return 0
        limits = [*zip(self.budgets, self.named.padded(box).lengths.values())] if any(self.budgets) else []
        limits += [(self.capacity.budget, self._cost(box))] if self.capacity.budget else []
        fits = [(count := math.floor(most / each)) - (count * each > most) for most, each in limits if most and each]
        assert not isinstance(self.capacity.batch_size, Mapping)
        return self.capacity.rounded(min([*fits, self.capacity.batch_size or MOST_IN_BATCH]))

    def _problem(self, size: Shape) -> str:
        lengths, axes = lengths_of(size), self.named
        return (
            axes.over(lengths, self.longest, "max_length")
            or axes.over(axes.padded(lengths.values()).lengths, self.budgets, "budget")
            or f"has {describe(size)} and costs {self._cost([*lengths.values()]):.10g}, over the budget of "
            f"{self.capacity.budget:.10g}; raise budget"
        )

    def cost_of(self, shape: Shape) -> float:
        return self._cost([*lengths_of(shape).values()])

    def holds(self, count: int, size: Shape) -> bool:
        return True  # each axis has its own check

    def sorted_into(self, sizes: NamedSizes, least_batches: float) -> Pools:
        points = Points.of(sizes.table(), self._count)
        floor = 0.2 if any(self.budgets) else 0.0
        cutting = Cutting(points, self._count, self._cost, least_batches, floor)
        cells = cutting.cells(np.flatnonzero(points.fitting(self._count)))
        labels = cutting.labels(cells)
        refused = {row: self._problem(sizes[row]) for row in np.flatnonzero(labels < 0).tolist()}
        return Pools(labels, [self.named.shape(cell.box) for cell in cells], [c.batch_size for c in cells], refused)

    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator) -> Pools:
        """The cells do not depend on the world size, so that a tally is small."""
        return self.sorted_into(named_sizes(sizes), _PLANNED_BATCHES)

    def strata(self, sizes: Sizes) -> Array:
        points = Points.of(named_sizes(sizes).table(), self._count)
        fits: Array = points.fitting(self._count)[points.of_sample].astype(np.int8) - 1
        return fits

    @property
    def shape_for(self) -> Callable[[Shape], Shape]:
        return lambda longest: Shape(length=longest.length)

    def tally(self, population: Population) -> Tally:
        pools = self.pools(population.member_sizes(), 1, generator("tally")) if len(population) else None
        counts, sizes = (pools.counts(), pools.batch_sizes) if pools else ([], [])
        return {"counts": np.array(counts, np.int64), "sizes": np.array(sizes, np.int64)}

    def tally_key(self) -> Any:
        cost = self.named.cost_sum(self.named_cost) if self.named_cost else 0
        settings = {**self.settings(), "sync": None, "remainder": None}
        return None if cost is None else [*settings.values(), cost, self.named.paddings]

    def steps(self, tally: Tally, world_size: int) -> int:
        return self.steps_of(tally["counts"], tally["sizes"].tolist(), world_size)

    def grouping(self, place: StreamPlace) -> Grouping:
        return _CellBuffer(self, place)

    def mean_batch(self, sizes: Sizes | None) -> Fraction:
        return Rule.mean_batch(self, sizes) if any(self.budgets) else super().mean_batch(sizes)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        kind = f"{settings['kind']} on {' and '.join(self.named.names)}"
        return settings | {"kind": kind, "budgets": list(self.budgets), "max_length": list(self.longest)}

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        own = replace(self, budgets=tuple(settings["budgets"]), longest=tuple(settings["max_length"]))
        return PooledRule.with_settings(own, settings)

    def waste(self, plan: Plan) -> Waste:
        table, totals = named_sizes(plan.population.true_sizes).table(), plan.totals()
        longest = np.empty((*totals.shape, table.shape[1]))  # steps × ranks × axes
        for rank in range(plan.world_size):
            longest[:, rank] = np.maximum.reduceat(
                table[plan.rows_of(rank)], np.cumsum(totals[:, rank]) - totals[:, rank]
            )
        boxes, which = np.unique(longest.reshape(-1, table.shape[1]), axis=0, return_inverse=True)
        padded = np.array([[*self.named.padded(box).lengths.values()] for box in boxes])[which.ravel()]
        slots, real = padded.reshape(longest.shape) * totals[..., None], table[plan.seen(len(plan))].sum(0)
        axes = {
            name: AxisWaste.of(slots[..., at], float(1 - real[at] / slots[..., at].sum()))
            for at, name in enumerate(self.named.names)
        }
        costs = np.array([self._cost(box) for box in boxes])[which.ravel()].reshape(totals.shape) * totals
        return Waste(costs, padded=axes[self.named.names[0]].padded or 0, axes=axes)

    def advice(self, report: Any) -> list[str]:
        checks = [
            (max(axis["padded"] for axis in report.axes.values()) > 0.2, "much is padding; lower the budget"),
            (report.empty > 0.15, f"batches are {report.empty:.0%} empty; use fewer ranks or a smaller batch"),
        ]
        return [text for wasteful, text in checks if wasteful]


class _Waiting(NamedTuple):
    item: Any
    lengths: tuple[float, ...]
    weight: int
    load: float  # its share of a batch
    round: int  # in which it arrived


class _CellBuffer(Grouping):
    """Cuts all that waits into batches at once, and lets those out at the pace at which samples come in."""

    def __init__(self, rule: CellRule, place: StreamPlace) -> None:
        self._rule, self._rng, self._most_bytes = rule, place.rng, place.most_bytes
        self._count = functools.lru_cache(1 << 14)(rule._count)
        self._loose: list[_Waiting] = []
        self._batches: deque[tuple[list[_Waiting], int]] = deque()
        self._round = self._bytes = 0
        self._load = self._cut_load = 0.0  # of all the samples, and of those that are in batches

    def add(self, item: Any, size: Shape, weight: int) -> None:
        lengths = tuple(lengths_of(size).values())
        if not (count := self._count(lengths)):
            raise Problem(self._rule._problem(size))
        self._loose.append(_Waiting(item, lengths, weight, 1 / count, self._round))
        self._bytes, self._load = self._bytes + weight, self._load + 1 / count

    def due(self) -> Iterator[Ready]:
        while (self._loose or self._batches) and (self._load > _HELD_BATCHES or self._bytes > self._most_bytes):
            if not self._batches:
                self._cut(keep_short=True)
            yield self._ready()

    def flush(self) -> Iterator[Ready]:
        self._cut(keep_short=False)
        while self._batches:
            yield self._ready()

    def owed(self) -> int:
        """Only cutting would tell the number. Batches leave in a random order, so an estimate will do."""
        return len(self._batches) + math.ceil(1.1 * (self._load - self._cut_load))

    def _cut(self, *, keep_short: bool) -> None:
        if not (waiting := self._loose):
            return
        table = np.array([each.lengths for each in waiting], np.float64)
        pools = self._rule.sorted_into(NamedSizes(dict(zip(self._rule.named.names, table.T))), _STREAMED_BATCHES)
        order = np.argsort(pools.labels, kind="stable")  # the oldest first, so that the newest are left over
        batches = [
            ([waiting[at] for at in own[start : start + size].tolist()], size)
            for own, size in zip(np.split(order, np.cumsum(pools.counts())[:-1]), pools.batch_sizes)
            for start in range(0, len(own), size)
        ]
        stay = [keep_short and len(own) < size and own[0].round > self._round - _ROUNDS for own, size in batches]
        stay[0] &= not all(stay)
        self._loose = sorted(
            (each for (own, _), kept in zip(batches, stay) if kept for each in own), key=lambda w: w.round
        )
        self._batches.extend(batches[at] for at in self._rng.permutation(len(batches)).tolist() if not stay[at])
        self._cut_load, self._round = self._load - sum(each.load for each in self._loose), self._round + 1

    def _ready(self) -> Ready:
        batch, size = self._batches.popleft()
        items, lengths, weights, loads, _ = zip(*batch)
        self._bytes -= sum(weights)
        self._load, self._cut_load = self._load - sum(loads), self._cut_load - sum(loads)
        return Ready(list(items), self._rule.named.shape(map(max, zip(*lengths))), size)
