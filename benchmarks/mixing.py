"""The shares that a mix reaches, changes to it, arranged batches, and what a hundred parts cost (CPU time)."""

import itertools
import json
from collections import Counter
from functools import partial

import numpy as np

import wds_stages as ws

from .inputs import table
from .made_up import SIDES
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
        total = sum(
            each.sizes("json.duration").length.sum() if by == "length" else len(each) for each in parts.values()
        )
        phases = [(total / 2, WEIGHTS), (total / 10, dict(zip(WEIGHTS, asked[::-1])))]
        loader = ws.WebLoader(ws.mix(parts, phases=phases, by=by).compose(stage()))
        error = max(abs(shares(epoch(loader), by) / each - 1).max() for each in (asked, asked[::-1], asked[::-1]))
        show(f"by {by}: worst share's error in a phase", error, ".2%", most=0.01)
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
    show("100 weighted parts: time to plan over one dataset's", weighted / alone)
    single, blend = one(), mixed()
    alone, together = race(lambda: drain(single), lambda: drain(blend), rounds=3)
    show("100 parts: rate of reading over one dataset's", alone / together, ".0%", least=0.9)


def coco(data, scratch, count=None):
    """COCO's sizes, each sample with one of 10 parts and one of 1,000 classes."""
    sizes, rng = table(data, "image_coco"), np.random.default_rng(0)
    columns = [
        each[:count].tolist()
        for each in (sizes.height, sizes.width, *rng.integers([[10], [1000]], size=(2, len(sizes))))
    ]
    samples = ({"json": json.dumps(dict(zip(("h", "w", "part", "label"), row))).encode()} for row in zip(*columns))
    ws.write_shards(samples, scratch / f"coco-{count}/%04d.tar", max_count=2000)
    return scratch / f"coco-{count}"


def changes(data, scratch):
    folder, rng, buckets = coco(data, scratch, 12_000), np.random.default_rng(0), ws.AspectBuckets.sdxl()
    parts, by_shape = (
        ws.IndexedShards(folder).where("part < 3").group_by("part"),
        ws.bucket_batched(buckets, batch_size=8, size=SIDES),
    )
    bucket_of = {
        sample["__key__"]: (name, buckets.assign(ws.Shape(*(json.loads(sample["json"])[side] for side in "hw"))))
        for name, part in parts.items()
        for sample in part
    }
    seen, state, worst, sizes = Counter(dict.fromkeys(bucket_of, 0)), None, 0, []
    for _ in range(300):
        ranks, weights, steps = rng.integers(1, 5), rng.uniform(0.1, 1, 3).tolist(), rng.integers(1, 20)
        for rank in range(ranks):
            loader = ws.WebLoader(ws.mix(parts, weights=weights, rank=rank, world_size=ranks).compose(by_shape))
            loader.load_state_dict(state or loader.state_dict())
            seen.update(real_keys(itertools.islice(loader, steps)))
        state, times = loader.state_dict(), {}
        for key, count in seen.items():
            times.setdefault(bucket_of[key], []).append(count)
        worst, sizes = max(worst, *(max(own) - min(own) for own in times.values())), [*sizes, len(json.dumps(state))]
    show("300 changes: most times a sample came, less the fewest in its bucket", worst, "d", most=1)
    show("300 changes: the largest state, in bytes", max(sizes), "d", note=f"{sizes[0]} after the first")
    true, wrong = Counter(bucket for name, bucket in bucket_of.values() if name == 0), 0
    for fraction in (0.013, 0.07, 0.33):
        loader = ws.WebLoader(ws.mix({0: parts[0]}, total=round(fraction * true.total())).compose(by_shape))
        given = Counter(bucket_of[key][1] for _ in range(20) for key in real_keys(loader))
        due = {bucket: count * given.total() / true.total() for bucket, count in true.items()}
        wrong += sum(abs(given[bucket] - count) > max(1, count / 10) for bucket, count in due.items())
    show(
        "20 epochs of a fraction: buckets off by over a tenth and a sample",
        wrong,
        "d",
        most=0,
        note=f"of {3 * len(true)}",
    )


def real_keys(batches):
    return [key for batch in batches for key, real in zip(batch["__key__"], batch["__real__"]) if real]


def arranged(data, scratch):
    shards = ws.IndexedShards(coco(data, scratch), rank=0, world_size=8)
    in_buckets = partial(ws.bucket_batched, ws.AspectBuckets.sdxl(), size=SIDES)
    for size in (8, 32):
        for name, make in (("batched", ws.batched), ("40 buckets", in_buckets)):
            plain = len(shards.compose(make(batch_size=size)))
            for label, arrange in (("Same, 10 parts", ws.Same("part")), ("Groups, 1,000 of 4", ws.Groups("label", 4))):
                added = len(shards.compose(make(batch_size=size, arrange=arrange))) / plain - 1
                show(f"{label}, {name}, batch {size}: steps added", added, ".1%", most=0.02)


def run(data, scratch):
    lengths = {name: table(data, f"speech_{name}").length[:25_000].clip(max=100).tolist() for name in WEIGHTS}
    accuracy({name: write(scratch / name, seconds) for name, seconds in lengths.items()})
    many_parts(data, scratch)
    changes(data, scratch)
    arranged(data, scratch)
