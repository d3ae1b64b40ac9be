import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import Collect, image_samples, image_stage, streamed, tar_bytes
from wds_stages.core.errors import sample_error

ODD_KEY = 'cat in "a" [hat], é'


@pytest.fixture
def damaged(tmp_path):
    good = image_samples(1)[0]["jpg"]
    (path := tmp_path / "a in b.tar").write_bytes(tar_bytes([("0.jpg", good), (f"{ODD_KEY}.jpg", good[:-200])]))
    return str(path)


@pytest.mark.parametrize("source", [ws.IndexedShards, streamed])
@pytest.mark.parametrize("loader", [ws.WebLoader, lambda data, **options: DataLoader(data, None, **options)])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_carries_its_key_and_shard(damaged, source, loader, workers):
    with pytest.raises(ws.SampleError) as caught:
        list(loader(source([damaged]).compose(image_stage()), num_workers=workers))
    assert (caught.value.key, caught.value.url) == (ODD_KEY, damaged)


def test_a_handler_is_given_them_and_a_pickle_keeps_them(damaged):
    errors = Collect()
    list(ws.IndexedShards(damaged).compose(image_stage(handler=errors)))
    copy = pickle.loads(pickle.dumps(errors[0]))
    assert (copy.key, copy.url, str(copy)) == (ODD_KEY, damaged, errors[0].args[0])


def test_a_collate_names_them():
    samples = [{"__key__": "a", "__url__": "x.tar", "ids": torch.ones(2)}, {"__key__": "b", "__url__": "y.tar"}]
    with pytest.raises(ws.SampleError) as caught:
        ws.dict_collate_and_pad("ids")(samples)
    assert (caught.value.key, caught.value.url) == ("b", "y.tar")


def test_the_url_has_no_signature():
    assert "secret" not in sample_error("a", "https://example.org/a.tar?signature=secret", "is empty").url


def test_one_raised_by_hand_has_neither():
    error = ws.SampleError("mine")
    assert (error.key, error.url, str(error)) == (None, None, "mine")
