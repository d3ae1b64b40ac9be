import itertools
import json
import os
import pickle
import shutil
import signal
import warnings
from collections import Counter

import pytest
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import BUCKETS, ROOT, all_keys, image_stage, real_keys, streamed, summary, write_samples
from wds_stages import Shape
from wds_stages.catalog.tar.reader import OpenShard

FIT = ws.fit_image(output="tensor", crop="random")


def multigrid(batch_size=1):
    return ws.Multigrid(Shape(16, 16), batch_size, milestones=[0, 8, 16, 20])


def loaders(urls, ranks, stage, state=None, **options):
    result = [
        ws.WebLoader(ws.IndexedShards(urls, rank=r, world_size=ranks).compose(stage), **options) for r in range(ranks)
    ]
    for loader in result if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return result


def take(group, steps=None):
    """Runs all ranks for some steps; gives their batches and their one state."""
    batches = [batch for loader in group for batch in itertools.islice(loader, steps)]
    assert all(loader.state_dict() == group[0].state_dict() for loader in group)
    return batches, group[0].state_dict()


@pytest.mark.parametrize(("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_epochs_advance_and_can_be_set(shards, method, persistent):
    dataset = ws.IndexedShards(shards).compose(image_stage())
    plain = ws.WebLoader(dataset)
    expected = [[summary(batch) for batch in plain] for _ in range(3)]
    loader = ws.WebLoader(dataset, num_workers=2, multiprocessing_context=method, persistent_workers=persistent)
    next(iter(loader))  # a look at one batch changes nothing
    assert [[summary(batch) for batch in loader] for _ in range(2)] == expected[:2]
    batches = iter(loader)
    loader.set_epoch(0)  # Lightning calls iter first, and stops after len batches
    assert [summary(next(batches)) for _ in range(len(loader))] == expected[0]
    assert (loader.epoch, loader.step) == (1, 0)
    assert isinstance(loader, wds.WebLoader) and not isinstance(loader, torch.utils.data.DataLoader)


def test_the_state_is_small_plain_and_counts_only_what_was_handed_over(shards):
    (loader,) = loaders(shards, 1, image_stage(), num_workers=2, prefetch_factor=4)
    _, state = take([loader], 3)
    assert json.loads(json.dumps(state)) == state
    assert len(json.dumps(state)) < 600
    (resumed,) = loaders(shards, 1, image_stage(), state)
    resumed.set_epoch(0)
    assert (resumed.step, len(resumed), sum(1 for _ in resumed)) == (3, len(loader), len(loader) - 3)


def test_resuming_reads_nothing_that_it_skips(shards, monkeypatch):
    _, state = take(loaders(shards, 1, image_stage()), 20)
    read, sample = [], OpenShard.read
    monkeypatch.setattr(OpenShard, "read", lambda shard, at: read.extend(at) or sample(shard, at))
    assert len(real_keys(*loaders(shards, 1, image_stage(), state))) == len(read) > 0


@pytest.mark.parametrize(
    "make",
    [
        image_stage,
        lambda n: ws.bucket_batched(BUCKETS, batch_size=dict.fromkeys(BUCKETS.shapes, n), remainder="pad"),
        lambda n: ws.bucket_batched(ws.LengthBuckets(), budget=2000 * n, size=lambda s: len(s["jpg"])),
        lambda n: ws.bucket_batched(ws.VideoBuckets({1: [(16, 16, 1), (32, 32, 1)]}), batch_size=n),
        lambda n: ws.multiscale_batched(ws.MultiScale(16, n, divisor=4, min_scale=0.8)),
    ],
    ids=["aspect", "by shape", "length", "video", "multiscale"],
)
def test_after_each_change_of_ranks_or_batch_size_the_rest_is_the_unseen(shards, make):
    seen, state, done = [], None, 0
    for ranks, size, steps in [(2, 3, 3), (3, 3, 2), (3, 2, 1), (2, 4, None)]:
        group = loaders(shards, ranks, make(size), state)
        length = len(group[0])
        batches, state = take(group, steps)
        assert batches[0].get("__step__", done) == done
        seen, done = seen + real_keys(batches), done + len(batches) // ranks
    assert sorted(seen) == all_keys(86)
    assert (length, state["epoch"], state["legs"]) == (done, 1, [])
    assert next(iter(group[0])).get("__step__", done) == done


@pytest.mark.filterwarnings("ignore:.*never seen")
def test_a_resize_that_drops_all_the_rest_ends_the_epoch(shards):
    stage = image_stage(remainder="drop")
    _, state = take(loaders(shards, 1, stage), 18)
    batches, state = take(loaders(shards, 4, stage, state))
    assert (batches, state["epoch"]) == ([], 1)


def test_version_1_of_the_state_resumes(tmp_path):
    saved = json.loads((ROOT / "tests/formats/state-1.json").read_text())
    urls = write_samples(tmp_path, [{"json": str([1] * (1 + n % 9)).encode()} for n in range(60)], 3)
    batches, _ = take(loaders(urls, 2, ws.bucket_batched(ws.LengthBuckets(), budget=24), saved["state"]))
    assert sorted(real_keys(batches) + saved["seen"]) == all_keys(60)


def test_a_state_from_other_data_is_refused_with_what_differs(shards, tmp_path):
    _, state = take(loaders(shards, 1, image_stage()), 2)
    moved = [shutil.copy(url, tmp_path) for url in shards]
    assert loaders(moved, 1, image_stage(), state)[0].step == 2
    for dataset, message in [
        (ws.IndexedShards(shards[:5]).compose(image_stage()), "shards is 5 here and 6 in the state"),
        (ws.IndexedShards(shards[::-1]).compose(image_stage()), "shard contents"),
        (ws.IndexedShards(shards, seed=1).compose(image_stage()), "seed is 1 here and 0"),
        (ws.IndexedShards(shards).where(lambda r: r.width > 40).compose(image_stage()), "samples in use"),
        (ws.IndexedShards(shards).compose(ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=4)), "its buckets"),
        (ws.IndexedShards(shards).compose(image_stage(size=lambda _: (5, 5))), "plan comes out differently"),
        (streamed(shards).compose(image_stage()), "source is 'streamed'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ws.WebLoader(dataset).load_state_dict(state)
    for bad, message in [
        ({}, "not a loader's state"),
        (state | {"version": 9}, "upgrade"),
        (state | {"legs": 1}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaders(shards, 1, image_stage())[0].load_state_dict(bad)


@pytest.mark.parametrize("source", [streamed, ws.IndexedShards])
@pytest.mark.parametrize("workers", [0, 2, 3])
def test_the_multigrid_step_is_right_across_epochs_and_after_resume(shards, source, workers):
    def make():
        stage = ws.multigrid_batched(multigrid(), transform=FIT)
        return ws.WebLoader(source(shards).compose(stage), num_workers=workers, steps=7)

    loader, resumed, jumped = make(), make(), make()
    batches = [*loader, *itertools.islice(loader, 4)]
    resumed.load_state_dict(loader.state_dict())
    jumped.set_epoch(3)
    batches += [*resumed, *resumed, *jumped]
    assert [batch["__step__"] for batch in batches] == list(range(28))
    for step, batch in enumerate(batches):
        asked = multigrid().at(step)
        assert (batch["image"].shape, batch["__lr_scale__"]) == ((asked.batch_size, 3, *asked.shape.hw), asked.lr_scale)
        assert batch["__real__"].all()


def test_a_planned_multigrid_resumes_exactly_and_through_resizes(shards):
    stage = ws.multigrid_batched(multigrid(), transform=FIT)
    whole, _ = take(loaders(shards, 1, stage))
    assert len(whole) == 20
    _, state = take(loaders(shards, 1, stage), 13)
    assert [summary(b) for b in take(loaders(shards, 1, stage, state))[0]] == [summary(b) for b in whole[13:]]
    seen, state = Counter(), None
    for ranks, size, steps in [(2, 1, 3), (3, 1, 5), (1, 2, 12), (2, 1, 4)]:
        batches, state = take(loaders(shards, ranks, ws.multigrid_batched(multigrid(size)), state), steps)
        seen.update(real_keys(batches))
        assert len(seen) == 86 or max(seen.values()) == 1
        assert max(seen.values()) - min(seen.values()) <= 1
    assert batches[-1]["__step__"] == 23


@pytest.mark.parametrize("workers", [0, 3])
def test_streamed_steps_are_exact_and_the_next_epoch_goes_on(shards, workers):
    dataset = streamed(shards).compose(image_stage(2))
    whole = [batch["__key__"] for batch in ws.WebLoader(dataset, num_workers=workers)]
    loader, epochs = ws.WebLoader(dataset, num_workers=workers, steps=7), []
    for epoch in range(12):
        loader.set_epoch(epoch)
        epochs.append([batch["__key__"] for batch in loader])
    assert {len(loader), *map(len, epochs)} == {7}
    assert [keys for epoch in epochs[:5] for keys in epoch] == whole[:35]


def test_with_epoch_is_read_as_steps(shards):
    length = ws.epoch_length(86, 4, num_workers=3)
    dataset = streamed(shards).compose(image_stage()).with_epoch(length.per_worker)
    loader = ws.WebLoader(dataset, num_workers=3)
    assert len(loader) == sum(1 for _ in loader) == length.per_rank == 24
    assert dataset.nsamples == length.per_worker
    assert sum(1 for _ in ws.WebLoader(dataset).with_epoch(5)) == 5
    with pytest.raises(ValueError, match="with_epoch"):
        ws.WebLoader(dataset.with_epoch(0))


def test_workers_or_ranks_with_no_data_never_hang(shards):
    source = streamed(shards[:1], empty_check=False)
    assert sum(1 for _ in ws.WebLoader(source.compose(image_stage()), num_workers=3, steps=20)) == 20
    with pytest.raises(ValueError, match="has no samples"):
        list(ws.WebLoader(source.compose(ws.multigrid_batched(multigrid())), num_workers=2, steps=9))
    empty = streamed(shards[:1], empty_check=False, nodesplitter=ws.split_by_rank(1, 2))
    with pytest.raises(ValueError, match="ran dry"):
        list(ws.WebLoader(empty.compose(image_stage()), steps=3))


def test_a_finite_stream_on_several_ranks_warns_of_the_hang(shards):
    dataset = streamed(shards, nodesplitter=ws.split_by_rank(0, 2)).compose(image_stage())
    with pytest.warns(UserWarning, match="will hang; pass steps="):
        next(iter(ws.WebLoader(dataset)))
    endless = streamed(shards, resampled=True, nodesplitter=ws.split_by_rank(0, 2)).compose(image_stage())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert next(iter(ws.WebLoader(dataset, steps=2))) and next(iter(ws.WebLoader(endless)))


def test_two_loaders_in_one_process_keep_apart(shards):
    stage = ws.multiscale_batched(ws.MultiScale(16, 2, divisor=4))
    first, second = (ws.WebLoader(streamed(shards).compose(stage), steps=5) for _ in range(2))
    second.set_epoch(2)
    assert [(a["__step__"], b["__step__"]) for a, b in zip(first, second)] == [(n, n + 10) for n in range(5)]


def test_a_loader_pickles_and_composes(shards):
    (loader,) = loaders(shards, 1, image_stage())
    loader.set_epoch(2)
    copy, mapped = pickle.loads(pickle.dumps(loader)), loader.map(summary)
    assert [summary(batch) for batch in copy] == list(mapped)
    assert loader.epoch == 3


def test_a_killed_worker_is_an_error(shards):
    stage = ws.bucket_batched(BUCKETS, batch_size=4, transform=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=r"killed|exited unexpectedly"):
        list(*loaders(shards, 1, stage, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"shuffle": True}, {"in_order": False}])
def test_options_that_would_break_the_plan_are_refused(shards, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        loaders(shards, 1, image_stage(), **options)
