"""Counts an MP3's frames. Without a Xing header, libsndfile guesses the length from the first, and stops there."""

from __future__ import annotations

import functools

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
