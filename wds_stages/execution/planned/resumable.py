"""A worker's place in an epoch, for loaders that keep a state of their own, such as torchdata's."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from typing import Any

from .agreement import differences
from .worker_steps import NOTHING


class Resumable:
    """Without `state_dict`, such a loader would count batches and replay them, in whatever epoch is set then.

    `turns` takes an epoch and the turns already taken, and `facts` says what a state of an epoch must agree with.
    """

    def __init__(
        self,
        epoch: Callable[[], int],
        turns: Callable[[int, int], Generator[tuple[Any, Any], None, None]],
        facts: Callable[[int], dict[str, Any]],
    ) -> None:
        self._current_epoch, self._make, self._facts_of = epoch, turns, facts
        self._epoch: int | None = None  # read at first use, since Lightning calls `iter` before `set_epoch`
        self._taken = 0
        self._turns: Generator[tuple[Any, Any], None, None] | None = None
        self._facts: dict[str, Any] | None = None

    def __iter__(self) -> Resumable:
        return self

    def __next__(self) -> Any:
        if self._turns is None:
            self._turns = self._make(self._settled_epoch(), self._taken)
        for _, item in self._turns:
            self._taken += 1
            if item is not NOTHING:
                return item
        raise StopIteration

    def close(self) -> None:
        if self._turns is not None:
            self._turns.close()

    def state_dict(self) -> dict[str, Any]:
        self._facts = self._facts or self._facts_of(self._settled_epoch())
        return {"version": 1, "epoch": self._epoch, "taken": self._taken, "facts": self._facts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != 1:
            raise ValueError(f"the dataset's state has version {state.get('version')!r}, not 1; upgrade wds-stages")
        if found := differences(self._facts_of(state["epoch"]), state["facts"], "in the state"):
            raise ValueError(
                f"this loader can resume only with the same data, settings and ranks, but {found}; "
                "ws.WebLoader resumes on any number of ranks"
            )
        self.close()
        self._epoch, self._taken, self._turns, self._facts = state["epoch"], state["taken"], None, None

    def _settled_epoch(self) -> int:
        if self._epoch is None:
            self._epoch = self._current_epoch()
        return self._epoch
