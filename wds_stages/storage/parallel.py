"""One job over many shards at once."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from .threads import Background

T = TypeVar("T")
R = TypeVar("R")

_forked_job: Callable[[Any], Any]


def _adopt(job: Callable[[Any], Any]) -> None:
    global _forked_job
    _forked_job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes the interrupt, and lets us finish a shard
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _end_with(parent: int) -> None:
    """A pool's processes would otherwise outlive a killed parent."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _run_adopted(item: Any) -> Any:
    return _forked_job(item)


def in_parallel(
    job: Callable[[T], R], items: Sequence[T], workers: int, fork: bool, doing: str = "indexing shards"
) -> Iterator[R]:
    """The job's results in order, from processes if `fork`, else from threads."""
    workers = min(workers, len(items))
    if workers < 2:
        yield from map(job, items)
        return
    pool: Executor
    # Forking needs no `if __name__ == "__main__"` in the user's script, and no size function that pickles.
    if fork and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (job,))
        job = _run_adopted
    else:
        pool = Background(workers)
    try:
        yield from pool.map(job, items)
    except BrokenProcessPool:
        raise RuntimeError(f"a process was killed while {doing}; check free memory, and run again") from None
    finally:
        pool.shutdown(cancel_futures=True)
