"""The odd shards and public files in ../shared, through both ways of reading."""

import json

import numpy as np
import pytest
import webdataset as wds
from PIL import Image, ImageOps

import wds_stages as ws
from tests.helpers import Collect, psnr, read_streamed, run, shared

SQUARE = ws.AspectBuckets([(64, 64)])
READERS = {
    "planned": lambda urls, **options: ws.IndexedShards(urls, shuffle=False, **options),
    "streamed": read_streamed,
}
both_readers = pytest.mark.parametrize("way", READERS)


@pytest.fixture(scope="module", params=[0, 20261225])
def cases(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    run(shared("cases/make_cases.py"), folder, "--seed", request.param, warm=True)
    expected = json.loads((folder / "expected.json").read_text())
    return {name: (case, [folder / shard for shard in case["shards"]]) for name, case in expected.items()}


def fields(sample):
    return sorted(name for name in sample if not name.startswith("__"))


@both_readers
def test_keys_and_fields(cases, way):
    for name, (case, urls) in cases.items():
        errors = Collect()
        if (name, way) == ("tar_unsorted", "streamed"):
            with pytest.raises(ws.SampleError, match=r"00000\.tar.*not adjacent.*IndexedShards"):
                list(READERS[way](urls))
            continue
        if case["damaged"]:
            with pytest.raises(ws.ShardError, match=rf"{name}/00000\.tar is (cut short|not a tar)"):
                list(READERS[way](urls))
            if not case["samples"]:
                continue
        samples = list(READERS[way](urls, handler=errors))
        assert [(s["__key__"], fields(s)) for s in samples] == [(s["key"], s["fields"]) for s in case["samples"]], name
        assert all(s["txt"].decode("utf-8-sig") == s["__key__"] for s in samples), name
        assert len(errors) == case["damaged"], name


@both_readers
@pytest.mark.parametrize("size", [None, {"height": "json.height", "width": "json.width"}], ids=["header", "json"])
def test_pictures(cases, way, size):
    for name, (case, urls) in cases.items():
        if case["damaged"] or (name, way) == ("tar_unsorted", "streamed"):
            continue
        options = {"batch_size": 1, "size": size, "transform": ws.fit_image(crop="none")}
        stage = ws.bucket_batched(SQUARE, handler=(errors := Collect()), **options)
        batches = [batch for batch in READERS[way](urls).compose(stage) if batch["__real__"][0]]
        good = [sample for sample in case["samples"] if not sample["bad"]]
        assert [batch["__key__"][0] for batch in batches] == [sample["key"] for sample in good], name
        for batch, sample in zip(batches, good):
            assert list(batch["original_size"][0]) == sample["shown"][::-1], name
            corners = np.asarray(batch["image"][0], int)[[6, 6, -7, -7], [6, -7, 6, -7]]
            assert np.abs(corners - sample["corners"]).max() <= 8, name
        bad = [sample["key"] for sample in case["samples"] if sample["bad"]]
        assert len(errors) == len(bad), name
        for key in bad:
            with pytest.raises(ws.SampleError, match=rf"{key} in .*{name}/00000\.tar"):
                list(READERS[way](urls).compose(ws.bucket_batched(SQUARE, **options)))


@both_readers
def test_public_shards_read_as_webdataset_reads_them(way, tmp_path):
    public = shared("data/public")
    before, options = sorted(public.rglob("*")), {"index_dir": tmp_path} if way == "planned" else {}
    for name, answer in json.loads((public / "answers.json").read_text()).items():
        if "samples" in answer:
            stock = wds.DataPipeline(wds.SimpleShardList(str(public / name)), wds.tarfile_to_samples())
            ours = list(READERS[way]([public / name], **options))
            assert len(ours) == answer["samples"]
            assert ours == list(stock)
    assert sorted(public.rglob("*")) == before


def test_public_exif_pictures():
    public = shared("data/public")
    for name, answer in json.loads((public / "answers.json").read_text()).items():
        if "orientation" in answer:
            shape = ws.Shape(answer["height"] // 6, answer["width"] // 6)
            stage = ws.bucket_batched(
                ws.AspectBuckets([(200, 300), (300, 200)]), batch_size=1, transform=ws.fit_image()
            )
            (batch,) = stage([{"jpg": (public / name).read_bytes()}])
            assert (batch["__shape__"], batch["original_size"]) == (shape, [(answer["height"], answer["width"])])
            assert (
                psnr(batch["image"][0], ImageOps.exif_transpose(Image.open(public / name)).resize(shape.hw[::-1])) > 33
            )
