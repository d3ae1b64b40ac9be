"""The rule for packs on named axes, such as tokens and image patches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.checks import one_of, positive, whole
from ..core.errors import Problem
from ..core.lengths import NamedShape, NamedSizes, lengths_of, named_sizes
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes, Step
from ..plans.cells import Points
from ..plans.course import Refuse, Tally
from ..plans.deal import homes
from ..plans.evenness import evened
from ..plans.layout import Layout
from ..plans.packed_plan import PackedPlan
from ..plans.packing_axes import Balancing, Layers, Rows, count_apart, pack_rows, plain_layers, stretched
from ..plans.packing_epoch import RowSettings, sorted_places
from ..plans.plan import Plan, all_dropped, none_fits
from ..plans.population import Population
from .axes import Axes, NamedCost
from .grouping import Grouping, StreamPlace
from .packs import MOST_ROWS, ROWS_DRAWN
from .row_buffer import RowBuffer
from .rule import NO_SIZE, REMAINDERS, Rule
from .waste import AxisWaste, Packing, Waste

# The layers of a lone block of up to so many samples are found by trial. Any other gets this much room to balance in.
_TRIED_SAMPLES, _ROOM = 300_000, 0.003


@dataclass(frozen=True)
class AxesPackRule(Rule):
    """`capacities` has None for an axis that is only balanced."""

    named: Axes
    capacities: tuple[float | None, ...]
    rows: int
    max_samples: int | None
    cost: NamedCost | None
    remainder: str

    @classmethod
    def checked(cls, axes: Axes, capacity: Any, rows: int, max_samples: int | None, cost: Any, remainder: str) -> Rule:
        given = capacity if isinstance(capacity, Mapping) else {axes.names[0]: positive("capacity", capacity)}
        if (capacities := axes.limits("capacity", given))[0] is None:
            raise ValueError(f"capacity needs a number for the first axis, {axes.names[0]!r}, which is a row's length")
        if cost is not None:
            axes.check_cost(cost)
        return cls(axes, capacities, rows, max_samples, cost, one_of("remainder", remainder, REMAINDERS))

    @property
    def axes(self) -> Axes:
        return self.named

    @property
    def capacity(self) -> float:
        return self.capacities[0] or 0

    @property
    def limits(self) -> Array:
        """For the columns of `table`."""
        return np.array(
            [*(each or math.inf for each in self.capacities), *[self.max_samples] * bool(self.max_samples)], float
        )

    def table(self, lengths: Array) -> Array:
        """A limit on a row's samples is one more axis."""
        return np.column_stack([lengths, np.ones(len(lengths))]) if self.max_samples else lengths

    def _fits(self, sizes: NamedSizes) -> Array:
        fits: Array = sizes.valid() & (self.table(sizes.table()) <= self.limits).all(1)
        return fits

    def problem(self, size: Shape) -> str | None:
        return self.named.over(lengths_of(size), self.capacities, "capacity")

    def strata(self, sizes: Sizes) -> Array:
        return self._fits(named_sizes(sizes)).astype(np.int8) - 1

    def _costs(self, lengths: Array) -> Array:
        if self.cost is None:
            return np.square(lengths[:, 0])
        points = Points.of(lengths, lambda _: 1)
        return np.array([self.cost_of(self.named.shape(each)) for each in points.lengths])[points.of_sample]

    def cost_of(self, shape: Shape) -> float:
        if not 0 < (price := float(self.cost(lengths_of(shape)) if self.cost else shape.length**2)) < math.inf:
            raise ValueError(f"cost gave {price} for {dict(lengths_of(shape))}; it must return a number above zero")
        return price

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        return self.lengthened(0, population, world_size, epoch, first_step, refuse)

    def lengthened(
        self, spare: int, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse
    ) -> Plan:
        """Halving a batch could leave a rank without an image, so spare steps are packed like the others."""
        sizes, rng = named_sizes(population.member_sizes()), population.generator("plan", epoch)
        fits = self._fits(sizes)
        for place in np.flatnonzero(~fits).tolist():
            if not refuse(
                int(population.stored(population.rows(np.array(place)))), self.problem(sizes[place]) or NO_SIZE
            ):
                fits[place:] = False
                break
        if not fits.any():
            raise none_fits(len(population))
        order, edges = homes(population, world_size, rng)
        order = order[fits[order]]
        lengths = sizes.table()[order]
        table, costs = self.table(lengths), self._costs(lengths)
        count, by_trial = self._layers(self._tally(table, population), world_size)
        wanted, draws = count + max(0, spare) * self.rows, rng or generator("plan", population.seed)
        fitted = Balancing(table, costs, self.limits, world_size, draws).fitted(wanted)
        if fitted:
            layers = fitted.layers(local=edges is not None or not rng)
        else:  # then the packing that settled their number
            rising = np.lexsort(table.T)
            if by_trial and (fitted := self._tried(table[rising], costs[rising], count, world_size)):
                layers = fitted.renumbered(rising, draws).layers(local=True)
            else:
                layers = plain_layers(table[rising], costs[rising], self.limits, world_size)
                layer, rank = np.divmod(layers.rows, world_size)
                layers = layers._replace(
                    samples=rising[layers.samples], rows=draws.permutation(layers.total)[layer] * world_size + rank
                )
            layers = stretched(layers, wanted, world_size)
        plan = self._planned(population, population.rows(order), layers, costs, world_size, epoch)
        return evened(plan).lengthened(min(0, spare))

    def _planned(
        self, population: Population, members: Array, layers: Layers, costs: Array, world_size: int, epoch: int
    ) -> Plan:
        steps, (layer, rank) = self._steps(layers.total), np.divmod(layers.rows, world_size)
        if not steps:
            raise all_dropped(len(members), world_size)
        places = rank * (steps * self.rows) + layer  # by rank, step and row
        kept = np.flatnonzero(layer < steps * self.rows)
        kept = kept[sorted_places(places[kept] * 2 + layers.filler[kept])[1]]
        shape = world_size, steps, self.rows
        row_counts = np.bincount(places[kept], minlength=math.prod(shape)).reshape(shape)
        counts, first = row_counts.sum(2), np.zeros((steps, world_size), np.int32)
        return PackedPlan(
            population=population,
            samples=members[layers.samples[kept]],
            starts=(np.cumsum(counts).reshape(counts.shape) - counts).T,
            layout=Layout(first, counts.T),
            form=first,
            forms=[Step(NamedShape.of(zip(self.named.names, (each or 0 for each in self.capacities))), self.rows)],
            pad=self.remainder == "pad",
            epoch=epoch,
            dropped=len(members) - int(np.count_nonzero(~layers.filler[kept])),
            filler=layers.filler[kept],
            row_counts=row_counts.swapaxes(0, 1),
            own_shapes=named_sizes(population.true_sizes),
            costs=np.bincount(places[kept], costs[layers.samples[kept]], math.prod(shape)).reshape(shape).sum(2).T,
        )

    def _tally(self, table: Array, population: Population) -> Tally:
        """The rows of each signature in a packing that keeps them apart; and the lengths, if they are few."""
        rows = count_apart(table, self.limits) if len(table) else np.zeros(1, np.int64)
        few = population.recipe.blocks == 1 and 0 < len(table) <= _TRIED_SAMPLES
        return {"rows": rows} | ({"table": table[np.lexsort(table.T)]} if few else {})

    def tally(self, population: Population) -> Tally:
        sizes = named_sizes(population.member_sizes())
        return self._tally(self.table(sizes.table()[self._fits(sizes)]), population)

    def tally_key(self) -> Any:
        return [self.settings()["kind"], self.capacities, self.max_samples or 0]

    def _layers(self, tally: Tally, world_size: int) -> tuple[int, bool]:
        """How many there are, and whether that is fewer than `plain_layers` needs."""
        plain = int((-(-tally["rows"] // world_size)).sum())
        if (table := tally.get("table")) is None:
            return max(plain, math.ceil(tally["rows"].sum() * (1 + _ROOM) / world_size) * (plain > 1 / _ROOM)), False
        count = -(-int(pack_rows(table, self.limits).max() + 1) // world_size)
        while count <= plain * (1 + _ROOM):
            if self._tried(table, np.ones(len(table)), count, world_size):
                return count, True
            count += max(1, int(count * _ROOM / 2))
        return plain, False

    def _tried(self, table: Array, costs: Array, count: int, world_size: int) -> Rows | None:
        """Whether this succeeds follows from the sorted lengths alone."""
        return Balancing(table, costs, self.limits, world_size, generator("layers")).fitted(count)

    def _steps(self, layers: int) -> int:
        return layers // self.rows if self.remainder == "drop" else -(-layers // self.rows)

    def steps(self, tally: Tally, world_size: int) -> int:
        return self._steps(self._layers(tally, world_size)[0])

    def grouping(self, place: StreamPlace) -> Grouping:
        return _AxesBuffer(self, place)

    def settings(self) -> dict[str, Any]:
        kind = f"packs on {' and '.join(self.named.names)}"
        own = {"rows": self.rows, "max_samples": self.max_samples, "remainder": self.remainder}
        return {"kind": kind, "capacity": list(self.capacities), **own}

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        given = {name: most for name, most in zip(self.named.names, settings["capacity"]) if most is not None}
        rows, most = whole("rows", settings["rows"], most=MOST_ROWS), settings["max_samples"]
        return self.checked(
            self.named, given, rows, most and whole("max_samples", most), self.cost, settings["remainder"]
        )

    def waste(self, plan: Plan) -> Waste:
        assert isinstance(plan, PackedPlan)
        table, totals = named_sizes(plan.own_shapes).table(), plan.totals()
        real, sums = table[plan.seen(len(plan))].sum(0), np.empty((*totals.shape, table.shape[1]))
        for rank in range(plan.world_size):
            sums[:, rank] = np.add.reduceat(table[plan.rows_of(rank)], np.cumsum(totals[:, rank]) - totals[:, rank])
        sums[..., 0], made = plan.costs, plan.rows_made()
        axes = {
            name: AxisWaste.of(sums[..., at], most and float(1 - real[at] / (made * most)))
            for at, (name, most) in enumerate(zip(self.named.names, self.capacities))
        }
        least = math.ceil(max(total / most for total, most in zip(real, self.capacities) if most) - 1e-9)
        fill = float(real[0] / (made * self.capacity))
        packing = Packing(
            self.capacity, int(np.count_nonzero(plan.row_counts)), least, fill, plan.some_rows(ROWS_DRAWN)
        )
        return Waste(plan.costs, padded=1 - fill, packing=packing, axes=axes)

    def advice(self, report: Any) -> list[str]:
        uneven = [name for name, axis in report.axes.items() if axis["balance"] > 1.1]
        checks = [
            (report.padded > 0.1, "much is padding; raise the capacities, or use fewer ranks"),
            (uneven, f"ranks differ much in {' and '.join(uneven)}; use more rows in a batch, or fewer ranks"),
        ]
        return [text for wasteful, text in checks if wasteful]


class _AxesBuffer(RowBuffer):
    def __init__(self, rule: AxesPackRule, place: StreamPlace) -> None:
        super().__init__(RowSettings(rule.capacity, rule.rows, rule.max_samples, rule.remainder), self._checked, place)
        self._rule, self._ranks = rule, place.ranks

    def _checked(self, size: Shape) -> Shape:
        if problem := self._rule.problem(size):
            raise Problem(problem)
        if self._ranks > 1 and (lacking := [name for name, length in lengths_of(size).items() if not length]):
            raise ValueError(
                f"some samples have no {lacking[0]}, and a stream cannot see to it that all {self._ranks} ranks have "
                "some at the same steps, which FSDP and DDP need; compose the stage onto ws.IndexedShards"
            )
        return size

    def _packed(self, loose: list[Any]) -> list[list[Any]]:
        table = self._rule.table(np.array([[*lengths_of(each.shape).values()] for each in loose], np.float64))
        numbers = pack_rows(table, self._rule.limits, self._rng)
        rows: list[list[Any]] = [[] for _ in range(numbers.max() + 1)]
        for waiting, number in zip(loose, numbers.tolist()):
            rows[number].append(waiting)
        return rows
