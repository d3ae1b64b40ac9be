"""What becomes of a sample that is longer than a row, or than `max_length`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.checks import one_of
from ..core.shape import Array, Sizes, Span, describe_length
from ..plans.population import Population

CHOICES = ("error", "truncate", "window", "split")
# Seconds that pass a whole number of pieces by less than this share of one are an error of rounding.
_ROUNDING = 1e-9
# A size that asks for more is likely wrong, and its pieces would fill the memory before any was read.
MOST_PIECES = 100_000


@dataclass(frozen=True)
class Overlong:
    most: float
    choice: str
    argument: str  # the one that set `most`

    def __post_init__(self) -> None:
        one_of("overlong", self.choice, CHOICES)

    @property
    def cuts(self) -> bool:
        return self.choice != "error"

    @property
    def used_length(self) -> float:
        """The most that an epoch takes of one sample."""
        return self.most if self.choice in ("truncate", "window") else np.inf

    @property
    def kind(self) -> str:
        """For a state, in which the pieces of a sample must stay what they were."""
        return f", {self.choice} at {self.most:.17g}" if self.cuts else ""

    def evaluation(self) -> Overlong:
        """A fresh window in each epoch would make two evaluations differ."""
        return replace(self, choice="truncate") if self.choice == "window" else self

    def problem(self, length: float) -> str:
        if self._too_many(length):
            return (
                f"is {describe_length(length)} long, which is over {MOST_PIECES:,} pieces of {self.most:.10g}; "
                "fix its size, or cut it into parts when you write it"
            )
        return (
            f"is {describe_length(length)} long, over the {self.argument} of {self.most:.10g}; raise that, or pass "
            'overlong="truncate", "window" or "split"'
        )

    def _too_many(self, whole: Any) -> Any:
        """Such a sample is left whole, so that it fits no batch."""
        return (whole > MOST_PIECES * self.most) & (self.choice == "split")

    def _pieces(self, whole: Any) -> Any:
        """How often a sample of this length comes; or the same for an array of lengths."""
        if self.choice != "split":
            return np.ones_like(whole, np.int64)
        pieces = np.maximum(1, np.ceil(whole / self._most_as(whole) - _ROUNDING))
        return np.where(self._too_many(whole), 1, pieces).astype(np.int64)

    def _length(self, whole: Any, piece: Any) -> Any:
        """Of a piece, in the type of the whole."""
        most = self._most_as(whole)
        return np.where(self._too_many(whole), whole, np.minimum(whole - piece * most, most))

    def span(self, whole: float, piece: int, rng: Callable[[], np.random.Generator]) -> Span:
        """Where a piece lies. `rng` makes the generator that places a window.

        >>> Overlong(4, "split", "capacity").span(10, 2, np.random.default_rng)
        Span(start=8, stop=10)
        """
        kind, most = type(whole), self._most_as(whole)
        if self.choice == "window" and whole > most:
            start = kind(rng().random() * (whole - most + (kind is int)))
            return Span(start, min(whole, start + most))
        return Span(piece * most, min(whole, (piece + 1) * most))

    def lengths(self, whole: float) -> list[float]:
        """Of each piece of one sample."""
        if whole <= self.most or self._too_many(whole):
            return [whole]
        result: list[float] = self._length(whole, np.arange(self._pieces(whole))).tolist()
        return result

    def items(self, population: Population) -> Population:
        """A row for each piece, with its own length. The marks "whole" and "piece" say what it is cut from."""
        if not self.cuts or population.sizes is None or not len(population):
            return population
        if self.choice == "split":
            sizes = population.member_sizes()
            population = population.repeated(self._pieces(np.where(sizes.valid(), sizes.columns()[2], 1)), "piece")
        piece = population.marks.get("piece", 0)
        assert population.sizes is not None and population.true_sizes is not None
        return replace(
            population,
            sizes=self._cut(population.sizes, piece),
            real_sizes=population.real_sizes and self._cut(population.real_sizes, piece),
            marks={**population.marks, "whole": _wide(population.true_sizes)},
        )

    def strata(self, sizes: Sizes) -> tuple[Sizes, Array]:
        """The sizes of the first pieces, and a label that is the same only for samples with as many pieces."""
        lengths = _wide(sizes)
        if not self.cuts:
            return sizes, np.where(lengths > self.most, -1, 0)
        return self._cut(sizes, 0), np.where(self._too_many(lengths), -1, self._pieces(lengths) - 1)

    def _most_as(self, lengths: Any) -> float:
        seconds = lengths.dtype.kind == "f" if isinstance(lengths, np.ndarray) else isinstance(lengths, float)
        return float(self.most) if seconds else max(1, int(self.most))

    def _cut(self, sizes: Sizes, piece: Any) -> Sizes:
        lengths = _wide(sizes)
        return Sizes(sizes.height, sizes.width, np.where(sizes.valid(), self._length(lengths, piece), lengths))


def _wide(sizes: Sizes) -> Array:
    lengths = sizes.columns()[2]
    return lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64, copy=False)
