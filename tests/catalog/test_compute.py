import copy
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import wds_stages as ws
from tests.helpers import Collect, all_keys, npy, real_keys, tar_bytes, torchrun, write_samples
from tests.servers import http_server, served
from wds_stages.catalog.columns import Column
from wds_stages.catalog.source import Cut
from wds_stages.catalog.tar import indexing, measuring
from wds_stages.cli.main import main

COUNT = 36


def words(n):
    return n % 7 + 1


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(indexing, "usable_cpus", lambda: 2)


@pytest.fixture
def urls(tmp_path):
    samples = [{"txt": b"word " * words(n), "json": b'{"n": %d}' % n} for n in range(COUNT)]
    return write_samples(tmp_path / "data", samples, 4)


class Noting:
    """A function that notes in a file each sample that it is given, and its process."""

    def __init__(self, path):
        self.path, self.lock = path, threading.Lock()  # which cannot be pickled

    def __call__(self, sample):
        with open(self.path, "a") as file:
            print(sample["__key__"], os.getpid(), file=file)
        count = len(sample["txt"].split())
        return {"tokens": np.int64(count), "kind": ["even", "odd"][count % 2], "ids": torch.arange(count)}

    def calls(self):
        """Since it was last asked: the keys, and the processes."""
        lines = [line.split() for line in self.path.read_text().splitlines()] if self.path.exists() else []
        self.path.unlink(missing_ok=True)
        return sorted(key for key, _ in lines), {int(process) for _, process in lines}


@pytest.fixture
def fn(tmp_path):
    return Noting(tmp_path / "calls")


def numbers(dataset):
    return sorted(int(sample["__key__"]) for sample in dataset)


def check(dataset, among=range(COUNT)):
    """The columns of `Noting` reach the samples, and serve filters, groups and sizes."""
    found = {int(s["__key__"]): (s["tokens"], s["kind"], s["ids"]) for s in dataset.decode()}
    assert found == {n: (words(n), ["even", "odd"][words(n) % 2], list(range(words(n)))) for n in among}
    long = [n for n in among if words(n) > 4]
    assert numbers(dataset.where("tokens > 4")) == numbers(dataset.where(lambda row: len(row.ids) > 4)) == long
    assert numbers(dataset.group_by("kind")["odd"]) == [n for n in among if words(n) % 2]
    for size in ("tokens", ws.Count("tokens"), "ids", lambda sample: sample["tokens"]):
        assert sorted(dataset.sizes(size).length) == sorted(map(words, among))
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=16, size=ws.Count("tokens", fields=[]))
    batches = list(dataset.compose(stage))
    assert sorted(map(int, real_keys(batches))) == list(among)
    assert all(
        len(b["tokens"]) * b["tokens"].max() <= 16 and b["tokens"].max() == b["__shape__"].length for b in batches
    )


@pytest.mark.parametrize("block_size", [None, 10])
def test_columns_are_computed_once_and_serve_everywhere(urls, fn, block_size):
    check(ws.IndexedShards(urls, block_size=block_size).compute(fn, id="v1"))
    assert fn.calls()[0] == all_keys(COUNT)
    again = ws.IndexedShards(urls).where("n >= 9").compute(lambda _: pytest.fail("computed again"), id="v1")
    assert (again.get("0012")["tokens"], len(again)) == (words(12), 27)
    ws.IndexedShards(urls).compute(fn, id="v2")
    assert fn.calls()[0] == all_keys(COUNT)


def test_tokens_are_packed_by_their_computed_count(urls, fn):
    def tokenize(sample, shape, rng):
        return {"input_ids": np.ones(len(sample["txt"].split()), np.int64)}

    shards = ws.IndexedShards(urls).compute(fn, id="v1")
    for size in ("tokens", ws.Count("tokens")):
        batches = list(shards.compose(ws.pack_batched(16, size=size, transform=tokenize, collate=ws.pack_collate())))
        assert sum(int((batch["seq_idx"] >= 0).sum()) for batch in batches) == sum(map(words, range(COUNT))) == 141
        assert len(batches) <= 10


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("how", ["compute", "size", "remote"])
def test_a_slow_function_runs_on_all_cores(tmp_path, fn, monkeypatch, shards, how):
    def slow(sample):
        time.sleep(0.01)
        return fn(sample)

    monkeypatch.setattr(indexing, "_PATIENCE_SECONDS", 0.02)
    paths = write_samples(tmp_path / "data", [{"txt": b"a b"}] * 24, shards)
    with http_server(tmp_path / "data") as server:
        dataset = ws.IndexedShards(served(server, paths) if how == "remote" else paths)
        dataset.sizes(lambda sample: slow(sample)["tokens"]) if how == "size" else dataset.compute(slow, id="v1")
    keys, processes = fn.calls()
    assert keys == all_keys(24) and len(processes - {os.getpid()}) >= 2


def test_progress_is_shown_within_shards(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(indexing.tqdm, "update", lambda bar, more: shown.append(bar.n + more))
    paths = write_samples(tmp_path, [{"txt": b"a"}] * 80, 4)
    ws.IndexedShards(paths).compute(lambda _: {"slept": time.sleep(0.02)}, id="v1")
    assert any(done % 1 for done in shown) and shown[-1] == 4


def test_ctrl_c_does_not_wait_for_whole_shards(tmp_path, fn):
    def slow(sample):
        if sample["__key__"] == "0002":
            os.kill(parent, signal.SIGINT)
        time.sleep(0.05)
        return fn(sample)

    parent, paths = os.getpid(), write_samples(tmp_path / "data", [{"txt": b"a"}] * 400, 4)
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt):
        ws.IndexedShards(paths).compute(slow, id="v1")
    while set(multiprocessing.active_children()) - before:
        time.sleep(0.05)
    assert len(fn.calls()[0]) < 100


RANKS = """
import os, sys, time, torch.distributed as dist, wds_stages as ws
dist.init_process_group("gloo")
rank = dist.get_rank()
from wds_stages.catalog.tar import indexing
indexing.usable_cpus = lambda: 2
def count(sample):
    time.sleep(0.03)
    with open(sys.argv[2], "a") as file:
        print(sample["__key__"], rank, file=file)
    return {"tokens": len(sample["txt"].split())}
shards = ws.IndexedShards(sys.argv[1])
dist.barrier()
stage = ws.bucket_batched(ws.LengthBuckets(), budget=16, size="tokens")
tokens = [b["tokens"][b["__real__"]].sum().item() for b in ws.WebLoader(shards.compute(count, id="v1").compose(stage))]
dist.all_gather_object(both := [0, 0], tokens)
assert len(both[0]) == len(both[1]) and sum(both[0] + both[1]) == 141, both
"""


def test_ranks_share_the_work(tmp_path, fn):
    write_samples(tmp_path / "data", [{"txt": b"word " * words(n)} for n in range(COUNT)], COUNT)
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun(2, tmp_path / "ranks.py", tmp_path / "data", fn.path)
    keys, ranks = fn.calls()
    assert keys == all_keys(COUNT)
    assert ranks == {0, 1}


def test_workers_that_are_not_forked_need_no_function(urls, fn):
    shards = ws.IndexedShards(urls, block_size=10).compute(fn, id="v1")
    shards = shards.compute(lambda sample: {"more": sample["tokens"] + 1}, id="more").where("more > 2")
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=16, size="more")
    batches = list(ws.WebLoader(shards.compose(stage), num_workers=2, multiprocessing_context="forkserver"))
    found = {int(key): more for batch in batches for key, more in zip(batch["__key__"], batch["more"].tolist())}
    assert found == {n: words(n) + 1 for n in range(COUNT) if words(n) > 1}
    assert fn.calls()[0] == all_keys(COUNT)


def test_on_a_mix_each_stored_sample_is_computed_once(urls, fn, tmp_path):
    other = ws.IndexedShards(write_samples(tmp_path / "other", [{"txt": b"a " * 9}] * 3))
    groups = ws.IndexedShards(urls, block_size=20).where("n < 4").group_by("n")
    both = ws.mix({**groups, "other": other}, repeats={"other": 2}).compute(fn, id="v1")
    assert fn.calls()[0] == sorted(all_keys(COUNT) + all_keys(3))
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=20, size="tokens")
    found = Counter(
        pair for batch in both.compose(stage) for pair in zip(batch["__source__"], batch["tokens"].tolist())
    )
    assert found == {(0, 1): 1, (1, 2): 1, (2, 3): 1, (3, 4): 1, ("other", 9): 6}


def captions(more):
    return pa.table({"key": all_keys(COUNT), "txt": ["new " * (words(n) + more) for n in range(COUNT)]})


def test_after_a_join_it_sees_the_table_and_follows_its_changes(urls, fn):
    for more, calls in ((3, COUNT), (3, 0), (5, COUNT)):
        shards = ws.IndexedShards(urls).where(lambda row: row.key > "0001").join(captions(more)).compute(fn, id="v1")
        assert {int(s["__key__"]): s["tokens"] for s in shards} == {n: words(n) + more for n in range(2, COUNT)}
        assert len(fn.calls()[0]) == calls
    assert ws.IndexedShards(urls).compute(fn, id="v1").get("0003")["tokens"] == words(3)
    with pytest.raises(ws.SampleError, match=r"sample 0000 .* has no row in table"):
        len(ws.IndexedShards(urls).join(captions(0)[1:]).compute(fn, id="v1"))


def test_a_size_function_after_a_join_sees_each_samples_own_columns(urls, fn):
    shards = ws.IndexedShards(urls).compute(fn, id="v1").join(captions(3))
    sizes = shards.sizes(lambda sample: 100 * sample["tokens"] + len(sample["txt"].split()))
    assert sizes.length.tolist() == [101 * words(n) + 3 for n in range(COUNT)]


def test_samples_with_one_key_keep_their_own_values(tmp_path, fn):
    (path := tmp_path / "s.tar").write_bytes(tar_bytes([("a.txt", b"x"), ("a.txt", b"x y")]))
    assert [sample["tokens"] for sample in ws.IndexedShards(path, shuffle=False).compute(fn, id="v1")] == [1, 2]


def test_a_sample_that_fails_goes_to_the_handler_by_name(urls):
    def ratio(sample):
        return {"ratio": 1 / (json.loads(sample["json"])["n"] - 20)}

    shards = ws.IndexedShards(urls).compute(ratio, id="v1")
    for dataset in (shards, shards.where("ratio > 0"), shards.compose(ws.batched(4))):
        with pytest.raises(ws.SampleError, match=r"sample 0020 in .*part-002.tar failed .*ZeroDivisionError.* new id"):
            len(dataset)
    with pytest.raises(ws.SampleError, match="ZeroDivisionError"):
        shards.sizes(lambda sample: abs(sample["ratio"]))
    assert len(shards.where("n <> 20")) == COUNT - 1
    lenient = ws.IndexedShards(urls, block_size=10, handler=(errors := Collect())).compute(ratio, id="v1")
    assert numbers(lenient) == [n for n in range(COUNT) if n != 20]
    assert [error.key for error in errors] == ["0020"]


def test_a_function_that_always_fails_is_refused_and_may_be_fixed_under_its_id(urls, fn):
    shards = ws.IndexedShards(urls, handler=Collect())
    with pytest.raises(ws.SampleError, match=r"sample 0000 in .*KeyError: 'text'.* any other sample"):
        shards.compute(lambda sample: {"tokens": len(sample["text"])}, id="v1")
    assert shards.compute(fn, id="v1").get("0003")["tokens"] == 4


@pytest.mark.parametrize(
    ("result", "message"),
    [(7, "it returned 7"), ({1: 2}, "it returned"), ({"a": b"x"}, "of type bytes"), ({}, "gave no column")],
)
def test_a_result_that_is_no_record_is_refused_whatever_the_handler(urls, result, message):
    with pytest.raises(ValueError, match=message):
        ws.IndexedShards(urls, handler=Collect()).compute(lambda _: result, id="v1")


def test_a_column_that_some_samples_lack_is_none_there(urls):
    shards = ws.IndexedShards(urls).compute(lambda s: {"rare": 2.5} if s["__key__"] == "0030" else {"é": "ü"}, id="v1")
    assert numbers(shards.where("rare > 2")) == [30]
    assert [(shards.get(key)["rare"], shards.get(key)["é"]) for key in ("0000", "0030")] == [(None, "ü"), (2.5, None)]
    with pytest.raises(ws.SampleError, match=r"sample 0000 .* no size above zero in 'rare'"):
        shards.sizes("rare")


def test_the_function_gets_a_dict_and_only_what_it_uses_is_read(tmp_path, monkeypatch):
    def ways(sample):
        whole = [dict(sample), {**sample}, sample | {}, {} | sample, sample.copy(), copy.deepcopy(sample)]
        return {"same": all(each["txt"] == b"a" and each["npy"] == big for each in whole)}

    big, read = npy(np.zeros(9000)), []
    shards = ws.IndexedShards(write_samples(tmp_path, [{"txt": b"a", "npy": big}]))
    for at, way in enumerate(
        (lambda s: s.get("txt"), lambda s: s.pop("txt"), lambda s: dict(s.items())["txt"], lambda s: [*s.values()][2])
    ):
        assert shards.compute(lambda s, way=way: {"txt": way(s).decode()}, id=str(at)).get("0000")["txt"] == "a"
    assert shards.compute(ways, id="ways").get("0000")["same"] is True
    whole = measuring._Watched.whole
    monkeypatch.setattr(measuring._Watched, "whole", lambda member: read.append(len(member)) or whole(member))
    shards.compute(lambda sample: {"n": len(sample["txt"]) + ("npy" in sample)}, id="few")
    assert read == [1]


def test_remote_shards_are_computed_once(urls, fn):
    with http_server(Path(urls[0]).parent) as server:
        for _ in range(2):
            shards = ws.IndexedShards(served(server, urls)).compute(fn, id="v1")
            assert {int(s["__key__"]): s["tokens"] for s in shards} == {n: words(n) for n in range(COUNT)}
    assert fn.calls()[0] == all_keys(COUNT)


MODULE = """
def count(sample):
    with open({log!r}, "a") as file:
        print(sample["__key__"], 0, file=file)
    count = len(sample["txt"].split())
    rare = {{"key": 1}} if sample["__key__"] == "0001" else {{}}
    return {{"tokens": count, "kind": ["even", "odd"][count % 2], "ids": list(range(count)), **rare}}

def fails(sample):
    return {{"ratio": 1 / int(sample["__key__"])}}
"""


@pytest.fixture
def index(tmp_path, fn, monkeypatch):
    """Runs the command from a folder that has a module, whose name takes the place of MODULE."""
    name = f"lengths_{time.monotonic_ns()}"
    (tmp_path / f"{name}.py").write_text(MODULE.format(log=str(fn.path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    return lambda *arguments: main(["index", *(str(each).replace("MODULE", name) for each in arguments)])


def test_the_command_computes_ahead_in_parts(urls, fn, index, capsys):
    for part, count in ((0, 18), (1, 18), (1, 0)):
        assert index(*urls, "--compute=MODULE:count", "--id=v1", f"--part={part}/2") == 0
        assert len(fn.calls()[0]) == count
    assert "compute(fn, id='v1') has tokens, kind, ids" in capsys.readouterr().out
    assert len(ws.IndexedShards(urls).compute(fn, id="v1").where("tokens = 1")) == 6
    assert fn.calls()[0] == []


def test_a_manifest_holds_the_columns_for_a_machine_with_no_indexes(urls, fn, index, tmp_path):
    manifest, command = tmp_path / "data/train.wsset", ["--compute=MODULE:count", "--id=v1"]
    for part in ("--part=0/2", "--part=1/2"):
        assert index(*urls[:3], "--manifest", manifest, *command, part) == 0
    assert index(*urls[:3], "--manifest", manifest) == 0
    assert index(*urls, "--manifest", manifest) == 1  # the new shard needs the function
    assert index(*urls, "--manifest", manifest, *command) == index(manifest, "--manifest", manifest, "--fields=n") == 0
    assert fn.calls()[0] == all_keys(COUNT)
    assert sorted(pq.read_table(manifest)["tokens"].to_pylist()) == sorted(map(words, range(COUNT)))
    moved = shutil.copytree(manifest.parent, tmp_path / "moved", ignore=shutil.ignore_patterns("*.wsidx"))
    shards = ws.IndexedShards(moved / "train.wsset", block_size=20).compute(fn, id="v1")
    assert len(shards.where("tokens > 4")) == 15 and not list(moved.glob("*.wsidx"))
    assert numbers(shards.where("key = 1")) == [1]
    check(pickle.loads(pickle.dumps(shards)))
    with http_server(moved) as server:
        remote = ws.IndexedShards(f"{server.url}/train.wsset").compute(fn, id="v1")
        assert {int(s["__key__"]): s["tokens"] for s in remote} == {n: words(n) for n in range(COUNT)}
    assert fn.calls()[0] == []


def test_a_manifest_that_lacks_them_takes_them_from_the_indexes(urls, fn, index, tmp_path):
    index(*urls, "--manifest", manifest := tmp_path / "bare.wsset")
    assert numbers(ws.IndexedShards(manifest).compute(fn, id="v1").where("tokens = 7")) == list(range(6, COUNT, 7))


def test_the_command_names_what_fails(urls, index, capsys, tmp_path):
    assert index(*urls, "--compute=MODULE:fails", "--id=f", "--manifest=f.wsset") == 0
    assert "sample 0000 in" in capsys.readouterr().err
    with pytest.raises(ws.SampleError, match=r"sample 0000 .*ZeroDivisionError"):
        len(ws.IndexedShards("f.wsset").compute(print, id="f"))
    for given, message in (
        ("--compute=MODULE:cuont", "cannot be imported"),
        ("--compute=lengths.py:count", "takes MODULE:FUNCTION"),
        ("--compute=math:pi", "is not a function"),
        ("--compute=math:sqrt", "TypeError"),
        ("--id=v1", "pass that too"),
    ):
        assert index(*urls, given) == 1
        assert message in capsys.readouterr().err


def test_a_new_column_is_one_small_class(urls):
    @dataclass(frozen=True)
    class Bytes(Column):
        id = "bytes of txt"

        def __call__(self, sample):
            return len(sample["txt"])

    for _ in range(2):
        (values,) = ws.IndexedShards(urls).source.columns(Cut(), [Bytes()])
        assert values.tolist() == [5 * words(n) for n in range(COUNT)]
        Bytes.__call__ = None  # the second time it is kept


def test_computed_tokens_are_packed_with_no_size_given(tmp_path):
    shards = ws.IndexedShards(write_samples(tmp_path, [{"txt": b"a" * n} for n in range(1, 9)]))
    tokens = shards.compute(lambda sample: {"input_ids": list(sample["txt"])}, id="bytes")
    (batch,) = tokens.compose(ws.pack_batched(36))
    assert batch["input_ids"].tolist() == [[ord("a")] * 36]
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=16, collate=ws.dict_collate_and_pad("input_ids"))
    assert max(batch["input_ids"].numel() for batch in tokens.compose(stage)) <= 16
