"""Decoders that are quicker than Pillow for plain files, and give the same pixels.

Each gives None for what it does not take or cannot decode, or if its library is not installed. They refuse
harmless flaws too, so Pillow has the last word.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

import simplejpeg

from . import png
from .header import ImageHeader
from .resize import Pixels

# Below this a reduced size no longer tells the JPEG decoder which reduction is meant.
_LEAST_REDUCED_SIDE = 16


@functools.cache
def optional(module: str, name: str) -> Any:
    """Something from a library of the `images` extra; None without it, or in a version that lacks it."""
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _jpeg(data: bytes, header: ImageHeader, rows: int, columns: int) -> Pixels | None:
    height, width = header.height, header.width
    room = min(height // max(rows, _LEAST_REDUCED_SIDE), width // max(columns, _LEAST_REDUCED_SIDE))
    by = 8 if room >= 8 else 4 if room >= 4 else max(1, min(2, room))
    reduced = {"min_height": -(-height // by), "min_width": -(-width // by)} if by > 1 else {}
    try:
        array = simplejpeg.decode_jpeg(data, "RGBX", **reduced)
    except ValueError:
        return None
    return Pixels(array, (height / by, width / by), header.orientation, 3)


def _png(data: bytes, header: ImageHeader, rows: int, columns: int) -> Pixels | None:
    if (decode := optional("kornia_rs", "io.decode_image_png_u8")) is not None:
        with contextlib.suppress(Exception):  # it raises several kinds
            array = decode(data, header[:2], png.MODES[data[25]])
            opaque = array.shape[2] == 3 or array[..., 3].min() == 255
            return Pixels(array, header[:2], header.orientation, channels=3 if opaque else 4)
    return None


def _webp(data: bytes, header: ImageHeader, rows: int, columns: int) -> Pixels | None:
    if (read := optional("webp", "WebPData.from_buffer")) is not None:
        with contextlib.suppress(optional("webp", "WebPError")):
            array = read(data).decode()
            if array.shape[:2] == header[:2]:
                return Pixels(array, header[:2], header.orientation, channels=3)
    return None


# By `ImageHeader.plain`. Each is told the least rows and columns that the whole picture may be reduced to.
DECODERS: dict[str, Callable[[bytes, ImageHeader, int, int], Pixels | None]] = {
    "jpeg": _jpeg,
    "png": _png,
    "webp": _webp,
}
