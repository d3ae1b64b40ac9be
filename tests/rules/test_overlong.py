"""Long samples, in packs and in length buckets, planned and streamed."""

import gzip
import io
import json
from collections import defaultdict

import numpy as np
import pytest
import soundfile
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import Collect, npy, streamed, write_samples

LENGTHS = [3, 10, 11, 20, 47]


@pytest.fixture(params=["planned", "streamed"])
def load(request, tmp_path):
    def load(samples, stage, decode=False):
        urls = write_samples(tmp_path, samples)
        data = ws.IndexedShards(urls) if request.param == "planned" else streamed(urls)
        return ws.WebLoader((data.decode() if decode else data).compose(stage))

    return load


def packed(overlong, **options):
    return ws.pack_batched(10, rows=2, overlong=overlong, collate=ws.pack_collate(labels="labels"), **options)


def padded(overlong, keys=("input_ids", "labels"), axis=0, most=10, **options):
    collate = ws.dict_collate_and_pad(keys, axis=axis)
    return ws.bucket_batched(
        ws.LengthBuckets(), budget=2 * most, max_length=most, overlong=overlong, collate=collate, **options
    )


def own(batch, name, number):
    if "seq_idx" in batch:
        return batch[name][batch["seq_idx"] == number]
    return batch[name][number][..., : batch[f"{name}_length"][number]]


def spans_of(batches):
    spans = defaultdict(list)
    for batch in batches:
        for key, span, real in zip(batch["__key__"], batch["__span__"], batch["__real__"]):
            spans[int(key)] += [span] * bool(real)
    return [sorted(spans[row]) for row in sorted(spans)]


def check_spans(spans, overlong, lengths, most):
    for pieces, length in zip(spans, lengths, strict=True):
        if overlong == "split":
            assert pieces == [(start, min(length, start + most)) for start in np.arange(0, length, most)]
        else:
            ((start, stop),) = pieces
            assert stop - start == pytest.approx(min(most, length)) and stop <= length
            assert start >= 0 if overlong == "window" else start == 0


def tokens():
    return [{"input_ids.npy": npy(np.arange(n)), "labels.npy": npy(np.arange(n) + 100)} for n in LENGTHS]


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("overlong", ["truncate", "window", "split"])
@pytest.mark.parametrize("make", [packed, padded])
def test_tokens_are_cut_with_their_labels(load, make, overlong, decode):
    batches = list(load(tokens(), make(overlong), decode))
    check_spans(spans_of(batches), overlong, LENGTHS, 10)
    for batch in batches:
        for number, (start, stop) in enumerate(batch["__span__"]):
            assert own(batch, "input_ids", number).tolist() == list(range(start, stop))
            assert own(batch, "labels", number).tolist()[1:] == list(range(start + 101, stop + 100))


def test_a_window_is_fresh_in_each_epoch_and_reaches_both_ends(load):
    loader = load(tokens(), packed("window"))
    epochs = [spans_of(loader) for _ in range(8)]
    assert len({spans[4][0] for spans in epochs}) > 4
    assert {spans[2][0] for spans in epochs} == {(0, 10), (1, 11)}


@pytest.mark.parametrize("make", [packed, padded])
def test_evaluation_takes_the_start_in_place_of_a_window(load, make):
    check_spans(spans_of(load(tokens(), make("window", remainder="drop").evaluation())), "truncate", LENGTHS, 10)


@pytest.mark.parametrize("make", [packed, padded])
def test_by_default_it_is_an_error_and_there_are_no_spans(load, make):
    batches = list(load(tokens(), make("error", handler=(errors := Collect()))))
    assert sorted(error.key for error in errors) == ["0002", "0003", "0004"]
    assert '"truncate", "window" or "split"' in str(errors[0]) and "__span__" not in batches[0]


@pytest.mark.parametrize("make", [packed, padded])
def test_a_size_of_too_many_pieces_goes_to_the_handler(load, make):
    samples = [sample | {"json": b'{"n": %d}' % n} for sample, n in zip(tokens(), [3, 10**13, 11, 20, 47])]
    batches = list(load(samples, make("split", size="json.n", handler=(errors := Collect()))))
    assert [error.key for error in errors] == ["0001"] and "over 100,000 pieces" in str(errors[0])
    check_spans(spans_of(batches), "split", [3, 11, 20, 47], 10)


@pytest.mark.parametrize("axis", [0, -1])
def test_features_are_cut_along_the_padded_axis(load, axis):
    mels = [np.arange(n * 20, dtype=np.float32).reshape(n, 20) for n in LENGTHS]  # one has as many frames as bands
    samples = [{"mel.npy": npy(mel.T if axis else mel)} for mel in mels]
    batches = list(load(samples, padded("split", "mel", axis)))
    check_spans(spans_of(batches), "split", LENGTHS, 10)
    for batch in batches:
        for key, mel, (start, stop) in zip(batch["__key__"], batch["mel"], batch["__span__"]):
            assert (mel.T if axis else mel)[: stop - start].tolist() == mels[int(key)][start:stop].tolist()


def tokenised(sample, shape, rng):
    return {"input_ids": list(sample["txt"]), "labels": list(sample["txt"])}


def test_what_the_transform_makes_is_cut(load):
    samples = [{"txt": bytes(range(n)), "json": json.dumps({"n": n}).encode()} for n in LENGTHS]
    batches = list(load(samples, packed("split", size="json.n", transform=tokenised)))
    check_spans(spans_of(batches), "split", LENGTHS, 10)
    for batch in batches:
        for number, span in enumerate(batch["__span__"]):
            assert own(batch, "input_ids", number).tolist() == list(range(*span))


@pytest.mark.parametrize("overlong", ["truncate", "window", "split"])
@pytest.mark.parametrize(("form", "most"), [("WAV", 1), ("FLAC", 1.0)])
def test_audio_is_decoded_for_its_span(load, form, most, overlong):
    rate, seconds, files = 8000, [0.5, 1.0, 2.0, 3.25], []
    waves = [np.random.default_rng(0).integers(-9999, 9999, int(n * rate), np.int16) for n in seconds]
    for wave in waves:
        soundfile.write(file := io.BytesIO(), wave, rate, format=form)
        files.append({form.lower(): file.getvalue()})
    batches = list(load(files, padded(overlong, "audio", most=most, transform=ws.load_audio())))
    check_spans(spans_of(batches), overlong, seconds, 1)
    for batch in batches:
        for number, (key, span) in enumerate(zip(batch["__key__"], batch["__span__"])):
            start, stop = (int(at * rate + 1e-4) for at in span)
            assert own(batch, "audio", number).equal(torch.tensor(waves[int(key)][start:stop] / 32768).float())


@pytest.mark.parametrize(
    ("buckets", "options", "message"),
    [
        (ws.LengthBuckets(), {"overlong": "split"}, "needs max_length"),
        (ws.AspectBuckets([(8, 8)]), {"max_length": 4}, "is for LengthBuckets"),
    ],
)
def test_bad_settings_are_refused_at_once(buckets, options, message):
    with pytest.raises(ValueError, match=message):
        ws.bucket_batched(buckets, batch_size=2, **options)


def same(sample, *_):
    return sample


def mels():
    return [np.arange(n * 15, dtype=np.float32).reshape(15, n) for n in LENGTHS]


def check_mels(batches):
    check_spans(spans_of(batches), "split", LENGTHS, 10)
    for batch in batches:
        for number, (key, span) in enumerate(zip(batch["__key__"], batch["__span__"])):
            assert own(batch, "mel", number).tolist() == mels()[int(key)][:, slice(*span)].tolist()


def with_counts(arrays):
    return [{"mel.npy": npy(array), "json": b'{"n": %d}' % n} for array, n in zip(arrays, LENGTHS)]


@pytest.mark.parametrize("size", [None, "json.n"])
def test_a_transform_does_not_change_the_axis_that_is_cut(load, size):
    check_mels(list(load(with_counts(mels()), padded("split", "mel", -1, size=size, transform=same))))


def test_nor_does_a_map(tmp_path):
    shards = ws.IndexedShards(write_samples(tmp_path, with_counts(mels())))
    check_mels(list(shards.decode().map(same).compose(padded("split", "mel", -1))))


def turned(sample, *_):
    return {"mel": sample["mel.npy"].T}


@pytest.mark.parametrize(("overlong", "most"), [("split", 10), ("error", 50)])
def test_a_transform_that_turns_the_axes_needs_a_count(load, overlong, most):
    samples = with_counts(mel.T for mel in mels())
    with pytest.raises(ws.SampleError, match=r"size= count.*along the axis that it pads"):
        list(load(samples, padded(overlong, "mel", -1, most, transform=turned), decode=True))
    check_mels(list(load(samples, padded("split", "mel", -1, size="json.n", transform=turned), decode=True)))


def one_by_one(**options):
    return ws.bucket_batched(ws.LengthBuckets(), batch_size=1, max_length=10, overlong="split", **options)


def test_a_count_of_the_last_axis_is_cut_under_any_collate(load):
    batches = load(with_counts(mels())[4:], one_by_one(size="json.n"), decode=True)
    assert sorted(batch["mel.npy"].shape for batch in batches) == [(1, 15, 7)] + [(1, 15, 10)] * 4


@pytest.mark.parametrize("count", [25, 25.0])
def test_a_sample_in_which_nothing_is_cut_is_not_given_whole_for_each_piece(load, count):
    samples = [{"ids.npy": npy(np.arange(30)), "json": json.dumps({"n": count}).encode()}]
    with pytest.raises(ws.SampleError, match="has no array of that length"):
        list(load(samples, one_by_one(size="json.n", transform=same)))

    def own_cut(sample, *_):
        start, stop = dict(sample)["__span__"]
        return {"n": stop - start}

    batches = load(samples, one_by_one(size="json.n", transform=own_cut))
    assert sorted(batch["n"].item() for batch in batches) == [5, 10, 10]


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("name", ["npz", "pth", "safetensors", "npy.gz", "ten", "json", "json.gz", "mp"])
def test_a_file_that_is_measured_is_cut_and_keeps_its_format(load, name, decode):
    ids, ending = np.arange(25), name.removesuffix(".gz")
    read, write = wds.autodecode.decoders.get(ending), wds.writer.default_handlers.get(ending)
    if ending == "safetensors":
        library = pytest.importorskip("safetensors.torch")
        read, write = library.load, library.save
    elif ending == "mp":
        pytest.importorskip("msgpack")
    kind = {"npz": np.array, "pth": torch.tensor, "safetensors": torch.tensor}.get(ending, np.ndarray.tolist)
    content = {"npy": ids, "ten": [ids]}.get(ending, {"ids": kind(ids), "other": kind(np.arange(3))})
    data = gzip.compress(write(content)) if name != ending else write(content)

    def opened(sample, *_):
        value = sample[name]
        if isinstance(value, bytes):
            value = read(gzip.decompress(value) if name != ending else value)
        assert not isinstance(content, dict) or len(value["other"]) == 3
        return {"ids": np.asarray(value["ids"] if isinstance(content, dict) else value).ravel()}

    stage = one_by_one(size=f"{name}.ids" if isinstance(content, dict) else name, transform=opened)
    pieces = sorted(batch["ids"][0].tolist() for batch in load([{name: data}], stage, decode))
    assert pieces == [list(range(start, min(25, start + 10))) for start in (0, 10, 20)]
