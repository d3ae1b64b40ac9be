"""The lengths from which bands are cut."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.shape import Array, Shape


class Rising:
    """Sorted lengths, held as a histogram."""

    sides: Array | None = None  # the greatest height and width at each length

    def __init__(self, values: Array, counts: Array) -> None:
        self.values, self._ends = values, np.concatenate([[0], np.cumsum(counts)])

    def at(self, place: Any) -> Any:
        return self.values[self._ends.searchsorted(place, "right") - 1]

    def greatest(self, start: int, stop: int) -> Shape:
        """The greatest height, width and length from one place to another."""
        first, last = self._ends.searchsorted([start, stop - 1], "right") - 1
        height, width = (1, 1) if self.sides is None else self.sides[first : last + 1].max(0).tolist()
        return Shape(height, width, self.values[last].item())

    def up_to(self, length: Any) -> int:
        """How many are no longer than this."""
        return int(self._ends[self.values.searchsorted(length, "right")])
