"""Slow disks, the cache and the next epoch's first fetches change when bytes are read, and never the batches."""

import os
import time

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import write_samples
from tests.servers import http_server, served


@pytest.fixture
def urls(tmp_path):
    rng = np.random.default_rng(0)
    return write_samples(tmp_path, [{"bin": rng.bytes(2000), "txt": b"a"} for n in range(1200)], 4)


def loader(urls, workers=0, **options):
    return ws.WebLoader(ws.IndexedShards(urls, **options).compose(ws.batched(8)), num_workers=workers)


def contents(batches):
    return [(batch["__key__"], batch["bin"]) for batch in batches]


@pytest.fixture
def slow_disk(monkeypatch, tmp_path):
    """Each read of a shard waits a millisecond. Gives a function that lists their sizes, over all processes."""
    pread, log = os.pread, tmp_path / "reads"

    def slowly(handle, size, offset):
        data = pread(handle, size, offset)
        if os.readlink(f"/proc/self/fd/{handle}").endswith(".tar"):
            time.sleep(0.001)
            with open(log, "a") as file:
                print(len(data), file=file)
        return data

    def start():
        monkeypatch.setattr(os, "pread", slowly)
        return lambda: list(map(int, log.read_text().split()))

    return start


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="finds a handle's file in /proc")
@pytest.mark.parametrize("workers", [0, 3])
def test_a_slow_disk_is_read_in_large_ranges_and_once(urls, slow_disk, workers):
    expected, reads = contents(loader(urls)), slow_disk()
    assert contents(loader(urls, workers)) == expected
    assert len(reads()) < 0.2 * 1200
    assert sum(reads()) < 1.1 * sum(map(os.path.getsize, urls))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="finds a handle's file in /proc")
def test_a_shard_that_is_rewritten_on_a_slow_disk_is_refused(urls, slow_disk):
    batches = loader(urls)
    len(batches), slow_disk()
    with open(urls[2], "r+b") as file:
        data = file.read()
        file.seek(0)
        file.write(data.replace(b"a" + bytes(511), b"b" + bytes(511)))
    with pytest.raises(ws.ShardError, match="changed"):
        list(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_with_a_cache_later_epochs_and_runs_fetch_nothing(urls, tmp_path, workers):
    local = loader(urls)
    with http_server(tmp_path) as server:
        cached = loader(served(server, urls), workers, cache=True)
        assert contents(cached) == contents(local)
        server.sent.clear()
        assert contents(cached) == contents(local)
        assert sum(server.sent) == 0
        assert contents(loader(served(server, urls), cache=True)) == contents(loader(urls))
        assert sum(server.sent) < 0.02 * sum(map(os.path.getsize, urls))


def test_the_cache_keeps_to_its_limit_and_never_serves_an_old_shard(urls, tmp_path, monkeypatch):
    size = os.path.getsize(urls[0])
    monkeypatch.setenv("WDS_STAGES_MAX_CACHE_BYTES", str(size * 3 // 2))
    with http_server(tmp_path) as server:
        assert contents(loader(served(server, urls), cache=True)) == contents(loader(urls))
        kept = [
            os.path.join(folder, name) for folder, _, names in os.walk(os.environ["WDS_STAGES_CACHE"]) for name in names
        ]
        assert 0 < sum(512 * os.stat(path).st_blocks for path in kept if path.endswith(".parts")) < 2 * size
        write_samples(tmp_path, [{"bin": bytes(2000), "txt": b"a"} for n in range(1200)], 4)
        assert {data for batch in loader(served(server, urls), cache=True) for data in batch["bin"]} == {bytes(2000)}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_later_epoch_begins_with_what_the_last_one_fetched(urls, tmp_path, workers):
    local = loader(urls)
    with http_server(tmp_path) as server:
        remote = loader(served(server, urls), workers)
        assert contents(batch for batch in remote if not time.sleep(0.002)) == contents(local)
        server.answer = lambda request: time.sleep(3)
        began, first = time.monotonic(), next(iter(remote))
        assert time.monotonic() - began < 3, "it waited for the server"
        assert contents([first]) == contents([next(iter(local))])
        server.answer = lambda request: None
