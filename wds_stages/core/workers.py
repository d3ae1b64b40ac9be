"""Which of a loader's workers this process is."""

from __future__ import annotations

import sys


def worker_place() -> tuple[int, int]:
    """This worker's number, and how many there are."""
    # A process that has not imported torch is no worker, and need not pay for importing it.
    data = sys.modules.get("torch.utils.data")
    info = data and data.get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)
