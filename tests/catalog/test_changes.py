"""Shards that are copied, touched or rewritten, and disks that are full or go stale."""

import errno
import gzip
import io
import os
import shutil
from pathlib import Path

import pytest

import wds_stages as ws
from tests.helpers import Collect, all_keys, read_streamed, real_keys, tar_bytes, write_samples
from tests.servers import http_server, served
from wds_stages.catalog.tar import index, index_store
from wds_stages.catalog.tar.indexing import index_shards
from wds_stages.core import process as cpus
from wds_stages.storage import arrayfile, local


def rows(count=400, size=4000):
    return [{"txt": b"%04d" % row * (size // 4)} for row in range(count)]


def texts(samples):
    return [{"txt": sample["txt"]} for sample in samples]


def planned(urls, **options):
    return ws.IndexedShards(urls, shuffle=False, **options)


def touch(path):
    os.utime(path, (2e9, 2e9))


def rewrite(path, row):
    """Another text for one sample, under the same headers, in place."""
    with open(path, "r+b") as file:
        file.seek(file.read().index(b"%04d" % row * 2))
        file.write(b"else")
    touch(path)


def entry(url):
    return index_shards([str(url)], index_store.IndexStore.at(None), [])[0].entry


@pytest.fixture
def no_scans(monkeypatch):
    return lambda: monkeypatch.setattr(index_store, "scan", lambda *_: pytest.fail("a shard was scanned again"))


@pytest.mark.parametrize("kind", ["plain", "compressed", "index_dir", "without sums"])
def test_copying_or_touching_keeps_the_index(tmp_path, no_scans, kind):
    path = Path(*write_samples(tmp_path / "a", rows()))
    options = {"index_dir": tmp_path / "indexes"} if kind == "index_dir" else {}
    if kind == "compressed":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    assert len(planned(path, **options)) == 400
    if kind == "without sums":
        meta, arrays = arrayfile.load(beside := Path(f"{path}.wsidx"))
        del meta["fingerprint"], arrays["sums"]
        arrayfile.save(beside, meta, arrays)
    no_scans()
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    touch(path)
    assert texts(planned(tmp_path / "a", **options)) == texts(planned(tmp_path / "b", **options)) == rows()


@pytest.mark.parametrize("source", [planned, read_streamed])
@pytest.mark.parametrize("how", ["touched", "replaced by its copy"])
def test_the_same_bytes_do_not_end_a_running_epoch(tmp_path, source, how):
    (path,) = write_samples(tmp_path, rows())
    samples = iter(source([path]))
    first = next(samples)
    touch(path) if how == "touched" else os.replace(shutil.copy(path, tmp_path / "copy"), path)
    assert texts([first, *samples]) == rows()


@pytest.mark.parametrize("size", [4000, 20_000])
@pytest.mark.parametrize("when", ["in the epoch", "before the run"])
def test_one_rewritten_sample_is_an_error_and_the_next_start_scans(tmp_path, size, when):
    (path,) = write_samples(tmp_path, rows(size=size))
    next(samples := iter(planned(path)))
    rewrite(path, 333)
    with pytest.raises(ws.ShardError, match=r"part-000\.tar changed"):
        list(samples if when == "in the epoch" else planned(path))
    assert list(planned(path))[333]["txt"].startswith(b"else")


def test_a_read_only_index_of_a_rewritten_shard_is_an_error_once(tmp_path):
    (path,) = write_samples(tmp_path / "data", rows())
    len(planned(path))
    rewrite(path, 333)
    (tmp_path / "data").chmod(0o555)
    with pytest.raises(ws.ShardError, match="changed"):
        list(planned(path))
    assert len(list(planned(path))) == 400


@pytest.mark.parametrize(("count", "changed"), [(100, [51]), (400, range(20, 380))], ids=["small", "large"])
def test_a_shard_rewritten_between_its_ends_is_scanned_at_the_start(tmp_path, count, changed):
    (path,) = write_samples(tmp_path, rows(count))
    len(planned(path))
    other = [{"txt": b"else" * 1000} if row in changed else sample for row, sample in enumerate(rows(count))]
    write_samples(tmp_path, other)
    touch(path)
    assert texts(planned(path)) == other


def test_the_fingerprint_depends_on_the_samples_bytes_alone(tmp_path):
    path = Path(*write_samples(tmp_path / "a", rows(60)))
    (packed := tmp_path / "a.tgz").write_bytes(gzip.compress(path.read_bytes(), 1))
    with http_server(tmp_path) as server:
        same = [entry(f"{server.url}/a/{path.name}"), entry(packed), entry(path)]
    rewrite(path, 30)
    assert len({each.fingerprint for each in same}) == 1
    assert (entry(path).content, entry(path).fingerprint != same[0].fingerprint) == (same[0].content, True)


def test_a_state_loads_on_shards_that_were_touched_or_uploaded(tmp_path):
    def loader(urls):
        return ws.WebLoader(ws.IndexedShards(urls).compose(ws.batched(10)))

    (path,) = write_samples(tmp_path, rows(60))
    next(batches := iter(first := loader(path)))
    state, rest = first.state_dict(), real_keys(batches)
    touch(path)
    with http_server(tmp_path) as server:
        for again in (loader(path), loader(served(server, [path]))):
            again.load_state_dict(state)
            assert real_keys(again) == rest


def test_field_names_are_not_compared_each_with_each(tmp_path, monkeypatch):
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    monkeypatch.setattr(index, "split_name", lambda name: ("a", Name(name[2:])))
    (path := tmp_path / "s.tar").write_bytes(tar_bytes([(f"a.f{number}", b"") for number in range(1000)]))
    assert entry(path).samples == 1
    assert len(compared) < 10_000


@pytest.mark.parametrize("refused", ["lock", "partial"])
def test_a_full_shard_folder_falls_back_to_the_cache(tmp_path, monkeypatch, no_scans, refused):
    def full(call):
        def opened(path, *arguments, **options):
            if str(path).startswith(str(tmp_path)) and str(path).endswith(refused):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            return call(path, *arguments, **options)

        return opened

    urls = write_samples(tmp_path, rows(8), 2)
    monkeypatch.setattr(os, "open", full(os.open))
    monkeypatch.setattr("builtins.open", full(open))
    assert texts(planned(urls)) == rows(8)
    no_scans()
    assert texts(planned(urls)) == rows(8)


def stale(monkeypatch, fails):
    """Makes the reads whose numbers pass `fails` answer as NFS does for a handle that its server has forgotten."""
    numbers = iter(range(10**9))

    def failing(call):
        def read(*arguments):
            if fails(next(numbers)):
                raise OSError(errno.ESTALE, "Stale file handle")
            return call(*arguments)

        return read

    class FileIO(io.FileIO):
        readinto = failing(io.FileIO.readinto)

    monkeypatch.setattr(os, "pread", failing(os.pread))
    monkeypatch.setattr(local, "io", type("io", (), {"FileIO": FileIO}))


@pytest.mark.parametrize("source", [planned, read_streamed])
@pytest.mark.parametrize("at", [0, 3, 8, 60, 130])
def test_a_stale_handle_is_opened_again(tmp_path, monkeypatch, source, at):
    urls = write_samples(tmp_path, rows(50, 16_000))
    stale(monkeypatch, lambda number: number == at)
    monkeypatch.setattr(local, "_PAUSES", (0, 0))
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=50, size=lambda sample: len(sample["txt"]))
    (batch,) = source(urls, handler=(errors := Collect())).compose(stage)
    assert (sorted(batch["__key__"]), errors) == (all_keys(50), [])


@pytest.mark.parametrize("source", [planned, read_streamed])
def test_a_mount_that_stays_stale_is_an_outage(tmp_path, monkeypatch, source):
    samples = iter(source(write_samples(tmp_path, rows()), handler=(errors := Collect())))
    next(samples)
    stale(monkeypatch, lambda number: True)
    monkeypatch.setattr(local, "_PAUSES", (0, 0))
    with pytest.raises(ws.ShardError, match=r"part-000\.tar could not be read \(Stale file handle\); check"):
        list(samples)
    assert errors == []


def test_a_root_leads_to_the_one_folder_with_shards(tmp_path):
    write_samples(tmp_path / "data/train", rows(4), 2)
    assert texts(planned(tmp_path)) == texts(planned(tmp_path / "data")) == rows(4)
    write_samples(tmp_path / "data/val", rows(1))
    with pytest.raises(ws.ShardError, match=r"\(train, val\); name one, as in .*data/train, or all, as in .*/\*/\*"):
        planned(tmp_path / "data")


@pytest.mark.parametrize(
    ("memberships", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/unseen", {"cpu,cpuacct/cpu.cfs_quota_us": "500", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 64),
    ],
)
def test_a_containers_quota_bounds_the_cpus(tmp_path, monkeypatch, memberships, files, count):
    for name, text in {"own": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpus, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cpus, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cpus.usable_cpus() == count
