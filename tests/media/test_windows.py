"""Which frames `fit_video` takes, what it says of them, and what goes with them."""

import functools
import io
import pickle

import av
import numpy as np
import pytest
import torch
from PIL import Image

import wds_stages as ws
from tests.helpers import encode, npy, psnr, smooth, streamed, write_samples
from tests.media.encoders import film, voice, with_libsndfile
from tests.media.test_video import AsItIs, animation, counting, numbered, numbers
from wds_stages import Shape

SIZE, RATE = (32, 64), 16000


def fit(sample, length=4, seed=0, **options):
    transform = pickle.loads(pickle.dumps(ws.fit_video(**options)))
    return transform(sample, Shape(*SIZE, length), np.random.default_rng(seed))


def both_ways(folder, samples, stage):
    urls = write_samples(folder, samples)
    return [list(source.compose(stage)) for source in (streamed(urls), ws.IndexedShards(urls))]


def as_fields(count, name="{:03d}.png", order=1):
    return {name.format(number): encode(numbered(number), "PNG") for number in range(count)[::order]}


def test_a_shape_of_its_own_serves_batched(tmp_path):
    for options in ({"shape": SIZE, "frames": 4}, {"shape": Shape(*SIZE, 4)}):
        stage = ws.batched(2, transform=ws.fit_video(window="start", stride=2, **options))
        for (batch,) in both_ways(tmp_path, [{"mp4": counting(60)}] * 2, stage):
            assert list(map(numbers, batch["video"])) == batch["video_indices"].tolist() == [[0, 2, 4, 6]] * 2
            assert batch["video_window"] == [(0, pytest.approx(0.8))] * 2
    with pytest.raises(ValueError, match="pass frames="):
        list(ws.batched(1, transform=ws.fit_video(shape=SIZE))([{"mp4": counting(60)}]))
    with pytest.raises(ValueError, match="pass one of them"):
        ws.fit_video(shape=Shape(*SIZE, 4), frames=8)


def test_length_buckets_give_the_frames_and_shape_the_sides():
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2, transform=ws.fit_video(shape=(16, 32), stride=4))
    (batch,) = stage([{"mp4": counting(60)}, {"mp4": counting(30)}])
    assert batch["video"].shape == (2, 3, 15, 16, 32) and sorted(batch["video_length"].tolist()) == [8, 15]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_uniform_window_runs_from_the_first_frame_to_the_last(container):
    sample = {"mp4": counting(60, container, gop="open-gop=1")}
    for length, options, taken in [
        (5, {}, [0, 15, 30, 44, 59]),
        (1, {}, [29]),
        (3, {"fps": 2}, [0, 30, 55]),
        (5, {"stride": 25}, [0, 25, 50, 50, 50]),
    ]:
        result = fit(sample, length, window="uniform", **options)
        assert numbers(result["video"]) == result["video_indices"].tolist() == taken
        assert result["video_length"] == len(set(taken))
    assert fit(sample, 5, window="uniform")["video_window"] == (0, pytest.approx(6))


def test_crop_pct_and_fill_are_those_of_fit_image():
    frame = smooth(90, 120)
    for options in ({"crop_pct": 0.875, "shape": (48, 48)}, {"crop": "pad", "fill": (1, 2, 3)}):
        image = ws.fit_image("x", output="tensor", **options)({"x": frame}, Shape(*SIZE), None)
        clip = fit({"x": [frame, frame]}, 2, field="x", **options)
        assert clip["video"][:, 1].equal(image["image"]) and clip["crop_box"] == image["crop_box"]


def test_the_window_is_reported_by_the_clock():
    varying = film(map(numbered, range(8)), times=[0, 1, 2, 6, 7, 8, 9, 10])
    assert fit({"mp4": varying}, 2, window="center")["video_window"] == pytest.approx((0.6, 0.8))
    assert fit({"mp4": varying}, 3, window="start", fps=4)["video_window"] == pytest.approx((0, 0.75))
    held = animation("GIF", 5, duration=[100, 400, 100, 100, 100])
    assert fit({"gif": held}, 3)["video_window"] == pytest.approx((0.1, 0.7))
    assert fit(as_fields(5), 3)["video_window"] is None


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["{:03d}.png", "{}.png"])
def test_numbered_fields_are_the_frames_of_a_clip(name, order, tmp_path):
    samples = [as_fields(count, name, order) | {"txt": b"a", "json": b"{}"} for count in (12, 11)]
    for buckets, shape in ((AsItIs(), None), (ws.LengthBuckets(), SIZE)):
        stage = ws.bucket_batched(buckets, batch_size=1, transform=ws.fit_video(stride=2, shape=shape))
        for batches in both_ways(tmp_path, samples, stage):
            assert [numbers(batch["video"][0]) for batch in batches] == [[0, 2, 4, 6, 8, 10]] * 2
            assert not [field for field in batches[0] if field.endswith("png")]


def test_numbered_frames_are_measured_from_one_header(tmp_path):
    sample = dict.fromkeys(as_fields(9), b"never read") | {"000.png": encode(numbered(0), "PNG")[:40]}
    assert ws.IndexedShards(write_samples(tmp_path, [sample])).sizes()[0] == Shape(*SIZE, 9)


def test_other_names_of_frames_need_a_pattern(tmp_path):
    sample = as_fields(5, "frame_{}.png") | {"cover.jpg": encode(smooth(9, 9))}
    with pytest.raises(ValueError, match=r"as frames with field='frame_\*\.png'"):
        fit(sample)
    stage = ws.bucket_batched(AsItIs(), batch_size=1, size="frame_*.png", transform=ws.fit_video("frame_*.png"))
    for (batch,) in both_ways(tmp_path, [sample], stage):
        assert numbers(batch["video"][0]) == [0, 1, 2, 3, 4] and "cover.jpg" in batch
    (batch,) = ws.bucket_batched(AsItIs(), batch_size=1, transform=ws.fit_video("frame_*.png"))([sample])
    assert batch["__shape__"].length == 5


def test_numbered_images_that_are_no_clip():
    sample = as_fields(3) | {"ids.npy": npy(np.arange(7))}
    assert next(ws.bucket_batched(ws.LengthBuckets(), batch_size=1)([sample]))["__shape__"].length == 7
    with pytest.raises(ValueError, match=r"pass fit_video\('\*\.png'\)"):
        list(ws.bucket_batched(ws.LengthBuckets(), batch_size=1, transform=ws.fit_video(shape=SIZE))([sample]))
    with pytest.raises(ValueError, match="several media fields"):
        ws.fit_image()(sample, Shape(*SIZE), None)
    with pytest.raises(ValueError, match="different shapes"):
        fit(sample | {"001.png": encode(smooth(9, 9), "PNG")})
    with pytest.raises(ValueError, match="no rate"):
        list(ws.bucket_batched(ws.VideoBuckets(fps=8), batch_size=1)([sample]))


def masks(count=30):
    return np.stack([numbered(number)[..., 0] for number in range(count)])


def grey_film(frames, form="gray"):
    frames = [av.VideoFrame.from_ndarray(frame, form) for frame in frames]
    return film(frames, "matroska", "ffv1", prepare=lambda stream: setattr(stream, "pix_fmt", form))


COMPANIONS = {
    "array": lambda: {"mask": npy(masks())},
    "channels": lambda: {"mask": masks()[..., None].repeat(3, 3)},
    "channels first": lambda: {"mask": torch.tensor(masks()).expand(3, -1, -1, -1)},
    "list": lambda: {"mask": list(map(Image.fromarray, masks()))},
    "video": lambda: {"mask": grey_film(masks())},
    "fields": lambda: as_fields(30, "mask{}.png"),
}


@pytest.mark.parametrize("form", COMPANIONS)
@pytest.mark.parametrize("method", ["nearest", "bilinear", "image"])
def test_companions_take_the_same_frames_crop_and_flip(form, method):
    spec, sample = "mask*.png" if form == "fields" else "mask", {"mp4": counting(30), **COMPANIONS[form]()}
    options = {"together": {spec: method}, "window": "random", "crop": "random_resized", "flip": True, "stride": 7}
    for seed, length in enumerate((3, 3, 7)):
        result = fit(sample, length, seed, short="loop", **options)
        mask = result[spec].reshape(-1, length, *SIZE)[0]
        assert ((mask > 127) == (result["video"][0] > 127)).float().mean() > 0.97
        assert [name for name in result if "mask" in name] == [spec]
    assert len(fit(sample, 3, output="pil", **options)[spec]) == 3


def test_a_companion_keeps_its_values_and_must_have_the_clips_frames():
    depth = np.arange(30, dtype=np.uint16)[:, None, None] * 2000 + np.zeros(SIZE, np.uint16)
    sample = {"mp4": counting(30), "depth.mkv": grey_film(depth, "gray16le"), "hole.png": encode(masks()[5], "PNG")}
    result = fit(sample, 2, together={"depth.mkv": "nearest", "hole.png": "nearest"})
    assert result["depth.mkv"][:, 0, 0].tolist() == [28000, 30000] and (result["hole.png"].numpy() == masks()[5]).all()
    with pytest.raises(ValueError, match="has 29 frames in 'mask', but 30 in its clip"):
        fit({"mp4": counting(30), "mask": masks(29)}, together={"mask": "nearest"})


@pytest.mark.parametrize("method", ["nearest", "image"])
def test_a_companion_turns_with_a_phones_video(method):
    def turned(degrees):
        return film(map(numbered, [9, 9]), prepare=lambda stream: stream.set_display_rotation(degrees))

    for mask in (masks()[[9, 9]], grey_film(masks()[[9, 9]]), turned(90)):
        result = fit({"mp4": turned(90), "mask": mask}, 2, crop="none", together={"mask": method})
        assert psnr(result["mask"].reshape(-1, 2, *SIZE)[0], result["video"][0]) > 20
    with pytest.raises(ValueError, match="together_as"):
        fit({"mp4": turned(180), "mask": masks(2)}, 2, together={"mask": method})


@pytest.mark.parametrize("pace", [{}, {"stride": 4}, {"fps": 4}, {"fps": 25}])
@pytest.mark.parametrize("name", ["mp4", "mkv", "gif"])
def test_spans_of_counted_frames_join_to_the_whole(name, pace):
    sample = {
        name: animation("GIF", 30, duration=100) if name == "gif" else counting(30, name.replace("mkv", "matroska"))
    }
    count = fit(sample, 99, **pace)["video_length"]
    whole, joined = numbers(fit(sample, count, window="start", **pace)["video"]), []
    for start in range(0, count, 7):
        piece = fit(sample | {"__span__": (start, min(count, start + 7))}, 7, window="random", **pace)
        assert numbers(piece["video"]) == piece["video_indices"].tolist()
        joined += numbers(piece["video"])[: piece["video_length"]]
    assert joined == whole


def test_a_window_with_a_pace_of_its_own_stays_inside_the_span():
    for span in ((20, 40), (2.0, 4.0), (1.95, 4.0004)):
        sample = {"mp4": counting(60), "__span__": span}
        windows = [numbers(fit(sample, 1, seed, frames=3, fps=2, window="random")["video"]) for seed in range(30)]
        assert (min(windows)[0], max(windows)[-1]) == (20, 39)
        assert numbers(fit(sample, frames=3, window="uniform")["video"]) == [20, 30, 39]
        short = fit(sample, frames=4, stride=8, window="start")
        assert (numbers(short["video"]), short["video_window"]) == ([20, 28, 36, 36], pytest.approx((2, 4)))
    assert numbers(fit({"mp4": counting(60), "__span__": (2.03, 2.06)}, 1)["video"]) == [20]


@pytest.mark.parametrize("span", [(60, 70), (5, 5), (6.0, 7.0), (2.0, 2.0), (-1.0, 2.0)])
def test_a_span_that_holds_no_frame_is_refused(span):
    with pytest.raises(ValueError, match="a span from"):
        fit({"mp4": counting(60), "__span__": span})


def test_frames_that_the_stage_cut_are_not_cut_again():
    frames, span = np.stack(list(map(numbered, range(30)))), {"__span__": (10, 14)}
    for clip in (frames[10:14], list(frames[10:14]), frames, counting(30)):
        for mask in (masks()[10:14], masks(), grey_film(masks())):
            result = fit({"x": clip, "mask": mask, **span}, field="x", together={"mask": "nearest"})
            assert numbers(result["video"]) == result["video_indices"].tolist() == [10, 11, 12, 13]
            assert (result["mask"].numpy() == masks()[10:14]).all()


@functools.cache
def talking(container, codec, picture_from=0.0, sound_from=0.0):
    """Six seconds of counting frames, and a voice that starts at its own time."""
    with av.open(out := io.BytesIO(), "w", format=container) as file:
        video = file.add_stream("libx264", rate=10, width=64, height=32, options={"g": "12"})
        sound = file.add_stream(
            codec, rate=48000 if codec == "libopus" else RATE, layout="mono", options={"aac_coder": "fast"}
        )
        frame = av.AudioFrame.from_ndarray(voice(5).T, "flt", "mono")
        frame.sample_rate, frame.pts = RATE, round(sound_from * RATE)
        file.mux([*sound.encode(frame), *sound.encode()])
        for number in range(60):
            frame = av.VideoFrame.from_ndarray(numbered(number))
            frame.pts = number + round(10 * picture_from)
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return out.getvalue()


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("matroska", "libopus"), ("matroska", "flac")])
@pytest.mark.parametrize(("picture_from", "sound_from"), [(0, 0), (0.5, 0), (0, 0.7)])
def test_the_windows_sound_is_in_step_with_its_frames(container, codec, picture_from, sound_from):
    played = np.pad(voice(5)[:, 0], (round(sound_from * RATE), 2 * RATE))[round(picture_from * RATE) :]
    audio = ws.load_audio(sample_rate=RATE)
    for start in (0.0, 2.5, 4.9):
        sample = {"mp4": talking(container, codec, picture_from, sound_from), "__span__": (start, 6.0)}
        result = fit(sample, 5, window="start", fps=5, audio=audio)
        assert result["video_window"] == pytest.approx((start, start + 1))
        assert (result["audio"].shape, result["sample_rate"]) == ((RATE,), RATE)
        heard, true = result["audio"].numpy(), played[round(start * RATE) :][:RATE]
        if true.any():  # Matroska's times are in milliseconds
            assert abs(np.correlate(np.pad(heard, 1500), true).argmax() - 1500) <= 16
            assert heard.std() == pytest.approx(true.std(), rel=0.2)
        else:
            assert not heard.any()


def test_the_windows_sound_from_a_field_of_its_own():
    sound, audio = voice(6, RATE, 2), ws.load_audio(mono=False, key="wave")
    sample = {"mp4": counting(60), "wav": with_libsndfile(sound, RATE, "WAV", "FLOAT")}
    result = fit(sample, 10, field="mp4", audio=audio)
    assert np.array_equal(result["wave"], sound[round(2.5 * RATE) : round(3.5 * RATE)]) and "wav" not in result
    for bad, message in [
        (sample | {"wav": with_libsndfile(voice(1), RATE, "WAV")}, "shorter than its video"),
        ({"mp4": counting(60)}, "no sound"),
        (as_fields(3), "no rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(bad, audio=audio)


def test_a_pattern_says_what_a_plan_measures_too(tmp_path):
    sample = as_fields(5, "rgb{}.png") | as_fields(5, "mask{}.png") | {"text.npy": npy(np.zeros(77))}
    fit = ws.fit_video("rgb*.png", shape=SIZE, together={"mask*.png": "nearest"})
    for buckets in (AsItIs(), ws.LengthBuckets()):
        for (batch,) in both_ways(tmp_path, [sample], ws.bucket_batched(buckets, batch_size=1, transform=fit)):
            assert numbers(batch["video"][0]) == numbers(batch["mask*.png"][0]) == [0, 1, 2, 3, 4]
