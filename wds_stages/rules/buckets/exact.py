"""Buckets for arrays that are batched as they are, such as cached latents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.shape import Array, Measures, Shape, Sizes, checked_axes
from .assign import own_sizes
from .saved import Saveable


class ExactBuckets(Saveable):
    """Arrays of one size batch together, and arrive as tensors of their stored type.

    `axes` has a letter for each axis of the array: H and W for its height and width, T for its length, and C for
    one that is not counted. A budget counts T × H × W. The stage's `size=` names the field ("latent.npy"), or an
    array inside it ("npz.latents").

    >>> ExactBuckets("CTHW").assign(Shape(height=60, width=90, length=13))
    Shape(height=60, width=90, length=13)
    """

    kind = "exact"
    shapes: Sequence[Shape] = ()

    def __init__(self, axes: str = "CHW") -> None:
        self.axes = checked_axes(axes)

    @property
    def measures(self) -> Measures:
        return "picture" if "H" in self.axes else "length"

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The size itself."""
        return size if type(size) is Shape else Shape(*size)

    def assign_all(self, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, Sequence[Shape]]:
        """A label for each row, and the size that each label stands for."""
        return own_sizes(sizes)

    def measuring(self) -> dict[str, Any]:
        return {"axes": self.axes}

    def arguments(self) -> dict[str, Any]:
        return {"axes": self.axes}
