"""The options of `plan` that choose buckets or a schedule."""

import json

import numpy as np
import pytest

import wds_stages as ws
from wds_stages.cli.main import main

AREAS = [256**2, 128**2]


@pytest.fixture
def sizes(tmp_path):
    (path := tmp_path / "sizes.csv").write_text("height,width,frames\n" + "300,500,20\n" * 100)
    return str(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            "--area 256x256 128x128 --pick random --tier-weights 3 1 --no-upscale",
            ws.AspectBuckets.for_area(AREAS, pick="random", weights=[3, 1], upscale=False),
        ),
        (
            "--area 256x256 128x128 --pick random --tier-weights 0.2,0.8",
            ws.AspectBuckets.for_area(AREAS, pick="random", weights=[0.2, 0.8]),
        ),
        ("--area 256x256 128x128 --pick all", ws.AspectBuckets.for_area(AREAS, pick="all")),
        ("--fps 8", ws.VideoBuckets(fps=8)),
        ("--buckets video:fixed --fps 8", ws.VideoBuckets.preset("fixed", fps=8)),
        ("--buckets exact:CTHW", ws.ExactBuckets("CTHW")),
    ],
)
def test_options_give_the_buckets_of_those_arguments(sizes, tmp_path, options, expected):
    assert main(["plan", sizes, "--save-buckets", str(tmp_path / "b.json"), *options.split()]) == 0
    assert ws.load_buckets(tmp_path / "b.json") == expected


@pytest.mark.parametrize(
    ("schedule", "rows"),
    [
        ("fixed", [(1, 4, 25)]),
        ("multiscale:64 --divisor 16", [(32, 16, 3), (48, 7, 3), (64, 4, 4), (80, 2, 4), (96, 1, 4)]),
        ("progressive:32,64,6,2", [(32, 16, 3), (64, 4, 13)]),
    ],
)
def test_a_schedule_takes_the_place_of_buckets(sizes, capsys, schedule, rows):
    assert main(["plan", sizes, "--json", "--batch-size", "4", "--schedule", *schedule.split()]) == 0
    found = json.loads(capsys.readouterr().out)["buckets"]
    assert [(row["shape"]["height"], row["batch_size"]) for row in found] == [row[:2] for row in rows]
    assert [row["batches"] for row in found] == pytest.approx([row[2] for row in rows], abs=1)
    assert sum(row["samples"] for row in found) == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--buckets sdxl --pick all", "--pick is for --buckets aspect"),
        ("--no-upscale --fps 8", "--fps is for --buckets video"),
        ("--buckets exactly", "--buckets must be"),
        ("--schedule progressive:32,64", "FIRST,LAST,STEPS"),
        ("--schedule fixed --budget 9", "--budget is for buckets"),
    ],
)
def test_options_that_do_not_go_together(sizes, capsys, options, message):
    assert main(["plan", sizes, *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_latents_under_the_wrong_options_get_a_few_lines_of_advice(tmp_path, capsys):
    ws.write_shards([{"npy": np.zeros((4, 6, 10))}] * 50, tmp_path / "%d.tar")
    assert main(["plan", str(tmp_path)]) == 0
    assert "pass --buckets exact" in capsys.readouterr().err
    assert main(["plan", str(tmp_path), "--buckets", "exact:CTHW"]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 22 and "not listed" in lines[20] and "(4, 6, 10)" in lines[21]
