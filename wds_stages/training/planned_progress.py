"""Progress through exact epochs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..compat import planner_1
from ..core.run import Counts
from ..execution.planned.dataset import PlannedDataset
from ..plans.course import Stretch
from ..plans.position import Position
from .feed import Parcel
from .progress import Progress, one_loop_only, require_same
from .state import State


@dataclass(eq=False)
class _Loop:
    """One loop over the loader. `step` counts the epoch's steps, those before `start` too."""

    start: Position
    stretch: Stretch
    step: int
    counts: Counts = field(default_factory=Counts)

    @property
    def position(self) -> Position:
        return self.stretch.after(self.step - self.stretch.done) if self.step > self.stretch.done else self.start


class PlannedProgress(Progress):
    """`start` is where the next pass begins: an epoch's start, or the place of a loaded state."""

    def __init__(self, dataset: PlannedDataset, steps: int | None) -> None:
        super().__init__(steps)
        self.start, self._dataset, self._agreed = Position(dataset.epochs.chosen()), dataset, False
        self._held: tuple[Any, Stretch] | None = None
        self._loops: list[_Loop] = []  # that are under way
        self._shown: _Loop | None = None  # whose place is the loader's
        self._served: _Loop | None = None  # that the workers were last started for

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None, "_loops": [], "_served": None}

    @property
    def epoch(self) -> int:
        return self.start.epoch

    def step(self) -> int:
        return self._shown.step if self._shown else self._stretch(self.start).done

    def length(self) -> int:
        self._dataset.require_length()
        return self._dataset.length_of(self._stretch(self.start))

    def later_lengths(self) -> Iterator[int] | None:
        rule = self._dataset.shares.rule
        return None if rule.same_length or rule.epoch_steps(self.steps) else self._lengths_after(self.start)

    def _lengths_after(self, start: Position) -> Iterator[int]:
        dataset, stretch = self._dataset, self._stretch(start)
        rank, world_size = dataset.ranks.get()
        while True:
            stretch = dataset.shares.course(stretch.end, world_size, self.steps).stretch(stretch.end, rank)[0]
            yield dataset.length_of(stretch)

    def begin(self, epoch: int) -> None:
        self.move_to(Position(epoch))

    def rewind(self) -> None:
        self._shown = None

    def move_to(self, position: Position) -> None:
        self.start, self._shown = position, None

    def seek(self, steps: int) -> None:
        """Moves to the place of a run that has taken so many steps in all, on these ranks."""
        dataset, start = self._dataset, Position()
        world_size = dataset.ranks.get()[1]
        while steps >= (stretch := self._stretch(start)).length:
            # Only a schedule makes one epoch longer than another.
            epochs = steps // stretch.length if dataset.shares.rule.same_length else 1
            start, steps = Position(start.epoch + epochs), steps - epochs * stretch.length
        self.move_to(dataset.shares.course(start, world_size, self.steps).seek(start, steps) if steps else start)

    def here(self) -> Position:
        if self._dataset.count_changer:
            raise TypeError(
                f"the loader has no state, since the step {self._dataset.count_changer} can change the count"
            )
        return self._shown.position if self._shown else self.start

    def parts(self) -> dict[str, dict[str, float]]:
        return self._dataset.shares.blocks(self.start.recipe).shares

    def state_dict(self) -> dict[str, Any]:
        here = self.here()
        return State(here, self._data(here), self._dataset.epoch_facts()).plain()

    def load_state_dict(self, state: Any) -> None:
        position, data, facts, version = State.parse(state)
        # The first version summed a selection otherwise, and so does whatever still follows its planner.
        ours = self._data(
            replace(position, recipe=planner_1.RECIPE) if version == 1 and data.get("selection") else position
        )
        require_same(ours, data, "other data", "Use the same shards, filters and seed")
        if not position.steps:
            return self.move_to(position)
        epoch_steps = self._dataset.shares.rule.epoch_steps(self.steps)
        if epoch_steps is None or position.steps % epoch_steps:
            if position.legs and "stage_seed" in position.legs[-1].settings:  # all that version 1 says of it
                facts = {"stage seed": position.legs[-1].settings["stage_seed"]} | facts if version == 1 else facts
            require_same(self._dataset.epoch_facts(), facts, "an epoch with other settings", "Restore those")
        stretch = self._stretch(position)
        if stretch.resized and not self.resizable:
            raise ValueError(
                f"this checkpoint is from the middle of a run on {position.legs[-1].world_size} rank(s), and the "
                "world size or batch size has changed. Lightning cannot follow an epoch whose length changes; "
                "resume with the same ones, or from a checkpoint at an epoch's end"
            )
        self.move_to(replace(position, epoch=stretch.position.epoch))

    def batches(self, loader: Any) -> Iterator[Any]:
        dataset, first = self._dataset, self._stretch(self.start)
        if not self._agreed:
            dataset.check_ranks(first)
            self._agreed = True
        loop, exact = _Loop(self.start, first, first.done), not dataset.count_changer
        self._loops.append(loop)
        self._show(loop)
        try:
            for parcel in self._parcels(loader, loop, exact):
                loop.counts.add(parcel.counts)
                if parcel.ended:
                    continue
                loop.stretch, loop.step = parcel.stretch or loop.stretch, loop.step + 1
                if not parcel.batches:
                    self._lost_one()
                self._show(loop, last=exact and loop.step == dataset.length_of(loop.stretch))
                yield from parcel.batches
            self._show(loop, last=True)
        finally:
            self._loops.remove(loop)
            # A look at a batch leaves the place with the loop that it interrupted.
            for other in self._loops if self._shown is loop else ():
                if other.step > loop.step:
                    self._show(other)

    def _parcels(self, loader: Any, loop: _Loop, exact: bool) -> Iterator[Parcel]:
        """If another loop takes the workers meanwhile, it starts them again from this one's place."""
        position = loop.start
        while True:
            self._served = loop
            loader.start_at(position)
            for parcel in loader:
                yield parcel
                if parcel.stopped:
                    return
                if self._served is not loop and loader.num_workers and (exact or loader.persistent_workers):
                    break
            else:
                return
            if not exact:
                raise one_loop_only()
            if loop.step == loop.stretch.length:
                return
            position = loop.position

    def _show(self, loop: _Loop, *, last: bool = False) -> None:
        if self.start is loop.start:
            self._shown, self.counts = loop, loop.counts
            if last:
                self.move_to(loop.stretch.end)

    def _lost_one(self) -> None:
        if self._dataset.batching:
            raise ValueError(
                "a step after the stage dropped a batch, which would put the ranks out of step; "
                "move it before the stage, where a dropped sample becomes a marked repeat"
            )
        if self._dataset.ranks.get()[1] > 1:
            warnings.warn(
                "a sample was dropped with no stage to fill its place, so the ranks now stand at different steps, and "
                "each must save and load its own state; compose ws.batched(n), or filter with where()",
                stacklevel=4,
            )

    def _data(self, position: Position) -> dict[str, Any]:
        return {"source": "planned", **self._dataset.shares.blocks(position.recipe).identity()}

    def _stretch(self, position: Position) -> Stretch:
        key = position, self._dataset.ranks.get()
        if self._held is None or self._held[0] != key:
            self._held = key, self._dataset.prepare(position, self.steps).stretch
        return self._held[1]
