"""Audio: durations from headers, and decoding."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.checks import whole
from ...core.extras import need
from ...core.problem import Problem, unreadable
from ...core.shape import Array, Shape
from ...core.span import Encoded, Span, as_file
from ..arrays import as_array, is_npy
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields

# Durations in metadata are rounded, and decoders differ by a frame. An excess this small is trimmed.
SLACK_SECONDS = 0.1
_PCM_FORMATS = (1, 3, 6, 7, 0xFFFE)


def audio_duration(value: Any) -> float:
    """Seconds, of encoded audio or of the (channels × samples, rate) pair that webdataset decodes to."""
    if not isinstance(value, (bytes, Span)):
        samples, rate = _decoded(value)
        return len(samples) / rate
    duration = _wav_duration(value) if value[:4] == b"RIFF" else None
    if duration is None:
        with _open(value) as file:
            duration = float(file.frames / file.samplerate)
            if file.frames >= 2**62:  # a stream whose header gives no length
                raise Problem("has audio whose header gives no length, as when it is cut short; encode it again")
    return duration


def _wav_duration(data: Encoded) -> float | None:
    """For plain WAV, whose decoding is so quick that opening it with libsndfile is a large part."""
    at, rate, frame = 12, 0, 0
    while at + 24 <= len(data):
        kind, size = struct.unpack("<4sI", data[at : at + 8])
        if kind == b"fmt ":
            form, _, rate, _, frame = struct.unpack("<HHIIH", data[at + 8 : at + 22])
            if form not in _PCM_FORMATS:
                break
        elif kind == b"data":
            return float(size // frame / rate) if rate and frame and 0 < size <= len(data) - at - 8 else None
        at += 8 + size + size % 2
    return None


def _open(data: Encoded) -> Any:
    soundfile = need("soundfile", "audio")
    try:
        return soundfile.SoundFile(as_file(data))
    except soundfile.SoundFileError:
        raise unreadable("audio file", data[:16]) from None


def _decoded(value: Any) -> tuple[Array, int]:
    """Float32 samples × channels, and the rate."""
    if isinstance(value, bytes) and not is_npy(value):
        with _open(value) as file:
            return file.read(dtype="float32", always_2d=True), file.samplerate
    if isinstance(value, (tuple, list)) and len(value) == 2 and hasattr(value[0], "ndim"):
        samples = np.atleast_2d(as_array(value[0])).astype(np.float32, copy=False)
        return samples.T if samples.shape[0] <= samples.shape[1] else samples, int(value[1])
    raise Problem("has audio with no sample rate; keep the encoded bytes, or give a (samples, rate) pair")


@dataclass(frozen=True)
class _LoadAudio:
    field: FieldSpec | None
    sample_rate: int | None
    mono: bool
    key: str

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator | None = None) -> Any:
        fields = fields_of(sample)
        name = find_field(fields, self.field, ("audio",), "field")
        samples, rate = _decoded(fields[name])
        if self.mono:
            channels = samples.shape[1]
            samples = samples[:, 0] if channels == 1 else samples @ np.full(channels, 1 / channels, np.float32)
        if self.sample_rate is not None and self.sample_rate != rate:
            samples = need("soxr", "audio").resample(samples, rate, self.sample_rate)
            rate = self.sample_rate
        if isinstance(shape.length, float):
            if len(samples) / rate > shape.length + SLACK_SECONDS:
                raise longer_than_stated(len(samples) / rate, shape)
            samples = samples[: int(shape.length * rate + 1e-6)]
        audio = torch.from_numpy(np.require(samples, requirements=["C", "W"]))
        return with_fields(sample, name, {self.key: audio, "sample_rate": rate})


def longer_than_stated(length: float, shape: Shape) -> Problem:
    return Problem(
        f"is {round(length, 3)} long, but its stated size put it in a batch of at most {round(shape.length, 3)}; "
        "correct its metadata, or leave size=None to measure the media"
    )


def load_audio(
    field: FieldSpec | None = None, *, sample_rate: int | None = None, mono: bool = True, key: str = "audio"
) -> _LoadAudio:
    """A transform that decodes WAV, FLAC, MP3, Ogg or Opus to a float32 tensor, and adds `sample_rate`.

    The tensor replaces the encoded field. It is (samples,), or (samples, channels) without `mono`.

        bucket_batched(LengthBuckets(), budget=200, transform=load_audio(sample_rate=16000),
                       collate=dict_collate_and_pad("audio"))
    """
    check_spec("field", field)
    need("soundfile", "audio")
    return _LoadAudio(field, None if sample_rate is None else whole("sample_rate", sample_rate), mono, key)
