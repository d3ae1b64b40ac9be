"""Audio and video against the first release and a whole decode, and header probes against decoding (CPU time)."""

import io
from functools import partial
from unittest import mock

import av
import numpy as np
import soundfile
from PIL import Image

import wds_stages as ws
from wds_stages.core.file_slice import FileSlice
from wds_stages.media.audio.flac import Flac
from wds_stages.media.kinds import BY_ENDING, probe

from . import by_hand, inputs
from .measure import drain, race, show
from .released import both_versions

RATE = 16_000


def frames_of(data):
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        return list(file.decode(video=0))


def whole_clip(data, stride):
    """Decodes every frame, but converts and resizes only the 16 that it keeps."""
    frames = frames_of(data)
    return [by_hand.fit(frame.to_image(), (224, 224)) for frame in frames[: 16 * stride : stride]]


DECODERS = {
    "image": lambda data: Image.open(io.BytesIO(data)).load(),
    "audio": lambda data: soundfile.read(io.BytesIO(data), dtype="float32"),
    "video": frames_of,
}


def repeatedly(job, suffix, files):
    for data in files:
        job(suffix, data, "any") if job is probe else job(data)


def audio_windows(field, data, starts):
    """The release cannot be given a span, so its users cut the window from the whole."""
    load = ws.load_audio()
    seeks = len(load({field: data, "__span__": (0.0, 1.0)}, ws.Shape(), None)["audio"]) == RATE

    def window(start):
        if seeks:
            return load({field: data, "__span__": (start, start + 10)}, ws.Shape(length=10.0), None)["audio"]
        return load({field: data}, ws.Shape(), None)["audio"][int(start * RATE) : int((start + 10) * RATE)].clone()

    assert len(window(starts[0])) == 10 * RATE
    return lambda: drain(map(window, starts))


def whole_clips(files):
    load = ws.load_audio()
    return lambda: drain(load({"wav": data}, ws.Shape(), None) for data in files)


def speech_batches(urls):
    options = {"transform": ws.load_audio(), "collate": ws.dict_collate_and_pad("audio")}
    dataset = ws.IndexedShards(urls).compose(ws.bucket_batched(ws.LengthBuckets(), budget=200, **options))
    return lambda: drain(dataset)


def video_windows(data, options):
    fit, shape = ws.fit_video(window="random", **options), ws.Shape(height=224, width=224, length=16)
    return lambda: drain(fit({"mp4": data}, shape, np.random.default_rng(seed)) for seed in range(6))


def against_the_release(data, scratch):
    with both_versions("e36439a") as race_versions:

        def compare(name, target, job, *arguments, **options):
            now, before = race_versions(job, *arguments, rounds=3, **options)
            show(f"{name}, over the release", before / now, ".1f", least=target)

        for form in ("WAV", "FLAC"):
            (recording,) = inputs.speech(data, [600], form)
            compare(f"10 s of a {form} of 10 min", 6, audio_windows, form.lower(), recording, [30.0, 310.0, 570.0])
        clips = inputs.speech(data, inputs.table(data, "speech_librispeech100").length[:200], "WAV")
        compare("whole 16-bit WAV clips", 3, whole_clips, clips)
        ours, theirs = (inputs.write(scratch / name, ({"wav": clip} for clip in clips), 100) for name in "ab")
        compare("the same, from shards to padded batches", 3, speech_batches, ours, released_arguments=[theirs])
        film = inputs.looped(data / "media/bikes.mp4", 60)
        compare("2 s at 8 frames a second of an MP4 of 10 min", 2, video_windows, film, {"fps": 8})
        compare("16 frames in a row of the same", None, video_windows, film, {})


class Counted(FileSlice):
    def __init__(self, data):
        super().__init__(-1, 0, len(data))
        self.data, self.reads = data, []

    def fetch(self, start, stop):
        self.reads.append(stop - start)
        return self.data[start:stop]


def flac(data, scratch):
    clips = inputs.speech(data, inputs.table(data, "speech_librispeech100").length[:200], "FLAC")
    batches = speech_batches(inputs.write(scratch / "flac", ({"flac": clip} for clip in clips), 100))

    def with_libsndfile():
        with mock.patch.object(Flac, "parse", lambda data: None):
            batches()

    ours, theirs = race(batches, with_libsndfile)
    show("FLAC from shards to padded batches, over libsndfile's decoder", theirs / ours)
    (recording,), load = inputs.speech(data, [1800], "FLAC"), ws.load_audio()
    fields = [Counted(recording) for _ in range(50)]
    for field, start in zip(fields, np.random.default_rng(0).uniform(0, 1797, 50)):
        load({"flac": field, "__span__": (start, start + 3)}, ws.Shape(), None)
    read, note = max(sum(field.reads) for field in fields), f"{np.mean([len(f.reads) for f in fields]):.1f} reads"
    show("3 s of a FLAC of 30 min: most bytes read over its own", read / (len(recording) / 600), most=2, note=note)


def run(data, scratch):
    against_the_release(data, scratch)
    flac(data, scratch)
    clip, shape = (data / "media/bikes.mp4").read_bytes(), ws.Shape(height=224, width=224, length=16)
    for stride, target in ((1, 3), (4, None)):
        fit, rng = ws.fit_video(window="random", stride=stride), np.random.default_rng(0)
        ours, theirs = race(
            lambda fit=fit, rng=rng: [fit({"mp4": clip}, shape, rng) for _ in range(12)],
            partial(whole_clip, clip, stride),
        )
        show(f"fit_video, 16 frames of 10 s, random windows, stride {stride}", 12 * theirs / ours, ".1f", least=target)

    photos = inputs.photos(data)[::8]
    sets = {"photos.jpg": photos}
    for suffix in ("png", "webp"):
        outs = [io.BytesIO() for _ in photos]
        for photo, out in zip(photos, outs):
            Image.open(io.BytesIO(photo)).save(out, suffix)
        sets[f"photos.{suffix}"] = [out.getvalue() for out in outs]
    for path in sorted((data / "media").iterdir()):
        if kind := BY_ENDING.get(path.suffix[1:]):
            sets[path.name] = [path.read_bytes()] * (1 if kind.name == "video" else 20)
    for name, files in sets.items():
        suffix = name.rpartition(".")[2]
        header, decoding = race(
            *(partial(repeatedly, job, suffix, files) for job in (probe, DECODERS[BY_ENDING[suffix].name]))
        )
        show(f"header over decoding: {name}", header / decoding, ".3f", most=0.1)
