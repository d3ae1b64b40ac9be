"""Decodes chosen frames of a video, and no others that can be avoided."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...core.extras import need
from ...core.problem import Problem
from ...core.shape import Array
from ..image.decode import check_pixels
from ..image.placement import Placement
from ..image.resize import Pixels, render, stored_windows
from .header import shown_size

# The EXIF orientation of a frame that is shown turned by so many degrees, counterclockwise.
_ORIENTATIONS = {90: 8, 180: 3, 270: 6}


class Clip:
    """An open video, with its frames numbered in the order they are shown."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._stream = stream
        check_pixels(stream.codec_context.height, stream.codec_context.width)
        self._packets = [packet for packet in container.demux(stream) if packet.size]
        shown = [packet.pts for packet in self._packets if not packet.is_discard]
        # AVI and raw streams give no times, or only decoding times; their frames are counted instead.
        timed = container.format.name != "avi" and None not in shown and len(set(shown)) == len(shown)
        self._times: list[int] | None = sorted(shown) if timed else None
        self.count = len(shown)
        if not shown:
            raise Problem("has a video with no frames; replace or remove it")

    def seconds(self) -> Array:
        """When each frame is shown, from the first."""
        if self._times is None:
            return np.arange(self.count) / float(self._stream.average_rate or self._stream.guessed_rate or 25)
        return np.multiply(np.subtract(self._times, self._times[0]), float(self._stream.time_base), dtype=float)

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """The frames with these rising numbers."""
        done = 0
        for frame in self._counted(numbers) if self._times is None else self._timed(numbers, self._times):
            yield frame
            if (done := done + 1) == len(numbers):
                return
        raise Problem(f"has a video whose frame {numbers[done]} cannot be decoded; encode it again or remove it")

    def shown(self, frame: Any) -> tuple[int, int]:
        return shown_size(self._stream, frame.height, frame.width, frame.rotation % 180 == 90)

    def _counted(self, numbers: Sequence[int]) -> Iterator[Any]:
        decoded = (frame for packet in [*self._packets, None] for frame in self._stream.codec_context.decode(packet))
        wanted = set(numbers)
        return (frame for number, frame in enumerate(decoded) if number in wanted)

    def _timed(self, numbers: Sequence[int], times: list[int]) -> Iterator[Any]:
        decoder, wanted = self._stream.codec_context, {times[number] for number in numbers}
        keys = [at for at, packet in enumerate(self._packets) if packet.is_keyframe and packet.pts is not None]
        key_times = [self._packets[at].pts for at in keys]
        # Each wanted frame needs the packets from the key frame shown before it, up to its own.
        needed: set[int] = set()
        reach: dict[int, int] = {}
        for at, packet in enumerate(self._packets):
            if packet.pts in wanted:
                before = bisect.bisect_right(key_times, packet.pts)
                reach[keys[before - 1] if before else 0] = at
        for start, last in reach.items():
            needed.update(range(start, last + 1))
        for at in sorted(needed):
            packet = self._packets[at]
            decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from (frame for frame in decoder.decode(packet) if frame.pts in wanted)
            if at + 1 not in needed:
                yield from (frame for frame in decoder.decode(None) if frame.pts in wanted)
                decoder.flush_buffers()


class Renderer:
    """Turns a clip's frames into 3 × height × width."""

    def __init__(self, place: Placement, fill: int) -> None:
        self._place, self._fill = place, fill
        self._shrink, self._convert = (need("av", "video").video.reformatter.VideoReformatter() for _ in range(2))

    def __call__(self, frame: Any) -> torch.Tensor:
        orientation = _ORIENTATIONS.get(frame.rotation % 360, 1)
        height, width = (2 * window.scaled for window in stored_windows(self._place, orientation))
        # FFmpeg is quick at scaling or at converting colours, but not at both at once. So it shrinks large frames
        # as they are, to twice the size needed, which keeps the colour planes' detail.
        if frame.height * frame.width > 2 * height * width:
            frame = self._shrink.reformat(frame, width, height, interpolation="BICUBIC", threads=1)
        array = self._convert.reformat(frame, format="rgba", threads=1).to_ndarray()
        return render(Pixels(array, array.shape[:2], orientation, channels=3), self._place, fill=self._fill)
