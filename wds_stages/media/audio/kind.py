"""Sound, as a kind of media."""

from __future__ import annotations

from typing import Any

from ...core.problem import Problem
from ...core.shape import Shape
from ..arrays import shape_of
from ..kind import Kind, Wanted, starts


class Audio(Kind):
    name = "audio"
    endings = ("wav", "flac", "mp3", "ogg", "oga", "opus", "aiff", "aif", "sph")
    magic = starts(
        rb"RIFF....WAVE", rb"fLaC", rb"OggS\0", rb"ID3[\2-\4]", rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", rb"FORM....AIF"
    )
    measures = ("length", "any")

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        from .load import audio_duration

        if wanted.measures == "picture":
            raise Problem(f"has audio in {name!r}, which has no height and width; use other buckets, or correct size=")
        shape = shape_of(value)
        return Shape(length=shape[0] if shape else audio_duration(value))

    def metadata(self, size: Shape) -> dict[str, float]:
        return {"duration": size.length}

    def decode(self, data: bytes) -> Any:
        from .load import _decoded

        return _decoded(data)
