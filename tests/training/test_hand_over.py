"""Workers reuse their shared memory, but never under a batch that the program still holds."""

import gc
import os

import numpy as np
import pytest
import torch

import wds_stages as ws
from tests.helpers import npy, write_samples
from wds_stages.media.collate import arena

COUNT = 240
SCALE = [1]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    samples = [{"npy": npy(np.full(9000 + n, n, np.float32))} for n in range(COUNT)]
    return write_samples(tmp_path_factory.mktemp("arrays"), samples, 3)


def loader(urls, workers=2, transform=None, **options):
    stage = ws.batched(2, transform=transform, collate=ws.dict_collate_and_pad("npy"))
    return ws.WebLoader(ws.IndexedShards(urls).compose(stage), num_workers=workers, **options)


@pytest.mark.parametrize("context", ["fork", "forkserver"])
@pytest.mark.parametrize(
    "keep", [lambda t: t, lambda t: t[:, 5:9], lambda t: t.numpy()[:, :3], lambda t: t.detach().T[:4].T], ids="tvnd"
)
def test_what_is_kept_of_a_batch_never_changes(urls, keep, context):
    batches, kept = loader(urls, multiprocessing_context=context), []
    for _ in range(2):
        kept += [(batch["__key__"], keep(batch["npy"])) for step, batch in enumerate(batches) if step % 7 == 0]
    kept += [(batch["__key__"], keep(batch["npy"])) for batch in batches]  # more than a worker has segments
    del batches
    gc.collect()
    for keys, values in kept:
        assert (np.asarray(values)[:, :9000] == np.array(keys, np.float32)[:, None]).all()


def test_memory_is_reused_and_given_back(urls):
    batches = loader(urls)
    assert len({batch["npy"].data_ptr() for batch in batches}) < COUNT // 2 // 3
    del batches
    gc.collect()
    arena.forget_unused()
    assert not arena._BORROWED


def test_with_no_room_in_shared_memory_batches_come_by_the_pipe(urls, monkeypatch):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    expected = list(loader(urls, 0))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    got = list(loader(urls))
    assert len(got) == len(expected)
    assert all(torch.equal(one["npy"], other["npy"]) for one, other in zip(got, expected))


def scaled(sample, shape, rng):
    return sample | {"scale": SCALE[0], "process": os.getpid()}


def test_workers_see_what_the_program_changes_in_its_own_steps_between_epochs(urls):
    batches = loader(urls, transform=scaled)
    for SCALE[0] in (1, 2):
        assert {int(batch["scale"][0]) for batch in batches} == {SCALE[0]}


def test_each_worker_gets_its_share_of_a_cycles_costly_steps(shards):
    def noted(sample, shape, rng):
        return {"process": os.getpid()}

    def run(workers):
        stage = ws.multigrid_batched(ws.Multigrid(ws.Shape(32, 32), 1, milestones=[0, 60, 90]), transform=noted)
        return list(ws.WebLoader(ws.IndexedShards(shards).compose(stage), num_workers=workers, steps=90))

    batches, made = run(3), {}
    assert [batch["__key__"] for batch in batches] == [batch["__key__"] for batch in run(0)]
    for batch in batches:
        made[int(batch["process"][0])] = made.get(int(batch["process"][0]), 0) + len(batch["process"])
    assert max(made.values()) < 1.2 * np.mean(list(made.values()))
