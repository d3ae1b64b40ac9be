"""Cached latents against webdataset's `.decode().batched()`, and the shares of random tiers.

Latents: 512 of 4x128x128, in 8 shards in the page cache, are loaded in batches of 16 in one process. The figure is
webdataset's CPU time over ours, each the median of 7 rounds taken in turn. The sizes are in the index already.

Tiers: COCO's sizes are given to three areas with weights. Which tiers an image fits is worked out from buckets of
one area each.
"""

import io
import shutil
from functools import cache, partial

import numpy as np
import torch
import webdataset as wds

import wds_stages as ws

from . import inputs
from .measure import race, show

AREAS, WEIGHTS = (256**2, 384**2, 448**2), (0.2, 0.3, 0.5)


def savez(**arrays):
    """As kohya's sd-scripts does. wds.TarWriter compresses, and inflating then takes most of both sides' time."""
    np.savez(out := io.BytesIO(), **arrays)
    return out.getvalue()


def latents(scratch):
    rng, count = np.random.default_rng(0), 512
    stage = ws.bucket_batched(ws.ExactBuckets(), batch_size=16)
    forms = {
        "float16 .npy": ("npy", lambda values: values.half().numpy()),
        "float32 .npy": ("npy", lambda values: values.numpy()),
        "float16 .npz": ("npz", lambda values: savez(latents=values.half().numpy())),
        "bfloat16 .pth": ("pth", lambda values: values.bfloat16()),
    }

    def load(batches, field):
        columns = (batch[field] for batch in batches)
        assert sum(len(column["latents"] if isinstance(column, dict) else column) for column in columns) == count

    for form, (ending, stored) in forms.items():
        samples = ({ending: stored(torch.from_numpy(rng.random((4, 128, 128), np.float32)))} for _ in range(count))
        urls = inputs.write(scratch / form, samples, 64)
        stock = wds.WebDataset(urls, shardshuffle=False).decode()
        stock = (
            stock.map(lambda sample: sample | sample["npz"]).to_tuple("latents")
            if ending == "npz"
            else stock.to_tuple(ending)
        )
        ours = {"planned": ws.IndexedShards(urls), "streamed": inputs.our_samples(urls)}
        jobs = [partial(load, source.compose(stage), ending) for source in ours.values()]
        base, *spent = race(partial(load, stock.batched(16), 0), *jobs, rounds=7)
        for name, seconds in zip(ours, spent):
            note = f"{count / seconds:,.0f} a second"
            show(f"4x128x128 latents, {form}, {name}", base / seconds, ".1f", least=3, note=note)
        shutil.rmtree(scratch / form)


def tiers(data):
    sizes = inputs.table(data, "image_coco")
    heights, widths, _ = sizes.columns()
    buckets = ws.AspectBuckets.for_area(AREAS, min_side=128, max_side=1024, step=32, pick="random", weights=WEIGHTS)
    alone = [ws.AspectBuckets.for_area(area, min_side=128, max_side=1024, step=32) for area in AREAS]
    shapes = [sizes[row] for row in range(len(sizes))]
    offered = np.array([list(map(cache(tier.assign), shapes)) for tier in alone])[..., :2]  # tiers × images × 2
    fits = (offered <= np.stack([heights, widths], 1)).all(2)

    planned, streamed = np.zeros((2, len(sizes), 2), int)
    stage = ws.bucket_batched(buckets, budget=64 * 448**2, size=shapes.__getitem__, collate=lambda rows: {"rows": rows})
    plan = ws.plan_epoch(sizes, stage, epoch=1)
    for batch in map(plan.batch, range(len(plan))):
        planned[batch.indices] = batch.shape.hw
    for batch in stage(range(len(sizes))):
        streamed[batch["rows"]] = batch["__shape__"].hw
    for name, given in (("planned", planned), ("streamed", streamed)):
        shares = (given == offered).all(2)[:, fits.all(0)].mean(1)
        note = f"of {fits.all(0).sum():,} COCO images that fit every tier"
        show(f"random tiers, {name}: points off the weights", 100 * abs(shares - WEIGHTS).max(), most=2, note=note)
        enlarged = (given > np.stack([heights, widths], 1)).any(1) & fits.any(0)
        show(f"random tiers, {name}: enlarged though they fit a tier", int(enlarged.sum()), "d", most=0)


def run(data, scratch):
    latents(scratch)
    tiers(data)
