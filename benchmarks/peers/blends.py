"""One epoch of three speech datasets under weights, on four ranks. Run this file to print what each loader gave.

The epoch has as many samples as the parts together. A part that is asked for 2.4 passes should give each of its
samples 2 or 3 times: a copy short of that is missed, and one beyond it is repeated. Marked repeats are not counted.
lhotse buckets by length and Energon does not, so ours runs both ways. Each gives a rank's batches of (part, key).
"""

import itertools
import json
import random
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import wds_stages as ws

from .. import inputs
from ..mixing import RANKS, WEIGHTS

SIZES = dict(zip(WEIGHTS, (2200, 1000, 1600)))
TOTAL, BUDGET, BATCH = sum(SIZES.values()), 200, 16
PASSES = {part: WEIGHTS[part] * TOTAL / size for part, size in SIZES.items()}


def ours(folder, seconds, rank, *, stage):
    parts = {part: ws.IndexedShards(folder / part) for part in SIZES}
    for batch in ws.mix(parts, weights=WEIGHTS, rank=rank, world_size=RANKS).compose(stage):
        yield list(itertools.compress(zip(batch["__source__"], batch["__key__"]), batch["__real__"]))


def lhotse(folder, seconds, rank, *, endless):
    """Every rank goes through the same cuts and takes its turn of the batches, which is lhotse's most exact way."""
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    parts = [
        CutSet.from_cuts(MonoCut(f"{part}/{n}", 0, each, 0) for n, each in enumerate(seconds[part])) for part in SIZES
    ]
    parts = [part.shuffle(random.Random(0)) for part in parts]
    parts = [part.repeat(preserve_id=True) for part in parts] if endless else parts
    cuts = CutSet.from_cuts(itertools.islice(CutSet.mux(*parts, weights=list(WEIGHTS.values())), TOTAL))
    for batch in DynamicBucketingSampler(cuts, max_duration=BUDGET, shuffle=True, rank=rank, world_size=RANKS):
        yield [tuple(cut.id.split("/")) for cut in batch if "_dup" not in cut.id]


def energon(folder, seconds, rank, *, endless):
    """Plain batches. An endless blend is cut at its share of the steps."""
    from megatron import energon

    @energon.stateless
    def cook(sample):
        return energon.TextSample(**energon.basic_sample_keys(sample), text=sample["json"]["part"])

    class Encoder(energon.TaskEncoder):
        cookers = (energon.Cooker(cook),)

        def batch(self, samples):
            return {"pairs": [(sample.text, sample.__key__) for sample in samples]}

    blend, amount, amounts = ("blend", "weight", WEIGHTS) if endless else ("blend_epochized", "repetitions", PASSES)
    splits = {"train": {blend: [{"path": part, amount: amounts[part]} for part in SIZES]}}
    recipe = {"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits}
    (folder / f"{blend}.yaml").write_text(json.dumps(recipe))
    dataset = energon.get_train_dataset(
        folder / f"{blend}.yaml",
        worker_config=energon.WorkerConfig(rank=rank, world_size=RANKS, num_workers=0),
        batch_size=BATCH,
        shuffle_buffer_size=None,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
        repeat=endless,
    )
    batches = itertools.islice(energon.get_loader(dataset), TOTAL // (BATCH * RANKS) if endless else None)
    return (list(map(tuple, batch["pairs"])) for batch in batches)


LOADERS = {
    "ours, length buckets": partial(
        ours, stage=ws.bucket_batched(ws.LengthBuckets(), budget=BUDGET, size="json.duration")
    ),
    "lhotse, mux": partial(lhotse, endless=False),
    "lhotse, mux of repeated parts": partial(lhotse, endless=True),
    "ours, plain batches": partial(ours, stage=ws.batched(BATCH)),
    "Energon, blend": partial(energon, endless=True),
    "Energon, blend_epochized": partial(energon, endless=False),
}


def shares(batches):
    counts = Counter(part for batch in batches for part, _ in batch)
    return np.array([counts[part] for part in SIZES]) / counts.total()


def judge(ranks):
    asked, batches = np.array(list(WEIGHTS.values())), [batch for rank in ranks for batch in rank]
    tenths = [[b for r in ranks for b in r[len(r) * n // 10 : len(r) * (n + 1) // 10]] for n in range(10)]
    seen, missed, repeated = Counter(pair for batch in batches for pair in batch), 0, 0
    for part, size in SIZES.items():
        copies = [count for (name, _), count in seen.items() if name == part]
        copies = np.pad(copies, (0, size - len(copies)))
        missed += np.maximum(np.floor(PASSES[part]) - copies, 0).sum()
        repeated += np.maximum(copies - np.ceil(PASSES[part]), 0).sum()
    return {
        "shares": shares(batches).tolist(),
        "epoch": abs(shares(batches) / asked - 1).max(),
        "tenth": max(abs(shares(tenth) - asked).max() for tenth in tenths),
        "rank": max(abs(shares(rank) - asked).max() for rank in ranks),
        "missed": int(missed),
        "repeated": int(repeated),
        "steps": [len(rank) for rank in ranks],
    }


def main(data, folder):
    from megatron.energon.cli.main import main as energon_command

    seconds = {part: inputs.table(data, f"speech_{part}").length[:size].clip(max=30) for part, size in SIZES.items()}
    for part in SIZES:
        inputs.write(
            folder / part, ({"json": {"duration": each, "part": part}} for each in seconds[part].tolist()), 125
        )
        options = ["--non-interactive", "--split-ratio=1,0,0", "--sample-type=CrudeWebdataset", "--num-workers=1"]
        energon_command(["prepare", str(folder / part), *options], standalone_mode=False)
    epochs = {name: [list(loader(folder, seconds, rank)) for rank in range(RANKS)] for name, loader in LOADERS.items()}
    print(json.dumps({name: judge(ranks) for name, ranks in epochs.items()}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
