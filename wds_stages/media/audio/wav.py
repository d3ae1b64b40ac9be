"""Uncompressed WAV, whose decoding is so quick that opening it with libsndfile would be most of the work."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass

import numpy as np

from ...core.extras import need
from ...core.file_slice import Encoded
from ...core.shape import Array
from .pcm import as_floats
from .recording import SLACK_SECONDS, Recording, cut_short

_INTEGER, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
# A program that writes to a pipe cannot go back, and leaves the size as 0, or as a number of about 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7F00_0000


@dataclass
class Wav(Recording):
    data: Encoded
    offset: int
    rate: int
    count: int
    frame_bytes: int
    is_16_bit: bool

    @classmethod
    def parse(cls, data: Encoded) -> Wav | None:
        """None for any other file."""
        if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
            return None
        at, form, channels, rate, frame, bits = 12, 0, 0, 0, 0, 0
        while at + 8 <= len(data):
            kind, size = struct.unpack("<4sI", data[at : at + 8])
            at += 8
            if kind == b"fmt " and at + 16 <= len(data):
                form, channels, rate, _, frame, bits = struct.unpack("<HHIIHH", data[at : at + 16])
                if form == _EXTENSIBLE:
                    form = int.from_bytes(data[at + 24 : at + 26], "little")
            elif kind == b"data":
                if form not in (_INTEGER, _FLOAT, _A_LAW, _MU_LAW) or not rate or not 0 < 8 * frame == channels * bits:
                    return None
                if len(data) - at + SLACK_SECONDS * rate * frame < size < _UNKNOWN_SIZE:
                    raise cut_short(size // frame / rate)
                if size > len(data) - at or (size == 0 and data[at : at + 4] not in (b"LIST", b"id3 ")):
                    size = len(data) - at
                return cls(data, at, rate, size // frame, frame, (form, bits) == (_INTEGER, 16))
            at += size + size % 2
        return None

    def byte_range(self, start: int, stop: int) -> range:
        return range(self.offset + start * self.frame_bytes, self.offset + stop * self.frame_bytes)

    def read(self, start: int, stop: int) -> Array:
        where, header = self.byte_range(start, stop), b"" if self.is_16_bit else self.data[: self.offset - 4]
        part = (memoryview(self.data) if isinstance(self.data, bytes) else self.data)[where.start : where.stop]
        if self.is_16_bit:
            samples = as_floats(np.frombuffer(part, "<i2").reshape(stop - start, -1))
        else:
            alone = b"".join([header, struct.pack("<I", min(len(where), 2**32 - 1)), part])
            samples, _ = need("soundfile", "audio").read(io.BytesIO(alone), dtype="float32", always_2d=True)
        return samples
