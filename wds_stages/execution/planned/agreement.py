"""Checks that all ranks were given the same data and settings."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ..ranks import has_group, in_main_process

_PATIENCE_SECONDS = 30
_checks = itertools.count()


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], where: str) -> str:
    names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    return "; ".join(f"{name} is {ours.get(name)!r} here and {theirs.get(name)!r} {where}" for name in names)


def check_agreement(facts: Mapping[str, Any], world_size: int) -> None:
    """Raises if another rank's `facts` differ.

    It goes through the process group's store rather than a collective, so it cannot hang: a rank that is
    late, or loads no data, is waited for briefly, and makes its own comparison when it comes.
    """
    if world_size == 1 or not has_group() or not in_main_process():
        return
    store = dist.distributed_c10d._get_default_store()
    prefix = f"wds-stages/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_checks)}"
    text, rank, size = json.dumps(facts), dist.get_rank(), dist.get_world_size()
    # The first to come sets the standard, and any that differs from it says so for all to see.
    first = json.loads(store.compare_set(f"{prefix}/first", "", json.dumps([rank, facts])))
    if first[1] != json.loads(text):
        store.set(f"{prefix}/odd", json.dumps([rank, facts]))
    store.add(f"{prefix}/came", 1)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while store.add(f"{prefix}/came", 0) < min(size, world_size) and time.monotonic() < deadline:
        time.sleep(0.01)
    if store.check([f"{prefix}/odd"]):
        other, theirs = json.loads(store.get(f"{prefix}/odd")) if first[1] == json.loads(text) else first
        # The store may live in a rank that is about to raise, so all must have read it first.
        store.add(f"{prefix}/read", 1)
        deadline = time.monotonic() + 2
        while rank == 0 and store.add(f"{prefix}/read", 0) < size and time.monotonic() < deadline:
            time.sleep(0.01)
        raise ValueError(
            f"ranks {rank} and {other} differ, and would fall out of step: "
            f"{differences(json.loads(text), theirs, f'on rank {other}')}. "
            "Give every rank the same shards, seed and settings; the loader splits the data itself"
        )
