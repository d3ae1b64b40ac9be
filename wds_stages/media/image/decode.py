"""Decodes an image to the RGB that a viewer shows, at no more pixels than are needed.

Plain files go to decoders that are faster than Pillow and give the same pixels. Each gives None for what it does
not take, or if its library is not installed. They refuse harmless flaws too, so Pillow has the last word.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from ...core.errors import NOT_THE_SAMPLE, Problem
from ...core.file_slice import FileSlice
from ...core.limits import limit, past
from ...core.shape import Array
from ..arrays import as_frames, is_npy
from .header import PNG_MODES, ImageHeader, header_of, open_image, read_header
from .placement import Placement
from .resize import Pixels, stored_windows

# A filter may take a float image this many grey levels below black.
_OVERSHOOT = 64


def check_pixels(height: int, width: int) -> None:
    if height * width > limit("image_pixels"):
        raise Problem(f"has an image of {height}x{width} pixels, {past('image_pixels')}")


class Picture:
    """Encoded bytes, a PIL image or an array, measured but not yet decoded."""

    def __init__(self, value: Any) -> None:
        value = value[:] if isinstance(value, FileSlice) else value
        if isinstance(value, bytes) and not is_npy(value):
            self.header = read_header(value)
            check_pixels(self.header.height, self.header.width)
        elif isinstance(value, Image.Image):
            self.header = header_of(value)
        else:
            frames = as_frames(value)
            if len(frames) != 1:
                raise Problem(f"has a clip of {len(frames)} frames where an image belongs; use fit_video")
            value = frames[0]
            self.header = ImageHeader(*value.shape[:2])
        self._value = value

    def rgb(self, *places: Placement) -> Pixels:
        """Pixels enough for each of these placements; with none, all of them."""
        header, pixels = self.header, None
        if header.plain:
            rows, columns = (0, 0) if places else header[:2]
            for place in places:
                down, across = stored_windows(place, header.orientation)
                rows, columns = max(rows, down.scaled), max(columns, across.scaled)
            pixels = DECODERS[header.plain](self._value, header, rows, columns)
        if pixels and pixels.channels == 3:
            return pixels
        source = pixels.array if pixels else self.source()
        array = _array_rgb(source) if isinstance(source, np.ndarray) else _image_rgb(source)
        return Pixels(array, array.shape[:2], header.orientation, channels=3)

    def source(self) -> Image.Image | Array:
        """The stored pixels, with their values as they are."""
        if not isinstance(self._value, bytes):
            source: Image.Image | Array = self._value
            return source
        image = open_image(self._value)
        try:
            check_pixels(image.height, image.width)
            image.load()
        except (*NOT_THE_SAMPLE, Problem):
            raise
        except Exception as error:
            raise Problem(f"has an image that cannot be decoded ({error}); replace or remove it") from error
        return image


def _image_rgb(image: Image.Image) -> Array:
    if image.mode.startswith("I"):
        return _array_rgb(np.asarray(image).clip(0, 65535).astype(np.uint16)[..., None])
    if image.mode == "F":
        return _array_rgb(np.asarray(image)[..., None])
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            profiles = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        front, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(front, mask=front)
    image = image if image.mode == "RGB" else image.convert("RGB")
    # Pillow holds four bytes a pixel, which are also faster to scale than three.
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)


def _array_rgb(array: Array) -> Array:
    """Floats count from 0 to 1, as webdataset decodes them, unless they plainly count to 255."""
    if array.dtype == np.uint16:
        array = array >> 8
    elif array.dtype.kind in "fb":
        array = np.nan_to_num(array * (255.0 if array.max() <= 2 else 1.0)) + 0.5
        if array.min() < -_OVERSHOOT:
            raise Problem("has an image with values well below 0, as if normalised; normalise after the transform")
    if array.dtype != np.uint8:
        array = array.clip(0, 255).astype(np.uint8)
    if array.shape[2] > 4:
        raise Problem(f"has an array of {array.shape[2]} channels where an image belongs; correct field=")
    if array.shape[2] == 3:
        return array
    return _image_rgb(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))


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
            array = decode(data, header[:2], PNG_MODES[data[25]])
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


# By `ImageHeader.plain`. Each is told the least rows and columns that the whole image may be reduced to.
DECODERS: dict[str, Callable[[bytes, ImageHeader, int, int], Pixels | None]] = {
    "jpeg": _jpeg,
    "png": _png,
    "webp": _webp,
}
