import contextlib
import functools
import gc
import gzip
import itertools
import os
import resource
import tempfile
from pathlib import Path

import pytest
import webdataset as wds

import wds_stages as ws
from tests.helpers import (
    Collect,
    all_keys,
    image_samples,
    image_stage,
    read_streamed,
    real_keys,
    streamed,
    summary,
    take_over,
    tar_bytes,
    write_samples,
)
from tests.servers import CREDENTIALS, http_server, served
from wds_stages.execution.planned import fetches
from wds_stages.execution.planned.share_reader import ShareReader
from wds_stages.plans.position import Position
from wds_stages.storage.remote import file as remote_file
from wds_stages.storage.remote import transport
from wds_stages.storage.shard import Shard


def epoch(urls, workers=0, **options):
    loader = ws.WebLoader(ws.IndexedShards(urls).compose(image_stage()), num_workers=workers, **options)
    return [summary(batch) for batch in loader]


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no ranges"])
@pytest.mark.parametrize("faults", [[None], ["503", None, "cut", None, "hang up", None, None]], ids=["sound", "flaky"])
def test_http_gives_what_the_files_give(tmp_path, monkeypatch, ranges, faults):
    monkeypatch.setattr(remote_file, "BLOCK_BYTES", 20_000)
    ws.set_limits(request_attempts=25)
    urls = write_samples(tmp_path, image_samples(40), 3)
    with http_server(tmp_path, ranges) as server:
        server.fault = lambda number: faults[number % len(faults)]
        assert epoch(served(server, urls), 2) == epoch(urls)
        assert [s["jpg"] for s in read_streamed(served(server, urls))] == [s["jpg"] for s in read_streamed(urls)]


def test_a_query_tells_shards_apart_unless_it_is_a_signature():
    def identity(query):
        return Shard(f"https://localhost/get?{query}", {}).identity

    assert (
        identity("id=1&X-Amz-Signature=a") == identity("id=1&X-Amz-Signature=b") != identity("id=2&X-Amz-Signature=a")
    )


def test_a_compressed_shard_over_http(tmp_path):
    (url,) = write_samples(tmp_path, image_samples(9))
    (tmp_path / "s.tgz").write_bytes(gzip.compress(Path(url).read_bytes()))
    with http_server(tmp_path) as server:
        assert epoch(f"{server.url}/s.tgz") == epoch(url)


def test_failures_name_the_shard_and_hide_its_signature(tmp_path):
    urls = write_samples(tmp_path, image_samples(9))
    with http_server(tmp_path) as server:
        with pytest.raises(ws.ShardError, match=r"gone\.tar cannot be opened") as caught:
            epoch(f"{server.url}/gone.tar?signature=secret")
        assert "secret" not in str(caught.value)
        dataset = ws.IndexedShards(served(server, urls)).compose(image_stage())
        assert len(dataset) > 0
        server.fault = lambda number: "503"
        for failing in (dataset, read_streamed(served(server, urls))):
            with pytest.raises(ws.ShardError, match=r"part-000\.tar could not be read in 7 attempts.*503"):
                list(failing)


def test_a_remote_shard_replaced_mid_run_is_an_error_and_the_next_start_mends_it(tmp_path):
    urls = write_samples(tmp_path, image_samples(20))
    with http_server(tmp_path) as server:
        dataset = ws.IndexedShards(served(server, urls)).compose(image_stage())
        assert len(dataset) > 0
        write_samples(tmp_path, image_samples(25)[::-1])
        with pytest.raises(ws.ShardError, match=r"part-000\.tar changed"):
            list(dataset)
        assert epoch(served(server, urls)) == epoch(urls)


@pytest.fixture
def padded(tmp_path):
    """2,000 samples of 10 KB in 4 indexed shards."""
    samples = [{"jpg": sample["jpg"].ljust(10_000, b"\0")} for sample in image_samples(50)] * 40
    urls = write_samples(tmp_path, samples, 4)
    ws.IndexedShards(urls).compose(image_stage()).sizes()
    return urls


def test_ranks_and_workers_fetch_little_more_than_the_data_in_few_requests(padded, tmp_path):
    stage, seen, sent = ws.bucket_batched(image_stage().rule.buckets, batch_size=8), [], []
    with http_server(tmp_path) as server:
        for rank in range(2):
            shards = ws.IndexedShards(served(server, padded), rank=rank, world_size=2)
            list(loader := ws.WebLoader(shards.compose(stage), num_workers=3))
            before = len(server.sent)
            seen += real_keys(loader)  # an epoch fetches the next one's start, and not its own
            sent += server.sent[before:]
    assert sorted(seen) == all_keys(2000)
    assert sum(sent) < 1.1 * sum(map(os.path.getsize, padded))
    assert len(sent) < 2000 / 20


def test_a_resumed_epoch_does_not_fetch_what_it_skips(padded, tmp_path):
    stage = ws.bucket_batched(image_stage().rule.buckets, batch_size=8)
    local = ws.WebLoader(ws.IndexedShards(padded).compose(stage))
    rest = iter(local)
    list(itertools.islice(rest, len(local) - 2))
    with http_server(tmp_path) as server:
        loader = ws.WebLoader(ws.IndexedShards(served(server, padded)).compose(stage))
        loader.load_state_dict(local.state_dict())
        server.sent.clear()
        assert real_keys(loader) == real_keys(rest)
    assert sum(server.sent) < 400_000


@pytest.mark.parametrize("workers", [0, 2])
def test_fetched_ranges_wait_on_disk_within_a_bound_and_go_at_the_end(tmp_path, server, monkeypatch, workers):
    def held():
        sizes = [0]
        for folder, _, names in os.walk(tmp_path / "temporary"):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(os.path.getsize(f"{folder}/{name}") * ("range-" in name))
        return sum(sizes)

    urls = write_samples(tmp_path, [{"bin": bytes(50_000)}] * 120, 2)
    len(ws.IndexedShards(urls))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(fetches, "WAVE_BYTES", 150_000)
    monkeypatch.setattr(fetches, "HORIZON_BYTES", 500_000)
    loader = ws.WebLoader(ws.IndexedShards(served(server, urls)).compose(ws.batched(2)), num_workers=workers)
    assert 100_000 < max(held() for _ in loader) < 2_000_000
    assert held() < 300_000  # the next epoch's start
    del loader
    gc.collect()
    assert held() == 0


def test_the_cost_that_is_reported_is_what_is_fetched(padded, server, monkeypatch):
    dataset = ws.IndexedShards(served(server, padded), rank=1, world_size=4).compose(image_stage(8))
    assert len(dataset) > 0
    server.sent.clear()
    monkeypatch.setattr(ShareReader, "warm", lambda *_, **__: None)  # the next epoch's start is its own cost
    count = len(real_keys(dataset))
    cost = fetches.read_cost(dataset.prepare(Position(0)).share, dataset.source.shards)
    assert cost.samples_per_request == pytest.approx(count / len(server.sent), rel=0.05)
    assert sum(server.sent) / (count / 2000 * sum(map(os.path.getsize, padded))) == pytest.approx(
        cost.bytes_per_byte, abs=0.03
    )


def test_a_shard_whose_fields_lie_apart_is_fetched_once(tmp_path, server):
    members = [(f"{row:04d}.{field}", bytes(3000)) for field in "ab" for row in range(300)]
    (path := tmp_path / "s.tar").write_bytes(tar_bytes(members))
    len(ws.IndexedShards(path))
    samples = list(ws.IndexedShards(served(server, [path])))
    assert [(sample["a"], sample["b"]) for sample in samples] == [(bytes(3000),) * 2] * 300
    assert sum(server.sent) < 1.1 * path.stat().st_size


def test_a_range_that_is_cut_goes_on_where_it_stopped(tmp_path, server):
    (tmp_path / "a").write_bytes(data := os.urandom(1_200_000))
    server.fault = lambda number: "cut" if number == 0 else None
    assert remote_file.RemoteFile(f"{server.url}/a", {}).read(5, len(data)) == data[5:]
    assert len(server.sent) == 2
    assert server.sent[1] < 700_000


def test_a_full_temporary_folder_is_named_and_is_no_bad_sample(padded, server):
    samples = ws.IndexedShards(served(server, padded), handler=(errors := Collect()))
    assert len(samples) == 2000
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*range-.*free space"):
            list(samples)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (len(list(samples)), errors) == (2000, [])


def test_an_object_stores_retry_after_is_waited_for(tmp_path, server, monkeypatch):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/a").write_bytes(b"0123456789")
    os.environ.update(CREDENTIALS)
    options, waited = {"endpoint_url": server.url, "config_kwargs": {"retries": {"total_max_attempts": 1}}}, []
    monkeypatch.setattr(transport.time, "sleep", waited.append)
    server.answer = lambda request: 8 not in waited and (429, {"Retry-After": 8})
    assert remote_file.RemoteFile("s3://bucket/a", options).read(2, 5) == b"234"


@pytest.mark.xdist_group("s3")
def test_an_object_replaced_under_the_same_size_and_headers_is_an_error(s3, tmp_path):
    data = bytearray(Path(*write_samples(tmp_path, [{"bin": bytes(40_000)}] * 3)).read_bytes())
    s3.pipe("data/replaced/train/a.tar", bytes(data))
    shards = ws.IndexedShards("s3://data/replaced")
    assert len(shards) == 3
    data[60_000] = 1  # where no sum looks
    s3.pipe("data/replaced/train/a.tar", bytes(data))
    with pytest.raises(ws.ShardError, match=r"train/a\.tar changed"):
        list(shards)
    assert sum(sum(sample["bin"]) for sample in ws.IndexedShards("s3://data/replaced")) == 1


@pytest.mark.xdist_group("s3")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_s3_planned_and_streamed(s3, shards, method):
    for url in shards:
        s3.put(url, f"data/{method}/{Path(url).name}")
    pattern = f"s3://data/{method}/part-{{000..005}}.tar"
    # A fork server has the environment of its first use.
    options = {"multiprocessing_context": method, "worker_init_fn": functools.partial(take_over, dict(os.environ))}
    assert epoch(pattern, 2, **options) == epoch(shards)
    assert epoch(f"s3://data/{method}") == epoch(f"s3://data/{method}/*.tar") == epoch(shards)
    ours = wds.DataPipeline(wds.SimpleShardList(pattern), wds.split_by_worker, ws.tar_samples())
    for source in (ours, streamed(pattern)):
        loader = ws.WebLoader(source.compose(image_stage()), num_workers=1, **options)
        assert sorted(real_keys(loader)) == all_keys(86)
    with pytest.raises(ws.ShardError, match=r"s3://data/none\.tar cannot be opened"):
        epoch("s3://data/none.tar")
