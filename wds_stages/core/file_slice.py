"""A member's bytes, read only where they are looked at."""

from __future__ import annotations

import io
import os
from typing import Any, BinaryIO, TypeAlias

from .errors import OutageError

# A short slice is likely a header's, so the bytes after it are read too.
_SHORT, _WINDOW = 512, 2048


class FileSlice:
    """Part of an open file, sliced as bytes are. For bytes that lie elsewhere, override `fetch`."""

    def __init__(self, handle: int, offset: int, size: int) -> None:
        self._handle, self._offset, self._size = handle, offset, size
        self._start, self._held = 0, b""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        if start < self._start or stop > self._start + len(self._held):
            if stop <= start:
                return b""
            end = min(start + _WINDOW, self._size) if stop - start <= _SHORT else stop
            self._start, self._held = start, self.fetch(start, end)
        return self._held[start - self._start : stop - self._start]

    def fetch(self, start: int, stop: int) -> bytes:
        """Every read goes through here."""
        return read_at(self._handle, stop - start, self._offset + start)


Encoded: TypeAlias = bytes | FileSlice


def read_at(handle: int, size: int, offset: int) -> bytes:
    """os.pread, which stops at 2 GiB, made whole."""
    try:
        data = os.pread(handle, size, offset)
        while len(data) < size and (more := os.pread(handle, size - len(data), offset + len(data))):
            data += more
    except OSError as error:  # which a probe would take for a damaged sample
        raise OutageError(f"a shard could not be read ({error.strerror}); check its disk or its mount") from error
    return data


def as_file(data: Encoded) -> BinaryIO:
    return io.BufferedReader(_SliceFile(data)) if isinstance(data, FileSlice) else io.BytesIO(data)


class _SliceFile(io.RawIOBase):
    def __init__(self, span: FileSlice) -> None:
        self._span, self._at = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self._span))[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._span[self._at : self._at + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
