"""Clips, as a kind of media."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from PIL import Image

from ...core.problem import Problem
from ...core.shape import Shape
from ...core.span import Span
from ..arrays import picture_size, shape_of
from ..image.kind import Images
from ..kind import Kind, Wanted, starts
from .decode import Clip
from .header import open_video, video_shape

_FRAME = Images()


class Video(Kind):
    name = "video"
    endings = ("mp4", "m4v", "mov", "webm", "mkv", "avi", "mpg", "mpeg", "ogv", "flv", "wmv", "3gp")
    magic = starts(rb"....ftyp", rb"\x1a\x45\xdf\xa3", rb"RIFF....AVI ")
    measures = ("picture", "length", "any")

    def holds(self, value: Any) -> bool:
        return isinstance(value, list) and bool(value) and _is_frame(value[0]) and _is_frame(value[-1])

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if shape_of(value) is not None:
            return picture_size(value)
        if isinstance(value, (bytes, Span)):
            return video_shape(value)
        if isinstance(value, list):
            return _FRAME.size(name, value[0], Wanted("picture"))._replace(length=len(value))
        if isinstance(value, tuple):  # webdataset's (frames, audio, info)
            return self.size(name, value[0], wanted)
        if isinstance(value, Image.Image):
            return _FRAME.size(name, value, Wanted("picture"))
        raise Problem(f"has nothing in {name!r} whose size can be told; pass size= as another field or a function")

    def seconds(self, value: Any) -> float | None:
        if not isinstance(value, (bytes, Span)):
            return None
        with open_video(value) as (_, stream):
            return float(video_shape(value).length / (stream.average_rate or stream.guessed_rate))

    def metadata(self, size: Shape) -> dict[str, float]:
        return {"height": size.height, "width": size.width, "frames": size.length}

    def decode(self, data: bytes) -> Iterator[Any]:
        """The frames, one at a time."""
        with open_video(data) as opened:
            clip = Clip(*opened)
            yield from clip.frames(range(clip.count))

    def check(self, data: bytes) -> None:
        collections.deque(self.decode(data), 0)


def _is_frame(value: Any) -> bool:
    if isinstance(value, (bytes, Span)):
        return bool(_FRAME.magic.match(value[:16]))
    return _FRAME.holds(value) or getattr(value, "ndim", 0) == 3
