import gzip
import json
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import (
    all_keys,
    encode,
    image_samples,
    image_stage,
    noise,
    npy,
    real_keys,
    run,
    shared,
    tar_bytes,
    write_samples,
)
from tests.servers import http_server
from wds_stages.catalog.tar.index import ShardIndex
from wds_stages.cli.main import main
from wds_stages.storage import arrayfile

CUT = encode(noise(64, 64))[:2000]  # its header is whole, so that only decoding tells


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Gives the exit code, what was printed, and the table's rows."""
    monkeypatch.chdir(tmp_path)

    def check(*arguments):
        (table := Path("bad-samples.jsonl")).unlink(missing_ok=True)
        code = main(["check", *map(str, arguments)])
        rows = [json.loads(line) for line in table.read_text().splitlines()] if table.exists() else None
        return code, capsys.readouterr().out, rows

    return check


def left_by_the_recipe(output, urls):
    names = {"shards": ws.IndexedShards(urls), "json": json}
    exec(textwrap.dedent(output.partition("to leave them out:\n")[2]), names)
    return list(ws.WebLoader(names["shards"].decode().compose(image_stage())))


def test_sound_shards_pass_and_leave_no_table(check, shards):
    assert check(*shards) == (0, "checked 86 samples in 6 shards: 0 bad\n", None)


@pytest.mark.filterwarnings("error:table")
def test_the_table_of_sound_shards_joins_and_leaves_all_in(check, shards):
    assert check(*shards, "-o", "bad.jsonl")[0] == 0
    kept = ws.IndexedShards(shards).join("bad.jsonl", missing="none").where("bad_reason IS NULL")
    assert sorted(sample["__key__"] for sample in kept) == all_keys(86)


@pytest.mark.parametrize("workers", [1, 2])
def test_each_kind_of_fault_is_listed_and_the_printed_recipe_leaves_them_out(check, workers):
    samples = image_samples(40)
    for row, field, data in [(3, "jpg", CUT), (9, "jpg", b"<html>"), (17, "json", b"{"), (21, "cls", b"cat")]:
        samples[row][field] = data
    del samples[38]["jpg"]
    urls = write_samples("shards", samples, 2)
    code, output, rows = check("shards", "--workers", workers, "--size", "jpg")
    bad = ["0003", "0009", "0017", "0021", "0038"]
    assert (code, [row["key"] for row in rows]) == (1, bad)
    assert [Path(row["bad_shard"]).name for row in rows] == ["part-000.tar"] * 3 + ["part-001.tar"] * 2
    assert "sample 0009 in" in output and "web page" in output and ".join(" in output
    assert sorted(real_keys(left_by_the_recipe(output, urls)) + bad) == all_keys(40)


def test_samples_with_no_image_or_with_two_are_sound(check):
    samples = image_samples(9)
    samples[2], samples[5]["mask.png"] = {"txt": b"text alone"}, encode(noise(4, 4), "PNG")
    assert check(*write_samples("shards", samples)) == (0, "checked 9 samples in 1 shards: 0 bad\n", None)
    samples[5]["mask.png"] = samples[5]["mask.png"][:-30]
    assert [row["key"] for row in check(*write_samples("cut", samples))[2]] == ["0005"]


@pytest.mark.parametrize("key", ["0", "\udcff\x1b[2J"], ids=["in both shards", "not text"])
def test_keys_that_join_cannot_tell_apart_get_a_recipe_that_can(check, key):
    good = image_samples(1)[0]["jpg"]
    Path("a.tar").write_bytes(tar_bytes([(f"{key}.jpg", CUT), ("1.jpg", good)]))
    Path("b.tar").write_bytes(tar_bytes([("0.jpg", good), ("1.jpg", good)]))
    _, output, rows = check("a.tar", "b.tar")
    assert [row["key"] for row in rows] == [key] and "\x1b" not in output
    assert sorted(real_keys(left_by_the_recipe(output, ["a.tar", "b.tar"]))) == ["0", "1", "1"]


def test_bytes_that_changed_under_an_index_are_found(check):
    (url,) = write_samples("shards", [{"txt": b"caption %d" % row} for row in range(400)])
    assert check(url)[0] == 0
    status, data = os.stat(url), Path(url).read_bytes()
    Path(url).write_bytes(data.replace(b"caption 222", b"captioN 222"))
    os.utime(url, ns=(status.st_atime_ns, status.st_mtime_ns))
    code, output, rows = check(url)
    assert code == 1 and [row["key"] for row in rows] == ["0222"] and "not what was indexed" in output


def test_a_wrong_size_in_the_index_or_in_the_json_is_found(check):
    picture = encode(noise(8, 12))
    sizes = [{"h": 8, "w": 12}, {"h": 12, "w": 8}, {"w": 12}, {"h": 8, "w": 12}]
    (url,) = write_samples("shards", [{"jpg": picture, "json": json.dumps(size).encode()} for size in sizes])
    assert [row["key"] for row in check(url, "--size", "height=json.h,width=json.w")[2]] == ["0001"]
    meta, arrays = arrayfile.load(path := next(Path("shards").glob("*.wsidx")))
    arrays = {name: array.copy() for name, array in arrays.items()}
    for name in [name for name in arrays if name.endswith("sides")]:
        arrays[name][3] = 9
    ShardIndex(meta, arrays).save(path)
    _, output, rows = check(url)
    assert [row["key"] for row in rows] == ["0003"] and "its index says" in output


def test_compressed_cut_and_outdated_shards(check):
    tokens = [{"npy": npy(np.arange(9))[: -8 if row == 1 else None]} for row in range(8)]
    first, second = map(Path, write_samples("shards", tokens, 2))
    Path("packed.tar.gz").write_bytes(gzip.compress(first.read_bytes()))
    assert [row["key"] for row in check("packed.tar.gz")[2]] == ["0001"]
    Path("cut.tar").write_bytes(second.read_bytes()[:1600])
    code, output, rows = check("cut.tar")
    assert (code, rows) == (1, None) and "cut.tar" in output and "1 fault(s) of whole shards" in output
    assert main(["index", str(second), "--manifest", "all.wsset"]) == check("all.wsset")[0] == 0
    second.write_bytes(tar_bytes([("other.npy", npy(np.arange(3)))]))
    code, output, _ = check("all.wsset")
    assert code == 1 and "changed after manifest" in output


def test_shards_on_a_server(check, tmp_path):
    samples = image_samples(6)
    samples[4]["jpg"] = CUT
    write_samples(tmp_path / "served", samples, 2)
    with http_server(tmp_path / "served") as server:
        _, output, rows = check(urls := f"{server.url}/part-{{000..001}}.tar", "--workers", 2)
        assert [(row["key"], row["bad_shard"]) for row in rows] == [("0004", f"{server.url}/part-001.tar")]
        assert sorted([*real_keys(left_by_the_recipe(output, urls)), "0004"]) == all_keys(6)


def test_real_sound_and_video_pass_whole_and_fail_with_a_hole(check):
    files = [shared("data/media") / name for name in ("librispeech_2412-153948-0000.flac", "stream_of_water.mp4")]
    samples = [{path.suffix[1:]: path.read_bytes()} for path in files]
    holed = [
        {name: data[: len(data) // 2] + bytes(9000) + data[len(data) // 2 + 9000 :]}
        for each in samples
        for name, data in each.items()
    ]
    assert [row["key"] for row in check(*write_samples("shards", samples + holed))[2]] == ["0002", "0003"]


def test_the_odd_shards_with_known_answers(check, tmp_path):
    run(shared("cases/make_cases.py"), tmp_path, warm=True)
    for name, case in json.loads(Path("expected.json").read_text()).items():
        # A sample is bad for its lack of an image only when one is asked for.
        code, output, rows = check(*case["shards"], "--workers", 1, *["--size=jpg"] * (name == "bad_no_image"))
        bad = [sample["key"] for sample in case["samples"] if sample["bad"]]
        assert ([row["key"] for row in rows or ()], code) == (bad, bool(bad or case["damaged"])), (name, output)


@pytest.mark.parametrize("output", ["bad.csv", "nowhere/bad.jsonl"])
def test_a_table_that_cannot_be_written_is_refused_first(check, shards, output):
    with pytest.raises(SystemExit):
        check(*shards, "-o", output)
