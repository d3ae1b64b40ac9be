"""Rewrites a table as files that processes can map and search. Only a few batches are ever in memory.

In the folder, `rows` is an Arrow file whose first column is the key, `hashes` the keys' hashes in rising
order, `places` each one's batch and row in it, and `about` the seed of the hashes, a digest of the rows,
and the shards that they name.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ....core.shape import Array
from ...values import ArrowValues, as_type, common_type, is_json, pyarrow
from ..key_hash import hash_keys
from .match import SHARD, Match, combined, readable, table_values

VERSION = 2
ROW_BITS = 16  # a place is its batch's number, and then so many bits for its row
_SORTED_AT_ONCE = 1 << 21
_PAIR = np.dtype([("hash", "<u8"), ("place", "<i8")])
_KEY = "__key__"
_TWICE = "keep one row for each key, or name the shard too, as in on=('shard', 'key'), to=('url', 'key')"


def build(folder: Path, batches: Iterable[tuple[str, Any]], match: Match, name: str) -> None:
    """`batches` are Arrow tables, each with the name of its file."""
    pa, shards = pyarrow(), set[str]()
    with tempfile.TemporaryFile(dir=folder) as spill:
        sizes, types = [], dict[str, set[Any]]()
        for file, batch in batches:
            table, sink = _cleaned(batch, match, file, shards), pa.BufferOutputStream()
            for field in table.schema:
                types.setdefault(field.name, set()).add(field.type)
            if table.num_rows:
                with pa.ipc.new_stream(sink, table.schema) as stream:
                    stream.write_table(table)
                sizes.append(spill.write(sink.getvalue()))
        if not sizes:
            raise ValueError(f"table {name} has no rows")

        def tables() -> Iterator[Any]:
            spill.seek(0)
            return (pa.ipc.open_stream(spill.read(size)).read_all() for size in sizes)

        schema = _exact_schema(types, tables())
        digest = _write_rows(folder / "rows", (_conformed(table, schema) for table in tables()), schema)
    seed = next(seed for seed in itertools.count() if _write_hashes(folder, seed, name))
    (folder / "about").write_text(json.dumps({"seed": seed, "digest": digest, "shards": sorted(shards)}))


def in_memory(batches: Iterable[tuple[str, Any]], match: Match, name: str) -> Any:
    """As one Arrow table whose first column has the keys, which need not differ."""
    tables, types = [_cleaned(batch, match, file, set()) for file, batch in batches], dict[str, set[Any]]()
    for field in (field for table in tables for field in table.schema):
        types.setdefault(field.name, set()).add(field.type)
    if not sum(table.num_rows for table in tables):
        raise ValueError(f"table {name} has no rows")
    schema = _exact_schema(types, tables)
    return pyarrow().concat_tables(_conformed(table, schema) for table in tables)


def _cleaned(table: Any, match: Match, file: str, shards: set[str]) -> Any:
    """With its keys first, and without the index that pandas adds or any other column with no name of its own.

    The shards that it names are added to `shards`.
    """
    pa, compute, parts = pyarrow(), pyarrow("compute"), []
    if twice := [name for name, count in Counter(table.column_names).items() if count > 1 and name]:
        raise ValueError(f"table {file} has two columns named {twice[0]!r}; remove one")
    for on, to in zip(match.on, match.to):
        if on not in table.column_names:
            raise ValueError(f"table {file} has no column {on!r}, only {table.column_names}; name the keys' with on=")
        keys = _plain(table[on])
        if not any(is_a(keys.type) for is_a in (pa.types.is_integer, pa.types.is_large_string, pa.types.is_null)):
            raise ValueError(f"table {file} has keys of type {keys.type} in {on!r}; write them as text, as in '000123'")
        keys = keys.cast(pa.large_string())
        if (at := compute.index(compute.equal(keys.fill_null(""), ""), True).as_py()) >= 0:
            raise ValueError(f"table {file} has a row with no {on!r}: {str(table.slice(at, 1).to_pylist()[0])[:200]}")
        parts.append(keys := table_values(keys, to))
        shards.update(keys.unique().to_pylist() if to == SHARD else ())
    others = {n: _plain(a) for n, a in zip(table.column_names, table.columns) if n and n not in match.on}
    return pa.table({_KEY: combined(parts)} | {name: array for name, array in others.items() if name[:2] != "__"})


def _exact_schema(types: Mapping[str, set[Any]], tables: Iterable[Any]) -> Any:
    """For each column, a type that changes none of its values. JSON is the last resort."""
    pa = pyarrow()
    choices = {name: [common_type(kinds)] for name, kinds in types.items()}
    mixed = [name for name, kinds in types.items() if len(kinds - {pa.null()}) > 1 and not is_json(choices[name][0])]
    for name in mixed:
        choices[name] += [pa.uint64()] * pa.types.is_integer(choices[name][0])
    for table in tables if mixed else ():
        for name in set(mixed).intersection(table.column_names):
            choices[name] = [kind for kind in choices[name] if _holds(kind, table[name])]
    return pa.schema({name: (*kinds, pa.json_())[0] for name, kinds in choices.items()})


def _holds(kind: Any, array: Any) -> bool:
    try:
        array.cast(kind, safe=True)
    except pyarrow().ArrowException:
        return False
    return True


def _plain(array: Any) -> Any:
    pa = pyarrow()
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if array.type in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if array.type in (pa.binary(), pa.binary_view()) else array


def _conformed(table: Any, schema: Any) -> Any:
    pa, arrays = pyarrow(), dict(zip(table.column_names, table.columns))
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
                raise ValueError(f"table {name} has the key {readable(first)} twice; {_TWICE}")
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
