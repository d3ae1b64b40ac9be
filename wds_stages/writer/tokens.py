"""The samples in JSON Lines or Parquet files that have a column of tokens."""

from __future__ import annotations

import array
import contextlib
import datetime
import decimal
import io
import json
import numbers
import os
import pickle
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from ..core.errors import Problem
from ..storage.files import naming
from .rows import read_rows, table_files
from .tars import Encoded, Written, numbered

_USUAL_COLUMNS = ("input_ids", "tokens", "token_ids", "ids")


class TokenRows:
    """The rows of all the files at `path`. They wait in a scratch file, so that any number can be shuffled."""

    most_in_shard = 100_000

    def __init__(
        self, path: Path, column: str | None, fields: Sequence[str] | None, encoding: str | None, written: Written
    ) -> None:
        self._files = table_files(path)
        if not self._files:
            what = "holds no .jsonl or .parquet file" if path.is_dir() else "is not a folder or a file"
            raise ValueError(f"{path} {what}; pass a folder of images, audio or video, or JSON Lines or Parquet")
        self._path, self._column, self._fields = path, column, fields
        self._encoding, self._written = encoding, written
        self._arrays: list[str] = []  # the columns that are stored as .npy, the tokens first
        self._ends = array.array("q", [0])
        self._scratch: BinaryIO

    @contextlib.contextmanager
    def ready(self, scratch: Path) -> Iterator[int]:
        """Reads every row, and gives the number of samples."""
        with naming(scratch), tempfile.TemporaryFile(dir=scratch) as self._scratch:
            rows = (row for path in self._files for row in read_rows(path, self._encoding))
            for number, (place, row) in enumerate(tqdm(rows, "reading", unit="row", delay=1)):
                try:
                    fields = self._encoded(row)
                except Problem as problem:
                    raise ValueError(f"{place} {problem.text}") from None
                if fields is None:
                    self._written.skipped.append(f"{place} has no tokens")
                else:
                    self._ends.append(self._ends[-1] + self._scratch.write(pickle.dumps((numbered(number), fields))))
            self._scratch.flush()
            if len(self._ends) == 1:
                raise ValueError(f"{self._path} has no row with tokens")
            yield len(self._ends) - 1

    def sample(self, number: int) -> Encoded:
        start, stop = self._ends[number : number + 2]
        sample: Encoded = pickle.loads(os.pread(self._scratch.fileno(), stop - start, start))
        return sample

    def _encoded(self, row: dict[str, Any]) -> dict[str, bytes] | None:
        """None for a row with no tokens."""
        self._column = column = self._column or _token_column(row)
        if column not in row:
            raise Problem(f"has no column {column!r}, only {list(row)}; mend it, or correct --column")
        if row[column] is None or (_is_list(row[column]) and not len(row[column])):
            return None
        if not self._arrays:
            self._arrays = self._array_columns(column, row)
        kept = {k: v for k, v in row.items() if self._fields is None or k == column or k in self._fields}
        fields = {_field(name): _npy(name, kept.pop(name)) for name in self._arrays if kept.get(name) is not None}
        if rest := {name: value for name, value in kept.items() if name not in self._arrays}:
            fields["json"] = json.dumps(rest, default=_plain).encode()
        return fields

    def _array_columns(self, column: str, row: dict[str, Any]) -> list[str]:
        """The first row with tokens decides: they are the lists of whole numbers as long as its tokens."""
        _npy(column, row[column])
        if missing := [name for name in self._fields or () if name not in row]:
            raise Problem(f"has no column {missing[0]!r}, only {list(row)}; correct --fields")
        alike = [k for k, v in row.items() if k != column and _is_list(v) and len(v) == len(row[column])]
        others = [name for name in alike if _is_tokens(row[name]) or _is_labels(name, row[name])]
        names = [column, *others]
        if len(set(map(_field, names))) < len(names):
            raise Problem(f"has columns that would be stored under one name, among {names}; rename one")
        return names


def _field(column: str) -> str:
    """Readers of tars put a field's name in lower case, and pass over one that starts with "_"."""
    return re.sub(r"[^\w-]", "_", column.lower()).lstrip("_") + ".npy"


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, np.ndarray))


def _is_tokens(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and all(isinstance(each, (int, np.integer)) for each in value)


def _is_labels(name: str, value: Any) -> bool:
    """Some tools write whole numbers as 5.0, and labels that went to JSON would be missed only in training."""
    return name.lower() == "labels" and any(isinstance(each, numbers.Real) for each in value)


def _token_column(row: dict[str, Any]) -> str:
    lists = [name for name, value in row.items() if _is_tokens(value)]
    usual = [name for wanted in _USUAL_COLUMNS for name in row if name.lower() == wanted]
    if found := [name for name in usual if name in lists] or (lists if len(lists) == 1 else usual):
        return found[0]
    if lists:
        raise Problem(f"has several columns that may be its tokens, {lists}; say which with --column")
    raise Problem(f"has no list of whole numbers among {list(row)}; tokenize the text first, or pass --column")


def _npy(column: str, value: Any) -> bytes:
    """Whole numbers as int32, which holds any vocabulary and the -100 of labels."""
    given = tokens = None
    with contextlib.suppress(ValueError), np.errstate(invalid="ignore"):  # lists of unequal lists
        given = np.asarray(value)
        tokens = given.astype("<i4") if given.ndim == 1 and given.dtype.kind in "biuf" else None
    if given is None or tokens is None or not np.array_equal(tokens, given):
        raise Problem(f"has {value!r:.60} in {column!r}, which must be a list of 32-bit whole numbers; mend it")
    out = io.BytesIO()
    np.save(out, tokens)
    return out.getvalue()


def _plain(value: Any) -> Any:
    """Parquet's values that JSON has no form for."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (decimal.Decimal, datetime.timedelta, uuid.UUID)):
        return str(value)
    raise Problem(f"has {type(value).__name__}, which JSON cannot hold; name the other columns to keep with --fields")
