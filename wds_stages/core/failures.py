"""Passes errors to a handler, and ends a stream in which everything fails."""

from __future__ import annotations

from collections import Counter

from .errors import Handler
from .limits import limit, past
from .process import worker_place
from .run import CURRENT

# Before anything has succeeded, the same error this often means that an endless source is going round.
_ROUNDS = 8


class Stop(Exception):
    """The handler answered False to the error that is this one's cause."""


class Failures:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self._any_good = False
        self._in_a_row = 0
        self._messages: Counter[str] = Counter()
        self._last: Exception | None = None

    def succeeded(self) -> None:
        self._any_good, self._in_a_row = True, 0

    def skip(self, error: Exception) -> None:
        """Returns if the handler says to go on, and else raises Stop."""
        if not self.report(error):
            raise Stop from error

    def report(self, error: Exception) -> bool:
        """The handler's answer: whether to go on."""
        if not self.handler(error):
            if (run := CURRENT.get()) is not None:
                run.stopped = True
            elif worker_place()[1] > 1:
                raise ValueError(
                    f"the handler asked to stop, which only ws.WebLoader can pass on to the other workers: {error}"
                ) from error
            return False
        self._last = error
        self._in_a_row += 1
        if self._in_a_row > limit("failures_in_a_row"):
            raise ValueError(f"the last error was: {error}. Failures in a row are {past('failures_in_a_row')}")
        if not self._any_good:
            self._messages[str(error)] += 1
            if self._messages[str(error)] >= _ROUNDS:
                self.finish()
        return True

    def finish(self) -> None:
        """Call at the end of a stream."""
        if self._last is not None and not self._any_good:
            raise ValueError(
                f"the handler skipped everything ({self._in_a_row} failures); the last was: {self._last}"
            ) from self._last
