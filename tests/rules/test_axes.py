"""Sizes with several lengths on named axes, in buckets and in packs."""

import json
import pickle
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wds_stages as ws
from tests.conformance.guarantees import real
from tests.helpers import Collect, npy, read_streamed, shared, streamed, write_samples
from tests.media.test_media import sound
from wds_stages.cli.main import main
from wds_stages.plans import packing_axes

PAIR = {"source": ws.Count("src.npy"), "target": ws.Count("tgt.npy")}
PICTURED = {"tokens": ws.Count("input_ids.npy"), "patches": ws.Count("pixel_values.npy")}
PAD = ws.dict_collate_and_pad(["src", "tgt"])
in_cells = partial(ws.bucket_batched, ws.LengthBuckets())
packs = partial(ws.pack_batched, size=PICTURED, collate=ws.pack_collate(concat=["pixel_values"]))


def table(name, *columns):
    found = np.genfromtxt(shared(f"data/sizes/{name}.csv.gz"), delimiter=",", names=True, usecols=range(2))
    return [found[column] for column in columns]


def batches_of(plan, ranks):
    return [[plan.batch(step, rank) for rank in range(ranks)] for step in range(len(plan))]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 60, (400, 2)).tolist()
    samples = [
        {"src.npy": npy(np.ones(a, "i4")), "tgt.npy": npy(np.ones(b, "i4")), "json": json.dumps([a, b]).encode()}
        for a, b in lengths
    ]
    return write_samples(tmp_path_factory.mktemp("pairs"), samples, 4)


def pictured(folder, count, share, seed=0):
    rng, samples = np.random.default_rng(seed), []
    for _ in range(count):
        patches = int(rng.integers(1, 9)) * 4 * (rng.random() < share)
        samples.append({"input_ids.npy": npy(np.ones(patches // 4 + int(rng.integers(2, 20)), "i4"))})
        samples[-1] |= {"pixel_values.npy": npy(np.ones((patches, 2), "f4"))} if patches else {}
    return write_samples(folder, samples, 4)


@pytest.mark.parametrize(
    ("name", "columns", "budget", "most_steps"),
    [
        ("pairs_speech_read", ("duration", "tokens"), 284, 242),
        ("pairs_text_wmt_ende", ("source_tokens", "target_tokens"), 2426, 48),
        ("pairs_text_gsm8k", ("source_tokens", "target_tokens"), 4836, 42),
    ],
)
def test_cells_need_few_more_steps_than_no_padding_would(name, columns, budget, most_steps):
    (a, b), weight = table(name, *columns), 0.044 if "speech" in name else 1
    size = {"a": (ws.Seconds if "speech" in name else ws.Count)("json.a"), "b": ws.Count("json.b")}
    stage = in_cells(size=size, budget=budget, cost=lambda n: n.a + weight * n.b)
    plan = ws.plan_epoch({"a": a, "b": b}, stage, world_size=8)
    found = [batch.indices for step in batches_of(plan, 8) for batch in step]
    assert len(plan) <= most_steps and sorted(np.concatenate(found)) == list(range(len(a)))
    assert max(len(rows) * (a[rows].max() + weight * b[rows].max()) for rows in found) <= budget


@pytest.mark.parametrize("source", [ws.IndexedShards, streamed])
@pytest.mark.parametrize("budget", [400, {"source": 150, "target": 320}], ids=["one", "each"])
@pytest.mark.parametrize("multiple", [1, 8])
def test_batches_keep_the_budget_with_their_padding_and_give_their_lengths(pairs, source, budget, multiple):
    pad = ws.dict_collate_and_pad(["src", "tgt"], pad_multiple=multiple)
    batches = list(ws.WebLoader(source(pairs).compose(in_cells(size=PAIR, budget=budget, collate=pad)), num_workers=2))
    assert sorted(real(batches)) == [f"{n:04d}" for n in range(400)]
    for batch in batches:
        src, tgt, lengths = batch["src"], batch["tgt"], batch["__lengths__"]
        assert (lengths.source, lengths["target"], batch["__shape__"]) == (
            src.shape[1],
            tgt.shape[1],
            (1, 1, src.shape[1]),
        )
        assert src.numel() + tgt.numel() <= 400 if budget == 400 else (src.numel() <= 150 and tgt.numel() <= 320)


@pytest.mark.parametrize("source", [ws.IndexedShards, streamed])
@pytest.mark.parametrize("order", [1, -1])
def test_seconds_beside_tokens(tmp_path, source, order):
    samples = [{"wav": sound(2 + n % 7), "labels.npy": npy(np.ones(1 + n * 7 % 11, "i4"))} for n in range(40)]
    size = dict([("audio", ws.Seconds("wav")), ("text", ws.Count("labels.npy"))][::order])
    options = {"transform": ws.load_audio(sample_rate=8000), "collate": ws.dict_collate_and_pad(["audio", "labels"])}
    stage = in_cells(size=size, budget={"audio": 30, "text": 40}, **options)
    batches = list(source(write_samples(tmp_path, samples)).compose(pickle.loads(pickle.dumps(stage))))
    assert len(real(batches)) == 40
    for batch in batches:
        assert batch["__lengths__"] == {"audio": batch["audio"].shape[1] / 8000, "text": batch["labels"].shape[1]}
        assert batch["audio"].numel() <= 30 * 8000 and batch["labels"].numel() <= 40


@pytest.mark.parametrize("source", [ws.IndexedShards, streamed])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": {"target": 50}}, "has target of 5., over the budget of 50"),
        ({"batch_size": 4, "max_length": {"target": 50}}, "has target of 5., over the max_length of 50"),
    ],
)
def test_a_sample_over_a_limit_goes_to_the_handler_with_its_axis(pairs, source, options, message):
    batches = list(source(pairs).compose(in_cells(size=PAIR, collate=PAD, handler=(errors := Collect()), **options)))
    over = {sample["__key__"] for sample in read_streamed(pairs) if json.loads(sample["json"])[1] > 50}
    assert {error.key for error in errors} == over and len(real(batches)) == 400 - len(over)
    assert all(pytest.raises(ws.SampleError, match=message).matches(error) for error in errors)


@pytest.mark.parametrize("source", [ws.IndexedShards, streamed])
@pytest.mark.parametrize("field", ["src", "tgt"])
def test_a_sample_that_grows_past_its_batch_is_caught_on_any_axis(pairs, source, field):
    def grow(sample, shape, rng):
        return sample | {f"{field}.npy": npy(np.ones(99, "i4"))} if sample["__key__"] == "0007" else sample

    size = {"source": ws.Count("json.0"), "target": ws.Count("json.1")}
    list(
        source(pairs).compose(
            in_cells(size=size, budget=400, collate=PAD, transform=grow, handler=(errors := Collect()))
        )
    )
    (error,) = errors
    assert f"on the axis {'source' if field == 'src' else 'target'!r} is collated at the length 99" in str(error)


def test_computed_and_joined_lengths_may_be_0_but_not_missing(pairs, tmp_path):
    def lengths(sample):
        a, b = json.loads(sample["json"])
        return {"a": a} | ({} if sample["__key__"] == "0003" else {"b": b % 3})

    shards = ws.IndexedShards(pairs, handler=(errors := Collect())).compute(lengths, id="v1")
    batches = list(shards.compose(in_cells(size={"a": ws.Count("a"), "b": ws.Count("b", fields=[])}, budget=200)))
    assert [(error.key, "on the axis 'b'" in str(error)) for error in errors] == [("0003", True)]
    assert len(real(batches)) == 399 and min(real(batches, "b")) == 0
    assert all(batch["__lengths__"] == {"a": batch["a"].max(), "b": batch["b"].max()} for batch in batches)


def test_the_sampler_and_epoch_length_take_a_dict_of_arrays():
    sizes, stage = {"source": [3, 9, 4, 8], "target": [1, 2, 7, 2]}, in_cells(size=PAIR, batch_size=4)
    ((first, *_),) = ws.PlannedBatchSampler(sizes, stage)
    assert first[1].lengths == {"source": 9, "target": 7}
    assert ws.epoch_length(400, in_cells(size=PAIR, budget=64), num_workers=0, sizes=sizes).per_rank in range(60, 101)
    with pytest.raises(ValueError, match=r"an array for each of the axes \['source', 'target'\]"):
        ws.plan_epoch({"source": [1]}, stage)


def check_packs(plan, ranks, tokens, patches, capacities, rows=1):
    seen = Counter()
    for rank in range(ranks):
        share = plan.share(rank)
        places = np.arange(len(share)).repeat(np.diff(share.bounds)) * rows + share.marks["row"]
        for lengths, most in zip((tokens, patches), capacities):
            assert np.bincount(places, lengths[share.indices]).max() <= most
        seen.update(share.indices[share.real].tolist())
    assert sorted(seen.elements()) == list(range(len(tokens)))
    work = np.array([[patches[batch.indices].sum() for batch in step] for step in batches_of(plan, ranks)])
    assert (work.all(1) | ~work.any(1)).all(), "only some ranks have an image"
    return work[work.any(1)]


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.integers(1, 300), st.sampled_from([0, 0.02, 0.3, 1]), st.integers(1, 9), st.integers(1, 3), st.integers(5, 100),
    st.sampled_from([None, 40, 90]), st.sampled_from([None, 1, 3]), st.integers(0, 9),
)  # fmt: skip
def test_any_samples_are_packed_once_with_images_on_all_ranks_or_none(count, share, ranks, rows, top, most, each, seed):
    rng = np.random.default_rng(seed)
    sizes = {
        "tokens": rng.integers(1, top + 1, count),
        "patches": rng.integers(1, 41, count) * (rng.random(count) < share),
    }
    stage = packs({"tokens": 100} | ({"patches": most} if most else {}), rows=rows, max_samples=each)
    plans = [ws.plan_epoch(sizes, stage, world_size=ranks, epoch=epoch, shards=[count]) for epoch in range(2)]
    check_packs(plans[1], ranks, *sizes.values(), (100, most or np.inf), rows)
    assert len(plans[0]) == len(plans[1]) and plans[0].row_counts.max() <= (each or 100)


@pytest.mark.parametrize("many", [1 << 30, 1000], ids=["one by one", "in groups"])
def test_real_packs_balance_vision_and_language_in_as_few_steps_as_on_one_axis(many, monkeypatch):
    monkeypatch.setattr(packing_axes, "_MANY", many)
    total, tiles = (column[:30_000].astype(int) for column in table("vlm_internvl", "total_tokens", "tiles"))
    text = np.loadtxt(shared("data/sizes/text_dolly.csv.gz"), int, skiprows=1).clip(1, 4096)
    tokens, patches = np.append(total.clip(max=4096), text), np.append(tiles * 1024, 0 * text)
    plan = ws.plan_epoch({"tokens": tokens, "patches": patches}, packs(8192), world_size=8)
    vision = check_packs(plan, 8, tokens, patches, (8192, np.inf))
    assert len(plan) <= 1.005 * len(ws.plan_epoch(ws.Sizes(length=tokens), ws.pack_batched(8192), world_size=8))
    assert max((each.max(1) / each.mean(1)).mean() for each in (vision, plan.costs)) <= 1.02


def has_image(batch):
    return len(batch.get("pixel_values", ())) > 0


@pytest.mark.parametrize("block_size", [None, 70])
@pytest.mark.parametrize("share", [0.01, 0.2])
def test_ranks_have_images_together_over_a_fraction_and_a_resume(tmp_path, share, block_size):
    urls, state, seen, lengths = pictured(tmp_path, 300, share), None, Counter(), set()
    for ranks, steps in ((2, 3), (3, None), (3, None), (3, None)):
        parts = [{"p": ws.IndexedShards(urls, block_size=block_size)} for _ in range(ranks)]
        mixes = [ws.mix(own, repeats=0.75, rank=rank, world_size=ranks) for rank, own in enumerate(parts)]
        loaders = [ws.WebLoader(each.compose(packs(64, rows=2))) for each in mixes]
        for loader in loaders:
            loader.load_state_dict(state or loader.state_dict())
        lengths |= {len(loaders[0])} if loaders[0].epoch else set()
        for step in zip(*(list(islice(loader, steps)) for loader in loaders), strict=True):
            assert len(set(map(has_image, step))) == 1
            seen.update(real(step))
        state = loaders[0].state_dict()
    assert (len(lengths), seen.total(), set(seen.values())) == (1, 675, {2, 3})


def test_a_repeat_takes_the_place_of_a_packs_last_image(tmp_path):
    def fail(sample, shape, rng):
        if shape.lengths.patches > 20:
            raise ValueError("damaged")
        return sample

    urls, errors = pictured(tmp_path, 300, 0.15), Collect()
    stage = packs(28, transform=fail, handler=errors)
    steps = list(zip(*(ws.IndexedShards(urls, rank=rank, world_size=2).compose(stage) for rank in range(2))))
    assert all(has_image(one) == has_image(other) for one, other in steps)
    assert len(errors) > 5 and len(real(batch for step in steps for batch in step)) == 300 - len(errors)


def test_a_stream_keeps_both_capacities_and_refuses_what_would_hang_other_ranks(tmp_path, monkeypatch):
    urls, stage = pictured(tmp_path, 300, 0.5), packs({"tokens": 64, "patches": 40})
    batches = list(streamed(urls).compose(stage))
    assert len(set(real(batches))) == 300 and max(len(batch.get("pixel_values", ())) for batch in batches) <= 40
    monkeypatch.setattr("wds_stages.execution.streamed.detected_size", lambda: 2)
    with pytest.raises(ValueError, match="some samples have no patches, and a stream cannot"):
        list(streamed(urls).compose(stage))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: in_cells(size=PAIR, budget={"sorce": 9}), "budget names the axis 'sorce'"),
        (lambda: in_cells(size=PAIR, budget=9, cost=lambda n: n.source + n.text), "cost reads the axis 'text'"),
        (lambda: in_cells(size=PAIR, budget=9, cost=lambda n: n["text"]), "cost reads the axis 'text'"),
        (lambda: packs({"tokens": 9, "tiles": 2}), "capacity names the axis 'tiles'"),
        (lambda: packs({"patches": 9}), "needs a number for the first axis"),
        (lambda: packs(9, overlong="split"), "would cut one axis"),
        (lambda: in_cells(size={"a": ws.Seconds("wav"), "b": ws.Count("npy")}, budget=9), "cannot add seconds"),
        (lambda: in_cells(size={"a": "wav", "b": ws.Count("npy")}, budget=9), r"write Count\('wav'\)"),
        (lambda: in_cells(size={"items": ws.Count("a"), "b": ws.Count("b")}, budget=9), "not 'items'"),
        (lambda: in_cells(size="npy", budget={"a": 9}), "but size has none"),
        (lambda: ws.bucket_batched(ws.LengthBuckets([4]), size=PAIR, budget=9), "with no boundaries"),
        (lambda: in_cells(size=PAIR, budget=9, transform=ws.fit_video()), "put the frames first"),
    ],
)
def test_a_wrong_name_or_option_is_refused_when_the_stage_is_built(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_field_that_no_sample_has_is_refused(pairs):
    with pytest.raises(ValueError, match=r"the axis 'b' is that of 'tg\.npy'"):
        len(
            ws.IndexedShards(pairs).compose(
                in_cells(size={"a": ws.Count("src.npy"), "b": ws.Count("tg.npy")}, budget=99)
            )
        )


def test_plan_reports_each_axis_and_plots_the_cells(pairs, tmp_path, capsys):
    def plan(*arguments):
        assert main(["plan", *map(str, arguments), "--json", "--ranks", "2", "--plot", str(tmp_path / "plan.png")]) == 0
        assert (tmp_path / "plan.png").stat().st_size > 10_000
        return json.loads(capsys.readouterr().out)

    report = plan(*pairs, "--count", "source=src.npy", "--count", "target=tgt.npy", "--budget", "400")
    stage = in_cells(size=PAIR, budget=400, collate=PAD)
    batches = [batch for rank in range(2) for batch in ws.IndexedShards(pairs, rank=rank, world_size=2).compose(stage)]
    for axis, field in (("source", "src_mask"), ("target", "tgt_mask")):
        padded = 1 - sum(batch[field].sum() for batch in batches) / sum(batch[field].numel() for batch in batches)
        assert report["axes"][axis]["padded"] == pytest.approx(float(padded), abs=1e-6)
    (tmp_path / "sizes.csv").write_text("Tokens;Patches\n" + "".join(f"{5 + n % 30};{n % 3 * 8}\n" for n in range(200)))
    report = plan(tmp_path / "sizes.csv", "--count", "tokens", "--count", "patches", "--pack", "tokens=128,patches=64")
    assert report["axes"]["patches"]["balance"] < 1.1 and report["axes"]["tokens"]["padded"] < 0.1
