"""How many samples a rank takes, step by step."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ..core.shape import Array, Step

_ROUNDS = 1021  # orders that are drawn, and then used again


class Pace(Protocol):
    """Steps count from the start of a leg."""

    def taken(self, steps: int) -> int:
        """The samples in the first `steps` batches."""

    def within(self, samples: int, most: int = sys.maxsize) -> int:
        """How many whole batches so many samples fill, up to `most`."""

    def forms(self, start: int, stop: int) -> tuple[Sequence[Step], Array]:
        """Some forms, and the one that each of these steps has."""


class Walk:
    """Asks a schedule for one step after another."""

    def __init__(self, at: Callable[[int], Step], origin: int) -> None:
        self._at, self._origin = at, origin
        self._found: dict[Step, int] = {}
        self._form: list[int] = []
        self._taken = [0]

    def taken(self, steps: int) -> int:
        while len(self._form) < steps:
            form = self._at(self._origin + len(self._form))
            self._form.append(self._found.setdefault(form, len(self._found)))
            self._taken.append(self._taken[-1] + form.batch_size)
        return self._taken[steps]

    def within(self, samples: int, most: int = sys.maxsize) -> int:
        while self._taken[-1] <= samples and len(self._form) < most:
            self.taken(len(self._taken))
        return min(most, bisect.bisect_right(self._taken, samples) - 1)

    def forms(self, start: int, stop: int) -> tuple[Sequence[Step], Array]:
        self.taken(stop)
        return list(self._found), np.array(self._form[start:stop], np.int32)


class Rounds:
    """Takes each choice once a round, in a drawn order.

    The round that `samples` do not fill keeps the given order, so that the number of steps is never drawn.

    >>> from wds_stages import Shape
    >>> pace = Rounds([Step(Shape(), 3), Step(Shape(), 1)], 11, None)
    >>> pace.taken(3), pace.within(11)
    (7, 5)
    """

    def __init__(self, choices: Sequence[Step], samples: int, rng: np.random.Generator | None) -> None:
        self._choices, self._sizes = choices, np.array([choice.batch_size for choice in choices])
        self._round = int(self._sizes.sum())
        self._whole = samples // self._round
        plain = np.tile(np.arange(len(choices), dtype=np.int32), (min(_ROUNDS, self._whole + 1), 1))
        self._orders = rng.permuted(plain, axis=1) if rng else plain  # rounds × choices

    def taken(self, steps: int) -> int:
        rounds, more = divmod(steps, len(self._choices))
        return rounds * self._round + int(self._sizes[self.forms(steps - more, steps)[1]].sum())

    def within(self, samples: int, most: int = sys.maxsize) -> int:
        rounds, more = divmod(samples, self._round)
        start = rounds * len(self._choices)
        sizes = self._sizes[self.forms(start, start + len(self._choices))[1]]
        return min(most, start + int(np.cumsum(sizes).searchsorted(more, "right")))

    def forms(self, start: int, stop: int) -> tuple[Sequence[Step], Array]:
        rounds, place = np.divmod(np.arange(start, stop), len(self._choices))
        return self._choices, np.where(rounds < self._whole, self._orders[rounds % len(self._orders), place], place)
