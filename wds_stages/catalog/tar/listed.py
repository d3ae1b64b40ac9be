"""Shards named one by one, whose indexes are all opened at the start."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...core.errors import Handler, ShardError
from ...core.shape import Array
from ...sizing.measure import Measure
from ...storage.shard import Shard
from ...storage.urls import local_path
from ..columns import Column, Computed, join_column, read_column
from ..counts import CountsHome
from .index_store import IndexStore, has_ready
from .indexing import Entry, Indexed, index_shards
from .reader import load_index, unchecked
from .shard_list import ShardList

# Up to this many shards, the pass that opens the indexes also reads the first columns from them.
_READ_AT_ONCE = 2048
# From here on, a manifest saves seconds at every start.
_MANY_LOCAL, _MANY_REMOTE, _MANY_SAMPLES = 2000, 500, 10_000_000
_SUGGESTED: set[tuple[str, int]] = set()  # the first shard and the number of shards


class ListedShards(ShardList):
    """Shared by an `IndexedShards` and all that is composed from it. `speaks` tells whether this is the first rank."""

    def __init__(self, urls: list[str], store: IndexStore, handler: Handler, speaks: Callable[[], bool]) -> None:
        self.urls, self.store, self.handler, self._speaks = urls, store, handler, speaks
        self.counts_home = None if store.index_dir is None else CountsHome(store.index_dir / "counts")
        self.options = store.options
        self._entries: list[Entry] | None = None
        self._first: tuple[list[Column], list[Indexed]] | None = None
        self._checked: set[str | None] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first": None}

    def load(self, columns: Sequence[Column]) -> None:
        if self._entries is not None:
            return self.check(columns)
        read, found, began, wanted = len(self.urls) <= _READ_AT_ONCE, [], time.monotonic(), columns
        # The fields are not known yet, and most often the default sizes will turn out to be the ones needed.
        columns = [column.stands_for(()) for column in columns if read or column.id]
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
        _suggest_manifest(self._entries, time.monotonic() - began, self._speaks)
        self.check(wanted)

    def check(self, columns: Sequence[Column]) -> None:
        if not (new := [column for column in columns if column.id not in self._checked]):
            return
        by_columns: dict[tuple[int, ...], list[int]] = {}
        forms = [column.stands_for(self.fields) for column in new]
        for number in [number for number, entry in enumerate(self.entries) if entry.doubted is not None]:
            by_columns.setdefault(unchecked(self.entries[number], forms), []).append(number)
        for own, numbers in by_columns.items():
            if own:
                self._indexed(numbers, [forms[at] for at in own], read=False)
        self._checked.update(column.id for column in new)

    def compute(self, column: Computed) -> list[str]:
        if self._entries is None:
            self.load([column])
        else:
            self.check([column])
            lacking = [number for number, entry in enumerate(self.entries) if not entry.records.get(column.id)]
            self._indexed(lacking, [column], read=False)
        return list(dict.fromkeys(name for entry in self.entries for name in entry.records[column.id]))

    @property
    def entries(self) -> list[Entry]:
        if self._entries is None:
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

    @cached_property
    def fields(self) -> Sequence[str]:
        return sorted({field for entry in self.entries for field in entry.fields})

    def plainest(self, measure: Measure) -> Measure:
        return measure.plainest(self.fields)

    def entry(self, number: int) -> Entry:
        return self.entries[number]

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        self.load(columns)
        entries = [self.entries[number] for number in numbers]
        fields = sorted({field for entry in entries for field in entry.fields})
        columns = [column.stands_for(fields) for column in columns]
        first, self._first = self._first, None
        if first and first[0] == columns:
            found = {number: first[1][number].columns for number in numbers.tolist()}
        else:
            found = {number: _kept(entry, columns) for number, entry in zip(numbers.tolist(), entries)}
            lacking = [number for number, own in found.items() if len(own) < len(columns)]
            found.update(zip(lacking, self._indexed(lacking, columns, read=True)))
        return [join_column(parts) for parts in zip(*found.values())]

    def _indexed(self, numbers: Sequence[int], columns: Sequence[Column], *, read: bool) -> list[list[Any]]:
        """Makes or checks some shards' columns. A check may find that an index was out of date from the start."""
        found = index_shards([self.url(number) for number in numbers], self.store, columns, read=read)
        for number, indexed in zip(numbers, found):
            before, entry = self.entries[number], indexed.entry
            if entry is None:
                raise indexed.errors[0]
            if entry.stamp != before.stamp and (entry.version, entry.samples) != (before.version, before.samples):
                raise Shard(entry.url, {}).changed()
            if entry.stamp != before.stamp or entry.fingerprint != before.fingerprint:
                self._first = None
                for worked_out in ("identity", "twins", "fields"):
                    vars(self).pop(worked_out, None)
            self.entries[number] = entry
        return [indexed.columns for indexed in found]


def _kept(entry: Entry, columns: Sequence[Column]) -> list[Any]:
    """The columns, if the index that was found at the start has them all. That costs a remote shard no request."""
    with contextlib.suppress(ShardError):
        if has_ready(index := load_index(entry), columns, entry.version):
            return [read_column(index, column) for column in columns]
    return []


def _suggest_manifest(entries: Sequence[Entry], seconds: float, speaks: Callable[[], bool]) -> None:
    samples, many = sum(entry.samples for entry in entries), _MANY_LOCAL if local_path(entries[0].url) else _MANY_REMOTE
    name = entries[0].url, len(entries)
    if (len(entries) >= many or samples >= _MANY_SAMPLES) and name not in _SUGGESTED and speaks():
        _SUGGESTED.add(name)
        warnings.warn(
            f"each rank opens the indexes of all {len(entries):,} shards ({samples:,} samples) at every start, which "
            f"took {seconds:.1f} s. With a manifest it opens one file, and then only the shards that it reads: run "
            "`wds-stages index SHARDS --manifest train.wsset`, and pass that file to IndexedShards",
            stacklevel=1,
        )
