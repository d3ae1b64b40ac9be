"""Buckets and schedules that users write, or derive from ours."""

import numpy as np
import pytest

import wds_stages as ws
from tests.helpers import Collect
from wds_stages import Shape, Sizes

SIZES = Sizes(100 + np.arange(200), 400 - np.arange(200), 1 + np.arange(200))  # no two alike


def planned(buckets, sizes=SIZES, epoch=0, **options):
    """Each sample's shape, and the steps."""
    plan = ws.plan_epoch(sizes, ws.bucket_batched(buckets, batch_size=4, **options), epoch=epoch, world_size=2)
    batches = [plan.batch(step, rank) for step in range(len(plan)) for rank in range(2)]
    return {row: batch.shape for batch in batches for row in batch.indices[batch.real].tolist()}, len(plan)


class Halved:
    def assign(self, size, rng=None):
        shape = super().assign(size, rng)
        return shape._replace(height=shape.height // 2)


class HalvedAspect(Halved, ws.AspectBuckets):
    pass


class HalvedVideo(Halved, ws.VideoBuckets):
    pass


class PowersOfTwo(ws.LengthBuckets):
    def assign(self, size, rng=None):
        return Shape(length=1 << (size.length - 1).bit_length())


@pytest.mark.parametrize(
    "buckets",
    [
        HalvedAspect([(64, 64), (32, 96)]),
        HalvedAspect.for_area(128**2, step=32, upscale=False),
        HalvedVideo({1: [(64, 64, 1)]}),
        PowersOfTwo(),
        PowersOfTwo([50, 500]),
    ],
    ids=lambda buckets: type(buckets).__name__,
)
def test_a_subclasss_assign_is_followed(buckets):
    sizes = Sizes(length=SIZES.length) if isinstance(buckets, PowersOfTwo) else SIZES
    expected = {row: buckets.assign(sizes[row]) for row in range(200)}
    assert planned(buckets, sizes)[0] == expected
    stage = ws.bucket_batched(buckets, batch_size=4, size=sizes.__getitem__, collate=lambda rows: {"rows": rows})
    assert {row: batch["__shape__"] for batch in stage(range(200)) for row in batch["rows"]} == expected


def test_an_assign_that_would_be_passed_over_is_refused(tmp_path):
    with pytest.raises(ValueError, match="assign_each"):
        ws.bucket_batched(HalvedAspect.for_area([64**2, 128**2], step=16, pick="all"), batch_size=2)
    with pytest.raises(ValueError, match="without the assign of HalvedAspect"):
        HalvedAspect([(64, 64)]).save(tmp_path / "b.json")
    assert not (tmp_path / "b.json").exists()
    named = type("Named", (HalvedAspect,), {"kind": "halved"})([(64, 64)])
    named.save(tmp_path / "b.json")
    assert ws.load_buckets(tmp_path / "b.json").assign(Shape(64, 64)) == named.assign(Shape(64, 64)) != Shape(64, 64)


class ByLot:
    """A side by lot, among those that fit, and the image's own orientation."""

    shapes = ()

    @staticmethod
    def choices(size):
        sides = [side for side in (64, 128, 192) if side <= min(size.hw)]
        return [Shape(side, side // 2) if size.height > size.width else Shape(side // 2, side) for side in sides]

    def assign(self, size, rng=None):
        if size.length == 7:
            raise ValueError("unlucky")
        return (choices := self.choices(size))[rng.integers(len(choices))]


def test_draws_are_fresh_in_each_epoch_though_no_two_sizes_are_alike():
    errors = Collect()
    (first, steps), *later = (planned(ByLot(), epoch=epoch, handler=errors) for epoch in range(5))
    for shapes, length in later:
        assert length == steps and sorted(shapes.values()) == sorted(first.values())
        assert all(shape in ByLot.choices(SIZES[row]) for row, shape in shapes.items())
        assert sum(shapes[row] != first[row] for row in first) > 60
    assert set(first) == set(range(200)) - {6} and len(errors) == 5 and "unlucky" in str(errors[0])
    assert sorted(planned(ByLot(), SIZES.take(np.arange(200)[::-1]), handler=errors)[0].values()) == sorted(
        first.values()
    )


def test_draws_that_cannot_change_are_warned_of():
    class Scaled:
        def assign(self, size, rng=None):
            return Shape(size.height * int(rng.integers(1, 9)), size.width)

    with pytest.warns(UserWarning, match="same draw from assign in every epoch"):
        planned(Scaled())


class Warmup(ws.MultiScale):
    def at(self, step, seed=0):
        return self.choices[0] if step < 9 else super().at(step, seed)


def test_a_subclasss_at_is_followed():
    schedule, step = Warmup(64, 2, divisor=16), 0
    stage = ws.multiscale_batched(schedule, seed=3)
    for epoch in range(2):
        plan = ws.plan_epoch(200, stage, epoch=epoch)
        assert [plan.batch(n).shape for n in range(len(plan))] == [
            schedule.at(step + n, 3).shape for n in range(len(plan))
        ]
        step += len(plan)
    assert ws.plan_report(SIZES, stage).steps == len(ws.plan_epoch(200, stage))
    assert {batch["__shape__"] for batch in stage.evaluation()({"n": n} for n in range(9))} == {Shape(64, 64)}
