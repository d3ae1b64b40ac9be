"""A planned dataset's iterator, for loaders other than ours. Some, such as torchdata's, keep a state of their own."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from ...core.checks import whole
from ...core.process import worker_place
from ...core.run import CURRENT, Counts
from ...plans.position import Position
from ..epochs import Loop
from ..stock import planned_loop, refuse_second_split
from .agreement import known_differences
from .worker_steps import NOTHING

if TYPE_CHECKING:
    from .dataset import PlannedDataset

VERSION = 2
_PLANNER_OF_VERSION_1 = 2


class Resumable:
    """One worker's turns of an epoch.

    Without `state_dict`, a loader with a state would count batches and replay them, in whatever epoch is set then.
    """

    def __init__(self, dataset: PlannedDataset) -> None:
        self._dataset, self._loop = dataset, Loop()
        self._start: Position | None = None  # chosen at first use, since Lightning calls `iter` before `set_epoch`
        self._taken, self._noted_from = 0, 0.0
        self._turns: Generator[tuple[Any, Any], None, None] | None = None
        self._state: dict[str, Any] | None = None

    def __iter__(self) -> Resumable:
        return self

    def __next__(self) -> Any:
        for _, item in self._turns or self._begun():
            self._taken += 1
            if item is not NOTHING:
                if self._taken >= self._noted_from:
                    self._loop.took(self._taken - self._loop.taken)
                return item
        self._loop.took(0, ended=True)
        raise StopIteration

    def close(self) -> None:
        if self._turns is not None:
            self._turns.close()

    def state_dict(self) -> dict[str, Any]:
        if self._state is None:
            stretch = self._dataset.prepare(self._settled()).stretch
            start = Position(stretch.position.epoch, recipe=stretch.position.recipe)
            self._state = {"version": VERSION, **start.plain(), "facts": self._facts(self._settled())}
        return self._state | {"taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("version")) not in (1, VERSION):
            raise ValueError(f"the dataset's state has version {version!r}, not {VERSION}; upgrade wds-stages")
        recipe = self._dataset.shares.blocks().recipe._replace(planner=_PLANNER_OF_VERSION_1)
        start = Position(whole("epoch", state["epoch"], 0), recipe=recipe) if version == 1 else Position.parse(state)
        if found := known_differences(self._facts(start), state["facts"]):
            raise ValueError(
                f"this loader can resume only with the same data, settings and ranks, but {found}; "
                "ws.WebLoader resumes on any number of ranks"
            )
        self.close()
        self._settled()  # so that the end of this pass moves the dataset on
        self._start, self._taken, self._turns, self._state = start, whole("taken", state["taken"], 0), None, None
        if worker_place()[0] == 0:
            self._dataset.epochs.suggest(start.epoch + 1)

    def _settled(self) -> Position:
        if self._start is None:
            epoch, self._loop = planned_loop(self._dataset, self._dataset.epochs)
            self._start = Position(epoch)
        return self._start

    def _begun(self) -> Generator[tuple[Any, Any], None, None]:
        dataset, run = self._dataset, CURRENT.get()
        refuse_second_split(dataset)
        prepared = dataset.prepare(self._settled())
        if not dataset.checked:
            dataset.check_ranks(prepared.stretch)
            dataset.checked = True
        if dataset.batching is None:  # samples come too quickly to note each
            self._noted_from = min(dataset.length_of(prepared.stretch), self._loop.left)
        counts = run.counts if run and dataset.batching else Counts()
        self._turns = dataset.iterate(prepared, None, counts, self._taken)
        return self._turns

    def _facts(self, start: Position) -> dict[str, Any]:
        return self._dataset.facts(self._dataset.prepare(start).stretch) | self._dataset.epoch_facts(start)
