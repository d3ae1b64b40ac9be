"""Decodes chosen frames of a video, and no others that can be avoided."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.errors import Problem
from ...core.file_slice import Encoded
from ...core.shape import Array
from ..image.decode import check_pixels
from ..image.header import ImageHeader
from ..image.placement import Placement
from ..image.resize import Fill
from .colour import Renderer
from .frames import Frames
from .header import frame_orientation, mp4_orientation, shown_size
from .timeline import timeline_of

# The shape of the pixels may be given only in the bitstream, which PyAV shows once a frame is decoded. It is among
# the codec's set-up bytes, which the clips of one encoder share. So it is kept by them, for this many encoders.
_ENCODERS = 4096
_pixel_ratios: dict[bytes, Any] = {}


class Clip(Frames):
    """A video stream that is open, and the file that holds it."""

    def __init__(self, stream: Any, data: Encoded) -> None:
        self._stream, self._data, self._decoder = stream, data, stream.codec_context
        check_pixels(self._decoder.height, self._decoder.width)
        self._timeline = timeline_of(stream, data)
        self.count = self._timeline.count
        if not self.count:
            raise Problem("has a video with no frames; replace or remove it")
        self.origin = self._timeline.origin

    def size(self) -> tuple[int, int]:
        decoder, orientation = self._decoder, mp4_orientation(self._data)
        setup = decoder.extradata
        ratio = self._stream.sample_aspect_ratio or _pixel_ratios.get(setup)
        if orientation and ratio and decoder.height:
            return shown_size(decoder.height, decoder.width, ratio, orientation)
        size = self.shown(next(self.frames([0])))
        if setup and not ratio and len(_pixel_ratios) < _ENCODERS:
            _pixel_ratios[setup] = decoder.sample_aspect_ratio or 1
        return size

    def seconds(self) -> Array:
        return self._timeline.seconds

    def shown(self, frame: Any) -> tuple[int, int]:
        ratio = self._stream.sample_aspect_ratio or self._decoder.sample_aspect_ratio
        return shown_size(frame.height, frame.width, ratio, frame_orientation(frame))

    def header(self, frame: Any) -> ImageHeader:
        return ImageHeader(frame.height, frame.width, frame_orientation(frame))

    def renderer(self, first: Any, place: Placement, fill: Fill, orientation: int) -> Renderer:
        return Renderer(first, place, fill, orientation)

    def byte_range(self, first: int, last: int) -> range | None:
        return self._timeline.byte_range(first, last)

    def values(self, numbers: Sequence[int]) -> Iterator[tuple[Any, int]]:
        """Grey frames keep their values, of 16 bits too."""
        for frame in self.frames(numbers):
            grey = len(frame.format.components) == 1 and not frame.format.has_palette
            yield (
                frame.to_ndarray() if grey else frame.reformat(format="rgb24", threads=1).to_ndarray(),
                frame_orientation(frame),
            )

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        frames = (
            frame
            for packets, times in self._timeline.runs(numbers)
            for frame in (self._counted(packets, set(numbers)) if times is None else self._timed(packets, times))
        )
        for number in numbers:
            if (frame := next(frames, None)) is None:
                raise Problem(f"has a video whose frame {number} cannot be decoded; encode it again or remove it")
            yield frame

    def _counted(self, packets: list[Any], wanted: set[int]) -> Iterator[Any]:
        decoded = (frame for packet in [*packets, None] for frame in self._decoder.decode(packet))
        return (frame for number, frame in enumerate(decoded) if number in wanted)

    def _timed(self, packets: list[Any], times: list[int]) -> Iterator[Any]:
        decoder, wanted = self._decoder, set(times)
        # Each wanted frame needs the packets up to its own, from the last key frame that is both stored and shown
        # no later than it.
        keys = [at for at, packet in enumerate(packets) if packet.is_keyframe and packet.pts is not None]
        reach: dict[int, int] = {}
        for at, packet in enumerate(packets):
            if packet.pts in wanted and not packet.is_discard:
                earlier = reversed(range(bisect.bisect_right(keys, at)))
                reach[next((keys[key] for key in earlier if packets[keys[key]].pts <= packet.pts), 0)] = at
        needed = {at for start, last in reach.items() for at in range(start, last + 1)}
        for at in sorted(needed):
            decoder.skip_frame = "DEFAULT" if packets[at].pts in wanted else "NONREF"
            yield from (frame for frame in decoder.decode(packets[at]) if frame.pts in wanted)
            if at + 1 not in needed:
                yield from (frame for frame in decoder.decode(None) if frame.pts in wanted)
                decoder.flush_buffers()
