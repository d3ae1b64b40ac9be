"""Shrinks a frame's height before its colours are converted, while it has 1.5 bytes a pixel rather than 4."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.shape import Array
from ..container import pyav
from ..image.resize import scale_rows

# The colour planes keep as many rows as the result has, so that they lose no detail that it could show.
_RESULTS = {"yuv420p": "yuv422p", "yuvj420p": "yuvj422p"}
_LEAST_GAINFUL_RATIO = 2.25


def with_fewer_rows(frame: Any, rows: int) -> Any:
    """The frame scaled to `rows`, and perhaps one more; None if its format or size gains nothing by that."""
    form, planes = _RESULTS.get(frame.format.name), frame.planes
    if (
        not form
        or frame.height < _LEAST_GAINFUL_RATIO * rows
        or any(p.line_size < 0 or p.line_size % 4 for p in planes)
    ):
        return None
    # FFmpeg's quick conversion to RGB takes rows in pairs.
    result = pyav("video").VideoFrame(frame.width, rows + rows % 2, form)
    result.colorspace, result.color_range = frame.colorspace, frame.color_range
    for source, target, extent in zip(planes, result.planes, (frame.height, frame.height / 2, frame.height / 2)):
        scaled = scale_rows(_bytes(source), rows / extent, target.height)
        _bytes(target)[:, : target.width] = scaled[:, : target.width]
    return result


def _bytes(plane: Any) -> Array:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
