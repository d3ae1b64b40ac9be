"""The rule for packs, where a batch is rows of whole samples."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.checks import one_of, positive, whole
from ..core.cost import Cost, checked_cost
from ..core.errors import Problem
from ..core.shape import Array, Shape, Sizes, Step
from ..plans.course import Refuse, Tally
from ..plans.deal import homes
from ..plans.evenness import evened
from ..plans.layout import Layout
from ..plans.packed_plan import PackedPlan
from ..plans.packing import FINE_BITS, Histogram, classify
from ..plans.packing_epoch import RowSettings, pack_epoch
from ..plans.plan import Plan, none_fits
from ..plans.population import Population
from .grouping import Grouping, StreamPlace
from .overlong import Overlong
from .patch_grid import PatchGrid
from .row_buffer import RowBuffer
from .rule import NO_SIZE, REMAINDERS, Rule
from .waste import Packing, Waste

MOST_ROWS = 1 << 16  # a plan has a table of steps × ranks × rows
ROWS_DRAWN = 8


def squared_length(shape: Shape) -> float:
    """The default cost, which is that of attention."""
    return shape.length * shape.length


@dataclass(frozen=True)
class PackRule(Rule):
    """With a `grid`, a sample's length is its patches, unless `stated` lets its size give a greater one."""

    overlong: Overlong
    rows: int = 1
    max_samples: int | None = None
    grid: PatchGrid | None = None
    stated: bool = False
    cost: Cost = squared_length
    remainder: str = "partial"

    def __post_init__(self) -> None:
        one_of("remainder", self.remainder, REMAINDERS)
        if self.grid is None:
            return
        if not isinstance(self.grid, PatchGrid):
            raise TypeError(f"grid must be a PatchGrid, as in PatchGrid(16, max_patches=1024), not {self.grid!r}")
        if self.overlong.cuts:
            raise ValueError("overlong cannot cut images; leave it out, and lower the grid's max_patches")
        if self.grid.max_patches > self.capacity:
            raise ValueError(
                f"the grid's max_patches, {self.grid.max_patches}, is over the capacity of {self.capacity}"
            )

    @property
    def capacity(self) -> float:
        return self.overlong.most

    @property
    def _settings(self) -> RowSettings:
        return RowSettings(self.capacity, self.rows, self.max_samples, self.remainder)

    @property
    def cutting(self) -> Overlong | None:
        return self.overlong if self.overlong.cuts else None

    def own_shape(self, size: Shape) -> Shape:
        if self.grid is not None and (size.hw != (1, 1) or size.length == 1 or not self.stated):
            shape = self.grid.assign(size)
            if self.stated and 1 != size.length < shape.length:
                raise Problem(
                    f"was given the length {size.length}, but has {shape.length} patches; make size= give the sum "
                    "of its patches and its text tokens"
                )
            size = shape._replace(length=max(shape.length, size.length)) if self.stated else shape
        if size.length > self.overlong.most:
            raise Problem(self.overlong.problem(size.length))
        return size

    def _own_shapes(self, sizes: Sizes) -> tuple[Sizes, Array]:
        """The same for many, with whether each has a place."""
        heights, widths, lengths = sizes.columns()
        fits = sizes.valid()
        if self.grid is None:
            sizes.require("length", "pack_batched without a grid")
            return sizes, fits & (lengths <= self.capacity)
        sizes.require("any" if self.stated else "picture", "pack_batched with a grid")
        pairs = np.where(fits, heights, 1).astype(np.int64) << 32 | np.where(fits, widths, 1).astype(np.int64)
        pairs, which = np.unique(pairs, return_inverse=True)
        down, across = (side[which] for side in self.grid.grids(pairs >> 32, pairs & 0xFFFFFFFF))
        given = (lengths != 1) & self.stated
        pictured = (heights != 1) | (widths != 1) | ~given
        fits &= ~(pictured & given & (lengths < down * across))
        lengths = np.where(given, lengths, down * across)
        heights, widths = (np.where(pictured, side * self.grid.patch, 1) for side in (down, across))
        return Sizes(heights, widths, lengths), fits & (lengths <= self.capacity)

    def items(self, population: Population) -> Population:
        return self.overlong.items(population)

    def strata(self, sizes: Sizes) -> Array:
        if self.grid is None:
            return self.overlong.strata(sizes)[1]
        shapes, fits = self._own_shapes(sizes)
        return np.where(fits, shapes.columns()[2], -1).astype(np.int64)

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        """Packs the block's histogram into rows, and deals the samples into them in their reading order."""
        sizes, rng = population.member_sizes(), population.generator("plan", epoch)
        shapes, fits = self._own_shapes(sizes)
        for place in np.flatnonzero(~fits).tolist():
            problem = self._problem(sizes.take(np.array([place])))
            if not refuse(int(population.stored(population.rows(np.array(place)))), problem):
                fits[place:] = False
                break
        if not fits.any():
            raise none_fits(len(population))
        order, edges = homes(population, world_size, rng)
        order = order if fits.all() else order[fits[order]]
        lengths, local = shapes.columns()[2][order], edges is not None or rng is None
        lengths = _as_counted(lengths, population)
        originals = population.originals(population.rows(order)) if population.has_copies else None
        packed = pack_epoch(
            lengths, self._settings, self._cost_of_length, world_size, rng, local=local, originals=originals
        )
        counts = packed.counts.sum(2)  # ranks × steps
        # A rank with nothing real left repeats whichever sample comes next.
        starts = (np.cumsum(counts).reshape(counts.shape) - counts).T % len(packed.samples)
        first = np.zeros(starts.shape, np.int32)
        assert population.true_sizes is not None
        plan = PackedPlan(
            population=population,
            samples=population.rows(order[packed.samples]),
            starts=starts,
            layout=Layout(first, counts.T),
            form=first,
            forms=[Step(Shape(length=self.capacity), self.rows)],
            pad=self.remainder == "pad",
            epoch=epoch,
            dropped=len(order) - len(packed.samples),
            row_counts=packed.counts.swapaxes(0, 1),
            own_shapes=shapes if population.true_sizes is sizes else self._own_shapes(population.true_sizes)[0],
            costs=packed.costs,
        )
        return evened(plan)

    def _problem(self, one: Sizes) -> str:
        try:
            if one.valid().all():
                self.own_shape(one[0])
        except Problem as problem:
            return problem.text
        return NO_SIZE

    def tally(self, population: Population) -> Tally:
        shapes, fits = self._own_shapes(population.member_sizes())
        lengths, bits = shapes.columns()[2][fits], FINE_BITS if population.recipe.blocks == 1 else None
        tops, counts = classify(lengths, bits)[1] if fits.any() else (np.empty(0), np.empty(0, np.int64))
        return {"length": tops, "counts": counts}

    def tally_key(self) -> Any:
        return [self.settings()["kind"], self.capacity]

    def steps(self, tally: Tally, world_size: int) -> int:
        return self._settings.steps(Histogram(tally["length"], tally["counts"]), world_size)

    def grouping(self, place: StreamPlace) -> Grouping:
        return RowBuffer(self._settings, self.own_shape, place)

    def settings(self) -> dict[str, Any]:
        grid = "" if self.grid is None else f" of {self.grid.name}" + " and more" * self.stated
        return {"kind": f"packs{grid}{self.overlong.kind}", **vars(self._settings)}

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        most = settings["max_samples"]
        return replace(
            self,
            overlong=replace(self.overlong, most=positive("capacity", settings["capacity"])),
            rows=whole("rows", settings["rows"], most=MOST_ROWS),
            max_samples=most and whole("max_samples", most),
            remainder=settings["remainder"],
        )

    def evaluation(self) -> Rule:
        return Rule.evaluation(replace(self, overlong=self.overlong.evaluation()))

    def cost_of(self, shape: Shape) -> float:
        return checked_cost(self.cost, shape)

    def waste(self, plan: Plan) -> Waste:
        assert isinstance(plan, PackedPlan) and plan.population.true_sizes is not None
        heights, widths, lengths = plan.own_shapes.take(plan.samples).columns()
        high, wide, _ = plan.population.true_sizes.take(plan.samples).columns()
        total = float(lengths.sum(dtype=np.float64))
        least = max(total / self.capacity, len(lengths) / (self.max_samples or math.inf))
        packing = Packing(
            self.capacity,
            rows=int(np.count_nonzero(plan.row_counts)),
            least_rows=math.ceil(least - 1e-9),
            fill=total / (plan.rows_made() * self.capacity),
            example_rows=plan.some_rows(ROWS_DRAWN),
        )
        upscaled = float(((heights > high) | (widths > wide)).mean())
        return Waste(plan.costs, padded=1 - packing.fill, upscaled=upscaled, packing=packing)

    def advice(self, report: Any) -> list[str]:
        checks = [
            (
                report.padded > 0.1 and self.max_samples != 1,
                f"much is padding; raise {'max_samples' if self.max_samples else 'the capacity'}, or use fewer ranks",
            ),
            (report.balance > 1.1, "ranks often wait for the costliest; use more rows in a batch, or fewer ranks"),
        ]
        return [text for wasteful, text in checks if wasteful]

    def _cost_of_length(self, length: float) -> float:
        return self.cost_of(Shape(length=int(length) if length % 1 == 0 else length))


def _as_counted(lengths: Array, population: Population) -> Array:
    """In blocks, each length is the longest of its class, so that a block's tally is small."""
    if population.recipe.blocks == 1:
        return lengths
    classes, histogram = classify(lengths)
    return histogram.tops[classes]
