"""Collating stored files a batch at a time gives what collating their arrays gives."""

import io

import numpy as np
import pytest
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import npy, streamed, write_samples
from wds_stages.media.collate.packed import PackedRows
from wds_stages.media.collate.sequences import stored_vectors

COLLATES = [
    ws.dict_collate_and_pad("ids"),
    ws.dict_collate_and_pad("ids", value=-100, padding_side="left", pad_multiple=8),
    ws.dict_collate_and_pad("ids", max_length=100, truncate=True, dtype=torch.int64),
    ws.dict_collate_and_pad("ids", max_length=300, dtype="float32", axis=-1),
    lambda samples: ws.pack_collate("ids", value=1)(PackedRows([samples[:2], samples[2:]], 300)),
    lambda samples: ws.pack_collate("ids", flatten=True)([samples]),
]


@pytest.mark.parametrize("collate", COLLATES)
@pytest.mark.parametrize("types", ["u1", "u2", "i4", "i8", "u4", ">i4", "u2 i4"])
def test_files_give_what_arrays_give(collate, types):
    kinds = types.split() * 4
    arrays = [np.arange(2, n + 2).astype(kind) for n, kind in zip([3, 256, 0, 10], kinds)]
    stored = [{"ids.npy": npy(array), "n": n} for n, array in enumerate(arrays)]
    assert bool(stored_vectors(stored, "ids")) == (len(types) == 2)
    expected = collate([{"ids": array, "n": n} for n, array in enumerate(arrays)])
    torch.testing.assert_close(collate(stored), expected, rtol=0, atol=0)


def test_any_odd_file_is_left_to_the_reader_of_single_ones():
    good = npy(np.ones(12, np.int32))
    np.lib.format.write_array(second := io.BytesIO(), np.ones(12, np.int32), (2, 0))
    for odd in (good[:-4], good[:-1], good + b"1234", good[:20], npy(np.ones((12, 1), np.int32)), second.getvalue()):
        assert stored_vectors([{"a": good}, {"a": odd}], "a") is stored_vectors([{"a": odd}], "a") is None


@pytest.mark.parametrize("handlers", [(), ("pil",), (wds.handle_extension("own.npy", len),)], ids=len)
def test_a_plans_decode_gives_what_webdatasets_gives(tmp_path, handlers):
    grid = np.arange(6).reshape(2, 3)
    arrays = [grid.T, grid.astype(">f4"), np.float16(2), np.array(["ab"]), np.ones(2, "i1,f4"), np.ones((0, 2), bool)]
    urls = write_samples(tmp_path, [{"npy": npy(array), "own.npy": npy(array)} for array in arrays])
    ours, theirs = ws.IndexedShards(urls, shuffle=False).decode(*handlers), streamed(urls).decode(*handlers)
    for one, other in zip(ours, theirs, strict=True):
        for name in ("npy", "own.npy"):
            np.testing.assert_array_equal(one[name], other[name], strict=True)
        assert one["npy"].flags.writeable and one["npy"].flags.f_contiguous == other["npy"].flags.f_contiguous
