import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import npy, write_samples
from wds_stages.cli.main import main


@pytest.fixture
def lengths(tmp_path):
    (path := tmp_path / "lengths.csv").write_text("length\n" + "6\n4\n" * 8 + "9\n" * 4)
    return str(path)


def plan(capsys, *arguments):
    assert main(["plan", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_rows_fill_and_balance(lengths, capsys, tmp_path):
    report = plan(capsys, lengths, "--pack", "10", "--rows", "2", "--ranks", "2")
    expected = {"rows": 12, "least_rows": 12, "steps": 3, "fill": 116 / 120, "balance": 1, "repeated": 0}
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert {tuple(row) for row in report["example_rows"]} == {(6, 4), (9,)}
    assert main(["plan", lengths, "--pack", "10", "--plot", str(tmp_path / "rows.png")]) == 0
    text = capsys.readouterr().out
    assert f"|{'#' * 38}{'=' * 26}|    2 samples, 100.0% full" in text and f"|{'#' * 58}......|" in text
    assert "12 of 10 (the least possible is 12)" in text and "96.67%" in text
    assert Image.open(tmp_path / "rows.png").width > 500


def test_long_samples(lengths, capsys):
    refused = plan(capsys, lengths, "--pack", "8")
    assert refused["skipped"] == 4 and '"split"' in refused["advice"][-1]
    assert plan(capsys, lengths, "--pack", "8", "--overlong", "split")["least_rows"] == 15
    cut = plan(capsys, lengths, "--max-length", "4", "--overlong", "truncate", "--budget", "16")
    assert (cut["steps"], cut["padded"]) == (5, 0)


def test_a_mix_of_shards(tmp_path, capsys):
    for name, length in (("a", 3), ("b", 5)):
        write_samples(tmp_path / name, [{"npy": npy(np.ones(length, np.int32))}] * 12, 2)
    report = plan(capsys, f"a={tmp_path}/a", f"b={tmp_path}/b", "--pack", "8", "--repeats", "2,2")
    assert (report["rows"], report["fill"], report["parts"]["a"]["passes"]) == (24, 1, 2)


def test_pictures_as_patches(tmp_path, capsys):
    (path := tmp_path / "sizes.csv").write_text("height,width\n" + "56,112\n" * 6)
    options = "--pack 100 --max-patches 64 --patch 14 --merge 2 --rule qwen2vl"
    report = plan(capsys, str(path), *options.split())
    assert (report["example_rows"], report["fill"], report["cropped"]) == ([[32] * 3] * 2, 0.96, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rows 4", "add --pack"),
        ("--pack 10 --batch-size 4", "goes by --rows"),
        ("--pack 10 --buckets length", "--buckets is not for packs"),
        ("--pack 10 --patch 14", "add --max-patches"),
        ("--pack 0", "capacity must be"),
        ("--overlong split", "needs max_length"),
    ],
)
def test_an_option_without_effect_is_refused(lengths, capsys, options, message):
    assert main(["plan", lengths, *options.split()]) == 1
    assert message in capsys.readouterr().err
