"""Reads a manifest. docs/formats.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import ShardError
from ...core.naming import shown
from ...core.shape import Array
from ...storage.ranges import Ranges
from ...storage.urls import local_path
from ..columns import Column, label
from ..values import pyarrow
from . import layout
from .places import origin, resolve

VERSION = 1
HEADER = "wds-stages manifest"
_MAGIC = b"PAR1"
_FETCHED_AT_ONCE = 64 << 20


class Listed(NamedTuple):
    """A shard in a manifest. `version` tells the builder that a shard is as it was, without reading it."""

    path: str
    samples: int
    content: str
    fingerprint: str
    plain: bool
    version: str


class Manifest:
    """Opening one reads its footer: two requests, whatever the number of shards."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url if (path := local_path(url)) is None else os.path.abspath(path), options
        try:
            self._file = Ranges(url, options)
        except OSError as error:
            raise ShardError(f"manifest {shown(url)} cannot be opened ({error.strerror}); check the path") from None
        self.has_ranges = self._file.has_ranges
        with self._reading():
            self.checksum, self._metadata = _parsed(self._footer())
            header = json.loads(self._metadata.metadata[HEADER.encode()])
            if header["version"] != VERSION:
                raise ShardError(
                    f"manifest {shown(url)} is of version {header['version']}, and this wds-stages reads version "
                    f"{VERSION}; upgrade it, or write the manifest again"
                )
            self.described: dict[str, Any] = header["columns"]
            self.columns = list(layout.columns_of(self.described))
            self.fields: list[str] = header["fields"]
            self.always: list[str] = header.get("always", [])  # the fields that no sample lacks
            self.revision: int = header["revision"]
            self.errors: list[tuple[int, str]] = [(int(number), str(text)) for number, text in header["errors"]]
            self._shards = [header["shards"][name] for name in Listed._fields]
            self.counts = np.array(header["shards"]["samples"], np.int64)
            # Stored, since NumPy does not promise the same permutation in all its versions.
            self._starts = np.array(header["shards"]["first_row"], np.int64)
            groups = [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]
            self._edges = np.cumsum([0, *groups])
            self._places = {column.path.split(".list.")[0]: at for at, column in enumerate(self._metadata.schema)}
            inside = (self.counts >= 0) & (self._starts >= 0) & (self._starts + self.counts <= self._edges[-1])
            if not inside.all() or {len(each) for each in self._shards} != {len(self.counts)}:
                raise ValueError("its shards and its rows disagree")
            self._origin = origin(self.url, self.listed(0).path)
        pyarrow().default_memory_pool().release_unused()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.url, self.options, self.checksum)

    def listed(self, number: int) -> Listed:
        return Listed._make(each[number] for each in self._shards)

    def of_all(self, name: str) -> list[Any]:
        """One field of `Listed`, for every shard."""
        values: list[Any] = self._shards[Listed._fields.index(name)]
        return values

    def shard_url(self, number: int) -> str:
        return resolve(self.listed(number).path, self._origin)

    def shard_urls(self) -> list[str]:
        return [resolve(path, self._origin) for path in self.of_all("path")]

    def stored_shards(self) -> Array:
        """The shards' numbers, in the order in which they are fastest to read."""
        return self._starts.argsort(kind="stable")

    def holds(self, column: Column) -> bool:
        """Whether the column is here, and not from a probe that has since been corrected."""
        if (entry := self.described.get(str(column.id))) is None:
            return False
        failed = entry["parts"].get("problem") in self._places
        kept = {"revision": self.revision, "problems": failed, "names": self.names_in(column)}
        return column.accepts(kept, self.fields)

    def names_in(self, column: Column) -> list[str]:
        """The names in a computed column's records."""
        return [each.part for each in self.columns if each.id == column.id and each.part]

    def read(self, shards: Sequence[int] | Array, columns: Sequence[Column]) -> list[Any]:
        """Columns that the manifest holds, over these shards' samples. A name that no record has is blank."""
        entries = [self.described.get(label(column)) or self.described[str(column.id)] for column in columns]
        names = sorted({name for entry in entries for name in entry["parts"].values()} & set(self._places))
        coded = [name for entry in entries if (name := entry["parts"].get("problem")) in names]
        with self._reading():
            table = self._rows(self._starts[shards], self.counts[shards], names, coded)
            found = [layout.from_table(entry, table) for entry in entries]
        del table
        pyarrow().default_memory_pool().release_unused()  # or Arrow keeps as much again, which NumPy cannot use
        return found

    def _rows(self, starts: Array, counts: Array, names: list[str], coded: list[str]) -> Any:
        """Runs of rows, in the order given. Only one row group is unpacked at a time."""
        pa, parquet = pyarrow(), pyarrow("parquet")
        pieces: dict[int, list[tuple[int, int, int]]] = {}  # by row group: place in the result, first row, rows
        place = 0
        for start, stop in _merged(starts, counts):
            for group in range(self._edges.searchsorted(start, "right") - 1, self._edges.searchsorted(stop)):
                first, last = max(start, self._edges[group]), min(stop, self._edges[group + 1])
                pieces.setdefault(group, []).append((place, first - self._edges[group], last - first))
                place += 1
        tables = [None] * place
        for groups, spans in self._fetches(sorted(pieces) or [0], names):
            options = {"metadata": self._metadata, "read_dictionary": coded, "page_checksum_verification": True}
            file = parquet.ParquetFile(self._file.opened(spans), pre_buffer=False, **options)
            for group in groups:
                # Threads of Arrow's own would not survive the fork of a loader's workers.
                table = file.reader.read_row_group(group, [self._places[name] for name in names], use_threads=False)
                for place, first, rows in pieces.get(group, ()):
                    # A slice would keep the whole group in memory.
                    whole = 2 * rows > table.num_rows or not names
                    tables[place] = table.slice(first, rows) if whole else _copied(table.slice(first, rows))
        return pa.concat_tables(tables or [table.slice(0, 0)])

    def _fetches(self, groups: list[int], names: list[str]) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
        """Row groups to fetch together, and the ranges of bytes that these columns take in them."""
        together, spans, size = [], [], 0
        for group in groups:
            together.append(group)
            for name in names:
                chunk = self._metadata.row_group(group).column(self._places[name])
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                spans.append((start, start + chunk.total_compressed_size))
                size += chunk.total_compressed_size
            if size > _FETCHED_AT_ONCE or group == groups[-1]:
                yield together, spans
                together, spans, size = [], [], 0

    def _footer(self) -> bytes:
        end = self._file.size - 8
        length, magic = struct.unpack("<I4s", self._file.read(max(0, end), end + 8)) if end > 0 else (0, b"")
        if magic != _MAGIC or length > end:
            raise ValueError("it does not end as a Parquet file does")
        return self._file.read(end - length, end)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ShardError, MemoryError):
            raise
        except (ValueError, LookupError, TypeError, OverflowError, OSError, pyarrow().ArrowException) as error:
            raise ShardError(
                f"{shown(self.url)} is not a manifest, or is damaged ({type(error).__name__}: {error}); "
                "write it again with `wds-stages index SHARDS --manifest FILE`"
            ) from error


def _parsed(footer: bytes) -> tuple[int, Any]:
    source = pyarrow().BufferReader(b"".join([_MAGIC, footer, struct.pack("<I", len(footer)), _MAGIC]))
    return zlib.crc32(footer), pyarrow("parquet").ParquetFile(source, thrift_string_size_limit=2**31 - 1).metadata


def _copied(table: Any) -> Any:
    pa = pyarrow()
    return pa.table([pa.concat_arrays(column.chunks) for column in table.columns], names=table.column_names)


def _merged(starts: Array, counts: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run, with neighbours joined."""
    starts, stops = starts[counts > 0], (starts + counts)[counts > 0]
    apart = np.flatnonzero(starts[1:] != stops[:-1])
    return zip([*starts[:1].tolist(), *starts[apart + 1].tolist()], [*stops[apart].tolist(), *stops[-1:].tolist()])


def _reopened(url: str, options: Mapping[str, Any], checksum: int) -> Manifest:
    manifest = Manifest(url, options)
    if manifest.checksum != checksum:
        raise ShardError(f"manifest {shown(url)} changed after this run opened it; start the run again")
    return manifest
