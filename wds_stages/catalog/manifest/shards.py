"""The shards of a manifest, each of which is opened and checked only when it is reached."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import Handler, ShardError
from ...core.naming import shown
from ...core.process import release_freed
from ...core.shape import Array
from ...sizing.measure import Measure
from ...storage.urls import local_path
from ..columns import DEFAULT_COLUMNS, Column, SizeColumn, join_column, plainest
from ..counts import CountsHome
from ..tar.index_store import IndexStore
from ..tar.indexing import Entry, Indexed, index_shards
from ..tar.shard_list import ShardList
from . import layout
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

    def load(self, columns: Sequence[Column]) -> None:
        """Shards that were damaged when the manifest was made go to the handler, as they would without it."""
        if self._count is None:
            stops = (count for count, text in self._manifest.errors if not self._handler(ShardError(text)))
            count = next(stops, len(self._manifest.counts))
            if not self._manifest.counts[:count].any():
                raise ShardError(f"manifest {shown(self._manifest.url)} lists no samples that can be read")
            self._count = count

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
        if number not in self._entries:
            self._indexed([number], ())
        return self._entries[number]

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        manifest, columns = self._manifest, [self._as_held(column) for column in columns]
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
        return plainest(measure, self._manifest.fields, self._manifest.always)

    def _as_held(self, column: Column) -> Column:
        """A column with the same values that the manifest holds, if there is one."""
        if not isinstance(column, Measure):
            return column
        held = (layout.column_of(entry) for entry in self._manifest.described.values())
        same = (each for each in held if isinstance(each, Measure) and self.plainest(each) == self.plainest(column))
        return next(filter(self._manifest.holds, same), column.stands_for(self._manifest.fields))

    def _indexed(self, numbers: Sequence[int], columns: Sequence[Column]) -> list[Indexed]:
        found = index_shards([self.url(number) for number in numbers], self._store, columns)
        for number, indexed in zip(numbers, found):
            entry, listed = indexed.entry, self._manifest.listed(number)
            if entry is None:
                raise indexed.errors[0]
            # An index from before there were fingerprints has none to compare.
            if entry.content != listed.content or len({entry.fingerprint, listed.fingerprint} - {""}) > 1:
                raise ShardError(
                    f"shard {shown(entry.url)} changed after manifest {shown(self._manifest.url)} was written; "
                    "restore it, or bring the manifest up to date with `wds-stages index SHARDS --manifest FILE`"
                )
            self._entries[number] = entry
        return found

    def _tell(self, lacking: Sequence[Column]) -> None:
        new = [str(column.column or "size function") for column in lacking if column.column not in self._told]
        self._told.update(column.column for column in lacking)
        if new and len(self.counts) >= _MANY_SHARDS:
            warnings.warn(
                f"manifest {shown(self._manifest.url)} lacks {', '.join(new)}, so each shard's index is opened for it; "
                "add a field or a size with `wds-stages index MANIFEST --manifest MANIFEST --fields NAME --size FIELD`",
                stacklevel=1,
            )


def _either(picture: SizeColumn, length: SizeColumn) -> SizeColumn | None:
    """The sizes of media of any kind, where the samples are all pictures, all sound or tokens, or all clips."""
    rows = len(picture.lengths)
    for column, other in ((picture, length), (length, picture)):
        if len(other.problems) == rows:
            return column
    same = np.array_equal(picture.sides, length.sides) and np.array_equal(picture.lengths, length.lengths)
    return picture if same and np.array_equal(picture.problems.rows, length.problems.rows) else None
