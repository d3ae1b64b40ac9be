"""Clips, as a kind of media."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

from PIL import Image

from ...core.errors import Problem
from ...core.file_slice import FileSlice
from ...core.shape import Shape, Span
from ..arrays import as_frames, is_npy, picture_size, shape_of
from ..audio.kind import Audio
from ..audio.recording import SLACK_SECONDS
from ..container import open_stream
from ..image.kind import Images
from ..kind import Excerpt, Kind, Numbered, Wanted, bad_span, starts
from .clip import Clip
from .frames import FrameRate, Frames, frames_within
from .stills import Animation, Stills, no_rate


class NoPicture(Problem):
    def __init__(self) -> None:
        super().__init__("has a video with no picture; if it is sound alone, use load_audio and LengthBuckets")


@contextlib.contextmanager
def open_frames(value: Any, *, image: bool) -> Iterator[Frames]:
    """`image` says that encoded bytes are in a picture's format."""
    if isinstance(value, tuple) and getattr(value[0], "ndim", 0) == 4:
        value = value[0]  # webdataset's (frames, audio, info)
    if isinstance(value, (list, tuple)):
        yield Stills(value)
    elif hasattr(value, "shape") or is_npy(value):
        yield Stills(list(as_frames(value)))
    elif isinstance(value, (bytes, FileSlice)) and not image:
        with open_stream(value, "video") as stream:
            if stream is None:
                raise NoPicture
            yield Clip(stream, value)
    else:
        yield Animation.of(value) or Stills([value])


_FRAME, _SOUND = Images(), Audio()


class Video(Kind):
    name = "video"
    endings = ("mp4", "m4v", "mov", "webm", "mkv", "avi", "mpg", "mpeg", "ogv", "flv", "wmv", "3gp")
    magic = starts(rb"....ftyp", rb"\x1a\x45\xdf\xa3", rb"RIFF....AVI ")
    measures = ("picture", "length", "any")
    units = ("count", "seconds")
    revised = MappingProxyType(dict.fromkeys(endings, 1))

    def holds(self, value: Any) -> bool:
        return isinstance(value, list) and bool(value) and _is_frame(value[0]) and _is_frame(value[-1])

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if isinstance(name, Numbered):
            if wanted.sound or wanted.seconds or (wanted.fps and len(name.names) > 1):
                raise no_rate() if wanted.fps else Problem("has separate frames and no sound, so no length in seconds")
            return _FRAME.size(name, value, Wanted("picture"))._replace(length=len(name.names))
        if shape_of(value) is not None:
            return picture_size(value)
        if isinstance(value, (bytes, FileSlice)):
            if wanted.sound:
                return _SOUND.size(name, value, wanted)
            size = self._encoded(name, value, wanted)
            return size._replace(length=self.seconds(value) or 0) if wanted.seconds else size
        if isinstance(value, list):
            return _FRAME.size(name, value[0], Wanted("picture"))._replace(length=len(value))
        if isinstance(value, tuple):  # webdataset's (frames, audio, info)
            return self.size(name, value[0], wanted)
        if isinstance(value, Image.Image):
            return _FRAME.size(name, value, Wanted("picture"))
        raise Problem(f"has nothing in {name!r} whose size can be told; pass size= as another field or a function")

    def _encoded(self, name: Any, data: bytes | FileSlice, wanted: Wanted) -> Shape:
        try:
            with open_frames(data, image=False) as clip:
                return clip.shape(wanted.fps)
        except NoPicture:
            if wanted.measures == "picture":
                raise
            return _SOUND.size(name, data, wanted)

    def seconds(self, value: Any) -> float | None:
        if not isinstance(value, (bytes, FileSlice)):
            return None
        with open_frames(value, image=False) as clip:
            return float(clip.seconds()[-1])

    def excerpts(self, value: Any, spans: Sequence[Span], wanted: Wanted, rate: int | None) -> list[Excerpt | Problem]:
        if wanted.sound:
            return _SOUND.excerpts(value, spans, wanted, rate)
        with open_frames(value, image=False) as clip:
            size, seconds, pace = clip.size(), clip.seconds(), FrameRate.of(clip, wanted.fps, wanted.stride or 1)

            def excerpt(span: Span) -> Excerpt:
                frames = frames_within(seconds, span)
                length = float(span.stop - span.start) if wanted.seconds else pace.part(frames).most
                return Excerpt(
                    Shape(*size, length), clip.byte_range(frames.start, frames.stop - 1) or range(len(value))
                )

            return [bad_span(span, float(seconds[-1]), SLACK_SECONDS) or excerpt(span) for span in spans]

    def metadata(self, size: Shape) -> dict[str, float]:
        if isinstance(size.length, float):
            return _SOUND.metadata(size)
        return {"height": size.height, "width": size.width, "frames": size.length}

    def decode(self, data: bytes) -> Iterator[Any]:
        """The frames, one at a time."""
        with open_frames(data, image=False) as clip:
            yield from clip.frames(range(clip.count))

    def check(self, data: bytes) -> None:
        try:
            collections.deque(self.decode(data), 0)
        except NoPicture:
            _SOUND.check(data)


def _is_frame(value: Any) -> bool:
    if isinstance(value, (bytes, FileSlice)):
        return bool(_FRAME.magic.match(value[:16]))
    return _FRAME.holds(value) or getattr(value, "ndim", 0) == 3
