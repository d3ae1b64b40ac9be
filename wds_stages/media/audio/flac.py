"""FLAC, which miniaudio decodes in half of libsndfile's time. Of a part, only the frames that hold it are read.

Each frame begins with a header that gives its first sample, and decodes on its own. miniaudio passes over damaged
frames in silence, so whatever does not come out at exactly the expected length is left to libsndfile.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.extras import need
from ...core.file_slice import Encoded
from ...core.shape import Array
from .pcm import as_floats
from .recording import SAMPLES_A_BYTE, Recording, check_decoded, cut_short
from .sndfile import Sndfile

# "fLaC", and the first block of metadata, which states the rate, the channels, the bits and the length.
_OPENING = 42
_SEEK_TABLE, _LAST_BLOCK = 3, 0x80
_SEEK_POINT = np.dtype([("sample", ">u8"), ("offset", ">u8"), ("samples", ">u2")])
_LONGEST_HEADER = 16
# The sample sizes that libsndfile takes too, each with its code in a frame's header.
_BITS = {8: 1, 16: 4, 24: 6}
# By their codes, the bytes in which a header spells out an unusual block size or rate.
_BLOCK_BYTES, _RATE_BYTES = {6: 1, 7: 2}, {12: 1, 13: 2, 14: 2}
# A search ends at a frame that is at most so many before its target, since reading on is cheaper than another look.
_NEAR = 3
# From this look on, every second one halves the range, so that no spread of bytes over time makes a search long.
_AIMED_LOOKS = 5
_LEAST_READ = 1024


class _Point(NamedTuple):
    """Where a frame starts."""

    sample: int
    offset: int


class Flac(Recording):
    def __init__(self, data: Encoded, opening: bytes, first: int, table: slice) -> None:
        self._data, self._opening, self._table = data, opening, table
        packed = int.from_bytes(opening[18:26], "big")
        self.rate, self.count = packed >> 44, packed & (2**36 - 1)
        self._channels, self._bits = (packed >> 41 & 7) + 1, (packed >> 36 & 31) + 1
        self._block = int.from_bytes(opening[10:12], "big")  # the most samples in a frame
        self._first, self._end = _Point(0, first), _Point(self.count, len(data))
        self._pieces: dict[int, bytes] = {}  # what the search for one part has read, by offset
        self._model = data[first : first + _LONGEST_HEADER]

    @classmethod
    def parse(cls, data: Encoded) -> Flac | None:
        """None for any other file, and for one whose header is unusual or may be wrong."""
        opening = data[:_OPENING]
        if len(opening) < _OPENING or opening[:4] != b"fLaC" or opening[4] & 127 or opening[5:8] != b"\0\0\x22":
            return None
        at, kind, table = _OPENING, opening[4], slice(0, 0)
        while not kind & _LAST_BLOCK:
            kind, size = divmod(int.from_bytes(data[at : at + 4], "big"), 1 << 24)
            if not kind & 127:
                return None
            if kind & 127 == _SEEK_TABLE:
                table = slice(at + 4, at + 4 + size - size % _SEEK_POINT.itemsize)
            at += 4 + size
        self = cls(data, opening, at, table)
        usual = self.rate and self._bits in _BITS and 16 <= int.from_bytes(opening[8:10], "big") <= self._block
        return (
            self
            if usual and 0 < self.count <= SAMPLES_A_BYTE * len(data) and self._sample_at(self._model, 0) == 0
            else None
        )

    def read(self, start: int, stop: int) -> Array:
        check_decoded((stop - start) * self._channels)
        if (samples := self._quickly(start, stop)) is not None:
            return samples
        if (careful := Sndfile.parse(self._data)) is None:
            raise cut_short(self.count / self.rate)
        return careful.read(start, stop)

    def byte_range(self, start: int, stop: int) -> range:
        """Without a seek table this assumes a steady bitrate, and in a long recording may be far off."""
        samples = max(0, start - _NEAR * self._block), min(self.count, stop + _NEAR * self._block)
        first, last = (_offset_of(sample, *self._between(sample)) for sample in samples)
        return range(first, min(last + _LONGEST_HEADER, len(self._data)))

    def _quickly(self, start: int, stop: int) -> Array | None:
        try:
            miniaudio = need("miniaudio", "audio")
        except ImportError:
            return None
        first, later = self._around(start)
        frames, end = self._frames(first, later, stop)
        self._pieces.clear()
        if self._sample_at(frames, 0) != first.sample:
            return None
        # A file of just these frames. It claims one sample more, so that any surplus shows too.
        claim = int.from_bytes(self._opening[18:26], "big") - self.count + end - first.sample + 1
        file = b"".join([b"fLaC\x80", self._opening[5:18], claim.to_bytes(8, "big"), bytes(16), frames])
        with contextlib.suppress(miniaudio.DecodeError):
            decoded = (miniaudio.flac_read_s32 if self._bits > 16 else miniaudio.flac_read_s16)(file)
            whole = np.asarray(decoded.samples).reshape(-1, self._channels)
            if len(whole) == end - first.sample:
                return as_floats(whole[start - first.sample : stop - first.sample])
        return None

    @functools.cached_property
    def _seek_points(self) -> Array:
        points = np.frombuffer(self._data[self._table], _SEEK_POINT)
        return points[(points["sample"] < self.count) & (points["offset"] < len(self._data) - self._first.offset)]

    def _between(self, sample: int) -> tuple[_Point, _Point]:
        """The nearest points that the header gives: one at or before a sample, and one after it."""
        at = int(self._seek_points["sample"].searchsorted(sample, "right"))
        listed = [_Point(s, self._first.offset + o) for s, o, _ in self._seek_points[max(0, at - 1) : at + 1].tolist()]
        low = max(point for point in (self._first, *listed) if point.sample <= sample)
        return low, min([self._end, *(point for point in listed if point.sample > sample)])

    def _around(self, sample: int) -> tuple[_Point, _Point]:
        """A frame that starts at a sample or shortly before it, and a later point. It searches by interpolation."""
        if sample < _NEAR * self._block:
            return self._first, self._end
        (low, high), looks = self._between(sample), itertools.count()
        while sample - low.sample >= _NEAR * self._block and high.offset - low.offset > 1:
            aim = _offset_of(sample - _NEAR * self._block // 2, low, high)
            if (look := next(looks)) >= _AIMED_LOOKS and look % 2:
                aim = (low.offset + high.offset) // 2
            found = self._frame_after(aim := max(aim, low.offset + 1), low, high)
            low, high = (found, high) if found.sample <= sample else (low, found._replace(offset=aim))
        return low, high

    def _frame_after(self, offset: int, low: _Point, high: _Point) -> _Point:
        """The first from an offset on, which lies between two points; `high` if none starts before that."""
        step = max(_LEAST_READ, self._block * (high.offset - low.offset) // max(1, high.sample - low.sample) // 2)
        held = bytearray()
        while (end := offset + len(held)) < min(high.offset + _LONGEST_HEADER, len(self._data)):
            seen = max(0, len(held) - _LONGEST_HEADER)
            held += self._bytes(end, max(step, seen))
            for sample, at in self._headers(held, seen):
                if low.sample < sample <= high.sample and offset + at < high.offset:
                    return _Point(sample, offset + at)
        return high

    def _frames(self, first: _Point, later: _Point, stop: int) -> tuple[bytes, int]:
        """The frames from one on that hold the samples before `stop`, and the sample that follows them."""
        if first == self._first and stop == self.count:
            return self._data[first.offset :], self.count
        held, last, other = bytearray(), first, later
        while (end := first.offset + len(held)) < len(self._data):
            # The latest bitrate tells how much is left. It may fall, so far from the end only half of that is read.
            after = stop + (last.sample - stop) % self._block
            goal = after if after - last.sample <= _NEAR * self._block else (last.sample + after) // 2
            step = max(_offset_of(goal, last, other) + _LEAST_READ // 2 - end, (end - last.offset) // 2, _LEAST_READ)
            seen = max(0, len(held) - _LONGEST_HEADER)
            held += self._bytes(end, step)
            for sample, at in self._headers(held, seen):
                if last.sample < sample <= last.sample + self._block:
                    last, other = _Point(sample, first.offset + at), last
                    if sample >= stop:
                        return bytes(held[:at]), sample
                elif sample > stop:  # a frame is missing
                    return b"", 0
        return (bytes(held), self.count) if last.sample + self._block >= self.count else (b"", 0)

    def _bytes(self, start: int, size: int) -> bytes:
        """Some bytes from an offset on: those that were read before, or else up to `size` new ones."""
        for offset, piece in self._pieces.items():
            if offset <= start < offset + len(piece):
                return piece[start - offset :]
        stop = min([start + size, *(offset for offset in self._pieces if offset > start)])
        if not (piece := self._data[start:stop]):
            raise cut_short(self.count / self.rate)
        self._pieces[start] = piece
        return piece

    def _headers(self, data: bytes | bytearray, start: int) -> Iterator[tuple[int, int]]:
        """The first sample and the place of each frame."""
        for found in _sync(self._model[1], self._model[2] & 15).finditer(data, start):
            if (sample := self._sample_at(data, found.start())) is not None:
                yield sample, found.start()

    def _sample_at(self, data: bytes | bytearray, at: int) -> int | None:
        """The first sample of the frame that starts there; None if it is no header of this file."""
        head = data[at : at + _LONGEST_HEADER]
        if len(head) < 6 or head[0] != 0xFF or head[1] & 0xFE != 0xF8:
            return None
        channels = head[3] >> 4
        if head[3] & 15 not in (0, _BITS[self._bits] << 1) or (channels + 1 if channels < 8 else 2) != self._channels:
            return None
        # The number is coded as UTF-8 is. It counts frames, or samples where the frames differ in length.
        ones = 8 - (head[4] ^ 0xFF).bit_length()
        stop = 4 + max(1, ones)
        number, crc = head[4] & 0x7F >> ones, 0
        for byte in head[5:stop]:
            number = number << 6 | byte & 63
        stop += _BLOCK_BYTES.get(head[2] >> 4, 0) + _RATE_BYTES.get(head[2] & 15, 0) + 1
        for byte in head[:stop]:
            crc = _CRC[crc ^ byte]
        if crc or stop > len(head):
            return None
        sample = number if head[1] & 1 else number * self._block
        return sample if sample < self.count else None


def _offset_of(sample: int, one: _Point, other: _Point) -> int:
    """On the line through two points."""
    return one.offset + (sample - one.sample) * (other.offset - one.offset) // (other.sample - one.sample or 1)


@functools.cache
def _sync(second: int, rate: int) -> re.Pattern[bytes]:
    """Matches the first three bytes of a header, in which only the code of the block size varies."""
    thirds = bytes(block << 4 | rate for block in range(1, 16))
    return re.compile(re.escape(bytes([0xFF, second])) + b"[" + re.escape(thirds) + b"]")


def _crc(byte: int) -> int:
    for _ in range(8):
        byte = (byte << 1 ^ (7 if byte & 128 else 0)) & 255
    return byte


_CRC = bytes(map(_crc, range(256)))
