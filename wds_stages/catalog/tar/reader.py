"""Reads samples by number from indexed shards, and watches those for changes."""

from __future__ import annotations

import math
import os
import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, ClassVar

import numpy as np

from ...core.errors import OutageError, ShardError
from ...core.file_slice import read_at
from ...core.naming import sample_name
from ...core.shape import Array
from ...media.kinds import BY_ENDING, extension
from ...storage import arrayfile
from ...storage.local import alike, file_version, renewing, stamp_of
from ...storage.shard import Shard
from ...storage.shard_cache import copy_through_cache, discard_copy, open_copy
from ...storage.tar import BLOCK, header_sum
from ..columns import Column, has_column
from .index import ShardIndex, member_sum
from .index_store import IndexStore
from .indexing import Entry
from .member import Member
from .shard_list import ShardList

_LEAST_OPEN = 4
_HEAD, _KEPT_IN_PARTS = 16 << 10, 16  # the bytes that are first read of a recording, and the recordings of a shard
_ONE_READ = 1 << 30  # os.pread stops at 2 GiB


def load_index(entry: Entry) -> ShardIndex:
    """The index that this entry was made from."""
    shard = Shard(entry.url, entry.options)
    try:
        index = ShardIndex(*renewing(shard.name, lambda: arrayfile.load(entry.index_path, verify=False)))
    except OutageError:
        raise
    except (OSError, ValueError) as error:
        raise ShardError(f"the index of shard {shard.name} is gone ({error}); start the run again") from None
    # Another run may have indexed the same bytes again, at another time.
    again = bool(entry.fingerprint) and index.fingerprint == entry.fingerprint
    if index.meta["stamp"] != entry.stamp and not (again and alike(index.meta["stamp"], entry.stamp)):
        raise shard.changed()
    return index


def copy_range(entry: Entry, start: int, stop: int, write: Callable[[bytes], object]) -> None:
    """Passes on some bytes of a plain shard, which no check has yet seen. Several threads may do so at once."""
    shard = Shard(entry.url, entry.options, entry.stamp["version"])
    if shard.remote is not None:
        return (
            copy_through_cache(shard, entry.stamp, start, stop, write)
            if entry.cache
            else shard.remote.copy(start, stop, write)
        )

    def attempt() -> bytes:
        with shard.open_file(1) as file:
            return read_at(file.fileno(), stop - start, start)

    write(renewing(shard.name, attempt))


def fetch_range(entry: Entry, start: int, stop: int) -> bytes:
    pieces: list[bytes] = []
    copy_range(entry, start, stop, pieces.append)
    return b"".join(pieces)


def unchecked(entry: Entry, columns: Sequence[Column]) -> tuple[int, ...]:
    """The places of those columns that the index keeps, but has not checked against the shard as it is now."""
    try:
        index = load_index(entry)
    except OutageError:
        raise
    except ShardError:  # another rank has made it again
        return tuple(at for at, column in enumerate(columns) if column.id is not None)
    doubtful = (has_column(index, each) and not index.vouches_for(each.id, entry.version) for each in columns)
    return tuple(at for at, is_so in enumerate(doubtful) if is_so)


class OpenShard:
    """A local file that still has the time it was indexed with is trusted. Any other bytes are checked, member by
    member, against the index's marks and sums."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.shard = entry, Shard(entry.url, entry.options, entry.stamp["version"])
        self.index = index = load_index(entry)
        self._file: BinaryIO | None = None
        self._in_parts: dict[int, dict[str, Any]] = {}
        self._in_place = entry.plain and self.shard.path is not None
        self._version, self._trusted, self._refuted = entry.stamp["version"], self._in_place, False
        # Indexing a memoryview is several times faster than indexing an array.
        self._views = [index.arrays[n].data for n in ("keys", "key_bounds", "bounds", "fields", "offsets", "sizes")]
        self._marks, self._sums = index.arrays["marks"].data, getattr(index.arrays.get("sums"), "data", None)

    def read(
        self, positions: Sequence[int], only: Collection[str] | None = None
    ) -> Sequence[dict[str, Any] | ShardError]:
        """Each sample, or why it cannot be read. From a disk, it has `only` these fields if any are given."""
        if self.entry.by_ranges:
            return [self._fetch(position) for position in positions]

        def attempt() -> list[dict[str, Any] | ShardError]:
            read = read_at if self.index.meta["tar_bytes"] > _ONE_READ else os.pread
            return self.samples(positions, partial(read, self._handle()), 0, only, trusted=self._trusted)

        return renewing(self.shard.name, attempt, self.close)

    def first(self, count: int, most_bytes: int) -> Sequence[dict[str, Any] | ShardError]:
        """Up to so many samples from its start, and at least one. On a server they take one request."""
        starts, stops = self.index.extents(np.arange(min(count, len(self.index))))
        positions = range(max(1, int(np.cumsum(stops - starts).searchsorted(most_bytes))))
        if not self.entry.by_ranges:
            return self.read(positions)
        data = fetch_range(self.entry, start := int(starts[: len(positions)].min()), int(stops[: len(positions)].max()))
        return self.samples(positions, lambda size, offset: data[offset : offset + size], start)

    def _fetch(self, position: int) -> dict[str, Any] | ShardError:
        """One sample, straight from the server."""
        start, stop = (int(side[0]) for side in self.index.extents(np.array([position])))
        data = fetch_range(self.entry, start, stop)
        return self.samples([position], lambda size, offset: data[offset : offset + size], start)[0]

    def samples(
        self,
        positions: Sequence[int],
        read: Callable[[int, int], bytes],
        shift: int = 0,
        only: Collection[str] | None = None,
        *,
        trusted: bool = False,
    ) -> list[dict[str, Any] | ShardError]:
        """`read` takes a size and an offset, at which 0 is the tar's byte `shift`."""
        keys, key_bounds, bounds, fields, offsets, sizes = self._views
        names, url = self.index.meta["fields"], self.shard.name
        samples: list[dict[str, Any] | ShardError] = []
        for position in positions:
            key = str(keys[key_bounds[position] : key_bounds[position + 1]], "utf-8", "surrogateescape")
            sample: dict[str, Any] = {"__key__": key, "__url__": url}
            for member in range(bounds[position], bounds[position + 1]):
                if only is not None and names[fields[member]] not in only:
                    continue
                offset, size = offsets[member] - shift, sizes[member]
                sample[names[fields[member]]] = data = read(size, offset)
                if len(data) != size or not (trusted or self._matches(member, read(BLOCK, offset - BLOCK), data)):
                    samples.append(self._disowned())
                    break
            else:
                samples.append(sample)
        return samples

    def key(self, position: int) -> str:
        return self.index.key(position)

    def in_parts(self, position: int) -> dict[str, Any] | ShardError:
        """A sample whose sound and video are not read until a span of them is decoded. The last few are kept."""
        if (sample := self._in_parts.pop(position, None)) is None:
            sample = {"__key__": self.key(position), "__url__": self.shard.name}
            first = int(self._views[2][position])
            for member, (name, offset, size, mark) in enumerate(self.index.members(position), first):
                plays = (kind := BY_ENDING.get(extension(name))) is not None and "seconds" in kind.units
                data = self.bytes_at(offset - BLOCK, offset + min(size, _HEAD if plays else size))
                # Only a whole member has a checksum.
                whole, header, data = len(data) == BLOCK + size, data[:BLOCK], data[BLOCK:]
                if not (self._matches(member, header, data) if whole else plays and header_sum(header) == mark):
                    return self._disowned()
                sample[name] = data if whole else Member(self, offset, size, data)
        self._in_parts = dict([*self._in_parts.items(), (position, sample)][-_KEPT_IN_PARTS:])
        return dict(sample)

    def bytes_at(self, start: int, stop: int) -> bytes:
        if self.entry.by_ranges:
            return fetch_range(self.entry, start, stop)
        return renewing(self.shard.name, lambda: read_at(self._handle(), stop - start, start), self.close)

    def __reduce__(self) -> Any:
        return OpenShard, (self.entry,)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _handle(self) -> int:
        """The local file to read from, checked to be the one that was indexed."""
        if self._file is None:
            self._file = self.shard.open_file(1) if self._in_place else open_copy(self.shard, self.entry.stamp)
        status = os.fstat(self._file.fileno())
        if self._in_place and (file_version(status) != self._version or not status.st_nlink):
            # It was touched, or a copy took its place; or it is another file now.
            self.close()
            if not os.path.exists(str(self.shard.path)):
                raise self.shard.changed()
            self._file = self.shard.open_file(1)
            if not alike(stamp := stamp_of(self._file.fileno()), self.entry.stamp):
                raise self.shard.changed()
            self._version, self._trusted = stamp["version"], False
        elif status.st_size != self.index.meta["tar_bytes"]:
            raise self._disowned()
        return self._file.fileno()

    def _matches(self, member: int, header: bytes, data: bytes) -> bool:
        sums = self._sums
        return header_sum(header) == self._marks[member] and (sums is None or member_sum(data) == sums[member])

    def _disowned(self) -> ShardError:
        """For a change that the stamp did not show: sees to it that the next start does not trust the same again."""
        if not self._refuted:
            self._refuted = True
            discard_copy(self.shard, self.entry.stamp)
            IndexStore(None, self.shard.options).refute(self.shard, self.entry.index_path, self.index)
        return self.shard.changed()


def _most_open() -> int:
    """Each open shard takes two file handles. This leaves room for a second reader and for the program's own."""
    handles = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(_LEAST_OPEN, min(handles if handles > 0 else 1 << 20, 8192) // 6)


class Reader:
    """Samples are numbered through the shards in order."""

    def __init__(self, shards: ShardList) -> None:
        self.shards, self._starts = shards, shards.starts
        self._open: OrderedDict[int, OpenShard] = OrderedDict()
        self.most_open = _most_open()
        self.remote = False  # whether any shard met so far is read by ranges
        self._local: set[int] = set()
        self.parts_above = math.inf  # a sample that is cut from a greater length is read in parts
        self.slow_reads = 0  # in a row, from local shards

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """The shard of each sample, and its position there."""
        shards = self._starts.searchsorted(samples, "right") - 1
        return shards, samples - self._starts[shards]

    def reaches_server(self, shards: Sequence[int]) -> bool:
        """Whether any of these shards, or of those asked about before, is read by ranges."""
        if not (self.remote or self._local.issuperset(shards)):
            self.remote = any((entry := self.shards.readable(shard)) and entry.by_ranges for shard in shards)
            self._local.update(shards)
        return self.remote

    def shard(self, number: int) -> OpenShard:
        if number not in self._open and (number := self.shards.first_listing(number)) not in self._open:
            while len(self._open) >= self.most_open:
                self._open.popitem(last=False)[1].close()
            self._open[number] = self.shards.opened(number)
        self._open.move_to_end(number)
        return self._open[number]

    def key_and_url(self, sample: int) -> tuple[str, str]:
        shard, position = map(int, self.locate(np.array(sample)))
        return self.shard(shard).key(position), self.shard(shard).shard.name

    def name(self, sample: int) -> str:
        return sample_name(*self.key_and_url(sample))

    def read(
        self, shards: Sequence[int], positions: Sequence[int], only: Collection[str] | None = None
    ) -> list[dict[str, Any] | ShardError]:
        """Each sample, or why it cannot be read. One on a server costs a request of its own."""
        result: list[Any] = [None] * len(shards)
        places: dict[int, list[int]] = {}
        for at, shard in enumerate(shards):
            places.setdefault(shard, []).append(at)
        for shard, own in places.items():
            try:
                opened, wanted = self.shard(shard), [positions[at] for at in own]
                samples = opened.read(wanted) if only is None else opened.read(wanted, only)
            except OutageError:
                raise
            except ShardError as error:
                samples = [error] * len(own)
            for at, sample in zip(own, samples):
                result[at] = sample
        return result

    def read_in_parts(self, shard: int, position: int) -> dict[str, Any] | ShardError:
        try:
            return self.shard(shard).in_parts(position)
        except OutageError:
            raise
        except ShardError as error:
            return error

    def read_one(self, shard: int, position: int) -> dict[str, Any] | ShardError:
        return self.read([shard], [position])[0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class SideReader:
    """For a source that reads beside the dataset's own Reader. Each process and thread gets a Reader of its own."""

    _USED: ClassVar[threading.local] = threading.local()  # `readers` has this thread's, the last used last

    def __init__(self, shards: ShardList) -> None:
        self._shards, self._own = shards, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return SideReader, (self._shards,)

    def get(self) -> Reader:
        """Together they keep no more shards open than one Reader would."""
        if getattr(self._own, "process", None) != os.getpid():
            self._own.process, self._own.reader = os.getpid(), Reader(self._shards)
            weakref.finalize(self._own.reader, _close, self._own.reader._open)
        reader: Reader = self._own.reader
        used = vars(self._USED).setdefault("readers", weakref.WeakKeyDictionary())
        known = used.pop(reader, False)
        used[reader] = True
        if not known:
            most = _most_open()
            for idle in list(used)[: -max(2, most // _LEAST_OPEN)]:
                idle.close()
                del used[idle]
            for each in used:
                each.most_open = max(_LEAST_OPEN, most // len(used))
        return reader


def _close(shards: Mapping[int, OpenShard]) -> None:
    for shard in shards.values():
        shard.close()
