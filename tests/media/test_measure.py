import json

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import wds_stages as ws
from tests.helpers import encode, noise, npy, real_keys, streamed, write_samples
from wds_stages import Shape

JPEG = encode(noise(20, 30))
PATHS = {"height": "json.h", "width": "json.w"}


class Exact:
    shapes = ()

    def __init__(self, measures):
        self.measures = measures

    def assign(self, size, rng=None):
        return size


def measured(sample, measures, **options):
    return next(ws.bucket_batched(Exact(measures), batch_size=1, collate=lambda _: {}, **options)([sample]))[
        "__shape__"
    ]


@pytest.mark.parametrize(
    ("sample", "size"),
    [
        ({"jpg": JPEG, "txt": b"BMW", "tokens": [1, 2], "npy": npy(np.zeros((2, 2)))}, None),
        ({"renamed": JPEG}, None),
        ({"jpg": JPEG, "png": b""}, "webp;jpg"),
        ({"left.jpg": JPEG, "right.jpg": b""}, "left.jpg"),
        ({"image": Image.new("L", (30, 20))}, None),
        ({"jpg": noise(20, 30)}, None),
        ({"x": torch.zeros(3, 20, 30), "y": torch.zeros(5)}, None),
        ({"latent.npy": npy(np.zeros((16, 20, 30)))}, None),
        ((JPEG, 3), None),
        ((b"", JPEG), 1),
        (JPEG, None),
        ({"json": b'\xef\xbb\xbf{"h": 20.0, "w": 30}'}, PATHS),
        ({"json": {"h": "20", "w": "30"}}, PATHS),
        ({"json": {"size": [20, 30]}}, {"height": "json.size.0", "width": "json.size.1"}),
        *[({"jpg": JPEG, "json": json.dumps({"h": h, "w": 7}).encode()}, PATHS) for h in (None, "9", 0, True, [])],
        ({"jpg": JPEG, "json": b"{broken"}, PATHS),
        ({"jpg": JPEG}, PATHS),
        ({}, lambda _: (20, 30)),
    ],
    ids=lambda _: "",
)
def test_picture_sizes(sample, size):
    assert measured(sample, "picture", size=size) == Shape(20, 30)


@pytest.mark.parametrize(
    ("sample", "size"),
    [
        ({"tokens": [1] * 5, "jpg": JPEG, "label": 3}, None),
        ({"npy": npy(np.zeros((5, 80)))}, None),
        ({"features": torch.zeros(5, 80, 3)}, None),
        ({"ids.json": b"[1, 2, 3, 4, 5]"}, None),
        ([1, 2, 3, 4, 5], None),
        ({"txt": "héllo".encode()}, "txt"),
        ({"json": {"ids": [0] * 5}}, "json.ids"),
        ({"meta.json": b'{"n": {"tokens": 5}}'}, "meta.json.n.tokens"),
        ({"n": np.int64(5)}, lambda sample: sample["n"]),
    ],
    ids=lambda _: "",
)
def test_lengths(sample, size):
    shape = measured(sample, "length", size=size)
    assert (shape, type(shape.length)) == (Shape(length=5), int)


def test_the_transform_says_which_of_several_fields_counts():
    sample = {"mask.png": encode(noise(4, 4), "PNG"), "jpg": JPEG}
    for transform in (ws.fit_image("jpg"), ws.fit_image(together={"mask.png": "nearest"})):
        assert measured(sample, "picture", transform=transform) == Shape(20, 30)


@pytest.mark.parametrize(
    ("sample", "measures", "size", "message"),
    [
        ({"jpg": JPEG, "png": JPEG}, "picture", None, "several media fields.*size='jpg'"),
        ({"txt": b""}, "picture", None, r"no image or video field, only \['txt'\]"),
        ({"png": JPEG}, "picture", "jpg", "no field 'jpg'"),
        ({"jpg": JPEG}, "length", "jpg", "no length"),
        ({"json": b"{}"}, "length", "json.duration", "no size at json.duration"),
        ({"tokens": []}, "length", "tokens", "not above zero"),
        ({}, "length", lambda s: s["n"], "KeyError"),
        ({}, "length", lambda s: "7", "return a Shape"),
    ],
    ids=lambda _: "",
)
def test_what_cannot_be_measured_is_explained(sample, measures, size, message):
    with pytest.raises(ws.SampleError, match=rf"sample k in s\.tar .*{message}"):
        measured({"__key__": "k", "__url__": "s.tar", **sample}, measures, size=size)


def test_json_that_understates_a_token_count_is_caught():
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=8, size=ws.Count("json.length", fields=["npy"]))
    with pytest.raises(ws.SampleError, match="length 9, but its size left room for 4"):
        list(stage([{"npy": npy(np.zeros(9)), "json": {"length": 4}}]))


@pytest.mark.parametrize("given", [(44, 80), np.zeros((44, 80)).shape, torch.Size([44, 80]), Shape(44), {"height": 44}])
def test_a_size_without_a_length_is_refused_where_lengths_count(given):
    with pytest.raises(ws.SampleError, match=r"no length.*Shape\(length=\.\.\.\)"):
        measured({}, "length", size=lambda _: given)


@pytest.mark.parametrize("given", [Shape(width=80, length=44), Shape(width=80), Shape(9, 80, 1), Shape(length=1)])
def test_a_whole_shape_keeps_its_width_where_lengths_count(given):
    assert measured({}, "length", size=lambda _: given) == given


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(("start", "end"), [('{"a":', "}"), ("[0,", "]")])
def test_json_nested_600_deep_goes_to_the_handler(start, end, planned, workers, tmp_path):
    documents = [start * depth + "1" + end * depth for depth in (3, 600, 150)]
    urls = write_samples(tmp_path, [{"npy": npy(np.zeros(4)), "json": f'{{"x":{d}}}'.encode()} for d in documents])
    source = ws.IndexedShards(urls) if planned else streamed(urls)

    def read(**options):
        stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=3, size="npy", **options)
        return list(ws.WebLoader(source.decode().compose(stage), num_workers=workers))

    assert sorted(real_keys(read(handler=wds.ignore_and_continue))) == ["0000", "0002"]
    if not workers:
        with pytest.raises(ws.SampleError, match=r"0001.*nested.*set_limits\(nesting"):
            read()


def test_planned_sizes_are_of_the_field_that_the_transform_takes(tmp_path):
    sample = {"npy": npy(noise(20, 60)), "thumb.jpg": encode(noise(30, 10))}
    urls = write_samples(tmp_path, [sample])
    ws.IndexedShards(urls).sizes()
    stage = ws.bucket_batched(ws.AspectBuckets([(8, 24), (24, 8)]), batch_size=1, transform=ws.fit_image("npy"))
    for source in (ws.IndexedShards(urls), streamed(urls)):
        assert [batch["__shape__"] for batch in source.compose(stage)] == [Shape(8, 24)]
