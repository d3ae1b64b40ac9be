"""One indexed shard, open for reading, and watched for changes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from ..core.errors import OutageError, ShardError
from ..core.span import read_at
from ..storage import arrayfile
from ..storage.local import alike, file_version, renewing, stamp_of
from ..storage.shard import Shard
from ..storage.shard_cache import discard_copy, open_copy
from ..storage.tar import BLOCK, header_sum
from .index import ShardIndex, member_sum
from .index_store import IndexStore
from .indexing import Entry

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


class OpenShard:
    """A local file that still has the time it was indexed with is trusted. Any other bytes are checked, member by
    member, against the index's marks and sums."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.shard = entry, Shard(entry.url, entry.options, entry.stamp["version"])
        self.index = index = load_index(entry)
        self._file: BinaryIO | None = None
        self._in_place = entry.plain and self.shard.path is not None
        self._version, self._trusted, self._refuted = entry.stamp["version"], self._in_place, False
        # Indexing a memoryview is several times quicker than indexing an array.
        self._views = [index.arrays[n].data for n in ("keys", "key_bounds", "bounds", "fields", "offsets", "sizes")]
        self._marks, self._sums = index.arrays["marks"].data, getattr(index.arrays.get("sums"), "data", None)

    def read(self, positions: Sequence[int]) -> Sequence[dict[str, Any] | ShardError]:
        """Each sample, or why it cannot be read."""
        if self.entry.by_ranges:
            return [self._fetch(position) for position in positions]

        def attempt() -> list[dict[str, Any] | ShardError]:
            read = read_at if self.index.meta["tar_bytes"] > _ONE_READ else os.pread
            return self.samples(positions, partial(read, self._handle()))

        return renewing(self.shard.name, attempt, self.close)

    def _fetch(self, position: int) -> dict[str, Any] | ShardError:
        """One sample, straight from the server."""
        assert self.shard.remote is not None
        start, stop = (int(side[0]) for side in self.index.extents(np.array([position])))
        data = self.shard.remote.read(start, stop)
        return self.samples([position], lambda size, offset: data[offset : offset + size], start)[0]

    def samples(
        self, positions: Sequence[int], read: Callable[[int, int], bytes], shift: int = 0
    ) -> list[dict[str, Any] | ShardError]:
        """`read` takes a size and an offset, at which 0 is the tar's byte `shift`."""
        keys, key_bounds, bounds, fields, offsets, sizes = self._views
        names, url, trusted = self.index.meta["fields"], self.shard.name, self._trusted
        samples: list[dict[str, Any] | ShardError] = []
        for position in positions:
            key = str(keys[key_bounds[position] : key_bounds[position + 1]], "utf-8", "surrogateescape")
            sample: dict[str, Any] = {"__key__": key, "__url__": url}
            for member in range(bounds[position], bounds[position + 1]):
                offset, size = offsets[member] - shift, sizes[member]
                sample[names[fields[member]]] = data = read(size, offset)
                if len(data) != size or not (trusted or self._matches(member, read(BLOCK, offset - BLOCK), data)):
                    samples.append(self._disowned())
                    break
            else:
                samples.append(sample)
        return samples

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
