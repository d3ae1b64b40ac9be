"""Letters that say what each axis of an array is, as in "CHW"."""

from __future__ import annotations

import functools
from typing import Any

from .shape import Shape


def checked_axes(axes: Any) -> str:
    if not isinstance(axes, str) or sorted(axes.replace("C", "")) not in (["T"], ["H", "W"], ["H", "T", "W"]):
        raise ValueError(
            'axes must have a letter for each axis, as in "CHW", "CTHW" or "TC": H and W, or T, or all three '
            f"once, and C for each of the rest; not {axes!r}"
        )
    return axes


@functools.lru_cache(maxsize=1 << 12)
def size_along(axes: str, shape: tuple[int, ...]) -> Shape | None:
    """The size of an array of this shape; None if it has another number of axes.

    >>> size_along("CTHW", (16, 3, 60, 90))
    Shape(height=60, width=90, length=3)
    """
    sides = dict(zip(axes, shape))
    return Shape(*(sides.get(letter, 1) for letter in "HWT")) if len(shape) == len(axes) else None
