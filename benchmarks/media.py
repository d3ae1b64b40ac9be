"""Video against decoding the whole clip, and header probes against decoding (CPU time)."""

import io
from functools import partial

import av
import numpy as np
import soundfile
from PIL import Image

import wds_stages as ws
from wds_stages.media.kinds import BY_ENDING
from wds_stages.media.probe import probe

from . import by_hand, inputs
from .measure import race, show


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


def run(data, scratch):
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
