"""Threads that wait on the network, and never keep a process from ending."""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, TypeVar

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
    job: Callable[[T], R],
    items: Sequence[T],
    workers: int,
    fork: bool,
    doing: str = "indexing shards",
    meanwhile: Callable[[], None] | None = None,
    abort: Callable[[], None] = lambda: None,
) -> Iterator[R]:
    """The job's results in order, from processes if `fork`, else from threads.

    `meanwhile` runs while they are awaited, and `abort` tells running jobs to end after an interrupt or an error.
    Call it from the main thread: a fork frees the other threads' local objects in the child, and PyAV hangs on that.
    """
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
        futures = deque(pool.submit(job, item) for item in items)
        while futures:
            while meanwhile and not wait([futures[0]], 0.2).done:
                meanwhile()
            yield futures.popleft().result()
    except BrokenProcessPool:
        raise RuntimeError(f"a process was killed while {doing}; check free memory, and run again") from None
    except (Exception, KeyboardInterrupt):
        abort()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class Background(Executor):
    """Python joins a ThreadPoolExecutor's threads at exit, so Ctrl-C would wait for a stalled server. Not these."""

    def __init__(self, threads: int) -> None:
        self._most, self._started = threads, 0
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._closed = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        if self._closed:
            future.cancel()
        elif self._started < self._most:
            self._started += 1
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        """Drops the jobs that have not begun, and never waits for the others."""
        self._closed = True
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            future, call = job
            if self._closed:
                future.cancel()
            elif future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del job, future, call  # an idle thread would hold its last result
        self._jobs.put(None)
