"""What one rank of 1,024 pays to start on 10 million to a billion samples, from made-up manifests.

made_up.py says how the manifests are made. Their counts are made up in part too: the blocks that are planned here
are counted, and the others, which hold nearly the same sizes, get a copy of the first one's counts.

Each figure is from a fresh process that has imported wds_stages and torch, and runs from the call of
IndexedShards: CPU time, and the peak of resident memory above that at the start. The resume is in the middle of
the epoch, from a run on 512 ranks, so it plans its block twice. The longest run goes on into a third block.
Over HTTP the cache starts empty, and the counts lie beside the manifest.
"""

import itertools
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import wds_stages as ws
from tests.servers import http_server
from wds_stages.execution.planned.blocks import SourceBlocks
from wds_stages.plans.course import block_order

from .made_up import SECONDS, SIDES, write_large, write_real
from .measure import drain, race, show

RANKS, RANK = 1024, 700
SHARDS = (1000, 10_000, 100_000)
STAGES = {
    "batched": lambda: ws.batched(16),
    "aspect buckets": lambda: ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=16, size=SIDES),
    "length buckets": lambda: ws.bucket_batched(ws.LengthBuckets(), budget=200, size=SECONDS),
}


ARRANGED = {
    "aspect buckets": {
        "Same": lambda: ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=16, size=SIDES, arrange=ws.Same("part")),
    },
    "batched": {"Groups": lambda: ws.batched(16, arrange=ws.Groups("label", 4))},
}
MIXES = {"a mix": {}, "phases": {"phases": [(9e7, [8, 1]), (1e7, [1, 1])]}}


def loader_of(manifest, stage, ranks=RANKS):
    """`stage` may end in the name of an arrangement or of a mix, after a slash."""
    stage, _, more = stage.partition("/")
    dataset = ws.IndexedShards(manifest, rank=RANK % ranks, world_size=ranks)
    if more in MIXES:
        dataset = ws.mix({"a": dataset.where("part < 9"), "b": dataset.where("part = 9")}, **MIXES[more])
    return ws.WebLoader(dataset.compose(ARRANGED.get(stage, {}).get(more, STAGES[stage])()))


def length(manifest, stage):
    return len(loader_of(manifest, stage))


def batches(manifest, stage, count=1, state=None):
    loader = loader_of(manifest, stage)
    if state:
        loader.load_state_dict(state)
    assert drain(itertools.islice(loader, count)) == count


def keep_counts(manifest, stage, places):
    """Counts the blocks at these places of the first epoch. Gives the steps of all, in the epoch's order."""
    blocks = loader_of(manifest, stage).source.shares.blocks()
    order = block_order(blocks, 0).tolist()
    counted = {order[place]: blocks._tally(order[place]) for place in places}
    with mock.patch.object(SourceBlocks, "_tally", lambda _, block, epoch: counted.get(block, counted[order[0]])):
        return np.take(blocks.steps(RANKS), order)


def state_within(manifest, stage, place, ranks):
    """That of a run which has taken half of the block at this place."""
    loader = loader_of(manifest, stage, ranks)
    blocks = loader.source.shares.blocks()
    steps = np.take(blocks.steps(ranks), block_order(blocks, 0))
    loader.progress.seek(int(steps[:place].sum() + steps[place] // 2))
    return loader.state_dict()


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measured(environment, job):
    os.environ.update(environment)
    resident, began = megabytes("VmRSS"), time.process_time()
    job()
    return time.process_time() - began, megabytes("VmHWM") - resident


def afresh(job, *arguments, **environment):
    """The seconds and the megabytes of a job, in a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "wds_stages.api"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measured, {**os.environ, **environment}, partial(job, *arguments)).result()


def growth(manifests, stage):
    for manifest in manifests:
        keep_counts(manifest, stage, [0])
    runs = [[afresh(batches, manifest, stage) for manifest in manifests] for _ in range(3)]
    (seconds, peak), (more_seconds, higher) = np.median(runs, axis=0)
    name = f"{stage}, 100 million over 10 million"
    show(f"{name}: first batch", more_seconds / seconds, most=1.5, note=f"{seconds:.2f} s, {more_seconds:.2f} s")
    show(f"{name}: peak memory", higher / peak, most=1.5, note=f"{peak:.0f} MB, {higher:.0f} MB")


def billion(manifest, stage, sorting):
    middle = 143
    steps = keep_counts(manifest, stage, [0, 1, 2, middle])
    runs = {
        "len": afresh(length, manifest, stage),
        "first batch": afresh(batches, manifest, stage),
        "resume": afresh(batches, manifest, stage, 1, state_within(manifest, stage, middle, RANKS // 2)),
    }
    for name, (seconds, _) in runs.items():
        show(f"{stage}, a billion: {name} over one argsort", seconds / sorting, most=5, note=f"{seconds:.2f} s")
    peaks = [peak for _, peak in (*runs.values(), afresh(batches, manifest, stage, int(steps[:2].sum()) + 1))]
    note = "first batch {1:.0f}, resume {2:.0f}, third block {3:.0f}".format(*peaks)
    show(f"{stage}, a billion: peak MB", max(peaks), ".0f", most=500, note=note)


def added(manifest, stage, more, without):
    """A start with kept counts. A mix's are made here in full, so it runs on the manifest of 100 million."""
    names = [f"{stage}/{more}", f"{stage}/{without}"]
    for name in names:
        length(manifest, name) if more in MIXES else keep_counts(manifest, name, [0])
    own, plain = np.median([[afresh(batches, manifest, name)[0] for name in names] for _ in range(3)], axis=0)
    show(f"{stage}: first batch with {more} over without", own / plain, most=2, note=f"{own:.2f} s, {plain:.2f} s")


def requests(manifests, stage, scratch):
    counts = []
    for manifest in map(Path, manifests):
        with http_server(manifest.parent) as server, tempfile.TemporaryDirectory(dir=scratch) as cache:
            afresh(batches, f"{server.url}/{manifest.name}", stage, WDS_STAGES_CACHE=cache)
            counts.append(len(server.asked))
    note = ", ".join(f"{count} for {shards:,}" for count, shards in zip(counts, SHARDS))
    # The lanes of a rank's first batch may lie in a few shards more or fewer.
    show(f"{stage}: HTTP requests, 100 times the shards", counts[-1] / counts[0], most=1.2, note=note)


def run(data, scratch):
    real = write_real(data, scratch / "shards")
    measure([write_large(real, shards) for shards in SHARDS], scratch)


def measure(manifests, scratch, stages=STAGES):
    (sorting,) = race(partial(np.argsort, np.random.default_rng(0).random(10**7)), rounds=3)
    show("one argsort of 10 million floats, in seconds", sorting)
    for stage in stages:
        growth(manifests[:2], stage)
        billion(manifests[2], stage, sorting)
        requests(manifests, stage, scratch)
        for more in ARRANGED.get(stage, ()):
            added(manifests[2], stage, more, "")
    added(manifests[1], "aspect buckets", "phases", "a mix")
