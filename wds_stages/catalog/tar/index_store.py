"""Finds a shard's index, tells whether it still serves, and builds it when it does not."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import numpy as np

from ...core.file_slice import read_at
from ...core.limits import limit
from ...storage import arrayfile
from ...storage.files import cache_home, digest, locked
from ...storage.local import alike, edge_sum, stamp_of
from ...storage.remote import RemoteFile, file_system, located, retrying
from ...storage.shard import Shard
from ...storage.shard_cache import discard_copy, open_copy
from ...storage.urls import INDEX_SUFFIX
from ..columns import Column, has_column
from .index import ShardIndex, scan
from .measuring import Effort, add_column

T = TypeVar("T")
Found: TypeAlias = tuple[Path, ShardIndex]
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_SLOWEST_UPLOAD = 1 << 20  # bytes a second


@dataclass(frozen=True)
class IndexStore:
    index_dir: Path | None
    options: Mapping[str, Any]
    cache: bool = False

    @classmethod
    def at(
        cls, index_dir: str | os.PathLike[str] | None, options: Mapping[str, Any] | None = None, cache: bool = False
    ) -> IndexStore:
        """From a user's `index_dir`, `storage_options` and `cache`."""
        return cls(None if index_dir is None else Path(index_dir).expanduser().absolute(), dict(options or {}), cache)

    def find(self, shard: Shard, stamp: Any, columns: Sequence[Column]) -> Found | None:
        """An index of this shard as it is now, that has these columns."""
        fresh = self._fresh(shard, stamp)
        return next((found for found in fresh if has_ready(found[1], columns, stamp["version"])), None)

    def build(
        self, shard: Shard, stamp: Any, columns: Sequence[Column], effort: Effort, *, wait: bool = True
    ) -> Found | None:
        """Makes or extends the index. Without `wait`, gives None if another process is at it."""
        kept, version = [column for column in columns if column.id is not None], stamp["version"]
        targets = self._targets(shard)
        with contextlib.ExitStack() as stack:
            if not _at_first(targets, lambda path: stack.enter_context(locked(path, wait=wait)))[1]:
                return None
            found = self.find(shard, stamp, kept)
            # The fullest, or the columns that one has gained over a read-only index would be lost.
            known = found or max(self._fresh(shard, stamp), key=lambda at: len(at[1].meta["columns"]), default=None)
            index = known[1] if known else self._borrowed(shard, stamp)
            copy_stamp = stamp if index is None else index.meta["stamp"]
            opened = functools.cache(lambda: self._open(shard, stamp, copy_stamp, stack))

            def add(index: ShardIndex, wanted: Sequence[Column]) -> ShardIndex:
                for column in wanted:
                    if not has_column(index, column):
                        add_column(index, column, opened()[0].fileno(), shard.url, effort)
                return index

            def is_unchanged(index: ShardIndex, wanted: Sequence[Column]) -> bool:
                if not (ids := {column.id for column in wanted if not index.vouches_for(column.id, version)}):
                    return True
                index.note_checked(ids, version)
                return index.matches_for(ids, partial(read_at, opened()[0].fileno()))

            if found is None:
                # What is kept is checked first, so that nothing is computed for an index that is out of date.
                held = [column for column in kept if index is not None and has_column(index, column)]
                if index is None or not (is_unchanged(index, held) and is_unchanged(add(index, kept), kept)):
                    index = add(_scanned(shard, stamp, *opened(), index), kept)
                found = _at_first(targets, index.save)[0], index
            add(found[1], [column for column in columns if column.id is None])  # these are for this run alone
            return found

    def refute(self, shard: Shard, path: Path, index: ShardIndex) -> None:
        """Notes that a reader found other bytes than this index promised, so that the next start scans."""
        refuted = ShardIndex(index.meta | {"stamp": index.meta["stamp"] | {"refuted": True}}, index.arrays)
        with contextlib.suppress(OSError):
            _at_first([place for place in (path, self._places(shard)[-1]) if _writable(place.parent)], refuted.save)

    def _fresh(self, shard: Shard, stamp: Any) -> Iterator[Found]:
        """The indexes made for this very file or, failing those, for one that it is a copy of."""
        others, exact = [], False
        for path, index in _loaded(self._places(shard)):
            if index.meta["stamp"] == stamp:
                exact = True
                yield path, index
            else:
                others.append((path, index))
        if not exact and shard.path is not None and not _any_refuted(others):
            yield from (found for found in others if serves(found[1], shard, stamp))

    def _borrowed(self, shard: Shard, stamp: Any) -> ShardIndex | None:
        """The index that lies beside a remote shard, or one that we keep for the place that a shard was copied from."""
        if _any_refuted(earlier := list(_loaded(self._places(shard)))):
            return None
        if shard.remote is None:
            kept = _loaded(self._by_name.get(_short_name(shard), [])) if shard.path else ()
            return next((index for _, index in kept if serves(index, shard, stamp)), None)
        address, mark, query = shard.url.partition("?") if shard.url.startswith("http") else (shard.url, "", "")
        if not shard.name.endswith(query):
            return None  # a signature is for one file
        try:
            data = RemoteFile(address + INDEX_SUFFIX + mark + query, self.options).whole()
            index = ShardIndex.checked(*arrayfile.parse(data))
        except ValueError:  # missing, unreadable or damaged
            return None
        if not serves(index, shard, stamp):
            return None
        # Nothing but a download can check a remote shard, so only one that was replaced under its index gets that.
        replaced = not index.vouches_for(None, stamp["version"]) and (
            any(other.fingerprint == index.fingerprint for _, other in earlier) or _is_newer(shard, stamp["size"])
        )
        index.meta |= {"stamp": stamp, "checked": {"version": stamp["version"], "columns": []} if replaced else {}}
        return index

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The indexes in `index_dir` and the cache for each name that a shard may have."""
        found: dict[str, list[Path]] = {}
        for folder in filter(None, (self.index_dir, cache_home() / "indexes")):
            for path in folder.glob(f"*{INDEX_SUFFIX}"):
                found.setdefault(path.name.rpartition("-")[0], []).append(path)
        return found

    def _open(self, shard: Shard, stamp: Any, copy_stamp: Any, stack: contextlib.ExitStack) -> tuple[BinaryIO, bool]:
        """The unpacked tar as a local file, and whether the shard's own bytes are those."""
        if shard.is_plain_file():
            file: BinaryIO = stack.enter_context(open(str(shard.path), "rb", 2048))  # noqa: SIM115
            if not alike(stamp, stamp_of(file.fileno())):
                raise shard.changed()
            return file, True
        file = stack.enter_context(open_copy(shard, copy_stamp))
        size = os.fstat(file.fileno()).st_size
        plain = bool(shard.remote and shard.remote.status.size == size)
        if plain and shard.has_ranges:
            stack.callback(discard_copy, shard, copy_stamp)  # epochs read such a shard by ranges
        return file, plain

    def _places(self, shard: Shard) -> list[Path]:
        """Where an index may lie, in order of preference."""
        name = f"{_short_name(shard)}-{digest(shard.identity)}{INDEX_SUFFIX}"
        places = [] if self.index_dir is None else [self.index_dir / name]
        if shard.path is not None:
            places.append(Path(os.path.abspath(shard.path) + INDEX_SUFFIX))
        return [*places, cache_home() / "indexes" / name]

    def _targets(self, shard: Shard) -> list[Path]:
        """Where it may be written."""
        places = self._places(shard)[: 1 if self.index_dir else None]
        first = next((at for at, path in enumerate(places) if _writable(path.parent)), None)
        if first is None:
            raise PermissionError(
                f"cannot write the index of {shard.name} to {places[-1].parent}; pass another index_dir"
            )
        return places[first:]


def _short_name(shard: Shard) -> str:
    name = shard.name.partition("?")[0] if shard.url.startswith("http") else shard.name
    return re.sub(r"[^\w.-]", "_", name.rpartition("/")[2], flags=re.ASCII)[-80:]


def _writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # The mode counts too, since root may write to a folder that its owner made read-only.
        return bool(os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222)
    return False


def _at_first(paths: Sequence[Path], write: Callable[[Path], T]) -> tuple[Path, T]:
    """Writes at the first of these places that has room, or raises why the first had none."""
    errors: list[OSError] = []
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return path, write(path)
        except OSError as error:
            errors.append(error)
    raise errors[0] if errors else PermissionError("there is nowhere to write an index")


def _loaded(paths: Iterable[Path]) -> Iterator[Found]:
    for path in paths:
        try:
            index = ShardIndex.checked(*arrayfile.load(path))
        except (OSError, ValueError):
            continue
        # Damage may be a limit that the user has since raised.
        if not index.meta["damage"] or index.meta.get("limits") == _limits():
            yield path, index


def _any_refuted(indexes: Iterable[Found]) -> bool:
    return any("refuted" in index.meta["stamp"] for _, index in indexes)


def has_ready(index: ShardIndex, columns: Sequence[Column], version: str) -> bool:
    """Whether the index has these columns for this version of its shard."""
    return all(has_column(index, column) and index.vouches_for(column.id, version) for column in columns)


def _is_newer(shard: Shard, size: int) -> bool:
    """Whether a shard in a bucket was stored later than its index, by more than its own upload could have taken."""
    url = located(shard.url)
    if url.partition(":")[0] not in _BUCKETS:
        return False
    system = file_system(url, shard.options)
    own, indexed = (retrying(url, partial(system.modified, each), seen=True) for each in (url, url + INDEX_SUFFIX))
    return bool((own - indexed).total_seconds() > 1 + size / _SLOWEST_UPLOAD)


def _scanned(shard: Shard, stamp: Any, file: BinaryIO, plain: bool, outdated: ShardIndex | None) -> ShardIndex:
    index = scan(file, shard.name)
    if outdated is not None and index.fingerprint == outdated.fingerprint.partition("+")[0]:
        # The middle of a large member has changed, which counts and manifests must be able to tell too.
        index.meta["fingerprint"] += f"+{digest(stamp)}"
    index.meta |= {"stamp": stamp, "plain": plain, "limits": _limits(), "tar_bytes": os.fstat(file.fileno()).st_size}
    return index


def _limits() -> list[int]:
    return [limit("member_bytes"), limit("header_bytes"), limit("padding_bytes")]


# A shard of up to this size is compared in every member. In a larger one, that would be a scan again.
_SMALL_BYTES, _SPOTS = 1 << 20, 16


def serves(index: ShardIndex, shard: Shard, stamp: dict[str, object]) -> bool:
    """It does if the size, both ends and, on a local disk, a spread of members agree. Readers check the rest."""
    made_for, size = index.meta["stamp"], stamp["size"]
    if index.meta["damage"] or "refuted" in made_for or not isinstance(size, int) or made_for.get("size") != size:
        return False
    if shard.remote:
        return not shard.has_ranges or made_for.get("edges") == edge_sum(shard.remote.read, size)
    if made_for.get("edges") != stamp.get("edges"):
        return False
    if not index.meta["plain"]:
        return True  # a compressed file ends in a checksum of all that it holds
    if index.meta.get("checked", {}).get("version") == stamp["version"]:
        return True  # it has been compared before
    count = len(index.arrays["offsets"])
    spots = np.arange(count) if size <= _SMALL_BYTES else np.linspace(0, count, _SPOTS + 2, dtype=int)[1:-1][:count]
    with shard.open_file(1) as file:
        return index.matches(spots, partial(os.pread, file.fileno()))
