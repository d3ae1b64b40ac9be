"""A shard cannot run code unless the program asks for that."""

import gzip
import io
import os
import pickle

import pytest
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import write_samples

FORMS = {
    "decode": lambda shards: shards.decode(),
    "decode with an image type": lambda shards: shards.decode("pil"),
    "a composed decode": lambda shards: shards.compose(wds.decode()),
    "a mapped Decoder": lambda shards: shards.map(wds.Decoder([])),
    "before a stage": lambda shards: shards.decode().compose(ws.batched(1, collate=lambda samples: samples[0])),
    "a part of a mix": lambda shards: ws.mix({"part": shards.decode()}),
    "a mix": lambda shards: ws.mix({"part": shards}).decode(),
    "a flat pipeline": lambda shards: ws.WebLoader(wds.DataPipeline(shards, wds.decode())),
    "the loader": lambda shards: ws.WebLoader(shards).decode(),
}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("form", FORMS)
def test_pickles_stay_bytes_and_weights_load(tmp_path, form):
    code, weights = pickle.dumps(MakesFolder(tmp_path / "ran")), saved({"w": torch.arange(3)})
    stored = {"pkl": code, "a.pickle": code, "pyd": code, "b.pkl.gz": gzip.compress(code), "cls": b"4"}
    stored |= {"pth": weights, "c.pth.gz": gzip.compress(weights)}
    (sample,) = FORMS[form](ws.IndexedShards(write_samples(tmp_path, [stored])))
    assert not (tmp_path / "ran").exists()
    assert [sample[name] for name in ("pkl", "a.pickle", "pyd", "b.pkl.gz", "cls")] == [code] * 4 + [4]
    assert sample["pth"]["w"].tolist() == sample["c.pth.gz"]["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", ["decode", "before a stage", "a part of a mix"])
@pytest.mark.parametrize(("name", "pack"), [("pth", bytes), ("pth.gz", gzip.compress)])
def test_a_pth_of_objects_is_refused(tmp_path, form, name, pack):
    shards = ws.IndexedShards(write_samples(tmp_path, [{name: pack(saved(MakesFolder(tmp_path / "ran")))}]))
    with pytest.raises(ws.SampleError, match=r"0000 in .*part-000.tar has a .pth .*handle_extension"):
        list(FORMS[form](shards))
    assert not (tmp_path / "ran").exists()


def test_a_handler_asks_for_them(tmp_path):
    stored = {"pkl.gz": gzip.compress(pickle.dumps(range(3))), "pth": saved(range(4))}
    handlers = wds.handle_extension("pkl", pickle.loads), wds.handle_extension("pth", wds.torch_loads)
    (sample,) = ws.IndexedShards(write_samples(tmp_path, [stored])).decode(*handlers)
    assert (sample["pkl.gz"], sample["pth"]) == (range(3), range(4))
