"""Clips that are made of pictures: a list or an array of frames, a still, and an animated GIF, WebP or PNG."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...core.errors import NOT_THE_SAMPLE, Problem
from ...core.file_slice import FileSlice
from ...core.shape import Array
from ..image.decode import Picture, check_pixels
from ..image.header import header_of, open_image
from ..image.placement import Placement
from ..image.resize import render
from ..kind import starts
from .frames import Frames

# The pages of a TIFF and the previews in a JPEG are frames to Pillow, but no animation.
_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_MAGIC = starts(rb"GIF8", rb"RIFF....WEBPVP8X", rb"\x89PNG", rb"....ftypavis")
# Browsers show a frame that asks for this many milliseconds, or fewer, for a tenth of a second.
_TOO_BRIEF = 10


class Stills(Frames):
    def __init__(self, pictures: Sequence[Any]) -> None:
        self._pictures, self.count = pictures, len(pictures)

    def size(self) -> tuple[int, int]:
        return self.shown(Picture(self._pictures[0]))

    def seconds(self) -> Array:
        if self.count > 1:
            raise Problem("has decoded frames, which have no rate; pass stride= rather than fps=")
        return np.zeros(2)

    def frames(self, numbers: Sequence[int]) -> Iterator[Picture]:
        return (Picture(self._pictures[number]) for number in numbers)

    def shown(self, frame: Picture) -> tuple[int, int]:
        return frame.header.shown

    def renderer(self, first: Picture, place: Placement, fill: int) -> Callable[[Picture], torch.Tensor]:
        return lambda picture: render(picture.rgb(place), place, fill=fill)


class Animation(Stills):
    def __init__(self, image: Image.Image) -> None:
        check_pixels(image.height, image.width)
        self._image = image
        self._first = int(image.info.get("default_image", 0))  # an APNG may start with a picture for old viewers
        self.count = getattr(image, "n_frames", 1) - self._first

    @classmethod
    def of(cls, value: Any) -> Animation | None:
        """From encoded bytes or a PIL image; None for a still."""
        if isinstance(value, (bytes, FileSlice)) and _MAGIC.match(value[:16]):
            value = open_image(value)
        plays = isinstance(value, Image.Image) and value.format in _FORMATS and getattr(value, "is_animated", False)
        return cls(value) if plays else None

    def size(self) -> tuple[int, int]:
        return header_of(self._image).shown

    def seconds(self) -> Array:
        asked = np.array([self._at(number).info.get("duration", 0) for number in range(self.count)], float)
        return np.cumsum([0, *np.where(asked > _TOO_BRIEF, asked, 100) / 1000])

    def frames(self, numbers: Sequence[int]) -> Iterator[Picture]:
        return (Picture(self._at(number).copy()) for number in numbers)

    def _at(self, number: int) -> Image.Image:
        try:
            if self._first + number < self._image.tell():
                self._image.seek(0)
            self._image.seek(self._first + number)
            self._image.load()
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            raise Problem(f"has an animation whose frame {number} cannot be decoded ({error}); replace it") from error
        return self._image
