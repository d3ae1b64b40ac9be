"""Counts the batches that a `WebLoader` hands over, and moves from one epoch to the next."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.checks import whole
from ..core.run import Counts
from ..execution.planned.agreement import known_differences


class Progress(ABC):
    """`steps` is the length of an epoch, where the user chose one."""

    # Lightning reads the length before it loads a state, and so cannot follow an epoch whose length changes.
    resizable = True

    def __init__(self, steps: int | None) -> None:
        self.steps, self.counts = steps, Counts()
        self.waited = self.held = 0.0  # seconds that the training loop waited for batches, and held them

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @abstractmethod
    def step(self) -> int: ...

    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def begin(self, epoch: int) -> None:
        """Makes the next pass start an epoch from its beginning."""

    @abstractmethod
    def rewind(self) -> None:
        """Forgets the batches of a pass that was left, so that the next starts where that one did."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Any) -> None: ...

    @abstractmethod
    def batches(self, loader: Any) -> Iterator[Any]:
        """One pass. It reads its start at the first `next`, since Lightning calls `iter` before `set_epoch`."""

    def later_lengths(self) -> Iterator[int] | None:
        """Those of the epochs after this one; None if whole epochs are all as long."""
        return None

    def parts(self, counts: Counts) -> dict[Any, dict[str, float]]:
        """For a mix, what was asked of each part and what it has given."""
        return {}

    def skip(self, steps: int) -> None:
        raise TypeError("a stream cannot pass over samples without reading them; use ws.IndexedShards")

    def keys_at(self, step: int) -> list[list[str]]:
        raise TypeError("a stream's batches are not known until they are read; use ws.IndexedShards")

    def set_epoch(self, epoch: int) -> None:
        if whole("epoch", epoch, 0) == self.epoch:
            self.rewind()
        else:
            self.begin(whole("epoch", epoch, 0))

    def timed(self, loader: Any) -> Iterator[Any]:
        """`batches`, with a note of who waits for whom."""
        self.waited = self.held = 0.0
        asked = time.perf_counter()
        for batch in self.batches(loader):
            given = time.perf_counter()
            self.waited += given - asked
            yield batch
            asked = time.perf_counter()
            self.held += asked - given

    def stats(self, seconds: bool) -> dict[str, Any]:
        stats: dict[str, Any] = self.counts.stats()
        if parts := self.parts(self.counts):
            stats["parts"] = parts
        if seconds:
            stats["seconds"] = {
                "reading": self.counts.reading,
                "decoding": max(0.0, self.counts.working - self.counts.reading),
                "waiting_for_trainer": self.held,
                "waiting_for_batches": self.waited,
            }
        return stats


def require_same(ours: Mapping[str, Any], theirs: Mapping[str, Any], problem: str, fix: str) -> None:
    if found := known_differences(ours, theirs):
        raise ValueError(f"the loader state is from {problem}: {found}. {fix}, or start an epoch afresh with set_epoch")


def one_loop_only() -> RuntimeError:
    return RuntimeError(
        "another loop over this loader has restarted its persistent workers, so this one cannot go on; "
        "look at batches through a second loader, or before the loop begins"
    )
