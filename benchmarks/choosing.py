"""Filters, joins and groups over millions of samples (CPU time).

The filter chooses among 10 million samples by two indexed JSON fields; made_up.py says how the shards are made.
Its time is that of one pass over shards that are open already, with no counts kept. The first release runs the
same test as a Python function on 1 million, less its time to plan them unfiltered, and that is taken tenfold.
A cold `len` also opens the shards and plans the first block, on both sides.

The table has a row of 2 KB for each of 250,000 samples and 750,000 more, and the process that joins it may
allocate a quarter of the table's size (RLIMIT_DATA, above what it holds at the start).

Joined shards hold a latent of 32 KB for each of 4,000 real photos, in the same order and in shards of another size.
They are read beside shards that hold both, with nothing decoded; from a server on loopback, in wall time.
"""

import itertools
import math
import os
import resource
import shutil
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import wds_stages as ws
from tests.servers import http_server

from . import inputs
from .made_up import PER_SHARD, REAL_SHARDS, SIDES, write_large, write_real
from .measure import drain, race, show
from .released import both_versions
from .scale import afresh, megabytes

SHARDS, RELEASED_SHARDS = 1000, 100
SQL = "score > 5 AND label < 900"
TABLE_ROWS, ROW_BYTES = 1_000_000, 2000
JOINED = 4000


def by_function(urls, index_dir, filtered, cold):
    def keeps(row):
        return row.score > 5 and row.label < 900

    def length(shards):
        shards._replan()  # in both versions, this forgets the last round's plan
        return len(shards.where(keeps, fields=["score", "label"]) if filtered else shards)

    opened = ws.IndexedShards(urls, index_dir=index_dir)
    return lambda: length(ws.IndexedShards(urls, index_dir=index_dir) if cold else opened)


def by_sql(urls, opened=None):
    if opened is None:
        len(ws.IndexedShards(urls).where(SQL))
    else:
        opened.where(SQL).prepare_data()
    for kept in (f"{urls}.counts", Path(os.environ["WDS_STAGES_CACHE"], "counts")):
        shutil.rmtree(kept, ignore_errors=True)


def filters(real, scratch):
    manifest, folder = write_large(real, SHARDS), Path(real).parent
    few = sorted(map(str, folder.glob("real-*.tar")))[:5] * (RELEASED_SHARDS // 5)
    with both_versions("e36439a") as race_both:
        runs = [
            race_both(by_function, few, None, *how, released_arguments=(few, str(scratch / "old"), *how), rounds=3)
            for how in ((True, False), (False, False), (True, True))
        ]
    filtered, bare, released_cold = (before * SHARDS / RELEASED_SHARDS for _, before in runs)
    released = filtered - bare
    show("a Python filter, first release: microseconds a sample", 1e6 * released / (SHARDS * PER_SHARD))
    for name, urls in (("a manifest", manifest), ("1,000 indexes", folder / str(SHARDS))):
        warm, cold = race(partial(by_sql, urls, ws.IndexedShards(urls)), partial(by_sql, urls), rounds=3)
        show(f"SQL, {name}: speed over that filter's", released / warm, ".1f", least=20, note=f"{warm:.2f} s")
        show(f"SQL, {name}: the same for a cold len", released_cold / cold, ".1f", note=f"{cold:.2f} s")


def read_joined(real, table):
    import duckdb  # noqa: F401  (its library counts as allocated)

    room = int(1e6 * megabytes("VmData")) + TABLE_ROWS * ROW_BYTES // 4
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    shards = ws.IndexedShards(real, block_size=50_000).join(table).where("rating > 0")
    assert drain(sample for sample in shards if len(sample["txt"]) == ROW_BYTES) == REAL_SHARDS * PER_SHARD * 4 // 5


def large_table(real, scratch):
    schema = pa.schema({"key": pa.string(), "rating": pa.int64(), "txt": pa.string()})
    with pq.ParquetWriter(table := scratch / "captions.parquet", schema, compression="zstd") as writer:
        for rows in np.split(np.random.default_rng(0).permutation(TABLE_ROWS), 100):
            keys = [f"{row:09d}" for row in rows.tolist()]
            writer.write_table(pa.table([keys, rows % 5, [key.ljust(ROW_BYTES) for key in keys]], schema=schema))
    seconds, _ = afresh(read_joined, real, table)
    show("a table of 2 GB joined in 500 MB, filtered and read: seconds", seconds, ".1f")


def classes(real):
    stage = ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=64, size=SIDES)

    def plain():
        return ws.IndexedShards(real).compose(stage)

    def balanced():
        return ws.mix(ws.IndexedShards(real).group_by("label"), temperature=math.inf).compose(stage)

    alone, mixed = race(lambda: len(plain()), lambda: len(balanced()), rounds=3)
    show("a mix of 1,000 classes: seconds to group and plan", mixed, note=f"unmixed {alone:.2f} s")
    alone, mixed = race(*(partial(first_batches, make()) for make in (plain, balanced)), rounds=3)
    show("a mix of 1,000 classes: rate of reading over the unmixed", alone / mixed, ".0%")


def first_batches(dataset):
    return drain(itertools.islice(dataset, 500))


def joined_shards(data, scratch):
    photos, latent = inputs.photos(data), np.zeros((4, 64, 64), np.float16)
    own = [{"jpg": photos[number % len(photos)], "cls": number % 10} for number in range(JOINED)]
    lists = (
        inputs.write(scratch / "both", (sample | {"npy": latent} for sample in own), 250),
        inputs.write(scratch / "photos", own, 250),
        inputs.write(scratch / "latents", [{"npy": latent}] * JOINED, 300),
    )

    def datasets(place):
        both, own, latents = (ws.IndexedShards(list(map(place, urls))) for urls in lists)
        return both, own.join(latents)

    stage = ws.bucket_batched(inputs.buckets_of(256), batch_size=32, size="jpg")
    for name, steps in (("samples", ()), ("batches", (stage,))):
        together, apart = race(*(partial(drain, each.compose(*steps)) for each in datasets(str)), rounds=15)
        note = f"{JOINED / apart:,.0f} a second"
        show(f"joined shards, {name}: rate over shards that hold both", together / apart, least=0.8, note=note)
    with http_server(scratch) as server:

        def epoch(which):  # afresh, or the ranges of the last would still be there
            dataset = datasets(lambda url: url.replace(str(scratch), server.url))[which].compose(stage)
            len(dataset)
            server.sent.clear()
            began = time.perf_counter()
            drain(dataset)
            return time.perf_counter() - began

        together, apart = np.median([[epoch(0), epoch(1)] for _ in range(7)], axis=0)
        note = f"{JOINED / len(server.sent):.0f} samples a request"
        show("joined shards, batches from a server: the same", together / apart, least=0.8, note=note)


def run(data, scratch):
    warnings.filterwarnings("ignore", "each rank opens|the mix takes more")
    real = write_real(data, scratch / "shards")
    filters(real, scratch)
    large_table(real, scratch)
    classes(real)
    joined_shards(data, scratch)
