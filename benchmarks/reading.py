"""Samples of 2 KB from wds.TarWriter, against `wds.tarfile_to_samples()` (CPU time)."""

import itertools
import os
import tracemalloc
from functools import partial

import wds_stages as ws

from . import inputs
from .measure import drain, race, show

STAGE = ws.bucket_batched(ws.LengthBuckets([10, 20, 30]), batch_size=16, size="json.n")


def shards(folder, count, per_shard):
    samples = ({"bin": os.urandom(2000), "json": {"n": 1 + number * 7 % 40}} for number in range(count))
    return inputs.write(folder, samples, per_shard)


def peak(job):
    tracemalloc.start()
    job()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def index(urls):
    for url in urls:
        if os.path.exists(f"{url}.wsidx"):
            os.unlink(f"{url}.wsidx")
    len(ws.IndexedShards(urls))


def first_batch(urls, state):
    loader = ws.WebLoader(ws.IndexedShards(urls).compose(STAGE))
    if state:
        loader.load_state_dict(state)
    next(iter(loader))


def run(data, scratch):
    small, large = shards(scratch / "small", 10_000, 10_000), shards(scratch / "large", 100_000, 100_000)
    urls = shards(scratch / "usual", 20_000, 2_000)
    # Each round opens the shards afresh, so that loading the index and planning are counted.
    stock, streamed, planned = race(
        lambda: drain(inputs.stock_samples(urls)),
        lambda: drain(inputs.our_samples(urls)),
        lambda: drain(ws.IndexedShards(urls)),
    )
    show("tar_samples", stock / streamed, ".1f", least=6, note=f"the stock reader gives {20_000 / stock:,.0f} a second")
    show("IndexedShards, shuffled, index built", stock / planned, ".1f", least=12)

    jobs = {
        "streamed epoch": lambda urls: drain(inputs.our_samples(urls).compose(STAGE)),
        "indexing": index,
        "planned epoch": lambda urls: drain(ws.IndexedShards(urls).compose(STAGE)),
    }
    spent = {}
    for name, job in jobs.items():
        few, spent[name] = race(partial(job, small), partial(job, large), rounds=3)
        show(f"ten times the samples: time, {name}", spent[name] / few, ".1f", most=12)
    few, many = (peak(partial(jobs["streamed epoch"], urls)) for urls in (small, large))
    show("ten times the samples: a streamed worker's memory", many / few, ".1f", most=1, note=f"{many / 1e6:.1f} MB")
    show("2 KB samples: planned over streamed", spent["streamed epoch"] / spent["planned epoch"], least=1)

    loader = ws.WebLoader(ws.IndexedShards(large).compose(STAGE))
    drain(itertools.islice(loader, len(loader) - 1))
    first, last = race(partial(first_batch, large, None), partial(first_batch, large, loader.state_dict()), rounds=15)
    show("time to a batch: resumed at the last step over the first", last / first, most=1)
