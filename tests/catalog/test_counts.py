"""The counts of a dataset of several blocks: `plan` makes them, and a run finds them."""

import csv
import json
import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import BUCKETS, image_samples, npy, write_samples
from tests.servers import http_server
from wds_stages.catalog.counts import CountsHome, Tallies
from wds_stages.catalog.tar import index_store
from wds_stages.cli.main import main
from wds_stages.execution.planned.blocks import SourceBlocks

SAMPLES, BLOCKS = image_samples(48), ("--block-size", "12")
SHAPES = ("--buckets", ",".join(f"{shape.height}x{shape.width}" for shape in BUCKETS.shapes))


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command. After `plan`, which gives its report, nothing may be counted again."""

    def command(name, *arguments):
        capsys.readouterr()
        assert main([name, *map(str, arguments), *["--json"] * (name == "plan")]) == 0
        if name == "plan":
            monkeypatch.setattr(SourceBlocks, "_tally", None)
            return json.loads(capsys.readouterr().out)

    return command


def with_manifest(run, folder, samples=SAMPLES, *options):
    run("index", *write_samples(folder, samples, 4), "--manifest", folder / "all.wsset", "--fields=score", *options)
    return folder / "all.wsset"


def steps(urls, choose=lambda shards: shards, **options):
    stage = ws.bucket_batched(BUCKETS, batch_size=16, **options)
    return len(choose(ws.IndexedShards(urls, block_size=12)).compose(stage))


@pytest.mark.parametrize("listed", [True, False])
def test_they_serve_a_stage_that_names_its_field_otherwise(run, tmp_path, listed, monkeypatch):
    urls = write_samples(tmp_path, SAMPLES, 4) if listed else with_manifest(run, tmp_path)
    report = run("plan", *(urls if listed else [urls]), *SHAPES, *BLOCKS)
    if not listed:  # nor does it open the shards for sizes that the manifest has
        monkeypatch.setattr(index_store.IndexStore, "find", None)
    for options in ({}, {"transform": ws.fit_image("jpg")}, {"transform": ws.fit_image("png;jpg")}, {"size": "jpg"}):
        assert steps(urls, **options) == report["steps"]


def test_beside_a_mask_the_field_that_plan_is_given_is_the_transforms(run, tmp_path, monkeypatch):
    masked = [sample | {"mask.png": SAMPLES[0]["jpg"]} for sample in SAMPLES]
    manifest = with_manifest(run, tmp_path, masked, "--size=jpg")
    report = run("plan", manifest, *SHAPES, *BLOCKS, "--size=jpg")
    monkeypatch.setattr(index_store.IndexStore, "find", None)
    assert steps(manifest, transform=ws.fit_image("jpg")) == report["steps"]
    with pytest.raises(TypeError, match="not callable"):  # the masks' sizes are others, and must be counted
        steps(manifest, transform=ws.fit_image("mask.png"))


def test_they_serve_lengths_under_a_budget(run, tmp_path, monkeypatch):
    samples = [{"ids.npy": npy(np.arange(1 + row % 13)), "json": b'{"score": 1}'} for row in range(48)]
    report = run("plan", manifest := with_manifest(run, tmp_path, samples), "--budget=32", *BLOCKS)
    monkeypatch.setattr(index_store.IndexStore, "find", None)
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=32, size="ids.npy")
    assert len(ws.IndexedShards(manifest, block_size=12).compose(stage)) == report["steps"]


def test_they_serve_a_mix_of_a_joined_and_a_filtered_part(run, tmp_path):
    a, b = with_manifest(run, tmp_path / "a"), write_samples(tmp_path / "b", SAMPLES[:20], 1)[0]
    with open(table := tmp_path / "rated.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "stars"), *((f"{row:04d}", row % 4) for row in range(40))])
    chosen = [f"--join=a={table}", "--on=id", "--missing=drop", "--where=a=stars>=2", "--where", "score  != 0"]
    report = run("plan", f"a={a}", f"b={b}", "--repeats=a=2", *chosen, *SHAPES, *BLOCKS)
    parts = {
        "a": ws.IndexedShards(a, block_size=12).join(table, on="id", missing="drop").where("stars >= 2"),
        "b": ws.IndexedShards(b),
    }
    mixed = ws.mix(parts, repeats={"a": 2}).where("score != 0")
    stage = ws.bucket_batched(BUCKETS, batch_size=16, transform=ws.fit_image("jpg"))
    assert (report["samples"], report["steps"]) == (2 * 18 + 18, len(mixed.compose(stage)))


def test_plan_balances_groups(run, tmp_path):
    report = run("plan", with_manifest(run, tmp_path), "--group-by=cls", "--weights=0=1,1=1,2=2", "--total=64")
    assert {name: part["passes"] for name, part in report["parts"].items()} == {"0": 1, "1": 1, "2": 2}


def test_they_go_with_the_manifest_to_a_server(run, tmp_path, monkeypatch):
    report = run("plan", with_manifest(run, tmp_path / "set"), *SHAPES, *BLOCKS, "--where=score > 2")
    with http_server(tmp_path / "set") as server:
        for _ in range(2):
            assert steps(f"{server.url}/all.wsset", lambda shards: shards.where("score > 2")) == report["steps"]
    assert sum(".counts/" in path for path, _ in server.asked) == 1


@pytest.mark.xdist_group("s3")
def test_plan_puts_them_in_the_bucket_and_a_run_does_not(s3, run, tmp_path, monkeypatch):
    s3.put(str(with_manifest(run, tmp_path / "set").parent), "data/counted", recursive=True)
    expected = steps(url := "s3://data/counted/all.wsset")
    assert not s3.exists("data/counted/all.wsset.counts")
    run("plan", url, *SHAPES, *BLOCKS)
    shutil.rmtree(os.environ["WDS_STAGES_CACHE"])
    assert steps(url) == expected


def test_a_shared_index_dir_keeps_them(run, tmp_path):
    urls = write_samples(tmp_path / "set", SAMPLES, 4)
    report = run("plan", *urls, *SHAPES, *BLOCKS, "--index-dir", tmp_path / "shared")
    shutil.rmtree(os.environ["WDS_STAGES_CACHE"])
    shards = ws.IndexedShards(urls, block_size=12, index_dir=tmp_path / "shared")
    assert len(shards.compose(ws.bucket_batched(BUCKETS, batch_size=16))) == report["steps"]


def test_a_stopped_count_goes_on_and_a_damaged_one_is_made_again(tmp_path):
    made = []

    def count(block):
        made.append(block)
        if len(made) == 3:
            raise KeyboardInterrupt
        return {"counts": np.arange(block)}

    tallies = Tallies("key", 4, CountsHome(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        tallies.gather(count)
    assert [len(tally["counts"]) for tally in tallies.gather(count)] == [0, 1, 2, 3]
    (file,) = filter(Path.is_file, tmp_path.rglob("*"))
    file.write_bytes(file.read_bytes()[:-1])
    assert [len(tally["counts"]) for tally in tallies.gather(count)] == [0, 1, 2, 3]
    assert made == [0, 1, 2, 2, 3, 0, 1, 2, 3]


def test_ranks_that_start_at_any_time_count_each_block_once(tmp_path):
    def count(block):
        with open(tmp_path / "log", "a") as log:
            print(block, file=log)
        return {"counts": np.array([block])}

    def rank():
        found = Tallies("key", 100, CountsHome(tmp_path / "counts")).gather(count)
        assert [tally["counts"][0] for tally in found] == list(range(100))

    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(4)]
    for each in ranks:
        each.start()
    assert [each.join(60) or each.exitcode for each in ranks] == [0] * 4
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(100))


def test_a_csv_of_sizes_cannot_be_filtered(tmp_path, capsys):
    (tmp_path / "sizes.csv").write_text("length\n1\n2\n")
    assert main(["plan", str(tmp_path / "sizes.csv"), "--where", "length > 1"]) == 1
    assert "--where needs shards" in capsys.readouterr().err
