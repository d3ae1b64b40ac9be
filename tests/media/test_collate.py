import copy

import numpy as np
import pytest
import torch
from PIL import Image

import wds_stages as ws
from tests.helpers import npy
from wds_stages.media.image.resize import copy_planes

IMAGE = Image.new("RGB", (2, 2))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2], torch.int64),
        ([1.5, 2], torch.float64),
        ([True, False], torch.bool),
        ([np.float32(1), np.float32(2)], torch.float32),
        ([np.ones((2, 3), np.uint8), np.zeros((2, 3), np.uint8)], torch.uint8),
        ([np.arange(3, dtype=">i4")[::-1], np.frombuffer(bytes(12), np.int32)], torch.int32),
        ([torch.ones(2), torch.zeros(2, dtype=torch.float64)], torch.float64),
    ],
)
def test_what_stacks(values, dtype):
    stacked = ws.dict_collate([{"a": {"x": value}} for value in values])["a"]["x"]
    assert (stacked.dtype, stacked.tolist()) == (dtype, [np.asarray(value).tolist() for value in values])


@pytest.mark.parametrize(
    "values",
    [
        [IMAGE, IMAGE],
        [[IMAGE, IMAGE], [IMAGE, IMAGE]],
        ["a", "b"],
        [b"a", b"b"],
        [None, None],
        [1, None],
        [2**63, 1],
        [[1, 2], [3, 4]],
        [(1, 2), (3, 4)],
        [np.zeros(2), np.zeros(3)],
        [np.array(["a"]), np.array(["b"])],
        [{"x": 1}, None],
    ],
)
def test_what_stays_a_list(values):
    column = ws.dict_collate([{"x": value} for value in values])["x"]
    assert type(column) is list
    assert [id(value) for value in column] == [id(value) for value in values]


def test_missing_keys_keep_tuples_and_untouched_input():
    samples = [{"a": 1, "json": {"id": 1, "n": 1}}, {"b": "x", "a": 2, "json": {"id": 2, "n": 2}}]
    before = copy.deepcopy(samples)
    batch = ws.dict_collate(samples, keep=["a", "json.id"])
    assert (batch["a"], batch["b"], batch["json"]["id"], batch["json"]["n"].tolist()) == (
        [1, 2],
        [None, "x"],
        [1, 2],
        [1, 2],
    )
    assert samples == before
    images, labels = ws.dict_collate([(IMAGE, 0), (IMAGE, 1)])
    assert (images, labels.tolist()) == ([IMAGE, IMAGE], [0, 1])


@pytest.mark.parametrize(("value", "kind"), [(255, torch.uint8), (256, torch.int64), (-100, torch.int64)])
def test_padding_widens_a_type_that_cannot_hold_its_value(value, kind):
    batch = ws.dict_collate_and_pad("ids", max_length=2, value=value)([{"ids": np.array([7], np.uint8)}])
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[7, value]], kind)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda v: npy(np.array(v, np.uint16))])
def test_padding(form):
    samples = [{"ids": form([1, 2, 3]), "n": 0}, {"ids": form([4]), "n": 1}]
    batch = ws.dict_collate_and_pad(["ids"], pad_multiple=2, value=-1)(samples)
    assert batch["ids"].tolist() == [[1, 2, 3, -1], [4, -1, -1, -1]]
    assert batch["ids_mask"].tolist() == [[True, True, True, False], [True, False, False, False]]
    assert (batch["ids_length"].tolist(), batch["n"].tolist()) == ([3, 1], [0, 1])
    assert ws.dict_collate_and_pad("ids", max_length=5)(samples)["ids"].shape == (2, 5)
    cut = ws.dict_collate_and_pad("ids", max_length=2, truncate=True)(samples)
    assert (cut["ids"].tolist(), cut["ids_length"].tolist()) == ([[1, 2], [4, 0]], [2, 1])


def test_padding_another_axis_an_empty_list_and_tuples():
    batch = ws.dict_collate_and_pad("x", axis=-1)([{"x": torch.ones(4, 3)}, {"x": torch.ones(4, 1)}])
    assert (batch["x"].shape, batch["x"].sum((1, 2)).tolist(), batch["x_mask"].shape) == ((2, 4, 3), [12, 4], (2, 3))
    assert ws.dict_collate_and_pad("x")([{"x": []}, {"x": [1]}])["x"].dtype == torch.int64
    ids, labels, _, lengths = ws.dict_collate_and_pad(0)([([1, 2], "a"), ([3], "b")])
    assert (ids.tolist(), labels, lengths.tolist()) == ([[1, 2], [3, 0]], ["a", "b"], [2, 1])


@pytest.mark.parametrize(
    ("value", "message"), [([1] * 9, "truncate=True"), (None, "no 'x'"), ("text", "decode"), ([[1, 2]], "axis")]
)
def test_padding_errors_name_the_sample(value, message):
    with pytest.raises(ws.SampleError, match=f"sample k .*{message}"):
        ws.dict_collate_and_pad("x", max_length=4)([{"x": [1]}, {"__key__": "k", "x": value}])


@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_padding_on_the_left_with_a_type_for_each_key(form):
    samples = [{"ids": form([1, 2, 3]), "x": form([[0.5, 1.5]] * 2)}, {"ids": form([4]), "x": form([[2.5, 3.5]])}]
    types = {"ids": np.int16, "x": torch.bfloat16}
    batch = ws.dict_collate_and_pad(["ids", "x"], padding_side="left", value={"ids": 9}, dtype=types)(samples)
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[1, 2, 3], [9, 9, 4]], torch.int16)
    assert (batch["x"][1].tolist(), batch["x"].dtype) == ([[0, 0], [2.5, 3.5]], torch.bfloat16)
    assert batch["ids_mask"].tolist() == [[True, True, True], [False, False, True]]


@pytest.mark.parametrize("values", [[1, 70_000], [1.5], [float("nan")]])
def test_a_type_that_would_change_the_numbers_is_refused(values):
    with pytest.raises(ws.SampleError, match=r"sample k .* cannot hold"):
        ws.dict_collate_and_pad("ids", dtype=torch.int16)([{"ids": [1]}, {"__key__": "k", "ids": values}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": {"lables": -100}}, "'lables', which is not among the keys"),
        ({"dtype": {"id": "int32"}}, "'id', which is not among the keys"),
        ({"value": -100, "dtype": torch.uint8}, "cannot hold the padding value"),
        ({"padding_side": "front"}, "'right', 'left'"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ws.dict_collate_and_pad(["ids", "labels"], **options)


def test_a_padding_value_with_a_fraction_is_kept():
    assert ws.dict_collate_and_pad("x", value=0.5)([{"x": [1, 2]}, {"x": [3]}])["x"].tolist() == [[1, 2], [3, 0.5]]


def test_a_key_finds_its_file_and_reaches_inside_a_dict():
    text = torch.ones(2, 3, dtype=torch.bfloat16)
    samples = [{"ids.npy": npy(np.arange(n)), "npz": {"text": text[:n], "n": n}} for n in (2, 1)]
    batch = ws.dict_collate_and_pad(["ids", "npz.text"])(samples)
    assert (sorted(batch), batch["ids"].tolist()) == (["ids", "ids_length", "ids_mask", "npz"], [[0, 1], [0, 0]])
    inner = batch["npz"]
    assert (inner["text"].dtype, inner["text"].sum((1, 2)).tolist()) == (torch.bfloat16, [6, 3])
    assert (inner["text_length"].tolist(), inner["n"].tolist(), len(samples[1]["npz"]["text"])) == ([2, 1], [2, 1], 1)


class InWorker(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield ws.dict_collate([torch.zeros(3, 128, 128, dtype=torch.uint8)] * 2).is_shared()


def test_a_worker_collates_straight_into_shared_memory():
    assert list(torch.utils.data.DataLoader(InWorker(), batch_size=None, num_workers=1)) == [True]


@pytest.mark.parametrize(
    "rows", [slice(None), slice(1, 2), slice(3, None), slice(None, None, -1), slice(None, None, 2)]
)
@pytest.mark.parametrize("columns", [slice(None), slice(3, 4), slice(5, None), slice(None, None, -1)])
def test_views_of_four_byte_pixels_are_copied_to_planes(rows, columns):
    pixels = np.random.default_rng(0).integers(256, size=(5, 37, 4), dtype=np.uint8)
    picture = pixels[rows, columns, :3].transpose(2, 0, 1)
    copy_planes(out := np.zeros(picture.shape, np.uint8), picture)
    assert np.array_equal(out, picture)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_an_image_with_no_boxes(form):
    collate, boxes = ws.dict_collate_and_pad("boxes", value=-1), [[1, 2, 3, 4], [5, 6, 7, 8]]
    batch = collate([{"boxes": form(each)} for each in ([], boxes, [])])
    assert (batch["boxes"].tolist(), batch["boxes"].dtype) == ([[[-1] * 4] * 2, boxes, [[-1] * 4] * 2], torch.int64)
    assert batch["boxes_mask"].sum(1).tolist() == batch["boxes_length"].tolist() == [0, 2, 0]
    assert collate([{"boxes": form([])}, {"boxes": np.zeros((0, 4))}])["boxes"].shape == (2, 0, 4)
    assert collate([{"boxes": form([])}])["boxes_mask"].shape == (1, 0)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("axis", [(1, 2), [-2, -1]])
def test_images_are_padded_to_the_largest_beside_their_boxes(side, axis):
    images = [torch.rand(3, 5, 2), np.random.default_rng(0).random((3, 3, 7), np.float32)]
    samples = [{"image": image, "boxes": [[0, 0, 1, 1]] * n} for n, image in enumerate(images)]
    options = {"axis": {"image": axis}, "value": {"image": -1}, "pad_multiple": 2, "padding_side": side}
    batch = (collate := ws.dict_collate_and_pad(["image", "boxes"], **options))(samples)
    assert (batch["image"].shape, batch["image_mask"].shape, batch["boxes"].shape) == (
        (2, 3, 6, 8),
        (2, 6, 8),
        (2, 2, 4),
    )
    assert batch["image_length"].tolist() == [[5, 2], [3, 7]]
    for image, padded, mask in zip(images, batch["image"], batch["image_mask"]):
        assert padded[:, mask].tolist() == image.reshape(3, -1).tolist() and (padded[:, ~mask] == -1).all()
        assert mask[0, 0] if side == "right" else mask[-1, -1]
    assert (collate.needs.padded, collate.needs.axis) == (("boxes",), 0)


def test_several_axes_leave_the_plan_alone_and_keep_to_max_length():
    samples = [{"ids": [1] * n, "x": np.ones((n, 9 - n, 2))} for n in (2, 3, 4)]
    collate = ws.dict_collate_and_pad("x", axis=(0, 1), max_length=6, truncate=True)
    (batch,) = ws.bucket_batched(ws.LengthBuckets(), size="ids", budget=12, collate=collate)(samples)
    assert batch["x"].shape == (3, 6, 6, 2) and sorted(batch["x_length"].tolist()) == [[2, 6], [3, 6], [4, 5]]


def test_axes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match='output="tensor"'):
        ws.dict_collate_and_pad("x", axis=(1, 2))([{"x": IMAGE}])
    with pytest.raises(ValueError, match=r"no array with the axes \(1, -1\)"):
        ws.dict_collate_and_pad("x", axis=(1, -1))([{"x": np.ones((2, 2))}])
    for axis in ((1, 1), (), {"x": 1}):
        with pytest.raises(ValueError, match="axis"):
            ws.dict_collate_and_pad(["x", "y"], axis=axis)


@pytest.mark.parametrize("side", ["right", "left"])
def test_long_rows_are_padded_as_short_ones_are(side):
    rows = [torch.rand(length) + 1 for length in (20_000, 0, 17)]
    batch = ws.dict_collate_and_pad("x", padding_side=side, value=-1)([{"x": row} for row in rows])
    assert batch["x"][batch["x_mask"]].equal(torch.cat(rows)) and (batch["x"][~batch["x_mask"]] == -1).all()
    assert batch["x_mask"][2, 0 if side == "right" else -1]


@pytest.mark.parametrize(("name", "unlearnt", "learnt"), [("labels", -100, 7), ("completion_mask", 0, 1)])
def test_truncation_that_leaves_no_label_is_refused(name, unlearnt, learnt):
    collate = ws.dict_collate_and_pad(name, max_length=4, truncate=True)
    assert collate([{name: [unlearnt] * 3 + [learnt] * 3}])[name].shape == (1, 4)
    with pytest.raises(ws.SampleError, match="no label left"):
        collate([{name: [unlearnt] * 4 + [learnt] * 2}])
