"""Times one epoch of one loader, with its workers' start: epoch.py MODULE LOADER ARGUMENTS..."""

import contextlib
import gc
import importlib
import json
import os
import sys
import threading
import time

import psutil
import torch


def watch_memory(peaks):
    """Proportional set size counts pages that processes share once."""
    while True:
        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            peaks.append(sum(process.memory_full_info().pss for process in family) / 1e6)
        time.sleep(0.1)


def cpu_seconds():
    gc.collect()
    return sum(os.times()[:4]) + sum(sum(c.cpu_times()[:2]) for c in psutil.Process().children(recursive=True))


def main(module, name, *arguments):
    torch.set_num_threads(1)
    epoch = getattr(importlib.import_module(f"benchmarks.peers.{module}"), name)
    sum(epoch(*arguments))  # warms the page cache, and imports what the loader needs
    cpu, start = cpu_seconds(), time.perf_counter()
    samples = sum(epoch(*arguments))
    result = {"samples": samples, "wall": time.perf_counter() - start, "cpu": cpu_seconds() - cpu}
    # Watching costs time, so it has an epoch of its own.
    threading.Thread(target=watch_memory, args=(peaks := [],), daemon=True).start()
    sum(epoch(*arguments))
    print(json.dumps(result | {"peak": max(peaks)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
