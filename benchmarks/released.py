"""Runs a job on today's code and on an earlier commit, in turns, each in a process of its own.

A job is given the arguments, does its setting up, and returns the function to time. It travels by value, with
the globals that it uses, so it may use any name that both versions have.

    def reading(urls):
        return lambda: drain(ws.IndexedShards(urls))

    with both_versions() as race:
        now, before = race(reading, urls)
"""

import contextlib
import functools
import io
import os
import pickle
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import cloudpickle

RELEASED = "bfdb197"
ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def _unpacked(commit):
    folder = tempfile.TemporaryDirectory()
    archive = subprocess.run(["git", "archive", commit, "wds_stages"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(f"this benchmark needs a git clone that holds commit {commit}: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder.name, filter="data")
    return folder


def released_path(commit=RELEASED):
    """A folder that holds the released package. `python -m` imports that one when it is run there."""
    return Path(_unpacked(commit).name)


class _Side:
    """A process that imports wds_stages from `folder`, with a cache of its own."""

    def __init__(self, folder, cache):
        environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "WDS_STAGES_CACHE": cache}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-m", __name__], cwd=folder, env=environment, **pipes)

    def ask(self, request):
        cloudpickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise RuntimeError("the job failed; its error is above") from None

    def close(self):
        self.process.communicate()


@contextlib.contextmanager
def both_versions(commit=RELEASED):
    """Gives `race(job, *arguments, rounds=5, clock="cpu")`, for several races at the cost of one start."""
    with tempfile.TemporaryDirectory() as caches, contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(contextlib.closing(_Side(folder, f"{caches}/{number}")))
            for number, folder in enumerate((ROOT, released_path(commit)))
        ]
        yield functools.partial(_race, sides)


def _race(sides, job, *arguments, rounds=5, clock="cpu", released_arguments=None):
    """The medians of (today, the earlier commit), after a round that warms up.

    `clock` is "cpu" (with children that have ended), "wall", or "result" for the number that the timed function
    returns. `released_arguments` are for a job that needs shards and indexes of its own.
    """
    cloudpickle.register_pickle_by_value(sys.modules[job.__module__])
    for side, given in zip(sides, (arguments, released_arguments or arguments)):
        side.ask(functools.partial(job, *given))
    turns = [[side.ask(clock) for side in sides] for _ in range(rounds + 1)]
    return [statistics.median(figures) for figures in zip(*turns[1:])]


def _cpu():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _serve():
    import torch

    torch.set_num_threads(1)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        request, answer = pickle.load(sys.stdin.buffer), None
        if callable(request):
            timed = request()
        elif request == "result":
            answer = timed()
        else:
            clock = {"cpu": _cpu, "wall": time.perf_counter}[request]
            start = clock()
            timed()
            answer = clock() - start
        pickle.dump(answer, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
