"""Which sample and field a file in a tar belongs to."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Mapping
from typing import BinaryIO, TypeAlias
from zlib import adler32

from ..core.errors import ShardError
from ..core.limits import limit, past
from .swap import NOTICE

BLOCK = 512
_ZEROS = bytes(BLOCK)
_PIECE = 64 << 20
_FILES, _HARD_LINK, _SYMLINK = b"0\x007", ord("1"), ord("2")
_EXTENDED, _NO_DATA = b"xXLKg", b"123456"
_PAX = ord("x")
_LINK_HOPS = 16

# name, offset of the data, size, header checksum, the data (None when skipped), a link's target (else None)
Member: TypeAlias = tuple[str, int, int, int, bytes | None, str | None]


class DamageError(ShardError):
    """The bytes are not a whole tar. `member` is the name at which they stop, where that can be told."""

    member: str | None = None


def header_sum(block: bytes) -> int | None:
    """A header's checksum, or None if the block does not match it."""
    try:
        stated = int(block[148:156].rstrip(b"\0 "), 8)
    except ValueError:
        return None
    # Adler-32 starts with the sum of the bytes, modulo 65521, and is far faster than sum().
    actual = adler32(block, 256) - adler32(block[148:156], 0) & 0xFFFF
    if actual == stated:
        return stated
    fields = block[:148] + block[156:]
    unsigned = 256 + sum(fields)
    return stated if stated in (unsigned, unsigned - 256 * sum(byte > 127 for byte in fields)) else None


def walk(stream: BinaryIO, shard: str, *, file_size: int | None = None) -> Iterator[Member]:
    """The files and links of a tar. Given `file_size`, it starts where the stream stands, and seeks past data."""
    most, most_header, most_padding = limit("member_bytes"), limit("header_bytes"), limit("padding_bytes")
    read, offset, zeros = stream.read, 0 if file_size is None else stream.tell(), 0
    extra: dict[bytes, bytes] = {}
    while True:
        block = read(BLOCK)
        mark = header_sum(block) if len(block) == BLOCK else None
        if mark is None:
            if block != _ZEROS[: len(block)] or extra or offset + len(block) < BLOCK:
                raise _bad_header(block, offset, shard, extra)
            if not block:
                return
            offset += len(block)
            zeros += len(block)
            if zeros > most_padding:
                raise _unfinished(shard, offset - zeros)
            continue
        offset, zeros = offset + BLOCK, 0
        kind = block[156]
        try:
            size = int(block[124:135], 8) if block[135] in b"\0 " else -1
        except ValueError:
            size = -1
        if size < 0:
            size = _odd_size(block[124:136], offset, shard)
        if kind in _EXTENDED:
            if size + (sum(map(len, extra.values())) if extra else 0) > most_header:
                raise DamageError(f"shard {shard} has a header of {size:,} bytes, {past('header_bytes')}")
            body = read(size + -size % BLOCK)
            if len(body) < size + -size % BLOCK:
                raise _cut(shard, offset + len(body), None)
            if kind == _PAX and body[2:9] == b" mtime=" and body[:2] == b"%d" % size:
                extra[b""] = b""  # only a time, which wds.TarWriter gives every member
            else:
                _extend(extra, kind, body[:size], offset, shard)
            offset += len(body)
            continue
        name, link = _name(block, extra), None
        if b"size" in extra:
            size = _odd_size(extra[b"size"], offset, shard, 10)
        if kind in _NO_DATA:
            size = 0
            if kind in (_HARD_LINK, _SYMLINK):
                target = _text(extra.get(b"linkpath") or block[157:257])
                link = target if kind == _HARD_LINK else posixpath.join(posixpath.dirname(name), target)
        elif kind == ord("S") or (len(extra) > 1 and any(key.startswith(b"GNU.sparse") for key in extra)):
            raise DamageError(f"shard {shard} stores {name} as a sparse file; pack it again without --sparse")
        if size > most:
            raise DamageError(f"shard {shard} has a member, {name}, of {size:,} bytes, {past('member_bytes')}")
        data, padding = None, -size % BLOCK
        if file_size is None:
            data = read(size) if size <= _PIECE else _in_pieces(stream, size)
            end = offset + len(data) + len(read(padding))
        else:
            end = min(file_size, stream.seek(size + padding, 1))
        if end < offset + size + padding:
            raise _cut(shard, end, name)
        if link is not None or (kind in _FILES and name[-1:] != "/"):
            yield name, offset, size, mark, data, link
        offset = end
        if extra:
            extra = {}


def follow(link: Member, members: Mapping[str, Member], shard: str) -> Member:
    """The file that a link stands for. `members` are by normalised name."""
    member: Member | None = link
    for _ in range(_LINK_HOPS):
        if member is None or member[5] is None:
            break
        member = members.get(posixpath.normpath(member[5]))
    if member is None or member[5] is not None:
        raise DamageError(
            f"shard {shard} has a link, {link[0]}, to {link[5]}, which is no file in the shard; "
            "pack it again with `tar --dereference`"
        )
    return member


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _name(block: bytes, extra: Mapping[bytes, bytes]) -> str:
    if extra and extra.get(b"path"):
        return _text(extra[b"path"])
    name = _text(block[:100])
    return f"{_text(block[345:500])}/{name}" if block[345] and block[257:263] == b"ustar\0" else name


def _odd_size(field: bytes, offset: int, shard: str, base: int = 8) -> int:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:], "big")
    try:
        size = int(field.partition(b"\0")[0].strip() or b"0", base)
    except ValueError:
        size = -1
    if size < 0:
        raise _damaged(shard, offset - BLOCK)
    return size


def _extend(extra: dict[bytes, bytes], kind: int, body: bytes, offset: int, shard: str) -> None:
    """Notes what a GNU long-name or pax record says of the member that follows."""
    if kind == ord("g"):
        return
    extra[b""] = b""  # so that a tar which stops here is known to be cut
    if kind in b"LK":
        extra[b"path" if kind == ord("L") else b"linkpath"] = body
        return
    start = 0
    while start < len(body) and body[start]:
        digits = body[start : start + 12].partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits) + 1:
            raise _damaged(shard, offset + start)
        key, _, value = body[start + len(digits) + 1 : start + int(digits) - 1].partition(b"=")
        extra[key] = value
        start += int(digits)


def _in_pieces(stream: BinaryIO, size: int) -> bytes:
    """Reads a large member without trusting its header for how much memory to take."""
    pieces = []
    while size and (piece := stream.read(min(size, _PIECE))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _cut(shard: str, end: int, name: str | None) -> DamageError:
    inside = "a header" if name is None else name
    error = DamageError(f"shard {shard} is cut short at byte {end:,}, inside {inside}; download or write it again")
    error.member = name
    return error


def _unfinished(shard: str, start: int) -> DamageError:
    return DamageError(
        f"shard {shard} holds zeros from byte {start:,}, as a download that did not finish does; download or "
        f"write it again. As padding, they are {past('padding_bytes')}"
    )


def _damaged(shard: str, offset: int) -> DamageError:
    return DamageError(f"shard {shard} is damaged: byte {offset:,} starts no tar header; download or write it again")


def _bad_header(block: bytes, offset: int, shard: str, extra: Mapping[bytes, bytes]) -> DamageError:
    if offset == 0 and block[257:262] != b"ustar":
        return DamageError(f"shard {shard} is not a tar file: {_what_it_is(block)}")
    if len(block) == BLOCK:
        return _damaged(shard, offset)
    known = b"path" in extra or len(block) > 345 or (len(block) > 100 and block[-1:] == b"\0" and not extra)
    return _cut(shard, offset + len(block), _name(block.ljust(BLOCK, b"\0"), extra) if known else None)


def _what_it_is(head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "it is empty (0 bytes); download or write it again"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the data with `git lfs pull`"
    if head.startswith(NOTICE):
        return "a write was stopped as it replaced these shards; run `wds-stages write --finish PATTERN` where it ran"
    if text.startswith((b"<", b"{")):
        return "it is a web page (HTML) or a server's error message; check your access, and download it again"
    if head.startswith(b"PK\x03\x04"):
        return "it is a zip file; unpack it and run `wds-stages write` on the folder"
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        return 'it is compressed with zstd; read it as "pipe:zstd -dc FILE"'
    return f"it begins with {head[:16]!r}, or is cut short; check the path, or download it again"


_LITTER = frozenset({"Thumbs.db", "desktop.ini", "Desktop.ini"})
_NOTES = frozenset({"README", "LICENSE", "LICENCE", "COPYING", "NOTICE"})


def split_name(name: str) -> tuple[str, str] | None:
    """The key (up to the base name's first dot) and the field; None for a file that is no sample's."""
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    if not stem or not field or base in _LITTER:
        return None
    if "__" in name:
        top = name.removeprefix("./").partition("/")[0]
        # A field such as __key__ would overwrite the sample's own.
        if (top[:2] == top[-2:] == "__") or top == "__MACOSX" or field[:2] == field[-2:] == "__":
            return None
    return folder + slash + stem, field.lower()


def is_note(key: str, fields: Collection[str]) -> bool:
    """Whether these files are a README.md or the like, rather than a sample."""
    return key.rpartition("/")[2] in _NOTES and all(f in ("md", "txt", "rst") or f[:2] == "__" for f in fields)


def may_belong(key: str, cut_member: str | None) -> bool:
    """Whether the member at which a shard is cut may be a field of the sample before it."""
    return cut_member is None or (split_name(cut_member) or (key,))[0] == key
