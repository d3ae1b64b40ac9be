"""The orientation (1 to 8) that EXIF or XMP gives a picture. Viewers show one with damaged metadata as stored."""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Mapping
from typing import Any

_TAG = 0x0112
_XMP = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")
# The text chunks of a PNG that may hold it, in order of preference. ImageMagick and exiftool write the raw ones.
PNG_KEYWORDS = ("exif", "Raw profile type exif", "Raw profile type APP1", "XML:com.adobe.xmp")


def exif_orientation(exif: bytes) -> int | None:
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif[:2] == b"II" else ">"
    with contextlib.suppress(struct.error):
        (table,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, table)
        for entry in range(table + 2, table + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _TAG:
                (value,) = struct.unpack_from(order + {1: "B", 4: "I", 9: "I"}.get(kind, "H"), exif, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    return None


def orientation_in(metadata: Mapping[Any, Any]) -> int:
    """From a PNG's texts by keyword, or a PIL image's `info`, which has the same keys."""
    for keyword in PNG_KEYWORDS:
        text = metadata.get(keyword)
        if isinstance(text, (bytes, str)):
            text = text.encode("latin-1", "replace") if isinstance(text, str) else text
            if found := _stated(keyword, text):
                return found
    return 1


def _stated(keyword: str, text: bytes) -> int | None:
    if keyword.startswith("XML"):
        return int(found[1]) if (found := _XMP.search(text)) else None
    if keyword.startswith("Raw"):  # an empty line, a name, a length, and then the bytes in hexadecimal
        try:
            text = bytes.fromhex(text.split(b"\n", 3)[-1].decode())
        except ValueError:
            return None
    return exif_orientation(text)
