import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
import webdataset as wds

import wds_stages as ws
from tests.helpers import BUCKETS, Collect, encode, image_samples, image_stage, npy, smooth, write_samples


def tokens(count, longest, seed):
    lengths = np.random.default_rng(seed).integers(1, longest, count).tolist()
    return [{"json": json.dumps({"n": n, "odd": at % 2}).encode()} for at, n in enumerate(lengths)]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """The parts repeat each other's keys."""
    sizes = {"a": (2000, 40), "b": (600, 200), "c": (100, 20)}
    folder = tmp_path_factory.mktemp("parts")
    return {name: write_samples(folder / name, tokens(*sizes[name], seed), 4) for seed, name in enumerate(sizes)}


def mixed(urls, names="abc", block_size=None, **options):
    return ws.mix({name: ws.IndexedShards(urls[name], block_size=block_size) for name in names}, **options)


def lengths(budget=2000, **options):
    return ws.bucket_batched(ws.LengthBuckets(), budget=budget, size="json.n", **options)


def real(batches):
    """(part, key, length) of each real sample, in order."""
    return [
        (part, key, json.loads(meta)["n"])
        for batch in batches
        for part, key, meta, mark in zip(batch["__source__"], batch["__key__"], batch["json"], batch["__real__"])
        if mark
    ]


def shares(samples, by="samples"):
    amounts = Counter()
    for part, _, length in samples:
        amounts[part] += length if by == "length" else 1
    return {part: amount / amounts.total() for part, amount in amounts.items()}


@pytest.mark.parametrize("block_size", [None, 900])
@pytest.mark.parametrize("stage", [lengths(), ws.batched(50)], ids=["lengths", "fixed"])
def test_repeats_are_exact_and_samples_take_turns_at_the_fraction(urls, stage, block_size):
    loader = ws.WebLoader(mixed(urls, block_size=block_size, repeats={"a": 0.25, "b": 2.5}).compose(stage))
    steps, total = len(loader), Counter()
    for _ in range(4):
        assert len(loader) == steps
        batches = list(loader)
        seen = Counter(real(batches))
        times = {name: Counter(n for (part, *_), n in seen.items() if part == name) for name in "abc"}
        assert (len(batches), times["c"], set(times["a"]), set(times["b"])) == (steps, {1: 100}, {1}, {2, 3})
        assert times["b"].total() == 600
        assert (times["a"][1], times["b"][3]) == (pytest.approx(500, abs=3), pytest.approx(300, abs=2))
        total += seen
    assert len(total) == 2700
    assert Counter(n for (part, *_), n in total.items() if part == "b")[10] >= 590


@pytest.mark.parametrize("by", ["samples", "length"])
@pytest.mark.parametrize("block_size", [None, 1500])
def test_weights_hold_over_the_epoch_and_on_each_rank(urls, by, block_size):
    weights, everything = {"a": 0.3, "b": 0.6, "c": 0.1}, []
    for rank in range(2):
        dataset = mixed(urls, block_size=block_size, weights=weights, by=by, rank=rank, world_size=2)
        seen = real(loader := ws.WebLoader(dataset.compose(lengths())))
        assert shares(seen, by) == pytest.approx(weights, abs=0.03)
        everything += seen
    assert shares(everything, by) == pytest.approx(weights, rel=0.01)
    parts = loader.stats()["parts"]
    assert {name: part["asked_share"] for name, part in parts.items()} == pytest.approx(weights)
    assert {name: part["real_share"] for name, part in parts.items()} == pytest.approx(weights, abs=0.02)
    assert {name: part["emitted"] for name, part in parts.items()} == Counter(part for part, *_ in seen)
    assert by == "length" or parts["c"]["passes"] == pytest.approx(2.7)


def test_parts_are_even_through_the_epoch_and_copies_lie_apart_with_their_own_draws(urls):
    stage = ws.batched(10, transform=lambda sample, shape, rng: sample | {"draw": rng.random()})
    batches = list(mixed(urls, repeats={"c": 3}).compose(stage))
    seen = real(batches)
    for tenth in np.array_split(np.arange(len(seen)), 10):
        assert shares(seen[at] for at in tenth) == pytest.approx(shares(seen), abs=0.01)
    places = {}
    for at, sample in enumerate(seen):
        places.setdefault(sample, []).append(at)
    assert min(b - a for each in places.values() for a, b in itertools.pairwise(each)) > len(seen) / 10
    assert len({draw for batch in batches for draw in batch["draw"].tolist()}) == len(seen)


@pytest.mark.parametrize("by", ["samples", "length"])
def test_parts_that_fill_different_buckets_are_even_in_each_tenth(urls, by):
    weights = {"a": 0.5, "b": 0.5}
    ranks = [mixed(urls, "ab", weights=weights, by=by, rank=rank, world_size=2) for rank in range(2)]
    steps = list(zip(*(rank.compose(lengths(250, batch_size=8)) for rank in ranks)))
    for tenth in np.array_split(np.arange(len(steps)), 10):
        batches = [batch for step in tenth for batch in steps[step]]
        assert shares(real(batches), by) == pytest.approx(weights, abs=0.03)


@pytest.mark.parametrize("block_size", [None, 7, 33])
def test_blocks_do_not_change_the_size_of_an_epoch(urls, block_size):
    assert len(mixed(urls, "c", block_size, repeats=1.5)) == 150
    assert len(mixed(urls, "c", block_size, total=77)) == 77


def test_blocks_too_small_for_a_step_are_named(urls):
    with pytest.raises(ValueError, match=r"in each of 10 blocks.* raise block_size"):
        len(mixed(urls, "c", 10).compose(lengths(batch_size=16, remainder="drop")))


@pytest.mark.parametrize("block_size", [None, 400])
def test_shares_by_length_count_what_is_not_cut_off_in_every_epoch(tmp_path, block_size):
    rng, parts = np.random.default_rng(0), {}
    for name, longest in (("a", 60), ("b", 300)):
        samples = [{"npy": npy(np.ones(n, np.int8))} for n in rng.integers(1, longest, 1500)]
        parts[name] = ws.IndexedShards(write_samples(tmp_path / name, samples, 4), block_size=block_size)
    stage = ws.pack_batched(128, rows=16, overlong="truncate")
    loader = ws.WebLoader(ws.mix(parts, weights=[1, 1], by="length", total=60_000).compose(stage))
    for _ in range(4):
        used = [(part, "", span[1]) for batch in loader for part, span in zip(batch["__source__"], batch["__span__"])]
        assert shares(used, "length")["a"] == pytest.approx(0.5, abs=0.005)
        assert sum(length for *_, length in used) == pytest.approx(60_000, rel=0.01)


def test_each_part_keeps_its_handler(tmp_path):
    flawed = [*image_samples(4), {"jpg": b"no image"}]
    paths = {name: write_samples(tmp_path / name, flawed[:count]) for name, count in (("a", 5), ("b", 4), ("c", 5))}
    parts = {name: ws.IndexedShards(paths[name], **{"handler": Collect()} if name == "a" else {}) for name in "abc"}
    batches = ws.mix({name: parts[name] for name in "ab"}).compose(image_stage())
    assert sum(int(batch["__real__"].sum()) for batch in batches) == 8
    with pytest.raises(ws.SampleError, match="/c/"):
        list(ws.mix(parts).compose(image_stage()))


def test_a_part_whose_samples_all_fail_says_why(urls):
    with pytest.raises(ValueError, match=r"no sample of the part 'a' .* sample 0000 in .*json\.absent"):
        len(mixed(urls).compose(ws.bucket_batched(ws.LengthBuckets(), batch_size=2, size="json.absent")))


def test_temperature_and_total(urls):
    def counts(**options):
        return Counter(sample["__source__"] for sample in mixed(urls, **options))

    assert counts(temperature=math.inf, total=600) == {"a": 200, "b": 200, "c": 200}
    assert counts(total=270) == {"a": 200, "b": 60, "c": 10}
    roots = {"a": 2000**0.5, "b": 600**0.5, "c": 10}
    assert counts(temperature=2) == pytest.approx({n: 2700 * r / sum(roots.values()) for n, r in roots.items()}, abs=1)


def test_a_mix_inside_a_mix_with_filters_and_steps_on_its_parts(urls):
    odd = ws.IndexedShards(urls["b"]).where(lambda row: row.odd, fields=["odd"]).map(lambda s: s | {"tag": "odd"})
    inner = ws.mix({"odd": odd, "c": ws.IndexedShards(urls["c"])}, repeats={"c": 2})
    outer = ws.mix({"a": ws.IndexedShards(urls["a"]), "inner": inner}, weights={"a": 1, "inner": 1}, total=2000)
    batches = list(outer.compose(lengths()))
    tags = Counter(
        (part, tag) for b in batches for part, tag in zip(b["__source__"], b.get("tag", itertools.repeat(None)))
    )
    assert tags == {("a", None): 1000, ("inner", "odd"): 600, ("inner", None): 400}
    assert len(mixed(urls).where(lambda row: row.odd, fields=["odd"])) == 1350
    assert sorted(Counter(real(outer.compose(lengths()).evaluation())).values()) == [1] * 2400


def test_pictures_under_other_endings_and_clips_share_a_mix(tmp_path):
    jpg = ws.IndexedShards(write_samples(tmp_path / "jpg", image_samples(40), 2))
    png = ws.IndexedShards(write_samples(tmp_path / "png", [{"png": encode(smooth(20, 30), "PNG")}] * 6))
    clips = ws.IndexedShards(write_samples(tmp_path / "npy", [{"npy": npy(np.zeros((9, 32, 32, 3), np.uint8))}] * 8))
    loader = ws.WebLoader(ws.mix({"jpg": jpg, "png": png}, repeats={"jpg": 1.5}).compose(image_stage()))
    for batch in itertools.chain(loader, loader):
        assert all(BUCKETS.assign(ws.Shape(*size)) == batch["__shape__"] for size in batch["original_size"])
    assert {name: part["emitted"] for name, part in loader.stats()["parts"].items()} == {"jpg": 60, "png": 6}
    stage = ws.bucket_batched(ws.VideoBuckets({1: [(16, 16, 1)]}), batch_size=4, transform=ws.fit_video())
    frames = {
        (part, b["video"].shape[2])
        for b in ws.mix({"png": png, "clips": clips}).compose(stage)
        for part in b["__source__"]
    }
    assert frames == {("png", 1), ("clips", 9)}


def test_a_bad_sample_reaches_the_handler_once_and_takes_no_turns(tmp_path):
    samples = [{"json": b'{"n": 3}'}] * 8 + [{"json": b"{}"}, {"json": b'{"n": 99}'}]
    part = ws.IndexedShards(write_samples(tmp_path, samples), handler=(errors := Collect()))
    loader = ws.WebLoader(ws.mix({"p": part}, repeats=1.5).compose(lengths(12)))
    assert [len(real(loader)) for _ in range(3)] == [12] * 3
    assert sorted(error.key for error in errors) == ["0008", "0009"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1, "b": -1}}, "part 'b' a finite"),
        ({"weights": {"a": math.nan, "b": 1}}, "part 'a' a finite"),
        ({"repeats": {"b": math.inf}}, "part 'b' a finite"),
        ({"weights": {"a": 0, "b": 0}}, r"all zero, for \['a', 'b'\]"),
        ({"weights": {"a": 1, "b": 1, "z": 1}}, "names the part 'z'"),
        ({"weights": {"a": 1}}, "no number for the part 'b'"),
        ({"weights": [1, 1], "temperature": 2}, "at most one"),
        ({"temperature": 0}, "temperature"),
        ({"repeats": 2, "total": 5}, "remove total"),
        ({"by": "tokens"}, "by must be"),
        ({"repeats": 1e12}, "lower repeats"),
        ({"total": 1e12}, r"asks for 1e\+12 samples an epoch, of 2,600"),
        ({"total": 0.2}, "raise repeats or total"),
        ({"phases": [(9, {"a": 1}), (1e300, {"b": 1})]}, "phase 1 of the mix asks for"),
        ({"phases": [(9, {"a": 1}), (9, {"z": 1})]}, "weights of phase 1 names the part 'z'"),
        ({"phases": [(0, {"a": 1})]}, "total of phase 0"),
        ({"phases": [{"a": 1}]}, "phase 0 must be a pair"),
        ({"phases": []}, "phases must be a list"),
        ({"phases": [(9, [1, 1])], "total": 5}, "phases give each epoch's total"),
    ],
)
def test_bad_amounts_are_refused_by_name(urls, options, message):
    with pytest.raises(ValueError, match=message):
        len(mixed(urls, "ab", **options))


def test_bad_parts_are_refused_by_name(urls):
    shards = ws.IndexedShards(urls["c"])
    for part, message in [
        (shards.where(lambda row: False), "part 'bad' of the mix has no samples"),
        (shards.select(bool), "in the part 'bad'"),
        (shards.compose(ws.batched(2)), "part 'bad' has a stage"),
        (wds.DataPipeline([]), "part 'bad' must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            len(ws.mix({"good": shards, "bad": part}))
