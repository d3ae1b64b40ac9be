"""A block's plan: which samples each rank takes at each step."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.shape import Array, Shape
from ..core.step import Step
from .deal import deal
from .layout import Layout
from .order import ranges
from .population import Population
from .share import SPARES, PlannedBatch, Share, check_place, form_columns


class NothingLeftError(ValueError):
    """The samples fill no step. `dropped` of them are lost to remainder="drop"."""

    dropped = 0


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
    # Where a batch's shape follows its samples: that shape, from the length of the longest.
    shape_for: Callable[[float], Shape] | None = None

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
        form, start = self.forms[self.form[step, rank]], self.starts[step, rank]
        count = int(self.layout.count[step, rank])
        rows = self.samples[start : start + max(1, count)]
        if self.pad:
            rows = np.resize(rows, form.batch_size)
        shape = self.shape_for(self._lengths(rows).max().item()) if self.shape_for else form.shape
        return PlannedBatch(self.population.stored(rows).astype(np.int64), np.arange(len(rows)) < count, shape)

    def totals(self) -> Array:
        """The size of every batch, repeats included: steps × ranks."""
        if self.pad:
            return np.array([form.batch_size for form in self.forms])[self.form]
        return np.maximum(1, self.layout.count)

    def share(self, rank: int, start: int = 0) -> Share:
        """The batches of one rank, from step `start` on."""
        count, form = self.layout.count[start:, rank], self.form[start:, rank]  # steps
        sources = np.maximum(1, count)
        totals = np.array([each.batch_size for each in self.forms])[form] if self.pad else sources
        within = ranges(np.zeros_like(totals), totals)  # each sample's place in its batch
        rows = self.samples[self.starts[start:, rank].repeat(totals) + within % sources.repeat(totals)]
        bounds = np.concatenate([[0], np.cumsum(totals)])
        columns = form_columns(self.forms, form)
        if self.shape_for and len(count):
            longest = np.maximum.reduceat(self._lengths(rows), bounds[:-1])
            columns["lengths"] = np.array([self.shape_for(length).length for length in longest.tolist()])
        return Share(
            indices=self.population.stored(rows),
            real=within < count.repeat(totals),
            shuffles=np.full(len(rows), self.epoch, np.int32),
            bounds=bounds,
            pools=self.layout.pool[start:, rank],
            spares=self._spares(),
            marks={name: values[rows] for name, values in self.population.marks.items()},
            **columns,
        )

    def seen(self, steps: int) -> Array:
        """The rows that the first `steps` steps take, over all ranks."""
        return self.samples[ranges(self.starts[:steps].ravel(), self.layout.count[:steps].ravel())]

    def checksum(self) -> int:
        """Tells whether another process, or a later run, made this same plan."""
        total = 0
        for table in (self.population.stored(self.samples), self.starts, self.layout.count):
            total = zlib.crc32(np.ascontiguousarray(table).data.cast("B"), total)
        return total

    def _lengths(self, rows: Array) -> Array:
        sizes = self.population.true_sizes
        assert sizes is not None
        result: Array = sizes.columns()[2][rows]
        return result

    def _spares(self) -> Array:
        have = np.bincount(self.layout.pool.ravel(), self.layout.count.ravel()).astype(np.int64)[:, None]
        spread = np.arange(SPARES) * np.maximum(have, SPARES) // SPARES  # pools × spares
        places = np.minimum(np.cumsum(have)[:, None] - have + spread, len(self.samples) - 1)
        return np.where(spread < have, self.population.stored(self.samples[places]), -1)
