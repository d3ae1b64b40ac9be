"""A size has one unit and known fields, whatever it is called and however it is written."""

import gzip
import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import Collect, all_keys, npy, real_keys, run, streamed, write_samples
from tests.media.test_media import sound


@pytest.fixture(params=["planned", "streamed"])
def load(request, tmp_path):
    def load(samples, stage, steps=lambda dataset: dataset):
        urls = write_samples(tmp_path, samples)
        return list(steps(ws.IndexedShards(urls) if request.param == "planned" else streamed(urls)).compose(stage))

    return load


def arrays(**lengths):
    return {f"{name}.npy": npy(np.arange(length) + 2) for name, length in lengths.items()}


def noted(**values):
    return {"json": json.dumps(values).encode()}


def by_length(**options):
    return ws.bucket_batched(ws.LengthBuckets(), **options)


@pytest.mark.parametrize(("name", "count"), [("section_tokens", 9), ("n", 9.0), ("duration", 9), ("words", 9)])
@pytest.mark.parametrize("form", [str, ws.Count])
def test_a_count_is_a_count_under_any_name_and_in_any_type(load, name, count, form):
    pad = ws.dict_collate_and_pad("ids", pad_multiple=64)
    samples = [arrays(ids=9) | noted(**{name: count})] * 64
    batches = load(samples, by_length(size=form(f"json.{name}"), budget=256, collate=pad))
    assert [tuple(batch["ids"].shape) for batch in batches] == [(4, 64)] * 16


@pytest.mark.parametrize("size", ["src.npy", ws.Count("src.npy"), "json.n", ws.Count("json.n", fields=["src"])])
def test_a_target_that_happens_to_be_as_long_as_its_source_is_not_cut(load, size):
    samples = [arrays(src=12, tgt=length) | noted(n=12) for length in (11, 12, 13)]
    pad = ws.dict_collate_and_pad(["src", "tgt"])
    (batch,) = load(samples, by_length(size=size, batch_size=3, max_length=8, overlong="truncate", collate=pad))
    assert (batch["src_length"].tolist(), sorted(batch["tgt_length"].tolist())) == ([8] * 3, [11, 12, 13])


def test_a_field_that_is_as_long_in_the_first_samples_must_be_so_in_all(load):
    samples = [arrays(ids=12 + n % 3, weights=12 + n % 3) for n in range(30)] + [arrays(ids=12, weights=11)]
    options = {"collate": ws.dict_collate_and_pad(["ids", "weights"]), "handler": (errors := Collect())}
    batches = load(samples, by_length(size="ids.npy", batch_size=4, max_length=8, overlong="truncate", **options))
    assert {batch[name].shape[1] for batch in batches for name in ("ids", "weights")} == {8}
    assert [error.key for error in errors] == ["0030"] and "11 entries in 'weights.npy'" in str(errors[0])


def test_in_doubt_it_shows_what_to_write(load):
    samples = [arrays(ids=12, weights=11 if n == 1 else 12) for n in range(5)]
    with pytest.raises(ValueError, match=r"'weights.npy' in most samples.*size=Count\('ids.npy', fields="):
        load(samples, by_length(size="ids.npy", batch_size=4, max_length=8, overlong="truncate", handler=Collect()))


def test_only_the_listed_fields_are_cut(load):
    size = ws.Count("json.n", fields=["ids", "json.tags"])
    samples = [arrays(ids=10, other=10) | noted(n=10, tags=list(range(10)), more=list(range(10)))]
    stage = by_length(size=size, batch_size=1, max_length=6, overlong="split")
    for batch in load(samples, stage, lambda dataset: dataset.decode()):
        ((start, stop),) = batch["__span__"]
        assert batch["json"]["tags"] == [list(range(start, stop))] == (batch["ids.npy"] - 2).tolist()
        assert len(batch["other.npy"][0]) == len(batch["json"]["more"][0]) == 10


@pytest.mark.parametrize("size", [None, "chosen.npy", ws.Count("chosen.npy"), ws.Count("chosen")])
def test_every_padded_field_is_within_the_budget(load, size):
    samples = [arrays(chosen=5 + n % 20, rejected=3 + n * 37 % 110) for n in range(90)]
    batches = load(samples, by_length(size=size, budget=512, collate=ws.dict_collate_and_pad(["chosen", "rejected"])))
    assert 450 < max(batch[name].numel() for batch in batches for name in ("chosen", "rejected")) <= 512
    assert sorted(real_keys(batches)) == all_keys(90)


def test_a_declared_field_may_not_outgrow_its_size_even_where_there_is_room(load):
    stage = by_length(size=ws.Count("json.n", fields=["ids"]), budget=999, collate=ws.dict_collate_and_pad("ids"))
    with pytest.raises(ws.SampleError, match=r"sample 0001 .* length 9, but its size left room for 6"):
        load([arrays(ids=6) | noted(n=6), arrays(ids=9) | noted(n=5)], stage)


def test_a_cost_is_given_the_height_of_a_table_of_sizes():
    rng = np.random.default_rng(0)
    sizes = ws.Sizes(rng.integers(1, 9, 200), np.ones(200, int), rng.integers(5, 90, 200))
    stage = by_length(budget=1024, cost=lambda shape: shape.height * shape.length)
    plan = ws.plan_epoch(sizes, stage)
    sampled = [[index for index, *_ in batch] for batch in ws.PlannedBatchSampler(sizes, stage)]
    for rows in [plan.batch(step).indices for step in range(len(plan))] + sampled:
        assert len(rows) * sizes.height[rows].max() * sizes.length[rows].max() <= 1024


def test_fit_video_in_a_chain_tells_the_stage_its_stride_and_in_a_function_is_refused():
    fit, clip = ws.fit_video(stride=4), {"clip": np.arange(33, dtype=np.uint8).repeat(768).reshape(33, 16, 16, 3)}

    def frames(transform):
        stage = ws.bucket_batched(
            ws.VideoBuckets({1: [(16, 16, 1)]}), batch_size=1, transform=transform, handler=Collect()
        )
        return next(stage([clip]))["video"][0, 0, :, 0, 0].tolist()

    assert frames(ws.chain(fit, lambda sample, *_: sample)) == list(range(0, 33, 4))
    with pytest.raises(ValueError, match=r"stride=4.*ws.chain"):
        frames(lambda *given: fit(*given))


def test_the_attributes_of_a_transform_of_ones_own_mean_nothing(load):
    class Mine:
        stride = field = together = key = sizing = at_rate = sample_rate = uses_rng = needs = 0

        def __call__(self, sample, shape, rng):
            return sample | {"draw": rng.random()}

    batches = load([arrays(input_ids=10)], ws.pack_batched(4, overlong="split", transform=Mine()))
    assert sorted(int((batch["seq_idx"] >= 0).sum()) for batch in batches) == [2, 4, 4]


def test_a_mix_of_seconds_and_tokens_cannot_be_cut_at_one_limit(tmp_path):
    parts = {"audio": [{"wav": sound(2)}] * 3, "text": [arrays(ids=20)] * 3}
    both = ws.mix({name: ws.IndexedShards(write_samples(tmp_path / name, some)) for name, some in parts.items()})
    with pytest.raises(ValueError, match="seconds and others in tokens"):
        both.compose(by_length(batch_size=2, max_length=8, overlong="truncate"))


@pytest.mark.parametrize("name", ["txt", "text"])
def test_characters_are_not_taken_for_tokens(load, name):
    def tokenise(sample, *_):
        return {"input_ids": list(sample[name])}

    with pytest.raises(ValueError, match=r"counts characters.*compute"):
        load([{name: b"some words"}], ws.pack_batched(64, size=name, transform=tokenise, handler=Collect()))
    (batch,) = load([{name: b"some words"}], ws.pack_batched(64, size=ws.Count(name), transform=tokenise))
    assert (batch["seq_idx"] == 0).sum() == 10


def test_another_cost_gets_its_own_counts(tmp_path):
    urls = write_samples(tmp_path, [arrays(ids=1 + n % 40) for n in range(120)], 4)
    for cost in (lambda shape: shape.length, lambda shape: 3 * shape.length):
        data = ws.IndexedShards(urls, block_size=40).compose(by_length(budget=60, cost=cost, handler=Collect()))
        assert len(real_keys(batches := list(data))) == 3 * min(40, 60 // cost(ws.Shape(length=1)))
        assert len(batches) == len(data)


def test_a_packed_array_is_measured_from_its_header(tmp_path):
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (2**32,)}
    )
    packed = gzip.compress(head.getvalue()) + gzip.compress(bytes(1 << 24)) * 256
    shards = ws.IndexedShards(write_samples(tmp_path, [{"ids.npy.gz": packed}]))
    tracemalloc.start()
    length, peak = shards.sizes().length.tolist(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == [2**32] and peak < 30 << 20


def test_whole_seconds_are_seconds_and_features_are_cut_in_proportion(load):
    samples = [{"wav": sound(4)} | arrays(feats=400) | noted(n=4)]
    for size in ("json.n", ws.Seconds("json.n", fields=["wav", "feats"])):
        stage = by_length(
            size=size, batch_size=1, max_length=3, overlong="split", transform=ws.load_audio(sample_rate=8000)
        )
        pieces = sorted(load(samples, stage, lambda d: d.decode()), key=lambda batch: batch["__span__"])
        assert [batch["audio"].shape[1] for batch in pieces] == [24_000, 8000]
    assert [batch["feats.npy"].shape[1] for batch in pieces] == [300, 100]


@pytest.mark.parametrize("overlong", ["truncate", "window", "split"])
def test_a_part_of_the_sound_does_not_get_the_whole_transcript(load, overlong):
    def stage(size=None, transform=None, keys=("audio", "labels")):
        transform, pad = ws.chain(ws.load_audio(), *filter(None, [transform])), ws.dict_collate_and_pad(keys)
        return by_length(size=size, batch_size=1, max_length=3, overlong=overlong, transform=transform, collate=pad)

    def features(sample, *_):
        return sample | {"feats": sample["audio"][::100]}

    samples = [{"wav": sound(4)} | arrays(labels=7)]
    with pytest.raises(ws.SampleError, match=r"'labels.npy' belongs to the whole sample.*Seconds\(.*fields="):
        load(samples, stage())
    assert load(samples, stage(ws.Seconds("wav", fields=["wav"])))[0]["labels"].shape == (1, 7)
    assert load([{"wav": sound(4)}], stage(transform=features, keys=["feats"]))


def test_tokens_are_not_cut_away_from_their_pictures(load):
    samples = [arrays(input_ids=12), arrays(input_ids=12, pixel_values=40), arrays(input_ids=6, pixel_values=40)]
    batches = load(samples, ws.pack_batched(8, overlong="truncate", handler=(errors := Collect())))
    assert (sorted(real_keys(batches)), [error.key for error in errors]) == (["0000", "0002"], ["0001"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: by_length(size=ws.Count("flac"), budget=9), r"write Seconds\('flac'\)"),
        (lambda: by_length(size=ws.Seconds("ids.npy"), budget=9), r"write Count\('ids.npy'\)"),
        (lambda: ws.bucket_batched(ws.AspectBuckets.sdxl(), size=ws.Count("npy"), batch_size=1), "height and width"),
        (lambda: ws.Count("json.n", id="v1"), "id names a function"),
        (lambda: ws.chain(ws.fit_image), "call it"),
    ],
)
def test_a_size_that_cannot_be_right_is_refused_at_once(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_pickle_names_only_what_is_public():
    from tests.formats import pinned, pinned_2, pinned_steps

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("wds_stages") or (module == "wds_stages" and name in ws.__all__)
            return super().find_class(module, name)

    chained = by_length(size=ws.Seconds("flac"), budget=9, transform=ws.chain(ws.load_audio()))
    things = [*pinned_steps.pickled().values(), *pinned.objects().values(), *pinned_2.objects().values(), chained]
    assert list(map(type, Reader(io.BytesIO(pickle.dumps(things))).load())) == list(map(type, things))


def test_a_bare_import_changes_nothing_outside_the_package():
    script = """
import logging, sys
hooks = list(sys.meta_path)
import wds_stages
assert sys.meta_path == hooks and "torch" not in sys.modules
assert not any(getattr(logger, "filters", None) for logger in logging.root.manager.loggerDict.values())
"""
    run("-c", script)


def chat(prompt, answer, mask="completion_mask", before=0, after=0):
    """Tokens from 2 on, with padding before and after."""
    ids = np.pad(np.arange(prompt + answer) + 2, (before, after))
    learnt = {"labels": np.where(ids >= prompt + 2, ids, -100)} if mask == "labels" else {mask: ids >= prompt + 2}
    fields = {"input_ids": ids, **learnt, **({"attention_mask": (ids > 0) * 1} if before or after else {})}
    return {f"{name}.npy": npy(values) for name, values in fields.items()}


def learnt(batches):
    return sorted(label for batch in batches for label in batch["labels"].flatten().tolist() if label != -100)


@pytest.mark.parametrize("mask", ["labels", "completion_mask", "assistant_masks"])
@pytest.mark.parametrize("size", [None, ws.Count("input_ids.npy", fields=["input_ids"])])
def test_labels_and_masks_are_cut_with_the_tokens_though_the_first_samples_have_none(load, mask, size):
    samples = [arrays(input_ids=1)] * 20 + [chat(5, 7, mask)]
    assert learnt(load(samples, ws.pack_batched(8, size=size, overlong="truncate"))) == [7, 8, 9]
    assert learnt(load(samples, ws.pack_batched(4, size=size, overlong="split"))) == [7, 8, 9, 11, 12, 13]


@pytest.mark.parametrize("mask", ["labels", "completion_mask"])
@pytest.mark.parametrize("packs", [True, False])
def test_a_sample_that_truncation_leaves_no_label_goes_to_the_handler(tmp_path, mask, packs):
    options = {"overlong": "truncate", "handler": (errors := Collect()), "size": "input_ids.npy"}
    pad = ws.dict_collate_and_pad("input_ids")
    stage = ws.pack_batched(8, **options) if packs else by_length(batch_size=2, max_length=8, collate=pad, **options)
    urls = write_samples(tmp_path, [chat(7, 3, mask), chat(8, 3, mask), chat(2, 2, mask)])
    assert sorted(real_keys(loader := ws.WebLoader(ws.IndexedShards(urls).compose(stage)))) == ["0000", "0002"]
    assert [error.key for error in errors] == ["0001"] and "no label left" in str(errors[0])
    assert loader.stats()["skipped"] == 1


def real_length(sample):
    return int(np.load(io.BytesIO(sample["attention_mask.npy"])).sum())


@pytest.mark.parametrize("size", [None, ws.Count(real_length)])
@pytest.mark.parametrize("side", ["before", "after"])
def test_padded_rows_are_cut_by_their_real_tokens(load, side, size):
    samples = [chat(2, 8, **{side: 6}), chat(2, 2, **{side: 12})]
    assert learnt(load(samples, ws.pack_batched(8, size=size, overlong="truncate"))) == [4, 4, 5, 5, 6, 7, 8, 9]
    pieces = load(samples, ws.pack_batched(4, size=size, overlong="split"))
    tokens = sorted(token for batch in pieces for token in batch["input_ids"][batch["seq_idx"] >= 0].tolist())
    assert tokens == sorted([*range(2, 12), *range(2, 6)])


def test_padded_rows_share_a_row_when_the_size_is_their_real_length(load):
    (batch,) = load([chat(1, 3, after=60)] * 4, ws.pack_batched(16, size=ws.Count(real_length)))
    assert batch["input_ids"].tolist() == [[2, 3, 4, 5] * 4]


def test_what_a_pack_joins_and_pictures_inside_a_file_are_not_cut_away_from(load):
    np.savez(file := io.BytesIO(), input_ids=np.arange(12), pixel_values=np.ones((5, 3)))
    with pytest.raises(ws.SampleError, match=r"'npz.pixel_values' belongs to the whole sample"):
        stage = ws.pack_batched(8, size="npz.input_ids", overlong="split", collate=ws.pack_collate("npz.input_ids"))
        load([{"npz": file.getvalue()}], stage, lambda dataset: dataset.decode())
    with pytest.raises(ws.SampleError, match=r"'tiles.npy' belongs to the whole sample"):
        load(
            [arrays(input_ids=12, tiles=3)],
            ws.pack_batched(8, overlong="truncate", collate=ws.pack_collate(concat="tiles")),
        )
