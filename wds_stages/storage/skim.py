"""A quick start for `tar.walk` on a file: the members of the usual kind, whose headers are checked in bulk."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ..core.limits import limit
from ..core.shape import Array
from .tar import BLOCK, Member, header_sum, walk

_RUN = 1024  # members that are checked at once
_HEADERS = 3 * BLOCK  # a pax header, its record, and the member's own header
# Over small members the reads grow, and bring their data along. A large one is jumped.
_SHORTEST_READ, _LONGEST_READ, _SMALL = 2560, 256 << 10, 16 << 10
_PAX, _FILE, _FOLDER = b"x05"
_OCTAL = 8 ** np.arange(5, -1, -1)


def members_of(file: BinaryIO, shard: str) -> Iterator[list[Member]]:
    """What `walk` gives when it seeks, in runs, and with the data of those members that were read anyway.

    From the first header that is unusual or damaged, `walk` itself goes on, so it alone judges a tar.
    """
    handle, offset, whole = file.fileno(), 0, True
    file_size = os.fstat(handle).st_size
    while whole:
        headers, offsets, sizes, contents = _chase(handle, offset, file_size)
        count, names, marks, is_file = _usual(headers)
        run = zip(names, offsets, sizes, marks, contents, [None] * count)
        yield [member for member, kept in zip(run, is_file) if kept]
        if count:
            offset = offsets[count - 1] + sizes[count - 1] + -sizes[count - 1] % BLOCK
        whole = count == _RUN
    file.seek(offset)
    yield from ([member] for member in walk(file, shard, file_size=file_size))


def _chase(handle: int, offset: int, file_size: int) -> tuple[list[bytes], list[int], list[int], list[bytes | None]]:
    """Follows the sizes from header to header, trusting them: each header, and its data's offset, size and bytes."""
    found: tuple[list[bytes], list[int], list[int], list[bytes | None]] = [], [], [], []
    headers, offsets, sizes, contents = found
    most, window, held, at, size = limit("member_bytes"), b"", 0, 0, 0  # `at` counts from `offset`, the window's
    for _ in range(_RUN):
        if at + _HEADERS > held:
            offset, at = offset + at, 0
            length = min(_LONGEST_READ, max(_SHORTEST_READ, 2 * held * (size <= _SMALL)))
            window = os.pread(handle, length, offset)
            if (held := len(window)) < _HEADERS:
                break
        if window[at + 156] == _PAX:
            if not _only_a_time(window[at : at + BLOCK + 9]):
                break
            at += 2 * BLOCK
        try:
            size = int(window[at + 124 : at + 135], 8)
        except ValueError:
            break
        start = at + BLOCK
        stop = start + size + -size % BLOCK
        if not 0 <= size <= most or offset + stop > file_size:
            break
        headers.append(window[at:start])
        offsets.append(offset + start)
        sizes.append(size)
        contents.append(window[start : start + size] if size <= _SMALL and stop <= held else None)
        at = stop
    return found


@functools.lru_cache(64)
def _only_a_time(start: bytes) -> bool:
    """Whether a pax header and the start of its record are those that wds.TarWriter gives every member."""
    length, name = start[BLOCK : BLOCK + 2], start[BLOCK + 2 :]
    if not (length.isdigit() and name == b" mtime=" and header_sum(start[:BLOCK])):
        return False
    return start[124:136] == b"%011o\0" % int(length) and int(length) >= 10


def _usual(headers: list[bytes]) -> tuple[int, list[str], list[int], list[bool]]:
    """How many headers, from the first, are sound ones of files or folders; their names, checksums, and which are
    of files."""
    blocks = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, BLOCK)  # (member, byte)
    digits = blocks[:, 148:154] - np.uint8(ord("0"))
    stated = digits @ _OCTAL
    actual = blocks.sum(1, np.int32) - blocks[:, 148:156].sum(1, np.int32) + 8 * ord(" ")
    sound = (digits < 8).all(1) & (stated == actual) & _ends_number(blocks[:, [135, 154, 155]]).all(1)
    name_fields = np.ascontiguousarray(blocks[:, :100]).view("S100")[:, 0]
    lengths = np.char.str_len(name_fields)
    last = blocks[np.arange(len(blocks)), np.maximum(0, lengths - 1)]
    whole_name = (np.count_nonzero(blocks[:, :100], 1) == lengths) & (blocks[:, 345] == 0)
    is_file = (blocks[:, 156] == _FILE) & (last != ord("/"))
    is_folder = (blocks[:, 156] == _FOLDER) & (blocks[:, 124:135] == ord("0")).all(1)
    count = int(np.append(sound & whole_name & (is_file | is_folder), False).argmin())
    names = b"\0".join(name_fields[:count].tolist()).decode("utf-8", "surrogateescape").split("\0")
    return count, names, stated.tolist(), is_file.tolist()


def _ends_number(found: Array) -> Array:
    ends: Array = (found == 0) | (found == ord(" "))
    return ends
