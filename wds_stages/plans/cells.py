"""Divides samples with several lengths into cells, each of which is batched at its longest on every axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.shape import Array
from .packing import classify

# A cut must save this share of a cell's cost. Fewer cells keep a batch's samples nearer each other in the shards.
_LEAST_SAVING = 0.012
# Above so many samples, lengths that agree in so many leading bits are taken as one.
_MANY, _BITS = 100_000, 8
# A cell's last batch is filled from so many of the cells after it.
_NEIGHBOURS = 24


class Points(NamedTuple):
    """The distinct lengths among some samples."""

    lengths: Array  # points × axes
    counts: Array
    of_sample: Array

    @classmethod
    def of(cls, table: Array, count: Callable[[Array], int]) -> Points:
        """A point has the longest lengths of its samples, and fits a batch only if they all do."""
        if len(table) <= _MANY:
            return cls._by_code(table, [np.unique(column, return_inverse=True)[1] for column in table.T])
        codes = [classify(column + (column == 0) * 1e-3, _BITS)[0] for column in table.T]
        points = cls._by_code(table, codes)
        if count(points.lengths.max(0)) or (fits := points.fitting(count)).all():
            return points
        doubtful, exact = np.flatnonzero(~fits[points.of_sample]), np.zeros(len(table), np.int64)
        exact[doubtful] = 1 + np.unique(table[doubtful], axis=0, return_inverse=True)[1].ravel()
        return cls._by_code(table, [points.of_sample, exact])

    @classmethod
    def _by_code(cls, table: Array, codes: list[Array]) -> Points:
        code = np.zeros(len(table), np.int64)
        for own in codes:
            code = code * (int(own.max()) + 1) + own
            if code.max() < 1 << 22:
                code = (np.cumsum(np.bincount(code) > 0) - 1)[code]
            else:
                code = np.unique(code, return_inverse=True)[1]
        lengths = np.zeros((table.shape[1], code.max() + 1))
        for longest, column in zip(lengths, table.T):
            np.maximum.at(longest, code, np.ascontiguousarray(column))
        return cls(lengths.T, np.bincount(code), code)

    def fitting(self, count: Callable[[Array], int]) -> Array:
        if count(self.lengths.max(0)):
            return np.ones(len(self.counts), bool)
        return np.array([count(point) > 0 for point in self.lengths])


@dataclass
class Cell:
    points: Array
    counts: Array  # of each point's samples that it has
    box: Array  # the longest on each axis
    batch_size: int


@dataclass
class Cutting:
    """`count` gives the samples in a full batch with these longest lengths, and `cost` what one of them costs."""

    points: Points
    count: Callable[[Array], int]
    cost: Callable[[Array], float]
    least_batches: float  # on each side of a cut. With fewer, a sample would meet the same batch-mates every epoch
    floor: float  # how much the padding of an axis counts at least, where the cost does not depend on it

    def cells(self, points: Array) -> list[Cell]:
        """Of these points, each of which fits a batch. All but a few cells hold a whole number of batches."""
        cells = list(self._cut(points))
        for at, cell in enumerate(cells):
            cell.points, cell.counts = cell.points[cell.counts > 0], cell.counts[cell.counts > 0]
            if len(cell.points):
                cells[at] = self._cell(cell.points, cell.counts)
                self._fill(cells[at], cells[at + 1 : at + 1 + _NEIGHBOURS])
        return [cell for cell in cells if len(cell.points)]

    def labels(self, cells: list[Cell]) -> Array:
        """Each sample's cell, or -1."""
        left = self.points.counts.copy()
        for cell in cells:
            np.subtract.at(left, cell.points, cell.counts)
        points = np.concatenate([*(cell.points for cell in cells), np.arange(len(left))])
        counts = np.concatenate([*(cell.counts for cell in cells), left])
        owners = np.repeat(np.array([*range(len(cells)), -1], np.int32), [*(len(c.points) for c in cells), len(left)])
        order, of_sample = np.argsort(points, kind="stable"), self.points.of_sample
        labels = np.empty(len(of_sample), np.int32)
        by_point = np.argsort(of_sample.astype(np.min_scalar_type(len(left))), kind="stable")
        labels[by_point] = owners[order].repeat(counts[order])
        return labels

    def _cell(self, points: Array, counts: Array) -> Cell:
        box = self.points.lengths[points].max(0)
        return Cell(points, counts, box, self.count(box))

    def _cut(self, points: Array) -> Iterator[Cell]:
        """Cuts again and again, on the axis and at the place that saves the most padding. The longer side is first."""
        left = [points] * bool(len(points))
        while left:
            cell = self._cell(own := left.pop(), self.points.counts[own])
            if sides := self._best_cut(cell):
                left += sides
            else:
                yield cell

    def _best_cut(self, cell: Cell) -> list[Array]:
        lengths, total, box = self.points.lengths[cell.points], int(cell.counts.sum()), cell.box
        if len(lengths) == 1 or total < self.least_batches * cell.batch_size:
            return []
        # Within the cell, the cost is taken to rise evenly along each axis.
        cost, lows = self.cost(box), lengths.min(0)
        lowered = [self.cost(np.where(np.arange(len(box)) == axis, lows, box)) for axis in range(len(box))]
        weights = np.maximum(
            (cost - np.array(lowered)) / np.maximum(box - lows, 1e-30), self.floor * cost / (box + 1e-30)
        )
        # A cell too costly for any batch must be cut. Else each side must hold enough.
        least = self.least_batches * cell.batch_size * cost
        best, sides = total * cost * _LEAST_SAVING if cell.batch_size else -1.0, []
        for column in lengths.T:
            order = np.argsort(column, kind="stable")
            ordered, below = lengths[order], np.cumsum(cell.counts[order])[:-1]
            low = np.maximum(0.01 * cost, cost - (box - np.maximum.accumulate(ordered)[:-1]) @ weights)
            high = np.maximum(0.01 * cost, cost - (box - np.maximum.accumulate(ordered[::-1])[-2::-1]) @ weights)
            saved = below * (cost - low) + (total - below) * (cost - high)
            # A few outliers may have a cell of their own, if that saves as much as a batch costs.
            enough = (below * low >= least) & (((total - below) * high >= least) | (saved > least / 2))
            if (saved := np.where(enough, saved, -1)).max() > best:
                best, place = saved.max(), int(saved.argmax()) + 1
                sides = [cell.points[order[:place]], cell.points[order[place:]]]
        return sides

    def _fill(self, cell: Cell, later: list[Cell]) -> None:
        """Completes its last batch with the longest samples of later cells that fit its box."""
        if not (wanted := int(-cell.counts.sum() % cell.batch_size)) or not later:
            return
        points, counts = (np.concatenate(each) for each in zip(*((own.points, own.counts) for own in later)))
        lengths = self.points.lengths[points]
        fitting = np.flatnonzero((lengths <= cell.box).all(1) & (counts > 0))
        fitting = fitting[np.argsort(-(lengths[fitting] / (cell.box + 1e-30)).sum(1), kind="stable")[:wanted]]
        taken = np.diff(np.minimum(np.cumsum(counts[fitting]), wanted), prepend=0)
        counts[fitting] -= taken
        for own, rest in zip(later, np.split(counts, np.cumsum([len(own.points) for own in later])[:-1])):
            own.counts = rest
        cell.points, cell.counts = np.append(cell.points, points[fitting]), np.append(cell.counts, taken)
