"""What torch's DataLoader does to batches, to their order and to the random state."""

import contextlib
import itertools
import os
import select
import signal
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import all_keys, real_keys, run, streamed
from tests.training.tokens import token_data, token_shards


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return token_shards(tmp_path_factory.mktemp("tokens"), 20)


class Pair(NamedTuple):
    left: int
    right: int


@pytest.mark.parametrize("workers", [0, 1])
def test_our_loader_converts_a_batch_as_a_stock_one_does_and_a_shape_survives_both(folder, workers):
    dataset = token_data(folder, 20).map(
        lambda batch: batch | {"plain": (1, 2), "named": Pair(1, 2), "array": np.ones(2)}
    )
    for loader in (ws.WebLoader(dataset, num_workers=workers), DataLoader(dataset, None, num_workers=workers)):
        (batch,) = loader
        kinds = [type(batch[name]) for name in ("plain", "named", "array", "__shape__")]
        assert kinds == [list, Pair, torch.Tensor, ws.Shape]


@pytest.mark.parametrize("done", [1, 2, 6])
def test_workers_answer_in_the_plans_order_after_a_resume_and_when_some_have_ended(folder, done):
    """Three workers share 7 steps, so they end at different turns. After 6, two have nothing to do."""
    before, after = (ws.WebLoader(token_data(folder, 3), num_workers=workers) for workers in (0, 3))
    whole = [batch["__key__"] for batch in token_data(folder, 3)]
    list(itertools.islice(before, done))
    after.load_state_dict(before.state_dict())
    assert len(whole) == 7 and [batch["__key__"] for batch in after] == whole[done:]


def test_a_streaming_rank_never_waits_for_a_bucket_that_only_other_ranks_have():
    stage, read = ws.bucket_batched(ws.LengthBuckets([2, 8]), batch_size=4, sync="shape"), itertools.count()
    only_short = ({"__key__": str(next(read)), "npy": np.ones(2)} for _ in itertools.count())
    assert len(list(itertools.islice(stage(only_short), 50))) == 50
    assert next(read) == 200


def test_a_pass_leaves_the_global_generator_alone_yet_workers_get_new_seeds_that_follow_it(folder):
    shards = streamed(f"{folder}/part-{{000..002}}.tar")
    dataset = shards.compose(ws.batched(20)).map(lambda batch: batch | {"draw": torch.rand(()).item()})

    def draws(seed, epochs):
        state, loader = torch.manual_seed(seed).get_state(), ws.WebLoader(dataset, num_workers=1)
        batches = [batch for _ in range(epochs) for batch in loader]
        assert torch.equal(torch.get_rng_state(), state) and sorted(real_keys(batches[:1])) == all_keys(20)
        return [batch["draw"] for batch in batches]

    first, second = draws(0, 2)
    assert [second] != draws(0, 1) == [first] != draws(1, 1)


KILLED = """
import multiprocessing, os, signal, sys, time
import wds_stages as ws
held = open(sys.argv[2], "w")
dataset = ws.IndexedShards(sys.argv[1]).compose(ws.batched(1)).map(lambda batch: batch | {"large": bytes(1 << 20)})
batches = iter(ws.WebLoader(dataset, num_workers=2, multiprocessing_context="fork"))
next(batches)
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
time.sleep(0.2)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_workers_of_a_killed_rank_end_and_let_go_of_its_handles(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as handle:
        workers = run("-c", KILLED, folder, pipe, warm=True, succeeds=False).split()[-2:]
        closed = select.select([handle], [], [], 15)[0]
    for worker in () if closed else workers:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(worker), signal.SIGKILL)
    assert closed and all(map(str.isdecimal, workers))
