import multiprocessing
import os
import pickle
import tempfile
import time
from pathlib import Path

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import (
    BUCKETS,
    Collect,
    all_keys,
    image_samples,
    image_stage,
    npy,
    real_keys,
    run,
    summary,
    write_samples,
)
from wds_stages.plans.by_block import BlockCourse
from wds_stages.plans.position import Position
from wds_stages.storage import scratch


def on_ranks(urls, ranks, stage):
    return [list(ws.IndexedShards(urls, rank=rank, world_size=ranks).compose(stage)) for rank in range(ranks)]


@pytest.mark.parametrize(("count", "shards", "ranks"), [(40, 1, 3), (40, 13, 2), (2, 2, 5), (9, 12, 4)])
def test_any_shards_on_any_ranks(tmp_path, count, shards, ranks):
    urls = write_samples(tmp_path, image_samples(count), shards)
    epochs = on_ranks(urls, ranks, image_stage())
    assert len({len(batches) for batches in epochs}) == 1
    assert sorted(key for batches in epochs for key in real_keys(batches)) == all_keys(count)
    plain = [ws.IndexedShards(urls, rank=rank, world_size=ranks) for rank in range(ranks)]
    assert sorted(sample["__key__"] for dataset in plain for sample in dataset) == all_keys(count)
    assert all(len(dataset) == sum(1 for _ in ws.WebLoader(dataset)) for dataset in plain)


def test_it_follows_plan_epoch(shards):
    source, stage = ws.IndexedShards(shards, seed=5, rank=2, world_size=3), image_stage()
    plan = ws.plan_epoch(source.sizes(), stage, world_size=3, seed=5, epoch=4, shards=[15, 15, 14, 14, 14, 14])
    (dataset := source.compose(stage)).set_epoch(4)
    assert [list(map(int, b["__key__"])) for b in dataset] == [
        plan.batch(n, 2).indices.tolist() for n in range(len(plan))
    ]


def test_samples_come_in_one_order_on_any_worker_count(shards):
    orders = [[s["__key__"] for s in ws.WebLoader(ws.IndexedShards(shards), num_workers=n)] for n in (0, 3)]
    assert orders[0] == orders[1] != all_keys(86)
    assert [sample["__key__"] for sample in ws.IndexedShards(shards, shuffle=False)] == all_keys(86)


def test_a_sample_has_the_same_pixels_on_any_world_size(shards):
    def pixels(ranks):
        batches = [batch for epoch in on_ranks(shards, ranks, image_stage()) for batch in epoch]
        return {key: image.tolist() for batch in batches for key, image in zip(batch["__key__"], batch["image"])}

    assert pixels(1) == pixels(3)


@pytest.mark.parametrize(("method", "persistent"), [("fork", False), ("fork", True), ("forkserver", True)])
def test_a_stock_loader_works_and_set_epoch_reaches_its_workers(shards, method, persistent):
    dataset = ws.IndexedShards(shards).compose(image_stage())
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": persistent}
    loader, epochs = DataLoader(dataset, batch_size=None, **options), []
    for epoch in (0, 1):
        dataset.set_epoch(epoch)
        epochs.append([summary(batch) for batch in loader])
        assert epochs[-1] == [summary(batch) for batch in pickle.loads(pickle.dumps(dataset))]
    assert epochs[0] != epochs[1]


def test_a_lambda_in_where_reaches_spawned_workers(shards):
    least = 8
    dataset = ws.IndexedShards(shards).where(lambda row: row.score >= least, fields=["score"]).compose(image_stage())
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="forkserver")
    assert sorted(real_keys(batch for batch in loader)) == [key for key in all_keys(86) if key[-1] in "89"]


def test_workers_share_one_plan_and_are_sent_no_sizes(tmp_path, monkeypatch):
    resume = BlockCourse.stretch
    monkeypatch.setattr(BlockCourse, "stretch", lambda *a: (tmp_path / f"by-{os.getpid()}").touch() or resume(*a))
    urls = write_samples(tmp_path, [{"npy": npy([0] * (1 + n % 7))} for n in range(3000)])
    dataset = ws.IndexedShards(urls).compose(ws.bucket_batched(ws.LengthBuckets(), batch_size=100))
    loader = DataLoader(dataset, batch_size=None, num_workers=3, multiprocessing_context="fork")
    assert len(real_keys(batch for batch in loader)) == 3000
    assert len(list(tmp_path.glob("by-*"))) == 1
    assert len(dataset) == 30
    assert len(pickle.dumps(dataset)) < 4000


def test_steps_before_the_stage(shards):
    source = ws.IndexedShards(shards).decode("pil").rename(picture="jpg").map_dict(cls=float)
    dataset = source.map(lambda s: None if s["__key__"] == "0007" else s).compose(image_stage())
    batches = list(loader := ws.WebLoader(dataset))
    assert sorted(real_keys(batches)) == [key for key in all_keys(86) if key != "0007"]
    assert (len(batches), loader.stats()["skipped"], loader.stats()["repeated"]) == (len(dataset), 1, 1)
    assert sum(len(labels) for _, labels in source.to_tuple("picture", "cls").compose(image_stage())) == 86


@pytest.mark.parametrize("step", [wds.select(bool), wds.shuffle(5), wds.batched(2), wds.split_by_worker])
def test_other_steps_before_the_stage_are_refused(shards, step):
    with pytest.raises(ValueError, match=r"\.where\("):
        ws.IndexedShards(shards).compose(step).compose(image_stage())


def test_a_step_after_the_stage_that_can_change_the_count_makes_len_raise(shards):
    dataset = ws.IndexedShards(shards).compose(image_stage())
    assert (
        len(dataset.map(dict))
        == len(dataset)
        == len(ws.WebLoader(wds.DataPipeline(ws.IndexedShards(shards), image_stage())))
    )
    for unknown in (dataset.select(bool), ws.WebLoader(dataset.select(bool)), ws.WebLoader(dataset).select(bool)):
        with pytest.raises(TypeError, match="can change the count"):
            len(unknown)
        assert len(real_keys(unknown)) == 86
    with pytest.raises(ValueError, match="dropped a batch"):
        list(ws.WebLoader(dataset.map(lambda batch: None if "0003" in batch["__key__"] else batch)))
    with pytest.raises(ValueError, match="remove with_epoch"):
        dataset.with_epoch(3)


@pytest.fixture
def flawed(tmp_path):
    """Sample 3 cannot be measured, and 5 cannot be decoded."""
    samples = image_samples(30)
    samples[3]["jpg"], samples[5]["jpg"] = b"", samples[5]["jpg"][:-150]
    return write_samples(tmp_path, samples, 2)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_bad_samples_keep_the_ranks_in_step(flawed, batch_size):
    epochs = on_ranks(flawed, 2, image_stage(batch_size, handler=(errors := Collect())))
    batches = epochs[0] + epochs[1]
    assert len(epochs[0]) == len(epochs[1])
    assert sorted(real_keys(batches)) == [key for key in all_keys(30) if key not in ("0003", "0005")]
    assert sorted(str(error)[7:11] for error in errors) == ["0003", "0003", "0005"]
    assert all(BUCKETS.assign(ws.Shape(*size)) == b["__shape__"] for b in batches for size in b["original_size"])


def test_a_stand_in_for_a_failed_batch_has_its_own_length_within_the_budget(tmp_path):
    def only_the_longest(sample, shape, rng):
        if sample["__key__"] != "0004":
            raise ValueError("broken")
        return {"ids": [0] * 9}

    urls = write_samples(tmp_path, [{"npy": npy([0] * n)} for n in (2, 2, 2, 2, 9)])
    buckets = ws.LengthBuckets([2, 10], pad_multiple=2)
    stage = ws.bucket_batched(buckets, budget=10, transform=only_the_longest, handler=Collect())
    batches = list(ws.IndexedShards(urls).compose(stage))
    assert real_keys(batches) == ["0004"]
    assert [(batch["__key__"], batch["__shape__"].length) for batch in batches] == [(["0004"], 10)] * 2


def test_either_handler_serves_and_the_default_raises(flawed):
    assert len(real_keys(ws.IndexedShards(flawed, handler=Collect()).compose(image_stage()))) == 28
    with pytest.raises(ws.SampleError, match=r"sample 0003 in .*part-000\.tar has an empty image"):
        len(ws.IndexedShards(flawed).compose(image_stage()))


def test_a_handler_may_not_stop_one_rank_of_several(flawed):
    stage = ws.multiscale_batched(ws.MultiScale(64, 2), transform=ws.fit_image(), handler=wds.ignore_and_stop)
    assert len(real_keys(*on_ranks(flawed, 1, stage))) < 29
    with pytest.raises(ValueError, match="leave the other ranks waiting"):
        on_ranks(flawed, 2, stage)


def test_a_handler_that_skips_everything_ends_in_an_error(shards):
    stage = ws.bucket_batched(BUCKETS, batch_size=4, transform=lambda *_: 1 / 0, handler=wds.ignore_and_continue)
    with pytest.raises(ValueError, match=r"skipped everything.*ZeroDivisionError"):
        list(ws.IndexedShards(shards).compose(stage))


def test_an_over_budget_sample_is_named_once_for_all_epochs(tmp_path):
    urls = write_samples(tmp_path, [{"npy": npy([0] * n)} for n in (3, 50, 4)])
    loader = ws.WebLoader(
        ws.IndexedShards(urls).compose(ws.bucket_batched(ws.LengthBuckets(), budget=9, handler=(errors := Collect())))
    )
    assert sorted(real_keys(loader)) == sorted(real_keys(loader)) == ["0000", "0002"]
    assert "sample 0001 in" in str(*errors) and "50 long, over the budget of 9" in str(*errors)
    assert loader.stats()["skipped"] == 1


def test_the_launcher_of_lightning_cannot_make_every_rank_rank_0(shards):
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(RuntimeError, match="no RANK"):
        len(ws.IndexedShards(shards))


@pytest.mark.parametrize("end", ["pass", "os._exit(0)"])
def test_temporary_files_go_at_exit_and_after_a_kill(end, shards, tmp_path):
    script = f"import os, wds_stages as ws; len(shards := ws.IndexedShards({shards})); print(os.listdir('.')); {end}"
    assert "wds-stages-" in run("-c", script, cwd=tmp_path, warm=True, TMPDIR=str(tmp_path))
    deadline = time.monotonic() + 20
    while list(tmp_path.glob("wds-stages-*")):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_what_a_crash_of_the_machine_left_goes_with_the_next_run(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ended = int(run("-c", "import os; print(os.getpid())"))
    (left := tmp_path / f"{scratch._prefix()}{ended}-left").mkdir()
    len(ws.IndexedShards(shards))
    assert not left.exists()


def test_workers_on_different_passes_do_not_remove_a_plan_in_the_making(shards):
    dataset, fork = ws.IndexedShards(shards), multiprocessing.get_context("fork")
    len(dataset)

    def passes(first):
        for epoch in range(first, first + 100):
            assert dataset.prepare(Position(epoch)).stretch.steps == 86

    workers = [fork.Process(target=passes, args=(first,)) for first in (0, 100, 200, 300)]
    for worker in workers:
        worker.start()
    assert [worker.join(60) or worker.exitcode for worker in workers] == [0] * 4


def test_old_plans_do_not_pile_up(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader = ws.WebLoader(ws.IndexedShards(shards))
    assert [sum(1 for _ in loader) for _ in range(6)] == [86] * 6
    assert len(list(Path(tmp_path).rglob("share"))) == 2
