"""Times one epoch of one loader, with its workers' start: epoch.py MODULE LOADER ARGUMENTS..."""

import contextlib
import importlib
import json
import os
import sys
import threading
import time

import psutil
import torch


def watch_memory(done, peaks):
    """Proportional set size counts pages that processes share once."""
    while not done.wait(0.05):
        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            peaks.append(sum(process.memory_full_info().pss for process in family) / 1e6)


def cpu_seconds():
    return sum(os.times()[:4]) + sum(sum(c.cpu_times()[:2]) for c in psutil.Process().children(recursive=True))


def main(module, name, *arguments):
    torch.set_num_threads(1)
    epoch = getattr(importlib.import_module(f"benchmarks.peers.{module}"), name)
    # The first epoch warms the page cache and does the imports. Memory is watched then, as watching costs time.
    done, peaks = threading.Event(), []
    threading.Thread(target=watch_memory, args=(done, peaks)).start()
    try:
        sum(epoch(*arguments))
    finally:
        done.set()
    cpu, start = cpu_seconds(), time.perf_counter()
    samples = sum(epoch(*arguments))
    result = {"samples": samples, "wall": time.perf_counter() - start, "cpu": cpu_seconds() - cpu}
    print(json.dumps(result | {"peak": max(peaks)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
