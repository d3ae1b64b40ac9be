"""The size of one sample, of many, and of a batch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .checks import positive, whole

Array: TypeAlias = NDArray[Any]
# Which of a sample's media a kind of bucket looks at: one with a height and width, one with a length, or either.
Measures: TypeAlias = Literal["picture", "length", "any"]


class Shape(NamedTuple):
    """A height and width in pixels, and a length in frames or tokens (int) or seconds (float).

    >>> Shape(height=480, width=640).hw
    (480, 640)
    """

    height: int = 1
    width: int = 1
    length: float = 1

    @property
    def hw(self) -> tuple[int, int]:
        """(height, width)."""
        return self.height, self.width

    def _described(self) -> str:
        if self.hw == (1, 1):
            return f"length {describe_length(self.length)}"
        return f"{self.height}x{self.width}" if self.length == 1 else "{2}x{0}x{1}".format(*self)


def as_shape(name: str, value: Any) -> Shape:
    """A checked Shape, from a Shape or a (height, width) pair."""
    if not isinstance(value, (Sequence, np.ndarray)) or len(value) not in (2, 3):
        raise ValueError(f"{name} must be a Shape or a (height, width) pair, not {value!r}")
    length = positive(f"the length of {name}", value[2]) if len(value) == 3 else 1
    return Shape(whole(f"the height of {name}", value[0]), whole(f"the width of {name}", value[1]), length)


def describe_length(length: float) -> str:
    return f"{round(length, 3)} s" if isinstance(length, float) else str(length)


def describe(shape: Shape) -> str:
    """A shape in a message: "480x640", "16x480x640" (frames first) or "length 3.5 s"."""
    return shape._described()


class Sizes:
    """The shapes of many samples as columns, one row a sample. A column left out is all ones.

    >>> Sizes(height=[480, 500], width=[640, 375])[1]
    Shape(height=500, width=375, length=1)
    """

    def __init__(
        self, height: ArrayLike | None = None, width: ArrayLike | None = None, length: ArrayLike | None = None
    ) -> None:
        self.height = _column("height", height)
        self.width = _column("width", width)
        self.length = _column("length", length)
        rows = {name: len(c) for name, c in zip(Shape._fields, self._given) if c is not None}
        if not rows or (height is None) != (width is None):
            raise ValueError("Sizes needs height and width, or length, or all three")
        if len(set(rows.values())) > 1:
            raise ValueError(f"the columns of Sizes must have one row a sample, but have {rows}")
        self._rows = max(rows.values())

    @property
    def _given(self) -> tuple[Array | None, ...]:
        return self.height, self.width, self.length

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> Shape:
        height, width, length = (1 if c is None else c[row].item() for c in self._given)
        return Shape(int(height), int(width), length)

    def __repr__(self) -> str:
        return f"<Sizes of {len(self)} samples>"

    def take(self, rows: Array | slice) -> Sizes:
        """The given rows, as new Sizes."""
        return Sizes(*(None if c is None else c[rows] for c in self._given))

    def followed_by(self, others: Sequence[Sizes]) -> Sizes:
        return Sizes(*map(np.concatenate, zip(*(each.columns() for each in (self, *others)))))

    def columns(self) -> tuple[Array, Array, Array]:
        """Height, width and length, with ones for a column left out."""
        ones = np.broadcast_to(np.int64(1), len(self))
        height, width, length = (ones if c is None else c for c in self._given)
        return height, width, length

    def valid(self) -> Array:
        """True for each row whose values are all finite and above zero."""
        good = np.ones(len(self), bool)
        for column in self._given:
            if column is not None:
                good &= (column > 0) & np.isfinite(column)
        return good

    def require(self, measures: Measures, who: str) -> None:
        """Refuse sizes that lack the columns `who` sorts by."""
        if measures == "picture" and self.height is None:
            raise ValueError(f"{who} needs heights and widths; pass Sizes(height=..., width=...)")
        if measures == "length" and self.length is None:
            raise ValueError(f"{who} needs lengths; pass Sizes(length=...)")


def as_sizes(sizes: Sizes | Iterable[Sequence[float]]) -> Sizes:
    """Sizes, from Sizes or from Shapes or (height, width) pairs."""
    if isinstance(sizes, Sizes):
        return sizes
    try:
        return Sizes(*zip(*sizes))
    except TypeError:
        raise TypeError("sizes must be a Sizes(height=, width=, length=) or a list of Shapes") from None


def _column(name: str, values: ArrayLike | None) -> Array | None:
    if values is None:
        return None
    column = np.asarray(values)
    if column.ndim != 1 or column.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be one number a sample, not {column.dtype} of shape {column.shape}")
    return column


class Step(NamedTuple):
    """What a schedule asks of one step, on every rank."""

    shape: Shape
    batch_size: int
    lr_scale: float = 1.0
    batch_multiple: int = 1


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


class Span(NamedTuple):
    """A `__span__`. torch's loader would turn a plain tuple into a list."""

    start: float
    stop: float

    @staticmethod
    @functools.lru_cache(1 << 14, typed=True)
    def of(whole: float) -> Span:
        """All of a sample."""
        return Span(type(whole)(0), whole)
