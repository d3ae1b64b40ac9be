"""Servers that are busy, strict, or helpful in the wrong way."""

import base64
import gzip
import logging
import os
import time
import traceback
from email.utils import formatdate
from pathlib import Path

import pytest

import wds_stages as ws
from tests.helpers import Collect, read_streamed, write_samples
from tests.servers import http_server, served
from wds_stages.core.naming import shown, unsigned
from wds_stages.execution.planned.share_reader import ShareReader
from wds_stages.storage.remote import transport

SAMPLES = [{"bin": bytes([row]) * 40_000} for row in range(12)]
QUERY = "X-Amz-Credential=a%2Fb%2B%7E%3D&X-Amz-Signature=hush{}&own-word=hush%3A"


def planned(urls, **options):
    return ws.IndexedShards(urls, shuffle=False, **options)


@pytest.fixture(params=[planned, read_streamed], ids=["planned", "streamed"])
def source(request):
    return request.param


@pytest.fixture
def urls(tmp_path, server):
    paths = write_samples(tmp_path, SAMPLES, 2)
    len(ws.IndexedShards(paths))
    return served(server, paths)


def contents(samples):
    return [{"bin": sample["bin"]} for sample in samples]


@pytest.mark.parametrize(("code", "as_date"), [(429, False), (503, False), (503, True)])
def test_retry_after_is_waited_for(source, urls, server, monkeypatch, code, as_date):
    errors, waited = Collect(), []
    samples = source(urls, handler=errors)
    list(samples)
    monkeypatch.setattr(transport.time, "sleep", waited.append)
    wait = formatdate(time.time() + 10, usegmt=True) if as_date else 8
    server.answer = lambda request: sum(waited) < 8 and (code, {"Retry-After": wait})
    assert (contents(samples), errors) == (SAMPLES, [])
    assert 8 <= max(waited) <= 10


@pytest.mark.parametrize("answer", [(503,), (429, {"Retry-After": 86_400}), (401,)])
def test_an_outage_never_goes_to_the_handler_and_is_not_remembered(source, urls, server, answer):
    samples = source(urls, handler=(errors := Collect()))
    for _ in ("when the shards are first looked at", "when they are read"):
        server.answer = lambda request: answer
        with pytest.raises(ws.ShardError, match=r"part-00.\.tar (could not be read|cannot be opened)"):
            list(samples)
        server.answer = lambda request: None
        assert (contents(samples), errors) == (SAMPLES, [])


def test_a_signature_that_runs_out_in_a_run_is_an_outage_but_a_missing_shard_is_for_the_handler(urls, server):
    shards = planned([*urls, f"{server.url}/none.tar"], handler=(errors := Collect()))
    assert (len(shards), len(errors)) == (12, 1)
    server.answer = lambda request: (403,)
    with pytest.raises(ws.ShardError, match=r"cannot be opened .*403.*credentials"):
        list(shards)
    assert len(errors) == 1


def signed(urls, number=0):
    return [f"{url.replace('//', '//me:hush%40@')}?{QUERY.format(number)}" for url in urls]


def test_a_signed_query_and_a_password_arrive_as_they_were_given(source, urls, server):
    samples = list(source(signed(urls)))
    assert contents(samples) == SAMPLES
    assert {sample["__url__"] for sample in samples} == set(urls)
    assert {(target.partition("?")[2], headers["Authorization"]) for target, headers in server.asked} == {
        (QUERY.format(0), "Basic " + base64.b64encode(b"me:hush@").decode())
    }


@pytest.mark.parametrize("fault", ["404", "503", "hang up", "cut", "no tar"])
def test_secrets_stay_out_of_errors_tracebacks_and_logs(source, urls, server, tmp_path, caplog, fault):
    caplog.set_level(logging.INFO)
    server.fault, server.answer = lambda number: fault, lambda request: fault == "404" and (404,)
    (tmp_path / "part-000.tar").write_bytes(b"<html>" * 99)
    with pytest.raises(ws.ShardError, match=r"part-000\.tar") as caught:
        list(source(signed(urls[:1])))
    assert "hush" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_failed_command_shows_no_secret(source):
    command = "pipe:false -H 'Authorization: Bearer hush' -u me:hush 'http://me:hush@127.0.0.1/a.tar?t=hush'"
    with pytest.raises(ws.ShardError, match=r"127\.0\.0\.1/a\.tar' failed \(exit 1") as caught:
        list(source([command]))
    assert "hush" not in "".join(traceback.format_exception(caught.value)[-1:]) + str(caught.value.__cause__)


@pytest.mark.parametrize(
    "url", ["hf://datasets/a/b@v1/c.tar", "s3://b/what?.tar", "/a?b/c@d.tar", "pipe:cat /a.tar", "http://h/get?id=12"]
)
def test_a_url_without_secrets_is_shown_whole(url):
    assert shown(url) == unsigned(url) == url


@pytest.mark.parametrize("ours", [True, False], ids=["planned", "streamed"])
def test_a_fresh_signature_is_the_same_dataset_with_the_same_draws(urls, server, ours, monkeypatch):
    def epoch(number):
        stage = ws.bucket_batched(
            ws.LengthBuckets(),
            batch_size=3,
            size=lambda _: 1,
            size_id="1",
            transform=lambda s, shape, rng: rng.random(),
        )
        return ws.WebLoader((planned if ours else read_streamed)(signed(urls, number)).compose(stage))

    first, second = (list(epoch(number)) for number in (0, 1))
    assert repr(first) == repr(second)
    if ours:
        monkeypatch.setattr(ShareReader, "warm", lambda *_, **__: None)  # the next epoch's start is its own cost
        next(iter(loader := epoch(2)))
        sent = None
        while sent != (sent := len(server.sent)):  # until what it fetches ahead has come
            time.sleep(0.3)
        server.sent.clear()
        (again := epoch(3)).load_state_dict(loader.state_dict())
        assert len(list(again)) == 3
        assert sum(server.sent) < 400_000  # the index was kept
        assert len(list(Path(os.environ["WDS_STAGES_CACHE"]).glob("indexes/*.wsidx"))) == len(urls)  # no new ones


VERSIONS = {
    "ETag": lambda status: {"ETag": f'"{status.st_mtime_ns}"'},
    "weak ETag": lambda status: {"ETag": f'W/"{status.st_mtime_ns}"'},
    "date": lambda status: {"Last-Modified": formatdate(status.st_mtime, usegmt=True)},
}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_shard_replaced_under_the_same_size_and_headers_is_an_error(urls, server, tmp_path, version):
    server.version, path = VERSIONS[version], tmp_path / "part-001.tar"
    shards = planned(urls)
    assert contents(shards) == SAMPLES
    told = any("If-Match" in asked or "If-Unmodified-Since" in asked for _, asked in server.asked)
    assert told == (version != "weak ETag")
    data = bytearray(path.read_bytes())
    data[100_000] ^= 1  # where no sum looks
    path.write_bytes(data)
    os.utime(path, (2e9, 2e9))
    with pytest.raises(ws.ShardError, match=r"part-001\.tar changed"):
        list(shards)
    assert contents(planned(urls)) == contents(read_streamed([path.with_name("part-000.tar"), path]))


def test_a_server_with_no_versions_is_checked_by_the_sums(urls, server, tmp_path):
    server.version, path = lambda status: {}, tmp_path / "part-001.tar"
    shards = planned(urls)
    assert len(shards) == 12
    path.write_bytes(path.read_bytes().replace(SAMPLES[8]["bin"], SAMPLES[1]["bin"]))
    with pytest.raises(ws.ShardError, match=r"part-001\.tar changed"):
        list(shards)
    assert contents(planned(urls))[8] == SAMPLES[1]


@pytest.mark.parametrize("always", [False, True], ids=["when allowed", "always"])
def test_a_server_that_compresses(source, urls, server, tmp_path, always):
    def answer(request):
        if always or "gzip" in request.headers.get("Accept-Encoding", "gzip"):
            return 200, {"Content-Encoding": "gzip"}, gzip.compress((tmp_path / request.path[1:]).read_bytes(), 1)

    server.answer = answer
    assert contents(source(urls)) == SAMPLES


def test_http_proxy_and_no_proxy(source, urls, server, tmp_path):
    with http_server(tmp_path) as proxy:
        os.environ.update(http_proxy=proxy.url, no_proxy="")
        assert contents(source(urls)) == SAMPLES
        assert server.asked == []
        assert {target.removesuffix(".wsidx") for target, _ in proxy.asked} == set(urls)
        os.environ["no_proxy"] = "127.0.0.1"
        proxy.asked.clear()
        assert (contents(source(urls)), proxy.asked) == (SAMPLES, [])


def test_a_redirect_to_another_server_is_followed_without_the_token(source, urls, server, tmp_path):
    with http_server(tmp_path) as other:
        server.answer = lambda request: (302, {"Location": other.url + request.path})
        assert contents(source(urls, storage_options={"headers": {"Authorization": "Bearer hush"}})) == SAMPLES
    assert {asked["Authorization"] for _, asked in server.asked} == {"Bearer hush"}
    assert {asked["Authorization"] for _, asked in other.asked} == {None}


@pytest.mark.parametrize("own", [{}, {"read_bufsize": 1 << 16}], ids=["common", "only aiohttp's"])
def test_the_options_of_fsspec_still_serve(source, urls, server, own):
    server.answer = lambda request: request.headers["X-Team"] != "7" and (403,)
    options = {"client_kwargs": {"headers": {"X-Team": "7"}, **own}}
    assert contents(source(urls, storage_options=options)) == SAMPLES


def test_gopen_rewrite(source, urls, server, tmp_path):
    os.environ["GOPEN_REWRITE"] = f"mirror://={server.url}/;/old/={tmp_path}/"
    for names in (["mirror://part-000.tar", "/old/part-001.tar"], ["/old/part-000.tar", "mirror://part-001.tar"]):
        samples = list(source(names))
        assert (contents(samples), samples[0]["__url__"]) == (SAMPLES, names[0])


def test_gopen_rewrite_is_applied_once_to_what_is_listed(tmp_path):
    write_samples(tmp_path / "fast", SAMPLES, 2)
    os.environ["GOPEN_REWRITE"] = f"{tmp_path}={tmp_path}/fast"
    assert contents(planned(tmp_path)) == contents(planned(tmp_path / "*.tar")) == SAMPLES
