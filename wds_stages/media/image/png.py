"""The chunks of a PNG file."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

from ...core.limits import limit
from ...core.span import Encoded
from .orientation import PNG_KEYWORDS

MAGIC = b"\x89PNG\r\n\x1a\n"
# The colour types that the fast decoder takes, by its names for them.
MODES = {2: "rgb", 6: "rgba"}
TEXTS = frozenset({b"tEXt", b"zTXt", b"iTXt"})
_LONGEST_KEYWORD = 79


def chunks(data: Encoded) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and where its body starts and stops. A length and the type precede it; a checksum follows."""
    at, end = len(MAGIC), len(data)
    while at + 8 <= end:
        size, kind = struct.unpack(">I4s", data[at : at + 8])
        yield kind, at + 8, at + 8 + size
        if kind == b"IEND":
            return
        at += size + 12


def orientation_text(data: Encoded, kind: bytes, start: int, stop: int) -> dict[str, bytes]:
    """A text chunk by its keyword, if that is one that may give the orientation. No other text is read."""
    keyword = data[start : min(stop, start + _LONGEST_KEYWORD + 1)].partition(b"\0")[0].decode("latin-1")
    if keyword not in PNG_KEYWORDS:
        return {}
    text, packed = data[start + len(keyword) + 1 : stop], kind == b"zTXt"
    if kind == b"iTXt":  # a flag, a method, a language and a translated keyword come first
        text, packed = text[2:].split(b"\0", 2)[-1], text[:1] == b"\1"
    elif packed:
        text = text[1:]
    try:
        return {keyword: zlib.decompressobj().decompress(text, limit("header_bytes")) if packed else text}
    except zlib.error:
        return {}


def without_notes(data: bytes) -> bytes:
    """The file less its texts and colour profile, which Pillow refuses above 1 MB and does not apply.

    Image generators store a whole workflow as text.
    """
    kept, at = [], 0
    for kind, start, stop in chunks(data):
        if kind in TEXTS or kind == b"iCCP":
            kept.append(data[at : start - 8])
            at = stop + 4
    return b"".join([*kept, data[at:]]) if kept else data
