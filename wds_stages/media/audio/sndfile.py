"""FLAC, Ogg, short MP3s and whatever else libsndfile reads, where the header's length can be trusted."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...core.errors import Problem
from ...core.extras import need
from ...core.file_slice import Encoded, as_file
from ...core.shape import Array
from .recording import (
    RUN_SECONDS,
    SAMPLES_A_BYTE,
    SLACK_SECONDS,
    WARM_UP_SECONDS,
    Recording,
    check_decoded,
    cut_short,
    runs,
)

_NO_LENGTH = 2**62
_OGG_START = b"OggS\0\2"
# A seek into the last page of a Vorbis file lands in the wrong place. A page has 255 packets at most.
_VORBIS_PAGE_SAMPLES = 256 * 2048


class Sndfile(Recording):
    def __init__(self, data: Encoded, file: Any) -> None:
        self._data, self._file = data, file
        self.rate, self.count = file.samplerate, file.frames
        self._soundfile = need("soundfile", "audio")

    @classmethod
    def parse(cls, data: Encoded) -> Sndfile | None:
        """None for a file that libsndfile cannot read, or would not read to its end."""
        soundfile = need("soundfile", "audio")
        try:
            self = cls(data, soundfile.SoundFile(as_file(data)))
        except soundfile.SoundFileError:
            return None
        self.count = self._true_count() or 0
        if not self.count:
            return None
        if self.count > SAMPLES_A_BYTE * len(data) and not len(self._decode(self.count - 1, self.count)):
            raise cut_short(self.count / self.rate)
        return self

    def _true_count(self) -> int | None:
        if self.count >= _NO_LENGTH:  # as when it was written to a pipe
            return None
        form = self._file.format
        if form == "MP3":  # it seeks by reading from the start, so a long one is not decoded in runs here
            count = true_count(self._data[:], self.count, self.rate)
            return count if self.count < 2 * RUN_SECONDS * self.rate else None
        if form == "OGG":
            data = self._data[:]
            if _ends_within_a_page(data):
                raise Problem("has audio that is cut off; download it again or remove it")
            if data.find(_OGG_START, 1) > 0:  # of files joined end to end, it reads the first
                return None
        return self.count

    def read(self, start: int, stop: int) -> Array:
        check_decoded((stop - start) * self._file.channels)
        subtype = self._file.subtype
        if subtype == "OPUS":
            parts = [
                self._from(max(0, first - WARM_UP_SECONDS * self.rate), max(first, start), last)
                for first, last in runs(start, stop, self.count, RUN_SECONDS * self.rate)
            ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        if subtype == "VORBIS":
            return self._from(max(0, min(start, self.count - _VORBIS_PAGE_SAMPLES)), start, stop)
        return self._from(start if self._file.seekable() and self._file.format != "MP3" else 0, start, stop)

    def _from(self, entry: int, start: int, stop: int) -> Array:
        """A part, from a decoder that starts at `entry`."""
        samples = self._decode(entry, stop)
        missing = stop - entry - len(samples)
        if missing > SLACK_SECONDS * self.rate:
            raise cut_short(self.count / self.rate)
        samples = np.pad(samples, ((0, missing), (0, 0))) if missing else samples
        return samples if entry == start else samples[start - entry :].copy()

    def _decode(self, start: int, stop: int) -> Array:
        if self._file.closed:
            self._file = self._soundfile.SoundFile(as_file(self._data))
        try:
            with self._file as file:  # a decoder that has been used keeps some of its state
                if file.seekable():
                    file.seek(start)
                samples: Array = file.read(stop - start, dtype="float32", always_2d=True)
        except self._soundfile.SoundFileError:
            raise cut_short(self.count / self.rate) from None
        return samples


def _ends_within_a_page(ogg: bytes) -> bool:
    """A page has 27 bytes of header, the last of which counts the sizes that follow, and then so many bytes."""
    page = ogg[max(0, ogg.rfind(b"OggS\0")) :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),  # MPEG 1
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),  # MPEG 2 and 2.5
}
_CLOSING_TAG_BYTES = 512


def true_count(data: bytes, claimed: int, rate: int) -> int | None:
    """The samples in an unbroken row of layer III frames, if a decoder that stops at `claimed` gives them all."""
    at = 0
    while data[at : at + 3] == b"ID3":
        at += 10 + functools.reduce(lambda size, byte: size << 7 | byte & 127, data[at + 6 : at + 10], 0)
    frame_samples = 1152 if rate >= 32000 else 576
    opening = data[at : at + 44]
    sizes, frames = _frame_sizes(rate), 0
    while size := sizes.get(data[at : at + 3]):
        at, frames = at + size, frames + 1
    if not frames or len(data) - at > _CLOSING_TAG_BYTES:
        return None
    count = (frames - (at > len(data))) * frame_samples  # a last frame that is cut off is not played
    if b"Xing" in opening or b"Info" in opening:
        # That header is a frame itself, and tells the decoder to drop the encoder's delay and padding.
        if count + SLACK_SECONDS * rate < claimed:
            raise cut_short(claimed / rate)
        return claimed if frame_samples <= count - claimed <= 5 * frame_samples else None
    return count if count <= claimed else None


@functools.cache
def _frame_sizes(rate: int) -> dict[bytes, int]:
    """A frame's size in bytes, by the first three bytes of its header."""
    first = rate >= 32000
    seconds = (0xFA, 0xFB) if first else (0xF2, 0xF3, 0xE2, 0xE3)
    return {
        bytes([0xFF, second, third]): (144_000 if first else 72_000) * kilobits // rate + (third >> 1 & 1)
        for second in seconds
        for third in range(256)
        if (kilobits := _KILOBITS[first][third >> 4])
    }
