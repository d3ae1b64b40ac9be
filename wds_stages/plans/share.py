"""One rank's batches for a run of steps: all that a worker needs of a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core.shape import Array, Shape, Step

SPARES = 8
_MARK = "mark "


class PlannedBatch(NamedTuple):
    """One rank's batch at one step. `real` is False for a repeat."""

    indices: Array
    real: Array
    shape: Shape


@dataclass
class Share:
    """Flat arrays, so that processes can map one copy. Rows count from the first step that it covers."""

    indices: Array  # the storage numbers of every batch's samples, end to end
    real: Array
    shuffles: Array  # for each sample, the epoch or shuffle that it is part of
    bounds: Array  # batch k is bounds[k]:bounds[k + 1]
    sides: Array  # each batch's (height, width)
    lengths: Array
    lr_scales: Array
    pools: Array
    spares: Array  # for each pool, a few samples to repeat when a whole batch fails; -1 fills the row
    marks: Mapping[str, Array] = field(default_factory=dict)  # for each sample: its copy, span, row and the like

    def arrays(self) -> dict[str, Array]:
        plain = {name: value for name, value in vars(self).items() if name != "marks"}
        return plain | {_MARK + name: values for name, values in self.marks.items()}

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> Share:
        """The share that gave these `arrays`."""
        marks = {name.removeprefix(_MARK): values for name, values in arrays.items() if name.startswith(_MARK)}
        return cls(**{name: values for name, values in arrays.items() if not name.startswith(_MARK)}, marks=marks)

    @classmethod
    def join(cls, parts: Sequence[Share]) -> Share:
        """Consecutive shares over the same pools, as one."""
        tables = [part.arrays() for part in parts]
        joined = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        joined["bounds"] = np.cumsum(np.concatenate([[0], *(np.diff(part.bounds) for part in parts)]))
        return cls.of(joined | {"spares": parts[0].spares})

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def rows(self, row: int) -> slice:
        return slice(int(self.bounds[row]), int(self.bounds[row + 1]))

    def batch(self, row: int) -> PlannedBatch:
        shape = Shape(*self.sides[row].tolist(), length=self.lengths[row].item())  # type: ignore[misc]
        return PlannedBatch(self.indices[self.rows(row)], self.real[self.rows(row)], shape)


def form_columns(forms: Sequence[Step], which: Array) -> dict[str, Array]:
    """The columns of a Share that say what each batch looks like."""
    return {
        "sides": np.array([form.shape[:2] for form in forms], np.int64)[which],
        "lengths": np.array([Shape(*form.shape).length for form in forms])[which],
        "lr_scales": np.array([form.lr_scale for form in forms], float)[which],
    }


def check_place(step: int, rank: int, steps: int, world_size: int) -> None:
    if not (0 <= step < steps and 0 <= rank < world_size):
        raise IndexError(f"a plan of {steps} steps on {world_size} ranks has no step {step} on rank {rank}")
