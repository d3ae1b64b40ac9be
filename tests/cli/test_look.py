"""`wds-stages index`, `plan` and `preview`."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wds_stages as ws
from tests.helpers import BUCKETS, image_samples, image_stage, shared, write_samples
from wds_stages.catalog.tar import index_store
from wds_stages.cli.main import main
from wds_stages.cli.sizes_csv import read_sizes
from wds_stages.media.image.decode import Picture


@pytest.fixture
def plan(capsys):
    def plan(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_index_builds_what_a_run_needs_and_reports_damage(tmp_path, capsys, monkeypatch):
    urls = write_samples(tmp_path, image_samples(12), 3)
    assert main(["index", str(tmp_path), "--field=score", "--size=jpg", "--workers=2"]) == 0
    assert "12 samples in 3 shards" in capsys.readouterr().out
    Path(urls[2]).write_bytes(b"<html>")
    assert main(["index", *urls]) == 1
    assert "part-002.tar is not a tar" in capsys.readouterr().err
    monkeypatch.setattr(index_store, "add_column", None)
    shards = ws.IndexedShards(urls[:2]).where(lambda row: row.score < 5, fields=["score"])
    assert len(shards.compose(image_stage(1, size="jpg"))) == 5


def test_the_report_is_what_a_run_then_does(plan, shards, tmp_path, monkeypatch):
    BUCKETS.save(tmp_path / "b.json")
    with monkeypatch.context() as patch:
        patch.setattr(Picture, "__init__", lambda *_: pytest.fail("the dry run decoded an image"))
        report = plan(
            *shards, "--buckets", tmp_path / "b.json", "--batch-size=4", "--ranks=3", "--workers=2", "--remainder=pad"
        )
    stage = image_stage(remainder="pad")
    assert report == ws.plan_report(ws.IndexedShards(shards), stage, world_size=3, num_workers=2).as_dict()
    batches = [b for rank in range(3) for b in ws.IndexedShards(shards, rank=rank, world_size=3).compose(stage)]
    real = [(size, b["__shape__"]) for b in batches for size, mark in zip(b["original_size"], b["__real__"]) if mark]
    ratios = np.array([height / width * shape.width / shape.height for (height, width), shape in real])
    streamed = ws.epoch_length(86, stage, num_workers=2, world_size=3, sizes=ws.IndexedShards(shards).sizes())
    assert (report["steps"], report["with_epoch"], report["upscaled"]) == (len(batches) / 3, streamed.per_worker, 0)
    assert report["cropped"] == pytest.approx(np.mean(1 - np.minimum(ratios, 1 / ratios)))
    assert report["repeated"] == pytest.approx(4 * len(batches) / 86 - 1)
    assert sum(row["samples"] for row in report["buckets"]) == 86


def test_real_tables_and_advice(plan, tmp_path):
    coco, speech, video = (shared(f"data/sizes/{n}.csv.gz") for n in ("image_coco", "speech_ami", "video_msasl"))
    report = plan(coco, "--buckets=sdxl", "--ranks=256", "--sync=shape", "--plot", tmp_path / "a.png")
    assert (report["steps"], round(report["cropped"], 4)) == (56, 0.0272)
    assert "upscaled" in report["advice"][0] and 'sync="cost"' in report["advice"][1]
    assert "cropped" in plan(coco, "--buckets=256x256")["advice"][0]
    assert (
        plan(coco, "--buckets=fit:8", "--area=384x384", "--step=32", "--save-buckets", tmp_path / "b.json")["advice"]
        == []
    )
    assert len(ws.load_buckets(tmp_path / "b.json").shapes) == 8
    report = plan(speech, "--budget=200", "--ranks=8", "--plot", tmp_path / "b.png")
    assert (round(report["padded"], 2), report["advice"]) == (0.03, [])
    assert "over the budget" in plan(speech, "--budget=50", "--buckets=length:5,20")["advice"][-1]
    assert plan(video, "--batch-size=1", "--ranks=64")["balance"] < 1.03
    assert all(len(Image.open(tmp_path / name).getcolors(1 << 20)) > 50 for name in ("a.png", "b.png"))


def test_preview_draws_real_batches(shards, tmp_path, capsys):
    assert main(["preview", *shards, "--area=64x64", "--step=16", "--batches=3", "-o", str(tmp_path / "p.png")]) == 0
    assert "saved 3 batches" in capsys.readouterr().out
    assert len(Image.open(tmp_path / "p.png").getcolors(1 << 24)) > 10_000


@pytest.mark.parametrize("arguments", [["plan", "none.csv"], ["plan", "none-*.tar"], ["write", "none", "s-%d.tar"]])
def test_errors_are_one_line(arguments, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("wds-stages: ") and "none" in line


@pytest.mark.parametrize(
    "data",
    [
        b"width,height\n1200,30\n40,50",
        gzip.compress(b"width,height\n1200,30\n40,50\n"),
        "Sizes of my data\r\n\r\nname;Height (px); W \r\na;30;1.200\r\n;;\r\nb;50.0;40\r\n".encode("utf-16"),
        b'\xef\xbb\xbf"width"\t"height"\n"1,200"\t30\nwidth\theight\n40\t50\n',
    ],
    ids=["plain", "gzip", "spreadsheet", "joined"],
)
def test_csv_as_people_save_it(data, tmp_path):
    (tmp_path / "s.csv").write_bytes(data)
    assert list(read_sizes(tmp_path / "s.csv")) == [(30, 1200, 1), (50, 40, 1)]


def test_csv_with_stray_quotes_and_leading_zeros(tmp_path):
    (tmp_path / "s.tsv").write_text('sentence\tduration\n"Go\t01.5\non\t2\nnow"\t003\n')
    assert read_sizes(tmp_path / "s.tsv").length.tolist() == [1.5, 2, 3]


def test_csv_with_decimal_commas(tmp_path):
    (tmp_path / "s.csv").write_bytes(b"duration\n1,5\n2,125\n1.200,5\n")
    assert read_sizes(tmp_path / "s.csv").length.tolist() == [1.5, 2.125, 1200.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("640,480\n", "needs a header"),
        ("width,height\n4,5\n4,\n", "line 3: height is ''"),
        ("duration\n1\nn/a\n", "line 3: duration is 'n/a'"),
        ("length\n1,200\n", "thousands or decimals"),
        ("width,height\n1,200,300\n", "more cells"),
        ("width,height\n", "no rows"),
        ("name,duration\na,1\nTotal,1\n", "line 3, is a 'Total' row"),
    ],
)
def test_csv_that_cannot_be_read_says_where(text, message, tmp_path):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_sizes(tmp_path / "s.csv")
