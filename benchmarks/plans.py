"""The quality and the cost of plans, on real tables of sizes."""

import math
import warnings
from collections import Counter
from functools import partial

import numpy as np

import wds_stages as ws

from .inputs import table
from .measure import race, show
from .reading import peak

# lhotse 1.33's DynamicBucketingSampler on these tables (30 buckets, 8 ranks, 200 s): padding and steps.
LHOTSE = {"librispeech100": (0.030, 245), "commonvoice_en": (0.040, 112), "ami": (0.089, 198)}
SDXL = ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=16)


def batches(plan, ranks):
    return [plan.batch(step, rank) for step in range(len(plan)) for rank in range(ranks)]


def balance(costs, ranks):
    costs = np.reshape(costs[: len(costs) // ranks * ranks], (-1, ranks))
    return (costs.max(1) / costs.mean(1)).mean()


def speech(data):
    for name, (padding, steps) in LHOTSE.items():
        sizes, stage = table(data, f"speech_{name}"), ws.bucket_batched(ws.LengthBuckets(), budget=200)
        first, second = (batches(ws.plan_epoch(sizes, stage, world_size=8, epoch=epoch), 8) for epoch in (0, 1))
        costs = [len(batch.indices) * batch.shape.length for batch in first]
        show(f"{name}: padding", 1 - sizes.length.sum() / sum(costs), ".2%", most=padding / 2)
        show(f"{name}: steps", len(first) // 8, "d", most=steps)
        show(f"{name}: busiest rank over the mean", balance(costs, 8), ".3f", most=1.02)
        later = {index: number for number, batch in enumerate(second) for index in batch.indices}
        groups = [Counter(later[index] for index in batch.indices) for batch in first]
        kept = sum(n * (n - 1) / max(1, group.total() - 1) for group in groups for n in group.values())
        show(f"{name}: batch-mates kept in the next epoch", kept / len(sizes), ".1%", most=0.15)
        # One stream a rank, of samples as heavy as 16 kHz WAV, which is what fills the buffer.
        wav, padded = memoryview(bytes(5 << 20)), 0
        stage = ws.bucket_batched(ws.LengthBuckets(), budget=200, size=lambda sample: sample["seconds"])
        for rank in range(8):
            samples = ({"seconds": n, "wav": wav[: int(32_000 * n)]} for n in sizes.length[rank::8].tolist())
            padded += sum(len(batch["seconds"]) * batch["__shape__"].length for batch in stage(samples))
        show(f"{name}: padding, streamed on 8 ranks", 1 - sizes.length.sum() / padded, ".2%", most=padding)


def images(data):
    coco = table(data, "image_coco")
    for ranks in (8, 64, 256):
        steps, ideal = len(ws.plan_epoch(coco, SDXL, world_size=ranks)), math.ceil(len(coco) / 16 / ranks)
        show(f"COCO on {ranks} ranks: steps over the ideal", steps / ideal, ".3f", most=1.1, note=f"{steps} steps")
    shards = np.diff(np.linspace(0, len(coco), 257).astype(int))
    plan, shard_of = ws.plan_epoch(coco, SDXL, world_size=8, shards=shards), np.arange(256).repeat(shards)
    read = [np.bincount(shard_of[np.concatenate([b.indices for b in batches(plan, 8)[r::8]])]) for r in range(8)]
    own = [np.sort(counts)[-32:].sum() / counts.sum() for counts in read]
    show(
        "samples from a rank's own 32 shards, worst rank", min(own), ".1%", least=0.95, note=f"mean {np.mean(own):.1%}"
    )
    for count in (10**6, 10**7):
        rng = np.random.default_rng(0)
        sizes, floats = coco.take(rng.integers(len(coco), size=count)), rng.random(count)
        job = partial(ws.plan_epoch, sizes, SDXL, world_size=256, shards=[1000] * (count // 1000))
        planning, sorting = race(job, partial(np.argsort, floats), rounds=3)
        show(f"{count:,} on 256 ranks: time over one argsort", planning / sorting, most=5, note=f"{planning:.2f} s")
        show(f"{count:,} on 256 ranks: peak bytes a sample", peak(job) / count, ".0f", most=100)


def video(data):
    sizes = table(data, "video_msasl")
    for preset in ("fixed", "three_scale", "four_scale", "default", "three_aspect"):
        for sync, most in (("shape", 1.0), ("cost", 1.03)):
            stage = ws.bucket_batched(ws.VideoBuckets.preset(preset), batch_size=1, sync=sync)
            planned = batches(ws.plan_epoch(sizes, stage, world_size=64), 64)
            # A DistributedSampler deals the same clips, at the same shapes, at random.
            plain = np.random.default_rng(0).permutation([math.prod(b.shape) for b in planned if b.real[0]])
            note = f"{len(planned) / len(sizes) - 1:.2%} repeats; DistributedSampler {balance(plain, 64):.2f}"
            ratio = balance([math.prod(batch.shape) for batch in planned], 64)
            show(f"MS-ASL, {preset}, sync={sync}: busiest rank over the mean", ratio, ".3f", most=most, note=note)


def run(data, scratch):
    warnings.filterwarnings("ignore", ".*repeats")
    speech(data)
    images(data)
    video(data)
