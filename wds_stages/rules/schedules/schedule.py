"""What a schedule must offer, and how its shapes are given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from ...core.shape import Shape, Step, as_shape


class Schedule(Protocol):
    """Maps a global step to a shape and a batch size. Implement this for a schedule of your own.

    One more member is optional: `choices`, a list of Steps, declares that the schedule only takes those
    equally often and in any order, which gives planned epochs a constant length. A subclass that overrides `at`
    is followed step by step, unless its class declares `choices` again.
    """

    def at(self, step: int, seed: int = 0) -> Step:
        """The settings of this step. They must depend on `step` and `seed` alone."""


def side_or_shape(name: str, given: int | Sequence[float]) -> Shape:
    return as_shape(name, given if isinstance(given, Iterable) else (given, given))
