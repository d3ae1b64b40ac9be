"""One rank's batches for a run of steps: all that a worker needs of a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..core.shape import Array, Shape


class PlannedBatch(NamedTuple):
    """One rank's batch at one step. `real` is False for a repeat."""

    indices: Array
    real: Array
    shape: Shape


@dataclass
class Share:
    """Flat arrays, so that processes can map one copy. Rows count from the first step that it covers."""

    indices: Array  # the samples of every batch, end to end
    real: Array
    shuffles: Array  # for each sample, the epoch or shuffle that it is part of
    bounds: Array  # batch k is bounds[k]:bounds[k + 1]
    sides: Array  # each batch's (height, width)
    lengths: Array
    lr_scales: Array
    pools: Array
    spares: Array  # for each pool, a few samples to repeat when a whole batch fails; -1 fills the row

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def rows(self, row: int) -> slice:
        return slice(int(self.bounds[row]), int(self.bounds[row + 1]))

    def batch(self, row: int) -> PlannedBatch:
        shape = Shape(*self.sides[row].tolist(), length=self.lengths[row].item())  # type: ignore[misc]
        return PlannedBatch(self.indices[self.rows(row)], self.real[self.rows(row)], shape)
