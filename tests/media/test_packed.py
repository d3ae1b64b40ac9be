import numpy as np
import pytest
import torch

import wds_stages as ws
from tests.helpers import npy
from wds_stages.media.collate.packed import PackedRows


def sample(ids, **more):
    return {"__key__": f"k{ids[0]}", "input_ids": ids, **more}


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda v: npy(np.array(v, np.uint16))])
def test_rows_of_the_capacity(form):
    rows = [[{"ids": form([1, 2, 3]), "n": 0}, {"ids": form([4, 5]), "n": 1}], [{"ids": form([6, 7]), "n": 2}]]
    batch = ws.pack_collate("ids", value=9)(PackedRows(rows, 6))
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 9], [6, 7, 9, 9, 9, 9]],
        "labels": [[-100, 2, 3, -100, 5, -100], [-100, 7, -100, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 0, 0, 0, 0]],
        "seq_idx": [[0, 0, 0, 1, 1, -1], [2, 2, -1, -1, -1, -1]],
        "n": [0, 1, 2],
    }


def test_targets_from_their_own_field_and_none_in_a_repeat():
    stored = {"input_ids.npy": npy(np.array([1, 2, 3])), "labels.npy": npy(np.array([-100, -100, 8]))}
    rows = [[stored, stored | {"__real__": False}]]
    batch = ws.pack_collate(labels="labels")(rows)
    assert batch["labels"].tolist() == [[-100, -100, 8, -100, -100, -100]]
    assert not {"input_ids.npy", "labels.npy"} & set(batch)
    with pytest.warns(UserWarning, match="labels, which are not used"):
        ws.pack_collate()(rows)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (sample([7, 8], y=[1]), "1 labels for 2 tokens"),
        (sample([7, 8]), "no 'y'"),
        (sample([7, 8.5], y=[1, 2]), "no list of tokens"),
        (sample([7] * 5, y=[7] * 5), "row of 5, over the capacity of 4"),
    ],
)
def test_errors_name_the_sample(bad, message):
    with pytest.raises(ws.SampleError, match=f"sample k7 .*{message}"):
        ws.pack_collate(labels="y")(PackedRows([[sample([1], y=[1])], [bad]], 4))


def test_it_needs_rows():
    with pytest.raises(TypeError, match="pack_batched"):
        ws.pack_collate()([sample([1])])


def test_flattened_it_equals_the_collator_of_transformers():
    transformers = pytest.importorskip("transformers")
    samples = [sample([1, 2, 3]), sample([4]), sample([5, 6])]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(samples)
    ours = ws.pack_collate(flatten=True)(PackedRows([samples[:2], samples[2:]], 8))
    assert set(ours) == {*theirs, "__key__"}
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs)
