"""The plan of a block whose batches are rows of packed samples."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.lengths import NamedSizes
from ..core.shape import Array, Shape, Sizes
from .plan import Plan
from .share import Share


@dataclass(kw_only=True)
class PackedPlan(Plan):
    """A batch's samples lie in the order of its rows. Its share marks each one's "row", and its shape by axis."""

    row_counts: Array  # steps × ranks × rows: the samples in each row. Rows with none come last
    own_shapes: Sizes  # of each row of the population, as it is packed
    costs: Array  # steps × ranks

    def totals(self, which: Any = ...) -> Array:
        result: Array = self._filled(which).sum(-1)
        return result

    def share(self, rank: int, start: int = 0) -> Share:
        share, counts = super().share(rank, start), self._filled(np.s_[start:, rank])  # steps × rows
        rows = np.tile(np.arange(counts.shape[1], dtype=np.int32), len(counts)).repeat(counts.ravel())
        return replace(share, marks={**share.marks, "row": rows})

    def reordered(self, order: Array) -> Plan:
        taken, plan = (order, np.arange(self.world_size)), super().reordered(order)
        assert isinstance(plan, PackedPlan)
        return replace(plan, row_counts=self.row_counts[taken], costs=self.costs[taken])

    def _cut(self, steps: Array, skipped: Array, count: Array) -> Plan:
        plan, ends = super()._cut(steps, skipped, count), np.cumsum(self.row_counts[steps], 2)
        assert isinstance(plan, PackedPlan)
        left = np.diff((ends - skipped[..., None]).clip(0, count[..., None]), axis=2, prepend=0)
        left = np.take_along_axis(left, np.argsort(left == 0, axis=2, kind="stable"), 2)
        share = np.maximum(1, count) / np.maximum(1, self.layout.count[steps])
        return replace(plan, row_counts=left, costs=self.costs[steps] * share)

    def alike(self, rows: Array, batches: Array) -> Array:
        shapes = self.own_shapes.take(rows)
        columns = shapes.lengths.values() if isinstance(shapes, NamedSizes) else [shapes.columns()[2]]
        kinds = np.zeros(len(rows), np.int64)
        for column in columns:
            kinds = np.unique(kinds * len(rows) + np.unique(column, return_inverse=True)[1], return_inverse=True)[1]
        return kinds

    def _marks(self, rows: Array) -> dict[str, Array]:
        shapes = self.own_shapes.take(rows)
        return super()._marks(rows) | {
            axis: own for axis in Shape._fields if (own := getattr(shapes, axis)) is not None
        }

    def rows_made(self) -> int:
        """In all the batches, with those that hold only a repeat."""
        return int(np.count_nonzero(self._filled(...)))

    def some_rows(self, count: int) -> list[list[float]]:
        """The samples' lengths in each of at most so many rows, from all through the epoch."""
        starts = (self.starts[:, :, None] + np.cumsum(self.row_counts, 2) - self.row_counts)[self.row_counts > 0]
        stops, lengths = starts + self.row_counts[self.row_counts > 0], self.own_shapes.columns()[2]
        chosen = np.unique(np.linspace(0, len(starts) - 1, count, dtype=int))
        return [lengths[self.samples[starts[row] : stops[row]]].tolist() for row in chosen]

    def _filled(self, which: Any) -> Array:
        """The counts, with one repeat in each row that is lacking but must be there."""
        rows = self.row_counts.shape[2]
        result: Array = np.maximum(self.row_counts[which], np.arange(rows) < (rows if self.pad else 1))
        return result
