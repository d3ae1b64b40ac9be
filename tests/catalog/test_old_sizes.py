"""Which field is measured, and which of an index's sizes are trusted."""

from pathlib import Path

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import encode, noise, npy, write_samples
from wds_stages import Shape
from wds_stages.catalog.tar.index import ShardIndex
from wds_stages.sizing.measure import Measure
from wds_stages.storage import arrayfile

JPEG = encode(noise(20, 30))


def as_released(url, sides, problem=None):
    """Makes the index's sizes look as the first release wrote them, with these sides."""
    meta, arrays = arrayfile.load(path := Path(f"{url}.wsidx"))
    arrays = dict(arrays)
    for name, column in meta["columns"].items():
        del column["revision"]
        arrays[f"{name} sides"] = np.array([sides], np.int32)
        arrays[f"{name} length"] = np.array([1])
        if problem:
            column["problems"], arrays[f"{name} problem"] = [problem], np.array([0], np.int32)
    ShardIndex(meta, arrays).save(path)


@pytest.mark.parametrize(("name", "trusted"), [("jpg", True), ("png", False), ("picture", False)])
def test_old_sizes_are_measured_again_only_where_a_probe_was_corrected(name, trusted, tmp_path):
    urls = write_samples(tmp_path, [{name: JPEG, "txt": b"x", "json": b"{}"}])
    ws.IndexedShards(urls).sizes()
    as_released(urls[0], (7, 7))
    assert ws.IndexedShards(urls).sizes()[0] == (Shape(7, 7) if trusted else Shape(20, 30))


def test_a_sample_that_once_failed_is_tried_again(tmp_path):
    urls = write_samples(tmp_path, [{"npz": npy(np.zeros(5))}])
    ws.IndexedShards(urls).sizes("npz")
    as_released(urls[0], (1, 1), "has nothing whose size can be told")
    assert ws.IndexedShards(urls).sizes("npz")[0].length == 5


def test_an_old_pair_from_a_function_is_not_trusted_as_a_length(tmp_path):
    urls = write_samples(tmp_path, [{"txt": b"x"}])

    def lengths():
        stage = ws.bucket_batched(ws.LengthBuckets(), budget=99, size=lambda _: 9, size_id="f")
        return ws.IndexedShards(urls).compose(stage).sizes().length.tolist()

    lengths()
    as_released(urls[0], (1, 1))
    assert lengths() == [1]
    Path(f"{urls[0]}.wsidx").unlink()
    lengths()
    as_released(urls[0], (9, 80))
    assert lengths() == [9]


@pytest.mark.parametrize(
    ("options", "fields", "plain"),
    [
        ({"prefer": "jpg"}, ["jpg", "json", "npy"], True),
        ({"prefer": "webp;jpg"}, ["jpg", "cls"], True),
        ({"prefer": "npy"}, ["npy", "txt"], True),
        ({"prefer": "image", "skip": ("mask",)}, ["jpg"], True),
        ({"prefer": "npy"}, ["npy", "thumb.jpg"], False),
        ({"prefer": "npy"}, ["npy", "thumbnail"], False),
        ({"prefer": "jpg"}, ["jpg", "png"], False),
        ({"skip": ("mask.png",)}, ["npy", "mask.png"], False),
    ],
)
def test_the_default_sizes_stand_in_only_where_they_are_the_same(options, fields, plain):
    measure = Measure(None, "picture", **options)
    assert measure.stands_for(fields) == (Measure(None, "picture") if plain else measure)
