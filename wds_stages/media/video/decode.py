"""Chooses the source of frames for a field's value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ...core.problem import Problem
from ...core.span import Span
from ..arrays import as_frames, is_npy
from ..container import open_stream
from .clip import Clip
from .frames import Frames
from .stills import Animation, Stills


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
    elif isinstance(value, (bytes, Span)) and not image:
        with open_stream(value, "video") as stream:
            if stream is None:
                raise NoPicture
            yield Clip(stream, value)
    else:
        yield Animation.of(value) or Stills([value])
