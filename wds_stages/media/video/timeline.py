"""Which of a video's packets are shown, and when."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from ...core.shape import Array
from ..container import packets_of

# No codec stores a frame further than this from its place in the order of showing.
_REORDERING = 64
# If frames that need an earlier key frame follow the first one, some are among this many packets.
_OPENING = 3
# Going through every entry of a long film's index would take as long as decoding a window.
_PLACES = 256


class PacketRun(NamedTuple):
    """Packets in stored order, and the time of each frame that they show, from frame number `first` on.

    `times` is None where the packets have no usable times, as in AVI; the frames are then counted as they come.
    """

    packets: list[Any]
    first: int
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
        if timed and _is_mp4(stream):  # FFmpeg does not mark what the edit list of a fragmented file hides
            shown = [time for time in shown if time >= 0]
        self.count = len(shown)
        self._whole = PacketRun(packets, 0, sorted(shown) if timed else None)

    def stretch(self, first: int, last: int) -> PacketRun:
        """At least what the frames from `first` to `last` need."""
        return self._whole

    def seconds(self) -> Array:
        if self._whole.times is None or self.count == 1:
            return np.arange(self.count + 1) / float(self._stream.average_rate or self._stream.guessed_rate or 25)
        return self._in_seconds(np.array(self._whole.times))

    def _in_seconds(self, times: Array) -> Array:
        ticks = np.append(times, 2 * times[-1] - times[-2]) - times[0]
        return np.asarray(ticks * float(self._stream.time_base))


class _Indexed(Timeline):
    """From an MP4's index, which lists every packet, so that only those near a window are read."""

    def __init__(self, stream: Any, step: int | None) -> None:
        self._stream, self._entries, self._step = stream, stream.index_entries, step
        self.count = len(self._entries)

    @functools.cached_property
    def _whole(self) -> PacketRun:  # type: ignore[override]
        return Timeline(self._stream, self._read(0, self.count))._whole

    def stretch(self, first: int, last: int) -> PacketRun:
        earlier = range(max(0, first - _REORDERING), 0, -1)
        key = next((at for at in earlier if self._entries[at].is_keyframe), 0)
        packets = self._read(key, min(self.count, last + 1 + _REORDERING))
        times = sorted({packet.pts for packet in packets})
        return PacketRun(packets, key, times) if len(times) == len(packets) > last - key else self._whole

    def seconds(self) -> Array:
        # The index has the times of decoding. Only at a steady rate do they tell the times of showing.
        return self._in_seconds(np.arange(self.count) * self._step) if self._step else super().seconds()

    def _read(self, start: int, stop: int) -> list[Any]:
        entry = self._entries[start]
        self._stream.container.seek(entry.timestamp, stream=self._stream)  # it lands there, or on an earlier key frame
        packets = itertools.dropwhile(lambda packet: packet.pos != entry.pos, packets_of(self._stream))
        return list(itertools.islice(packets, stop - start))


def timeline_of(stream: Any, size: int) -> Timeline:
    """`size` is the file's, in bytes."""
    packets = packets_of(stream)
    opening = list(itertools.islice(packets, _OPENING))
    entries: Any = stream.index_entries if _is_mp4(stream) else ()
    if (
        0 < len(opening) <= len(entries) == stream.frames
        and opening[0].is_keyframe
        and opening[0].pts >= 0
        and all(packet.pts > opening[0].pts for packet in opening[1:])
        and entries[-1].pos + entries[-1].size <= size
    ):
        step = _steady_step(entries)
        # Frames hidden between two edits would have broken the steady rate.
        suspects = [*entries[:_REORDERING], *entries[-_REORDERING:]] if step else entries
        if not any(entry.is_discard or not entry.size for entry in suspects):
            return _Indexed(stream, step)
    return Timeline(stream, [*opening, *packets])


def _is_mp4(stream: Any) -> bool:
    return "mp4" in stream.container.format.name


def _steady_step(entries: Any) -> int | None:
    """The time from each entry to the next, if it is the same at all the places that are looked at."""
    if len(entries) < 2:
        return None
    start = entries[0].timestamp
    step: int = entries[1].timestamp - start
    places = [*range(0, len(entries), len(entries) // _PLACES | 1), len(entries) - 1]
    return step if all(entries[at].timestamp == start + at * step for at in places) else None
