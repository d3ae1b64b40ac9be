"""Clips that are made of pictures: a list or an array of frames, a still, and an animated GIF, WebP or PNG."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...core.errors import NOT_THE_SAMPLE, Problem
from ...core.file_slice import FileSlice
from ...core.shape import Array, Span
from ..image.decode import Picture, check_pixels
from ..image.header import ImageHeader, header_of, likeness, open_image
from ..image.placement import Placement
from ..image.resize import Fill, render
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
            raise no_rate()
        return np.zeros(2)

    def between(self, first: int, stop: int) -> Span | None:
        return None

    def frames(self, numbers: Sequence[int]) -> Iterator[Picture]:
        return (Picture(value) for value, _ in self.values(numbers))

    def values(self, numbers: Sequence[int]) -> Iterator[tuple[Any, int]]:
        return ((self._pictures[number], 1) for number in numbers)

    def header(self, frame: Picture) -> ImageHeader:
        return frame.header

    def renderer(
        self, first: Picture, place: Placement, fill: Fill, orientation: int
    ) -> Callable[[Picture], torch.Tensor]:
        like = first.header

        def rendered(picture: Picture) -> torch.Tensor:
            if not likeness(picture.header.shown, like.shown):
                sizes = "{}x{} and {}x{}".format(*like.shown, *picture.header.shown)
                raise Problem(f"has frames of different shapes, {sizes}; store them at one size")
            if orientation != like.orientation:
                picture.header = picture.header._replace(orientation=orientation)
            return render(picture.rgb(place), place, fill=fill)

        return rendered


def no_rate() -> Problem:
    return Problem("has separate frames, which have no rate; use stride= rather than fps=, and no span in seconds")


class Animation(Stills):
    def __init__(self, image: Image.Image) -> None:
        check_pixels(image.height, image.width)
        self._image = image
        self._first = int(image.info.get("default_image", 0))  # an APNG may start with a picture for old viewers
        self.count = getattr(image, "n_frames", 1) - self._first
        self._asked: list[float] = []  # the milliseconds of the frames that have been decoded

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
        return self._seconds(self.count)

    def between(self, first: int, stop: int) -> Span:
        return Span(*self._seconds(stop)[[first, stop]].tolist())

    def values(self, numbers: Sequence[int]) -> Iterator[tuple[Any, int]]:
        for number in numbers:
            self._pass(number + 1)
            yield self._at(number).copy(), 1

    def _seconds(self, count: int) -> Array:
        self._pass(count)
        asked = np.array(self._asked[:count], float)
        return np.cumsum([0, *np.where(asked > _TOO_BRIEF, asked, 100) / 1000])

    def _pass(self, count: int) -> None:
        """Notes the durations of the first frames, which Pillow must decode to reach a later one."""
        self._asked += (self._at(number).info.get("duration", 0) for number in range(len(self._asked), count))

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
