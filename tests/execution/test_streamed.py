import itertools

import numpy as np
import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wds_stages as ws
from tests.helpers import (
    BUCKETS,
    Collect,
    all_keys,
    encode,
    image_stage,
    noise,
    npy,
    real_keys,
    size_table,
    streamed,
    summary,
    tar_bytes,
)
from wds_stages import Shape


def sized(shapes, weight=0):
    return ({"__key__": f"{n:04d}", "size": shape, "data": bytes(weight)} for n, shape in enumerate(shapes))


def stage_of(buckets, **options):
    return ws.bucket_batched(buckets, size=lambda sample: sample["size"], **options)


@given(
    st.lists(st.integers(1, 40), max_size=150),
    st.sampled_from([None, [8, 20]]),
    st.sampled_from(["partial", "pad"]),
    st.sampled_from([1, 6000, 10**9]),
    st.sampled_from([1, 3]),
)
def test_lengths_lose_nothing_and_keep_to_the_budget(lengths, edges, remainder, buffer_bytes, multiple):
    options = {"remainder": remainder, "buffer_bytes": buffer_bytes, "batch_multiple": multiple}
    batches = list(stage_of(ws.LengthBuckets(edges, pad_multiple=2), budget=80, **options)(sized(lengths)))
    assert sorted(real_keys(batches)) == all_keys(len(lengths))
    for batch in batches:
        assert batch["__shape__"].length == -(-int(batch["size"].max()) // 2) * 2
        assert len(batch["size"]) * batch["__shape__"].length <= 80
        assert edges is None or len({int(np.searchsorted(edges, n)) for n in batch["size"].tolist()}) == 1


def test_the_budget_goes_by_the_longest_sample_not_the_edge():
    batches = stage_of(ws.LengthBuckets([10]), budget=100)(sized([5] * 40))
    assert [len(batch["size"]) for batch in batches] == [20, 20]


@pytest.mark.parametrize("buckets", [BUCKETS, ws.LengthBuckets()], ids=["aspect", "length"])
@pytest.mark.parametrize("remainder", ["partial", "drop"])
@pytest.mark.filterwarnings("ignore:.*never seen")
def test_a_full_buffer_emits_rather_than_drops(buckets, remainder):
    read = []
    samples = (read.append(s) or s for s in sized([Shape(9, 9 + n % 5 * 7, 1 + n % 9) for n in range(200)], 10_000))
    batches = stage_of(buckets, batch_size=16, buffer_bytes=100_000, remainder=remainder)(samples)
    for batch in batches:
        assert len(read) - batches.stats()["emitted"] < 10
        assert remainder == "partial" or len(batch["__key__"]) == 16
    assert batches.stats()["emitted"] + batches.stats()["dropped"] == 200
    assert batches.stats()["dropped"] < 10


@pytest.mark.parametrize("buckets", [BUCKETS, ws.LengthBuckets()], ids=["aspect", "length"])
@pytest.mark.parametrize(("buffer_bytes", "within"), [(10**9, 1300), (10_000, 50)])
def test_a_rare_sample_does_not_wait_for_ever(buckets, buffer_bytes, within):
    endless = sized(itertools.chain([Shape(9, 36, 99)], itertools.repeat(Shape(9, 9, 5))))
    assert "0000" in real_keys(
        itertools.islice(stage_of(buckets, batch_size=8, buffer_bytes=buffer_bytes)(endless), within)
    )


def test_the_transform_runs_only_once_a_batch_is_complete():
    done = []
    batches = stage_of(BUCKETS, batch_size=2, transform=lambda sample, *_: done.append(sample["__key__"]) or sample)
    next(batches(sized([(9, 9), (9, 36), (9, 9), (9, 36)])))
    assert done == ["0000", "0002"]


def test_the_generator_follows_the_seed_and_the_epoch(shards):
    def epochs(seed):
        loader = ws.WebLoader(streamed(shards).compose(image_stage(seed=seed)))
        return [[summary(batch) for batch in loader] for _ in range(2)]

    first, second = epochs(0)
    assert [first, second] == epochs(0)
    assert second != first != epochs(1)[0]


def test_decoded_tuples_and_pil_output(shards):
    stage = ws.bucket_batched(BUCKETS, batch_size=4, transform=ws.fit_image())
    batches = list(streamed(shards).decode("pil").to_tuple("jpg", "cls").compose(stage))
    assert sum(len(labels) for _, labels in batches) == 86
    assert all(len({image.size for image in images}) == 1 for images, _ in batches)
    assert isinstance(batches[0][0][0], Image.Image)


def test_mixed_sources_and_unbatching(shards):
    mix = wds.RandomMix([streamed(shards[:2]), ws.IndexedShards(shards[2:])], longest=True)
    assert sorted(real_keys(ws.WebLoader(wds.DataPipeline(mix, image_stage()), num_workers=2))) == all_keys(86)
    unlabelled = streamed(shards).compose(image_stage()).map(lambda b: (b["__key__"], b["image"]))
    assert sorted(key for key, _ in unlabelled.unbatched()) == all_keys(86)


def failing(keys):
    def transform(sample, shape, rng):
        return 1 / 0 if sample["__key__"] in keys else sample

    return transform


def test_a_failed_sample_becomes_a_marked_repeat():
    stage = stage_of(BUCKETS, batch_size=3, transform=failing({"0001"}), handler=(errors := Collect()))
    batches = stage(sized([(9, 9), (9, 9), None, (9, 9)]))
    (batch,) = batches
    assert (batch["__key__"], batch["__real__"].tolist()) == (["0000", "0003", "0003"], [True, False, True])
    assert batches.stats() == {"batches": 1, "emitted": 2, "repeated": 1, "dropped": 0, "skipped": 2}
    assert isinstance(errors[1].__cause__, ZeroDivisionError)


def test_a_handler_that_stops_gets_what_was_buffered():
    assert real_keys(stage_of(BUCKETS, batch_size=3, handler=wds.ignore_and_stop)(sized([(9, 9), None, (9, 9)]))) == [
        "0000"
    ]


def test_a_schedule_keeps_its_step_when_a_whole_batch_fails():
    schedule = ws.MultiScale.from_shapes([8], budget=128)
    stage = ws.multiscale_batched(schedule, transform=failing({"0002", "0003"}), handler=wds.ignore_and_continue)
    assert [(b["__step__"], b["__key__"][0]) for b in stage(sized([0] * 6))] == [(0, "0000"), (1, "0004")]


@pytest.mark.parametrize(
    "samples",
    [lambda: sized([None] * 5), lambda: itertools.cycle(sized([None] * 5)), lambda: sized(itertools.repeat(None))],
    ids=["finite", "looping", "endless"],
)
def test_a_handler_that_skips_everything_ends_in_an_error(samples):
    with pytest.raises(ValueError, match=r"skipped everything|in a row"):
        list(stage_of(BUCKETS, batch_size=2, handler=wds.ignore_and_continue)(samples()))


def test_one_bad_sample_in_a_small_endless_source_is_not_taken_for_all():
    stage = stage_of(BUCKETS, batch_size=64, transform=failing({"0002"}), handler=wds.ignore_and_continue)
    assert set(real_keys([next(stage(itertools.cycle(sized([None, (9, 9), (9, 9)]))))])) == {"0001"}
    with pytest.raises(ValueError, match="skipped everything"):
        next(stage({"__key__": "0002", "size": (9, 9)} for _ in itertools.count()))


def test_drop_warns_of_an_unseen_bucket_and_fails_when_nothing_is_left():
    stage = stage_of(BUCKETS, batch_size=2, remainder="drop")
    with pytest.warns(UserWarning, match="never seen: 8x32;"):
        list(stage(sized([(9, 9)] * 3 + [(9, 36)])))
    with pytest.raises(ValueError, match="leaves nothing"):
        list(stage(sized([(9, 9)])))


@pytest.mark.parametrize(("table", "lhotse"), [("librispeech100", 0.03), ("commonvoice_en", 0.04), ("ami", 0.089)])
def test_speech_pads_no_more_than_lhotse(table, lhotse):
    lengths = size_table(f"speech_{table}").length.tolist()
    wav = memoryview(bytes(5 << 20))
    samples = ({"size": seconds, "wav": wav[: int(32_000 * seconds)]} for seconds in lengths)
    batches = stage_of(ws.LengthBuckets(), budget=200)(samples)
    assert 1 - sum(lengths) / sum(len(batch["size"]) * batch["__shape__"].length for batch in batches) <= lhotse


@pytest.mark.parametrize(
    ("workers", "method"), [(0, None), (1, "fork"), (3, "fork"), (1, "forkserver"), (3, "forkserver")]
)
def test_every_photo_once(photo_shards, workers, method):
    buckets = ws.AspectBuckets.for_area(128 * 128, min_side=64, max_side=256, step=32)
    stage = ws.bucket_batched(buckets, batch_size=8, transform=ws.fit_image(output="tensor"))
    options = {"num_workers": workers, "multiprocessing_context": method}
    loader = wds.WebLoader(streamed(photo_shards, shardshuffle=100).compose(stage), batch_size=None, **options)
    assert sorted(real_keys(loader)) == [f"{n:09d}" for n in range(240)]


def parted(folder, first, second):
    members = [(f"{row}.{name}", value) for name, value in (first, second) for row in range(4)]
    (path := folder / "parted.tar").write_bytes(tar_bytes(members))
    return streamed([str(path)])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "stage",
    [
        image_stage(),
        ws.multiscale_batched(ws.MultiScale(64, 2), transform=ws.fit_image()),
        ws.pack_batched(8, grid=ws.PatchGrid(max_patches=4)),
        ws.batched(2, collate=ws.dict_collate_and_pad("ids")),
    ],
)
def test_a_missing_field_is_put_down_to_fields_that_are_not_adjacent(tmp_path, stage, order):
    fields = [("jpg", encode(noise(16, 16))), ("cls", b"1") if stage.transform else ("ids.npy", npy([1]))]
    with pytest.raises(ws.SampleError, match=r"sample 0 in .*parted.tar .*not adjacent.*IndexedShards.*--sort"):
        list(parted(tmp_path, *fields[::order]).compose(stage))


def in_order(folder, order, url="{}"):
    """Samples of a `txt` and a `cls`, whose members lie in this order."""
    names = order.split()
    (path := folder / "parts.tar").write_bytes(tar_bytes([(name, name.encode()) for name in names]))
    return streamed([url.format(path)])


@pytest.mark.parametrize(
    "order",
    [
        "a.txt b.txt b.cls c.txt c.cls d.txt d.cls e.txt e.cls a.cls",
        "b.txt b.cls a.txt c.txt c.cls d.txt d.cls e.txt e.cls a.cls",
    ],
)
def test_no_part_of_a_sample_reaches_a_batch(tmp_path, order):
    with pytest.raises(ws.SampleError, match=r"sample a in .*parts.tar comes in parts.*IndexedShards"):
        next(iter(in_order(tmp_path, order).compose(ws.batched(2))))
    batches = list(in_order(tmp_path, order).compose(ws.batched(2, handler=(errors := Collect()))))
    assert real_keys(batches) == list("bcde") and [error.key for error in errors] == ["a", "a"]
    assert all(None not in batch["txt"] + batch["cls"] for batch in batches)


def test_a_shard_that_cannot_be_looked_into_is_refused_when_the_key_comes_back(tmp_path):
    with pytest.raises(ws.SampleError, match=r"sample a in .* comes in parts"):
        next(iter(in_order(tmp_path, "a.txt b.txt b.cls a.cls", url="pipe:cat {}").compose(ws.batched(3))))


def test_optional_fields_and_a_key_that_comes_twice_are_no_parts(tmp_path):
    source = in_order(tmp_path, "a.txt a.cls b.txt c.cls a.txt a.cls b.txt")
    assert real_keys(source.compose(ws.batched(2)).repeat(2)) == list("abcab") * 2


@pytest.mark.parametrize("limit", [{"batch_size": 32}, {"budget": 1500}])
def test_drop_takes_samples_of_every_length_alike(limit):
    lengths, dropped = np.random.default_rng(0).integers(1, 100, 150).tolist(), []
    for seed in range(60):
        batches = stage_of(ws.LengthBuckets(), remainder="drop", seed=seed, **limit)(sized(lengths))
        full = list(batches)
        lost = set(all_keys(150)) - set(real_keys(full))
        assert batches.stats()["dropped"] == len(lost)
        assert "budget" in limit or (len(lost), [len(batch["size"]) for batch in full]) == (22, [32] * 4)
        dropped += [lengths[int(key)] for key in lost]
    assert np.mean(dropped) == pytest.approx(np.mean(lengths), rel=0.15)
