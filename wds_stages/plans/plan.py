"""A block's plan: which samples each rank takes at each step."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.lengths import NamedSizes
from ..core.shape import Array, Shape, Step
from .deal import deal
from .layout import Layout
from .order import ranges
from .population import Population
from .share import SPARES, PlannedBatch, Share, check_place, form_columns


class NothingLeftError(ValueError):
    """The samples fill no step. `dropped` of them are lost to remainder="drop"."""

    dropped = 0


def none_fits(count: int) -> NothingLeftError:
    return NothingLeftError(f"none of the {count} samples fits a batch; the handler was told why for each")


def all_dropped(count: int, world_size: int) -> NothingLeftError:
    error = NothingLeftError(
        f'remainder="drop" leaves nothing: {count} samples fill no step on {world_size} rank(s); '
        'lower the batch size, or pass remainder="partial"'
    )
    error.dropped = count
    return error


@dataclass
class Plan:
    """`len(plan)` steps, the same on every rank; `plan.batch(step, rank)` gives each batch."""

    population: Population
    samples: Array  # rows of the population, by pool, rank and step
    starts: Array  # steps × ranks: where each batch begins in `samples`
    layout: Layout
    form: Array  # steps × ranks, into `forms`
    forms: Sequence[Step]  # the shape and size of a full batch
    pad: bool
    epoch: int
    dropped: int
    # Where a batch's shape follows its samples: that shape, from the greatest height, width and length among them.
    shape_for: Callable[[Shape], Shape] | None = None
    unit: int = 1  # a batch holds a multiple of so many samples
    filler: Array | None = None  # for each of `samples`, whether it is a repeat that its batch cannot do without

    @classmethod
    def fill(
        cls,
        population: Population,
        labels: Array | None,
        layout: Layout,
        forms: Sequence[Step],
        *,
        pad: bool,
        epoch: int,
        rng: np.random.Generator | None,
        form: Array | None = None,
    ) -> Plan:
        """Puts samples into a layout. `labels` gives each member's pool (-1: none), or is None for a single pool.

        A batch has its pool's form, unless `form` (steps × ranks) says otherwise.

        >>> layout = Layout(pool=np.zeros((2, 1), int), count=np.array([[2], [1]]))
        >>> plan = Plan.fill(Population(3), None, layout, [Step(Shape(), 2)], pad=True, epoch=0, rng=None)
        >>> plan.batch(1).indices.tolist(), plan.batch(1).real.tolist()
        ([2, 2], [True, False])
        """
        pool, count = layout.pool, layout.count  # steps × ranks
        steps, ranks = count.shape
        placed = len(population) if labels is None else int(np.count_nonzero(labels >= 0))
        if not steps:
            raise all_dropped(placed, ranks)
        cell = (pool.astype(np.int64) * ranks + np.arange(ranks)).ravel()  # each batch's, in pools × ranks
        pools = 1 if labels is None else int(labels.max()) + 1
        need = np.bincount(cell, count.ravel(), pools * ranks).astype(np.int64).reshape(-1, ranks)
        samples = deal(population, labels, need, rng)
        by_cell = np.argsort(cell, kind="stable")
        starts: Array = np.empty(len(cell), np.int32 if len(population) < 2**31 else np.int64)
        starts[by_cell] = np.cumsum(count.ravel()[by_cell]) - count.ravel()[by_cell]
        starts = starts.reshape(pool.shape)
        # A rank with nothing real left repeats some sample of its pool.
        empty, held = pool[count == 0], need.sum(1)
        starts[count == 0] = (np.cumsum(held) - held)[empty] + (rng.integers(held[empty]) if rng else 0)
        form = pool if form is None else form
        return cls(population, samples, starts, layout, form, forms, pad, epoch, placed - len(samples))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def world_size(self) -> int:
        return int(self.starts.shape[1])

    def batch(self, step: int, rank: int = 0) -> PlannedBatch:
        """The samples of one batch, which of them are real, and its shape."""
        check_place(step, rank, len(self), self.world_size)
        start, count = self.starts[step, rank], int(self.layout.count[step, rank])
        slots = np.resize(np.arange(start, start + max(self.unit, count)), self.totals((step, rank)))
        rows, real = self.samples[slots], self._real(np.arange(len(slots)) < count, slots)
        shape = self._shapes(rows, np.zeros(1, int))[0] if self.shape_for else self.forms[self.form[step, rank]].shape
        return PlannedBatch(self.population.stored(rows).astype(np.int64), real, shape)

    def totals(self, which: Any = ...) -> Array:
        """The size of every batch, repeats included: steps × ranks, or the part of that which `which` picks."""
        result: Array = self._full[self.form[which]] if self.pad else np.maximum(self.unit, self.layout.count[which])
        return result

    def rows_of(self, rank: int, start: int = 0) -> Array:
        """The rows of the population in one rank's batches, end to end. Repeats copy those at a batch's front."""
        rows: Array = self.samples[self._slots_of(rank, start)]
        return rows

    def _slots_of(self, rank: int, start: int) -> Array:
        mine = np.s_[start:, rank]
        totals, sources = self.totals(mine), np.maximum(self.unit, self.layout.count[mine])  # steps
        within = ranges(np.zeros_like(totals), totals)  # each sample's place in its batch
        result: Array = self.starts[mine].repeat(totals) + within % sources.repeat(totals)
        return result

    def share(self, rank: int, start: int = 0) -> Share:
        """The batches of one rank, from step `start` on."""
        slots, mine = self._slots_of(rank, start), np.s_[start:, rank]
        rows, totals = self.samples[slots], self.totals(mine)
        bounds = np.concatenate([[0], np.cumsum(totals)])
        columns = form_columns(self.forms, self.form[mine])
        if self.shape_for and len(totals):
            heights, widths, lengths = zip(*self._shapes(rows, bounds[:-1]))
            columns.update(sides=np.array([heights, widths], np.int64).T.copy(), lengths=np.array(lengths))
        return Share(
            indices=self.population.stored(rows),
            real=self._real(np.arange(len(rows)) < (bounds[:-1] + self.layout.count[mine]).repeat(totals), slots),
            shuffles=np.full(len(rows), self.epoch, np.int64),
            bounds=bounds,
            pools=self.layout.pool[mine],
            spares=self._spares(),
            marks=self._marks(rows),
            **columns,
        )

    def reordered(self, order: Array) -> Plan:
        """With each rank's batches in another order. `order` (steps × ranks) gives the step that each had."""
        taken = order, np.arange(self.world_size)
        layout = Layout(self.layout.pool[taken], self.layout.count[taken])
        return replace(self, starts=self.starts[taken], layout=layout, form=self.form[taken])

    def lengthened(self, spare: int) -> Plan:
        """With so many more steps, each half of a full one. With fewer, the samples of those that go are dropped."""
        if not spare:
            return self
        count, steps = self.layout.count, np.arange(len(self))
        if spare < 0:
            kept = np.delete(steps, _spaced(steps, -spare))
            plan = self._cut(kept, np.zeros_like(count[kept]), count[kept])
            return replace(plan, dropped=self.dropped + int(self.real_counts().sum() - plan.real_counts().sum()))
        units = count // self.unit
        halved = next(each for each in (steps[units.min(1) > 1], steps[units.max(1) > 1], steps) if len(each))
        halved = _spaced(halved, spare)
        taken = np.sort(np.append(steps, halved))
        front = np.where(np.isin(taken, halved)[:, None], -(-units[taken] // 2) * self.unit, count[taken])
        second = (np.diff(taken, prepend=-1) == 0)[:, None]
        own = np.where(second, count[taken] - front, front)
        return self._cut(taken, front * (second & (own > 0)), own).lengthened(spare - len(halved))

    def _cut(self, steps: Array, skipped: Array, count: Array) -> Plan:
        """The plan of these steps, whose batches have `count` of their samples after the first `skipped`."""
        layout = Layout(self.layout.pool[steps], count)
        return replace(self, starts=self.starts[steps] + skipped, layout=layout, form=self.form[steps])

    def real_slots(self, steps: int) -> tuple[Array, Array]:
        """The places in `samples` of the real samples of the first steps, and each one's step × ranks + rank."""
        counts = self.layout.count[:steps].ravel()
        slots, batches = ranges(self.starts[:steps].ravel(), counts), np.arange(len(counts)).repeat(counts)
        return (slots, batches) if self.filler is None else (slots[~self.filler[slots]], batches[~self.filler[slots]])

    def real_counts(self) -> Array:
        """Steps × ranks."""
        if self.filler is None:
            return self.layout.count
        return np.bincount(self.real_slots(len(self))[1], minlength=self.starts.size).reshape(self.starts.shape)

    def _real(self, counted: Array, slots: Array) -> Array:
        return counted if self.filler is None else counted & ~self.filler[slots]

    def alike(self, rows: Array, batches: Array) -> Array:
        """For rows in these batches, a number that is the same for those that may change places."""
        pools: Array = self.layout.pool.ravel()[batches]
        return pools

    def seen(self, steps: int) -> Array:
        """The rows that the first `steps` steps take, over all ranks."""
        slots = ranges(self.starts[:steps].ravel(), self.layout.count[:steps].ravel())
        return self.samples[slots if self.filler is None else slots[~self.filler[slots]]]

    def checksum(self) -> int:
        """Tells whether another process, or a later run, made this same plan."""
        total = 0
        for table in (self.population.stored(self.samples), self.starts, self.layout.count):
            total = zlib.crc32(np.ascontiguousarray(table).data.cast("B"), total)
        return total

    @functools.cached_property
    def _full(self) -> Array:
        return np.array([form.batch_size for form in self.forms])

    def _marks(self, rows: Array) -> dict[str, Array]:
        marks, sizes = {name: own[rows] for name, own in self.population.marks.items()}, self.population.true_sizes
        if isinstance(sizes, NamedSizes):
            marks |= {f"length of {name}": _wide(lengths[rows]) for name, lengths in sizes.lengths.items()}
        # A piece uses only its own part of the sample.
        return marks | ({"used": sizes.columns()[2][rows]} if sizes and {"used", "piece"} <= marks.keys() else {})

    def _shapes(self, rows: Array, starts: Array) -> list[Shape]:
        """Of the batches that begin at these places among the rows."""
        sizes = self.population.true_sizes
        assert sizes is not None and self.shape_for is not None
        greatest = (np.maximum.reduceat(column, starts).tolist() for column in sizes.take(rows).columns())
        return list(map(self.shape_for, map(Shape, *greatest)))

    def _spares(self) -> Array:
        have = np.bincount(self.layout.pool.ravel(), self.layout.count.ravel()).astype(np.int64)[:, None]
        spread = np.arange(SPARES) * np.maximum(have, SPARES) // SPARES  # pools × spares
        places = np.minimum(np.cumsum(have)[:, None] - have + spread, len(self.samples) - 1)
        return np.where(spread < have, self.population.stored(self.samples[places]), -1)


def _wide(lengths: Array) -> Array:
    return lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64, copy=False)


def _spaced(steps: Array, count: int) -> Array:
    """At most so many of these, evenly spaced."""
    count = min(count, len(steps))
    chosen: Array = steps[(2 * np.arange(count) + 1) * len(steps) // (2 * count)]
    return chosen
