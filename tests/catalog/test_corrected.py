"""A large shard is corrected in a few samples, and copied on top of the old one, whose index stays."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import Collect, npy, tar_bytes
from tests.servers import http_server
from wds_stages.catalog.tar import index_store
from wds_stages.cli.main import main

COUNT, FIXED = 150, [40, 41, 77]  # which lie between the places that are compared in any copy


def write(path, fixed=(), *, flags=(0, 1), filler=0, first=0, text=7000):
    """The tar is as long, and has the same ends, whichever samples are fixed."""
    members = []
    for n in range(first, first + COUNT):
        document = {"a": "x" * filler, "flag": flags[n in fixed], "z": "x" * filler}
        fields = {"json": json.dumps(document).encode(), "npy": npy(np.zeros((3, 2) if n in fixed else (2, 3)))}
        members += [(f"{n:04d}.{name}", data) for name, data in {**fields, "txt": bytes(text)}.items()]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(tar_bytes(members))
    os.utime(path, (now := time.time() + 10 * bool(fixed), now))
    return path


def flag(sample):
    return {"good": json.loads(sample["json"])["flag"]}


WAYS = {
    "sql": lambda shards: shards.where("flag"),
    "function": lambda shards: shards.where(lambda row: row.flag, fields=["flag"], id="flag"),
    "group": lambda shards: shards.group_by("flag").get(1, shards.where("false")),
    "size": lambda shards: shards.where("length = 3"),
    "computed": lambda shards: shards.compute(flag, id="v1").where("good"),
}


def keys(dataset):
    return sorted(int(sample["__key__"]) for sample in dataset)


@pytest.mark.parametrize("block_size", [None, 60])
@pytest.mark.parametrize("way", WAYS)
def test_the_columns_in_use_and_their_counts_follow(tmp_path, way, block_size):
    path = write(tmp_path / "s.tar", [5])
    assert keys(WAYS[way](ws.IndexedShards(path, block_size=block_size))) == [5]
    write(path, [5, *FIXED])
    dataset = WAYS[way](ws.IndexedShards(path, block_size=block_size))
    assert (len(dataset), keys(dataset)) == (4, [5, *FIXED])


def test_so_do_a_stages_sizes_and_a_dataset_that_was_opened_without_them(tmp_path):
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=4, size="npy")
    path = write(tmp_path / "s.tar", [5], flags=(False, True))
    len(ws.IndexedShards(path).where("flag").compose(stage))
    write(path, [5, *FIXED], flags=(False, True))
    assert len(shards := ws.IndexedShards(path)) == COUNT
    assert (
        np.flatnonzero(shards.compose(stage).sizes().length == 3).tolist() == keys(shards.where("flag")) == [5, *FIXED]
    )


@pytest.mark.parametrize("way", ["sql", "computed"])
def test_so_does_the_middle_of_a_large_json(tmp_path, way):
    path = write(tmp_path / "s.tar", [5], filler=9000)
    main(["index", str(path), "--manifest", str(tmp_path / "m.wsset"), "--fields=flag"])
    assert len(WAYS[way](ws.IndexedShards(path, block_size=60))) == 1
    write(tmp_path / "new.tar", [5], filler=9000)
    data = (tmp_path / "new.tar").read_bytes()
    at = data.index(b'"flag": 0', data.index(b"0077.json"))
    path.write_bytes(data[:at] + b'"flag": 1' + data[at + 9 :])
    os.utime(path, (2e9, 2e9))
    dataset = WAYS[way](ws.IndexedShards(path, block_size=60))
    assert (len(dataset), keys(dataset)) == (2, [5, 77])
    with pytest.raises(ws.ShardError, match="changed after manifest"):
        len(ws.IndexedShards(tmp_path / "m.wsset").where("flag"))


def test_a_corrected_folder_may_be_copied_on_before_any_run(tmp_path):
    len(ws.IndexedShards(write(tmp_path / "a/s.tar", [5])).where("flag"))
    write(tmp_path / "a/s.tar", [5, *FIXED])
    for name in ("s.tar", "s.tar.wsidx"):
        (tmp_path / "b").mkdir(exist_ok=True)
        shutil.copy(tmp_path / "a" / name, tmp_path / "b")
    (tmp_path / "b").chmod(0o555)
    for _ in range(2):
        assert keys(ws.IndexedShards(tmp_path / "b").where("flag")) == [5, *FIXED]


def test_joined_shards_are_checked_too(tmp_path):
    (tmp_path / "own.tar").write_bytes(tar_bytes([(f"{n:04d}.cls", b"1") for n in range(COUNT)]))
    for fixed in ([5], [5, *FIXED]):
        other = ws.IndexedShards(write(tmp_path / "s.tar", fixed))
        dataset = ws.IndexedShards(tmp_path / "own.tar", block_size=60).join(other).where("flag")
        assert (len(dataset), keys(dataset)) == (len(fixed), fixed)


@pytest.mark.parametrize("newer", [True, False])
def test_a_manifest_names_the_shard_and_is_brought_up_to_date(tmp_path, newer):
    paths = [write(tmp_path / "0.tar", [5]), write(tmp_path / "1.tar", [155] * (not newer), first=COUNT)]
    command = ["index", *map(str, paths), "--manifest", str(manifest := tmp_path / "m.wsset"), "--fields=flag"]
    main(command)
    write(paths[1], [155] * (not newer) + [190], first=COUNT)  # if newer, none of its samples passed before
    os.utime(manifest, (when := time.time() + (5 if newer else 99), when))
    with pytest.raises(ws.ShardError, match=r"1\.tar changed after manifest"):
        list(ws.IndexedShards(manifest).where("flag"))
    assert keys(ws.IndexedShards(manifest, handler=(errors := Collect())).where("flag")) == [5]
    assert errors and all("1.tar changed" in str(error) for error in errors)
    main(command)
    assert keys(ws.IndexedShards(manifest).where("flag")) == [5] + [155] * (not newer) + [190]


def bytes_read():
    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux's count of bytes read")
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("name", ["s.tar", "m.wsset"])
def test_a_plain_copy_is_checked_once_in_the_fields_in_use_and_keeps_states(tmp_path, monkeypatch, name):
    def loader(folder):
        shards = ws.IndexedShards(tmp_path / folder / name).compute(flag, id="v1")
        return ws.WebLoader(shards.where("flag AND good").compose(ws.batched(1)))

    path = write(tmp_path / "a/s.tar", FIXED, text=60_000)
    main(["index", str(path), "--manifest", str(tmp_path / "a/m.wsset"), "--fields=flag"])
    next(batches := iter(first := loader("a")))
    state, rest = first.state_dict(), [batch["__key__"] for batch in batches]
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    monkeypatch.setattr(index_store, "scan", None)
    monkeypatch.setattr(index_store, "add_column", None)
    for most in (0.15, 0.06):
        before, again = bytes_read(), loader("b")
        again.load_state_dict(state)
        assert [batch["__key__"] for batch in again] == rest
        assert bytes_read() - before < most * path.stat().st_size


def test_a_shard_on_a_server_is_downloaded_only_if_it_was_replaced(tmp_path):
    len(ws.IndexedShards(path := write(tmp_path / "s.tar", [5])).where("flag"))
    with http_server(tmp_path) as server:
        assert keys(ws.IndexedShards(f"{server.url}/s.tar").where("flag")) == [5]
        assert sum(server.sent) < 0.1 * path.stat().st_size
        write(path, [5, *FIXED])
        assert keys(ws.IndexedShards(f"{server.url}/s.tar").where("flag")) == [5, *FIXED]


@pytest.mark.xdist_group("s3")
def test_a_shard_in_a_bucket_that_is_newer_than_its_index_is_checked(s3, tmp_path, monkeypatch):
    len(ws.IndexedShards(path := write(tmp_path / "s.tar", [5])).where("flag"))
    monkeypatch.setattr(index_store, "_SLOWEST_UPLOAD", 1 << 40)
    for name in ("s.tar", "s.tar.wsidx"):
        s3.pipe(f"data/corrected/{name}", (tmp_path / name).read_bytes())
    with monkeypatch.context() as patch:
        patch.setattr(index_store, "open_copy", None)
        assert len(ws.IndexedShards("s3://data/corrected/s.tar").where("flag")) == 1
    time.sleep(2)
    s3.pipe("data/corrected/s.tar", write(path, [5, *FIXED]).read_bytes())
    monkeypatch.setenv("WDS_STAGES_CACHE", str(tmp_path / "another machine"))
    assert keys(ws.IndexedShards("s3://data/corrected/s.tar").where("flag")) == [5, *FIXED]
