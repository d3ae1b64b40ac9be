"""Finds a table's rows by key, in files that all of a machine's ranks and workers map."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....core.shape import Array
from ....storage.files import cache_home, digest, hidden_beside, locked, naming
from ....storage.scratch import Scratch
from ....storage.shard import Shard
from ....storage.tables import batch_rows
from ...values import Text, is_json, pyarrow, whole_array
from ..key_hash import hash_keys
from .building import ROW_BITS, VERSION, build
from .files import read_batches, table_files
from .match import Match, readable

# A run may still be reading the table as it was, so its copy is kept this long after its last use began.
_OUTDATED_SECONDS = 7 * 86400
_VIEWS = 1024


class _Mapped(NamedTuple):
    rows: Any
    hashes: Array
    places: Array
    views: dict[int, list[Any]]


class Table:
    """`source` is a file, a pattern, a list of them, or an Arrow table, or one that gives one, as a DataFrame does."""

    def __init__(self, source: Any, match: Match, options: Mapping[str, Any]) -> None:
        self.match = match
        if isinstance(source, (os.PathLike, Iterable)) and not hasattr(source, "__arrow_c_stream__"):
            files = table_files(source, options)
            self.name = str(files[0]) + f" (with {len(files) - 1} more)" * (len(files) > 1)
            shards = [Shard(file.url, options) for file in files]
            family = cache_home() / "tables" / digest(VERSION, *match, [shard.identity for shard in shards])
            self._folder = family / digest([shard.stamp() for shard in shards])
            self._make(read_batches(files, match.on, family))
            _remove_outdated(self._folder)
        else:
            self.name, self._scratch = "given to join()", Scratch()
            self._folder = self._scratch.folder() / "table"
            self._make((self.name, batch) for batch in in_batches(source))
        about = json.loads((self._folder / "about").read_text())
        self._seed: int = about["seed"]
        self.tried = False  # whether a join has seen how its keys match some samples'
        self.digest: str = about["digest"]
        self.shards: frozenset[str] = frozenset(about["shards"])
        self.columns: list[str] = self._mapped.rows.schema.names[1:]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

    def find(self, keys: Text) -> Array:
        """The place of each key's row, or -1."""
        places = self._by_hash(keys)
        same = pyarrow("compute").equal(self._take(0, places), keys.arrow()).fill_null(False)
        return np.where(same.to_numpy(zero_copy_only=False), places, -1)

    def column(self, name: str, places: Array) -> Any:
        """An Arrow array, which is null where the place is -1."""
        return self._take(1 + self.columns.index(name), places)

    def records(self, keys: Sequence[str]) -> list[dict[str, Any] | None]:
        """Each key's row without the key, or None. For a few keys this is faster than `find` and `column`."""
        rows, found = self._mapped.rows, []
        coded = [is_json(kind) for kind in rows.schema.types[1:]]
        for key, place in zip(keys, self._by_hash(Text.of(keys)).tolist()):
            batch, row = divmod(max(place, 0), 1 << ROW_BITS)
            stored, *values = (column[row].as_py() for column in self._batch(batch))
            values = [json.loads(value) if is_coded and value else value for value, is_coded in zip(values, coded)]
            found.append(dict(zip(self.columns, values)) if stored == key else None)
        return found

    def numbers(self, keys: Text) -> Array:
        """For keys that have a row, a number below `rows` that is that row's alone."""
        return self._mapped.hashes.searchsorted(hash_keys(keys, self._seed))

    def once(self, name: str | None, check: Callable[[Path], None]) -> None:
        """Runs a check, which is given a folder for scratch files, unless one of this name has passed on this copy."""
        if name is None:
            return check(self._folder)
        with locked(passed := self._folder / f"passed-{name}"):
            if not passed.exists():
                check(self._folder)
                passed.touch()

    @property
    def rows(self) -> int:
        return len(self._mapped.hashes)

    def first_key(self) -> str:
        return readable(self._batch(0)[0][0].as_py())

    @functools.cached_property
    def _mapped(self) -> _Mapped:
        try:
            rows, hashes, places = (mapped(self._folder / name) for name in ("rows", "hashes", "places"))
        except OSError as error:
            raise OSError(f"the cached copy of table {self.name} is gone ({error}); start the run again") from None
        return _Mapped(pyarrow().ipc.open_file(rows), np.frombuffer(hashes, "<u8"), np.frombuffer(places, "<i8"), {})

    def _batch(self, number: int) -> list[Any]:
        """Its columns, which are views of the file."""
        views = self._mapped.views
        if (columns := views.get(number)) is None:
            if len(views) >= _VIEWS:
                views.clear()
            columns = views[number] = self._mapped.rows.get_batch(number).columns
        return columns

    def _by_hash(self, keys: Text) -> Array:
        hashes, stored = hash_keys(keys, self._seed), self._mapped.hashes
        order, at = hashes.argsort(), np.empty(len(hashes), np.int64)
        at[order] = stored.searchsorted(hashes[order]).clip(max=len(stored) - 1)  # one sweep through the file
        return np.where(stored[at] == hashes, self._mapped.places[at], -1)

    def _take(self, column: int, places: Array) -> Any:
        pa, order = pyarrow(), places.argsort(kind="stable")
        batches, rows = np.divmod(places[order], 1 << ROW_BITS)
        numbers, starts = np.unique(batches, return_index=True)
        kind = self._mapped.rows.schema.types[column]
        pieces = [
            self._batch(number)[column].take(wanted) if number >= 0 else pa.nulls(len(wanted), kind)
            for number, wanted in zip(numbers.tolist(), np.split(rows, starts[1:]))
        ]
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return whole_array(pa.chunked_array(pieces, kind)).take(back)

    def _make(self, batches: Iterable[tuple[str, Any]]) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(self._folder):
            if not self._folder.exists():
                partial = hidden_beside(self._folder, f"{os.uname().nodename}.partial")
                try:
                    with naming(partial):
                        partial.mkdir(exist_ok=True)
                        build(partial, batches, self.match, self.name)
                    partial.rename(self._folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._folder.touch()


def mapped(path: Path) -> Any:
    """The mapping outlives the file's handle, of which a mix of many joined parts would run out."""
    with pyarrow().memory_map(str(path)) as file:
        return file.read_buffer()


def in_batches(source: Any) -> Iterator[Any]:
    try:
        table = pyarrow().table(source)
    except (TypeError, ValueError) as error:
        raise TypeError(f"a table must be paths or an Arrow table, not {type(source).__name__} ({error})") from None
    rows = batch_rows(table.num_rows, table.nbytes)
    return (table.slice(start, rows) for start in range(0, max(1, table.num_rows), rows))


def _remove_outdated(current: Path) -> None:
    for folder in current.parent.iterdir():
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - _OUTDATED_SECONDS:
                shutil.rmtree(folder)
