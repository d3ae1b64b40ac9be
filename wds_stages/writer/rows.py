"""The rows of JSON Lines files, of Parquet files, or of a Hugging Face dataset."""

from __future__ import annotations

import datetime
import decimal
import json
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..core.errors import Problem
from ..core.extras import need
from ..media.kinds import extension
from ..storage.cells import CAPTIONS
from ..storage.tables import TableFile, partitions
from .encode import ENCODERS

# Where a row is, for messages, and its values by column.
Row: TypeAlias = tuple[str, dict[str, Any]]
_AT_ONCE = 256


def file_rows(paths: Sequence[Path], encoding: str | None) -> Iterator[Row]:
    urls = [str(path.absolute()) for path in paths]
    for path, url, from_folders in zip(paths, urls, partitions(urls)):
        with open(path, "rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        table = TableFile(url, encoding=encoding)
        if is_parquet:
            rows = _arrow_rows(table.parquet_batches(), str(path))
        else:
            rows = ((f"line {number} of {path}", row) for number, row, _ in table.json_rows())
        yield from ((place, from_folders | row) for place, row in rows) if from_folders else rows


def dataset_rows(given: Any) -> Iterator[Row] | None:
    """None unless it is a table of Hugging Face's `datasets`."""
    if (datasets := sys.modules.get("datasets")) is None or not hasattr(datasets, "IterableDataset"):
        return None
    if isinstance(given, (datasets.DatasetDict, datasets.IterableDatasetDict)):
        raise TypeError(f"write_shards takes one split of a dataset; choose among {list(given)}, as in ds['train']")
    if not isinstance(given, (datasets.Dataset, datasets.IterableDataset)):
        return None
    names = given.column_names or ()
    if "__key__" in names and all(name.startswith("__") or extension(name) in ENCODERS for name in names):
        return None  # it was loaded from shards, and its rows are samples
    form = given.format if isinstance(given, datasets.Dataset) else {"type": None}
    if form["type"] == "custom":
        raise ValueError("write_shards writes a dataset as it is stored; apply its transform with .map() first")
    return _arrow_rows(given.with_format("arrow").iter(_AT_ONCE), "the dataset")


def _arrow_rows(tables: Iterable[Any], name: str) -> Iterator[Row]:
    types, number = need("pyarrow", "tables").types, 0

    def values(column: Any) -> Any:
        # Tokens stay in NumPy, many times faster than as Python's numbers.
        is_list = types.is_list(column.type) or types.is_large_list(column.type)
        if is_list and types.is_integer(column.type.value_type) and not column.values.null_count:
            return column.to_numpy(zero_copy_only=False)
        return column.to_pylist()

    for table in tables:
        for batch in table.to_batches(_AT_ONCE):
            for row in zip(*map(values, batch.columns)):
                number += 1
                yield f"row {number} of {name}", dict(zip(batch.schema.names, row))


def field_name(column: str) -> str:
    """Readers of tars put a field's name in lower case, and pass over one that starts with "_"."""
    return re.sub(r"[^\w.-]", "_", column.lower()).lstrip("_.")


def caption_in(row: dict[str, Any]) -> str | None:
    return next((row[name] for name in CAPTIONS if isinstance(row.get(name), str)), None)


def as_json(values: dict[str, Any]) -> bytes:
    return _ENCODER.encode(values).encode()


def _plain(value: Any) -> Any:
    """Parquet's values that JSON has no form for."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (decimal.Decimal, datetime.timedelta, uuid.UUID)):
        return str(value)
    raise Problem(f"has {type(value).__name__}, which JSON cannot hold; leave that column out")


_ENCODER = json.JSONEncoder(default=_plain)
