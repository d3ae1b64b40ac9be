"""What every stage promises, whatever its buckets or schedule, in both ways of running."""

import pickle

import pytest
import torch
import webdataset as wds

import wds_stages as ws
from tests.helpers import BUCKETS, all_keys, real_keys, streamed, summary
from wds_stages import Shape

FIT = ws.fit_image(output="tensor", crop="random_resized", flip=True)


class Halves:
    """A user's buckets."""

    shapes = (Shape(8, 16), Shape(16, 8))

    def assign(self, size, rng=None):
        return self.shapes[size.height > size.width]


class Growing:
    """A user's schedule."""

    def at(self, step, seed=0):
        return ws.Step(Shape(8 + step // 4, 8), 3 + step % 2)


def file_size(sample):
    return len(sample["jpg"])


STAGES = {
    "aspect": lambda **o: ws.bucket_batched(BUCKETS, batch_size=4, transform=FIT, **o),
    "budget": lambda **o: ws.bucket_batched(BUCKETS, budget=2000, transform=FIT, **o),
    "video": lambda **o: ws.bucket_batched(
        ws.VideoBuckets({1: [(16, 16, 1), (32, 32, 1)]}), batch_size=4, transform=FIT, **o
    ),
    "edges": lambda **o: ws.bucket_batched(ws.LengthBuckets([1300, 1500]), budget=7000, size=file_size, **o),
    "bands": lambda **o: ws.bucket_batched(ws.LengthBuckets(), budget=7000, size=file_size, **o),
    "own buckets": lambda **o: ws.bucket_batched(Halves(), batch_size=4, transform=FIT, **o),
    "multiscale": lambda **o: ws.multiscale_batched(ws.MultiScale(16, 3, divisor=4), transform=FIT, **o),
    "own schedule": lambda **o: ws.multiscale_batched(Growing(), transform=FIT, **o),
}


@pytest.fixture(params=STAGES)
def make(request):
    return STAGES[request.param]


@pytest.mark.parametrize("source", [streamed, ws.IndexedShards])
@pytest.mark.parametrize("remainder", ["partial", "pad"])
def test_each_sample_once_in_labelled_batches(make, source, remainder, shards):
    loader = ws.WebLoader(source(shards).decode().compose(make(remainder=remainder)), num_workers=2)
    batches = list(loader)
    assert sorted(real_keys(batches)) == all_keys(86)
    for batch in batches:
        count = len(batch["__key__"])
        assert (batch["__real__"].dtype, type(batch["__shape__"])) == (torch.bool, Shape)
        assert len(batch["__url__"]) == len(batch["__real__"]) == len(batch["json"]["score"]) == count
        assert batch["cls"].tolist() == [int(key) % 3 for key in batch["__key__"]]
        assert "image" not in batch or batch["image"].shape == (count, 3, *batch["__shape__"].hw)
    repeats = sum(len(batch["__key__"]) for batch in batches) - 86
    assert loader.stats() == {"batches": len(batches), "emitted": 86, "repeated": repeats, "dropped": 0, "skipped": 0}


@pytest.mark.filterwarnings("ignore:.*never seen")
@pytest.mark.parametrize("source", [streamed, ws.IndexedShards])
def test_what_is_dropped_is_counted(make, source, shards):
    loader = ws.WebLoader(source(shards).compose(make(remainder="drop")))
    seen = real_keys(loader)
    assert len(set(seen)) == len(seen) == loader.stats()["emitted"] == 86 - loader.stats()["dropped"]


def test_a_stage_pickles_keeps_no_progress_and_runs_anywhere(make, shards):
    stage, samples = make(), list(streamed(shards))
    expected = [summary(batch) for batch in stage(samples)]
    for again in (
        stage(samples),
        pickle.loads(pickle.dumps(stage))(iter(samples)),
        wds.DataPipeline([samples], stage),
        wds.WebLoader(streamed(shards).compose(stage), batch_size=None, num_workers=1),
    ):
        assert [summary(batch) for batch in again] == expected


def test_a_planned_epoch_ignores_the_worker_count_and_resumes_at_every_step(make, shards):
    def loader(workers=0):
        return ws.WebLoader(ws.IndexedShards(shards, seed=3, rank=1, world_size=2).compose(stage), num_workers=workers)

    stage = make()
    whole, epochs, states = loader(2), [], []
    for _ in range(2):
        length = len(whole)
        epochs.append([(summary(batch), states.append(whole.state_dict()))[0] for batch in whole])
        assert len(epochs[-1]) == length
    assert epochs[0] != epochs[1]
    for done, state in enumerate(states[: len(epochs[0])], 1):
        resumed = loader(3 if done == 2 else 0)
        resumed.load_state_dict(state)
        assert [summary(batch) for batch in resumed] == (epochs[0][done:] or epochs[1])
