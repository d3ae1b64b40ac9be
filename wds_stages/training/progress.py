"""Counts the batches that a `WebLoader` hands over, and moves from one epoch to the next."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..core.checks import whole
from ..execution.planned.agreement import differences
from ..execution.planned.indexed_shards import IndexedShards
from ..execution.planned.planning import Prepared
from ..execution.planned.position import Leg, Position, read_state, write_state
from ..execution.run import Counts
from ..rules.rule import ScheduleRule
from .feed import Parcel


class Progress:
    """`start` is where the next pass begins: an epoch's start, or the place of a loaded state."""

    def __init__(self, steps: int | None, epoch: int) -> None:
        self.steps = steps
        self.start, self.taken, self.counts = Position(epoch), 0, Counts()

    def set_epoch(self, epoch: int) -> None:
        epoch = whole("epoch", epoch, 0)
        self.move_to(self.start if epoch == self.start.epoch else self.beginning_of(epoch))

    def move_to(self, position: Position) -> None:
        self.start, self.taken = position, 0

    def state_dict(self) -> dict[str, Any]:
        return write_state(self.here(), self.data())

    def load_state_dict(self, state: Any) -> None:
        position, data = read_state(state)
        if data != self.data():
            raise ValueError(
                f"the loader state is from other data: {differences(self.data(), data, 'in the state')}. "
                "Use the same shards, filters and seed, or start an epoch afresh with set_epoch"
            )
        self.move_to(self.checked(position))

    def step(self) -> int:
        return self.start.steps + self.taken

    def beginning_of(self, epoch: int) -> Position:
        raise NotImplementedError

    def here(self) -> Position:
        raise NotImplementedError

    def data(self) -> dict[str, Any]:
        raise NotImplementedError

    def checked(self, position: Position) -> Position:
        raise NotImplementedError

    def length(self) -> int:
        raise NotImplementedError

    def batches(self, loader: Any) -> Iterator[Any]:
        """One pass. It reads `start` at the first `next`, since Lightning calls `iter` before `set_epoch`."""
        raise NotImplementedError


class PlannedProgress(Progress):
    def __init__(self, dataset: IndexedShards, steps: int | None) -> None:
        super().__init__(steps, dataset.epoch)
        rule = dataset.planning.rule
        self._continuous = isinstance(rule, ScheduleRule) and rule.continuous
        if steps is not None and not self._continuous:
            raise ValueError("a planned epoch has its own exact length, so remove steps=; len(loader) gives it")
        self._dataset, self._agreed = dataset, False
        self.resizable = True  # Lightning reads the length before it loads a state
        self._held: tuple[Any, Prepared] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def step(self) -> int:
        return self._prepared(self.start).done + self.taken

    def beginning_of(self, epoch: int) -> Position:
        return Position(epoch)

    def here(self) -> Position:
        if self._dataset.count_changer:
            raise TypeError(
                f"the loader has no state, since the step {self._dataset.count_changer} can change the count"
            )
        return self._prepared(self.start).position.after(self.taken) if self.taken else self.start

    def data(self) -> dict[str, Any]:
        return {"source": "planned", **self._dataset.planning.data}

    def checked(self, position: Position) -> Position:
        if not position.steps:
            return position
        settled = self._prepared(position).position
        if not self.resizable and not settled.legs[-1].steps and (self._continuous or settled.steps):
            raise ValueError(
                f"this checkpoint is from the middle of a run on {settled.legs[-2].world_size} rank(s), and the "
                "world size or batch size has changed. Lightning cannot follow an epoch whose length changes; "
                "resume with the same ones, or from a checkpoint at an epoch's end"
            )
        return replace(position, epoch=settled.epoch)

    def length(self) -> int:
        self._dataset.require_length()
        return self._dataset.length_of(self._prepared(self.start))

    def batches(self, loader: Any) -> Iterator[Any]:
        start, dataset = self.start, self._dataset
        prepared = self._prepared(start)
        if not self._agreed:
            dataset.check_ranks(prepared)
            self._agreed = True
        exact = not dataset.count_changer
        left = dataset.length_of(prepared) - prepared.done if exact else None
        self.taken, self.counts, taken = 0, Counts(), 0
        loader.dataset.start_at(start)
        for parcel in loader:
            self.counts.add(parcel.counts)
            if exact and dataset.batching and parcel.counts.batches != len(parcel.batches):
                raise ValueError(
                    "a step after the stage dropped a batch, which would put the ranks out of step; "
                    "move it before the stage, where a dropped sample becomes a marked repeat"
                )
            for batch in parcel.batches:
                taken += 1
                self._note(start, prepared, taken, last=taken == left)
                yield batch
        self._note(start, prepared, taken, last=True)

    def _note(self, start: Position, prepared: Prepared, taken: int, *, last: bool) -> None:
        if self.start is not start:
            return
        self.taken = taken
        if last:
            now = prepared.position
            first = prepared.global_step + prepared.remaining
            legs = now.after(prepared.remaining).legs if self._continuous else ()
            scheduled = self._dataset.batching and isinstance(self._dataset.planning.rule, ScheduleRule)
            self.move_to(Position(now.epoch + 1, first if scheduled else None, legs))

    def _prepared(self, position: Position) -> Prepared:
        key = position, self._dataset.ranks.get()
        if self._held is None or self._held[0] != key:
            self._held = key, self._dataset.prepare(position, self.steps)
        return self._held[1]


class StreamedProgress(Progress):
    """A state holds the place in the schedule only; the stream itself starts again."""

    def __init__(self, steps: int | None, warning: Callable[[], str | None]) -> None:
        super().__init__(steps, 0)
        self.warning = warning
        self._first_steps: dict[int, int] = {}
        self._stream: tuple[Iterator[Parcel], int] | None = None  # and the global step that it gives next

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def beginning_of(self, epoch: int) -> Position:
        unknown = self.here().global_step if epoch else 0
        return Position(epoch, epoch * self.steps if self.steps else self._first_steps.get(epoch, unknown))

    def here(self) -> Position:
        return replace(self.start, legs=(Leg(1, {}, self.step()),))

    def data(self) -> dict[str, Any]:
        return {"source": "streamed"}

    def checked(self, position: Position) -> Position:
        if self.steps and position.steps >= self.steps:
            return Position(position.epoch + 1, position.global_step)
        return position

    def length(self) -> int:
        if self.steps is None:
            raise TypeError("a streamed loader has no length of its own; pass steps=, or use ws.IndexedShards")
        return self.steps

    def batches(self, loader: Any) -> Iterator[Any]:
        if self.steps is None and (message := self.warning()):
            warnings.warn(message, stacklevel=2)
        start, self.taken, self.counts = self.start, 0, Counts()
        first, taken = start.global_step, 0
        self._first_steps[start.epoch] = start.first_step or 0
        if self._stream is not None and self._stream[1] == first:
            parcels, self._stream = self._stream[0], None
        else:
            self._stream = None
            loader.dataset.start_at(start)
            parcels = iter(loader)
        for parcel in parcels:
            self.counts.add(parcel.counts)
            for batch in parcel.batches:
                taken += 1
                if self.start is start:
                    self.taken = taken
                if start.steps + taken == self.steps:
                    self._stream = parcels, first + taken
                    self._end(start, first + taken)
                    yield batch
                    return
                yield batch
        if self.steps is not None:
            raise ValueError(
                f"the dataset ran dry after {taken} of {self.steps} steps, and gave no batch when started again; "
                "check that every rank has shards, and that the dataset can be iterated more than once"
            )
        self._end(start, first + taken)

    def _end(self, start: Position, step: int) -> None:
        if self.start is start:
            self.move_to(Position(start.epoch + 1, step))
