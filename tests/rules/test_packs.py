"""Packs as a user meets them. The five guarantees are in the conformance suite."""

import io
import itertools
import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import wds_stages as ws
from tests.helpers import Collect, all_keys, encode, npy, real_keys, size_table, smooth, streamed, write_samples

LENGTHS = [2 + n * 7 % 23 for n in range(80)]


def ids(row, length):
    """No token is in two places."""
    return np.arange(length, dtype=np.int32) + 1000 * (row + 1)


def text(lengths=LENGTHS, first=0):
    return [{"input_ids.npy": npy(ids(first + row, length))} for row, length in enumerate(lengths)]


def trained(batches):
    """The tokens of all the real samples."""
    return sorted(
        token
        for batch in batches
        for token in batch["input_ids"][(batch["seq_idx"] >= 0) & batch["__real__"][batch["seq_idx"]]].tolist()
    )


def every_token(lengths=LENGTHS, first=0):
    return [token for row, length in enumerate(lengths) for token in ids(first + row, length).tolist()]


@pytest.fixture(params=["planned", "streamed"])
def source(request, tmp_path):
    def source(samples):
        urls = write_samples(tmp_path, samples, 2)
        return ws.IndexedShards(urls) if request.param == "planned" else streamed(urls)

    return source


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("most", [None, 2])
def test_rows_hold_whole_samples_and_say_which(source, decode, most):
    data = source(text())
    batches = list((data.decode() if decode else data).compose(ws.pack_batched(32, rows=3, max_samples=most)))
    assert trained(batches) == every_token()
    for batch in batches:
        assert batch["input_ids"].shape == (3 if batch is not batches[-1] else len(batch["input_ids"]), 32)
        assert batch["__row__"].bincount().max() <= (most or 32)
        for number, (key, row) in enumerate(zip(batch["__key__"], batch["__row__"])):
            own = batch["input_ids"][row][batch["seq_idx"][row] == number]
            assert own.tolist() == ids(int(key), LENGTHS[int(key)]).tolist()
    assert sum(len(batch["input_ids"]) for batch in batches) <= (42 if most else math.ceil(sum(LENGTHS) / 32) + 1)


def test_a_collate_of_ones_own_is_given_rows_with_repeats_marked(source):
    stage = ws.pack_batched(10, rows=3, remainder="pad", collate=lambda rows: {"rows": rows})
    (batch,) = source(text([6, 4, 9])).compose(stage)
    assert batch["rows"].capacity == 10 and sorted(map(len, batch["rows"])) == [1, 1, 2]
    samples = [sample for row in batch["rows"] for sample in row]
    assert [sample["__key__"] for sample in samples] == batch["__key__"]
    assert [sample.get("__real__", True) for sample in samples] == batch["__real__"].tolist() == [True] * 3 + [False]


def test_a_long_sample_is_an_error_that_names_it_and_the_choices(source):
    with pytest.raises(ws.SampleError, match=r'0001 in .*part-000.* is 33 long.* 32.*"truncate", "window" or "split"'):
        list(source(text([3, 33, 32, 4])).compose(ws.pack_batched(32)))


@pytest.mark.parametrize("overlong", ["error", "split"])
def test_empty_and_damaged_samples_go_to_the_handler(source, overlong):
    samples = text()
    samples[3], samples[9] = {"input_ids.npy": npy(ids(3, 0))}, {"input_ids.npy": b"\x93NUMPY junk"}
    samples[20] = {"input_ids.npy": samples[20]["input_ids.npy"][:-3]}
    stage = ws.pack_batched(32, rows=2, overlong=overlong, handler=(errors := Collect()))
    batches = list(source(samples).compose(stage))
    assert sorted(error.key for error in errors) == ["0003", "0009", "0020"]
    assert trained(batches) == [token for token in every_token() if token // 1000 - 1 not in (3, 9, 20)]


def failing(sample, shape, rng):
    return sample if int(sample["__key__"]) % 8 == 0 else 1 / 0


def test_failures_leave_gaps_and_the_steps_stay(tmp_path):
    stage = ws.pack_batched(32, rows=2, transform=failing, handler=(errors := Collect()), remainder="pad")
    dataset = ws.IndexedShards(write_samples(tmp_path, text())).compose(stage)
    batches = list(dataset)
    assert (len(batches), len(errors), sorted(real_keys(batches))) == (len(dataset), 70, all_keys(80)[::8])
    for batch in batches:
        assert batch["input_ids"].shape == (2, 32)
        assert (batch["labels"][~batch["__real__"][batch["seq_idx"]]] == -100).all()


def test_a_stale_count_costs_only_its_own_sample(source):
    samples = [sample | {"json": json.dumps({"n": n}).encode()} for sample, n in zip(text(), LENGTHS)]
    samples[7]["input_ids.npy"] = npy(ids(7, 33))
    batches = list(source(samples).compose(ws.pack_batched(32, size="json.n", handler=(errors := Collect()))))
    assert ([error.key for error in errors], len(real_keys(batches))) == (["0007"], 79)


def test_a_mix_in_short_epochs_and_in_blocks_trains_on_each_token_once(tmp_path):
    def loader(rank):
        options = {"rank": rank, "world_size": 2, "block_size": 50}
        parts = {name: ws.IndexedShards(urls, **options) for name, urls in shards.items()}
        return ws.mix(parts).compose(ws.pack_batched(16, rows=2, overlong="split"))

    shards = {"a": write_samples(tmp_path / "a", text(), 8), "b": write_samples(tmp_path / "b", text(first=80), 8)}
    steps, batches = len(loader(0)), []
    for rank in (0, 1):
        short = ws.WebLoader(loader(rank), steps=7)
        batches += itertools.islice(itertools.chain.from_iterable(itertools.repeat(short)), steps)
    assert trained(batches) == every_token(LENGTHS * 2)
    for batch in batches:
        firsts = batch["input_ids"][(batch["position_ids"] == 0) & (batch["seq_idx"] >= 0)]
        assert batch["__source__"] == ["a" if token < 81_000 else "b" for token in firsts]


@pytest.mark.parametrize("overlong", ["truncate", "split"])
def test_a_weighted_mix_has_as_many_steps_in_every_epoch(tmp_path, overlong):
    parts = {name: ws.IndexedShards(write_samples(tmp_path / name, text(), 4)) for name in "ab"}
    mixed = ws.mix(parts, weights={"a": 3, "b": 1}, by="length")
    loader = ws.WebLoader(mixed.compose(ws.pack_batched(16, rows=2, overlong=overlong)))
    epochs = [list(loader) for _ in range(3)]
    assert {len(batches) for batches in epochs} == {len(loader)}
    sources = Counter(name for batches in epochs for batch in batches for name in batch["__source__"])
    assert sources["a"] / sources.total() == pytest.approx(0.75, abs=0.03)


def test_evaluation_is_the_same_in_every_epoch_and_drops_nothing(tmp_path):
    urls, stage = write_samples(tmp_path, text(), 4), ws.pack_batched(32, rows=4, remainder="drop")
    ranks = [ws.IndexedShards(urls, rank=rank, world_size=3).compose(stage).evaluation() for rank in range(3)]
    first, second = ([batch for loader in ranks for batch in ws.WebLoader(loader)] for _ in range(2))
    assert trained(first) == every_token()
    for rank in ranks:
        rank.set_epoch(5)
    assert [batch["__key__"] for rank in ranks for batch in rank] == [batch["__key__"] for batch in second]


@pytest.mark.parametrize("size", ["tokens", lambda sample: len(sample["tokens"]), "n"], ids=["list", "function", "n"])
def test_tokens_and_their_size_from_a_joined_table(tmp_path, size):
    rows = [{"key": key, "tokens": ids(int(key), n).tolist(), "n": n} for key, n in zip(all_keys(80), LENGTHS)]
    (table := tmp_path / "tokens.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shards = ws.IndexedShards(write_samples(tmp_path, [{"txt": b"words"}] * 80, 2)).join(table)
    stage = ws.pack_batched(16, size=size, overlong="split", collate=ws.pack_collate("tokens"))
    assert trained(shards.compose(stage)) == every_token()


def test_a_state_resumes_under_another_capacity(tmp_path):
    def loader(capacity):
        return ws.WebLoader(ws.IndexedShards(urls).compose(ws.pack_batched(capacity, rows=2)))

    urls = write_samples(tmp_path, text(), 4)
    first, second = loader(32), loader(50)
    before = list(itertools.islice(first, 5))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    after = list(second)
    assert trained(before + after) == every_token() and after[0]["input_ids"].shape == (2, 50)


def with_caption(sample, shape, rng):
    return ws.fit_image(output="tensor", crop="none")(sample, shape, rng)


def patches_and_words(rows):
    used = [sum(sample["image"][0].numel() // 64 + len(sample["txt"]) for sample in row) for row in rows]
    return {"used": used, "sides": [sample["image"].shape[1:] for row in rows for sample in row]}


@pytest.mark.parametrize("form", [int, ws.Shape])
def test_a_length_may_be_patches_and_text(source, form):
    grid, sides = ws.PatchGrid(8, max_patches=12), [(40, 60), (60, 20), (30, 30)] * 8

    def size(sample):
        picture = ws.Shape(*Image.open(io.BytesIO(sample["jpg"])).size[::-1])
        length = grid.assign(picture).length + len(sample["txt"])
        return length if form is int else picture._replace(length=length)

    samples = [{"jpg": encode(smooth(*hw)), "txt": b"x" * (1 + n % 9)} for n, hw in enumerate(sides)]
    stage = ws.pack_batched(40, rows=2, grid=grid, size=size, transform=with_caption, collate=patches_and_words)
    batches = list(source(samples).compose(stage))
    used = [count for batch in batches for count in batch["used"]]
    assert max(used) <= 40 and sum(used) == sum(map(size if form is int else lambda s: size(s).length, samples))
    for batch in batches:
        assert batch["sides"] == [grid.assign(sides[int(key)]).hw for key in batch["__key__"]]


def test_the_stage_pickles_with_its_defaults():
    for stage in (ws.pack_batched(8), ws.pack_batched(8, grid=ws.PatchGrid(max_patches=4), size="jpg")):
        assert pickle.loads(pickle.dumps(stage)).rule == stage.rule


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be"),
        ({"capacity": None}, "capacity must be"),
        ({"rows": 0}, "rows must be"),
        ({"rows": 10**9}, "rows must be at most"),
        ({"max_samples": 1.5}, "max_samples must be"),
        ({"overlong": "cut"}, "overlong must be"),
        ({"collate": ws.pack_collate}, "call it"),
        ({"collate": ws.dict_collate_and_pad("ids")}, "pack_collate"),
        ({"grid": ws.PatchGrid(max_patches=64)}, "over the capacity"),
        ({"grid": ws.PatchGrid(max_patches=4), "overlong": "split"}, "cannot cut images"),
        ({"grid": ws.PatchGrid(14, max_patches=4), "collate": ws.patch_collate()}, "make them equal"),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ws.pack_batched(**{"capacity": 8, **options})


@pytest.mark.parametrize(
    ("table", "capacity", "bound", "trl"),
    [("gsm8k", 512, 2226, 2274), ("dolly", 2048, 1263, 1272), ("dolly", 4096, 639, 646)],
)
def test_real_lengths_fill_their_rows(table, capacity, bound, trl):
    lengths = size_table(f"text_{table}").length.astype(int)
    sizes, cut = ws.Sizes(length=lengths), {"overlong": "truncate"}
    report = ws.plan_report(sizes, ws.pack_batched(capacity, **cut))
    assert report.least_rows == bound <= report.rows <= max(bound + 1, bound * 1.005)
    assert ws.plan_report(sizes, ws.pack_batched(capacity, rows=4, **cut), world_size=8).balance <= 1.05
    stage = ws.pack_batched(capacity, size="n", collate=len)
    assert sum(stage({"n": min(length, capacity)} for length in lengths.tolist())) <= trl


def test_row_mates_change_and_the_steps_do_not():
    sizes, stage = ws.Sizes(length=np.random.default_rng(0).integers(10, 200, 2000)), ws.pack_batched(512)
    plans = [ws.plan_epoch(sizes, stage, world_size=2, epoch=epoch) for epoch in (0, 1)]
    first, second = (
        {
            pair
            for step, rank in itertools.product(range(len(plan)), (0, 1))
            for pair in itertools.combinations(sorted(plan.batch(step, rank).indices.tolist()), 2)
        }
        for plan in plans
    )
    assert len(plans[0]) == len(plans[1]) and len(first & second) < 0.05 * len(first)


@pytest.mark.parametrize(("capacity", "rows"), [(10**9, 1), (10**7, 3)])
def test_vast_rows_are_planned_as_quickly(capacity, rows):
    sizes = ws.Sizes(length=np.random.default_rng(0).integers(1, 500, 100_000))
    assert len(ws.plan_epoch(sizes, ws.pack_batched(capacity))) == rows


def test_vast_rows_are_refused_before_they_are_padded():
    samples = [{"input_ids": [1, 2]}]
    with pytest.raises(ValueError, match="lower capacity or rows"):
        next(ws.pack_batched(10**12)(samples))
    flat = next(ws.pack_batched(10**12, collate=ws.pack_collate(flatten=True))(samples))
    assert flat["input_ids"].tolist() == [[1, 2]]


def test_counts_by_row_are_told_that_a_row_holds_several_samples():
    batch = next(ws.pack_batched(8)([{"input_ids": [1, 2]}] * 3))
    with pytest.raises(ValueError, match=r"each of the batch's 3 samples.*a row holds several"):
        ws.loss_weight(batch, counts=(batch["labels"] >= 0).sum(1))


def test_seconds_are_packed_too():
    stage = ws.pack_batched(3.0, size="seconds", collate=lambda rows: [s["seconds"] for s in rows[0]])
    assert sorted(map(sorted, stage({"seconds": s} for s in (0.5, 1.25, 2.5, 1.75)))) == [[0.5, 2.5], [1.25, 1.75]]
    assert torch.is_tensor(next(ws.pack_batched(4.0)([{"input_ids": [1, 2]}]))["input_ids"])


def test_the_default_collate_takes_input_ids_before_the_measured_field():
    def packed(sample, size, **options):
        return next(ws.pack_batched(4, size=size, **options)([sample]))["input_ids"].tolist()

    ids, mask = np.arange(3) + 10, np.ones(3, int)
    assert packed({"input_ids.npy": ids, "attention_mask.npy": mask}, "attention_mask.npy") == [[10, 11, 12, 0]]
    assert packed({"tokens": ids, "mask": mask}, "tokens") == [[10, 11, 12, 0]]
    assert packed({"tokens": ids}, "tokens", transform=lambda s, *_: s | {"input_ids": ids + 9}) == [[19, 20, 21, 0]]
    with pytest.raises(ws.SampleError, match="is collated at the length 6"):
        packed({"tokens": ids}, "tokens", transform=lambda s, *_: s | {"input_ids": ids.repeat(2)})
    with pytest.raises(ws.SampleError, match="has no single field of tokens"):
        packed({"tokens": ids, "mask": mask}, "mask")
