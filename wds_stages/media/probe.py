"""The size of one field's value, encoded or decoded."""

from __future__ import annotations

import json
from typing import Any

import torch
from PIL import Image

from ..core.problem import Problem
from ..core.shape import Measures, Shape
from ..core.span import Span
from .arrays import is_npy, npy_shape, picture_axes
from .audio.load import audio_duration
from .fields import extension, kind_of
from .image.header import header_of, read_header
from .video.header import video_shape

KINDS: dict[Measures, tuple[str, ...]] = {
    "picture": ("image", "video"),
    "length": ("audio", "video"),
    "any": ("image", "video", "audio"),
}


def probe(name: Any, value: Any, measures: Measures) -> Shape:
    """The size as a viewer shows it. Encoded media are measured from their headers."""
    kind = kind_of(name, value)
    if (kind, measures) in (("audio", "picture"), ("image", "length")):
        lacks = "height and width" if kind == "audio" else "length"
        raise Problem(f"has {kind} in {name!r}, which has no {lacks}; use other buckets, or correct size=")
    if hasattr(value, "shape") or is_npy(value):
        shape = tuple(value.shape) if hasattr(value, "shape") else npy_shape(value)
        if measures == "picture" or kind in ("image", "video"):
            frames, height, width, _ = picture_axes(shape, isinstance(value, torch.Tensor))
            return Shape(shape[height], shape[width], 1 if frames is None else shape[frames])
        if shape:
            return Shape(length=shape[0])
    elif isinstance(value, Image.Image):
        return Shape(*header_of(value).shown)
    elif kind == "audio":
        return Shape(length=audio_duration(value))
    elif kind in ("image", "video") and isinstance(value, (bytes, Span)):
        return Shape(*read_header(value).shown) if kind == "image" else video_shape(value)
    elif kind == "video" and isinstance(value, (list, tuple)):
        # A list holds frames; a tuple is webdataset's (frames, audio, info).
        first = probe("png" if isinstance(value, list) else name, value[0], "picture")
        return first._replace(length=len(value)) if isinstance(value, list) else first
    elif measures != "picture":
        if isinstance(value, (bytes, Span)) and (kind == "array" or extension(name) in ("json", "txt", "text")):
            value = value[:].decode("utf-8-sig") if extension(name) in ("txt", "text") else json.loads(value[:])
        if isinstance(value, (list, tuple, str)):
            return Shape(length=len(value))
        if isinstance(value, (int, float)):
            return Shape(length=value)
    raise Problem(f"has nothing in {name!r} whose size can be told; pass size= as another field or a function")
