import io
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

import wds_stages as ws
from tests.helpers import (
    SIZES,
    Collect,
    all_keys,
    image_samples,
    image_stage,
    real_keys,
    summary,
    tar_bytes,
    write_samples,
)
from tests.servers import http_server
from wds_stages.catalog.manifest import build, file, writer
from wds_stages.catalog.tar import index_store, listed
from wds_stages.cli.main import main

SAMPLES = image_samples(40)


def index(*arguments):
    return main(["index", *map(str, arguments)])


def keys(dataset):
    return sorted(sample["__key__"] for sample in dataset)


@pytest.fixture
def urls(tmp_path):
    return write_samples(tmp_path / "shards", SAMPLES, 8)


@pytest.fixture
def manifest(urls, tmp_path):
    path = tmp_path / "shards/train.wsset"
    assert index(*urls, "--manifest", path, "--fields=score, cls") == 0
    return path


@pytest.fixture
def opened(monkeypatch):
    """The names of the shards whose indexes are looked for."""
    names, find = set(), index_store.IndexStore.find

    def noted(self, shard, *rest):
        names.add(Path(shard.url).name)
        return find(self, shard, *rest)

    monkeypatch.setattr(index_store.IndexStore, "find", noted)
    return names


@pytest.mark.parametrize("options", [{}, {"block_size": 12}, {"block_size": 12, "shuffle": False}], ids=str)
def test_a_manifest_gives_the_batches_and_takes_the_states_of_its_shards(urls, manifest, options, monkeypatch):
    monkeypatch.setattr(writer, "_LEAST_ROWS", 3)  # so that shards and blocks both straddle row groups
    index(*urls, "--manifest", manifest)
    assert pq.ParquetFile(manifest).num_row_groups == 14
    plain, listing = (
        ws.WebLoader(ws.IndexedShards(each, **options).where("score > 1").compose(image_stage()))
        for each in (urls, manifest)
    )
    expected = [summary(batch) for batch in plain]
    assert [summary(batch) for batch in listing] == expected
    plain.set_epoch(0)
    next(iter(plain))
    listing.load_state_dict(plain.state_dict())
    assert [summary(batch) for batch in listing] == expected[1:]


def test_only_the_shards_that_are_read_are_opened(manifest, opened):
    dataset = ws.IndexedShards(manifest, shuffle=False).where("score >= 0 AND key < '0010' AND url LIKE '%.tar'")
    assert (len(dataset), len(dataset.sizes()), len(dataset.group_by("cls")), opened) == (10, 10, 3, set())
    assert len(dataset.compose(image_stage(1))) == 10
    assert keys(dataset) == all_keys(10)
    assert opened == {"part-000.tar", "part-001.tar"}


def test_what_the_manifest_lacks_comes_from_the_indexes(urls, tmp_path):
    index(*urls, "--manifest", tmp_path / "bare.wsset")
    shards = ws.IndexedShards(tmp_path / "bare.wsset").where("score = 3")
    assert keys(shards) == ["0003", "0013", "0023", "0033"]
    assert shards.sizes(lambda sample: int(sample["cls"]) + 1).length.tolist() == [1, 2, 3, 1]


def test_users_can_query_it(manifest):
    query = f"SELECT shard, key, height, width, score, cls FROM read_parquet('{manifest}') ORDER BY key"
    rows = duckdb.sql(query).fetchall()
    assert (len(rows), rows[7]) == (40, ("part-001.tar", "0007", 100, 30, 7, 1))


def test_fields_of_any_type_come_back_as_they_were(tmp_path):
    values = [1, 2.5, None, "three", [1, 2], {"a": {"b": None}}, True, 2**70, "\ud800", ["x"]]
    samples = [
        {"json": json.dumps({"v": value, "Key": n, "tags": ["a"] * n}).encode()} for n, value in enumerate(values)
    ]
    index(*write_samples(tmp_path, samples, 5), "--manifest", tmp_path / "m.wsset", "--fields=v,Key,tags")
    seen, shards = [], ws.IndexedShards(tmp_path / "m.wsset")
    len(shards.where(lambda row: seen.append((row.v, row.Key, len(row.tags))) is None, fields=["v", "Key", "tags"]))
    assert seen == [(value, n, n) for n, value in enumerate(values)]


def test_a_folder_may_be_moved_or_touched(manifest, tmp_path, monkeypatch):
    moved = shutil.copytree(manifest.parent, tmp_path / "elsewhere", copy_function=shutil.copy)
    shutil.rmtree(manifest.parent)
    monkeypatch.chdir(moved)
    dataset = ws.IndexedShards("train.wsset").compose(image_stage())
    monkeypatch.chdir(tmp_path)
    assert sorted(real_keys(pickle.loads(pickle.dumps(dataset)))) == all_keys(40)


@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_a_shard_that_is_missing_or_changed_is_named_when_it_is_reached(urls, manifest, fault):
    data = Path(urls[5]).read_bytes()
    os.remove(urls[5])
    if fault == "changed":  # with the same keys and sizes
        Path(urls[5]).write_bytes(data.replace(b'{"score": 5}', b'{"score": 0}'))
    dataset, seen = ws.IndexedShards(manifest, shuffle=False), []
    assert len(dataset) == 40
    with pytest.raises(ws.ShardError, match=r"part-005.tar (cannot be opened|changed after manifest)"):
        seen.extend(dataset)
    assert len(seen) == 25
    lenient = ws.IndexedShards(manifest, handler=(errors := Collect())).compose(image_stage())
    assert len(real_keys(lenient)) == 35
    assert all("part-005.tar" in str(error) for error in errors) and errors


def test_adding_shards_reads_only_the_new_and_the_changed(urls, manifest, opened, capsys):
    Path(urls[2]).write_bytes(tar_bytes([("changed.json", b'{"score": 0.5}')]))
    (manifest.parent / "z.tar").write_bytes(tar_bytes([("new.json", b'{"score": 0.5}')]))
    assert index(manifest.parent / "*", "--manifest", manifest) == 0
    assert opened == {"part-002.tar", "z.tar"}
    assert "37 samples in 9 shards" in capsys.readouterr().out
    assert len(ws.IndexedShards(manifest).where("score = 0.5")) == 2
    assert opened == {"part-002.tar", "z.tar"}


@pytest.mark.parametrize("first", [0, 1])
def test_parts_are_made_apart_and_merged(urls, manifest, first, opened, tmp_path):
    whole, target = pq.read_table(manifest), manifest.with_name("parts.wsset")
    for part in range(first, first + 2):  # the third never ran
        assert index(*urls, "--manifest", target, "--fields=score,cls", f"--part={part}/3") == 0
    assert not target.exists()
    undone = {Path(url).name for url in urls} - opened
    opened.clear()
    assert index(*urls, "--manifest", target) == 0
    assert opened == undone and len(undone) in (2, 3)
    assert pq.read_table(target) == whole
    assert not list(manifest.parent.glob("*.part-*"))


def test_a_stopped_build_leaves_the_old_manifest_and_goes_on_from_its_indexes(urls, manifest, monkeypatch):
    before, extra = manifest.read_bytes(), write_samples(manifest.parent / "more", SAMPLES[:4], 2)

    def interrupted(self, file, *_):
        file.write(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(build.Writer, "write", interrupted)
        assert index(*urls, *extra, "--manifest", manifest) == 130
    assert manifest.read_bytes() == before and not list(manifest.parent.glob(".*"))
    monkeypatch.setattr(index_store, "scan", None)
    assert index(manifest, *extra, "--manifest", manifest) == 0
    assert len(ws.IndexedShards(manifest)) == 44


def test_a_shard_that_was_damaged_goes_to_the_handler(urls, tmp_path, capsys):
    Path(urls[1]).write_bytes(b"<html>")
    assert index(*urls, "--manifest", tmp_path / "m.wsset", "--fields=scroe") == 1
    assert "no sample has a value for scroe" in capsys.readouterr().err
    with pytest.raises(ws.ShardError, match=r"part-001.tar is not a tar"):
        len(ws.IndexedShards(tmp_path / "m.wsset"))
    assert len(ws.IndexedShards(tmp_path / "m.wsset", handler=Collect())) == 35


def test_a_manifest_that_cannot_be_used_says_why(urls, manifest, monkeypatch, capsys):
    data, dataset = manifest.read_bytes(), pickle.dumps(ws.IndexedShards(manifest))
    with pytest.raises(ValueError, match="must stand alone"):
        ws.IndexedShards([manifest, urls[0]])
    with monkeypatch.context() as patch, pytest.raises(ws.ShardError, match="is of version 1, and this"):
        patch.setattr(file, "VERSION", 2)
        ws.IndexedShards(manifest)
    index(*urls[1:], "--manifest", manifest)
    with pytest.raises(ws.ShardError, match="changed after this run opened it"):
        pickle.loads(dataset)
    heights = pq.ParquetFile(io.BytesIO(data)).metadata.row_group(0).column(2).data_page_offset
    for damaged in (b"", data[:-9], data[: heights - 5] + b"?" + data[heights - 4 :]):
        manifest.write_bytes(damaged)
        with pytest.raises(ws.ShardError, match=r"train.wsset is not a manifest, or is damaged"):
            ws.IndexedShards(manifest).sizes()
    with pytest.raises(ws.ShardError, match=r"manifest .*absent.wsset cannot be opened"):
        ws.IndexedShards(manifest.with_name("absent.wsset"))
    assert index(*urls, "--manifest", urls[0]) == index(f"pipe:cat {urls[0]}", "--manifest", manifest) == 1
    assert re.search(r"ends in .wsset.*\n.*holds no commands", capsys.readouterr().err)


def test_it_may_be_written_and_read_through_links(urls, manifest, tmp_path):
    (tmp_path / "deep/x/y").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/x/y")
    assert index(*urls, "--manifest", tmp_path / "link/far.wsset") == 0
    (tmp_path / "short.wsset").symlink_to(manifest)
    for name in ("link/far.wsset", "deep/x/y/far.wsset", "short.wsset"):
        assert keys(ws.IndexedShards(tmp_path / name)) == all_keys(40)
    manifest.symlink_to(manifest.rename(tmp_path / "deep/blob"))  # as the Hub's cache keeps files
    assert keys(ws.IndexedShards(manifest)) == all_keys(40)


def test_the_stored_manifest_of_version_1_opens():
    stored = file.Manifest(str(Path(__file__).parent.parent / "formats/manifest-1.wsset"), {})
    shards, sides = ws.IndexedShards(stored.url), [SIZES[n * n % 11 % len(SIZES)] for n in range(40)]
    assert (len(shards), len(shards.where("score > 6 AND width > height"))) == (
        40,
        sum(n % 10 > 6 and w > h for n, (h, w) in enumerate(sides)),
    )


def test_over_http_the_requests_before_the_first_batch_do_not_grow(tmp_path):
    requests = []
    for count in (3, 30):
        urls = write_samples(tmp_path / f"a {count}", SAMPLES[:2] * count, count)
        index(*urls, "--manifest", tmp_path / f"{count}.wsset", "--fields=score")
        with http_server(tmp_path) as server:
            dataset = ws.IndexedShards(f"{server.url}/{count}.wsset").where("score = 1").compose(image_stage(1))
            assert len(dataset) == count
            requests.append(sum(".wsset" in path for path, _ in server.asked))
            assert len(real_keys(dataset)) == count
    assert requests[0] == requests[1] <= 5


def test_a_server_without_ranges(manifest):
    with http_server(manifest.parent, ranges=False) as server:
        assert keys(ws.IndexedShards(f"{server.url}/train.wsset?token=1")) == all_keys(40)
        assert all(path.endswith("?token=1") for path, _ in server.asked)


@pytest.mark.xdist_group("s3")
def test_one_is_built_on_s3_in_parts_with_the_indexes_beside_their_shards(s3, urls, tmp_path, monkeypatch):
    for url in urls[:4]:
        s3.put(url, f"data/listed/{Path(url).name}")
    command = ["s3://data/listed/", "--manifest=s3://data/listed/train.wsset", "--fields=score"]
    assert index(*command, "--part=0/2") == index(*command, "--part=1/2") == index(*command) == 0
    assert len(s3.ls("data/listed", refresh=True)) == 9
    monkeypatch.setenv("WDS_STAGES_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setattr(index_store, "scan", None)
    assert keys(ws.IndexedShards("s3://data/listed/train.wsset").where("score = 1")) == ["0001", "0011"]


def test_many_shards_without_one_say_so_once(urls, monkeypatch):
    monkeypatch.setattr(listed, "_MANY_LOCAL", 8)
    with pytest.warns(UserWarning, match="all 8 shards .* --manifest") as warned:
        assert len(ws.IndexedShards(urls[::-1], rank=1, world_size=2)) == 20  # only the first rank speaks
        shards = ws.IndexedShards(urls)
        assert (len(shards), len(shards.where("score = 1").compose(image_stage(1)))) == (40, 4)
        assert len(ws.IndexedShards(urls, shuffle=False)) == 40
    assert len(warned) == 1
