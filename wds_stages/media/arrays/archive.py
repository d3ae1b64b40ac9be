"""Zip files, as `.npz` and `.pth` are, whose members are viewed where they lie."""

from __future__ import annotations

import functools
import struct
import zipfile
from typing import NamedTuple

from ...core.errors import Problem
from ...core.file_slice import Encoded, as_file
from ...core.limits import limit, past
from .lazy import part

# The last record of a zip: its magic, and the count, size and offset of the directory's entries.
_END = struct.Struct("<4s6xHII2x")
# An entry: its magic, method and size; the lengths of its name, extras and comment; and its header's offset.
_ENTRY = struct.Struct("<4s6xH12xIHHH8xI")
_ZIP64 = 0xFFFFFFFF


class _Member(NamedTuple):
    method: int
    size: int
    header: int


class Archive:
    """`members` are by name, in the order stored."""

    def __init__(self, data: Encoded) -> None:
        self._data = data
        self.members = _plain_directory(data) or {
            entry.filename: _Member(entry.compress_type, entry.file_size, entry.header_offset)
            for entry in self.zip.infolist()
        }

    @functools.cached_property
    def zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(as_file(self._data))

    def content(self, name: str) -> bytes | memoryview:
        member = self.members[name]
        if member.method == zipfile.ZIP_STORED:
            return part(self._data, self._start(member), member.size)
        if member.size > limit("member_bytes"):
            raise Problem(f"has a compressed array whose size in bytes is {past('member_bytes')}")
        return self.zip.read(name)

    def head(self, name: str, size: int) -> bytes:
        member = self.members[name]
        if member.method == zipfile.ZIP_STORED:
            start = self._start(member)
            return self._data[start : start + min(size, member.size)]
        with self.zip.open(name) as file:
            return file.read(size)

    def _start(self, member: _Member) -> int:
        """A member follows its own header: 30 bytes, which end with the lengths of a name and of extras."""
        at = member.header
        return int(at + 30 + sum(struct.unpack("<HH", self._data[at + 26 : at + 30])))


def _plain_directory(data: Encoded) -> dict[str, _Member] | None:
    """The members of a zip under 4 GiB with no comment or prefix. zipfile takes longer over it than a latent's copy."""
    magic, count, size, offset = _END.unpack(data[max(0, len(data) - _END.size) :].rjust(_END.size))
    if magic != b"PK\x05\x06" or count == 0xFFFF or offset + size > len(data):
        return None
    directory, members, at = data[offset : offset + size], {}, 0
    while at + _ENTRY.size <= size:
        magic, method, member_size, name_size, extras, comment, header = _ENTRY.unpack_from(directory, at)
        name = directory[at + _ENTRY.size : at + _ENTRY.size + name_size]
        if magic != b"PK\x01\x02" or _ZIP64 in (member_size, header) or not name.isascii():
            return None
        members[name.decode()] = _Member(method, member_size, header)
        at += _ENTRY.size + name_size + extras + comment
    return members if at == size and len(members) == count else None
