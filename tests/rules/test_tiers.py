import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wds_stages as ws
from tests.helpers import Collect, encode, noise, size_table, write_samples
from wds_stages import AspectBuckets, Shape, Sizes

AREAS = [128**2, 256**2, 384**2]
SIZES = Sizes(*np.random.default_rng(0).integers(100, 700, (2, 400)))
EACH = [SIZES[row] for row in range(len(SIZES))]


def tiers(areas=AREAS, **options):
    return AspectBuckets.for_area(areas, min_side=64, max_side=768, step=32, **options)


def fitting(size):
    """Worked out from single tiers."""
    offered = [tier.assign(size) for tier in ALONE]
    return [s for s in offered if s.height <= size.height and s.width <= size.width] or offered[:1]


ALONE = [tiers(area) for area in AREAS]


def planned(buckets, sizes=SIZES, epoch=0, world_size=2, **options):
    """Each real (sample, shape), and the steps."""
    stage = ws.bucket_batched(buckets, budget=6 * 384**2, **options)
    plan = ws.plan_epoch(sizes, stage, epoch=epoch, world_size=world_size)
    batches = [plan.batch(step, rank) for step in range(len(plan)) for rank in range(world_size)]
    return sorted((row, b.shape) for b in batches for row in b.indices[b.real].tolist()), len(plan)


def streamed(buckets, sizes=EACH, **options):
    stage = ws.bucket_batched(buckets, budget=6 * 384**2, size=lambda sample: sizes[sample["row"]], **options)
    batches = stage({"row": row} for row in range(len(sizes)))
    return sorted((row, batch["__shape__"]) for batch in batches for row in batch["row"].tolist())


def test_of_shapes_with_one_ratio_a_picture_takes_the_largest_that_fits():
    buckets = AspectBuckets([(256, 256), (512, 512), (128, 256), (256, 512)])
    sizes = [Shape(100, 100), Shape(511, 600), Shape(512, 512), Shape(300, 600), Shape(200, 400)]
    expected = list(enumerate([Shape(256, 256), Shape(256, 256), Shape(512, 512), Shape(256, 512), Shape(128, 256)]))
    assert planned(buckets, sizes)[0] == streamed(buckets, sizes) == expected


def test_so_does_a_clip():
    buckets, sizes = AspectBuckets([Shape(64, 64, 1), Shape(64, 64, 8)]), [Shape(99, 99, 7), Shape(99, 99, 8)]
    assert planned(buckets, sizes)[0] == streamed(buckets, sizes) == [(0, Shape(64, 64, 1)), (1, Shape(64, 64, 8))]


def test_random_tiers_keep_to_their_weights_and_change_between_epochs():
    buckets = tiers(AREAS[::-1], pick="random", weights=[5, 3, 2])
    (first, steps), *later = (planned(buckets, epoch=epoch) for epoch in range(3))
    for picks, length in later:
        assert length == steps and [row for row, _ in picks] == list(range(400))
        assert all(shape in fitting(EACH[row]) for row, shape in picks)
        large = [fitting(EACH[row]).index(shape) for row, shape in picks if len(fitting(EACH[row])) == 3]
        assert np.bincount(large) == pytest.approx(len(large) * np.array([0.2, 0.3, 0.5]), abs=1)
        assert len(set(picks) - set(first)) > 80


def test_random_tiers_in_a_stream():
    picks = streamed(tiers(pick="random", weights=[1, 3, 4]), [Shape(300, 300)] * 2000 + [Shape(50, 50)])
    counts = Counter(shape.height for _, shape in picks[:-1])
    assert set(counts) == {128, 256} and counts[128] == pytest.approx(500, abs=60)
    assert picks[-1] == (2000, Shape(128, 128))


def test_a_tier_of_no_weight_takes_only_the_pictures_that_fit_no_other():
    buckets = tiers(pick="random", weights=[0, 1, 0])
    expected = [(row, fitting(size)[:2][-1]) for row, size in enumerate(EACH) if ALONE[1].assign(size) in fitting(size)]
    for found in (planned(buckets)[0], streamed(buckets)):
        assert len(found) == len(EACH) > len(expected) > 100 and set(expected) <= set(found)


def test_all_tiers_once_each():
    expected = sorted((row, shape) for row, size in enumerate(EACH) for shape in fitting(size))
    assert len(expected) > 700
    assert planned(tiers(pick="all"))[0] == streamed(tiers(pick="all")) == expected
    stage = ws.bucket_batched(tiers(pick="all"), batch_size=4)
    report = ws.plan_report(SIZES, stage)
    assert report.with_epoch == ws.epoch_length(400, stage, num_workers=0, sizes=SIZES).per_rank == report.steps
    assert report.upscaled == sum(not _inside(size) for size in EACH) / len(expected)


def _inside(size):
    return fitting(size)[0].height <= size.height and fitting(size)[0].width <= size.width


@pytest.mark.parametrize("plan", [True, False], ids=["planned", "streamed"])
def test_each_tier_of_a_picture_has_its_own_sample_and_draws(tmp_path, plan):
    def transform(sample, shape, rng):
        del sample["png"]
        return {"draw": rng.random()}

    urls = write_samples(tmp_path, [{"png": encode(noise(400, 400)[:, :, 0] // 255, "PNG")}] * 3)
    stage = ws.bucket_batched(tiers(pick="all"), batch_size=2, transform=transform)
    batches = list(ws.IndexedShards(urls).compose(stage) if plan else stage(ws.IndexedShards(urls)))
    assert len({draw for batch in batches for draw in batch["draw"].tolist()}) == 9


@pytest.mark.parametrize("pick", ["random", "all"])
def test_evaluation_takes_each_picture_once_at_its_largest(pick):
    stage = ws.bucket_batched(tiers(pick=pick), batch_size=1, size=EACH.__getitem__, collate=lambda rows: {})
    assert [b["__shape__"] for b in stage.evaluation()(range(50))] == [fitting(size)[-1] for size in EACH[:50]]


# What `BucketManager.select_bucket` in kohya's sd-scripts gives with no_upscale, at 512² and a step of 64.
KOHYA = {(300, 500): (256, 448), (512, 512): (512, 512), (511, 513): (448, 512), (1080, 1920): (384, 640)}
KOHYA |= {(480, 640): (384, 512), (3000, 2000): (576, 384), (700, 701): (512, 512), (100, 2000): (64, 1984)}
KOHYA |= {(300, 4000): (128, 1664), (427, 640): (384, 576)}


def test_no_upscale_gives_the_shapes_of_kohya():
    buckets = AspectBuckets.for_area(512**2, min_side=256, max_side=1024, upscale=False)
    sizes, expected = [Shape(*size) for size in KOHYA], [(n, Shape(*hw)) for n, hw in enumerate(KOHYA.values())]
    assert planned(buckets, sizes)[0] == streamed(buckets, sizes) == expected


def test_no_upscale_enlarges_no_real_picture():
    sizes = size_table("image_coco")
    labels, shapes = AspectBuckets.for_area(512**2, step=32, upscale=False).assign_all(sizes, None)
    high, wide, _ = np.array(shapes)[labels].T
    assert labels.min() == 0 and (high <= sizes.height).all() and (wide <= sizes.width).all()
    small = sizes.height * sizes.width <= 512**2
    assert (high == sizes.height // 32 * 32)[small].all() and (high * wide <= 512**2).all()


@pytest.mark.parametrize("pick", ["largest", "random", "all"])
def test_no_upscale_refuses_a_picture_under_the_step(pick):
    buckets, sizes = tiers(upscale=False, pick=pick), [Shape(31, 500), Shape(100, 70)]
    for run in (lambda **options: planned(buckets, sizes, **options)[0], lambda **o: streamed(buckets, sizes, **o)):
        assert run(handler=(errors := Collect())) == [(1, Shape(96, 64))]
        assert len(errors) == 1 and "unless upscaled" in str(errors[0])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(32, 900), st.integers(32, 900)), min_size=1, max_size=30), st.booleans())
def test_bulk_and_single_assignments_agree_and_counts_ignore_the_order(pairs, upscale):
    pairs = [(h, w) for h, w in pairs if max(h, w) < 4 * min(h, w)] or [(40, 40)]
    buckets, counts = tiers(pick="random", weights=[1, 2, 7], upscale=upscale), []
    for seed, given_pairs in enumerate([pairs, pairs[::-1]]):
        labels, shapes = buckets.assign_all(Sizes(*zip(*given_pairs)), np.random.default_rng(seed))
        assert all(shapes[label] in buckets.assign_each(Shape(*pair)) for label, pair in zip(labels, given_pairs))
        counts.append((list(shapes), sorted(labels)))
    assert counts[0] == counts[1]


NEW = {
    "random": tiers(pick="random", weights=[1, 2, 3]),
    "all": tiers(pick="all"),
    "one tier": tiers(256**2, pick="all"),
    "no upscale": tiers(upscale=False, pick="random"),
    "exact": ws.ExactBuckets("CTHW"),
    "fps": ws.VideoBuckets.preset("fixed", fps=7.5, max_frames=17),
}


@pytest.mark.parametrize("name", NEW)
def test_saved_and_pickled_buckets_are_the_same_buckets(name, tmp_path):
    (buckets := NEW[name]).save(tmp_path / "b.json")
    for again in (ws.load_buckets(tmp_path / "b.json"), pickle.loads(pickle.dumps(buckets))):
        assert [other == again for other in NEW.values()] == [other == name for other in NEW]
        assert [again.assign(size) for size in EACH[:40]] == [buckets.assign(size) for size in EACH[:40]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiers(pick="any"), "'random'"),
        (lambda: tiers(weights=[1, 2, 3]), 'weights are for pick="random"'),
        (lambda: tiers(pick="random", weights=[1, 2]), "each of the 3"),
        (lambda: tiers(pick="random", weights=[1, -1, 2]), "above zero"),
        (lambda: tiers(pick="random", weights=[0, 0, 0]), "at least one"),
        (lambda: tiers(pick="random", weights=dict.fromkeys(AREAS, 1)), "must be a list"),
        (lambda: AspectBuckets([(8, 8), (16, 16)], pick="all"), "tiers="),
        (lambda: AspectBuckets.for_area(512, upscale=False), "counts pixels"),
    ],
)
def test_bad_settings_fail_when_made(make, message):
    with pytest.raises(ValueError, match=message):
        make()
