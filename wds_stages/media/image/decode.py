"""Decodes an image to the RGB that a viewer shows, at no more pixels than are needed."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image

from ...core.limits import limit, past
from ...core.problem import NOT_THE_SAMPLE, Problem
from ...core.shape import Array
from ..arrays import as_frames, is_npy
from .fast import DECODERS
from .header import ImageHeader, header_of, open_image, read_header
from .placement import Placement
from .resize import Pixels, stored_windows


def check_pixels(height: int, width: int) -> None:
    if height * width > limit("image_pixels"):
        raise Problem(f"has a picture of {height}x{width} pixels, {past('image_pixels')}")


class Picture:
    """Encoded bytes, a PIL image or an array, measured but not yet decoded."""

    def __init__(self, value: Any) -> None:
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
    # Pillow holds four bytes a pixel, which are also quicker to scale than three.
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)


def _array_rgb(array: Array) -> Array:
    """Floats count from 0 to 1, as webdataset decodes them, unless they plainly count to 255."""
    if array.dtype == np.uint16:
        array = array >> 8
    elif array.dtype.kind in "fb":
        array = np.nan_to_num(array * (255.0 if array.max() <= 2 else 1.0)) + 0.5
    if array.dtype != np.uint8:
        array = array.clip(0, 255).astype(np.uint8)
    if array.shape[2] > 4:
        raise Problem(f"has an array of {array.shape[2]} channels where an image belongs; correct field=")
    if array.shape[2] == 3:
        return array
    return _image_rgb(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))
