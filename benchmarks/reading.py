"""Reading small samples against `wds.tarfile_to_samples()`, and indexing them against the first release.

All shards are from wds.TarWriter, and all times are CPU times of one process. Reading is of samples of 2 KB with a
JSON field. Indexing starts with no index and ends with every image's size known. Its samples are a class and one of
the real photos: at most 96 pixels a side, or at their own size.
"""

import io
import itertools
import os
import tracemalloc
from functools import partial
from pathlib import Path

from PIL import Image

import wds_stages as ws

from . import inputs
from .measure import drain, race, show
from .released import both_versions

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


def thumbnail(photo):
    (image := Image.open(io.BytesIO(photo)).convert("RGB")).thumbnail((96, 96))
    image.save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def measuring(urls):
    def measure():
        for url in urls:  # a shard at a time, so that no pool of processes starts
            Path(f"{url}.wsidx").unlink(missing_ok=True)
            ws.IndexedShards(url).compose(ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=8)).sizes()

    return measure


def indexing(data, scratch):
    photos = inputs.photos(data)
    cases = ("small JPEGs", list(map(thumbnail, photos)), 10_000, 2), ("photos", photos, 1_000, None)
    with both_versions("e36439a") as compare:
        for name, files, count, least in cases:
            samples = ({"jpg": files[number % len(files)], "cls": number % 10} for number in range(count))
            now, before = compare(measuring, inputs.write(scratch / name, samples, 5_000), rounds=7)
            note = f"{count / now:,.0f} a second, of {sum(map(len, files)) / len(files) / 1000:.0f} KB"
            show(f"indexing {name}, over the release", before / now, least=least, note=note)


def first_batch(urls, state):
    loader = ws.WebLoader(ws.IndexedShards(urls).compose(STAGE))
    if state:
        loader.load_state_dict(state)
    next(iter(loader))


def run(data, scratch):
    indexing(data, scratch)
    small, large = shards(scratch / "small", 10_000, 10_000), shards(scratch / "large", 100_000, 100_000)
    urls = shards(scratch / "usual", 20_000, 2_000)
    # Each round opens the shards afresh, so that loading the index and planning are counted.
    stock, streamed, planned = race(
        lambda: drain(inputs.stock_samples(urls)),
        lambda: drain(inputs.our_samples(urls)),
        lambda: drain(ws.IndexedShards(urls)),
    )
    show(
        "tar_samples", stock / streamed, ".1f", least=11, note=f"the stock reader gives {20_000 / stock:,.0f} a second"
    )
    show("IndexedShards, shuffled, index built", stock / planned, ".1f", least=21)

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
