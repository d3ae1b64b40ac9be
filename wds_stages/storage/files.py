"""Files that several processes share: written whole or not at all, and made by one process at a time."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def digest(*parts: object) -> str:
    """A short name for these values, safe in a path."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=10).hexdigest()


def cache_home() -> Path:
    return _cache_home(*map(os.environ.get, ("WDS_STAGES_CACHE", "XDG_CACHE_HOME", "HOME")))


@functools.lru_cache(16)
def _cache_home(chosen: str | None, caches: str | None, home: str | None) -> Path:
    if chosen:
        return Path(chosen).expanduser()
    return Path(caches or Path(home or Path.home()) / ".cache") / "wds-stages"


def hidden_beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the file and the fix to a failed write, which names neither."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(path)):
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}; free space, or write elsewhere") from None


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is complete."""
    partial = hidden_beside(path, f"{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming(path), open(partial, "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Holds the right to make `path`; gives False if another has it and `wait` is off.

    The kernel frees the lock of a killed process. The lock file is removed after use, so that shard folders
    stay clean. Where the file system has no locks, all go ahead: that repeats work, but stays correct.
    """
    lock = hidden_beside(path, "lock")
    while True:
        with naming(lock):
            handle = os.open(lock, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                break
            except OSError:
                pass
            if not os.fstat(handle).st_nlink:
                continue  # its holder removed this file while we waited
            try:
                yield True
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()
                    # Explicit, since a child forked meanwhile shares the handle and would keep the lock.
                    fcntl.flock(handle, fcntl.LOCK_UN)
            return
        finally:
            os.close(handle)
    yield False
