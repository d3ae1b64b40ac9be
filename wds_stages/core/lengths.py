"""Sizes with several lengths, each on an axis with a name, such as seconds of audio and tokens of text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .shape import Array, Shape, Sizes, describe_length


class Lengths(dict[str, Any]):
    """Lengths by the names of their axes, as items and as attributes.

    >>> Lengths(audio=2.5, text=9).text
    9
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no axis {name!r}, only {list(self)}", name=name) from None


class NamedShape(Shape):
    """Its `length` is that on the first axis."""

    lengths: Lengths

    @classmethod
    def of(cls, lengths: Mapping[str, float] | Iterable[tuple[str, float]]) -> NamedShape:
        named = Lengths(lengths)
        shape = cls(1, 1, next(iter(named.values())))
        shape.lengths = named
        return shape

    def _described(self) -> str:
        return " and ".join(f"{name} {describe_length(length)}" for name, length in self.lengths.items())


def lengths_of(shape: Shape) -> Lengths:
    assert isinstance(shape, NamedShape)
    return shape.lengths


class NamedSizes(Sizes):
    """Many samples' lengths. Its `length` is the first axis, and the others may be 0."""

    def __init__(self, lengths: Mapping[str, Array]) -> None:
        self.lengths = dict(lengths)
        super().__init__(length=next(iter(self.lengths.values())))

    def __getitem__(self, row: int) -> Shape:
        return NamedShape.of((name, column[row].item()) for name, column in self.lengths.items())

    def take(self, rows: Array | slice) -> NamedSizes:
        return NamedSizes({name: column[rows] for name, column in self.lengths.items()})

    def followed_by(self, others: Sequence[Sizes]) -> NamedSizes:
        parts = [self, *map(named_sizes, others)]
        return NamedSizes({name: np.concatenate([each.lengths[name] for each in parts]) for name in self.lengths})

    def valid(self) -> Array:
        table = self.table()
        good: Array = super().valid() & (np.isfinite(table) & (table >= 0)).all(1)
        return good

    def table(self) -> Array:
        """Samples × axes."""
        return np.stack(list(self.lengths.values()), 1, dtype=np.float64)


def named_sizes(sizes: Sizes | None) -> NamedSizes:
    if not isinstance(sizes, NamedSizes):
        raise TypeError("this stage's size has named axes, so give its sizes as a dict of arrays by those names")
    return sizes
