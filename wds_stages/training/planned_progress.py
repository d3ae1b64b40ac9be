"""Progress through exact epochs."""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..catalog.tar.reader import Reader
from ..compat import planner_1
from ..core.run import Counts
from ..execution.planned.dataset import PlannedDataset
from ..plans.course import Stretch
from ..plans.position import Position
from .feed import Parcel
from .mix_progress import MixProgress, Totals
from .progress import Progress, one_loop_only, require_same
from .state import State


@dataclass(eq=False)
class _Loop:
    """One loop over the loader. `step` counts the epoch's steps, those before `start` too."""

    start: Position
    stretch: Stretch
    step: int
    counts: Counts
    moved: bool = False  # by `skip`, so that what the workers have made is of no use

    @property
    def position(self) -> Position:
        return self.stretch.after(self.step - self.stretch.done) if self.step > self.stretch.done else self.start


class PlannedProgress(Progress):
    """`start` is where the next pass begins: an epoch's start, or the place of a loaded state."""

    def __init__(self, dataset: PlannedDataset, steps: int | None) -> None:
        super().__init__(steps)
        self.start, self._dataset, self._agreed = Position(dataset.epochs.chosen()), dataset, False
        self.mix = MixProgress(dataset, steps)
        self._before: Totals = {}  # what all ranks took of each part in this epoch, before `start`
        self._counted = self.start.epoch  # the epoch that `counts` are of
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
        endless = self._dataset.shares.rule.epoch_steps(self.steps)
        return None if self._steady(self.start) or endless else self._lengths_after(self.start)

    def _steady(self, position: Position) -> bool:
        """Whether this epoch and all after it are as long. Only a schedule or a change of a mix makes them differ."""
        changed = position.outset is not None and position.outset.epoch == position.epoch
        return (
            self._dataset.shares.rule.same_length and position.epoch >= self._dataset.source.steady_from and not changed
        )

    def _lengths_after(self, start: Position) -> Iterator[int]:
        dataset, stretch = self._dataset, self._stretch(start)
        rank, world_size = dataset.ranks.get()
        while True:
            stretch = dataset.shares.course(stretch.end, world_size, self.steps).stretch(stretch.end, rank)[0]
            yield from itertools.repeat(
                dataset.length_of(stretch), sys.maxsize if self._steady(stretch.position) else 1
            )

    def begin(self, epoch: int) -> None:
        self.move_to(self.start.start_of(epoch))

    def rewind(self) -> None:
        self._shown = None

    def move_to(self, position: Position) -> None:
        self.start, self._shown, self._before = position, None, {}

    def seek(self, steps: int) -> None:
        """Moves to the place of a run that has taken so many steps in all, on these ranks."""
        self.move_to(self._after(Position(), self._stretch(Position()), steps))

    def skip(self, steps: int) -> None:
        here, loop = self.here(), self._shown
        before = self.mix.between(self.start, here, self._before) if loop else self._before
        position = self._after(here, loop.stretch if loop else self._stretch(here), self.step() + steps)
        self.move_to(position)
        within = position.epoch == here.epoch
        self._before = before if within else {}
        if loop in self._loops and loop is not None:
            loop.moved, loop.step = True, loop.stretch.length
            if within:
                loop.start, loop.stretch = position, self._stretch(position)
                loop.step, self._shown = loop.stretch.done, loop

    def _after(self, position: Position, stretch: Stretch, step: int) -> Position:
        """The position of a step that is counted from the start of this one's epoch."""
        while step >= stretch.length > 0:
            whole = position == position.start_of(position.epoch, position.first_step) and self._steady(position)
            if (epochs := step // stretch.length if whole else 1) > 1:
                first_step = None if position.first_step is None else position.first_step + epochs * stretch.length
                position = position.start_of(position.epoch + epochs, first_step)
            else:
                position = stretch.end
            step, stretch = step - epochs * stretch.length, self._stretch(position)
        return self.mix.course(position).seek(position, step) if step else position

    def keys_at(self, step: int) -> list[list[str]]:
        here = self.here()
        if step >= (length := (self._shown.stretch if self._shown else self._stretch(here)).length):
            raise IndexError(f"epoch {here.epoch} has {length} steps, counted from 0, and so no step {step}")
        course = self.mix.course(here)
        with contextlib.closing(Reader(self._dataset.source.shards)) as reader:
            return [self._dataset.source.keys(each, reader) for each in course.batches(course.seek(here, step))]

    def here(self) -> Position:
        if self._dataset.count_changer:
            raise TypeError(
                f"the loader has no state, since the step {self._dataset.count_changer} can change the count"
            )
        return self._shown.position if self._shown else self.start

    def parts(self, counts: Counts) -> dict[Any, dict[str, float]]:
        exact = not self._dataset.count_changer
        return self.mix.parts(self.here() if exact else self.start, counts, self._counted)

    def state_dict(self) -> dict[str, Any]:
        here = self.here()
        state = State(here, self._data(here), self._dataset.epoch_facts(here), self.mix.places(here)).plain()
        if here.steps and "places" in state:
            counts = self._shown.counts if self._shown else self.mix.own_counts(self._before)
            state["counts"] = self.mix.saved_counts(counts, self.start, here, self._before)
        return state

    def load_state_dict(self, state: Any) -> None:
        parsed = State.parse(state)
        position, changed = self._followed(parsed)
        if position.steps:
            position = self._within_epoch(position, parsed)
        elif changed and parsed.position.steps and not self.resizable:
            raise ValueError(
                "this checkpoint is from the middle of an epoch of another mix, and Lightning cannot end an epoch "
                "there; use phases=, or change the mix at a checkpoint from an epoch's end"
            )
        self.move_to(position)
        self._before = self.mix.loaded_counts(state.get("counts", [])) if position.steps else {}
        self.counts, self._counted = self.mix.own_counts(self._before), position.epoch

    def _followed(self, state: State) -> tuple[Position, bool]:
        """The state's position, once its data is known to be ours; and whether it is from another mix."""
        position, data = state.position, state.data
        problem = "other data", "Use the same shards, filters and seed"
        if state.places and self.mix.places(Position()):
            ours = self._data(Position())
            require_same({name: ours[name] for name in ("source", "seed", "shuffle")}, data, *problem)
            return self.mix.followed(state)
        # Earlier planners summed a selection otherwise.
        if state.version == 1 and data.get("selection"):
            position = replace(position, recipe=planner_1.RECIPE)
        elif state.version < 3 and position.recipe is None and self.mix.supply(position):
            position = replace(position, recipe=self._dataset.shares.blocks(position, planner=2).recipe)
        require_same(self._data(position), data, *problem)
        return state.position, False

    def _within_epoch(self, position: Position, state: State) -> Position:
        epoch_steps, facts = self._dataset.shares.rule.epoch_steps(self.steps), state.facts
        if epoch_steps is None or position.steps % epoch_steps:
            if state.version == 1 and position.legs and "stage_seed" in position.legs[-1].settings:
                facts = {"stage seed": position.legs[-1].settings["stage_seed"]} | facts  # all that it says of it
            require_same(self._dataset.epoch_facts(position), facts, "an epoch with other settings", "Restore those")
        stretch = self._stretch(position)
        if stretch.resized and not self.resizable:
            raise ValueError(
                f"this checkpoint is from the middle of a run on {position.legs[-1].world_size} rank(s), and the "
                "world size or batch size has changed. Lightning cannot follow an epoch whose length changes; "
                "resume with the same ones, or from a checkpoint at an epoch's end"
            )
        return replace(position, epoch=stretch.position.epoch)

    def batches(self, loader: Any) -> Iterator[Any]:
        dataset, first = self._dataset, self._stretch(self.start)
        if not self._agreed:
            dataset.check_ranks(first)
            self._agreed = True
        loop, exact = _Loop(self.start, first, first.done, self.mix.own_counts(self._before)), not dataset.count_changer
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
            for parcel in loader.parcels():
                yield parcel
                if parcel.stopped:
                    return
                if loop.moved or (
                    self._served is not loop and loader.num_workers and (exact or loader.persistent_workers)
                ):
                    break
            else:
                return
            loop.moved = False
            if not exact:
                raise one_loop_only()
            if loop.step == loop.stretch.length:
                return
            position = loop.position

    def _show(self, loop: _Loop, *, last: bool = False) -> None:
        if self.start is loop.start:
            self._shown, self.counts, self._counted = loop, loop.counts, loop.start.epoch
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
        return {"source": "planned", **self._dataset.shares.blocks(position).identity()}

    def _stretch(self, position: Position) -> Stretch:
        key = position, self._dataset.ranks.get()
        if self._held is None or self._held[0] != key:
            self._held = key, self._dataset.prepare(position, self.steps).stretch
        return self._held[1]
