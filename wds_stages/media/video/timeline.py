"""Which of a video's packets are shown, and when."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.file_slice import Encoded
from ...core.shape import Array
from ..container import packets_of
from ..mp4 import Index, is_mp4, packet_times


class PacketRun(NamedTuple):
    """Packets in stored order, and the times of the frames to take from them.

    `times` is None where the packets have no usable times, as in AVI; the frames are then counted as they come.
    """

    packets: list[Any]
    times: list[int] | None


class Timeline:
    """From all the packets, which any container allows."""

    def __init__(self, stream: Any, packets: list[Any]) -> None:
        self._stream = stream
        # A cut by stream copy may start before a key frame, and a download may end within a packet.
        key = next((at for at, packet in enumerate(packets) if packet.is_keyframe), 0)
        packets = packets[key : -1 if packets and packets[-1].is_corrupt else None]
        shown = [packet.pts for packet in packets if not packet.is_discard]
        if stream.codec_context.name == "vp8":  # it keeps frames that are only for reference in packets of their own
            shown = [packet.pts for packet in packets if memoryview(packet)[0] & 0x10]
        timed = stream.container.format.name != "avi" and None not in shown and len(set(shown)) == len(shown)
        if timed and shown and not packets[0].is_discard:
            # Frames stored after the first key frame and shown before it need an earlier one, which was cut off.
            shown = [time for time in shown if time >= shown[0]]
        if timed and is_mp4(stream):  # FFmpeg does not mark what the edit list of a fragmented file hides
            shown = [time for time in shown if time >= 0]
        self.count = len(shown)
        self._packets, self._times = packets, np.sort(shown) if timed else None

    @property
    def origin(self) -> float:
        return 0.0 if self._times is None else float(int(self._times[0]) * self._stream.time_base)

    def runs(self, numbers: Sequence[int]) -> Iterator[PacketRun]:
        """At least what the frames with these rising numbers need."""
        yield PacketRun(self._packets, None if self._times is None else self._times[numbers].tolist())

    def byte_range(self, first: int, last: int) -> range | None:
        return None

    @functools.cached_property
    def seconds(self) -> Array:
        times = self._times
        if times is None or self.count == 1:
            return np.arange(self.count + 1) / float(self._stream.average_rate or self._stream.guessed_rate or 25)
        return np.asarray((np.append(times, 2 * times[-1] - times[-2]) - times[0]) * float(self._stream.time_base))


class _Indexed(Timeline):
    """From an MP4's index, so that only the packets of the frames in use are read."""

    def __init__(self, stream: Any, index: Index, times: Array, places: Array) -> None:
        """`times` has each packet's time of showing, and `places` each frame's packet."""
        self._stream, self._index, self._packet_times, self._places = stream, index, times, places
        self.count, self._times = len(places), times[places]

    def runs(self, numbers: Sequence[int]) -> Iterator[PacketRun]:
        for start, stop, times in self._stretches(numbers):
            yield PacketRun(self._index.read(start, stop, int(self._packet_times[start])), times)

    def byte_range(self, first: int, last: int) -> range:
        start, stop = self._key(int(self._places[first]), 0), int(self._places[first : last + 1].max()) + 1
        return self._index.byte_range(start, stop)

    def _stretches(self, numbers: Sequence[int]) -> list[tuple[int, int, list[int]]]:
        """The start and stop of each row of packets that the frames need, with the times of those frames."""
        found: list[tuple[int, int, list[int]]] = []
        for place in self._places[numbers].tolist():
            stop = found[-1][1] if found else 0
            key = self._key(place, stop)
            start, _, times = found.pop() if found and key == stop else (key, 0, [])
            times.append(int(self._packet_times[place]))
            found.append((start, max(stop, place + 1), times))
        return found

    def _key(self, place: int, least: int) -> int:
        """The last key frame that is both stored and shown no later than a packet, or `least` if that is later."""
        times, entries = self._packet_times, self._index.entries
        keys = (at for at in range(place, least, -1) if entries[at].is_keyframe and times[at] <= times[place])
        return next(keys, least)


def timeline_of(stream: Any, data: Encoded) -> Timeline:
    index, packets = Index.of(stream, len(data)), packets_of(stream)
    opening = list(itertools.islice(packets, 1))
    indexed = _indexed(stream, data, index, opening[0]) if index and opening else None
    return indexed or Timeline(stream, [*opening, *packets])


def _indexed(stream: Any, data: Encoded, index: Index, first: Any) -> Timeline | None:
    """None unless the packets are those that the file lists, in their order, which several edits would change."""
    usual = len(index) == stream.frames and first.is_keyframe and stream.codec_context.name != "vp8"
    listed = packet_times(data, stream.index, len(index)) if usual else None
    if listed is None or not index.has_times(0, listed[0]):
        return None
    times = listed[1] + first.pts
    shown = times >= (0 if first.is_discard else max(0, first.pts))
    shown[index.hidden()] = False
    places = np.flatnonzero(shown)
    places = places[np.argsort(times[places], kind="stable")]
    return _Indexed(stream, index, times, places) if np.diff(times[places]).all() else None
