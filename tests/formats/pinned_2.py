"""The pipelines and objects behind the fixtures of version 2, on the data of `pinned.py`.

Nothing here may change: the fixtures describe exactly these inputs. Add to it instead.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import webdataset as wds

import wds_stages as ws
from tests.formats import pinned
from tests.formats.pinned import CLIP, PICTURE, SHAPES, aspect, bands, edges, multigrid, multiscale, own, tiers


@dataclass(frozen=True)
class Case:
    """As `pinned.Case`. `source` is given a function that opens a dataset by its name, and the seed and ranks."""

    source: Callable
    stages: tuple
    legs: tuple
    steps: int | None

    def loaders(self, data, leg, world_size):
        """`data` gives a dataset's shards."""
        stage = self.stages[min(leg, len(self.stages) - 1)]
        for rank in range(world_size):
            source = self.source(data, seed=7, rank=rank, world_size=world_size)
            yield ws.WebLoader(source if stage is None else source.compose(stage), steps=self.steps)


def case(source, *stages, legs=((2, 4), (3, 3)), steps=None):
    return Case(source, stages, legs, steps)


def shards(name="small", **own):
    return lambda data, **options: ws.IndexedShards(data(name), **own, **options)


def chosen(data, **options):
    return ws.IndexedShards(data("small"), **options).where("score >= 2").split(0.8, 0.2, seed=3)[0]


def mixed(names=("small", "twelve"), block_size=None, **amounts):
    def source(data, **options):
        return ws.mix({n: ws.IndexedShards(data(n), block_size=block_size) for n in names}, **amounts, **options)

    return source


def nested(data, **options):
    inner = ws.mix(ws.IndexedShards(data("twelve")).group_by("score"), temperature=2)
    return ws.mix({"inner": inner, "chosen": chosen(data)}, weights=[2, 1], total=350, **options)


def _nothing(samples):
    return {}


def packs(capacity=1200, size="json.tokens", **options):
    return ws.pack_batched(capacity, size=size, collate=_nothing, **options)


def picking(pick, **options):
    buckets = ws.AspectBuckets.for_area([256**2, 512**2], min_side=128, max_side=1024, pick=pick, **options)
    return ws.bucket_batched(buckets, budget=4 * 512**2, size=PICTURE)


def _tokens(sample):
    return 5 + int(sample["__key__"]) * 37 % 200


def _given_tokens(source):
    """For the rules that cut a sample, which must then have something to cut."""
    return lambda data, **options: source(data, **options).map(lambda s: s | {"ids": list(range(_tokens(s)))})


@functools.cache
def cases():
    small, blocks = shards(), shards(block_size=70)
    large, by_fractions = ((1, 30), (2, 5)), {"repeats": {"small": 0.4, "twelve": 1.5}}
    cut, lax = {"size": _tokens, "size_id": "tokens 1"}, {"handler": wds.ignore_and_continue}
    found = {
        "large aspect": case(shards("large"), aspect(batch_size=64), legs=large),
        "large bands in blocks": case(shards("large", block_size=5000), bands(7000), legs=((2, 45), (9, 2))),
        "large dense bands in blocks": case(
            shards("large", block_size=3000), bands(32_000, "json.dense"), legs=((2, 120),)
        ),
        "large full shuffle": case(shards("large", shuffle="full"), ws.batched(100), legs=((2, 40),)),
        "large packs": case(shards("large"), packs(rows=4), legs=((1, 200), (2, 5))),
        "large dense packs": case(shards("large"), packs(4200, "json.dense", rows=8), legs=((1, 250),)),
        "large mix": case(
            mixed(("large", "small"), repeats={"large": 0.7, "small": 3.5}), bands(3000), legs=((2, 110),)
        ),
        "twelve shards": case(shards("twelve"), aspect(), legs=((3, 4), (4, 3))),
        "unshuffled blocks": case(shards(block_size=70, shuffle=False), edges(), legs=((2, 7), (3, 3))),
        "unshuffled packs": case(shards(shuffle=False), packs(400, "json.duration", max_samples=3)),
        "large multiscale": case(shards("large", block_size=5000), multiscale(batch_size=1), legs=((1, 4300),)),
        "no stage": case(small, None, legs=((2, 40), (3, 30))),
        "no stage in blocks": case(blocks, None, legs=((2, 40), (3, 30))),
        "no stage on a mix": case(mixed(**by_fractions), None, legs=((2, 40), (3, 30))),
        "chosen": case(chosen, aspect()),
        "nested mix": case(nested, ws.batched(8)),
        "mix by length": case(mixed(weights=[1, 2], by="length"), bands()),
        "many copies in packs": case(mixed(repeats={"small": 12}), packs(), legs=((1, 7), (24, 2))),
        "many copies in bands": case(mixed(repeats={"small": 12}), bands(), legs=((1, 7),)),
        "another budget": case(blocks, bands(), bands(1500, remainder="pad")),
        "other rows": case(small, packs(), packs(rows=2)),
        "short epochs": case(blocks, aspect(), legs=((2, 7), (3, 2)), steps=6),
        "skipped": case(blocks, bands(400, "json.some", handler=wds.ignore_and_continue)),
        "own buckets that draw": case(blocks, own(pinned.ByLot)),
        "no upscale": case(small, picking("largest", upscale=False)),
        "exact": case(small, ws.bucket_batched(ws.ExactBuckets("HW"), batch_size=6, size=PICTURE)),
        "video": case(blocks, ws.bucket_batched(ws.VideoBuckets(), budget=40_000_000, batch_size=6, size=CLIP)),
        "progressive": case(blocks, ws.multiscale_batched(objects()["progressive"])),
        "patches": case(small, packs(600, PICTURE, grid=objects()["siglip2"], max_samples=8)),
        "seconds in packs": case(small, packs(90, "json.duration")),
        "windows": case(_given_tokens(small), bands(max_length=100, overlong="window", **cut)),
        "split lengths": case(_given_tokens(small), bands(max_length=100, overlong="split", **cut)),
        "split packs": case(_given_tokens(blocks), packs(128, overlong="split", rows=6, **cut)),
        "merged patches": case(blocks, packs(600, PICTURE, grid=objects()["qwen2vl"])),
        "patches and more": case(small, packs(3300, CLIP | {"length": "json.dense"}, grid=objects()["siglip2"], **lax)),
        "packs on a weighted mix": case(mixed(weights=[3, 1], by="length", total=90_000), packs(rows=2)),
        "packs on a tempered mix": case(mixed(temperature=3, total=400), packs(600, **lax)),
        "windows on a mix": case(_given_tokens(mixed(weights=[1, 1])), packs(128, overlong="window", rows=6, **cut)),
        "padded lengths": case(
            _given_tokens(blocks), bands(collate=ws.dict_collate_and_pad("ids", pad_multiple=32), **cut)
        ),
    }
    stages = {
        "batched": functools.partial(ws.batched, 6),
        "aspect": aspect,
        "tiers by shape": functools.partial(tiers, sync="shape"),
        "bands": bands,
        "packs": packs,
        "multiscale": multiscale,
        "multigrid": multigrid,
        "random tiers": lambda remainder: picking("random", weights=[1, 2]),
        "all tiers": lambda remainder: picking("all"),
    }
    sources = {"": small, " in blocks": blocks, " on a mix in blocks": mixed(block_size=200, **by_fractions)}
    for number, (name, make) in enumerate(stages.items()):
        for turn, (place, source) in enumerate(sources.items()):
            remainder = ("partial", "pad", "drop")[(number + turn) % 3]
            found[name + place] = case(source, make(remainder=remainder), legs=((2, 7), (3, 3)))
    return found


def counted():
    """Datasets in blocks, given their shards and `index_dir`, whose counts are kept."""

    def opened(urls, folder):
        return ws.IndexedShards(urls, block_size=70, index_dir=folder)

    def blended(urls, folder):
        return ws.mix({"a": opened(urls, folder), "b": opened(urls, folder).where("score > 4")}, weights=[1, 2])

    return {
        "aspect": lambda *place: opened(*place).compose(aspect()),
        "bands": lambda *place: opened(*place).where("score >= 2").compose(bands()),
        "seconds": lambda *place: opened(*place).compose(bands(90, "json.duration", cost=ws.quadratic_cost(30))),
        "packs": lambda *place: opened(*place).compose(packs()),
        "mix": lambda *place: blended(*place).compose(ws.batched(8)),
    }


def buckets():
    areas = functools.partial(ws.AspectBuckets.for_area, [256**2, 512**2], min_side=192, max_side=640)
    return {
        "exact": ws.ExactBuckets("CTHW"),
        "random": areas(pick="random", weights=[1, 3]),
        "all": ws.AspectBuckets(SHAPES, tiers=[0, 0, 1, 1], pick="all"),
        "own-sizes": areas(upscale=False),
        "video": ws.VideoBuckets({1: [(256, 256, 1), (256, 256, 17)]}, fps=8),
    }


def objects():
    """What users put in checkpoints."""
    return {
        "progressive": ws.Progressive(64, 128, 4, steps=60, stages=3),
        "siglip2": ws.PatchGrid(max_patches=64),
        "qwen2vl": ws.PatchGrid(14, max_patches=256, min_patches=16, merge=2, rule="qwen2vl"),
        **buckets(),
    }


def behaviour(thing):
    if isinstance(thing, ws.PatchGrid):
        return pinned.digest([thing.assign(ws.Shape(*sides)) for sides in pinned.SIDES])
    return pinned.behaviour(thing)
