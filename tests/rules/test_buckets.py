import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wds_stages as ws
from tests.helpers import encode, noise, read_streamed, size_table, write_samples
from tests.media.test_media import clip
from wds_stages import AspectBuckets, LengthBuckets, Shape, Sizes, VideoBuckets

RNG = np.random.default_rng(0)
KOHYA = AspectBuckets.for_area(1024**2, min_side=256, max_side=2048)
TIERS = AspectBuckets.for_area([256**2, 512**2], min_side=128, max_side=1024)
PRESETS = ["fixed", "three_scale", "four_scale", "default", "three_aspect"]


def cropped(buckets, sizes):
    labels, shapes = buckets.assign_all(sizes, RNG)
    ratio = sizes.height / sizes.width / np.array([s.height / s.width for s in shapes])[labels]
    return 100 * np.mean(1 - np.minimum(ratio, 1 / ratio))


@pytest.mark.parametrize(
    ("area", "low", "high", "count"),
    [(512 * 768, 256, 1024, 19), (512**2, 256, 1024, 17), (1024**2, 256, 2048, 41), (1024**2, 512, 2048, 33)],
)
def test_for_area_gives_the_known_lists(area, low, high, count):
    shapes = AspectBuckets.for_area(area, min_side=low, max_side=high).shapes
    assert len(shapes) == count
    assert all(s.height * s.width <= area and Shape(s.width, s.height) in shapes for s in shapes)


@pytest.mark.parametrize(
    ("size", "bucket"),
    [((1080, 1920), (768, 1344)), ((480, 640), (896, 1152)), ((2000, 3000), (832, 1216)), ((1600, 1000), (1280, 768))],
)
def test_known_assignments(size, bucket):
    assert KOHYA.assign(Shape(*size)) == Shape(*bucket)


def test_a_tie_goes_to_the_first_in_sorted_order():
    assert AspectBuckets([(200, 100), (100, 200)]).assign(Shape(7, 7)).hw == (100, 200)
    assert AspectBuckets([(100, 50), (300, 600)]).assign(Shape(7, 7)).hw == (100, 50)
    assert AspectBuckets([(64, 64), (32, 32)]).assign(Shape(7, 7)).hw == (32, 32)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_the_nearest_log_ratio_wins_one_by_one_and_in_bulk(height, width):
    def distance(shape):
        return abs(math.log(height / width * shape.width / shape.height))

    assert distance(KOHYA.assign(Shape(height, width))) == pytest.approx(min(map(distance, KOHYA.shapes)))
    for buckets in (KOHYA, TIERS):
        labels, shapes = buckets.assign_all(Sizes([height], [width]), RNG)
        assert shapes[labels[0]] == buckets.assign(Shape(height, width))


def test_tiers_take_the_largest_that_fits():
    assert [TIERS.assign(Shape(n, n)).height for n in (100, 256, 511, 512, 4000)] == [256, 256, 256, 512, 512]


def test_sdxl():
    shapes = {shape.hw for shape in AspectBuckets.sdxl().shapes}
    assert len(shapes) == 40
    assert {(704, 1344), (512, 2048), (1024, 1024)} <= shapes
    assert (1344, 704) not in shapes


@pytest.mark.parametrize(
    ("table", "square", "sdxl", "grid", "free"),
    [("image_coco", 28.2, 2.72, 2.84, 0.58), ("image_imagenet_val", 23.8, 2.65, 2.75, 0.70)],
)
def test_share_cropped_on_real_sizes(table, square, sdxl, grid, free):
    sizes = size_table(table)
    assert round(cropped(AspectBuckets([(512, 512)]), sizes), 1) == square
    assert round(cropped(AspectBuckets.sdxl(), sizes), 2) == sdxl
    for step, most in ((64, grid), (1, free)):
        fitted = AspectBuckets.fit(sizes, count=16, area=1024**2, step=step)
        assert len(fitted.shapes) == 16
        assert all(s.height % step == s.width % step == 0 for s in fitted.shapes)
        assert all(0.85 <= s.height * s.width / 1024**2 <= 1 for s in fitted.shapes)
        assert round(cropped(fitted, sizes), 2) <= most


def test_no_pair_of_fitted_shapes_beats_the_fitted_pair():
    sizes = Sizes(*np.random.default_rng(1).integers(100, 400, (2, 200)))
    many = AspectBuckets.fit(sizes, count=99, area=512**2).shapes
    best = min(cropped(AspectBuckets(pair), sizes) for pair in itertools.combinations(many, 2))
    assert cropped(AspectBuckets.fit(sizes, count=2, area=512**2), sizes) == pytest.approx(best)


def test_length_edges_are_inclusive_and_the_last_bucket_is_open():
    buckets = LengthBuckets([10, 20], pad_multiple=8)
    assert [buckets.assign(Shape(length=n)).length for n in (1, 10, 11, 20, 21)] == [10, 10, 20, 20, 24]
    assert LengthBuckets().assign(Shape(length=2.5)) == Shape(length=2.5)


@pytest.mark.parametrize(("seconds", "count"), [(5.0, 102), (15.0, 26), (30.0, 10)])
def test_quadratic_budget(seconds, count):
    stage = ws.bucket_batched(LengthBuckets(), budget=600, cost=ws.quadratic_cost(30))
    assert len(ws.plan_epoch(Sizes(length=[seconds] * count * 2), stage).batch(0, 0).indices) == count


@pytest.mark.parametrize(
    ("drawn", "result"),
    [
        ((100, 480, 720), (49, 480, 720)),
        ((48, 480, 720), (41, 480, 720)),
        ((100, 720, 1280), (17, 720, 1280)),
        ((100, 1080, 1920), (1, 1072, 1920)),
        ((8, 256, 256), (1, 256, 256)),
        ((9, 360, 540), (9, 352, 528)),
    ],
)
def test_video_frames_and_sides(drawn, result):
    length, height, width = drawn
    shape = VideoBuckets({height / width: [(height, width, 1)]}).assign(Shape(height, width, length))
    assert (shape.length, *shape.hw) == result


def test_video_presets():
    fixed, three, four, default, three_aspect = (VideoBuckets.preset(name).classes for name in PRESETS)
    assert fixed == {2 / 3: [(480, 720, 1)], 1: [(384, 384, 0.4), (512, 512, 0.6)], 1.5: [(720, 480, 1)]}
    assert three[2 / 3] == [(240, 360, 0.2), (360, 540, 0.5), (480, 720, 0.3)]
    assert four[1] == [(256, 256, 0.2), (384, 384, 0.5), (512, 512, 0.2), (768, 768, 0.1)]
    assert four[1.5] == [(360, 240, 0.2), (540, 360, 0.5), (720, 480, 0.2), (1080, 720, 0.1)]
    assert list(default) == [1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2]
    assert list(three_aspect) == [2 / 3, 1, 3 / 2]
    weights = {(h, w): weight for sizes in default.values() for h, w, weight in sizes}
    assert weights == {(h, w): weight for sizes in three_aspect.values() for h, w, weight in sizes}
    probes = [(144, 144), (256, 256), (384, 384), (512, 512), (480, 720), (768, 768), (1072, 1920)]
    assert [weights[size] for size in probes] == [0.05, 0.4, 0.4, 0.1, 0.03, 0.02, 0.02]
    assert (1280, 1920) not in weights
    assert (144, 320) not in weights
    assert VideoBuckets.preset("fixed", max_frames=17).assign(Shape(480, 720, 99)).length == 17


def test_video_sizes_are_drawn_by_weight_among_those_that_fit():
    buckets, rng = VideoBuckets.preset("three_scale"), np.random.default_rng(0)
    heights = [buckets.assign(Shape(400, 400, 9), rng).height for _ in range(3000)]
    assert set(heights) == {256, 384}
    assert heights.count(256) / 3000 == pytest.approx(2 / 7, abs=0.03)
    assert buckets.assign(Shape(64, 64, 1), rng) == Shape(256, 256, 1)


def test_video_quotas_are_fixed_and_their_clips_are_not():
    buckets, sizes = VideoBuckets.preset("three_scale"), Sizes(*np.tile([[600], [600], [9]], 100))
    (first, shapes), (second, _) = (buckets.assign_all(sizes, np.random.default_rng(seed)) for seed in (0, 1))
    assert [sum(shapes[label].height == side for label in second) for side in (256, 384, 512)] == [20, 50, 30]
    assert sorted(first) == sorted(second)
    assert (first != second).mean() > 0.4


@pytest.mark.parametrize(
    "buckets", [KOHYA, TIERS, LengthBuckets(), LengthBuckets([1.5, 4], pad_multiple=2), VideoBuckets()], ids=type
)
def test_saved_buckets_load_again(buckets, tmp_path):
    buckets.save(tmp_path / "b.json")
    loaded = ws.load_buckets(tmp_path / "b.json")
    assert (loaded, loaded.shapes) == (buckets, buckets.shapes)
    assert loaded.assign(Shape(300, 500, 30)) == buckets.assign(Shape(300, 500, 30))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_of_saved_buckets_opens(encoding, tmp_path):
    text = '{"format": "wds-stages buckets",\r\n"version": 1, "kind": "aspect", "shapes": [[64, 128]]}'
    (tmp_path / "b.json").write_bytes(text.encode(encoding))
    assert ws.load_buckets(tmp_path / "b.json").shapes == [Shape(64, 128)]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade"), ({"kind": "x"}, "kind"), ({"shapes": [[0, 1]]}, "height"), ({"format": 1}, "saved")],
)
def test_bad_saved_buckets_are_named(change, message, tmp_path):
    KOHYA.save(path := tmp_path / "b.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=rf"b\.json.*{message}"):
        ws.load_buckets(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AspectBuckets([]), "at least one"),
        (lambda: AspectBuckets([512, 512]), "pair"),
        (lambda: AspectBuckets.for_area(512, min_side=256, max_side=1024), "counts pixels"),
        (lambda: LengthBuckets([5, 3]), "rising"),
        (lambda: VideoBuckets.preset("huge"), "three_scale"),
        (lambda: Sizes(height=[1], width=[1, 2]), "one row a sample"),
        (lambda: ws.bucket_batched(KOHYA), "batch_size"),
        (lambda: ws.bucket_batched(KOHYA, batch_size=0), "at least 1"),
        (lambda: ws.bucket_batched(KOHYA, budget=16), "over the budget"),
        (lambda: ws.bucket_batched(KOHYA, batch_size={(1024, 1024): 2}), "no entry"),
        (lambda: ws.bucket_batched(KOHYA, batch_size=2, remainder="keep"), "partial"),
        (lambda: ws.bucket_batched(KOHYA, batch_size=2, sync="none"), "shape"),
        (lambda: ws.bucket_batched(KOHYA, batch_size=2, size={"height": "json.h"}), "width"),
        (lambda: ws.bucket_batched(KOHYA, batch_size=2, transform=ws.fit_image), "call it"),
        (lambda: ws.bucket_batched(ws.MultiScale(64, 2), batch_size=2), "multiscale_batched"),
        (lambda: ws.multiscale_batched(KOHYA), "bucket_batched"),
    ],
)
def test_bad_settings_fail_when_made(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("source", [ws.IndexedShards, read_streamed], ids=["planned", "streamed"])
@pytest.mark.parametrize("length", [None, "json.frames", "json.duration"])
def test_video_frames_are_counted_and_sampled_at_the_buckets_rate(tmp_path, source, length):
    sample = {"mp4": clip(20), "json": b'{"side": 64, "frames": 20, "duration": 2.0}'}  # frame n is grey of level 8n
    urls, size = (
        write_samples(tmp_path, [sample]),
        length and {"height": "json.side", "width": "json.side", "length": length},
    )
    buckets = VideoBuckets.preset("fixed", classes={1: [(16, 16, 1)]}, fps=5, frame_multiple=4)
    stage = ws.bucket_batched(buckets, batch_size=1, size=size, transform=ws.fit_video(window="start"))
    (batch,) = source(urls).compose(stage)
    assert batch["__shape__"] == Shape(16, 16, 9) and batch["video_length"].tolist() == [9]
    assert batch["video"][0, 0, :, 8, 8].tolist() == pytest.approx(range(0, 144, 16), abs=3)
    for pace in ({"fps": 8}, {"stride": 2}):
        with pytest.raises(ValueError, match="count frames at fps=5"):
            ws.bucket_batched(buckets, batch_size=1, transform=ws.fit_video(**pace))


@pytest.mark.parametrize("fps", [None, 5])
def test_pictures_and_clips_share_a_mix(tmp_path, fps):
    frames = {"pictures": [1] * 6, "clips": [10, 10, 18, 18]}  # at 10 a second
    parts = {
        "pictures": write_samples(tmp_path / "p", [{"png": encode(noise(40, 40), "PNG")}] * 6),
        "clips": write_samples(tmp_path / "c", [{"mp4": clip(count)} for count in frames["clips"]]),
    }
    buckets = VideoBuckets({1: [(16, 16, 1), (32, 32, 1)]}, frame_multiple=4, fps=fps)
    mixed = ws.mix({name: ws.IndexedShards(urls) for name, urls in parts.items()}, repeats={"clips": 1.5})
    loader = ws.WebLoader(mixed.compose(ws.bucket_batched(buckets, budget=20 * 32 * 32, transform=ws.fit_video())))
    lengths = {1: 1, 10: 5 if fps else 9, 18: 9 if fps else 17}
    for steps in [len(loader)] * 2:
        batches = list(loader)
        for batch in batches:
            height, width, length = batch["__shape__"]
            assert batch["video"].shape[1:] == (3, length, height, width)
            assert {lengths[frames[part][int(key)]] for part, key in zip(batch["__source__"], batch["__key__"])} == {
                length
            }
        assert len(batches) == steps
        assert sorted(part for batch in batches for part in batch["__source__"]) == ["clips"] * 6 + ["pictures"] * 6
