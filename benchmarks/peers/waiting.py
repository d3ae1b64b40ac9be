"""Prints the share of an epoch that a trainer with a fixed step waits for one loader: waiting.py LOADER STEP WHERE."""

import json
import sys
import time

import torch

from . import images


def main(name, step, local, where):
    torch.set_num_threads(1)
    epoch = getattr(images, name)
    next(epoch(local, 256))  # the imports
    began, waited, samples = time.perf_counter(), 0, 0
    batches = epoch(json.loads(where), 256)
    last = began
    for size in batches:
        waited += time.perf_counter() - last
        time.sleep(float(step) * size)
        samples, last = samples + size, time.perf_counter()
    print(json.dumps({"share": waited / (last - began), "samples": samples}))


if __name__ == "__main__":
    main(*sys.argv[1:])
