"""`.decode()` before a planned stage leaves to our own steps what they read faster, and changes nothing else."""

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import wds_stages as ws
from tests.helpers import encode, npy, real_keys, smooth, write_samples
from wds_stages.execution.planned import pipes

FIT = ws.fit_image("jpg;png", output="tensor", shape=(32, 32))


def batches(dataset, **options):
    return list(ws.WebLoader(dataset.compose(ws.batched(4, **options))))


def test_the_fitted_jpeg_is_decoded_as_without_decode_and_other_images_as_asked(tmp_path):
    photo = encode(smooth(512, 512))
    urls = write_samples(tmp_path, [{"jpg": photo, "other.jpg": photo, "cls": b"3"} for n in range(4)])
    (plain,) = batches(ws.IndexedShards(urls), transform=FIT)
    (full,) = batches(ws.IndexedShards(urls).decode("pil").map(dict), transform=FIT)
    assert not torch.equal(plain["image"], full["image"])
    for dataset in (ws.IndexedShards(urls).decode("pil"), ws.mix({"a": ws.IndexedShards(urls).decode("pil")})):
        (got,) = batches(dataset, transform=FIT)
        assert torch.equal(got["image"], plain["image"])
        assert isinstance(got["other.jpg"][0], Image.Image)
        assert got["cls"].tolist() == [3] * 4
    (grey,) = batches(ws.IndexedShards(urls).decode("pill"), transform=FIT)
    assert torch.equal(grey["image"][:, 0], grey["image"][:, 1])


def test_a_damaged_jpeg_still_goes_to_the_handler_of_decode(tmp_path):
    photo, errors = encode(smooth(64, 64)), []
    urls = write_samples(tmp_path, [{"jpg": photo[: 700 if n == 2 else None]} for n in range(8)])
    dataset = ws.IndexedShards(urls).decode("pil", handler=lambda error: errors.append(error) or True)
    assert sorted(real_keys(batches(dataset, transform=FIT))) == [f"000{n}" for n in "0134567"]
    assert len(errors) == 1
    with pytest.raises(ws.SampleError, match="sample 0002 in"):
        batches(ws.IndexedShards(urls).decode("pil"), transform=FIT)


@pytest.mark.parametrize("others", [{}, {"cls": b"1"}, {"json": b'{"a": 1}', "extra.npy": npy(np.ones(2))}], ids=str)
def test_tokens_give_the_same_batches_with_no_array_made_of_each(tmp_path, others, monkeypatch):
    samples = [{"ids.npy": npy(np.arange(n + 1, dtype=np.int32)), **others} for n in range(12)]
    shards = ws.IndexedShards(write_samples(tmp_path, samples), handler=wds.reraise_exception)
    renamed, collate = shards.decode().rename(tokens="ids.npy"), ws.dict_collate_and_pad("tokens")
    expected, view, viewed = batches(renamed.map(dict), collate=collate), pipes.npy_view, []
    monkeypatch.setattr(pipes, "npy_view", lambda data: viewed.append(data) or view(data))
    got = batches(renamed, collate=collate)
    assert repr([sorted(batch.items()) for batch in got]) == repr([sorted(batch.items()) for batch in expected])
    assert set(viewed) <= set(others.values())
