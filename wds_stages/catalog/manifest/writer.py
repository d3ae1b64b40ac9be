"""Writes a manifest from its shards' rows, which may come in any order."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from ...media.kinds import REVISION
from ..columns import Column
from ..tar.source import block_draw
from ..values import as_type, common_type, pyarrow
from . import layout
from .file import HEADER, VERSION, Listed

# A block should be a few row groups. Each also adds to the footer, which every rank reads.
_GROUPS, _LEAST_ROWS, _MOST_ROWS = 256, 1 << 12, 1 << 18


class Writer:
    """Sets each shard's rows aside in `spill`, since their order and their types are known only at the end."""

    def __init__(self, columns: Sequence[Column], spill: BinaryIO) -> None:
        self.described, self._spill = layout.describe(columns), spill
        self._fields: set[str] = set()
        self._always: set[str] | None = None
        self._shards: dict[str, tuple[Listed, int, int]] = {}  # with the offset and size of its rows
        self._types: dict[str, set[Any]] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._shards

    def note_fields(self, fields: Iterable[str], always: Iterable[str]) -> None:
        """The fields of some shards' samples, and those that none of them lacks."""
        self._fields.update(fields)
        self._always = set(always) if self._always is None else self._always.intersection(always)

    def add(self, shards: Sequence[Listed], columns: Sequence[Any]) -> None:
        """`columns` run through these shards in turn."""
        pa, start = pyarrow(), 0
        table = pa.table(layout.to_arrays(self.described, columns, sum(shard.samples for shard in shards)))
        for field in table.schema:
            self._types.setdefault(field.name, set()).add(field.type)
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        for shard in shards:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
                stream.write_table(table.slice(start, shard.samples))
            self._shards[shard.path] = shard, self._spill.tell(), self._spill.write(sink.getvalue())
            start += shard.samples

    def blank_fields(self) -> list[str]:
        """The JSON fields that no sample has."""
        fields = [entry for entry in self.described.values() if "field" in entry]
        return [entry["field"] for entry in fields if self._types[entry["parts"]["value"]] == {pyarrow().null()}]

    def write(self, file: BinaryIO, paths: Sequence[str], errors: Sequence[tuple[int, str]]) -> int:
        """Lists these of the added shards, and gives their number of samples."""
        shards = [self._shards[path][0] for path in paths]
        names = [name for entry in self.described.values() for name in entry["parts"].values() if name in self._types]
        types = {layout.SHARD: pyarrow().string()} | {name: common_type(self._types[name]) for name in names}
        schema, samples = pyarrow().schema(types), sum(shard.samples for shard in shards)
        rows = min(max(samples // _GROUPS, _LEAST_ROWS), _MOST_ROWS)
        with parquet_writer(file, schema) as writer:
            for table in self._groups([shards[number] for number in block_draw(len(shards))], schema, rows):
                writer.write_table(table, row_group_size=rows)
            fields = sorted(self._fields), sorted(self._always or ())
            writer.add_key_value_metadata(header(shards, self.described, *fields, errors))
        return samples

    def _groups(self, shards: Sequence[Listed], schema: Any, rows: int) -> Iterator[Any]:
        pa, held, count = pyarrow(), [], 0
        for shard in tqdm(shards, desc="writing", unit="shard", delay=1):
            held.append(self._table(shard, schema))
            count += shard.samples
            if count >= rows:
                table, rest = pa.concat_tables(held), count % rows
                yield table.slice(0, count - rest)
                held, count = [table.slice(count - rest)], rest
        if count:
            yield pa.concat_tables(held)

    def _table(self, shard: Listed, schema: Any) -> Any:
        pa, (_, offset, size) = pyarrow(), self._shards[shard.path]
        self._spill.seek(offset)
        table = pa.ipc.open_stream(self._spill.read(size)).read_all()
        name = shard.path.encode("utf-8", "backslashreplace").decode()
        arrays = dict(zip(table.column_names, table.columns)) | {layout.SHARD: pa.repeat(name, shard.samples)}
        absent = pa.nulls(shard.samples)
        return pa.table([as_type(arrays.get(field.name, absent), field.type) for field in schema], schema=schema)


def parquet_writer(file: Any, schema: Any) -> Any:
    return pyarrow("parquet").ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name != "key"],
        column_encoding={"key": "DELTA_BYTE_ARRAY"},
        write_statistics=False,
        write_page_checksum=True,
    )


def header(
    shards: Sequence[Listed],
    described: Mapping[str, Any],
    fields: Sequence[str],
    always: Sequence[str],
    errors: Sequence[tuple[int, str]],
) -> dict[str, str]:
    """What the footer says of the shards, whose rows stand in the order of `block_draw`."""
    table = dict(zip(Listed._fields, zip(*shards)))
    counts, order = np.array(table["samples"], np.int64), block_draw(len(shards))
    first_rows = np.empty_like(counts)
    first_rows[order] = counts[order].cumsum() - counts[order]
    facts = {"version": VERSION, "revision": REVISION, "columns": described, "errors": errors}
    facts |= {"fields": fields, "always": always}
    return {HEADER: json.dumps(facts | {"shards": table | {"first_row": first_rows.tolist()}}, separators=(",", ":"))}
