"""Buckets by length, for speech and text."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.checks import positive
from ...core.cost import Capacity
from ...core.shape import Measures, Shape
from .saved import Saveable


class LengthBuckets(Saveable):
    """Batches samples of like length. A batch's shape is its longest sample, raised to `pad_multiple`.

    `boundaries` are inclusive upper edges, and longer samples form a last bucket. Without them the
    stage groups neighbours in length by itself, which pads least.

    >>> LengthBuckets([128, 256]).assign(Shape(length=200)).length
    256
    """

    kind = "length"
    measures: Measures = "length"

    def __init__(self, boundaries: Iterable[float] | None = None, *, pad_multiple: float = 1) -> None:
        self.pad_multiple = positive("pad_multiple", pad_multiple)
        self.boundaries = None if boundaries is None else [positive("a boundary", b) for b in boundaries]
        edges = self.boundaries or []
        if self.boundaries == [] or any(a >= b for a, b in zip(edges, edges[1:])):
            raise ValueError(f"boundaries must be rising lengths, or None to find them, not {edges}")
        self.shapes: Sequence[Shape] = [Shape(length=edge) for edge in edges]

    def padded(self, length: float) -> Shape:
        """The shape of a batch whose longest sample has this length."""
        if self.pad_multiple == 1:
            return Shape(1, 1, length)
        padded = math.ceil(length / self.pad_multiple) * self.pad_multiple
        return Shape(1, 1, float(padded) if isinstance(length, float) else padded)

    def label(self, length: float) -> int:
        """The number of the bucket that this length falls in."""
        return bisect.bisect_left(self.boundaries or [], length)

    def count(self, length: float, capacity: Capacity, costed: Shape | None = None) -> int:
        """The samples in a full batch whose longest has this length, and which costs by `costed` if that is given."""
        # A `batch_size` mapping goes by edges, and the last, open bucket takes the last edge's entry.
        edge = self.shapes[min(self.label(length), len(self.shapes) - 1)] if self.shapes else None
        return capacity.count(costed or self.padded(length), edge)

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The upper edge of this sample's bucket; with no edge above it, its own padded length."""
        label = self.label(size.length)
        return self.shapes[label] if label < len(self.shapes) else self.padded(size.length)

    def arguments(self) -> dict[str, Any]:
        return {"boundaries": self.boundaries, "pad_multiple": self.pad_multiple}
