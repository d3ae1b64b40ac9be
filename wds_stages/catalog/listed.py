"""Shards named one by one, whose indexes are all opened at the start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import Handler, ShardError
from ..core.shape import Array
from ..media.measure import Measure
from ..storage.shard import Shard
from ..storage.urls import local_path
from .columns import Column, join_column
from .index_store import IndexStore
from .indexing import Entry, Indexed, index_shards
from .shard_list import ShardList

# Up to this many shards, the pass that opens the indexes also reads the first columns from them.
_READ_AT_ONCE = 2048


class ListedShards(ShardList):
    """Shared by an `IndexedShards` and all that is composed from it."""

    def __init__(self, urls: list[str], store: IndexStore, handler: Handler) -> None:
        self.urls, self.store, self.handler = urls, store, handler
        self._entries: list[Entry] | None = None
        self._first: tuple[list[Column], list[Indexed]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first": None}

    def load(self, columns: Sequence[Column]) -> None:
        if self._entries is not None:
            return
        read, found = len(self.urls) <= _READ_AT_ONCE, []
        # The fields are not known yet, and most often the default sizes will turn out to be the ones needed.
        columns = _standing_for([column for column in columns if read or column.column], ())
        for indexed in index_shards(self.urls, self.store, columns, read=read):
            goes_on = all(self.handler(error) for error in indexed.errors)
            found += [indexed] if indexed.entry else []
            if not goes_on:
                break
        if not any(indexed.entry and indexed.entry.samples for indexed in found):
            raise ShardError(
                f"no samples could be read from {len(self.urls)} shard(s), starting with "
                f"{Shard(self.urls[0], {}).name}; a sample is files named KEY.jpg, KEY.txt and so on"
            )
        self._entries = [indexed.entry for indexed in found if indexed.entry]
        self._first = (columns, found) if read and columns else None

    @property
    def entries(self) -> list[Entry]:
        self.load(())
        assert self._entries is not None
        return self._entries

    @property
    def counts(self) -> Array:
        return np.array([entry.samples for entry in self.entries], np.int64)

    @property
    def contents(self) -> Sequence[str]:
        return [entry.content for entry in self.entries]

    @property
    def fingerprints(self) -> Sequence[str]:
        return [entry.fingerprint for entry in self.entries]

    @property
    def copied_whole(self) -> bool:
        return not all(entry.by_ranges or (entry.plain and local_path(entry.url)) for entry in self.entries)

    def entry(self, number: int) -> Entry:
        return self.entries[number]

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        self.load(columns)
        entries = [self.entries[number] for number in numbers]
        columns = _standing_for(columns, sorted({field for entry in entries for field in entry.fields}))
        first, self._first = self._first, None
        if first and first[0] == columns:
            found = [first[1][number] for number in numbers]
        else:
            found = index_shards([entry.url for entry in entries], self.store, columns)
            for number, entry, indexed in zip(numbers, entries, found):
                if indexed.entry is None:
                    raise indexed.errors[0]
                if indexed.entry.stamp != entry.stamp:
                    raise Shard(entry.url, {}).changed()
                self.entries[number] = indexed.entry
        return [join_column(parts) for parts in zip(*(indexed.columns for indexed in found))]


def _standing_for(columns: Sequence[Column], fields: Sequence[str]) -> list[Column]:
    return [column.stands_for(fields) if isinstance(column, Measure) else column for column in columns]
