"""Files on a disk, which may be a network's: how to tell that one has changed, and what to do when it goes stale."""

from __future__ import annotations

import errno
import io
import os
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.errors import OutageError, ShardError

T = TypeVar("T")

_EDGE = 1 << 14
_PAUSES = (0, 0.1, 0.5)
# What NFS and FUSE mounts answer for a handle that the server has forgotten, or while it is away.
_PASSING = (errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT)


def file_version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


def edge_sum(read: Callable[[int, int], bytes], size: int) -> int:
    """A checksum of a file's two ends, which tells most files of one size apart."""
    return zlib.crc32(read(0, min(size, _EDGE)) + read(max(0, size - _EDGE), size))


def stamp_of(handle: int) -> dict[str, Any]:
    status = os.fstat(handle)
    edges = edge_sum(lambda start, stop: os.pread(handle, stop - start, start), status.st_size)
    return {"size": status.st_size, "version": file_version(status), "edges": edges}


def alike(stamp: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two stamps differ at most as those of a file and its copy do."""
    return "edges" in stamp and stamp | {"version": None} == other | {"version": None}


def renewing(name: str, attempt: Callable[[], T], forget: Callable[[], object] = lambda: None) -> T:
    """Repeats an attempt that met a stale handle. It must open the file afresh, once `forget` has been called."""
    for seconds in _PAUSES:
        if seconds:
            time.sleep(seconds)
        try:
            return attempt()
        except (OSError, OutageError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if not isinstance(cause, OSError) or cause.errno not in _PASSING:
                raise
            last = cause
            forget()
    raise OutageError(f"shard {name} could not be read ({last.strerror}); check its disk or its mount") from last


class LocalFile(io.FileIO):
    """A shard whose reading goes on from a fresh handle when the old one is stale."""

    def __init__(self, path: str, name: str) -> None:
        self._path, self._shard, self._stale = path, name, False
        self.stamp: dict[str, Any] | None = None  # once `watch` is called
        try:
            renewing(name, lambda: io.FileIO.__init__(self, path))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # which no handler may take for a bad shard
                raise OutageError(f"shard {name} cannot be opened ({error.strerror}); raise `ulimit -n`") from error
            raise ShardError(f"shard {name} cannot be opened ({error.strerror}); check the path") from error

    def watch(self) -> None:
        if self.seekable():  # it may be a named pipe
            self.stamp = self._renewed(lambda: stamp_of(self.fileno()))

    def check(self) -> None:
        """Raises if the file has been rewritten, rather than touched, since `watch`."""
        self._renewed(self._compare)

    def readinto(self, buffer: Any) -> int | None:
        return self._renewed(lambda: io.FileIO.readinto(self, buffer))

    def _compare(self) -> None:
        handle, stamp = self.fileno(), self.stamp
        if stamp and file_version(os.fstat(handle)) != stamp["version"] and not alike(stamp, stamp_of(handle)):
            raise self._changed()

    def _changed(self) -> ShardError:
        return ShardError(f"shard {self._shard} changed while it was read; write new data under new names")

    def _renewed(self, call: Callable[[], T]) -> T:
        def attempt() -> T:
            if self._stale:
                try:
                    with io.FileIO(self._path) as fresh:
                        fresh.seek(self.tell())
                        os.dup2(fresh.fileno(), self.fileno(), inheritable=False)
                except FileNotFoundError:
                    raise self._changed() from None
                self._compare()
                self._stale = False
            return call()

        return renewing(self._shard, attempt, lambda: setattr(self, "_stale", True))
