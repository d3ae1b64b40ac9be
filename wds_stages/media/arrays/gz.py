"""Fields that end in `.gz`, unpacked within the limit on a member's size."""

from __future__ import annotations

import zlib

from ...core.limits import limit, past
from ...core.problem import Problem, unreadable
from ...core.span import Encoded


def unpacked(data: Encoded) -> bytes:
    parts, rest, room = [], data[:], limit("member_bytes")
    while rest.strip(b"\0"):  # gzip files can be joined, and padded
        stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
        try:
            parts.append(stream.decompress(rest, room + 1))
        except zlib.error:
            raise unreadable(".gz file", data[:16]) from None
        if (room := room - len(parts[-1])) < 0:
            raise Problem(f"has a .gz field whose unpacked size in bytes is {past('member_bytes')}")
        if not stream.eof:
            raise Problem("has a .gz field that is cut short; write it again or remove it")
        rest = stream.unused_data
    return b"".join(parts)
