"""The shards of a manifest, each of which is opened and checked only when it is reached."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import Handler, OutageError, ShardError
from ...core.naming import shown
from ...core.process import release_freed
from ...core.shape import Array
from ...sizing.measure import Measure
from ...storage.urls import local_path
from ..columns import DEFAULT_COLUMNS, Column, Computed, SizeColumn, join_column
from ..counts import CountsHome
from ..tar.index_store import IndexStore
from ..tar.indexing import Entry, Indexed, index_shards
from ..tar.reader import unchecked
from ..tar.shard_list import ShardList
from .file import Manifest
from .places import with_ending

# With fewer shards than this, opening their indexes is not worth a word.
_MANY_SHARDS = 200


class ManifestShards(ShardList):
    def __init__(self, url: str, store: IndexStore, handler: Handler) -> None:
        self._manifest, self._store, self._handler = Manifest(url, store.options), store, handler
        release_freed()  # the footer, in the forms that it went through
        self.options = store.options
        beside = with_ending(self._manifest.url, ".counts")
        self.counts_home = CountsHome(Path(beside)) if local_path(beside) else CountsHome(None, beside, store.options)
        self._count: int | None = None
        self._entries: dict[int, Entry] = {}
        self._told: set[str | None] = set()
        self._choosing: dict[str | None, Column] = {}  # by id, the columns that a changed shard must not get past
        self._looked_at: set[int] = set()  # since the last of those came

    def load(self, columns: Sequence[Column]) -> None:
        """Shards that were damaged when the manifest was made go to the handler, as they would without it."""
        if self._count is None:
            stops = (count for count, text in self._manifest.errors if not self._handler(ShardError(text)))
            count = next(stops, len(self._manifest.counts))
            if not self._manifest.counts[:count].any():
                raise ShardError(f"manifest {shown(self._manifest.url)} lists no samples that can be read")
            self._count = count

    def check(self, columns: Sequence[Column]) -> None:
        """A shard is checked when it is opened. That is at once for a local one that is newer than the manifest."""
        for column in map(self._as_held, columns):
            if column.id not in self._choosing and self._manifest.holds(column):
                self._choosing[column.id], self._looked_at = column, set()
                self._entries = {number: entry for number, entry in self._entries.items() if entry.doubted is None}

    def compute(self, column: Computed) -> list[str]:
        self.check([column])
        if self._manifest.holds(column):
            return self._manifest.names_in(column)
        self._tell([column])
        self._indexed(numbers := range(len(self.counts)), [column], read=False)
        return list(dict.fromkeys(name for number in numbers for name in self._entries[number].records[column.id]))

    @property
    def fields(self) -> Sequence[str]:
        return self._manifest.fields

    @property
    def counts(self) -> Array:
        self.load(())
        return self._manifest.counts[: self._count]

    @property
    def contents(self) -> Sequence[str]:
        return self._manifest.of_all("content")[: len(self.counts)]

    @property
    def fingerprints(self) -> Sequence[str]:
        return self._manifest.of_all("fingerprint")[: len(self.counts)]

    @property
    def copied_whole(self) -> bool:
        return not (self._manifest.has_ranges and all(self._manifest.of_all("plain")))

    def url(self, number: int) -> str:
        return self._manifest.shard_url(number)

    def entry(self, number: int) -> Entry:
        if (entry := self._entries.get(number)) is None:
            self._indexed([number], ())
            entry = self._entries[number]
        return entry

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        manifest, columns = self._manifest, [self._as_held(column) for column in columns]
        self._check_newer(numbers.tolist())
        held = [at for at, column in enumerate(columns) if manifest.holds(column)]
        found = dict(zip(held, manifest.read(numbers, [columns[at] for at in held]) if held else ()))
        for at in [at for at, column in enumerate(columns) if column == Measure()]:
            if all(map(manifest.holds, DEFAULT_COLUMNS)) and (
                either := _either(*manifest.read(numbers, DEFAULT_COLUMNS))
            ):
                found[at] = either
        if lacking := [at for at in range(len(columns)) if at not in found]:
            self._tell([columns[at] for at in lacking])
            indexed = self._indexed(numbers.tolist(), [columns[at] for at in lacking])
            found.update(zip(lacking, map(join_column, zip(*(each.columns for each in indexed)))))
        return [found[at] for at in range(len(columns))]

    def holds(self, column: Column) -> bool:
        return self._manifest.holds(column)

    def plainest(self, measure: Measure) -> Measure:
        return measure.plainest(self._manifest.fields, self._manifest.always)

    def _as_held(self, column: Column) -> Column:
        """A column with the same values that the manifest holds, if there is one."""
        manifest = self._manifest
        if not column.is_function:
            plain = column.plainest(manifest.fields, manifest.always)
            for each in filter(manifest.holds, manifest.columns):
                if each.plainest(manifest.fields, manifest.always) == plain:
                    return each
        return column.stands_for(manifest.fields)

    def _check_newer(self, numbers: Sequence[int]) -> None:
        """Or a corrected shard would never be opened, if its old values let none of its samples through."""
        if not self._choosing or (own := local_path(self._manifest.url)) is None:
            return
        for number in [number for number in numbers if number not in self._looked_at]:
            with contextlib.suppress(OSError):  # a missing shard is named when it is reached
                if (path := local_path(self.url(number))) and os.path.getmtime(path) > os.path.getmtime(own):
                    try:
                        self.entry(number)
                    except OutageError:
                        raise
                    except ShardError as error:
                        if not self._handler(error):
                            raise
            self._looked_at.add(number)

    def _indexed(self, numbers: Sequence[int], columns: Sequence[Column], *, read: bool = True) -> list[Indexed]:
        found = index_shards([self.url(number) for number in numbers], self._store, columns, read=read)
        for number, indexed in zip(numbers, found):
            listed, choosing = self._manifest.listed(number), list(self._choosing.values())
            if indexed.entry and indexed.entry.doubted is not None and (own := unchecked(indexed.entry, choosing)):
                (indexed,) = index_shards([self.url(number)], self._store, [choosing[at] for at in own], read=False)
            if (entry := indexed.entry) is None:
                raise indexed.errors[0]
            # An index from before there were fingerprints has none to compare. One may end in a note of an edit.
            if entry.content != listed.content or not (listed.fingerprint or entry.fingerprint).startswith(
                entry.fingerprint
            ):
                raise ShardError(
                    f"shard {shown(entry.url)} changed after manifest {shown(self._manifest.url)} was written; "
                    "restore it, or bring the manifest up to date with `wds-stages index SHARDS --manifest FILE`"
                )
            self._entries[number] = entry
        return found

    def _tell(self, lacking: Sequence[Column]) -> None:
        new = {column.id or "size function": None for column in lacking if column.id not in self._told}
        self._told.update(column.id for column in lacking)
        if new and len(self.counts) >= _MANY_SHARDS:
            warnings.warn(
                f"manifest {shown(self._manifest.url)} lacks {', '.join(new)}, so each shard's index is opened for it; "
                "add it with `wds-stages index MANIFEST --manifest MANIFEST` and --fields, --size or --compute",
                stacklevel=1,
            )


def _either(picture: SizeColumn, length: SizeColumn) -> SizeColumn | None:
    """The sizes of media of any kind, where the samples are all images, all sound or tokens, or all clips."""
    rows = len(picture.lengths)
    for column, other in ((picture, length), (length, picture)):
        if len(other.problems) == rows:
            return column
    same = np.array_equal(picture.sides, length.sides) and np.array_equal(picture.lengths, length.lengths)
    return picture if same and np.array_equal(picture.problems.rows, length.problems.rows) else None
