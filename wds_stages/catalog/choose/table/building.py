"""Rewrites a table as files that processes can map and search. Only a few batches are ever in memory.

In the folder, `rows` is an Arrow file whose first column is the key, `hashes` the keys' hashes in rising
order, `places` each one's batch and row in it, and `about` the seed of the hashes and a digest of the rows.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ....core.shape import Array
from ...values import ArrowValues, as_type, common_type, pyarrow
from ..key_hash import hash_keys
from .spreadsheet import Spreadsheets

VERSION = 1
ROW_BITS = 16  # a place is its batch's number, and then so many bits for its row
_SORTED_AT_ONCE = 1 << 21
_PAIR = np.dtype([("hash", "<u8"), ("place", "<i8")])


def build(folder: Path, batches: Iterable[tuple[str, Any]], on: str, sheets: Spreadsheets, name: str) -> None:
    """`batches` are Arrow tables, each with the name of its file."""
    pa = pyarrow()
    with tempfile.TemporaryFile(dir=folder) as spill:
        sizes, written = [], set()
        types: dict[str, set[Any]] = {on: {pa.large_string()}}
        for file, batch in batches:
            table, sink = _cleaned(batch, on, file), pa.BufferOutputStream()
            for field in table.schema:
                from_text = _is_text(table) and field.name != on
                written.update([field.name] * from_text)
                types.setdefault(field.name, set()).update([field.type] * (not from_text))
            if table.num_rows:
                with pa.ipc.new_stream(sink, table.schema) as stream:
                    stream.write_table(table)
                sizes.append(spill.write(sink.getvalue()))
        if not sizes:
            raise ValueError(f"table {name} has no rows")
        for column in written:
            types[column].add(sheets.type_of(column))
        schema = pa.schema({column: common_type(kinds) for column, kinds in types.items()})
        spill.seek(0)
        tables = (pa.ipc.open_stream(spill.read(size)).read_all() for size in sizes)
        digest = _write_rows(folder / "rows", (_conformed(table, schema, sheets) for table in tables), schema)
    seed = next(seed for seed in itertools.count() if _write_hashes(folder, seed, name))
    (folder / "about").write_text(json.dumps({"seed": seed, "digest": digest}))


def _is_text(table: Any) -> bool:
    return b"spreadsheet" in (table.schema.metadata or {})


def _cleaned(table: Any, on: str, file: str) -> Any:
    """With its keys as text, and without the index that pandas adds or any other column with no name of its own."""
    pa, compute = pyarrow(), pyarrow("compute")
    if twice := [name for name, count in Counter(table.column_names).items() if count > 1 and name]:
        raise ValueError(f"table {file} has two columns named {twice[0]!r}; remove one")
    if on not in table.column_names:
        raise ValueError(f"table {file} has no column {on!r}, only {table.column_names}; name the keys' with on=")
    arrays = {n: _plain(a) for n, a in zip(table.column_names, table.columns) if n == on or (n and n[:2] != "__")}
    keys = arrays[on]
    if not any(is_kind(keys.type) for is_kind in (pa.types.is_integer, pa.types.is_large_string, pa.types.is_null)):
        raise ValueError(f"table {file} has keys of type {keys.type} in {on!r}; write them as text, as in '000123'")
    arrays[on] = keys = keys.cast(pa.large_string())
    if (at := compute.index(compute.equal(keys.fill_null(""), ""), True).as_py()) >= 0:
        raise ValueError(f"table {file} has a row with no {on!r}: {str(table.slice(at, 1).to_pylist()[0])[:200]}")
    return pa.table(arrays, metadata=table.schema.metadata if _is_text(table) else None)


def _plain(array: Any) -> Any:
    pa = pyarrow()
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if array.type in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type in (pa.binary(), pa.binary_view()) else array


def _conformed(table: Any, schema: Any, sheets: Spreadsheets) -> Any:
    pa, arrays = pyarrow(), dict(zip(table.column_names, table.columns))
    if _is_text(table):
        arrays = {name: sheets.converted(name, array) for name, array in arrays.items()}
    return pa.table([as_type(arrays.get(f.name, pa.nulls(table.num_rows)), f.type) for f in schema], schema=schema)


def _write_rows(path: Path, tables: Iterable[Any], schema: Any) -> str:
    """Gives the file's digest."""
    with open(path, "wb") as file, pyarrow().ipc.new_file(file, schema) as writer:
        for table in tables:
            writer.write_table(table.combine_chunks(), max_chunksize=1 << ROW_BITS)
    digest = hashlib.blake2b(digest_size=10)
    with open(path, "rb") as written:
        while block := written.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _write_hashes(folder: Path, seed: int, name: str) -> bool:
    """Sorts runs of hashes, and then merges them a range at a time. Gives False if two keys have one hash."""
    rows = pyarrow().ipc.open_file(pyarrow().memory_map(str(folder / "rows")))
    with (
        tempfile.TemporaryFile(dir=folder) as spill,
        open(folder / "hashes", "wb") as hashes,
        open(folder / "places", "wb") as places,
    ):
        runs = [spill.write(run.data) // _PAIR.itemsize for run in _sorted_runs(rows, seed)]
        spill.flush()
        pairs = np.split(np.memmap(spill, _PAIR, "r"), np.cumsum(runs)[:-1])
        edges = np.array([number * 2**64 // len(runs) for number in range(1, len(runs))], np.uint64)
        for pieces in zip(*(np.split(run, run["hash"].searchsorted(edges)) for run in pairs)):
            merged = _sorted(pieces)
            for at in np.flatnonzero(merged["hash"][1:] == merged["hash"][:-1])[:1]:
                first, second = (_key(rows, place) for place in merged["place"][at : at + 2].tolist())
                if first != second:
                    return False
                raise ValueError(f"table {name} has the key {first!r} twice; keep one row for each key")
            hashes.write(merged["hash"].tobytes())
            places.write(merged["place"].tobytes())
    return True


def _sorted_runs(rows: Any, seed: int) -> Iterator[Array]:
    held, count = [], 0
    for number in range(rows.num_record_batches):
        keys = ArrowValues(rows.get_batch(number).column(0)).text()
        held.append(pairs := np.empty(len(keys), _PAIR))
        pairs["hash"], pairs["place"] = hash_keys(keys, seed), (number << ROW_BITS) + np.arange(len(keys))
        count += len(keys)
        if count >= _SORTED_AT_ONCE or number == rows.num_record_batches - 1:
            yield _sorted(held)
            held, count = [], 0


def _sorted(pieces: Iterable[Array]) -> Array:
    pairs = np.concatenate(list(pieces))
    return pairs.take(pairs["hash"].argsort())


def _key(rows: Any, place: int) -> str:
    batch, row = divmod(place, 1 << ROW_BITS)
    return str(rows.get_batch(batch).column(0)[row].as_py())
