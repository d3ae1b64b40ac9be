"""Epochs of a chosen length over a planned dataset, each going on where the last stopped."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.checks import whole
from ..core.run import Counts
from ..execution.planned.dataset import PlannedDataset
from .mix_progress import Totals
from .planned_progress import PlannedProgress
from .progress import Progress


class ShortEpochs(Progress):
    """The passes over the data go on underneath, exact as ever. A state is theirs, with the short epoch added."""

    steps: int

    def __init__(self, dataset: PlannedDataset, steps: int) -> None:
        super().__init__(steps)
        dataset.require_length()
        self._passes = PlannedProgress(dataset, None)
        self._epoch = self._first = self._taken = 0  # `_first` steps of the epoch lie before `_start`
        self._start = self._passes.start
        self._running: Iterator[Any] | None = None  # the workers go on from one epoch to the next
        self._moves = self._skips = 0
        self._before: Totals = {}  # what all ranks took of each part in those `_first` steps
        self._pending = dataset.epochs.chosen() or None  # an epoch to seek, once the ranks are known

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    @property
    def epoch(self) -> int:
        return self._epoch if self._pending is None else self._pending

    def step(self) -> int:
        return self._first + self._taken

    def length(self) -> int:
        return self.steps

    def begin(self, epoch: int) -> None:
        self._pending, self._first, self._before = epoch, 0, {}
        self.rewind()

    def rewind(self) -> None:
        if self._taken or self._pending is not None:
            self._taken, self._running, self._moves = 0, None, self._moves + 1
            self._passes.move_to(self._start)

    def parts(self, counts: Counts) -> dict[Any, dict[str, float]]:
        return self._passes.parts(counts)

    def skip(self, steps: int) -> None:
        self._settle()
        before = self._passes.mix.between(self._start, self._passes.here(), self._before)
        self._passes.move_to(self._passes.here())
        self._passes.skip(steps)
        epochs, step = divmod(self.step() + steps, self.steps)
        self._epoch, self._start, self._first, self._taken = self._epoch + epochs, self._passes.start, step, 0
        self._running, self._before, self._skips = None, {} if epochs else before, self._skips + 1

    def keys_at(self, step: int) -> list[list[str]]:
        if step >= self.steps:
            raise IndexError(f"epoch {self.epoch} has {self.steps} steps, counted from 0, and so no step {step}")
        self._settle()
        passes, ahead = copy.copy(self._passes), step - self.step()
        if (within := self._passes.step() + ahead) < 0:
            raise ValueError(f"step {step} lies in a pass over the data that has ended; load a state from before it")
        if ahead > 0:
            passes.move_to(self._passes.here())
            passes.skip(ahead)
        return passes.keys_at(passes.step() if ahead > 0 else within)

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        state = self._passes.state_dict() | {"short_epoch": [self._epoch, self.step()]}
        state.pop("counts", None)
        if self.step() and "places" in state:
            mix = self._passes.mix
            counts = self.counts if self._taken else mix.own_counts(self._before)
            state["counts"] = mix.saved_counts(counts, self._start, self._passes.here(), self._before)
        return state

    def load_state_dict(self, state: Any) -> None:
        short = state.get("short_epoch", [0, 0]) if isinstance(state, Mapping) else None
        if short is not None and not (isinstance(short, (list, tuple)) and len(short) == 2):
            raise ValueError("the loader state is damaged (its short_epoch); use another checkpoint")
        self._passes.load_state_dict(state)
        assert short is not None
        epoch, step = (whole("the state's short_epoch", number, 0) for number in short)
        self._epoch, self._first = (epoch + 1, 0) if step >= self.steps else (epoch, step)
        self._start, self._taken, self._running, self._pending = self._passes.start, 0, None, None
        self._moves += 1
        same = self._first and self._start.steps == state["steps"]
        self._before = self._passes.mix.loaded_counts(state.get("counts", [])) if same else {}
        self._passes.move_to(self._start)  # so that it does not count them too
        self.counts = self._passes.mix.own_counts(self._before)

    def batches(self, loader: Any) -> Iterator[Any]:
        self._settle()
        self.rewind()
        self.counts, self._moves = (counts := self._passes.mix.own_counts(self._before)), self._moves + 1
        moves, epoch, start, first = self._moves, self._epoch, self._start, self._first
        here, running, step, skips = start, self._running, first, self._skips
        while step < self.steps:
            if running is None or moves != self._moves:  # or another loop has moved the loader meanwhile
                self._passes.move_to(here)
                running, moves = _endless(self._passes, loader), self._moves
            batch = next(running)
            counts.add(self._passes.counts.take())
            here, self._running, self.counts = self._passes.here(), running, counts
            self._epoch, self._start, self._first, self._taken = epoch, start, first, step + 1 - first
            if step + 1 == self.steps:
                self._epoch, self._start, self._first, self._taken = epoch + 1, here, 0, 0
                self._before = {}
            yield batch
            step += 1
            if skips != self._skips and step < self.steps:
                step = self._first if self._epoch == epoch else self.steps
                here, start, first, running, skips = self._start, self._start, self._first, None, self._skips

    def _settle(self) -> None:
        if self._pending is not None:
            self._passes.seek(self._pending * self.steps)
            self._epoch, self._start, self._pending = self._pending, self._passes.start, None


def _endless(passes: PlannedProgress, loader: Any) -> Iterator[Any]:
    """No method, since a cycle through its owner would keep the workers alive until the garbage is collected."""
    while True:
        begun, any_batch = passes.step(), False
        for batch in passes.batches(loader):
            any_batch = True
            yield batch
        if not (any_batch or begun):
            raise ValueError("a whole pass over the data gave this rank no batch; use more data or fewer ranks")
