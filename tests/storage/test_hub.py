"""hf:// shards, from a stand-in for the Hub that speaks to the real client."""

import hashlib
import json
import re

import pytest

import wds_stages as ws
from tests.helpers import all_keys, read_streamed, write_samples
from tests.servers import http_server
from wds_stages.storage.remote import transport

constants = pytest.importorskip("huggingface_hub.constants")
ROOT = "hf://datasets/team/set"


@pytest.fixture
def store(tmp_path_factory):
    """Where the blobs are. An address expires when `signature` changes."""
    with http_server(tmp_path_factory.mktemp("blobs")) as store:
        store.signature, store.version = 0, lambda status: {"ETag": '"the store has its own"'}
        store.answer = lambda request: not request.path.endswith(f"={store.signature}") and (403,)
        yield store


@pytest.fixture
def hub(server, store, tmp_path, monkeypatch):
    """The options that lead to it. Its files are large ones, which a redirect leads to."""

    def listed(path):
        about = {"path": str(path.relative_to(tmp_path)), "type": "directory", "oid": "0" * 40}
        return about | {"type": "file", "size": path.stat().st_size} if path.is_file() else about

    def answer(request):
        target = request.path.partition("?")[0].replace("%2F", "/")
        if found := re.fullmatch(r"/datasets/team/set/resolve/main/(.*)", target):
            if request.headers["Authorization"] != "Bearer hf_hush" or not (tmp_path / found[1]).exists():
                return (404,)
            blob = hashlib.sha256(data := (tmp_path / found[1]).read_bytes()).hexdigest()
            if not (store.folder / blob).exists():
                (store.folder / blob).write_bytes(data)
            return 302, {"Location": f"{store.url}/{blob}?Signature={store.signature}", "X-Linked-Etag": f'"{blob}"'}
        if found := re.fullmatch(r"/api/datasets/team/set/tree/main/?(.*)", target):
            pattern = "**/*" if "recursive=true" in request.path.lower() else "*"
            return 200, {}, json.dumps(list(map(listed, (tmp_path / found[1]).glob(pattern)))).encode()
        return target.startswith("/api/") and (200, {}, b'{"id": "team/set"}')

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    server.answer = answer
    write_samples(tmp_path / "train", [{"bin": bytes([row]) * 40_000} for row in range(12)], 6)
    return {"storage_options": {"endpoint": server.url, "token": "hf_hush"}}


def keys(samples):
    return sorted(sample["__key__"] for sample in samples)


def test_shards_cost_no_listing_each(hub, server):
    names = [f"{ROOT}/train/part-{number:03d}.tar" for number in range(6)]
    assert keys(ws.IndexedShards(names, **hub)) == keys(read_streamed(names, **hub)) == all_keys(12)
    assert not any("/tree/" in target for target, _ in server.asked)


def test_a_root_leads_to_the_one_folder_with_shards(hub, tmp_path):
    assert keys(ws.IndexedShards(ROOT, **hub)) == all_keys(12)
    write_samples(tmp_path / "test", [{"bin": b"1"}])
    with pytest.raises(ws.ShardError, match=f"2 folders in it have some .test, train.; name one, as in {ROOT}/train"):
        ws.IndexedShards(ROOT, **hub)


def test_the_version_is_the_blobs_id(hub, store, tmp_path):
    name, path = f"{ROOT}/train/part-000.tar", tmp_path / "train/part-000.tar"

    def sizes():
        stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2, size=lambda s: 1 + max(s["bin"]), size_id="most")
        return ws.IndexedShards(name, **hub).compose(stage).sizes().length.tolist()

    shards = ws.IndexedShards(name, **hub)
    assert (len(shards), sizes()) == (2, [1, 2])
    data = bytearray(path.read_bytes())
    data[20_000] = 8
    path.write_bytes(data)
    assert [set(sample["bin"]) for sample in sorted(shards, key=lambda s: s["__key__"])] == [{0}, {1}]  # the old blob
    store.signature += 1
    with pytest.raises(ws.ShardError, match=r"part-000\.tar changed"):
        list(shards)
    assert sizes() == [9, 2]


def resolves(server):
    return sum("/resolve/" in target for target, _ in server.asked)


def test_ranges_go_to_the_address_that_was_resolved_until_it_expires(hub, server, store, tmp_path):
    samples = [{"bin": bytes([row]) * 30_000, "cls": b"%d" % (row % 2)} for row in range(100)]
    assert len(ws.IndexedShards(write_samples(tmp_path / "many", samples, 2)).where("cls = 1")) == 50
    shards = ws.IndexedShards(f"{ROOT}/many/part-{{000..001}}.tar", **hub).where("cls = 1")
    assert keys(shards) == all_keys(100)[1::2]
    assert resolves(server) == 6 and len(store.asked) > 40  # each shard's version, twice, and its index
    store.signature += 1
    assert {sample["bin"][0] for sample in shards} == set(range(1, 100, 2))
    assert resolves(server) == 8
    assert not any("Authorization" in headers for _, headers in store.asked)


def test_the_wait_in_ratelimit_is_waited_for(hub, server, monkeypatch):
    waited, answer = [], server.answer
    monkeypatch.setattr(transport.time, "sleep", waited.append)
    spent = 429, {"RateLimit": '"api";r=9;t=280, "resolvers";r=0;t=120'}
    server.answer = lambda request: spent if "/resolve/" in request.path and sum(waited) < 120 else answer(request)
    assert keys(read_streamed([f"{ROOT}/train/part-000.tar"], **hub)) == all_keys(2)
    assert waited == [120]
