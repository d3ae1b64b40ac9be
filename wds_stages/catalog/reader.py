"""Reads samples by number from indexed shards."""

from __future__ import annotations

import os
import tempfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from ..core.errors import ShardError
from ..core.naming import sample_name
from ..core.shape import Array
from ..core.span import read_at
from ..storage import arrayfile
from ..storage.remote import RemoteFile
from ..storage.shard import Shard, file_version
from ..storage.shard_cache import discard_copy, open_copy
from ..storage.tar import BLOCK, header_sum
from .index import ShardIndex
from .indexing import Entry

# Each takes two file handles, of the 1,024 that a process usually has.
_OPEN_SHARDS = 48


class OpenShard:
    def __init__(self, entry: Entry, options: Mapping[str, Any]) -> None:
        self.entry, self.shard = entry, Shard(entry.url, options)
        self._file: BinaryIO | None = None
        self._in_place = entry.plain and self.shard.path is not None
        try:
            self.index = ShardIndex(*arrayfile.load(entry.index_path, verify=False))
        except (OSError, ValueError) as error:
            raise ShardError(f"the index of shard {self.shard.name} is gone ({error}); start the run again") from None
        if self.index.meta["stamp"] != entry.stamp:
            raise self.shard.changed()
        # Indexing a memoryview is several times quicker than indexing an array.
        names = ("keys", "key_bounds", "bounds", "fields", "offsets", "sizes", "marks")
        self._views = [self.index.arrays[name].data for name in names]

    def handle(self) -> int:
        """The local file to read from, checked to be the one that was indexed."""
        if self._file is None:
            self._file = self.shard.open_file(1) if self._in_place else open_copy(self.shard, self.entry.stamp)
        status = os.fstat(self._file.fileno())
        if self._in_place and (file_version(status) != self.entry.stamp["version"] or not status.st_nlink):
            raise self.shard.changed()
        if status.st_size != self.index.meta["tar_bytes"]:
            raise self._disowned()
        return self._file.fileno()

    def sample(self, position: int, handle: int, shift: int = 0) -> dict[str, Any]:
        """Reads from `handle`, in which the tar's byte `shift` comes first."""
        keys, key_bounds, bounds, fields, offsets, sizes, marks = self._views
        key = str(keys[key_bounds[position] : key_bounds[position + 1]], "utf-8", "surrogateescape")
        sample: dict[str, Any] = {"__key__": key, "__url__": self.entry.url}
        names = self.index.meta["fields"]
        for member in range(bounds[position], bounds[position + 1]):
            offset, size = offsets[member] - shift, sizes[member]
            # Only a local file can be watched for changes; anything else is checked against its headers.
            if not self._in_place and header_sum(os.pread(handle, BLOCK, offset - BLOCK)) != marks[member]:
                raise self._disowned()
            data = os.pread(handle, size, offset)
            if len(data) != size and len(data := read_at(handle, size, offset)) != size:
                raise self.shard.changed()
            sample[names[fields[member]]] = data
        return sample

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _disowned(self) -> ShardError:
        """For a change that the stamp did not show: removes what would be trusted again at the next start."""
        if not self._in_place:
            discard_copy(self.shard, self.entry.stamp)
            self.index.meta["stamp"] = self.index.meta["stamp"] | {"refuted": True}
            self.index.save(self.entry.index_path)
        return self.shard.changed()


class Reader:
    """Samples are numbered through the shards in order."""

    def __init__(self, entries: Sequence[Entry], options: Mapping[str, Any]) -> None:
        self.entries, self.options = entries, options
        self._starts = np.cumsum([0, *(entry.samples for entry in entries)])
        self._open: OrderedDict[int, OpenShard] = OrderedDict()

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """The shard of each sample, and its position there."""
        shards = self._starts.searchsorted(samples, "right") - 1
        return shards, samples - self._starts[shards]

    def shard(self, number: int) -> OpenShard:
        if number not in self._open:
            if len(self._open) == _OPEN_SHARDS:
                self._open.popitem(last=False)[1].close()
            self._open[number] = OpenShard(self.entries[number], self.options)
        self._open.move_to_end(number)
        return self._open[number]

    def key_and_url(self, sample: int) -> tuple[str, str]:
        shard, position = map(int, self.locate(np.array(sample)))
        return self.shard(shard).index.key(position), self.entries[shard].url

    def name(self, sample: int) -> str:
        return sample_name(*self.key_and_url(sample))

    def read(self, shards: Sequence[int], positions: Sequence[int]) -> list[dict[str, Any] | ShardError]:
        """Each sample, or why it cannot be read, from local files and local copies."""
        result: list[Any] = [None] * len(shards)
        current = -1
        for at in sorted(range(len(shards)), key=shards.__getitem__):
            try:
                if shards[at] != current:
                    opened = self.shard(shards[at])
                    handle, current = opened.handle(), shards[at]
                result[at] = opened.sample(positions[at], handle)
            except ShardError as error:
                result[at] = error
        return result

    def read_one(self, shard: int, position: int) -> dict[str, Any] | ShardError:
        """The same for one sample, which is fetched alone if its shard is read by ranges."""
        if not self.entries[shard].by_ranges:
            return self.read([shard], [position])[0]
        try:
            opened = self.shard(shard)
            members = opened.index.members(position)
            start, stop = min(m[1] for m in members) - BLOCK, max(m[1] + m[2] for m in members)
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(RemoteFile(opened.entry.url, self.options).read(start, stop))
                return opened.sample(position, file.fileno(), start)
        except ShardError as error:
            return error

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
