"""What every source of frames provides, and which frames a pace takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.shape import Array, Shape, Span
from ..image.header import ImageHeader
from ..image.placement import Placement
from ..image.resize import Fill

# A moment halfway between two frames takes the earlier, whatever the error of a float.
_TIE = 1e-6
# Tables and Matroska round times to milliseconds, so a frame this little before a span's edge counts as on it.
_ROUNDING = 1e-3


class Frames:
    """`count` frames, numbered in the order they are shown. Planning and decoding both count here."""

    count: int
    origin = 0.0  # when the first is shown, in seconds on the clock of the file's other streams

    def size(self) -> tuple[int, int]:
        """(height, width) as shown, with as little decoding as can be."""
        raise NotImplementedError

    def seconds(self) -> Array:
        """When each frame comes, from 0, and then when the last one ends."""
        raise NotImplementedError

    def between(self, first: int, stop: int) -> Span | None:
        """When one frame comes and when a later one does, or the clip ends; None for frames that have no rate."""
        return Span(*self.seconds()[[first, stop]].tolist())

    def byte_range(self, first: int, last: int) -> range | None:
        """What these frames and those between them need of the file beside its header; None for all of it."""
        return None

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """The frames with these rising numbers, decoded."""
        raise NotImplementedError

    def values(self, numbers: Sequence[int]) -> Iterator[tuple[Any, int]]:
        """The same as stored images or arrays, each with an orientation that it cannot state itself, or 1."""
        raise NotImplementedError

    def header(self, frame: Any) -> ImageHeader:
        """A frame's size as stored, and its orientation."""
        raise NotImplementedError

    def shown(self, frame: Any) -> tuple[int, int]:
        """A frame's (height, width) as shown."""
        return self.header(frame).shown

    def renderer(self, first: Any, place: Placement, fill: Fill, orientation: int) -> Callable[[Any], torch.Tensor]:
        """Turns frames like `first` into 3 × height × width."""
        raise NotImplementedError

    def shape(self, fps: float | None) -> Shape:
        """Its size, with as many frames as the rate `fps` takes from the whole."""
        return Shape(*self.size(), self.count if fps is None else FrameRate.of(self, fps, 1).most)


def frames_within(seconds: Array, span: Span) -> slice:
    """The frames that come within a span that starts in the clip; if none does, the one that is on show.

    >>> frames_within(np.array([0, 0.5, 1, 1.5, 2]), Span(0.4, 1.5))
    slice(1, 3, None)
    """
    first, stop = seconds[:-1].searchsorted(np.subtract(span, _ROUNDING)).tolist()
    first = first if first < stop else max(0, first - 1)
    return slice(first, max(stop, first + 1))


class FrameRate(NamedTuple):
    """Frames are taken `step` apart. Frame `numbers[n]` comes at `times[n]`, and is taken up to `edges[n]`."""

    numbers: Array
    times: Array
    edges: Array
    step: float

    @classmethod
    def of(cls, frames: Frames, fps: float | None, stride: int) -> FrameRate:
        if fps is None:
            return cls.through(np.arange(frames.count), stride)
        seconds = frames.seconds()
        lasting = np.diff(seconds)
        # The nearest frame is taken, but one that is held for long is kept until the next is nearly due.
        edges = seconds[1:] - np.minimum(lasting, np.median(lasting)) / 2 + _TIE
        return cls(np.arange(frames.count), seconds[:-1], edges, 1 / fps)

    @classmethod
    def through(cls, numbers: Array, stride: int = 1) -> FrameRate:
        return cls(numbers, places := np.arange(len(numbers)), places + 0.5, stride)

    def part(self, frames: slice) -> FrameRate:
        return FrameRate(self.numbers[frames], self.times[frames], self.edges[frames], self.step)

    @property
    def most(self) -> int:
        """How many frames a window from the first one can have."""
        return int((self.edges[-1] - self.times[0]) / self.step) + 1

    def starts(self, length: int) -> int:
        """How many of the first frames can start a window of `length`; 1 for a clip that is too short."""
        return max(1, int(self.times.searchsorted(self.edges[-1] - (length - 1) * self.step)))

    def taken(self, steps: Array, start: int = 0) -> Array:
        """The numbers of the frames so many steps after the one at `start`, as far as the clip goes."""
        places = self.edges.searchsorted(self.times[start] + steps * self.step)
        numbers: Array = self.numbers[places[places < len(self.times)]]
        return numbers
