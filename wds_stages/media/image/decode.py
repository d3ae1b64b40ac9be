"""Decodes an image to the RGB that a viewer shows, at no more pixels than are needed."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from ...core.limits import limit, past
from ...core.problem import NOT_THE_SAMPLE, Problem
from ...core.shape import Array
from ..arrays import as_frames, is_npy
from .header import ImageHeader, header_of, open_image, read_header
from .placement import Placement
from .resize import Pixels, stored_windows

# Below this a reduced size no longer tells the decoder which reduction is meant.
_LEAST_REDUCED_SIDE = 16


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

    def rgb(self, place: Placement) -> Pixels:
        height, width, orientation, plain_jpeg = self.header
        if plain_jpeg:
            rows, columns = stored_windows(place, orientation)
            least = max(rows.scaled, _LEAST_REDUCED_SIDE), max(columns.scaled, _LEAST_REDUCED_SIDE)
            by = next((n for n in (8, 4, 2) if height >= n * least[0] and width >= n * least[1]), 1)
            reduced = {"min_height": -(-height // by), "min_width": -(-width // by)} if by > 1 else {}
            # The strict decoder also refuses harmless flaws, so Pillow has the last word.
            with contextlib.suppress(ValueError):
                array = simplejpeg.decode_jpeg(self._value, "RGBX", **reduced)
                return Pixels(array, (height / by, width / by), orientation, channels=3)
        source = self.source()
        array = _array_rgb(source) if isinstance(source, np.ndarray) else _image_rgb(source)
        return Pixels(array, array.shape[:2], orientation)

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
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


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
