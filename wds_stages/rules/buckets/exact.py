"""Buckets for arrays that are batched as they are, such as cached latents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.shape import Array, Measures, Shape, Sizes
from .draws import by_size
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
        counted = sorted(axes.replace("C", "")) if isinstance(axes, str) else None
        if counted not in (["T"], ["H", "W"], ["H", "T", "W"]):
            raise ValueError(
                f'axes must have a letter for each axis, as in "CHW", "CTHW" or "TC": H and W, or T, or all three '
                f"once, and C for each of the rest; not {axes!r}"
            )
        self.axes = axes

    @property
    def measures(self) -> Measures:
        return "picture" if "H" in self.axes else "length"

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The size itself."""
        return Shape(*size)

    def assign_all(self, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, Sequence[Shape]]:
        """A label for each row, and the size that each label stands for."""
        return own_sizes(sizes)

    def measuring(self) -> dict[str, Any]:
        return {"axes": self.axes}

    def arguments(self) -> dict[str, Any]:
        return {"axes": self.axes}


def own_sizes(sizes: Sizes) -> tuple[Array, list[Shape]]:
    """A label for each row, and the distinct sizes, rising."""
    labels, shapes = np.empty(len(sizes), np.int32), []
    for label, (size, rows) in enumerate(by_size(sizes)):
        labels[rows] = label
        shapes.append(size)
    return labels, shapes
