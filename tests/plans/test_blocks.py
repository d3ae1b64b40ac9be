"""What blocks and the shuffle promise beyond the conformance suite."""

import itertools
import json
import multiprocessing
import os
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wds_stages as ws
from tests.helpers import all_keys, real_keys, write_samples
from wds_stages.catalog.tar.source import AllSamples
from wds_stages.execution.planned.worker_steps import PLANNING
from wds_stages.plans.layout import bucket_layout, layout_steps


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    seconds = np.random.default_rng(0).uniform(1, 30, 600).tolist()
    samples = [{"json": json.dumps({"duration": each}).encode()} for each in seconds]
    return write_samples(tmp_path_factory.mktemp("blocks"), samples, 7)


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """Gives the blocks that have been loaded, by any forked process, and whether in its main thread."""
    log, block = tmp_path / "loads", AllSamples.block
    log.touch()

    def noting(self, cut, request):
        with log.open("a") as out:
            print(cut.number, int(threading.current_thread() is threading.main_thread()), file=out)
        return block(self, cut, request)

    def settle():
        """A loop that was left may still be planning its next block."""
        for thread in threading.enumerate():
            if thread.name == PLANNING:
                thread.join()

    settle()
    monkeypatch.setattr(AllSamples, "block", noting)

    def taken():
        settle()
        rows = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
        log.write_text("")
        return rows

    return taken


def loader(urls, rank=0, ranks=1, batch_size=8, stage=None, **options):
    stage = stage or ws.bucket_batched(ws.LengthBuckets(), batch_size=batch_size, size="json.duration")
    return ws.WebLoader(
        ws.IndexedShards(urls, rank=rank, world_size=ranks, **{"block_size": 100} | options).compose(stage)
    )


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 7)), min_size=1, max_size=5).filter(lambda p: p[0][0]),
    st.integers(1, 6),
    st.sampled_from(["cost", "shape"]),
    st.sampled_from(["partial", "pad", "drop"]),
)
def test_the_length_follows_from_counts(pools, ranks, sync, remainder):
    counts, sizes = np.array([count for count, _ in pools]), [size for _, size in pools]
    options = {"world_size": ranks, "sync": sync, "remainder": remainder}
    layout = bucket_layout(counts, sizes, [1.0] * len(sizes), rng=None, **options)
    assert layout_steps(counts, sizes, **options) == len(layout.count)


def test_counts_are_made_once_for_any_ranks_and_batch_size_and_a_resume_plans_one_block(urls, loads):
    first = loader(urls)
    assert len(first) > 0
    assert {number for number, _ in loads()} == set(range(6))
    list(itertools.islice(first, 50))
    loads()
    resumed = loader(urls, 1, 3, batch_size=5)
    resumed.load_state_dict(state := first.state_dict())
    assert len(resumed) > 50
    assert (len({number for number, _ in loads()}), state["block"], len(json.dumps(state)) < 1000) == (1, 3, True)


def test_ranks_share_the_counting(urls, loads):
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(3)

    def count(rank):
        barrier.wait()
        loader(urls, rank, 3).source.prepare_data()

    ranks = [fork.Process(target=count, args=(rank,)) for rank in range(3)]
    for rank in ranks:
        rank.start()
    assert [rank.join(60) or rank.exitcode for rank in ranks] == [0] * 3
    assert sorted(number for number, _ in loads()) == list(range(6))


def test_later_blocks_are_planned_in_the_background_in_a_fresh_order(urls, loads):
    epochs, orders = loader(urls), []
    for _ in range(2):
        len(epochs), loads()
        assert sorted(real_keys(epochs)) == all_keys(600)
        orders.append(loads())
        assert [main for _, main in orders[-1]] == [0] * 5
    assert orders[0] != orders[1]


def test_counts_that_no_longer_hold_are_an_error_once(urls):
    def make(factor):
        size = {"size": lambda sample: 1 + int(sample["__key__"]) % 2 * factor, "size_id": "unchanged"}
        return loader(urls, stage=ws.bucket_batched(ws.LengthBuckets(), budget=16, **size))

    assert len(make(0)) == 42
    for url in urls:
        os.unlink(f"{url}.wsidx")
    with pytest.raises(ValueError, match="do not match the counts"):
        len(make(7))
    assert sorted(real_keys(make(7))) == all_keys(600)
    assert list(Path(os.environ["WDS_STAGES_CACHE"], "counts").iterdir())


def test_a_state_keeps_its_blocks_until_its_epoch_ends(urls):
    before = loader(urls)
    seen = real_keys(itertools.islice(before, 20))
    after = loader(urls, block_size=None)
    after.load_state_dict(before.state_dict())
    assert sorted(seen + real_keys(after)) == all_keys(600)
    assert next(iter(after)) and after.state_dict()["blocks"] == 1


def test_blocks_that_a_filter_empties_are_passed_over(urls):
    shards = ws.IndexedShards(urls, block_size=20).where(lambda row: row.duration < 2, fields=["duration"])
    kept = [sample["__key__"] for sample in shards]
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2, size="json.duration")
    batches = list(epoch := ws.WebLoader(shards.compose(stage), num_workers=2))
    assert 0 < len(kept) < 30 and sorted(real_keys(batches)) == sorted(kept) and len(batches) == len(epoch)


def test_schedules_and_lone_samples_run_over_the_ends_of_blocks(urls):
    stage = ws.multiscale_batched(ws.MultiScale.from_shapes([2, 3, 4], budget=48))
    batches = list(loader(urls, stage=stage, block_size=70))
    scales = Counter(batch["__shape__"] for batch in batches)
    assert (len(batches), max(scales.values()) - min(scales.values())) == (
        len(loader(urls, stage=stage, block_size=None)),
        0,
    )
    alone = [ws.IndexedShards(urls, rank=rank, world_size=7, block_size=70) for rank in range(7)]
    assert [len(each) for each in alone] == [sum(1 for _ in each) for each in alone] == [86] * 5 + [85] * 2


def shards_met(shuffle, steps=slice(200, 201)):
    plan = ws.plan_epoch(256_000, ws.batched(256), world_size=2, shards=[1000] * 256, shuffle=shuffle)
    return np.concatenate([plan.batch(step, 1).indices for step in range(len(plan))[steps]]) // 1000


def test_a_batch_mixes_many_shards_of_the_ranks_own_and_full_mixes_all():
    assert 55 < len(set(shards_met(True))) < 80 < 140 < len(set(shards_met("full")))
    assert len(set(shards_met(True, slice(None)))) <= 130
    with pytest.raises(ValueError, match='True, False or "full"'):
        shards_met("ful")
