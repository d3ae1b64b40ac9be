import gzip
import json
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import ROOT, Collect, all_keys, image_samples, image_stage, real_keys, tar_bytes, write_samples
from wds_stages.catalog.tar import index_store, indexing

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def urls(tmp_path):
    return write_samples(tmp_path / "data", image_samples(20), 4)


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """Gives the shards that have been scanned, by any forked process."""
    log, scan = tmp_path / "scans", index_store.scan
    log.touch()

    def noting(file, name):
        with log.open("a") as out:
            print(name, file=out)
        return scan(file, name)

    monkeypatch.setattr(index_store, "scan", noting)
    return lambda: log.read_text().split()


def keys(urls, **options):
    return sorted(real_keys(ws.IndexedShards(urls, **options).compose(image_stage())))


def cached(kind):
    return list(Path(os.environ["WDS_STAGES_CACHE"], kind).glob("[!.]*"))


def test_it_is_built_once_beside_unchanged_shards(urls, scans):
    before = [(Path(url).read_bytes(), os.stat(url).st_mtime_ns) for url in urls]
    shards = ws.IndexedShards(urls)
    assert scans() == []
    assert len(shards) == 20
    assert keys(urls) == keys(urls) == all_keys(20)
    assert scans() == urls
    assert sorted(map(str, Path(urls[0]).parent.iterdir())) == sorted(urls + [f"{url}.wsidx" for url in urls])
    assert before == [(Path(url).read_bytes(), os.stat(url).st_mtime_ns) for url in urls]


def test_it_goes_to_index_dir_or_for_a_read_only_folder_to_the_cache(urls, tmp_path):
    folder = Path(urls[0]).parent
    assert keys(urls, index_dir=tmp_path / "indexes") == all_keys(20)
    assert len(list((tmp_path / "indexes").iterdir())) == 4
    folder.chmod(0o555)
    assert keys(urls) == all_keys(20)
    assert (len(cached("indexes")), len(list(folder.iterdir()))) == (4, 4)


def test_columns_added_to_a_read_only_index_are_all_kept(urls, monkeypatch):
    def sizes(name):
        return ws.IndexedShards(urls).compose(image_stage(size=lambda _: (5, 7), size_id=name)).sizes()

    keys(urls)
    Path(urls[0]).parent.chmod(0o555)
    sizes("first"), sizes("second")
    monkeypatch.setattr(index_store, "add_column", lambda *_: pytest.fail("a column was measured again"))
    assert sizes("first")[0] == sizes("second")[0] == ws.Shape(5, 7)


def test_only_headers_are_read(tmp_path):
    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux's count of bytes read")

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    urls = write_samples(tmp_path, [{"jpg": sample["jpg"] + bytes(200_000)} for sample in image_samples(50)])
    dataset, before = ws.IndexedShards(urls, rank=0, world_size=5).compose(image_stage()), bytes_read()
    assert len(dataset) > 0
    assert bytes_read() - before < 500_000
    assert len(real_keys(dataset)) * 200_000 < bytes_read() - before < 3_500_000


@pytest.mark.parametrize(
    "harm",
    [lambda d: b"", lambda d: d[:-9], lambda d: d[:-1] + b"\7", lambda d: b"\x80\4junk" * 9],
    ids=["empty", "cut", "one byte", "foreign"],
)
def test_a_damaged_index_is_rebuilt(urls, scans, harm):
    keys(urls)
    index = Path(f"{urls[1]}.wsidx")
    index.write_bytes(harm(index.read_bytes()))
    assert keys(urls) == all_keys(20)
    assert scans() == [*urls, urls[1]]


def test_a_stale_index_is_rebuilt_even_if_size_and_time_are_kept(tmp_path):
    (path := tmp_path / "s.tar").write_bytes(tar_bytes([("a.x", b"1")]))
    status = path.stat()
    assert len(ws.IndexedShards(path)) == 1
    path.write_bytes(tar_bytes([("b.x", b"1"), ("c.x", b"2")]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [sample["__key__"] for sample in ws.IndexedShards(path, shuffle=False)] == ["b", "c"]


def test_version_1_of_the_index_opens(tmp_path, scans):
    (path := tmp_path / "s.tar").write_bytes(tar_bytes([("a.json", b"[1, 2]"), ("a.txt", b"A"), ("b.json", b"[3]")]))
    os.utime(path, ns=(10**18, 10**18))
    Path(f"{path}.wsidx").write_bytes((ROOT / "tests/formats/index-1.wsidx").read_bytes())
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2)
    (batch,) = ws.IndexedShards(path, shuffle=False).compose(stage)
    assert (batch["__key__"], batch["txt"], batch["__shape__"].length, scans()) == (["a", "b"], [b"A", None], 2, [])


def test_processes_that_start_together_share_the_work(tmp_path, scans):
    urls, barrier, results = write_samples(tmp_path / "d", image_samples(48), 24), FORK.Barrier(4), FORK.Queue()

    def rank():
        barrier.wait()
        results.put(keys(urls))

    processes = [FORK.Process(target=rank) for _ in range(4)]
    for process in processes:
        process.start()
    assert [results.get(timeout=60) for _ in processes] == [all_keys(48)] * 4
    assert sorted(scans()) == urls


def test_many_shards_are_indexed_by_several_processes(urls, monkeypatch):
    monkeypatch.setattr(indexing, "_PARALLEL_BYTES", 0)
    monkeypatch.setattr(indexing, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(indexing, "usable_cpus", lambda: 2)
    assert os.getpid() not in ws.IndexedShards(urls).sizes(lambda _: os.getpid()).length
    with pytest.raises(RuntimeError, match="killed while indexing"):
        ws.IndexedShards(urls).sizes(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert keys(urls) == all_keys(20)


def test_sizes_from_a_function_are_kept_only_under_a_size_id(urls, monkeypatch):
    monkeypatch.setattr(indexing, "usable_cpus", lambda: 1)
    calls = []

    def size(sample):
        calls.append(sample["__key__"])
        return len(sample["jpg"])

    def plan(**options):
        calls.clear()
        list(ws.IndexedShards(urls).compose(ws.bucket_batched(ws.LengthBuckets(), batch_size=4, size=size, **options)))
        return len(calls)

    assert [plan(), plan(), plan(size_id="a"), plan(size_id="a"), plan(size_id="b")] == [20, 20, 20, 0, 20]


def test_compressed_shards_go_through_a_bounded_cache(urls):
    for url in urls:
        Path(f"{url}.gz").write_bytes(gzip.compress(Path(url).read_bytes()))
    ws.set_limits(cache_bytes=2 * os.path.getsize(urls[0]))
    assert keys([f"{url}.gz" for url in urls]) == all_keys(20)
    assert len(cached("shards")) == 2


def test_a_pipe_whose_output_changed_unseen_is_an_error_once(urls, tmp_path):
    os.environ["SHARD"] = urls[0]
    assert keys('pipe:cat "$SHARD"') == all_keys(5)
    os.environ["SHARD"] = urls[1]
    cached("shards")[0].unlink()
    with pytest.raises(ws.ShardError, match="changed after it was indexed"):
        keys('pipe:cat "$SHARD"')
    assert keys('pipe:cat "$SHARD"') == all_keys(10)[5:]


@pytest.mark.parametrize("how", ["overwritten", "renamed over", "removed"])
def test_a_shard_replaced_mid_run_is_an_error(tmp_path, how):
    (url,) = write_samples(tmp_path, image_samples(20))
    batches = iter(ws.IndexedShards(url).compose(image_stage()))
    next(batches)
    if how != "overwritten":
        os.unlink(url)
    if how != "removed":
        write_samples(tmp_path, image_samples(21)[1:])
    with pytest.raises(ws.ShardError, match=r"part-000\.tar changed"):
        list(batches)


def test_a_full_disk_is_a_clear_error_and_leaves_nothing(urls):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    shards = ws.IndexedShards(urls)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
        with pytest.raises(OSError, match=r"cannot write .*part-000\.tar\.wsidx.*free space"):
            len(shards)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(os.listdir(Path(urls[0]).parent)) == 4
    assert len(shards) == 20


def test_a_damaged_shard_is_reported_at_every_start(urls):
    Path(urls[3]).write_bytes(Path(urls[3]).read_bytes()[:700])
    for _ in range(2):
        assert keys(urls, handler=(errors := Collect())) == all_keys(15)
        assert "part-003.tar is cut short" in str(*errors)


def test_ways_to_name_shards(urls, monkeypatch):
    folder = Path(urls[0]).parent
    monkeypatch.setenv("WDS_DATA", str(folder))
    for given in (
        folder,
        f"{folder}/part-{{000..003}}.tar",
        f"{folder}/part-*",
        "${DATA}/*.tar",
        f"{urls[0]}::{folder}/part-00[123].tar",
        [Path(urls[0]), f"file://{urls[1]}", *urls[2:]],
    ):
        assert keys(given) == all_keys(20)
    with pytest.raises(ws.ShardError, match="no shards match"):
        ws.IndexedShards(f"{folder}/*.tgz")


def test_where_filters_on_sizes_and_json_and_keeps_the_length_exact(urls):
    shards, samples = ws.IndexedShards(urls), image_samples(20)
    wide = shards.sizes().width > shards.sizes().height
    good = np.array([json.loads(sample["json"])["score"] >= 5 for sample in samples])
    chosen = shards.where(lambda row: row.width > row["height"]).where(lambda row: row.score >= 5, fields=["score"])
    dataset = chosen.compose(image_stage(2))
    assert sorted(real_keys(dataset)) == [all_keys(20)[i] for i in np.flatnonzero(wide & good)] != []
    assert (len(dataset), len(chosen), len(shards)) == (sum(1 for _ in dataset), (wide & good).sum(), 20)
    with pytest.raises(ValueError, match="field 'rank', which no sample has"):
        len(shards.where(lambda row: row.rank > 1, fields=["rank"]))
    with pytest.raises(AttributeError, match="name it in fields="):
        len(shards.where(lambda row: row.score))
    with pytest.raises(ValueError, match="which no sample has"):
        len(shards.where(lambda row: row.get("json.rank", False), fields=["json.rank"]))
