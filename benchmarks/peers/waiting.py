"""Prints the share of its time that a trainer with a fixed step waits for one loader: waiting.py LOADER STEP WHERE."""

import gc
import json
import os
import sys
import time

import torch
import urllib3

from . import images

SECONDS = 20


def close_connections():
    """Energon's workers would share those that its S3 client has open, and read each other's answers."""
    for pool in [each for each in gc.get_objects() if type(each) is urllib3.PoolManager]:
        pool.clear()


def main(name, step, local, where):
    torch.set_num_threads(1)
    if where.startswith('"msc:'):
        os.register_at_fork(before=close_connections)
    epoch = getattr(images, name)
    next(epoch(local, 256))  # the imports
    began, batches, waits = time.perf_counter(), epoch(json.loads(where), 256), []
    while (asked := time.perf_counter() - began) < SECONDS:
        size = next(batches)
        waits.append((asked, time.perf_counter() - began))
        time.sleep(float(step) * size)

    def share(since):
        return sum(max(0, stop - max(start, since)) for start, stop in waits) / (asked - since)

    print(json.dumps({"all": share(0), "later": share(SECONDS / 2)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
