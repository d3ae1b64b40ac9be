import functools
import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import wds_stages as ws
from tests.helpers import psnr, smooth, streamed, write_samples
from tests.media.encoders import copied, film, voice, with_ffmpeg
from wds_stages import Shape
from wds_stages.media.container import pyav

BITS = 8


def numbered(number):
    """Black and white stripes that spell the number."""
    stripes = (number >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return np.broadcast_to(stripes.repeat(8)[None, :, None], (32, 8 * BITS, 3)).copy()


def numbers(video):
    """Of 3 × frames × height × width."""
    stripes = np.asarray(video).reshape(3, video.shape[1], -1, BITS, video.shape[3] // BITS).mean((0, 2, 4))
    return ((stripes > 127) @ 2 ** np.arange(BITS)).tolist()


@functools.cache
def counting(frames, container="mp4", rate=10, gop="open-gop=0"):
    options = {"x264-params": f"keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:{gop}"}
    return film(map(numbered, range(frames)), container, rate=rate, options=options)


def played(data):
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return numbers(np.stack(frames).transpose(3, 0, 1, 2))


class AsItIs:
    shapes = ()

    def assign(self, size, rng=None):
        return size


def whole(folder, name, data, **options):
    """The one sample's batch at its own size, which is the same planned and streamed."""
    stage = ws.bucket_batched(AsItIs(), batch_size=1, transform=ws.fit_video(**options))
    urls = write_samples(folder, [{name: data}])
    (first,), (second,) = streamed(urls).compose(stage), ws.IndexedShards(urls).compose(stage)
    assert first["__shape__"] == second["__shape__"] and first["video"].equal(second["video"])
    assert first["video_length"] == first["__shape__"].length  # so no frame is frozen
    assert first["original_size"] == [first["__shape__"].hw]
    return first["video"][0]


def fit(data, length, seed=0, name="mp4", size=(32, 64), **options):
    return ws.fit_video(**options)({name: data}, Shape(*size, length), np.random.default_rng(seed))["video"]


def animation(form, count=9, **options):
    first, *rest = (Image.fromarray(numbered(number)) for number in range(count))
    first.save(out := io.BytesIO(), form, save_all=True, append_images=rest, lossless=True, **options)
    return out.getvalue()


@pytest.mark.parametrize("form", ["GIF", "WEBP", "PNG"])
def test_animations_give_all_their_frames(form, tmp_path):
    name = form.lower()
    assert numbers(whole(tmp_path / "a", name, animation(form, duration=100))) == list(range(9))
    assert numbers(whole(tmp_path / "b", name, animation(form, duration=100), fps=5)) == [0, 2, 4, 6, 8]
    held = animation(form, 5, duration=[100, 400, 100, 100, 100])
    assert numbers(whole(tmp_path / "c", name, held, fps=10)) == [0, 1, 1, 1, 1, 2, 3, 4]
    assert numbers(fit(Image.open(io.BytesIO(held)), 3, name=name)) == [1, 2, 3]


def test_an_apngs_picture_for_old_viewers_and_a_tiffs_pages_are_not_frames(tmp_path):
    assert numbers(whole(tmp_path / "a", "png", animation("PNG", 4, default_image=True))) == [1, 2, 3]
    assert numbers(whole(tmp_path / "b", "tiff", animation("TIFF", 4))) == [0]


def with_edits(data, *edits):
    """Replaces the edit list, whose box is the last to grow. An edit is (first frame, frames), at 10 a second."""
    at = data.rindex(b"elst") - 4
    (size,), (delay,) = struct.unpack_from(">I", data, at), struct.unpack_from(">i", data, at + 20)
    entries = b"".join(struct.pack(">IiI", 100 * frames, delay + 1024 * first, 1 << 16) for first, frames in edits)
    box = struct.pack(">I4sII", 16 + len(entries), b"elst", 0, len(edits)) + entries
    edited = bytearray(data[:at] + box + data[at + size :])
    for parent in (b"moov", b"trak", b"edts"):
        start = edited.rindex(parent, 0, at) - 4
        struct.pack_into(">I", edited, start, struct.unpack_from(">I", edited, start)[0] + len(box) - size)
    return bytes(edited)


def open_gops():
    return counting(60, gop="open-gop=1")


def second_key(data):
    with av.open(io.BytesIO(data)) as file:
        return [at for at, packet in enumerate(file.demux(video=0)) if packet.is_keyframe][1]


CUTS = {
    "hidden start": (lambda: copied(counting(60), packets=slice(12, 48), hide=17), range(17, 48)),
    "hidden start, fragmented": (
        lambda: copied(counting(60), packets=slice(12, 48), hide=17, muxer={"movflags": "frag_keyframe+delay_moov"}),
        range(17, 48),
    ),
    "hidden start and end": (lambda: with_edits(counting(60), (15, 20)), range(15, 35)),
    "two edits": (lambda: with_edits(counting(60), (3, 6), (29, 10)), [*range(3, 9), *range(29, 39)]),
    "edits out of order": (lambda: with_edits(counting(60), (30, 5), (7, 9)), [*range(30, 35), *range(7, 16)]),
    "before a key frame": (lambda: copied(counting(60), packets=slice(5, None), hide=5), range(12, 60)),
    "before a key frame, matroska": (lambda: copied(counting(60), "matroska", packets=slice(5, None)), range(12, 60)),
    "open groups": (lambda: copied(open_gops(), packets=slice(second_key(open_gops()), None)), range(12, 60)),
    "open groups, hidden start": (lambda: with_edits(open_gops(), (22, 20)), range(22, 42)),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_by_stream_copy_has_the_frames_that_a_player_shows(cut, tmp_path):
    make, shown = CUTS[cut]
    data, shown = make(), list(shown)
    assert numbers(whole(tmp_path, "mp4", data)) == shown
    for seed in range(6):
        window = numbers(fit(data, 3, seed, window="random", stride=2))
        assert window == shown[shown.index(window[0]) :: 2][:3]


def test_a_download_that_ended_early_is_refused_unless_only_its_last_frames_are_missing(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("libx264", rate=10, width=64, height=32, options={"bf": "0"})
        for number in [*range(30), None]:
            file.mux(stream.encode(None if number is None else av.VideoFrame.from_ndarray(numbered(number))))
    with av.open(str(tmp_path / "a.mp4")) as file:
        early, late = (file.streams.video[0].index_entries[at].pos + 5 for at in (20, 28))
    data = (tmp_path / "a.mp4").read_bytes()
    assert numbers(whole(tmp_path / "s", "mp4", data[:late])) == list(range(28))
    with pytest.raises(ValueError, match="ends before its header says"):
        fit(data[:early], 2)


@pytest.mark.parametrize("gop", ["open-gop=0", "open-gop=1"])
def test_any_window_of_a_long_mp4_has_the_frames_of_a_full_decode(gop):
    data = counting(250, gop=gop)
    assert played(data) == list(range(250))
    windows = [numbers(fit(data, 4, seed, window="random", fps=5)) for seed in range(20)]
    assert all(window == list(range(window[0], window[0] + 8, 2)) for window in windows)
    starts = [int(np.random.default_rng(seed).integers(244)) for seed in range(20)]
    assert [window[0] for window in windows] == starts
    assert numbers(fit(data, 3, window="start")) == [0, 1, 2]
    assert numbers(fit(data, 4, stride=83)) == [0, 83, 166, 249]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("pace", "taken"),
    [
        ({"fps": 5}, range(2, 50, 5)),
        ({"fps": 25}, range(50)),
        ({"fps": 50}, np.repeat(range(50), 2)),
        ({"stride": 8}, range(0, 50, 8)),
    ],
)
def test_frames_are_counted_at_the_pace_at_which_they_are_taken(container, pace, taken, tmp_path):
    assert numbers(whole(tmp_path, "mp4", counting(50, container, 25), **pace)) == list(taken)


def test_a_varying_rate_is_sampled_by_the_clock(tmp_path):
    data = film(map(numbered, range(8)), times=[0, 1, 2, 6, 7, 8, 9, 10], options={"bf": "0"})
    assert numbers(whole(tmp_path, "mp4", data, fps=5)) == [0, 2, 2, 3, 5, 7]


def test_video_buckets_never_ask_for_more_frames_than_the_rate_gives():
    stage = ws.bucket_batched(ws.VideoBuckets({0.5: [(32, 64, 1)]}), batch_size=1, transform=ws.fit_video(fps=8))
    (batch,) = stage([{"mp4": counting(60, rate=24)}])
    assert numbers(batch["video"][0]) == list(range(5, 54, 3))  # 17 of the 20, in the middle


def test_the_rate_of_the_buckets_reaches_fit_video_inside_a_transform():
    def frames(fit):
        buckets = ws.VideoBuckets({0.5: [(32, 64, 1)]}, fps=8)
        (batch,) = ws.bucket_batched(buckets, batch_size=1, transform=lambda *given: fit(*given))([clip])
        return numbers(batch["video"][0])

    clip, fit = {"mp4": counting(60, rate=24)}, ws.fit_video(window="start")
    assert frames(fit) == list(range(0, 51, 3))
    assert numbers(fit(clip, ws.Shape(32, 64, 3), np.random.default_rng(0))["video"]) == [0, 1, 2]
    assert frames(ws.fit_video(window="start", frames=3, stride=5)) == [0, 5, 10]
    with pytest.raises(ValueError, match=r"counted frames at another pace \(fps=8\)"):
        frames(ws.fit_video(stride=2))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_mirrored_display_matrix(container, degrees, tmp_path):
    picture = smooth(48, 64)
    data = film([picture] * 2, container, options={"crf": "5"}, prepare=lambda s: s.set_display_rotation(degrees, True))
    shown = ImageOps.mirror(Image.fromarray(np.rot90(picture, degrees // 90)))
    assert psnr(whole(tmp_path, "mp4", data)[:, 0].permute(1, 2, 0).numpy(), shown) > 22


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_pixel_aspect_ratio_given_only_in_the_bitstream(codec, tmp_path):
    data = film([numbered(5)] * 3, codec=codec, prepare=lambda s: setattr(s, "sample_aspect_ratio", Fraction(2)))
    assert whole(tmp_path / "a", "mp4", data).shape == (3, 3, 32, 128)
    at = data.rindex(b"tkhd") + 80
    hidden = data[:at] + struct.pack(">I", 64 << 16) + data[at + 4 :]
    assert whole(tmp_path / "b", "mp4", hidden.replace(b"pasp", b"free")).shape == (3, 3, 32, 128)


def flat(yuv, height, width, form="yuv420p"):
    frame = av.VideoFrame(width, height, form)
    kind = np.uint8 if form == "yuv420p" else np.uint16
    for plane, value in zip(frame.planes, yuv):
        plane.update(np.full(plane.buffer_size // kind().itemsize, round(value), kind))
    return frame


def as_yuv(rgb, red, blue, scale=1):
    """Limited range, from values of 0 to 1 and the weights of red and blue in luma."""
    luma = np.dot(rgb, [red, 1 - red - blue, blue])
    return scale * np.array(
        [16 + 219 * luma, 128 + 112 * (rgb[2] - luma) / (1 - blue), 128 + 112 * (rgb[0] - luma) / (1 - red)]
    )


def tagged(**tags):
    return lambda stream: [setattr(stream.codec_context, name, value) for name, value in tags.items()]


@pytest.mark.parametrize(
    ("size", "weights", "tags"),
    [
        ((720, 1280), (0.2126, 0.0722), {}),
        ((480, 640), (0.299, 0.114), {}),
        ((720, 1280), (0.299, 0.114), {"colorspace": 6}),
    ],
    ids=["untagged HD", "untagged SD", "HD tagged as BT.601"],
)
def test_colours_are_read_as_players_read_them(size, weights, tags):
    colour = np.array([40, 200, 60])
    data = film([flat(as_yuv(colour / 255, *weights), *size)], options={"qp": "1"}, prepare=tagged(**tags))
    for shape in (size, (32, 64)):
        assert fit(data, 1, size=shape)[:, 0, 9, 9].int().numpy() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(
    ("codec", "container", "form", "height", "width"),
    [
        ("libx264", "mp4", "yuv420p", 360, 482),
        ("libvpx-vp9", "webm", "yuv420p", 301, 203),
        ("mjpeg", "mov", "yuvj420p", 300, 420),
        ("libx264", "mp4", "yuv444p", 400, 300),
    ],
)
def test_a_frame_that_is_shrunk_before_its_colours_are_converted(codec, container, form, height, width):
    frame = av.VideoFrame.from_ndarray(np.asarray(smooth(height, width)), "rgb24").reformat(format=form)
    data = film([frame], container, codec, prepare=tagged(pix_fmt=form))
    with av.open(io.BytesIO(data)) as file:
        decoded = next(file.decode(video=0))
        assert decoded.format.name == form
        full = decoded.to_image()
    for size in ((64, 64), (33, 90), (91, 20), (2, 2)):
        for seed, crop in enumerate(("center", "random_resized", "pad", "none")):
            shape, options = Shape(*size, 1), {"crop": crop, "flip": True}
            ours = ws.fit_video(output="pil", **options)({container: data}, shape, np.random.default_rng(seed))
            exact = ws.fit_image(**options)({"png": full}, shape, np.random.default_rng(seed))
            assert psnr(ours["video"][0], exact["image"]) > 35, (size, crop)


def as_pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def as_hlg(nits):
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


@pytest.mark.parametrize(("transfer", "curve"), [(16, as_pq), (18, as_hlg)], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped_and_said_to_be(transfer, curve):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    colours = np.array([[180, 90, 60], [60, 60, 60], [255, 255, 255], [350, 350, 350], [480, 480, 480]])
    signals = [curve(203 * to_bt2020 @ (colour / 255) ** 2.4) for colour in colours]
    frames = [flat(as_yuv(signal, 0.2627, 0.0593, 4), 32, 64, "yuv420p10le") for signal in signals]
    tags = tagged(pix_fmt="yuv420p10le", color_trc=transfer, color_primaries=9, colorspace=9)
    with pytest.warns(UserWarning, match="tone-maps HDR"):
        ours = fit(film(frames, options={"qp": "1"}, prepare=tags), 5)[:, :, 9, 9].T.int().numpy()
    assert ours[:2] == pytest.approx(colours[:2], abs=3)
    assert 225 < ours[2, 0] < ours[3, 0] < ours[4, 0]  # white is bright, and highlights still differ


def test_the_crop_box_is_in_the_pixels_of_the_clip_as_shown():
    data = film([numbered(1)], prepare=lambda stream: stream.set_display_rotation(90))
    assert ws.fit_video()({"mp4": data}, Shape(16, 16, 1), None)["crop_box"] == (16, 0, 48, 32)


def test_sound_alone_is_not_taken_for_a_clip():
    stage = ws.bucket_batched(ws.VideoBuckets(), batch_size=1)
    with pytest.raises(ws.SampleError, match="no picture; if it is sound alone, use load_audio"):
        list(stage([{"mp4": with_ffmpeg(voice(0.5), 16000, "mp4", "aac")}]))
    with pytest.raises(ValueError, match="no sound"):
        ws.load_audio()({"mp4": counting(60)}, Shape(), None)


@pytest.mark.parametrize("width", [34, 36, 40])
def test_the_last_columns_of_any_width_are_converted(width):
    """The FFmpeg of av 18.0 and earlier leaves them out of four-byte pixels."""
    video = fit(film([np.full((16, width, 3), 150, np.uint8)]), 1, size=(16, width))
    assert (video.int() - 150).abs().max() < 4


def test_an_old_av_is_named_as_the_cause(monkeypatch):
    pyav.cache_clear()
    monkeypatch.setattr(av, "__version__", "17.0.1")
    stage = ws.bucket_batched(ws.VideoBuckets(), batch_size=1, handler=lambda error: True)
    with pytest.raises(ImportError, match=r"needs av 17\.1 or later, but found 17\.0\.1"):
        list(stage([{"mp4": counting(60)}]))
