"""What this process can know of itself: its CPUs, its memory, and which worker it is."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """The CPUs that this process may use: those it is bound to, within its container's quota."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([bound, *map(math.ceil, _quotas())]))


def _quotas() -> Iterator[float]:
    """In CPUs, of our control group and each above it. A container sees its own group as the root."""
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = _MEMBERSHIPS.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((_GROUPS / controllers / folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def release_freed() -> None:
    """For after a plan. glibc would keep its arrays for good, once in each worker and thread that has made one."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def worker_place() -> tuple[int, int]:
    """This worker's number, and how many there are."""
    # A process that has not imported torch is no worker, and need not pay for importing it.
    data = sys.modules.get("torch.utils.data")
    info = data and data.get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)
