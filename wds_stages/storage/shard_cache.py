"""Local copies of shards, within a bounded folder: whole ones, unpacked, and the parts fetched under cache=True."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ..core.file_slice import read_at
from ..core.limits import limit
from .files import cache_home, digest, locked, written_whole
from .shard import Shard

_ABANDONED_SECONDS = 3600
_PIECE = 1 << 16
_UNSWEPT = [sys.maxsize]  # the bytes that this process has added since it last made room


def open_copy(shard: Shard, stamp: object) -> BinaryIO:
    """The copy of this state of the shard, made if need be. It stays readable even if it is then evicted."""
    path = _copy_path(shard, stamp)
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path):
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            return open(path, "rb")
        with written_whole(path) as copy, shard.open() as stream:
            shutil.copyfileobj(stream, copy, 1 << 20)
            copy.flush()
            os.fsync(copy.fileno())
            file = open(copy.name, "rb")  # noqa: SIM115
    _evict(path.parent, keep=path)
    return file


def discard_copy(shard: Shard, stamp: object) -> None:
    for suffix in (".tar", ".parts"):
        _copy_path(shard, stamp).with_suffix(suffix).unlink(missing_ok=True)


def copy_through_cache(shard: Shard, stamp: Any, start: int, stop: int, write: Callable[[bytes], object]) -> None:
    """Passes on a range of a remote shard, of which it fetches only the pieces that the cache lacks.

    The cache's file is sparse. After the shard's bytes it has one for each piece, which is 1 once that is there.
    """
    assert shard.remote is not None
    size, path = int(stamp["size"]), _copy_path(shard, stamp).with_suffix(".parts")
    if size > limit("cache_bytes"):
        return shard.remote.copy(start, stop, write)
    path.parent.mkdir(parents=True, exist_ok=True)
    first, count, handle = (
        start // _PIECE,
        -(-stop // _PIECE) - start // _PIECE,
        os.open(path, os.O_RDWR | os.O_CREAT, 0o600),
    )
    try:
        held = os.pread(handle, count, size + first).ljust(count, b"\0")
        for present, run in itertools.groupby(held):
            pieces = len(list(run))
            begin, end = first * _PIECE, min(size, (first + pieces) * _PIECE)
            data = read_at(handle, end - begin, begin) if present else shard.remote.read(begin, end)
            write(data[max(0, start - begin) : stop - begin])
            with contextlib.suppress(OSError):  # a full disk only costs the cache
                if not present and os.pwrite(handle, data, begin) == len(data):
                    os.pwrite(handle, b"\1" * pieces, size + first)
                    _added(len(data), path)
            first += pieces
        os.utime(handle)
    finally:
        os.close(handle)


def _added(count: int, path: Path) -> None:
    """Now and then, makes room."""
    _UNSWEPT[0] += count
    if _UNSWEPT[0] > limit("cache_bytes") // 64:
        _UNSWEPT[0] = 0
        _evict(path.parent, keep=path)


def _copy_path(shard: Shard, stamp: object) -> Path:
    return cache_home() / "shards" / f"{digest(shard.identity, stamp)}.tar"


def _evict(folder: Path, keep: Path) -> None:
    """Removes the copies used longest ago, and what killed processes left half made."""
    files = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if path.suffix in (".tar", ".parts"):
                files.append(
                    (status.st_mtime_ns, status.st_size if path.suffix == ".tar" else 512 * status.st_blocks, path)
                )
            elif path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    excess = sum(size for _, size, _ in files) - limit("cache_bytes")
    for _, size, path in sorted(files):
        if excess > 0 and path != keep:
            path.unlink(missing_ok=True)
            excess -= size
