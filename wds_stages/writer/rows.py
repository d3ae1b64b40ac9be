"""Finds JSON Lines and Parquet files, and reads them row by row."""

from __future__ import annotations

import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from ..core.extras import need
from .folder import walk

_TABLE = re.compile(r".*\.(parquet|(jsonl|ndjson)(\.gz)?)", re.IGNORECASE | re.DOTALL)
# Where a row is, for messages, and its values by column.
Row: TypeAlias = tuple[str, dict[str, Any]]


def table_files(path: Path) -> list[Path]:
    """One file, the tables in a folder, or the files that a pattern matches."""
    if path.is_dir():
        return [parent / name for parent, names in walk(path) for name in names if _TABLE.fullmatch(name)]
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))


def read_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open(path, "rb") as file:
        magic = file.peek(4)[:4]
        if magic == b"PAR1":
            yield from _parquet_rows(path)
            return
        try:
            yield from _json_rows(path, gzip.GzipFile(fileobj=file) if magic[:2] == b"\x1f\x8b" else file, encoding)
        except UnicodeError:
            raise ValueError(
                f"{path} is neither Parquet nor JSON Lines in Unicode; save it as UTF-8, or name its encoding, "
                "as in --encoding cp1252"
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is cut short or damaged ({error}); copy it again") from None


def _json_rows(path: Path, file: Any, encoding: str | None) -> Iterator[Row]:
    lines = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)[:4]))
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):  # files that were joined keep their byte-order marks
            continue
        place = f"line {number} of {path}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place} is not valid JSON ({error}); JSON Lines has one whole object a line") from None
        if not isinstance(row, dict):
            raise ValueError(f'{place} is no object; JSON Lines has one a line, such as {{"input_ids": [5, 6]}}')
        yield place, row


def _parquet_rows(path: Path) -> Iterator[Row]:
    arrow, number = need("pyarrow", "tables"), 0

    def values(column: Any) -> Any:
        # Tokens stay in NumPy, many times quicker than as Python's numbers.
        is_list = arrow.types.is_list(column.type) or arrow.types.is_large_list(column.type)
        if is_list and arrow.types.is_integer(column.type.value_type) and not column.values.null_count:
            return column.to_numpy(zero_copy_only=False)
        return column.to_pylist()

    try:
        for batch in need("pyarrow.parquet", "tables").ParquetFile(path).iter_batches(1024):
            for row in zip(*map(values, batch.columns)):
                number += 1
                yield f"row {number} of {path}", dict(zip(batch.schema.names, row))
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is cut short or damaged ({error}); copy it again") from None
