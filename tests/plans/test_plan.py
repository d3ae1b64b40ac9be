import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wds_stages as ws
from tests.helpers import BUCKETS, Collect, size_table
from wds_stages import LengthBuckets, Shape, Sizes

pytestmark = pytest.mark.filterwarnings("ignore:.*(never seen|repeats)")


class Coin:
    """A kind of bucket that a user might write, with a random draw."""

    shapes = (Shape(8, 8), Shape(8, 16), Shape(16, 16))

    def assign(self, size, rng=None):
        return self.shapes[2] if size.height > 300 else self.shapes[rng.integers(2)]


VIDEO = ws.VideoBuckets.preset("three_scale", max_frames=17)
KINDS = {  # each with the cost of its costliest sample
    "aspect": (BUCKETS, 384),
    "video": (VIDEO, 17 * 480 * 720),
    "edges": (LengthBuckets([5, 12, 30]), 60),
    "bands": (LengthBuckets(pad_multiple=4), 60),
    "custom": (Coin(), 256),
}


def steps_of(plan, ranks):
    return [[plan.batch(step, rank) for rank in range(ranks)] for step in range(len(plan))]


def real_of(steps):
    return [int(i) for step in steps for batch in step for i in batch.indices[batch.real]]


@settings(max_examples=500)
@given(
    kind=st.sampled_from(list(KINDS)),
    count=st.integers(1, 12) | st.integers(1, 400),
    ranks=st.integers(1, 9),
    shards=st.sampled_from([None, 1, 3, 40]),
    sync=st.sampled_from(["cost", "shape"]),
    remainder=st.sampled_from(["partial", "pad", "drop"]),
    size=st.integers(1, 7),
    by_budget=st.booleans(),
    shuffle=st.booleans(),
    seed=st.integers(0, 99),
)
def test_the_promises_of_a_bucket_plan(kind, count, ranks, shards, sync, remainder, size, by_budget, shuffle, seed):
    rng, (buckets, dearest) = np.random.default_rng(seed), KINDS[kind]
    sizes = Sizes(*rng.integers(100, 700, (2, count)), rng.geometric(0.08, count).clip(1, 60))
    counts = shards and rng.multinomial(count, [1 / shards] * shards)
    limit = {"budget": size * dearest} if by_budget else {"batch_size": size}
    stage = ws.bucket_batched(buckets, sync=sync, remainder=remainder, **limit)
    options = {"world_size": ranks, "seed": seed, "shards": counts, "shuffle": shuffle}
    try:
        plan = ws.plan_epoch(sizes, stage, **options)
    except ValueError as error:
        assert remainder == "drop" and "leaves nothing" in str(error)
        return
    steps = steps_of(plan, ranks)
    batches, real = [batch for step in steps for batch in step], real_of(steps)

    assert len(set(real)) == len(real) == count - plan.dropped
    assert remainder == "drop" or sorted(real) == list(range(count))
    assert len(ws.plan_epoch(sizes, stage, epoch=3, **options)) == len(plan)
    assert real_of(steps_of(ws.plan_epoch(sizes, stage, **options), ranks)) == real
    for batch in batches:
        assert 0 < len(batch.indices) * (math.prod(batch.shape) if by_budget else 1) <= max(limit.values())
        assert by_budget or remainder == "partial" or len(batch.indices) == size
        assert not batch.real.any() or set(batch.indices) == set(batch.indices[batch.real])
        if kind == "aspect":
            assert {buckets.assign(sizes[i]) for i in batch.indices} == {batch.shape}
        elif kind == "edges":
            assert len({buckets.label(sizes[i].length) for i in batch.indices}) == 1
            assert batch.shape == Shape(length=sizes.length[batch.indices].max())
        elif kind == "bands":
            assert batch.shape.length == -(-sizes.length[batch.indices].max() // 4) * 4
    if sync == "shape" and kind != "bands":
        name = (lambda shape: buckets.label(shape.length)) if kind == "edges" else (lambda shape: shape)
        assert all(len({name(batch.shape) for batch in step}) == 1 for step in steps)
    repeats = sum(int((~batch.real).sum()) for batch in batches)
    if remainder == "drop":
        assert repeats == 0
    elif remainder == "partial":
        assert all(batch.real.all() or len(batch.indices) == 1 for batch in batches)
        if sync == "cost":  # a repeat only where there are more places than samples
            assert repeats == max(0, len(plan) * ranks - count) < ranks
    for rank in {0, ranks - 1}:
        share = plan.share(rank, len(plan) // 2)
        for row, step in enumerate(steps[len(plan) // 2 :]):
            assert [np.asarray(v).tolist() for v in share.batch(row)] == [np.asarray(v).tolist() for v in step[rank]]


@given(st.integers(1, 900), st.integers(1, 5), st.sampled_from(["partial", "pad"]), st.sampled_from([None, 1]))
def test_the_promises_of_a_multiscale_plan(count, ranks, remainder, shards):
    schedule = ws.MultiScale(64, 4, divisor=16)
    stage, sizes = ws.multiscale_batched(schedule, remainder=remainder), dict(c[:2] for c in schedule.choices)
    first, second = (
        steps_of(ws.plan_epoch(count, stage, world_size=ranks, epoch=e, shards=shards and [count]), ranks)
        for e in (0, 1)
    )
    assert len(first) == len(second)
    assert sorted(real_of(second)) == list(range(count))
    assert all(len({batch.shape for batch in step}) == 1 for step in second)
    assert all(len(b.indices) == sizes[b.shape] for step in second[: None if remainder == "pad" else -1] for b in step)
    used = Counter(step[0].shape for step in second)
    assert np.ptp([used[shape] for shape in sizes]) <= 1


@given(st.integers(1, 300), st.integers(1, 4), st.sampled_from([None, 1]))
def test_a_multigrid_plan_reads_whole_shuffles_in_full_batches(count, ranks, shards):
    schedule = ws.Multigrid(Shape(32, 32, 4), 1, milestones=[0, 12, 20])
    stage, seen = ws.multigrid_batched(schedule), Counter()
    for epoch in (0, 1):
        plan = ws.plan_epoch(count, stage, world_size=ranks, epoch=epoch, shards=shards and [count])
        assert len(plan) == 20
        for at, step in enumerate(steps_of(plan, ranks), 20 * epoch):
            assert {(b.shape, len(b.indices)) for b in step} == {schedule.at(at)[:2]}
            seen.update(real_of([step]))
            assert np.ptp([seen[i] for i in range(count)]) <= 1


def test_a_short_step_is_shared_evenly():
    stage = ws.bucket_batched(BUCKETS, batch_size=8, sync="shape")
    steps = steps_of(ws.plan_epoch([Shape(9, 9)] * 42, stage, world_size=4), 4)
    assert [[len(batch.indices) for batch in step] for step in steps] == [[8] * 4, [3, 3, 2, 2]]


def test_drop_drops_other_samples_each_epoch_and_warns_of_an_unseen_bucket():
    sizes, stage = [Shape(9, 9)] * 43 + [Shape(9, 36)], ws.bucket_batched(BUCKETS, batch_size=4, remainder="drop")
    with pytest.warns(UserWarning, match=r"never seen.*8x32 \(1\)"):
        plans = [ws.plan_epoch(sizes, stage, epoch=epoch, shards=[44]) for epoch in range(6)]
    assert {plan.dropped for plan in plans} == {4}
    assert {i for plan in plans for i in real_of(steps_of(plan, 1))} == set(range(43))


def test_one_shape_a_step_warns_of_many_repeats():
    with pytest.warns(UserWarning, match='repeats; use sync="cost"'):
        ws.plan_epoch([Shape(9, 9), Shape(9, 36)], ws.bucket_batched(BUCKETS, batch_size=4, sync="shape"), world_size=4)


def test_samples_that_fit_no_batch_go_to_the_handler():
    sizes = Sizes(length=[3.0, 212.0, float("nan"), 4.0])
    with pytest.raises(ws.SampleError, match=r"sample 1 is 212\.0 s long, over the budget of 200; raise budget"):
        ws.plan_epoch(sizes, ws.bucket_batched(LengthBuckets(), budget=200))
    plan = ws.plan_epoch(sizes, ws.bucket_batched(LengthBuckets(), budget=200, handler=(errors := Collect())))
    assert (sorted(real_of(steps_of(plan, 1))), len(errors)) == ([0, 3], 2)


def test_batch_size_by_shape_with_a_cap_and_a_multiple():
    sizes = [Shape(9, 9)] * 60 + [Shape(9, 36)] * 60

    def largest(**options):
        batches = [step[0] for step in steps_of(ws.plan_epoch(sizes, ws.bucket_batched(buckets, **options)), 1)]
        return [max(len(b.indices) for b in batches if b.shape == shape) for shape in buckets.shapes]

    buckets = ws.AspectBuckets([(8, 8), (8, 32)])
    assert largest(batch_size={(8, 8): 5, Shape(8, 32): 3}) == [5, 3]
    assert largest(budget=1800, batch_size=10) == [10, 7]
    assert largest(budget=1800, batch_multiple=3) == [27, 6]


@pytest.mark.parametrize(
    ("table", "padding", "steps"), [("librispeech100", 0.03, 245), ("commonvoice_en", 0.04, 112), ("ami", 0.089, 198)]
)
def test_speech_plans_against_lhotse(table, padding, steps):
    sizes, stage = size_table(f"speech_{table}"), ws.bucket_batched(LengthBuckets(), budget=200)
    first, second = (steps_of(ws.plan_epoch(sizes, stage, world_size=8, epoch=epoch), 8) for epoch in (0, 1))
    costs = np.array([[len(batch.indices) * batch.shape.length for batch in step] for step in first])
    assert len(first) <= steps
    assert costs.max() <= 200
    assert 1 - sizes.length.sum() / costs.sum() <= padding / 2
    assert (costs.max(1) / costs.mean(1)).mean() <= 1.02
    later = {i: (s, r) for s, step in enumerate(second) for r, batch in enumerate(step) for i in batch.indices}
    mates = [Counter(later[i] for i in batch.indices) for step in first for batch in step]
    assert sum(n * (n - 1) for c in mates for n in c.values()) < 0.15 * sum(c.total() * (c.total() - 1) for c in mates)


@pytest.mark.parametrize(("ranks", "by_shape", "ideal"), [(8, 806, 782), (64, 125, 98), (256, 56, 25)])
def test_coco_steps(ranks, by_shape, ideal):
    stages = (ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=16, sync=sync) for sync in ("shape", "cost"))
    shape, cost = (len(ws.plan_epoch(size_table("image_coco"), stage, world_size=ranks)) for stage in stages)
    assert shape == by_shape
    assert cost <= 1.1 * ideal


def test_ranks_read_their_own_run_of_shards_with_new_batch_mates():
    shards = np.diff(np.linspace(0, 100_000, 257).astype(int))
    stage, shard_of = ws.bucket_batched(ws.AspectBuckets.sdxl(), batch_size=16), np.arange(256).repeat(shards)
    plan, later = (ws.plan_epoch(size_table("image_coco"), stage, world_size=8, shards=shards, epoch=e) for e in (0, 1))
    own = [np.sort(np.bincount(shard_of[plan.share(rank).indices]))[-32:].sum() for rank in range(8)]
    assert sum(own) >= 95_000
    where = {i: (s, r) for s, step in enumerate(steps_of(later, 8)) for r, b in enumerate(step) for i in b.indices}
    assert np.mean([len({where[i] for i in b.indices}) / len(b.indices) for b in sum(steps_of(plan, 8), [])]) > 0.9  # noqa: RUF017


@pytest.mark.parametrize("preset", ["fixed", "three_scale", "four_scale", "default", "three_aspect"])
@pytest.mark.parametrize(("sync", "most"), [("shape", 1), ("cost", 1.03)])
def test_video_ranks_are_balanced(preset, sync, most):
    stage = ws.bucket_batched(ws.VideoBuckets.preset(preset), batch_size=1, sync=sync)
    steps = steps_of(ws.plan_epoch(size_table("video_msasl"), stage, world_size=64), 64)
    costs = np.array([[math.prod(batch.shape) for batch in step] for step in steps])
    assert (costs.max(1) / costs.mean(1)).mean() <= most


def test_a_budget_beyond_all_the_data_gives_one_batch():
    assert len(ws.plan_epoch(Sizes(length=[1, 2, 2]), ws.bucket_batched(LengthBuckets([9]), budget=1e30))) == 1


def test_bad_plan_arguments():
    stage = ws.bucket_batched(BUCKETS, batch_size=2)
    with pytest.raises(ValueError, match="heights and widths"):
        ws.plan_epoch(Sizes(length=[1]), stage)
    with pytest.raises(ValueError, match="sum to 3, not 1"):
        ws.plan_epoch([Shape(4, 4)], stage, shards=[3])
    with pytest.raises(IndexError, match="no step 1"):
        ws.plan_epoch([Shape(4, 4)], stage).batch(1, 0)
