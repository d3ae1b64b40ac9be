"""What every source of frames provides, and which frames a pace takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.shape import Array, Shape
from ..image.placement import Placement

# A moment halfway between two frames takes the earlier, whatever the error of a float.
_TIE = 1e-6


class Frames:
    """`count` frames, numbered in the order they are shown. Planning and decoding both count here."""

    count: int

    def size(self) -> tuple[int, int]:
        """(height, width) as shown, with as little decoding as can be."""
        raise NotImplementedError

    def seconds(self) -> Array:
        """When each frame comes, from 0, and then when the last one ends."""
        raise NotImplementedError

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """The frames with these rising numbers, decoded."""
        raise NotImplementedError

    def shown(self, frame: Any) -> tuple[int, int]:
        """A frame's (height, width) as shown."""
        raise NotImplementedError

    def renderer(self, first: Any, place: Placement, fill: int) -> Callable[[Any], torch.Tensor]:
        """Turns frames like `first` into 3 × height × width."""
        raise NotImplementedError

    def shape(self, fps: float | None) -> Shape:
        """Its size, with as many frames as the rate `fps` takes from the whole."""
        return Shape(*self.size(), self.count if fps is None else FrameRate.of(self, fps, 1).most)


class FrameRate(NamedTuple):
    """Frames are taken `step` apart. Frame n comes at `times[n]`, and is the one to take up to `edges[n]`."""

    times: Array
    edges: Array
    step: float

    @classmethod
    def of(cls, frames: Frames, fps: float | None, stride: int) -> FrameRate:
        if fps is None:
            return cls(numbers := np.arange(frames.count), numbers + 0.5, stride)
        seconds = frames.seconds()
        lasting = np.diff(seconds)
        # The nearest frame is taken, but one that is held for long is kept until the next is nearly due.
        return cls(seconds[:-1], seconds[1:] - np.minimum(lasting, np.median(lasting)) / 2 + _TIE, 1 / fps)

    @property
    def most(self) -> int:
        """How many frames a window from the first one can have."""
        return int(self.edges[-1] / self.step) + 1

    def starts(self, length: int) -> int:
        """How many of the first frames can start a window of `length`; 1 for a clip that is too short."""
        return max(1, int(self.times.searchsorted(self.edges[-1] - (length - 1) * self.step)))

    def window(self, start: int, length: int) -> list[int]:
        """The numbers of `length` frames, or of all that a short clip has."""
        numbers = self.edges.searchsorted(self.times[start] + np.arange(length) * self.step)
        return [int(number) for number in numbers if number < len(self.times)]
