"""What ranks tell each other before an epoch: that they have the same data and settings, and that they are ready.

Ranks do not all start the same loaders: one may peek at a batch, or validate alone. So checks are paired by
the place in the program that makes them, and two ranks differ only if each came there with facts that the
other has never had. All goes through the process group's store rather than a collective, so it cannot hang.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from ...storage.files import digest
from ..ranks import has_group, in_main_process
from ..stock import calling_place

# How long a rank waits for the others. One that comes later makes its own comparison then.
_PATIENCE_SECONDS = 3.0
# A rank that is waited for shows this often that it lives, and is taken for dead after so long a silence.
_PULSE_SECONDS, _SILENCE_SECONDS = 1.0, 600.0


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], where: str) -> str:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return "; ".join(f"{name} is {ours.get(name)!r} here and {theirs.get(name)!r} {where}" for name in names)


def known_differences(ours: Mapping[str, Any], stored: Mapping[str, Any]) -> str:
    """Compares what both sides know: an older state has fewer facts, and None stands for an unknown one."""
    known = [name for name in ours if ours[name] is not None and stored.get(name) is not None]
    return differences({name: ours[name] for name in known}, {name: stored[name] for name in known}, "in the state")


def check_agreement(facts: Mapping[str, Any], world_size: int) -> None:
    """Raises if another rank's `facts` differ."""
    if world_size == 1 or not has_group() or not in_main_process():
        return
    ours, rank, odd = json.loads(json.dumps(facts)), dist.get_rank(), None
    # The store may live in a rank that has ended, and then there is none left to agree with.
    with contextlib.suppress(dist.DistError):
        check = _Check(ours)
        _wait(check.settled)
        if odd := check.odd:
            check.leave_after_error()
    if odd:
        raise ValueError(
            f"ranks {rank} and {odd[0]} differ, and would fall out of step: "
            f"{differences(ours, odd[1], f'on rank {odd[0]}')}. "
            "Give every rank the same shards, seed and settings; the loader splits the data itself"
        )


def group_store() -> Any:
    """Older releases of torch have only the private way to it."""
    public = getattr(dist.group.WORLD, "get_group_store", None)
    return public() if public else dist.distributed_c10d._get_default_store()


def _within(prefix: str) -> Any:
    """A part of the store, which may outlive a restart of the ranks."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"wds-stages/{restart}/{prefix}", group_store())  # type: ignore[attr-defined]


@contextlib.contextmanager
def waited_for(name: str) -> Iterator[None]:
    """No rank leaves this block before all have run it, however long that takes. If one fails, all raise.

    A collective would end at its group's timeout, and many NCCL clusters cannot connect a new gloo group.
    """
    if not has_group():
        yield
        return
    rank, size, over = dist.get_rank(), dist.get_world_size(), threading.Event()
    store = _within(f"{name}/{_within(name).add(f'calls/{rank}', 1)}")

    def pulse() -> None:
        while not over.wait(_PULSE_SECONDS):
            store.add("pulse", 1)

    store.add("begun", 1)
    threading.Thread(target=pulse, daemon=True).start()
    try:
        yield
    except BaseException:
        store.add("failed", 1)
        raise
    finally:
        over.set()
        store.add("ended", 1)
        _wait_while_alive(store, size, name)
        failed = store.add("failed", 0)
        store.add("told", 1)
        if rank == 0:  # the store may end with this process, so the others must have read it
            _wait(lambda: store.add("told", 0) >= size)
    if failed:
        raise RuntimeError(f"{name} failed on {failed} other rank(s); see their errors")


def _wait_while_alive(store: Any, size: int, name: str) -> None:
    heard, when, pause = None, time.monotonic(), 0.002
    while (ended := store.add("ended", 0)) < size and not store.add("failed", 0):
        signs = store.add("begun", 0), ended, store.add("pulse", 0)
        if signs != heard or signs[0] == ended:  # a rank that has not begun gives no sign
            heard, when = signs, time.monotonic()
        elif time.monotonic() - when > _SILENCE_SECONDS:
            raise RuntimeError(
                f"a rank has been silent in {name} for {_SILENCE_SECONDS:.0f} s, so it was likely killed"
            )
        time.sleep(pause := min(2 * pause, _PULSE_SECONDS))


class _Check:
    """The store holds which facts each rank has had, and for each place the first rank to bring each set of facts."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._rank, self._size, self._ours = dist.get_rank(), dist.get_world_size(), _name(facts)
        self._run = _within("checks")
        # What led to an error is not held against later checks.
        self._store = _within(f"checks/{self._run.add(f'errors/{self._rank}', 0)}")
        self._place = calling_place()
        self._read = 0
        self.odd: tuple[int, dict[str, Any]] | None = None
        if self._store.add(f"had/{self._ours}/{self._rank}", 1) == 1:
            self._store.add(f"had/{self._ours}", 1)
        if self._store.add(f"{self._place}/{self._ours}", 1) == 1:
            entry = self._store.add(self._place, 1)
            self._store.set(f"{self._place}/{entry}", json.dumps([self._rank, facts]))

    def settled(self) -> bool:
        """Whether all ranks have had these facts, or one is found to differ."""
        if self._store.add(f"had/{self._ours}", 0) == self._size:
            return True
        while self._store.check([entry := f"{self._place}/{self._read + 1}"]):
            self._read += 1
            other, theirs = json.loads(self._store.get(entry))
            if not self._has_had(self._rank, _name(theirs)) and not self._has_had(other, self._ours):
                self.odd = other, theirs
                return True
        return False

    def leave_after_error(self) -> None:
        self._run.add(f"errors/{self._rank}", 1)
        self._store.add("told", 1)
        if self._rank == 0:  # the store may end with this process, so the others must have read it
            _wait(lambda: self._store.add("told", 0) >= self._size)

    def _has_had(self, rank: int, name: str) -> bool:
        return bool(self._store.check([f"had/{name}/{rank}"]))


def _name(facts: Mapping[str, Any]) -> str:
    return digest(json.dumps(facts, sort_keys=True))


def _wait(done: Callable[[], bool]) -> None:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.002
    while not done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.1))
