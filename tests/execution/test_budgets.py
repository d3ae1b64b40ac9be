"""The budget holds for what is collated, and programs that kept within it keep their batches."""

import json
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
import torch

import wds_stages as ws
from tests.helpers import Collect, all_keys, npy, real_keys, streamed, write_samples
from tests.media.test_media import sound

LENGTHS = [4 + n * 7 % 23 for n in range(60)]


@pytest.fixture(params=["planned", "streamed"])
def run(request, tmp_path):
    def run(samples, *, steps=lambda dataset: dataset, buckets=None, **options):
        urls = write_samples(tmp_path, samples)
        dataset = ws.IndexedShards(urls) if request.param == "planned" else streamed(urls)
        return list(steps(dataset).compose(ws.bucket_batched(buckets or ws.LengthBuckets(), **options)))

    return run


def tokens(length, **more):
    return {"ids.npy": npy(np.ones(length, np.int32)), **more}


def counted(**counts):
    return json.dumps(counts).encode()


def largest(batches, key="ids"):
    return max(batch[key].numel() for batch in batches)


@pytest.mark.parametrize("padding", [{"max_length": 32}, {"pad_multiple": 16}, {"max_length": 20, "truncate": True}])
def test_it_allows_for_the_padding_of_the_collate(run, padding):
    batches = run([tokens(n) for n in LENGTHS], budget=100, collate=ws.dict_collate_and_pad("ids", **padding))
    assert 90 < largest(batches) <= 100
    assert sorted(real_keys(batches)) == all_keys(60)


def test_it_allows_for_the_padding_of_audio(run):
    collate = ws.dict_collate_and_pad("audio", max_length=16_000)
    batches = run([{"wav": sound(1)}] * 7, budget=6, transform=ws.load_audio(sample_rate=8000), collate=collate)
    assert sorted(len(batch["audio"]) for batch in batches) == [1, 3, 3]


@pytest.mark.parametrize("steps", [lambda dataset: dataset, lambda dataset: dataset.decode()], ids=["bytes", "decoded"])
def test_it_measures_the_axis_that_is_padded(run, steps):
    samples = [{"mel.npy": npy(np.ones((3, n), np.float32))} for n in LENGTHS]
    batches = run(samples, steps=steps, budget=100, collate=ws.dict_collate_and_pad("mel", axis=-1))
    assert 90 < largest(batches, "mel_mask") <= 100
    assert sorted(real_keys(batches)) == all_keys(60)


@pytest.mark.parametrize("name", ["n", "count", "num_tokens"])
@pytest.mark.parametrize("labels", [0, 3, 90])
def test_a_stale_count_costs_only_its_own_sample(run, name, labels):
    samples = [tokens(n, json=counted(**{name: n})) for n in LENGTHS]
    samples[7] = tokens(90, json=counted(**{name: 6}))
    for sample, length in zip(samples, LENGTHS) if labels else ():
        sample["labels.npy"] = npy(np.ones(labels if sample is samples[7] else length, np.int32))
    collate = ws.dict_collate_and_pad(["ids", "labels"] if labels else "ids")
    batches = run(samples, budget=100, size=f"json.{name}", collate=collate, handler=(errors := Collect()))
    assert [error.key for error in errors] == ["0007"]
    assert (largest(batches) <= 100, len(real_keys(batches))) == (True, 59)


def with_prompt(sample, shape, rng):
    return {"input": [0] * 9 + sample["ids.npy"].tolist()}


def own_collate(samples):
    return {"input": torch.nn.utils.rnn.pad_sequence([torch.tensor(sample["input"]) for sample in samples], True)}


@pytest.mark.parametrize("collate", [ws.dict_collate_and_pad("input"), own_collate], ids=["ours", "own"])
def test_a_transform_that_adds_tokens_must_be_counted(run, collate):
    samples = [tokens(n) for n in LENGTHS]
    options = {"steps": lambda dataset: dataset.decode(), "budget": 100, "transform": with_prompt, "collate": collate}
    with pytest.raises(ws.SampleError, match=r"sample 00.. in .* is collated at the length \d+, .*make size= count"):
        run(samples, **options)

    def size(sample):
        ids = sample["ids.npy"]
        return 9 + (len(ids) if isinstance(ids, np.ndarray) else (len(ids) - 128) // 4)

    assert 90 < largest(run(samples, size=size, **options), "input") <= 100


def test_a_collate_that_tokenises_is_checked_as_a_whole(run):
    def tokenise(samples):
        return {"input_ids": torch.ones(len(samples), 64)}

    with pytest.raises(ValueError, match=r"the collate made \d+ × 64 .* over the budget"):
        run([{"json": counted(n=n)} for n in LENGTHS], budget=100, size="json.n", collate=tokenise)


def turned(sample, *_):
    return {**sample, "mel.npy": sample["mel.npy"].T}


@pytest.mark.parametrize(
    "options",
    [
        {"size": "mel.npy", "collate": ws.dict_collate_and_pad(["mel", "ids"])},
        {"size": "json.n", "collate": ws.dict_collate_and_pad(["mel", "ids"])},
        {"size": "mel.npy", "collate": ws.dict_collate_and_pad("ids", max_length=77)},
        {"size": "mel.npy", "transform": turned, "collate": ws.dict_collate_and_pad("mel", axis=-1)},
        {"size": "mel.npy", "transform": turned},
        {"size": "mel.npy", "collate": ws.dict_collate_and_pad("mel", axis=-1), "map": True},
    ],
)
def test_other_fields_and_turned_axes_are_not_held_to_the_budget(run, options):
    samples = [tokens(70, **{"mel.npy": npy(np.ones((10, 80), np.float32)), "json": counted(n=10)})] * 20
    options = dict(options)
    mapped = options.pop("map", False)
    batches = run(samples, steps=lambda d: d.decode().map(turned) if mapped else d.decode(), budget=100, **options)
    assert [len(batch["__key__"]) for batch in batches] == [10, 10]


@pytest.mark.parametrize("edges", [None, [12]])
@pytest.mark.parametrize("remainder", ["partial", "pad"])
def test_a_width_reaches_the_cost(run, edges, remainder):
    samples = [{"json": counted(h=1, w=1 + n * 5 % 9, n=length)} for n, length in enumerate(LENGTHS)]
    samples[3] = {"json": counted(h=1, w=50, n=20)}
    size, errors = {"height": "json.h", "width": "json.w", "length": "json.n"}, Collect()
    options = {"buckets": ws.LengthBuckets(edges), "size": size, "remainder": remainder, "handler": errors}
    batches = run(samples, steps=lambda dataset: dataset.decode(), budget=600, **options)
    assert ([error.key for error in errors], len(set(real_keys(batches)))) == (["0003"], 59)
    for batch in batches:
        width, length = batch["json"]["w"].max(), batch["json"]["n"].max()
        assert batch["__shape__"] == (1, width, length)
        assert len(batch["__key__"]) * width * length <= 600
    assert len(batches) < 25


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType])
def test_any_mapping_from_a_collate_is_labelled(run, kind):
    (batch,) = run([tokens(3)] * 3, batch_size=4, remainder="pad", collate=lambda samples: kind({"n": len(samples)}))
    assert (batch["n"], batch["__real__"].tolist()) == (4, [True, True, True, False])
    assert type(batch) is (UserDict if kind is UserDict else dict)


def test_among_several_arrays_the_collated_one_is_measured(run):
    samples = [tokens(n, **{"a.npy": npy(np.ones(99))}) for n in LENGTHS]
    assert 90 < largest(run(samples, budget=100, collate=ws.dict_collate_and_pad("ids"))) <= 100


@pytest.mark.parametrize("size", [1, 4])
def test_a_sample_that_the_collate_cannot_take_goes_to_the_handler(run, size):
    samples = [tokens(5, **{"labels.npy": npy(np.ones(5))}) for _ in range(12)]
    samples[5]["labels.npy"] = samples[5]["labels.npy"][:-1]
    del samples[10]["labels.npy"]
    options = {"batch_size": size, "size": "ids.npy", "collate": ws.dict_collate_and_pad(["ids", "labels"])}
    batches = run(samples, handler=(errors := Collect()), **options)
    assert (sorted(error.key for error in errors), len(real_keys(batches))) == (["0005", "0010"], 10)


def test_a_collate_that_takes_no_sample_is_an_error_under_any_handler(run):
    options = {"transform": lambda sample, *_: sample, "collate": ws.dict_collate_and_pad("idz"), "handler": Collect()}
    with pytest.raises(ws.SampleError, match="has no 'idz' to collate"):
        run([tokens(5)] * 8, batch_size=4, **options)


def listed(samples):
    return {"x": [sample["npy"] for sample in samples]}


def noise(length):
    return np.random.default_rng(0).integers(-999, 999, length, np.int16)


@pytest.mark.parametrize(
    ("array", "name", "collate"),
    [
        (lambda n: np.ones((80, n), np.float32), "n", ws.dict_collate),
        (lambda n: np.ones((80, n), np.float32), "frames", listed),
        (lambda n: np.ones((80, n), np.int32), "n", listed),
        (lambda n: np.ones(768, np.float32), "n", ws.dict_collate),
    ],
)
def test_a_count_of_another_axis_or_unit_gives_the_batches_that_it_gives_alone(run, array, name, collate):
    options = {"budget": 100, "size": f"json.{name}", "steps": lambda dataset: dataset.decode()}
    alone = run([{"json": counted(**{name: n})} for n in LENGTHS], **options)
    batches = run([{"json": counted(**{name: n}), "npy": npy(array(n))} for n in LENGTHS], collate=collate, **options)
    assert sorted(len(batch["__key__"]) for batch in batches) == sorted(len(batch["__key__"]) for batch in alone)


@pytest.mark.parametrize("name", ["n", "length_ms", "nWords"])
def test_a_count_in_another_unit_than_what_is_padded_must_say_so(run, name):
    samples = [{"json": counted(**{name: n}), "npy": npy(noise(16 * n))} for n in LENGTHS]
    options = {"budget": 100, "collate": ws.dict_collate_and_pad("npy", pad_multiple=64), "handler": Collect()}
    with pytest.raises(ValueError, match=rf"size=Count\('json.{name}', fields=\['npy'\]\).*fields=\[\]"):
        run(samples, size=f"json.{name}", **options)
    batches = run(samples, size=ws.Count(f"json.{name}", fields=[]), **options)
    assert max(len(batch["__key__"]) * batch["__shape__"].length for batch in batches) in range(90, 101)
    assert sorted(real_keys(batches)) == all_keys(60)


@pytest.mark.parametrize("collate", [listed, ws.dict_collate_and_pad("npy", axis=-1)])
def test_a_stale_count_of_frames_goes_to_the_handler(run, collate):
    samples = [{"json": counted(n=n), "npy": npy(np.ones((80, n), np.float32))} for n in LENGTHS]
    samples[7] = {"json": counted(n=6), "npy": npy(np.ones((80, 90), np.float32))}
    run(samples, budget=100, size="json.n", collate=collate, handler=(errors := Collect()))
    assert [error.key for error in errors] == ["0007"]


@pytest.mark.parametrize("collate", [ws.dict_collate, ws.dict_collate_and_pad(["ids", "weights"])])
def test_counts_of_tokens_that_are_all_stale_are_caught(run, collate):
    samples = [tokens(40, json=counted(n=5), **{"weights.npy": npy(np.ones(40))})] * 8
    with pytest.raises(ws.SampleError, match="is collated at the length 40"):
        run(samples, budget=100, size=ws.Count("json.n", fields=["ids"]), collate=collate)


@pytest.mark.parametrize(("sides", "kind"), [((), np.int32), ((3,), np.float32)])
def test_the_padding_of_a_collate_of_ones_own_is_checked(run, sides, kind):
    pad = ws.dict_collate_and_pad("x", max_length=32, axis=-1, padding_side="left")
    samples = [{"x.npy": npy(np.ones((*sides, n), kind)), "json": counted(n=n)} for n in (5, 7, 9, 12)]
    options = {"budget": 64, "size": "json.n", "collate": lambda samples: pad(samples)}
    with pytest.raises(ValueError, match="the collate made 4 × 32"):
        run(samples, **options)
    assert len(run(samples, buckets=ws.LengthBuckets(pad_multiple=32), **options)) == 2


def test_other_tensors_from_a_collate_of_ones_own_are_not_held_to_the_budget(run):
    def collate(samples):
        return {"input_ids": torch.zeros(len(samples), 448, dtype=torch.int64), **listed(samples)}

    samples = [{"npy": npy(np.ones((80, 10), np.float32)), "json": counted(n=10)}] * 20
    assert len(run(samples, budget=100, size="json.n", collate=collate)) == 2
