"""Sound, as a kind of media."""

from __future__ import annotations

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from ...core.errors import Problem
from ...core.shape import Array, Shape, Span
from ..arrays import shape_of
from ..kind import Excerpt, Kind, Wanted, bad_span, starts
from .decode import audio_duration, open_recording, read_part, sample_at, stored_part
from .recording import RUN_SECONDS, SLACK_SECONDS

# `check` decodes this many runs at a time, so that a long recording needs little memory.
_RUNS = 20


class Audio(Kind):
    name = "audio"
    rare = ("m4a", "m4b", "aac", "weba", "mka", "wma", "amr", "caf", "w64", "rf64")
    endings = ("wav", "flac", "mp3", "ogg", "oga", "opus", "aiff", "aif", "sph", *rare)
    magic = starts(
        rb"RIFF....WAVE|RF64|FORM....AIF|NIST_1A|\.snd\0",
        rb"fLaC",
        rb"OggS\0",
        rb"ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
        rb"....ftypM4[AB] |\xff[\xf0\xf1\xf8\xf9]",
    )
    measures = ("length", "any")
    units = ("seconds",)
    revised = MappingProxyType(dict.fromkeys(("mp3", "ogg", "oga", "opus"), 1))

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if wanted.measures == "picture":
            raise Problem(f"has audio in {name!r}, which has no height and width; use other buckets, or correct size=")
        shape = shape_of(value)
        return Shape(length=shape[0] if shape else audio_duration(value))

    def seconds(self, value: Any) -> float | None:
        return None if shape_of(value) else audio_duration(value)

    def excerpts(self, value: Any, spans: Sequence[Span], wanted: Wanted, rate: int | None) -> list[Excerpt | Problem]:
        recording = open_recording(value)
        rate = rate or recording.rate

        def excerpt(span: Span) -> Excerpt:
            start, stop = stored_part(recording, sample_at(span.start, rate), sample_at(span.stop, rate), rate)
            start = min(start, recording.count - 1)
            where = recording.byte_range(start, min(max(stop, start + 1), recording.count))
            return Excerpt(Shape(length=float(span.stop - span.start)), where or range(len(value)))

        return [bad_span(span, recording.count / recording.rate, SLACK_SECONDS) or excerpt(span) for span in spans]

    def metadata(self, size: Shape) -> dict[str, float]:
        return {"duration": size.length}

    def decode(self, data: bytes) -> tuple[Array, int]:
        """Float32 samples × channels, and the rate."""
        recording = open_recording(data)
        return read_part(recording, 0, recording.count, recording.rate, mono=False), recording.rate

    def check(self, data: bytes) -> None:
        recording = open_recording(data)
        step = _RUNS * RUN_SECONDS * recording.rate
        for start in range(0, max(1, recording.count), step):
            read_part(recording, start, start + step, recording.rate, mono=False)
