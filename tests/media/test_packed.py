import json
import pickle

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
    assert ws.pack_collate(labels="input_ids")(rows)["labels"].tolist() == [[-100, 2, 3, -100, -100, -100]]


FORMS = {
    "lists": lambda fields: fields,
    "npy": lambda fields: {f"{name}.npy": npy(np.array(value, np.int16)) for name, value in fields.items()},
    "tensors": lambda fields: {name: torch.tensor(value) for name, value in fields.items()},
    "npz": lambda fields: {"npz": {name: np.array(value) for name, value in fields.items()}},
    "json": lambda fields: {"input_ids": fields["input_ids"], "json": json.dumps(fields).encode()},
}
X = -100
# What is stored beside the tokens 1 to 5, and the tokens, labels and positions that come of it.
STORED = [
    ({"labels": [X, X, 3, 4, 9]}, [1, 2, 3, 4, 5], [X, X, 3, 4, 9], [0, 1, 2, 3, 4]),
    ({"assistant_masks": [0, 0, 1, 0, 1]}, [1, 2, 3, 4, 5], [X, X, 3, X, 5], [0, 1, 2, 3, 4]),
    (
        {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 1, 0]},
        *([1, 2, 3, 4, 5], [X, X, 3, 4, X], [0, 1, 2, 3, 4]),
    ),
    ({"attention_mask": [1, 1, 1, 0, 0], "labels": [1, 2, 3, 4, 5]}, [1, 2, 3], [X, 2, 3], [0, 1, 2]),
    ({"attention_mask": [0, 0, 1, 1, 1], "position_ids": [1, 1, 0, 1, 2]}, [3, 4, 5], [X, 4, 5], [0, 1, 2]),
    ({"attention_mask": [1, 1, 2, 2, 0]}, [1, 2, 3, 4], [X, 2, X, 4], [0, 1, 0, 1]),
    ({"position_ids": [7, 8, 0, 1, 2]}, [1, 2, 3, 4, 5], [X, 2, X, 4, 5], [0, 1, 0, 1, 2]),
    ({"seq_lengths": [3, 2]}, [1, 2, 3, 4, 5], [X, 2, 3, X, 5], [0, 1, 2, 0, 1]),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("stored", "tokens", "labels", "positions"), STORED)
def test_what_is_stored_beside_the_tokens_is_honoured_also_next_to_a_plain_sample(
    form, stored, tokens, labels, positions
):
    own, plain = FORMS[form]({"input_ids": [1, 2, 3, 4, 5], **stored}), FORMS[form]({"input_ids": [7, 8]})
    collate = ws.pack_collate("npz.input_ids" if form == "npz" else "input_ids", flatten=True)
    batch = collate([[plain, own, plain]])
    assert batch["input_ids"].tolist() == [[7, 8, *tokens, 7, 8]]
    assert batch["labels"].tolist() == [[X, 8, *labels, X, 8]]
    assert batch["position_ids"].tolist() == [[0, 1, *positions, 0, 1]]
    assert batch["seq_idx"].tolist() == [[0, 0, *[1] * len(tokens), 2, 2]]
    assert batch["cu_seq_lens_q"][:-1].tolist() == (batch["position_ids"][0] == 0).nonzero()[:, 0].tolist()
    assert "attention_mask" not in batch
    assert collate([[own], [own]])["labels"].tolist() == [labels * 2]


@pytest.mark.parametrize(("name", "mask"), [("completion_mask", [0, 0, 1]), ("learn", [False, False, True])])
def test_a_mask_that_is_named_as_the_labels_is_no_target(name, mask):
    assert ws.pack_collate(labels=name)([[sample([5, 6, 7], **{name: mask})]])["labels"].tolist() == [[X, X, 7]]


def test_tags_in_json_are_no_labels():
    rows = [[sample([5, 6], json=b'{"labels": ["news"], "label": 3}'), sample([7], json=b"labels, not JSON")]]
    assert ws.pack_collate()(rows)["labels"].tolist() == [[X, 6, X]]


def test_images_are_joined_in_the_order_of_their_tokens_and_other_fields_are_packed():
    def images(*values):
        return npy(np.array(values, np.float16)[:, None].repeat(2, 1))

    rows = [
        [sample([1, 2], **{"pixel_values.npy": images(1, 2), "weight": [0.5, 1.5]}), sample([3], pixel_values=[])],
        [sample([4, 5], pixel_values=torch.full((1, 2), 3.0).half(), mm_token_type_ids=[0, 1], fps=2.5)],
    ]
    collate = ws.pack_collate(concat=["pixel_values", "fps", "video_grid_thw"], per_token=["weight"])
    batch = pickle.loads(pickle.dumps(collate))(rows)
    assert (batch["pixel_values"].tolist(), batch["pixel_values"].dtype) == ([[1, 1], [2, 2], [3, 3]], torch.float16)
    assert batch["weight"].tolist() == [[0.5, 1.5, 0], [0, 0, 0]] and batch["fps"].tolist() == [2.5]
    assert batch["mm_token_type_ids"].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert not {"video_grid_thw", "pixel_values.npy"} & set(batch)
    text = collate([[sample([3], pixel_values=[])]])
    assert "pixel_values" not in text and text["weight"].tolist() == [[0]]
    with pytest.raises(ws.SampleError, match=r"k6 has a 'pixel_values' of shape \(1, 3\)"):
        collate([*rows, [sample([6], pixel_values=np.ones((1, 3)))]])
    with pytest.raises(ws.SampleError, match="k6 has 2 weight for 1 tokens"):
        collate([*rows, [sample([6], weight=[1, 2])]])


@pytest.mark.parametrize("options", [{"concat": [1]}, {"per_token": ["labels"]}, {"concat": "a", "per_token": "a"}])
def test_bad_fields_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match="concat"):
        ws.pack_collate(**options)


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
