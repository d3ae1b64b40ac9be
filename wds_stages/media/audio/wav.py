"""Uncompressed WAV, whose decoding is so quick that opening it with libsndfile would be most of the work."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass

import numpy as np

from ...core.extras import need
from ...core.file_slice import Encoded
from ...core.shape import Array
from .recording import Recording

_INTEGER, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE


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
                # A program that writes to a pipe cannot go back, and leaves the size as 0 or as a huge number.
                if size > len(data) - at or (size == 0 and data[at : at + 4] not in (b"LIST", b"id3 ")):
                    size = len(data) - at
                return cls(data, at, rate, size // frame, frame, (form, bits) == (_INTEGER, 16))
            at += size + size % 2
        return None

    def read(self, start: int, stop: int) -> Array:
        first, size = self.offset + start * self.frame_bytes, (stop - start) * self.frame_bytes
        part = memoryview(self.data[:])[first : first + size]
        if self.is_16_bit:
            samples = np.frombuffer(part, "<i2").astype(np.float32).reshape(stop - start, -1)
            samples *= np.float32(1 / 32768)
        else:
            alone = b"".join([self.data[: self.offset - 4], struct.pack("<I", min(size, 2**32 - 1)), part])
            samples, _ = need("soundfile", "audio").read(io.BytesIO(alone), dtype="float32", always_2d=True)
        return samples
