"""How well the shuffle mixes sorted shards, and what blocks cost in steps and padding."""

import itertools

import numpy as np
import webdataset as wds
from torch.utils.data import DataLoader

import wds_stages as ws
from wds_stages.plans.population import Population, Recipe

from .inputs import table
from .measure import show

CLASSES, PER_CLASS, BATCH, STEPS, WORKERS = 1000, 1280, 256, 20, 4
COUNT = CLASSES * PER_CLASS


def stock_classes(per_shard, rank, ranks, first):
    """webdataset's own shard shuffle, splits and buffer, with sample numbers in place of tar members."""

    def samples(shards):
        for shard in shards:
            yield from range(shard * per_shard, (shard + 1) * per_shard)

    shards = np.random.default_rng(0).permutation(COUNT // per_shard)[rank::ranks].tolist()
    batches = wds.batched(BATCH, collation_fn=np.array)
    pipeline = wds.DataPipeline([shards], wds.split_by_worker, samples, wds.shuffle(1000), batches)
    loader = DataLoader(pipeline, batch_size=None, num_workers=WORKERS)
    return {n // PER_CLASS for batch in itertools.islice(loader, first, first + STEPS) for n in batch.tolist()}


def classes_met():
    for per_shard, ranks in itertools.product((1250, 5000), (1, 8)):
        plan = ws.plan_epoch(COUNT, ws.batched(BATCH), world_size=ranks, shards=[per_shard] * (COUNT // per_shard))
        first = len(plan) // 2
        places = itertools.product(range(first, first + STEPS), range(ranks))
        ours = len({n // PER_CLASS for place in places for n in plan.batch(*place).indices.tolist()})
        stock = len(set().union(*(stock_classes(per_shard, rank, ranks, first) for rank in range(ranks))))
        show(f"classes in 20 steps, shards of {per_shard:,}, {ranks} rank(s)", ours, "d", least=stock)


def in_blocks(name, sizes, stage, blocks, ranks=8):
    """The steps, and the padded length over the real, of one whole plan and of so many blocks."""
    totals, rule = [], stage.rule
    for count in (1, blocks):
        steps = padded = 0
        for rows in np.array_split(np.arange(len(sizes)), count):
            population = rule.items(Population(len(rows), sizes.take(rows), recipe=Recipe(blocks=count)))
            plan = rule.plan(population, ranks, 0, 0, lambda *_: True)
            steps, padded = steps + len(plan), padded + rule.waste(plan).costs.sum()
        totals.append((steps, padded))
    (steps, padded), (block_steps, block_padded) = totals
    note = f"{block_steps // blocks:,} steps a block"
    show(f"{name} in {blocks} blocks: steps over one plan's", block_steps / steps, ".4f", most=1.01, note=note)
    show(f"{name} in {blocks} blocks: padded size over one plan's", block_padded / padded, ".4f", most=1.01)


def run(data, scratch):
    classes_met()
    speech, sdxl = ws.bucket_batched(ws.LengthBuckets(), budget=200), ws.AspectBuckets.sdxl()
    for name, stage, per_block in (
        ("image_coco", ws.bucket_batched(sdxl, batch_size=16), 130_000),
        ("speech_librispeech100", speech, 125_000),
        ("speech_ami", speech, 380_000),
    ):
        sizes = table(data, name)
        in_blocks(name, sizes.take(np.random.default_rng(0).integers(len(sizes), size=4 * per_block)), stage, 4)
