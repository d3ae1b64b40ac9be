"""Progress through a stream."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..core.run import Counts
from ..plans.position import Leg, Position
from .feed import Parcel
from .progress import Progress, one_loop_only, require_same
from .state import State

_DATA = {"source": "streamed"}


class StreamedProgress(Progress):
    """A state holds the place in the schedule only; the stream itself starts again."""

    def __init__(self, steps: int | None, warning: Callable[[], str | None]) -> None:
        super().__init__(steps)
        self.start, self.taken, self.warning = Position(), 0, warning
        self._served: object = None  # the loop that the workers were last started for
        self._stops = (0, 0)  # the batches after which the last two passes were left early; 0 for a whole pass
        self._first_steps: dict[int, int] = {}
        self._stream: tuple[Iterator[Parcel], int] | None = None  # and the global step that it gives next

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    @property
    def epoch(self) -> int:
        return self.start.epoch

    def step(self) -> int:
        return self.start.steps + self.taken

    def begin(self, epoch: int) -> None:
        unknown = self._here().global_step if epoch else 0
        self._move_to(Position(epoch, epoch * self.steps if self.steps else self._first_steps.get(epoch, unknown)))

    def rewind(self) -> None:
        self.taken = 0

    def state_dict(self) -> dict[str, Any]:
        return State(self._here(), dict(_DATA), {}).plain()

    def load_state_dict(self, state: Any) -> None:
        position, data, *_ = State.parse(state)
        require_same(_DATA, data, "other data", "Use the same shards, filters and seed")
        over = self.steps and position.steps >= self.steps
        self._move_to(Position(position.epoch + 1, position.global_step) if over else replace(position, recipe=None))

    def length(self) -> int:
        if self.steps is None:
            raise TypeError("a streamed loader has no length of its own; pass steps=, or use ws.IndexedShards")
        return self.steps

    def batches(self, loader: Any) -> Iterator[Any]:
        if self.steps is None and (message := self.warning()):
            warnings.warn(message, stacklevel=2)
        start, self.taken, self.counts = self.start, 0, Counts()
        first, taken, stops = start.global_step, 0, self._stops
        self._first_steps[start.epoch] = start.first_step or 0
        if self._stream is not None and self._stream[1] == first:
            parcels, self._stream = self._stream[0], None
        else:
            self._stream = None
            loader.start_at(start, stops[1] if stops[0] == stops[1] else 0)
            parcels = iter(loader)
        self._served = loop = object()
        for parcel in parcels:
            self.counts.add(parcel.counts)
            if parcel.stopped:
                if self.steps is not None:
                    raise ValueError("the handler asked to stop, but steps= promises every rank a full epoch")
                break
            for batch in parcel.batches:
                if (taken := taken + 1) > 1:
                    self._stops = stops[1], taken
                if self.start is start:
                    self.taken = taken
                if start.steps + taken == self.steps:
                    self._stream = parcels, first + taken
                    self._end(start, first + taken)
                    yield batch
                    return
                yield batch
            if self._served is not loop and loader.persistent_workers:
                raise one_loop_only()
        if self.steps is not None:
            raise ValueError(
                f"the dataset ran dry after {taken} of {self.steps} steps, and gave no batch when started again; "
                "check that every rank has shards, and that the dataset can be iterated more than once"
            )
        self._end(start, first + taken)

    def _end(self, start: Position, step: int) -> None:
        self._stops = 0, 0
        if self.start is start:
            self._move_to(Position(start.epoch + 1, step))

    def _here(self) -> Position:
        return replace(self.start, legs=(Leg(1, {}, self.step()),))

    def _move_to(self, position: Position) -> None:
        self.start, self.taken = position, 0
