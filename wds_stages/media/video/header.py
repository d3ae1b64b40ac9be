"""How a video is turned and stretched when it is shown."""

from __future__ import annotations

import struct
from typing import Any

from ...core.file_slice import Encoded
from ..mp4 import boxes

# The EXIF orientation for the signs of a display matrix's a, b, c and d. A stored (x, y) goes to (ax + cy, bx + dy).
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def _orientation(matrix: tuple[int, ...]) -> int:
    """A turn by another angle counts as the nearest quarter turn."""
    a, b, _, c, d = matrix[:5]
    a, b, c, d = (0, b, c, 0) if abs(b) > abs(a) else (a, 0, 0, d)
    a, b, c, d = ((value > 0) - (value < 0) for value in (a, b, c, d))
    return _ORIENTATIONS.get((a, b, c, d), 1)


def frame_orientation(frame: Any) -> int:
    """As in EXIF: from 1 to 8, and from 5 on the axes are swapped."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return 1 if matrix is None else _orientation(struct.unpack("=9i", bytes(matrix)))


def mp4_orientation(data: Encoded) -> int | None:
    """That of the first track with a picture, which PyAV shows only on a frame; None if this is no MP4."""
    for start, stop in boxes(data, 0, len(data) if data[4:8] == b"ftyp" else 0, b"moov", b"trak", b"tkhd"):
        if stop - start >= 84:
            *matrix, width, _ = struct.unpack(">11i", data[stop - 44 : stop])
            if width:
                return _orientation(tuple(matrix))
    return None


def shown_size(height: int, width: int, pixel_ratio: Any, orientation: int) -> tuple[int, int]:
    """(height, width) with the shape of the pixels and a quarter turn applied."""
    width = max(1, round(width * (pixel_ratio or 1)))
    return (width, height) if orientation > 4 else (height, width)
