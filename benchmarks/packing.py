"""Packing real lengths: rows, balance, row-mates and the cost of a plan, beside TRL's and Grain's packers.

Longer samples are cut to the capacity, and the bound is the total length over the capacity. TRL is `pack_dataset`
with "bfd", and Grain its first-fit packer with 128 open rows. Plans are for shards of 1,000 samples. A batch's cost
is the sum of its samples' squared lengths. Row-mates kept are the share of pairs in a row that share one again.
"""

import bisect
import json
import math
import subprocess
from pathlib import Path

import numpy as np

import wds_stages as ws

from . import peers
from .inputs import table
from .measure import race, show

CASES = [("gsm8k", 512), ("dolly", 2048), ("dolly", 4096), ("wikipedia_bert", 512), ("azure_chat", 4096)]
CLUSTERED = "azure_chat"  # its target is best-fit decreasing, which is itself 0.4% over the bound
RANKS, ROWS, PER_SHARD = 8, 4, 1000


def peer_rows(tables, scratch):
    """TRL's and Grain's rows for each table; nothing where they are not installed."""
    if not peers.PYTHON.exists():
        print("TRL and Grain are not installed, so the rows are not compared with theirs; run `make peers`")
        return {}
    np.savez(scratch / "lengths.npz", **tables)
    command = [peers.PYTHON, Path(peers.__file__).with_name("packers.py"), scratch / "lengths.npz"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def plan(sizes, stage, **options):
    shards = [len(part) for part in np.array_split(np.arange(len(sizes)), math.ceil(len(sizes) / PER_SHARD))]
    return ws.plan_epoch(sizes, stage, shards=shards, **options)


def rows_of(plan):
    """Each sample's row, numbered through the ranks, steps and rows of a batch."""
    rows = np.full(len(plan.samples), -1)
    for rank in range(RANKS):
        share = plan.share(rank)
        steps = np.arange(len(share)).repeat(np.diff(share.bounds))
        rows[share.indices[share.real]] = ((rank * len(plan) + steps) * ROWS + share.marks["row"])[share.real]
    return rows


def pairs(groups):
    counts = np.unique(groups, return_counts=True)[1]
    return (counts * (counts - 1)).sum()


def streamed_rows(lengths, capacity):
    stage = ws.pack_batched(capacity, size="n", collate=len)
    return sum(stage({"n": length} for length in lengths.tolist()))


def best_fit_decreasing(lengths, capacity):
    rooms = []
    for length in sorted(lengths.tolist(), reverse=True):
        at = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(at) if at < len(rooms) else capacity) - length)
    return len(rooms)


def one_table(name, lengths, capacity, theirs):
    sizes, bound = ws.Sizes(length=lengths), math.ceil(lengths.sum() / capacity)
    planned, streamed = len(plan(sizes, ws.pack_batched(capacity))), streamed_rows(lengths, capacity)
    most, fitted = max(bound + 1, math.floor(bound * 1.005)), best_fit_decreasing(lengths, capacity)
    most = None if name.startswith(CLUSTERED) else most
    show(f"{name}: rows, planned", planned, ",d", most=most, note=f"the bound is {bound:,}")
    show(f"{name}: rows, planned, beside best-fit decreasing", planned, ",d", most=math.floor(fitted * 1.003))
    if theirs:
        show(f"{name}: rows, planned, beside TRL's", planned, ",d", most=theirs[0], note=f"Grain needs {theirs[1]:,}")
    show(f"{name}: rows, streamed, beside TRL's", streamed, ",d", most=theirs[0] if theirs else None)

    stage = ws.pack_batched(capacity, rows=ROWS)
    plans = [plan(sizes, stage, world_size=RANKS, epoch=epoch) for epoch in (0, 1)]
    first, second = map(rows_of, plans)
    costs = np.bincount(first // ROWS, lengths.astype(float) ** 2, RANKS * len(plans[0])).reshape(RANKS, -1)
    show(f"{name}: busiest of {RANKS} ranks over the mean", (costs.max(0) / costs.mean(0)).mean(), ".3f", most=1.05)
    show(f"{name}: row-mates kept in the next epoch", pairs(first << 32 | second) / pairs(first), ".1%", most=0.2)
    show(f"{name}: change in steps in the next epoch", abs(len(plans[1]) - len(plans[0])), "d", most=0)


def run(data, scratch):
    tables = {
        f"{name} at {capacity}": np.minimum(table(data, f"text_{name}").length, capacity).astype(np.int64)
        for name, capacity in CASES
    }
    theirs = peer_rows(tables, scratch)
    for (name, lengths), (_, capacity) in zip(tables.items(), CASES):
        one_table(name, lengths, capacity, theirs.get(name))

    rng = np.random.default_rng(0)
    many, floats = ws.Sizes(length=rng.choice(tables["dolly at 2048"], 10**7)), rng.random(10**7)
    stage, shards = ws.pack_batched(2048, rows=ROWS), [10**4] * 10**3
    planning, sorting = race(
        lambda: ws.plan_epoch(many, stage, world_size=RANKS, shards=shards).share(0),
        lambda: np.argsort(floats),
        rounds=2,
    )
    show("a plan for 10 million, over an argsort", planning / sorting, ".1f", most=10, note=f"{planning:.1f} s")

    coco = table(data, "image_coco")
    siglip, qwen = ws.PatchGrid(16, max_patches=1024), ws.PatchGrid(14, max_patches=1024, merge=2, rule="qwen2vl")
    fills = [ws.plan_report(coco, ws.pack_batched(4096, grid=grid)).fill for grid in (siglip, qwen)]
    show("COCO in rows of 4,096: slots with real patches", fills[0], ".1%", least=0.97)
    lengths = np.multiply(*qwen.grids(coco.height, coco.width))
    note = f"{(lengths > 4096 / 5).mean():.0%} of its grids take over a fifth of a row, so most rows hold four"
    show("the same with Qwen2-VL's grids", fills[1], ".1%", note=note)
