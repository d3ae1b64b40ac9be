"""The rules and the sources. A new kind adds a line here, and is then run with every line of the other table.

Keep batches near 4 samples: the small data has 48, and the tests resume at every step.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow

import wds_stages as ws
from tests.conformance import outside
from wds_stages import Shape
from wds_stages.catalog.choose.key_hash import hash_keys
from wds_stages.catalog.values import Text
from wds_stages.cli.main import main


@dataclass(frozen=True)
class RuleLine:
    """`make(remainder=, seed=, handler=)` gives the stage. `spent(batch)`, of what was collated, is within `budget`."""

    make: Callable
    spent: Callable
    budget: float
    uses: Callable = lambda row: 1  # the real uses of a sample (its pieces or tiers) for each time that it is asked for
    same_length: bool = True  # False where the schedule itself asks for other batch sizes in later epochs
    endless: bool = False  # it runs for a number of steps, over the data's end
    streams: bool = True
    at_home: float = 1  # lowers what a source asks
    balance: float = 1.1  # the most that the busiest rank of a step spends over the mean, on average


@dataclass(frozen=True)
class SourceLine:
    """`make(data, rank=, world_size=, seed=, shuffle=)` gives the dataset.

    `asked(row)` is how often an epoch holds a sample; a fraction allows the whole number on either side.
    """

    make: Callable
    asked: Callable = lambda row: row.part == "a"
    phased: bool = False  # its first epoch is a phase of its own
    at_home: float = 0.8  # the least share of its samples that a rank reads from its own half of the shards
    rows: Callable = lambda data: data.rows


def drawn(sample, shape, rng):
    """A transform that is quick, and shows each use's own generator and the shape that it was given."""
    return {**sample, "drawn": int(rng.integers(2**62)), "given": math.prod(shape)}


def count(batch):
    return len(batch["__key__"])


def given(batch):
    return int(batch["given"].sum())


def pixels(batch):
    return batch["image"][:, 0].numel()


def tokens(batch):
    return batch["input_ids"].numel()


def latents(batch):
    return batch["latent.npy"][:, 0].numel()


def tiers_fitted(row):
    return 1 + (row.height * row.width >= 24 * 32)


def packed(batch):
    return int((batch["seq_idx"] >= 0).sum())


ASPECTS = ws.AspectBuckets([(16, 16), (16, 24), (24, 16)])
TIERS = ws.AspectBuckets([(12, 16), (16, 12), (24, 32), (32, 24)], tiers=[0, 0, 1, 1])
picking = partial(ws.AspectBuckets, TIERS.shapes, tiers=[0, 0, 1, 1])
OWN_SIZES = ws.AspectBuckets.for_area(24 * 32, step=8, upscale=False)
GROWING = ws.Progressive(8, 16, 3, steps=6, stages=3, divisor=4)
CLIPS = ws.VideoBuckets({1: [(16, 16, 1), (32, 32, 1)]})
MULTIGRID = ws.Multigrid(Shape(16, 16), 1, milestones=[0, 4, 7])
GRID = ws.PatchGrid(4, max_patches=36, rule="qwen2vl")
FIT = ws.fit_image(output="tensor", crop="random_resized", flip=True)
TOKENS = {"size": "input_ids.npy", "collate": ws.dict_collate_and_pad("input_ids")}
TWO = {"size": {"tokens": ws.Count("input_ids.npy"), "score": ws.Count("json.score")}}
buckets = partial(ws.bucket_batched, transform=drawn)
schedule = partial(ws.multiscale_batched, transform=drawn)
by_length = partial(buckets, ws.LengthBuckets(), **TOKENS)
packs = partial(ws.pack_batched, size="input_ids.npy", transform=drawn, collate=ws.pack_collate())

RULES = {
    "batched": RuleLine(partial(ws.batched, 5, transform=drawn), count, 5),
    "aspect": RuleLine(partial(buckets, ASPECTS, budget=1600, transform=FIT), pixels, 1600),
    "tiers by shape": RuleLine(partial(buckets, TIERS, budget=2400, batch_size=6, sync="shape"), given, 2400),
    "random tiers": RuleLine(
        partial(buckets, picking(pick="random", weights=[1, 2]), budget=2400, batch_size=6), given, 2400
    ),
    "all tiers": RuleLine(partial(buckets, picking(pick="all"), budget=2400, batch_size=6), given, 2400, tiers_fitted),
    "no upscale": RuleLine(partial(buckets, OWN_SIZES, budget=2400, batch_size=6), given, 2400),
    "exact": RuleLine(partial(buckets, ws.ExactBuckets(), budget=100, size="latent.npy"), latents, 100),
    "video": RuleLine(partial(buckets, CLIPS, batch_size=4), count, 4),
    "own buckets": RuleLine(partial(buckets, outside.Halves(), batch_size=4, size="jpg"), count, 4),
    "own buckets that draw": RuleLine(partial(buckets, outside.ByLot(), budget=768, size="jpg"), given, 768),
    "length edges": RuleLine(partial(buckets, ws.LengthBuckets([15, 30]), budget=130, **TOKENS), tokens, 130),
    "length bands": RuleLine(partial(buckets, ws.LengthBuckets(), budget=130, **TOKENS), tokens, 130),
    "length windows": RuleLine(partial(by_length, max_length=25, overlong="window", budget=100), tokens, 100),
    "packs": RuleLine(partial(packs, 50, rows=2), packed, 100),
    "split packs": RuleLine(partial(packs, 24, rows=4, overlong="split"), packed, 96, lambda row: -(-row.length // 24)),
    "patches": RuleLine(partial(ws.pack_batched, 50, rows=2, grid=GRID), packed, 100),
    "multiscale": RuleLine(partial(schedule, ws.MultiScale(16, 4, num_scales=3, divisor=4)), given, 1024),
    "progressive": RuleLine(partial(schedule, GROWING), given, 768, same_length=False),
    "own schedule": RuleLine(partial(schedule, outside.Growing()), count, 4, same_length=False),
    "multigrid": RuleLine(partial(ws.multigrid_batched, MULTIGRID, transform=drawn), count, 16, endless=True),
    "two lengths": RuleLine(partial(buckets, ws.LengthBuckets(), budget=130, **TOKENS | TWO), tokens, 130, balance=1.2),
    "packs on two axes": RuleLine(partial(packs, {"tokens": 50, "score": 20}, rows=2, **TWO), packed, 100, at_home=0.7),
    "same value": RuleLine(partial(by_length, budget=130, arrange=ws.Same("lang")), tokens, 130, streams=False),
    "groups": RuleLine(partial(ws.batched, 4, arrange=ws.Groups("cls", 2), transform=drawn), count, 4, streams=False),
    "own rule": RuleLine(partial(outside.parity_batched, 4, transform=drawn, **TOKENS), count, 4),
}


def plain(data, **options):
    return ws.IndexedShards(data.a, **options)


def in_blocks(data, **options):
    return ws.IndexedShards(data.a, block_size=len(data.rows) // 4, **options)


def good(row):
    return row.part == "a" and row.score >= 3


def by_score(shards):
    return shards.where(lambda row: row.score >= 3, fields=["score"])


def mixed(data, **options):
    parts = {"a": by_score(plain(data)), "b": ws.IndexedShards(data.b)}
    return ws.mix(parts, repeats={"a": 0.5, "b": 1.5}, **options)


def in_phases(data, **options):
    """Its two phases ask for as much, in other words."""
    parts = {"a": in_blocks(data), "b": ws.IndexedShards(data.b)}
    total = len(data.rows) * 5 / 6
    return ws.mix(parts, phases=[(total, {"a": 3, "b": 2}), (total, {"a": 0.6, "b": 0.4})], **options)


def nested_in_blocks(data, **options):
    inner = ws.mix({"b": ws.IndexedShards(data.b)}, repeats=2)
    return ws.mix({"a": by_score(in_blocks(data)), "inner": inner}, repeats={"a": 0.5}, **options)


def by_manifest(data, **options):
    if not (manifest := data.folder / "a.wsset").exists():
        assert main(["index", *data.a, "--manifest", str(manifest), "--fields", "score"]) == 0
    return ws.IndexedShards(manifest, block_size=len(data.rows) // 4, **options).where("score >= 3 AND width > 1")


def joined_and_split(data, **options):
    """The table lacks the worst samples, and its scores replace the stored ones."""
    rows = [{"key": row.key, "score": -row.score, "txt": row.key} for row in data.rows if row.score]
    joined = plain(data, **options).join(pyarrow.Table.from_pylist(rows), missing="drop")
    return joined.where("score <= -2").split(0.9, 0.1)[0]


def in_split(row):
    return row.part == "a" and row.score >= 2 and hash_keys(Text.of([row.key]), 0)[0] < 0.9 * 2**64


def joined_with_shards(data, **options):
    return in_blocks(data, **options).join(ws.IndexedShards(data.others), missing="drop").where("rating.cls <= -3")


def computed(data, **options):
    def doubled(sample):
        return {"twice": 2 * json.loads(sample["json"])["score"]}

    return plain(data, **options).compute(doubled, id="doubled").where("twice >= 6")


def by_language(data, **options):
    return ws.mix(in_blocks(data).group_by("lang"), repeats={"x": 2}, **options)


def segment_rows(data):
    """A recording has up to two segments, by its score."""
    own = [row for row in data.rows if row.part == "a"]
    return [row._replace(key=f"{row.key}_{n:04d}") for row in own for n in range((row.score + 2) // 5)]


def segment_table(data):
    rows = [{"key": row.key[:-5], "start": int(row.key[-1]), "duration": 0.5} for row in segment_rows(data)]
    return pyarrow.Table.from_pylist(rows)


def segmented(data, **options):
    return ws.IndexedShards(data.recordings, **options).segments(segment_table(data))


SOURCES = {
    "plain": SourceLine(plain),
    "mix": SourceLine(mixed, lambda row: 1.5 if row.part == "b" else 0.5 * good(row), at_home=0.7),
    "mix of mixes in blocks": SourceLine(
        nested_in_blocks, lambda row: 2 if row.part == "b" else 0.5 * good(row), at_home=0.6
    ),
    "phases in blocks": SourceLine(in_phases, lambda row: 0.75 if row.part == "a" else 1, True, at_home=0.6),
    "filtered": SourceLine(lambda data, **options: by_score(plain(data, **options)), good),
    "many blocks": SourceLine(in_blocks, at_home=0.6),
    "filtered blocks": SourceLine(lambda data, **options: by_score(in_blocks(data, **options)), good, at_home=0.6),
    "manifest in blocks, by SQL": SourceLine(by_manifest, good, at_home=0.6),
    "joined and split": SourceLine(joined_and_split, in_split),
    "joined with shards, in blocks": SourceLine(joined_with_shards, good, at_home=0.6),
    "segments": SourceLine(segmented, rows=segment_rows),
    "computed": SourceLine(computed, good),
    "groups in blocks": SourceLine(by_language, lambda row: (row.part == "a") * (1 + (row.lang == "x")), at_home=0.6),
}
