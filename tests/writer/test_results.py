"""Writer: each sample's result is written once, whatever stops the job."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import (
    ROOT,
    Collect,
    all_keys,
    image_samples,
    image_stage,
    read_streamed,
    tar_bytes,
    torchrun,
    write_samples,
)
from tests.scripts import embed
from wds_stages.writer import runs

STAGES = {
    "buckets": image_stage,
    "padded": lambda: image_stage(remainder="pad"),
    "batched": lambda: ws.batched(5),
    "multiscale": lambda: ws.multiscale_batched(ws.MultiScale(32, 4, divisor=8), transform=ws.fit_image()),
}


def written(folder):
    return sorted((each["__key__"], each["txt"].decode()) for each in read_streamed(sorted(Path(folder).glob("*.tar"))))


def expected(keys):
    return sorted((key, f"of {key}") for key in keys)


def work(out, dataset, stage, stop=None):
    steps = 0
    for steps, batch in enumerate(ws.WebLoader(out.remaining(dataset).compose(stage)), 1):
        out.write(batch, {"txt": [f"of {key}" for key in batch["__key__"]]})
        if steps == stop:
            break
    return steps


@pytest.mark.parametrize("block_size", [None, 30])
@pytest.mark.parametrize("stage", STAGES)
def test_the_first_run_a_later_one_and_one_with_nothing_left(shards, tmp_path, stage, block_size):
    steps = []
    for stop in (3, None, None):
        with ws.Writer(tmp_path / "out/%06d.tar", max_count=7) as out:
            steps.append(work(out, ws.IndexedShards(shards, block_size=block_size), STAGES[stage](), stop))
    assert steps[0] == 3 and steps[1] and not steps[2]
    assert written(tmp_path / "out") == expected(all_keys(86))
    assert not [path.name for path in (tmp_path / "out").iterdir() if path.name.endswith(("partial", "run"))]


def test_ranks_with_no_group_agree_though_one_starts_after_the_other_has_finished(shards, tmp_path):
    for world_size, stop in ((2, 4), (3, None)):
        for rank in range(world_size):
            with ws.Writer(tmp_path / "%06d.tar", max_count=5) as out:
                work(out, ws.IndexedShards(shards, rank=rank, world_size=world_size), image_stage(), stop)
    assert written(tmp_path) == expected(all_keys(86))


def test_more_ranks_than_samples_left(shards, tmp_path):
    with ws.Writer(tmp_path / "%06d.tar") as out:
        work(out, ws.IndexedShards(shards).where("key != '0007'"), image_stage())
    for rank in range(3):
        with ws.Writer(tmp_path / "%06d.tar") as out:
            assert work(out, ws.IndexedShards(shards, rank=rank, world_size=3), image_stage()) == 1
    assert written(tmp_path) == expected(all_keys(86))


def test_a_second_job_on_the_same_pattern_is_refused(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "PATIENCE_SECONDS", 0.1)
    with ws.Writer(tmp_path / "%06d.tar") as first:
        first.remaining(ws.IndexedShards(shards))
        with pytest.raises(FileExistsError, match="another run"), ws.Writer(tmp_path / "%06d.tar") as second:
            second.remaining(ws.IndexedShards(shards))


def test_only_damaged_samples_are_left(tmp_path):
    samples = image_samples(12)
    samples[3]["jpg"], samples[5]["jpg"] = b"no image", samples[5]["jpg"][:-150]
    urls = write_samples(tmp_path / "in", samples)
    for _ in range(2):
        with ws.Writer(tmp_path / "out/%06d.tar") as out:
            work(out, ws.IndexedShards(urls, handler=(errors := Collect())), image_stage())
        assert {error.key for error in errors} == {"0003", "0005"}
    assert written(tmp_path / "out") == expected(set(all_keys(12)) - {"0003", "0005"})


def test_each_sample_of_a_mix_comes_once_also_when_one_part_is_finished(shards, tmp_path):
    parts = {"a": ws.IndexedShards(shards[:2]), "b": ws.IndexedShards(shards[2:])}
    with ws.Writer(tmp_path / "%06d.tar") as out:
        work(out, parts["a"], image_stage())
    for left in (True, False):
        with ws.Writer(tmp_path / "%06d.tar") as out:
            assert bool(work(out, ws.mix(parts, repeats={"a": 3, "b": 0.5}), image_stage())) == left
    assert written(tmp_path) == expected(all_keys(86))


def test_samples_that_share_a_key_are_refused_before_any_work(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.tar").write_bytes(tar_bytes([("same.txt", name.encode())]))
    with ws.Writer(tmp_path / "out/%06d.tar") as out, pytest.raises(ValueError, match=r"'same'.*a\.tar.*b\.tar"):
        out.remaining(ws.IndexedShards(sorted(tmp_path.glob("*.tar"))))


def test_a_key_is_never_written_twice(shards, tmp_path):
    batch = next(iter(ws.IndexedShards(shards).compose(ws.batched(2))))
    with ws.Writer(tmp_path / "%06d.tar") as out:
        out.write(batch, {"txt": ["a", "b"]})
        with pytest.raises(ws.SampleError, match="comes twice"):
            out.write(batch, {"txt": ["c", "d"]})
    with ws.Writer(tmp_path / "%06d.tar") as out, pytest.raises(ws.SampleError, match="already in a finished shard"):
        out.write(batch, {"txt": ["e", "f"]})
    assert sorted(text for _, text in written(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("values", [torch.zeros(3, 2), "ab", torch.tensor(1.0), {"x": [1]}])
def test_entries_that_are_not_one_a_sample_are_refused(tmp_path, values):
    with ws.Writer(tmp_path / "%06d.tar") as out, pytest.raises(ValueError, match=r"emb\.npy.* has 2 samples"):
        out.write({"__key__": ["a", "b"]}, {"emb.npy": values})


def test_values_are_encoded_by_their_names_and_a_row_does_not_carry_its_batch(tmp_path):
    wide = torch.arange(40_000.0, requires_grad=True).reshape(2, -1)
    fields = {"a.npy": wide, "b.pth": wide, "cls": torch.tensor([4, 5]), "json": {"score": torch.tensor([0.5, 1.5])}}
    with ws.Writer(tmp_path / "%06d.tar") as out:
        out.write({"__key__": ["x", "y"]}, fields)
    _, sample = read_streamed(tmp_path.glob("*.tar"))
    assert np.load(io.BytesIO(sample["a.npy"]))[0] == 20_000 == torch.load(io.BytesIO(sample["b.pth"]))[0]
    assert (sample["cls"], json.loads(sample["json"])) == (b"5", {"score": 1.5}) and len(sample["b.pth"]) < 90_000


def test_an_error_keeps_what_was_written_and_max_bytes_ends_a_shard(tmp_path):
    with pytest.raises(KeyError), ws.Writer(tmp_path / "%06d.tar", max_bytes=3000) as out:
        for key in "abc":
            out.write({"__key__": key}, {"txt": f"of {key}", "bin": bytes(2000)})
        raise KeyError
    assert written(tmp_path) == expected("abc") and len([*tmp_path.glob("*.tar")]) == 3


def test_a_stream_has_no_remainder(shards, tmp_path):
    with ws.Writer(tmp_path / "%06d.tar") as out, pytest.raises(TypeError, match="IndexedShards"):
        out.remaining(wds.WebDataset(shards, shardshuffle=False))


def test_a_job_on_real_photos_is_killed_on_two_ranks_and_finished_on_three(photo_shards, tmp_path):
    arguments = ROOT / "tests/scripts/embed.py", Path(photo_shards[0]).parent, tmp_path / "emb/%06d.tar"
    torchrun(2, *arguments, 12, succeeds=False)
    assert 60 <= len(ws.IndexedShards(tmp_path / "emb")) < 240
    torchrun(3, *arguments)
    assert len(ws.IndexedShards(tmp_path / "emb")) == 240
    joined = ws.IndexedShards(photo_shards).join(ws.IndexedShards(tmp_path / "emb")).decode()
    batches = list(joined.compose(embed.stage(7)))
    assert sum(len(batch["__key__"]) for batch in batches) == 240
    assert all(torch.equal(batch["emb.npy"], embed.model(batch["image"])) for batch in batches)
