"""A set of shards with their indexes, loaded on first use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import Handler, ShardError
from ..core.shape import Array
from ..media.measure import Measure
from ..storage.files import digest
from ..storage.scratch import Scratch
from ..storage.shard import Shard
from .columns import Column, JsonField, SizeColumn
from .index_store import IndexStore
from .indexing import Entry, index_shards
from .reader import Reader


class Corpus:
    """Shared by an `IndexedShards` and all that is composed from it."""

    def __init__(self, urls: list[str], store: IndexStore, handler: Handler) -> None:
        self.urls, self.store, self.handler = urls, store, handler
        self.scratch = Scratch()
        self._entries: list[Entry] | None = None

    @property
    def entries(self) -> list[Entry]:
        if self._entries is None:
            self.load([])
        assert self._entries is not None
        return self._entries

    @property
    def counts(self) -> Array:
        return np.array([entry.samples for entry in self.entries], np.int64)

    def reader(self) -> Reader:
        return Reader(self.entries, self.store.options)

    def identity(self) -> dict[str, Any]:
        """What tells this data from other data, wherever it lies."""
        contents = [entry.content for entry in self.entries]
        return {"shards": len(contents), "samples": int(self.counts.sum()), "shard contents": digest(contents)}

    def load(self, columns: Sequence[Column]) -> list[Any]:
        """Each column over all samples: a SizeColumn, or a list of JSON values."""
        if self._entries is None:
            found = []
            for indexed in index_shards(self.urls, self.store, columns):
                goes_on = all(self.handler(error) for error in indexed.errors)
                found += [indexed] if indexed.entry else []
                if not goes_on:
                    break
            if not any(indexed.entry and indexed.entry.samples for indexed in found):
                raise ShardError(
                    f"no samples could be read from {len(self.urls)} shard(s), starting with "
                    f"{Shard(self.urls[0], {}).name}; a sample is files named KEY.jpg, KEY.txt and so on"
                )
        else:
            found = index_shards([entry.url for entry in self._entries], self.store, columns)
            for entry, indexed in zip(self._entries, found):
                if indexed.entry is None:
                    raise indexed.errors[0]
                if indexed.entry.stamp != entry.stamp:
                    raise Shard(entry.url, {}).changed()
        self._entries = [indexed.entry for indexed in found if indexed.entry]
        parts = zip(columns, zip(*(indexed.columns for indexed in found)))
        return [[v for part in p for v in part] if isinstance(c, JsonField) else SizeColumn.join(p) for c, p in parts]

    def sizes(self, measure: Measure) -> SizeColumn:
        # The default sizes are often in the index already. The transform's field matters only where they fail.
        plain = Measure(None, measure.measures) if measure.spec is None else measure
        column: SizeColumn = self.load([plain])[0]
        if plain != measure and any("several media" in problem for problem in column.problems.values()):
            column = self.load([measure])[0]
        return column
