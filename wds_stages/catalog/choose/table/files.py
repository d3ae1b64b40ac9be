"""Reads a table's files, a batch of rows at a time."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from ....core.errors import OutageError, ShardError
from ....core.naming import shown
from ....storage.ranges import Ranges
from ....storage.shard import Shard
from ....storage.text import marked_encoding
from ....storage.urls import Urls, expand, local_path
from ...values import pyarrow, typed
from .batches import batch_rows, batches
from .spreadsheet import Spreadsheets

_NAME = re.compile(r"[^.].*\.(?:(parquet|pq)|(csv|tsv|txt|jsonl|ndjson|json)(?:\.(?:gz|bz2|xz))?)", re.IGNORECASE)


def table_files(table: Urls, options: Mapping[str, Any]) -> list[str]:
    """From a file, a pattern, a list, or a local folder of Parquet files."""
    items = [table] if isinstance(table, (str, os.PathLike)) else list(table)
    if isinstance(table, Mapping) or not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise TypeError(f"join() takes paths or an Arrow table, not this {type(table).__name__}; see pyarrow.table()")
    items = [os.path.join(item, "*.parquet") if os.path.isdir(item) else item for item in items]
    try:
        urls = expand(items, options)
    except OutageError:
        raise
    except ShardError:
        raise FileNotFoundError(f"join() finds no table at {[shown(str(item)) for item in items]}") from None
    for url in urls:
        if (path := local_path(url)) is not None and not os.path.isfile(path):
            raise FileNotFoundError(f"join() finds no table at {url}; check the path")
        _format(url)
    return urls


def read_batches(url: str, options: Mapping[str, Any], on: str, sheets: Spreadsheets) -> Iterator[Any]:
    """Arrow tables, whose types may differ. A CSV's columns are text until `sheets` has seen them all."""
    form = _format(url)
    try:
        if form in ("parquet", "pq"):
            file = pyarrow("parquet").ParquetFile(
                Ranges(url, options).opened([]), buffer_size=1 << 20, pre_buffer=False
            )
            yield file.schema_arrow.empty_table()
            size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            rows = batch_rows(file.metadata.num_rows, size)
            yield from map(pyarrow().table, file.iter_batches(rows, use_threads=False))
        else:
            with _text(url, options) as text:
                yield from _json_lines(text, url, on) if "json" in form else sheets.read(text, shown(url))
    except UnicodeError as error:
        raise ValueError(
            f"table {shown(url)} is not UTF-8 text ({error}), and nothing in it says what it is; save it as UTF-8. "
            'In Excel that is Save As, with the type "CSV UTF-8" rather than "CSV"'
        ) from None
    except (pyarrow().ArrowException, OSError) as error:
        raise ValueError(f"table {shown(url)} cannot be read ({error}); write it again") from error


def _format(url: str) -> str:
    found = _NAME.fullmatch(shown(url).partition("?")[0].rpartition("/")[2])
    if found is None:
        raise ValueError(f"join() reads files that end in .parquet, .csv, .tsv or .jsonl, not {shown(url)}; export it")
    return (found[1] or found[2]).lower()


@contextlib.contextmanager
def _text(url: str, options: Mapping[str, Any]) -> Iterator[TextIO]:
    with Shard(url, options).open() as stream:
        yield io.TextIOWrapper(stream, marked_encoding(stream.peek(4)) or "utf-8")  # type: ignore[attr-defined]


def _json_lines(text: TextIO, url: str, on: str) -> Iterator[Any]:
    name = shown(url)
    for lines in batches(((n, line) for n, line in enumerate(text, 1) if line.strip()), lambda line: len(line[1])):
        batch = [_json_row(line, f"table {name}, line {n},", on) for n, line in lines]
        names: Sequence[str] = list(dict.fromkeys(itertools.chain.from_iterable(batch)))
        yield pyarrow().table({each: typed([row.get(each) for row in batch]) for each in names})


def _json_row(line: str, place: str, on: str) -> dict[str, Any]:
    try:
        row = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not JSON ({error}); write one object a line") from None
    if not isinstance(row, dict):
        raise ValueError(f'{place} is not a JSON object; write one a line, as in {{"{on}": "000123", "txt": "..."}}')
    return row | {on: str(row[on])} if type(row.get(on)) is int else row
