"""Finds a shard's index, and builds it when it is missing, stale or damaged."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..core.limits import limit
from ..storage import arrayfile
from ..storage.files import cache_home, digest, locked
from ..storage.remote import RemoteFile
from ..storage.shard import Shard, edge_sum, file_version
from ..storage.shard_cache import discard_copy, open_copy
from ..storage.urls import INDEX_SUFFIX
from .columns import Column, add_column, has_column
from .index import ShardIndex, scan


@dataclass(frozen=True)
class IndexStore:
    index_dir: Path | None
    options: Mapping[str, Any]

    @classmethod
    def at(cls, index_dir: str | os.PathLike[str] | None, options: Mapping[str, Any] | None = None) -> IndexStore:
        """From a user's `index_dir` and `storage_options`."""
        return cls(None if index_dir is None else Path(index_dir).expanduser().absolute(), dict(options or {}))

    def find(self, shard: Shard, stamp: Any, columns: Sequence[Column]) -> tuple[Path, ShardIndex] | None:
        """An index of this state of the shard that has these columns."""
        return _first_fresh(self._places(shard), stamp, columns)

    def build(
        self, shard: Shard, stamp: Any, columns: Sequence[Column], *, wait: bool = True
    ) -> tuple[Path, ShardIndex] | None:
        """Makes or extends the index. Without `wait`, gives None if another process is at it."""
        kept = [column for column in columns if column.column is not None]
        target = self._target(shard)
        with locked(target, wait=wait) as mine, contextlib.ExitStack() as stack:
            if not mine:
                return None
            opened = functools.cache(lambda: self._open(shard, stamp, stack))

            def add(index: ShardIndex, wanted: Sequence[Column]) -> None:
                for column in _lacking(index, wanted):
                    add_column(index, column, opened()[0].fileno(), shard.url)

            found = self.find(shard, stamp, kept)
            if found is None:
                # The target comes first, or the columns that it has gained over a read-only index would be lost.
                base = _first_fresh([target, *self._places(shard)], stamp, ())
                index = base[1] if base else self._uploaded(shard, stamp)
                if index is None:
                    index = _scanned(shard, stamp, *opened())
                add(index, kept)
                index.save(target)
                found = target, index
            add(found[1], columns)  # the rest are for this run alone
            return found

    def _open(self, shard: Shard, stamp: Any, stack: contextlib.ExitStack) -> tuple[BinaryIO, bool]:
        """The unpacked tar as a local file, and whether the shard's own bytes are those."""
        if shard.is_plain_file():
            file: BinaryIO = stack.enter_context(shard.open_file(2048))
            if file_version(os.fstat(file.fileno())) != stamp["version"]:
                raise shard.changed()
            return file, True
        file = stack.enter_context(open_copy(shard, stamp))
        size = os.fstat(file.fileno()).st_size
        plain = bool(shard.remote and shard.remote.status.size == size)
        if plain and shard.has_ranges:
            stack.callback(discard_copy, shard, stamp)  # epochs read such a shard by ranges
        return file, plain

    def _uploaded(self, shard: Shard, stamp: Any) -> ShardIndex | None:
        """The index that lies beside a remote shard, if it is this shard's."""
        if shard.remote is None or shard.name != shard.url:
            return None
        if self.find(shard, stamp | {"refuted": True}, ()):
            return None  # a reader found that the shard does not match it
        try:
            data = b"".join(RemoteFile(shard.url + INDEX_SUFFIX, self.options).blocks())
            index = ShardIndex.checked(*arrayfile.parse(data))
        except ValueError:  # missing, unreadable or damaged
            return None
        made_for, (size, _, ranges) = index.meta["stamp"], shard.remote.status
        if index.meta["damage"] or size is None or made_for.get("size") != size:
            return None
        if ranges and made_for.get("edges") != edge_sum(shard.remote.read, size):
            return None
        index.meta["stamp"] = stamp
        return index

    def _places(self, shard: Shard) -> list[Path]:
        """Where an index may lie, in order of preference."""
        name = re.sub(r"[^\w.-]", "_", shard.name.rpartition("/")[2], flags=re.ASCII)[-80:]
        name = f"{name}-{digest(shard.identity)}{INDEX_SUFFIX}"
        places = [] if self.index_dir is None else [self.index_dir / name]
        if shard.path is not None:
            places.append(Path(os.path.abspath(shard.path) + INDEX_SUFFIX))
        return [*places, cache_home() / "indexes" / name]

    def _target(self, shard: Shard) -> Path:
        places = self._places(shard)
        for path in places[:1] if self.index_dir else places:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                # The mode counts too, since root may write to a folder that its owner made read-only.
                if os.access(path.parent, os.W_OK) and path.parent.stat().st_mode & 0o222:
                    return path
        raise PermissionError(f"cannot write the index of {shard.name} to {path.parent}; pass another index_dir")


def _first_fresh(paths: Sequence[Path], stamp: Any, columns: Sequence[Column]) -> tuple[Path, ShardIndex] | None:
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            index = ShardIndex.checked(*arrayfile.load(path))
            # Damage may be a limit that the user has since raised.
            same_limits = not index.meta["damage"] or index.meta.get("limits") == _limits()
            if index.meta["stamp"] == stamp and same_limits and not _lacking(index, columns):
                return path, index
    return None


def _lacking(index: ShardIndex, columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if not has_column(index, column)]


def _scanned(shard: Shard, stamp: Any, file: BinaryIO, plain: bool) -> ShardIndex:
    index = scan(file, shard.name)
    index.meta |= {"stamp": stamp, "plain": plain, "limits": _limits(), "tar_bytes": os.fstat(file.fileno()).st_size}
    return index


def _limits() -> list[int]:
    return [limit("member_bytes"), limit("header_bytes"), limit("padding_bytes")]
