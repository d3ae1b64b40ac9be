import itertools
import pickle
import random
from collections import Counter

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import all_keys, real_keys, size_table, streamed, write_samples
from wds_stages import Multigrid, MultiScale, Shape

BASE, MILESTONES = Shape(height=224, width=224, length=16), [0, 40, 65, 85, 100]


def table(schedule):
    return [(choice.shape.height, choice.batch_size) for choice in schedule.choices]


def test_multiscale_tables():
    assert table(MultiScale(256, 128)) == [(128, 512), (192, 227), (256, 128), (320, 81), (384, 56)]
    assert table(MultiScale(224, 128)) == [(96, 696), (160, 250), (224, 128), (256, 98), (320, 62)]
    cvnets = MultiScale.from_shapes([(s, s) for s in (160, 192, 256, 288, 320)], budget=256**2 * 128)
    assert table(cvnets) == [(160, 327), (192, 227), (256, 128), (288, 101), (320, 81)]
    assert table(MultiScale.from_shapes([160], budget=256**2 * 128, batch_multiple=8)) == [(160, 320)]
    assert [s.hw for s in MultiScale((128, 256), 4, num_scales=3).shapes] == [(64, 128), (128, 256), (192, 384)]


def test_multiscale_evaluates_at_its_base():
    schedule = MultiScale(200, 7).evaluation()
    assert {schedule.at(step)[:2] for step in range(9)} == {(Shape(200, 200), 7)}


def test_scales_are_equally_likely_seeded_and_leave_global_state_alone():
    state = random.getstate(), np.random.get_state()[1].tolist()
    first, again, other = ([MultiScale(256, 8).at(n, seed).shape for n in range(500)] for seed in (0, 0, 1))
    assert first == again != other
    assert set(Counter(first).values()) == {100}
    assert state == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("variant", "first", "frames", "cycle", "scale"),
    [
        ("x3d", 0, 4, [(16, 111), (8, 158)], 8),
        ("x3d", 10, 8, [(8, 111), (4, 158)], 4),
        ("x3d", 20, 8, [(8, 112), (4, 158), (2, 224)], 2),
        ("x3d", 30, 16, [(4, 112), (2, 158), (1, 224)], 1),
        ("slowfast", 0, 4, [(16, 112), (8, 158), (8, 158)], 8),
        ("slowfast", 10, 8, [(8, 112), (4, 158), (4, 158)], 4),
        ("slowfast", 20, 8, [(8, 112), (4, 158), (2, 224)], 2),
        ("slowfast", 30, 16, [(4, 112), (2, 158), (1, 224)], 1),
    ],
)
def test_multigrid_table(variant, first, frames, cycle, scale):
    schedule = Multigrid(BASE, 3, milestones=MILESTONES, variant=variant)
    for step in range(first, first + 10):
        multiple, side = cycle[step % len(cycle)]
        assert schedule.at(step) == (Shape(side, side, frames), 3 * multiple, scale, scale)


def test_multigrid_stages_begin_on_time_and_go_on_past_the_end():
    scales = [Multigrid(BASE, 1, milestones=MILESTONES).at(step).lr_scale for step in range(300)]
    changes = [step for step in range(300) if step == 0 or scales[step] != scales[step - 1]]
    assert changes == [0, 10, 20, 30, 40, 47, 53, 59, 65, 70, 75, 80]
    assert set(scales[80:]) == {1}


def test_multigrid_on_images():
    assert {s.length for s in Multigrid(Shape(64, 96), 1, milestones=[0, 8, 9]).shapes} == {1}


@pytest.mark.parametrize("milestones", [[], [0], [10, 20], [0, 20, 20]])
def test_bad_milestones(milestones):
    with pytest.raises(ValueError, match="milestones"):
        Multigrid(BASE, 1, milestones=milestones)


def test_epoch_length():
    assert ws.epoch_length(1_281_167, 128, num_workers=8, world_size=8) == (157, 1256)
    assert ws.epoch_length(1_281_167, 128, num_workers=0, world_size=8) == (1252, 1252)
    assert ws.epoch_length(10, 4, num_workers=2) == (2, 4)
    one_bucket = ws.bucket_batched(ws.AspectBuckets([(8, 8)]), batch_size=8)
    assert ws.epoch_length(100, one_bucket, num_workers=0) == (13, 13)


def test_epoch_length_takes_the_mean_over_the_scales():
    stage = ws.multiscale_batched(MultiScale(256, 128))
    steps = ws.epoch_length(1_281_167, stage, num_workers=0).per_rank
    assert 1_281_167 // 128 / steps == pytest.approx(1.57, abs=0.005)
    assert abs(len(ws.plan_epoch(1_281_167, stage)) - steps) <= 2


def test_epoch_length_simulates_a_budget():
    sizes, stage = size_table("speech_librispeech100"), ws.bucket_batched(ws.LengthBuckets(), budget=200, size=float)
    true = sum(1 for _ in stage(sizes.length.tolist()))
    assert ws.epoch_length(len(sizes), stage, num_workers=0, sizes=sizes).per_rank == pytest.approx(true, rel=0.01)
    with pytest.raises(ValueError, match="sizes="):
        ws.epoch_length(100, stage, num_workers=0)


def test_epoch_length_refuses_multigrid():
    with pytest.raises(ValueError, match="steps"):
        ws.epoch_length(100, ws.multigrid_batched(Multigrid(BASE, 1, milestones=MILESTONES)), num_workers=0)


def test_progressive_lists_its_stages_and_keeps_to_them():
    schedule = ws.Progressive((64, 128), (200, 256), 4, steps=10, stages=3)
    stages = {0: (Shape(64, 128), 24), 4: (Shape(128, 192), 8), 7: (Shape(192, 256), 4)}
    assert {start: step[:2] for start, step in schedule.stages.items()} == stages
    assert [schedule.at(step).batch_size for step in range(12)] == [24] * 4 + [8] * 3 + [4] * 5
    assert schedule.shapes == [shape for shape, _ in stages.values()]
    assert schedule.evaluation().at(0)[:2] == stages[7]
    assert pickle.loads(pickle.dumps(schedule)).stages == schedule.stages


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((224, 128, 8), {"steps": 9}, "no larger"),
        ((16, 128, 8), {"steps": 9}, "lower divisor"),
        ((64, 128, 8), {"steps": 3}, "at least 4"),
        ((64, 128, 8), {"steps": 9, "stages": 0}, "stages"),
    ],
)
def test_bad_progressive(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ws.Progressive(*arguments, **options)


@pytest.mark.parametrize("world_size", [1, 2])
def test_progressive_resumes_in_the_middle_of_a_stage(tmp_path, world_size):
    schedule, urls = (
        ws.Progressive(32, 64, 2, steps=12, stages=3, divisor=16),
        write_samples(tmp_path, [{"a": b""}] * 60),
    )

    def loader(rank=0, world_size=1):
        shards = ws.IndexedShards(urls, rank=rank, world_size=world_size)
        return ws.WebLoader(shards.compose(ws.multiscale_batched(schedule)))

    before = list(itertools.islice(first := loader(), 6))
    ranks = [loader(rank, world_size) for rank in range(world_size)]
    for each in ranks:
        each.load_state_dict(first.state_dict())
    epochs = [[list(each) for each in ranks] for _ in range(2)]
    for batches in ([before, *epochs[0]], epochs[1]):
        assert sorted(real_keys(itertools.chain(*batches))) == all_keys(60)
    steps = [(batch["__step__"], batch["__shape__"]) for batch in before + epochs[0][0] + epochs[1][0]]
    assert steps == [(step, schedule.at(step).shape) for step in range(len(steps))]


def test_progressive_of_one_stage_is_its_last():
    assert [
        (step.shape.hw, step.batch_size) for step in ws.Progressive(32, 64, 2, steps=5, stages=1).stages.values()
    ] == [((64, 64), 2)]


def test_streamed_progressive_resumes_in_the_middle_of_a_stage(tmp_path):
    schedule, urls = ws.Progressive(32, 96, 2, steps=12, stages=3), write_samples(tmp_path, [{"a": b""}] * 60, 2)
    first, second = (
        ws.WebLoader(streamed(urls, resampled=True).compose(ws.multiscale_batched(schedule)), steps=7) for _ in range(2)
    )
    batches = list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    batches += [*second, *second]
    found = [(batch["__step__"], batch["__shape__"].height, len(batch["a"])) for batch in batches]
    assert found == [(step, *each) for step, each in enumerate([(32, 18)] * 4 + [(64, 4)] * 4 + [(96, 2)] * 6)]
