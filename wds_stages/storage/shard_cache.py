"""Local, unpacked copies of shards that cannot be read at an offset, within a bounded folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import BinaryIO

from ..core.limits import limit
from .files import cache_home, digest, locked, written_whole
from .shard import Shard

_ABANDONED_SECONDS = 3600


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
    _copy_path(shard, stamp).unlink(missing_ok=True)


def _copy_path(shard: Shard, stamp: object) -> Path:
    return cache_home() / "shards" / f"{digest(shard.identity, stamp)}.tar"


def _evict(folder: Path, keep: Path) -> None:
    """Removes the copies used longest ago, and what killed processes left half made."""
    files = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if path.suffix == ".tar":
                files.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    excess = sum(size for _, size, _ in files) - limit("cache_bytes")
    for _, size, path in sorted(files):
        if excess > 0 and path != keep:
            path.unlink(missing_ok=True)
            excess -= size
