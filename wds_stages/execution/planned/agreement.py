"""Checks that all ranks were given the same data and settings.

Ranks do not all start the same loaders: one may peek at a batch, or validate alone. So checks are paired by
the place in the program that makes them, and two ranks differ only if each came there with facts that the
other has never had. All goes through the process group's store rather than a collective, so it cannot hang.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import os
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from ...storage.files import digest
from ..ranks import has_group, in_main_process

# How long a rank waits for the others. One that comes later makes its own comparison then.
_PATIENCE_SECONDS = 3.0
# The calls that tell one place from another. The outermost ones differ by how each rank was started.
_CALLS = 6


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], where: str) -> str:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return "; ".join(f"{name} is {ours.get(name)!r} here and {theirs.get(name)!r} {where}" for name in names)


def check_agreement(facts: Mapping[str, Any], world_size: int) -> None:
    """Raises if another rank's `facts` differ."""
    if world_size == 1 or not has_group() or not in_main_process():
        return
    ours, rank, odd = json.loads(json.dumps(facts)), dist.get_rank(), None
    # The store may live in a rank that has ended, and then there is none left to agree with.
    with contextlib.suppress(dist.DistError):
        check = _Check(group_store(), ours)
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


class _Check:
    """The store holds which facts each rank has had, and for each place the first rank to bring each set of facts."""

    def __init__(self, store: Any, facts: dict[str, Any]) -> None:
        self._rank, self._size, self._ours = dist.get_rank(), dist.get_world_size(), _name(facts)
        self._run = dist.PrefixStore(f"wds-stages/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)  # type: ignore[attr-defined]
        # What led to an error is not held against later checks.
        self._store = dist.PrefixStore(str(self._run.add(f"errors/{self._rank}", 0)), self._run)  # type: ignore[attr-defined]
        self._place = _calling_place()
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
        return self._store.check([f"had/{name}/{rank}"])


def _name(facts: Mapping[str, Any]) -> str:
    return digest(json.dumps(facts, sort_keys=True))


def _calling_place() -> str:
    """Generators are left out, since one rank may wrap its loader in a progress bar."""
    calls = (
        (frame.f_code.co_name, line)
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if not frame.f_code.co_flags & inspect.CO_GENERATOR
        and frame.f_globals.get("__name__", "").partition(".")[0] not in ("wds_stages", "webdataset", "torch")
    )
    return digest(list(itertools.islice(calls, _CALLS)))


def _wait(done: Callable[[], bool]) -> None:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.002
    while not done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.1))
