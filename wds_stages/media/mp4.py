"""An MP4's index, which lists every packet of a track, so that only the packets in use need be read."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.errors import Problem
from ..core.file_slice import Encoded
from ..core.shape import Array
from .container import packets_of

# No codec stores a packet further than this from its place in the order of showing.
_REORDERING = 64
# Going through every entry of a long film's index would take as long as decoding a window.
_PLACES = 256
# A file that lacks no more than its last few packets has lost about a tenth of a second.
_MAY_LACK = 3


def is_mp4(stream: Any) -> bool:
    return "mp4" in stream.container.format.name


class Index:
    """Of a stream that is open. Packets are numbered in stored order."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.entries = stream, stream.index_entries

    @classmethod
    def of(cls, stream: Any, size: int) -> Index | None:
        """None for another container, a fragmented file, or one whose `size` in bytes leaves out its last packet."""
        entries: Any = stream.index_entries if is_mp4(stream) else ()
        if not 0 < len(entries) <= stream.frames:
            return None
        early, last = entries[max(0, len(entries) - _MAY_LACK - 1)], entries[-1]
        if early.pos + early.size > size:
            raise Problem("has an MP4 that ends before its header says; download it again or remove it")
        return cls(stream) if last.pos + last.size <= size else None

    def __len__(self) -> int:
        return len(self.entries)

    def has_times(self, start: int, times: Array) -> bool:
        """Whether the packets from one on are decoded at these times after it, at all the places that are looked at."""
        places, first = (
            [*range(0, len(times), len(times) // _PLACES | 1), len(times) - 1],
            self.entries[start].timestamp,
        )
        return bool([self.entries[start + at].timestamp - first for at in places] == times[places].tolist())

    def hidden(self) -> list[int]:
        """The packets at the two ends that an edit list hides."""
        found = []
        for places in (range(len(self)), reversed(range(len(self)))):
            shown = 0
            for at in places:
                if self.entries[at].is_discard:
                    found.append(at)
                elif (shown := shown + 1) > _REORDERING:
                    break
        return found

    def read(self, start: int, stop: int, shown_at: int | None = None) -> list[Any]:
        """Packets from a key frame on. A seek goes by the time of showing, so `shown_at` spares earlier packets."""
        entry = self.entries[start]
        for time in (entry.timestamp,) if shown_at is None else (shown_at, entry.timestamp):
            self._stream.container.seek(time, stream=self._stream)
            packets = packets_of(self._stream)
            if (first := next(packets, None)) is not None and first.pos <= entry.pos:
                packets = itertools.dropwhile(lambda packet: packet.pos != entry.pos, itertools.chain([first], packets))
                return list(itertools.islice(packets, stop - start))
        return []

    def byte_range(self, start: int, stop: int) -> range:
        last = self.entries[stop - 1]
        return range(self.entries[start].pos, last.pos + last.size)


def packet_times(data: Encoded, track: int, count: int) -> tuple[Array, Array] | None:
    """When each of a track's packets is decoded, and when it is shown, which PyAV tells only by reading it.

    Both count from the first packet. None unless the file lists `count` packets, none of them empty.
    """
    tracks = list(boxes(data, 0, len(data), b"moov", b"trak"))
    lists = next(boxes(data, *tracks[track], b"mdia", b"minf", b"stbl"), None) if track < len(tracks) else None
    if lists is None:
        return None
    durations, delays, sizes = (_numbers(data, lists, name) for name in (b"stts", b"ctts", b"stsz"))
    durations, delays = _expanded(durations, count), _expanded(delays, count) if len(delays) else np.zeros(count, int)
    if not (len(durations) == len(delays) == count and len(sizes) and (sizes[0] or sizes[1:].all())):
        return None
    decoded = np.cumsum(durations) - durations
    return decoded, decoded + delays - delays[0]


def _numbers(data: Encoded, within: tuple[int, int], name: bytes) -> Array:
    """A box's content after its version."""
    start, stop = next(boxes(data, *within, name), (0, 0))
    return np.frombuffer(data[start : stop - (stop - start) % 4], ">i4")[1:].astype(np.int64)


def _expanded(table: Array, count: int) -> Array:
    """From a number of entries, and then (repeats, value) for each. Empty unless that makes `count` values."""
    repeats, values = table[1:-1:2], table[2::2]
    return values.repeat(repeats) if repeats.sum() == count and repeats.min() >= 0 else table[:0]


def boxes(data: Encoded, start: int, stop: int, *path: bytes) -> Iterator[tuple[int, int]]:
    """Where the content of each box starts and stops, by the names of the boxes that lead to it."""
    while start + 16 <= stop:
        size, kind, large = struct.unpack(">I4sQ", data[start : start + 16])
        header, size = (16, large) if size == 1 else (8, size or stop - start)
        if size < header:
            return
        if kind == path[0]:
            content = start + header, min(stop, start + size)
            yield from boxes(data, *content, *path[1:]) if path[1:] else [content]
        start += size
