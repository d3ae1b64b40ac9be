"""The epoch of a dataset or a sampler under a loader that keeps none. `ws.WebLoader` has its own, in its progress."""

from __future__ import annotations

import functools
import math
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .mailbox import Mailbox

# Workers that outlive an epoch are told of this many of the latest calls. Each takes under 64 bytes.
_TOLD = 1024


@functools.cache
def _mailbox(process: int) -> Mailbox:
    """One for all datasets, since it takes a file handle."""
    return Mailbox(64 * _TOLD, {})


@dataclass
class _Setting:
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    when: int = 0
    epoch: int = 0


class Epochs:
    """Follows the latest `set` on itself or on one that it was made from, and then its own passes.

    With `shared`, `set` also reaches workers that are already running.
    """

    def __init__(self, parent: Epochs | None = None, *, shared: bool = False) -> None:
        self._line: tuple[_Setting, ...] = (*(parent._line if parent else ()), _Setting())
        self._mailbox: Mailbox | None = parent._mailbox if parent else _mailbox(os.getpid()) if shared else None
        self._passed = (0, 0)  # when passes last moved it, and to which epoch
        self.name = self._line[-1].name
        self.step = 0  # the batches of all passes so far
        self.stops = (0, 0)  # the batches after which the last two passes were left early; 0 for a whole pass

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts at the epoch that was set, as one made by `compose` does."""
        return vars(self) | {"_passed": (0, 0)}

    def get(self) -> int:
        """Of the next pass."""
        return self._latest()[1]

    def chosen(self) -> int:
        """What was set, whatever passes have been made since."""
        return self._chosen()[1]

    def set(self, epoch: int) -> None:
        self.stops = (0, 0)
        self._write(self._now(), epoch)

    def suggest(self, epoch: int) -> None:
        """The same, unless an epoch has been set."""
        if self._chosen()[0] <= 1:
            self._write(1, epoch)

    def _write(self, when: int, epoch: int) -> None:
        self._line[-1].when, self._line[-1].epoch = when, epoch
        if self._mailbox:
            told = [each for each in self._mailbox.read().items() if each[0] != self.name]
            self._mailbox.write(dict([*told, (self.name, (when, epoch))][-_TOLD:]))

    def _chosen(self) -> tuple[int, int]:
        told = self._mailbox.read() if self._mailbox else {}
        when, epoch = max(tuple(told.get(each.name, (each.when, each.epoch))) for each in self._line)
        return when, epoch

    def _latest(self) -> tuple[int, int]:
        return max(self._chosen(), self._passed)

    def _now(self) -> int:
        return max(time.time_ns(), self._latest()[0] + 1)


class Pass:
    """One loop over the data, as the main process sees it. It moves the epoch on as the loop takes batches.

    `covered(taken, whole)` gives the epochs that so many batches finish. One that is left early starts again, so
    that a rank may look at some batches alone; but with `learns`, a second that is left at the same place counts.
    """

    def __init__(self, epochs: Epochs, covered: Callable[[int, bool], int], *, learns: bool = True) -> None:
        self._epochs, self._covered, self._learns = epochs, covered, learns
        self._latest, self._stops, self._moved = epochs._latest(), epochs.stops, 0
        self.epoch, self.step = self._latest[1], epochs.step

    @property
    def usual_stop(self) -> int:
        """Where the last two passes were both left, or 0."""
        return self._stops[1] if self._stops[0] == self._stops[1] else 0

    def note(self, taken: int, whole: bool) -> None:
        """`whole`: the data has ended, or a `with_epoch` has cut it."""
        if taken < 2 and not whole and not self._covered(taken, whole):
            return
        epochs = self._epochs
        epochs.step, epochs.stops = self.step + taken, (self._stops[1], 0 if whole else taken)
        moved = self._covered(taken, whole) or int(self._learns and taken == self._stops[1])
        if moved != self._moved and epochs._latest() == self._latest:  # or it has been set meanwhile
            self._moved = moved
            self._latest = epochs._passed = epochs._now(), self.epoch + moved


@dataclass
class Cut:
    """A `with_epoch`."""

    left: int  # batches


@dataclass
class Loop:
    """Counts the batches that a loop has taken from one of our steps, and knows where that loop will be cut."""

    passes: list[Pass] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    usual_stop: int = 0  # for a loop that cuts itself, with `break` or the like
    taken: int = 0

    @property
    def left(self) -> float:
        """The batches up to the next cut."""
        ahead = [*(cut.left for cut in self.cuts), self.usual_stop - self.taken]
        return min((left for left in ahead if left > 0), default=math.inf)

    def took(self, count: int = 1, *, ended: bool = False) -> None:
        self.taken += count
        for cut in self.cuts:
            cut.left -= count
        for each in self.passes:
            each.note(self.taken, ended or any(cut.left <= 0 for cut in self.cuts))
