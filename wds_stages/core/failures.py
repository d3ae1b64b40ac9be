"""Passes errors to a handler, and ends a stream in which everything fails."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar

from .errors import Handler
from .limits import limit, past
from .process import worker_place

# Before anything has succeeded, the same error this often means that an endless source is going round.
_ROUNDS = 8
# Where `ws.WebLoader` is told that a handler asked to stop, so that it stops all its workers.
STOPS: ContextVar[list[Exception] | None] = ContextVar("wds_stages_stops", default=None)


class Failures:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self._any_good = False
        self._in_a_row = 0
        self._messages: Counter[str] = Counter()
        self._last: Exception | None = None

    def succeeded(self) -> None:
        self._any_good, self._in_a_row = True, 0

    def report(self, error: Exception) -> bool:
        """The handler's answer: whether to go on."""
        if not self.handler(error):
            if (stops := STOPS.get()) is not None:
                stops.append(error)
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
