"""The shares that a mix reaches, and what a hundred parts cost (CPU time)."""

import json
from collections import Counter

import numpy as np

import wds_stages as ws

from .inputs import table
from .measure import drain, race, show

WEIGHTS = {"librispeech100": 0.2, "commonvoice_en": 0.5, "ami": 0.3}
RANKS, PARTS, PER_PART = 4, 100, 2000


def write(folder, seconds, per_shard=1000):
    samples = ({"bin": bytes(1500), "json": json.dumps({"duration": each}).encode()} for each in seconds)
    ws.write_shards(samples, folder / "%04d.tar", max_count=per_shard)
    return folder


def stage():
    return ws.bucket_batched(ws.LengthBuckets(), budget=200, size="json.duration")


def epoch(loader):
    """(part, key, seconds) of each real sample, for each batch."""
    return [
        [
            (part, key, json.loads(meta)["duration"])
            for part, key, meta, real in zip(batch["__source__"], batch["__key__"], batch["json"], batch["__real__"])
            if real
        ]
        for batch in loader
    ]


def shares(batches, by):
    amounts = Counter()
    for batch in batches:
        for part, _, seconds in batch:
            amounts[part] += seconds if by == "length" else 1
    return np.array([amounts[name] for name in WEIGHTS]) / amounts.total()


def accuracy(folders):
    asked, parts = np.array(list(WEIGHTS.values())), {name: ws.IndexedShards(path) for name, path in folders.items()}
    for by in ("samples", "length"):
        mixes = (ws.mix(parts, weights=WEIGHTS, by=by, rank=rank, world_size=RANKS) for rank in range(RANKS))
        ranks = [epoch(each.compose(stage())) for each in mixes]
        steps = list(zip(*ranks))
        tenths = [
            [b for step in steps[len(steps) * n // 10 : len(steps) * (n + 1) // 10] for b in step] for n in range(10)
        ]
        whole = shares([batch for rank in ranks for batch in rank], by)
        show(f"by {by}: worst share's error over the epoch", abs(whole / asked - 1).max(), ".2%", most=0.01)
        for name, pieces in (("in a tenth of it", tenths), ("on a rank", ranks)):
            error = max(abs(shares(piece, by) - asked).max() for piece in pieces)
            show(f"by {by}: worst share's error {name}, in points", 100 * error, most=3)
    loader = ws.WebLoader(ws.mix({"ami": parts["ami"]}, repeats=0.25).compose(stage()))
    epochs = [epoch(loader) for _ in range(4)]
    seen = {key for batches in epochs for batch in batches for _, key, _ in batch}
    show("0.25 repeats: samples not seen in 4 epochs", len(parts["ami"]) - len(seen), "d", most=0)
    show("0.25 repeats: different lengths of those epochs", len(set(map(len, epochs))), "d", most=1)


def many_parts(data, scratch):
    seconds = np.resize(table(data, "speech_commonvoice_en").length.clip(max=30), PARTS * PER_PART)
    urls = sorted(write(scratch / "many", seconds.tolist()).glob("*.tar"))

    def one():
        return ws.IndexedShards(urls).compose(stage())

    def mixed(**amounts):
        return ws.mix({n: ws.IndexedShards(urls[2 * n : 2 * n + 2]) for n in range(PARTS)}, **amounts).compose(stage())

    weights = np.random.default_rng(0).uniform(0.5, 1.5, PARTS).tolist()
    alone, plain, weighted = race(lambda: len(one()), lambda: len(mixed()), lambda: len(mixed(weights=weights)))
    show("100 parts: time to plan over one dataset's", plain / alone, most=2, note=f"{plain:.2f} s")
    show("100 weighted parts: time to plan over one dataset's", weighted / alone, most=2)
    single, blend = one(), mixed()
    alone, together = race(lambda: drain(single), lambda: drain(blend), rounds=3)
    show("100 parts: rate of reading over one dataset's", alone / together, ".0%", least=0.9)


def run(data, scratch):
    lengths = {name: table(data, f"speech_{name}").length[:25_000].clip(max=100).tolist() for name in WEIGHTS}
    accuracy({name: write(scratch / name, seconds) for name, seconds in lengths.items()})
    many_parts(data, scratch)
