import json

import pytest

import wds_stages as ws
from tests.helpers import write_samples
from wds_stages.catalog.tar.source import AllSamples
from wds_stages.cli.main import main


@pytest.fixture
def folders(tmp_path):
    for name, count in (("a", 300), ("b", 100)):
        write_samples(tmp_path / name, [{"json": str([1] * (1 + n % 9)).encode()} for n in range(count)], 10)
    return str(tmp_path / "a"), str(tmp_path / "b")


def plan(capsys, *arguments):
    assert main(["plan", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_several_weighted_datasets(folders, capsys):
    named = [f"big={folders[0]}", f"small={folders[1]}"]
    for weights in ("1,1", "small=2, big=2"):
        parts = plan(capsys, *named, "--weights", weights)["parts"]
        assert parts["small"] == {"asked_share": 0.5, "real_share": 0.5, "passes": 2}
    assert plan(capsys, *folders, "--repeats", "1,3")["samples"] == 600
    assert main(["plan", *named, "--temperature", "inf"]) == 0
    assert "small     50.00%      50.00%         2" in capsys.readouterr().out
    assert main(["plan", *named, "--weights", "1,x"]) == 1


def test_mixing_and_bytes_read(folders, capsys):
    ordered, mixed = (plan(capsys, folders[0], "--buckets", "length:9", "--shuffle", how) for how in ("none", "lanes"))
    assert ordered["shards_per_batch"] < 2 < 7 < mixed["shards_per_batch"] <= mixed["shards_in_20_steps"] == 10
    assert 1 <= mixed["bytes_per_byte"] <= 1.1


def test_it_makes_a_runs_counts_ahead(folders, capsys, monkeypatch):
    report = plan(capsys, folders[0], "--block-size", "50", "--ranks", "2")
    loaded, block = [], AllSamples.block
    monkeypatch.setattr(AllSamples, "block", lambda self, cut, request: loaded.append(cut) or block(self, cut, request))
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=16)
    steps = len(ws.IndexedShards(folders[0], block_size=50, rank=0, world_size=2).compose(stage))
    assert (report["blocks"], report["samples"], report["steps"], len(loaded)) == (6, 300, steps, 1)


def test_a_join_on_the_shard_and_the_key(folders, capsys, tmp_path):
    (table := tmp_path / "t.csv").write_text("shard,key,n\na/part-000.tar,0001,1\nb/part-000.tar,0001,2\n")
    options = ["--join", str(table), "--missing=drop", "--buckets=length:9"]
    assert plan(capsys, *folders, *options, "--on=shard,key", "--to=url,key", "--where=n = 2")["samples"] == 1


def test_phases(folders, capsys):
    named = [f"{name}={folder}" for name, folder in zip("ab", folders)]
    report = plan(capsys, *named, "--phase", "60:3,1", "--phase", "2e1: b=1")
    assert [phase["parts"]["a"]["real_share"] for phase in report["phases"]] == [0.75, 0]
    assert report["steps"] == report["phases"][0]["steps"] > report["phases"][1]["steps"]
    assert main(["plan", *named, "--phase", "3,1"]) == 1
    assert "--phase takes a total and weights" in capsys.readouterr().err
