"""The data, pipelines and objects behind the stored fixtures. It uses public names alone, so any release can run it.

Nothing here may change: the fixtures describe exactly these inputs. Add to it instead.
"""

import functools
import hashlib
import io
import itertools
import json
import tarfile
import warnings
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import webdataset as wds

import wds_stages as ws

# (samples, shards). "large" spans several shuffle windows and groups of shards, in whole chunks. The others
# have short chunks. "twelve" has four shards a rank on 3 ranks but three on 4, where ranks begin to share groups.
DATA = {"large": (9000, 56), "twelve": (240, 12), "small": (300, 3), "tiny": (23, 2)}
SIDES = [(480, 640), (640, 480), (512, 512), (300, 900), (1080, 1620), (200, 150), (720, 1280), (1024, 768)]
PICTURE = {"height": "json.h", "width": "json.w"}
CLIP = {**PICTURE, "length": "json.frames"}


def _drawn(row, name, below):
    return int.from_bytes(hashlib.sha256(f"{row} {name}".encode()).digest()[:4], "little") % below


def _notes(row):
    height, width = SIDES[min(_drawn(row, "side", 9), _drawn(row, "again", 9)) % len(SIDES)]
    outlier = 3 * _drawn(row, "far", 300) if row % 41 == 0 else 0
    notes = {"h": height, "w": width, "frames": 1 + _drawn(row, "frames", 60), "score": _drawn(row, "score", 10)}
    notes |= {"tokens": 5 + _drawn(row, "tokens", 200) + outlier, "duration": 1 + _drawn(row, "time", 1900) / 100}
    # Many lengths within a few percent of each other, so that the width of a band decides its size.
    notes["dense"] = 1000 + _drawn(row, "dense", 60)
    return notes | ({"some": notes["tokens"]} if row % 29 else {})


def write_tar(path, members):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def write_lines(path, records):
    lines = (f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_data(folder, name):
    """Shards of unequal lengths, whose samples are JSON alone."""
    count, shards = DATA[name]
    cuts = [0, *(count * n // shards + _drawn(n, "cut", count // shards // 2) for n in range(1, shards)), count]
    return [
        write_tar(
            Path(folder) / f"{name}-{number:02d}.tar",
            [(f"{row:05d}.json", json.dumps(_notes(row)).encode()) for row in range(start, stop)],
        )
        for number, (start, stop) in enumerate(itertools.pairwise(cuts))
    ]


class ByOrientation:
    shapes = (ws.Shape(16, 32), ws.Shape(32, 16))

    def assign(self, size, rng=None):
        return self.shapes[size.height > size.width]


class ByLot:
    shapes = (ws.Shape(16, 16), ws.Shape(24, 24), ws.Shape(32, 32))

    def assign(self, size, rng=None):
        return self.shapes[int(rng.integers(3 if size.height > 400 else 2))]


class AlwaysSquare(ws.AspectBuckets):
    def assign(self, size, rng=None):
        return ws.Shape(256, 256)


class Growing:
    def at(self, step, seed=0):
        return ws.Step(ws.Shape(8 + step, 8 + seed), 3 + step % 4, 1.0 + step % 2)


class AlwaysBase(ws.MultiScale):
    def at(self, step, seed=0):
        return self.base


SHAPES = [(256, 256), (192, 320), (320, 192), (128, 448)]


def aspect(kind=ws.AspectBuckets, batch_size=6, **options):
    return ws.bucket_batched(kind(SHAPES), batch_size=batch_size, size=PICTURE, **options)


def tiers(**options):
    buckets = ws.AspectBuckets.for_area([256**2, 512**2], min_side=128, max_side=1024)
    return ws.bucket_batched(buckets, budget=4 * 512**2, size=PICTURE, **options)


def video(**options):
    return ws.bucket_batched(ws.VideoBuckets(), budget=40_000_000, batch_size=6, size=CLIP, **options)


def edges(**options):
    buckets = ws.LengthBuckets([40, 100, 160], pad_multiple=8)
    return ws.bucket_batched(buckets, budget=1200, size="json.tokens", **options)


def bands(budget=1200, size="json.tokens", **options):
    return ws.bucket_batched(ws.LengthBuckets(), budget=budget, size=size, **options)


def _with_outliers(sample):
    """Some lengths lie just within a quarter of the longest, and some just beyond."""
    row = int(sample["__key__"])
    return (1000, 990, 980, 970, 960, 950, 753, 752, 748, 747, 746, 745)[row] if row < 12 else 100 + row % 50


def own(kind, **options):
    return ws.bucket_batched(kind(), batch_size=5, size=PICTURE, **options)


def multiscale(kind=ws.MultiScale, batch_size=5, **options):
    return ws.multiscale_batched(kind(128, batch_size, num_scales=3), **options)


def multigrid(batch_size=1, **options):
    return ws.multigrid_batched(ws.Multigrid(ws.Shape(64, 64, 8), batch_size, milestones=[0, 16, 28, 34]), **options)


@dataclass(frozen=True)
class Case:
    """A run that takes `legs`, each (ranks, steps), of epoch 1, and is saved after each.

    `stages` holds one stage, or one for each leg. Where `exact` is false, the release made a plan that ignored
    the user's method, so only the set of samples is pinned.
    """

    stages: tuple
    data: str = "small"
    legs: tuple = ((2, 4), (3, 3))
    source: dict = field(default_factory=dict)
    where: bool = False
    steps: int | None = None
    exact: bool = True

    def loaders(self, urls, leg, world_size):
        stage = self.stages[min(leg, len(self.stages) - 1)]
        for rank in range(world_size):
            shards = ws.IndexedShards(urls, **{"seed": 7, **self.source}, rank=rank, world_size=world_size)
            if self.where:
                shards = shards.where(lambda row: row.score >= 3, fields=["score"])
            yield ws.WebLoader(shards if stage is None else shards.compose(stage), steps=self.steps)


def case(*stages, **options):
    return Case(stages, **options)


@functools.cache
def cases():
    large = {"data": "large", "legs": ((1, 100), (2, 5))}
    found = {
        "large aspect": case(aspect(batch_size=64), **large),
        "large bands": case(bands(7000), **large),
        "large dense bands": case(bands(32_000, "json.dense"), data="large", legs=((2, 120), (9, 2))),
        "large multiscale": case(multiscale(batch_size=40), **large),
        "large multigrid": case(multigrid(24), data="large", legs=((2, 5), (1, 20))),
        "large no stage": case(None, data="large", legs=((2, 4000), (1, 500))),
        "twelve shards": case(aspect(), data="twelve", legs=((3, 4), (4, 3))),
        "no stage": case(None, legs=((2, 40), (3, 30))),
        "no stage unshuffled": case(None, legs=((2, 40), (3, 30)), source={"shuffle": False}),
        "tiny aspect": case(aspect(batch_size=1), data="tiny", legs=((2, 1), (5, 1))),
        "tiny aspect by shape": case(aspect(batch_size=2, sync="shape"), data="tiny", legs=((2, 1), (5, 1))),
        "seconds": case(bands(90, "json.duration", cost=ws.quadratic_cost(30), batch_multiple=2)),
        "one rank": case(bands(), legs=((1, 5), (2, 5))),
        "another budget": case(bands(), bands(1500, remainder="pad")),
        "another batch size": case(multiscale(), multiscale(batch_size=3), legs=((2, 4), (2, 3))),
        "batch size by shape": case(aspect(batch_size=dict(zip(SHAPES, (4, 5, 6, 7))))),
        "own buckets": case(own(ByOrientation)),
        "own buckets that draw": case(own(ByLot)),
        "subclass of buckets": case(aspect(AlwaysSquare), exact=False),
        "subclass of a schedule": case(multiscale(AlwaysBase), exact=False),
        "stage seed": case(aspect(seed=5)),
        "multigrid": case(multigrid(), legs=((2, 12), (3, 9))),
        "multigrid in epochs": case(multigrid(), steps=12, legs=((3, 4), (2, 3))),
        "multigrid unshuffled": case(multigrid(), source={"shuffle": False}),
        "multigrid filtered": case(multigrid(), where=True),
        "multiscale without breaks": case(ws.multigrid_batched(ws.MultiScale(128, 4), seed=3), steps=20),
        "skipped by the stage": case(bands(400, "json.some", handler=wds.ignore_and_continue)),
        "skipped by the source": case(bands(400, "json.some"), source={"handler": wds.ignore_and_continue}),
    }
    for make, (sync, remainder) in itertools.product((tiers, video), [("cost", "partial"), ("shape", "pad")]):
        found[f"{make.__name__} {sync} {remainder}"] = case(make(sync=sync, remainder=remainder))
    for name, make in {"aspect": aspect, "bands": bands, "multiscale": multiscale}.items():
        found[f"{name} filtered"] = case(make(), where=True)
        found[f"{name} unshuffled"] = case(make(), source={"shuffle": False})
    for remainder in ("partial", "pad", "drop"):
        found[f"multiscale {remainder}"] = case(multiscale(remainder=remainder, seed=2))
        found[f"own schedule {remainder}"] = case(ws.multiscale_batched(Growing(), remainder=remainder, seed=2))
        for make, sync in itertools.product((aspect, edges, bands), ("cost", "shape")):
            found[f"{make.__name__} {sync} {remainder}"] = case(make(sync=sync, remainder=remainder))
    found["large bands on many ranks"] = case(bands(2000), data="large", legs=((8, 60),))
    found["outliers"] = case(bands(2000, _with_outliers, batch_size=2))
    return found


def take(loaders, state=None, steps=None):
    """Each rank's next batches, of epoch 1 or from `state`, and rank 0's state after them."""
    taken, states = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about repeats and dropped buckets
        for loader in loaders:
            loader.set_epoch(1) if state is None else loader.load_state_dict(state)
            taken.append([_plain(batch) for batch in itertools.islice(loader, steps)])
            states.append(loader.state_dict())
    return taken, states[0]


def _plain(batch):
    if isinstance(batch["__key__"], str):
        return [[batch["__key__"]], [True], *_later_marks(batch)]
    marks = [batch.get("__step__"), batch.get("__lr_scale__"), *_later_marks(batch)]
    return [batch["__key__"], batch["__real__"].tolist(), list(batch["__shape__"]), *marks]


def _later_marks(batch):
    """Those that the first release's batches did not have."""
    marks = (batch[name] for name in ("__source__", "__row__", "__span__") if name in batch)
    return [mark.tolist() if hasattr(mark, "tolist") else mark for mark in marks]


def real_keys(taken):
    return sorted(key for rank in taken for keys, real, *_ in rank for key in itertools.compress(keys, real))


def digest(value):
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"


def outcome(taken):
    """`samples` is the set that came; `batches` is every key, mark and shape, by rank and step."""
    keys = real_keys(taken)
    return {"steps": len(taken[0]), "count": len(keys), "samples": digest(keys), "batches": digest(taken)}


def objects():
    """What users put in checkpoints."""
    return {
        "shape": ws.Shape(3, 4, 2.5),
        "step": ws.Step(ws.Shape(3, 4, 5), 6, 2.0, 2),
        "sizes": ws.Sizes([480, 640], [640, 480], [9, 1]),
        "lengths": ws.Sizes(length=[1.5, 2.5]),
        "cost": ws.quadratic_cost(30),
        "multiscale": ws.MultiScale(256, 128),
        "multiscale from shapes": ws.MultiScale.from_shapes([(160, 160), (320, 256)], budget=2**20),
        "multigrid": ws.Multigrid(ws.Shape(224, 224, 16), 8, milestones=[0, 40, 65, 100], variant="slowfast"),
        **buckets(),
    }


def buckets():
    return {
        "aspect": ws.AspectBuckets(SHAPES),
        "tiers": ws.AspectBuckets.for_area([256**2, 512**2], min_side=192, max_side=640),
        "edges": ws.LengthBuckets([40, 100.5], pad_multiple=8),
        "bands": ws.LengthBuckets(),
        "video": ws.VideoBuckets.preset("three_aspect", max_frames=17),
    }


def steps():
    """What Lightning's `save_hyperparameters` may put in a checkpoint."""
    fit = ws.fit_image("ppm", output="tensor", crop="random", flip=True)
    pad, lenient = ws.dict_collate_and_pad("ids", value=9), wds.ignore_and_continue
    by_length = {"size": "ids", "cost": ws.quadratic_cost(9), "batch_multiple": 2, "collate": pad, "handler": lenient}
    return {
        "images": ws.bucket_batched(ws.AspectBuckets([(2, 4), (4, 2)]), batch_size=2, transform=fit, remainder="pad"),
        "tokens": ws.bucket_batched(ws.LengthBuckets([4, 8]), budget=32, sync="shape", seed=3, **by_length),
        "multiscale": ws.multiscale_batched(ws.MultiScale(8, 2, divisor=2), transform=fit, seed=1),
        "multigrid": ws.multigrid_batched(ws.Multigrid(ws.Shape(8, 8), 1, milestones=[0, 4, 6]), transform=fit),
        "others": [ws.fit_video(frames=3, crop="random"), ws.load_audio(sample_rate=8000), ws.tar_samples(lenient)],
        "error": ws.SampleError("sample 1 is empty"),
    }


def behaviour(thing):
    """What an object answers, as plain values."""
    sizes = [ws.Shape(*sides, 7 + 19 * number) for number, sides in enumerate(SIDES)]
    if hasattr(thing, "assign"):
        plan = ws.plan_epoch(sizes, ws.bucket_batched(thing, batch_size=2), shuffle=False)
        placed = sum(len(plan.batch(step).indices) for step in range(len(plan)))
        return digest([list(thing.shapes), [thing.assign(size) for size in sizes], thing.arguments(), placed])
    if hasattr(thing, "at"):
        return digest([thing.shapes, [thing.at(step, 1) for step in range(100)]])
    if isinstance(thing, ws.Sizes):
        return digest([thing[row] for row in range(len(thing))])
    return digest([thing(size) for size in sizes] if callable(thing) else thing._asdict())


INDEXED = [
    ("./a.json", b'{"score": 7, "tag": "caf\\u00e9"}'),
    ("./a.ppm", b"P6 3 2 255 " + bytes(18)),
    ("b/é.json", b'{"score": 1.5}'),
    ("c.json", b'{"score": 9}'),
    ("c.ppm", b"P6 1 4 255 " + bytes(12)),
    ("b/é.ppm", b"P6 2 2 255 " + bytes(12)),
]
INDEXED_TIME = (10**18, 10**18)


def from_the_index(url, size):
    """Uses the members, a JSON column and a function's kept sizes."""
    shards = ws.IndexedShards(url, shuffle=False).where(lambda row: row.score > 1, fields=["score"])
    stage = ws.bucket_batched(ws.LengthBuckets([5]), batch_size=1, size=size, size_id="bytes 1")
    return sorted([*b["__key__"], b["__shape__"].length, len(b["ppm"][0])] for b in shards.compose(stage))
