"""A local or remote file as Parquet's reader wants it, fetched in few requests."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from ..core.file_slice import read_at
from .remote import RemoteFile
from .urls import local_path

# Fetching this much that is not needed takes about as long as another request.
_GAP = 1 << 20


class Ranges:
    """A local file stays open, so that its reader outlives another file being put in its place."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._remote: RemoteFile | None = None
        self._whole: bytes | None = None
        if (path := local_path(url)) is not None:
            self._handle = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._handle)
            self.size = os.fstat(self._handle).st_size
            return
        self._remote = RemoteFile(url, options)
        if not self._remote.status.ranges:
            self._whole = self._remote.whole()
        self.size = int(self._remote.status.size or 0) if self._whole is None else len(self._whole)

    @property
    def has_ranges(self) -> bool:
        return self._whole is None

    def read(self, start: int, stop: int) -> bytes:
        if self._whole is not None:
            return self._whole[start:stop]
        return self._remote.read(start, stop) if self._remote else read_at(self._handle, stop - start, start)

    def opened(self, wanted: Iterable[tuple[int, int]]) -> io.RawIOBase:
        """The file, with these ranges (start, stop) fetched already if it is remote."""
        merged: list[list[int]] = []
        for start, stop in sorted(wanted) if self._remote else ():
            if merged and start - merged[-1][1] <= _GAP:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return _Opened(self, {start: self.read(start, stop) for start, stop in merged})


class _Opened(io.RawIOBase):
    def __init__(self, file: Ranges, held: dict[int, bytes]) -> None:
        self._file, self._held, self._at = file, held, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, stop = self._at, self._file.size if size < 0 else min(self._file.size, self._at + size)
        self._at = stop
        for first, data in self._held.items():
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        return self._file.read(start, stop)
