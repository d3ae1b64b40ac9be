import io
import json
import shutil

import av
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import wds_stages as ws
from tests.helpers import Collect, encode, psnr, real_keys, shared, smooth, streamed, write_samples
from wds_stages import Shape
from wds_stages.media.kinds import probe

CONTAINERS = [("mp4", "libx264"), ("matroska", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")]


def clip(frames=30, size=(48, 64), container="mp4", codec="libx264", rotation=0, picture=None, first=0):
    """Frame n is flat grey of level 8n, unless an image is given."""
    out = io.BytesIO()
    with av.open(out, "w", format=container) as file:
        quality = {} if codec == "libvpx" else {"bf": "2", "qmin": "1", "qmax": "2"}
        stream = file.add_stream(codec, rate=10, options={"g": "8", **quality})
        stream.height, stream.width = size
        if rotation:
            stream.set_display_rotation(rotation)
        for n in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((*size, 3), 8 * n, np.uint8) if picture is None else picture)
            frame.pts = first + n
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return out.getvalue()


def sound(seconds, rate=16000, channels=1, form="WAV", subtype=None):
    out, tone = io.BytesIO(), np.sin(np.arange(round(seconds * rate)) * 2 * np.pi * 440 / rate) / 2
    soundfile.write(out, np.tile(tone[:, None], channels), rate, subtype, format=form)
    return out.getvalue()


def fit(value, length, seed=0, field="mp4", size=(16, 16), **options):
    return ws.fit_video(**options)({field: value}, Shape(*size, length), np.random.default_rng(seed))


def numbers(result):
    return (result["video"].float().mean((0, 2, 3)) / 8).round().int().tolist()


def pipelines(urls, stage):
    return [streamed(urls).compose(stage), ws.IndexedShards(urls).compose(stage)]


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
def test_windows_strides_rates_and_short_clips(container, codec):
    data = clip(container=container, codec=codec)
    assert probe("mp4", data, "picture") == Shape(48, 64, 30)
    assert numbers(fit(data, 4)) == [13, 14, 15, 16]
    assert numbers(fit(data, 3, stride=14)) == [0, 14, 28]
    assert numbers(fit(data, 4, fps=5)) == [11, 13, 15, 17]
    assert numbers(fit(data, 5, stride=12)) == [0, 12, 24, 24, 24]
    assert numbers(looped := fit(data, 5, stride=12, short="loop")) == [0, 12, 24, 0, 12]
    assert looped["video_length"] == 3
    windows = [numbers(fit(data, 3, seed, window="random", stride=2)) for seed in range(60)]
    assert all(window == [window[0], window[0] + 2, window[0] + 4] for window in windows)
    assert len({window[0] for window in windows}) > 18


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
def test_tags_need_not_be_utf_8(container, codec):
    data = clip(container=container, codec=codec)
    assert b"Lavf" in data
    assert numbers(fit(data.replace(b"Lavf", b"L\xe4vf"), 2)) == [14, 15]


def test_frames_that_an_edit_list_hides_do_not_count():
    data = clip(first=-5)
    with av.open(io.BytesIO(data)) as file:
        shown = sum(1 for _ in file.decode(video=0))
    assert probe("mp4", data, "picture").length == shown == 25
    assert numbers(fit(data, 25)) == list(range(5, 30))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotation_is_applied(container, rotation):
    picture = smooth(48, 64)
    data, shown = clip(3, container=container, rotation=rotation, picture=picture), np.rot90(picture, rotation // 90)
    assert probe("mp4", data, "picture") == Shape(*shown.shape[:2], 3)
    result = fit(data, 1, size=shown.shape[:2], output="pil")
    assert result["original_size"] == shown.shape[:2]
    assert psnr(result["video"][0], shown) > 22


def test_frame_lists_arrays_and_stills():
    array = np.arange(0, 80, 8, dtype=np.uint8)[:, None, None, None] + np.zeros((10, 20, 30, 3), np.uint8)
    tensor = torch.from_numpy(array)
    lists = [[Image.fromarray(frame) for frame in array], [encode(frame, "PNG") for frame in array]]
    for value in (array, tensor.permute(0, 3, 1, 2), tensor.permute(3, 0, 1, 2), *lists):
        assert probe("frames", value, "picture") == Shape(20, 30, 10)
        assert numbers(fit(value, 4, field="frames")) == [3, 4, 5, 6]
    assert numbers(fit(encode(array[5], "PNG"), 2, field="png")) == [5, 5]


def test_a_bad_video_is_named_and_a_playlist_is_not_followed(tmp_path):
    (tmp_path / "other.mp4").write_bytes(clip())
    for data in (b"", clip()[:300], f"ffconcat version 1.0\nfile {tmp_path}/other.mp4\n".encode()):
        with pytest.raises(ws.SampleError, match=r"sample k has an? (empty|damaged) video"):
            list(ws.bucket_batched(ws.VideoBuckets(), batch_size=1)([{"__key__": "k", "mp4": data}]))


def test_clips_and_stills_share_a_dataset(tmp_path):
    urls = write_samples(tmp_path, [{"mp4": clip(12)}, {"jpg": encode(smooth(48, 64))}] * 3)
    buckets = ws.VideoBuckets({0.75: [(48, 64, 1)]})
    for pipeline in pipelines(urls, ws.bucket_batched(buckets, budget=48 * 64 * 18, transform=ws.fit_video())):
        shapes = sorted(batch["video"].shape for batch in pipeline)
        assert shapes == [(1, 3, 9, 48, 64), (2, 3, 9, 48, 64), (3, 3, 1, 48, 64)]


@settings(max_examples=40)
@given(
    st.integers(400, 30_000),
    st.sampled_from([8000, 16000, 48000]),
    st.integers(1, 2),
    st.sampled_from([("WAV", "PCM_24"), ("WAVEX", "FLOAT"), ("WAV", "IMA_ADPCM"), ("FLAC", None), ("OGG", "OPUS")]),
)
def test_the_header_gives_the_duration_of_a_full_decode(samples, rate, channels, form):
    data = sound(samples / rate, rate, channels, *form)
    assert probe("wav", data, "length").length == len(soundfile.read(io.BytesIO(data))[0]) / rate


def test_load_audio_resamples_and_mixes():
    sample = {"flac": sound(1.0, 48000, 2, "FLAC")}
    result = ws.load_audio(sample_rate=16000)(sample, Shape(length=1.0), None)
    assert (list(result), result["audio"].dtype, result["sample_rate"]) == (
        ["audio", "sample_rate"],
        torch.float32,
        16000,
    )
    assert result["audio"].shape == (16000,)
    assert torch.fft.rfft(result["audio"]).abs().argmax() == 440
    assert ws.load_audio(mono=False)(sample, Shape(), None)["audio"].shape == (48000, 2)


@pytest.mark.parametrize("transform", [None, ws.load_audio()], ids=["encoded", "decoded"])
def test_json_that_understates_a_duration_never_overfills_a_batch(tmp_path, transform):
    stated = [1.0, None, "1.0", 0.99, 1.0]
    samples = [{"wav": sound(s), "json": json.dumps({"duration": d}).encode()} for s, d in zip([1, 1, 1, 1, 4], stated)]
    options = {"size": "json.duration", "transform": transform, "handler": (errors := Collect())}
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=5, **options)
    for pipeline in pipelines(write_samples(tmp_path, samples), stage):
        batches = list(pipeline)
        assert sorted(real_keys(batches)) == ["0000", "0001", "0002", "0003"]
        assert not transform or all(batch["audio"].numel() <= 5 * 16000 for batch in batches)
        assert "sample 0004" in str(errors[-1]) and "is 4.0 long" in str(errors[-1])


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_real_media_come_out_at_their_true_sizes(kind, tmp_path):
    media = shared("data/media")
    truth = {name: t for name, t in json.loads((media / "truth.json").read_text()).items() if t["kind"] == kind}
    (tmp_path / "in").mkdir()
    for name in truth:
        shutil.copy(media / name, tmp_path / "in")
    urls = [str(path) for path in ws.write_shards(tmp_path / "in", tmp_path / "s-%d.tar").shards]

    class Unchanged:
        shapes = ()

        def assign(self, size, rng=None):
            return size._replace(height=size.height // 4, width=size.width // 4)

    if kind == "audio":
        options = {"transform": ws.load_audio(sample_rate=16000), "collate": ws.dict_collate_and_pad("audio")}
        stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=1, **options)
    else:
        stage = ws.bucket_batched(Unchanged(), batch_size=1, transform=ws.fit_video())
    for pipeline in pipelines(urls, stage):
        batches = {json.loads(batch["json"][0])["source"]: batch for batch in pipeline}
        assert batches.keys() == truth.keys()
        for name, batch in batches.items():
            true = truth[name]
            if kind == "audio":
                assert batch["__shape__"].length == pytest.approx(true["duration"], abs=0.005)
                assert batch["audio_length"].item() / 16000 == pytest.approx(true["duration"], abs=0.005)
            else:
                assert batch["original_size"] == [(true["height"], true["width"])]
                assert batch["video"].shape == (1, 3, true["frames"], true["height"] // 4, true["width"] // 4)
                assert batch["video_length"] == true["frames"]


def test_seeking_in_real_video_gives_the_frames_of_a_full_decode():
    data = shared("data/media/bikes.mp4").read_bytes()
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_image() for frame in file.decode(video=0)]
    ours = fit(data, 8, size=(272, 640), stride=9, output="pil")["video"]
    assert min(psnr(a, b) for a, b in zip(ours, frames[93::9])) > 40
