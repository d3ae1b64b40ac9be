"""Finds a table's files, and reads them as Arrow tables of a few rows each."""

from __future__ import annotations

import glob
import itertools
import os
import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....core.errors import OutageError, ShardError
from ....core.naming import shown
from ....storage.cells import Cells
from ....storage.shard import Shard
from ....storage.tables import NoHeader, TableFile, batches, partitions
from ....storage.urls import Urls, expand, local_path
from ...values import pyarrow, typed

_NAME = re.compile(r"[^.].*\.(?:(parquet|pq)|(csv|tsv|txt|jsonl|ndjson|json)(?:\.(?:gz|bz2|xz))?)", re.IGNORECASE)
_CSV = ("csv", "tsv", "txt")


def table_files(table: Urls, options: Mapping[str, Any]) -> list[TableFile]:
    """From a file, a pattern, a list, or a local folder of Parquet files."""
    items = [table] if isinstance(table, (str, os.PathLike)) else list(table)
    if isinstance(table, Mapping) or not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise TypeError(
            f"a table must be paths or an Arrow table, not this {type(table).__name__}; see pyarrow.table()"
        )
    try:
        urls = expand([each for item in items for each in _parquet_in(os.fspath(item)) or [os.fspath(item)]], options)
    except OutageError:
        raise
    except ShardError:
        raise FileNotFoundError(f"there is no table at {[shown(str(item)) for item in items]}") from None
    for url in urls:
        if (path := local_path(url)) is not None and not os.path.isfile(path):
            raise FileNotFoundError(f"there is no table at {url}; check the path")
        _format(url)
    return [TableFile(url, options, other_encodings=False) for url in urls]


def _parquet_in(folder: str) -> list[str]:
    """A folder's own files, and those of its partitions."""
    start = glob.escape(os.path.expanduser(folder))
    own, below = (sorted(glob.glob(os.path.join(start, pattern))) for pattern in ("*.parquet", "*=*"))
    return [*own, *(file for partition in below if os.path.isdir(partition) for file in _parquet_in(partition))]


def read_batches(files: Sequence[TableFile], on: Sequence[str], scratch: Path) -> Iterator[tuple[str, Any]]:
    """Arrow tables, whose types may differ, each with the name of its file."""
    pa = pyarrow()
    from_folders = dict(zip(map(id, files), partitions([Shard(file.url, {}).identity for file in files])))
    sheets = [file for file in files if _format(file.url) in _CSV]
    others = (
        (file, table)
        for file in files
        if _format(file.url) not in _CSV
        for table in (_json_tables(file, on) if "json" in _format(file.url) else file.parquet_batches())
    )
    for file, table in itertools.chain(others, _csv_tables(sheets, on, scratch)):
        for name, value in from_folders[id(file)].items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(value, table.num_rows))
        yield str(file), table


def _format(url: str) -> str:
    found = _NAME.fullmatch(shown(url).partition("?")[0].rpartition("/")[2])
    if found is None:
        raise ValueError(f"join() reads files that end in .parquet, .csv, .tsv or .jsonl, not {shown(url)}; export it")
    return (found[1] or found[2]).lower()


def _table(columns: Mapping[str, Sequence[Any]]) -> Any:
    return pyarrow().table({name: typed(values) for name, values in columns.items()})


def _json_tables(file: TableFile, on: Sequence[str]) -> Iterator[Any]:
    for lines in batches(file.json_rows(), lambda line: line[2]):
        rows = [row for _, row, _ in lines]
        columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(itertools.chain(*rows))}
        keys = {name: [str(v) if type(v) is int else v for v in columns[name]] for name in on if name in columns}
        yield _table(columns | keys)


def _csv_tables(files: Sequence[TableFile], on: Sequence[str], scratch: Path) -> Iterator[tuple[TableFile, Any]]:
    """The cells wait in `scratch` until all have been seen, since only then are their types known."""
    wanted, read, cells = {name.lower(): name for name in on}, [], Cells(f"table {files[0]}" if files else "")
    with tempfile.TemporaryFile(dir=scratch) as spill:
        for file in files:
            try:
                with file.csv_rows(lambda names: set(wanted) <= {name.lower() for name in names}) as sheet:
                    header = sheet.header
                    if not set(on) <= set(header):  # they are in another letter case, and so the other names will be
                        header = [wanted.get(name.lower(), name.lower()) for name in header]
                    for rows in batches((row for _, row in sheet.rows), lambda row: sum(map(len, row))):
                        pickle.dump(cells.note_rows(header, rows, sheet.delimiter, keys=on), spill)
                        read.append(file)
            except NoHeader as error:
                raise ValueError(
                    f"table {file} has no column {' and '.join(map(repr, on))}: it begins {error.args[0]!r}; "
                    "give it a header, and name the column of keys with on="
                ) from None
        spill.seek(0)
        for file in read:
            yield file, _table({name: cells.converted(name, own) for name, own in pickle.load(spill).items()})
