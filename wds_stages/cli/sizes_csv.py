"""Reads a table of sizes as people and spreadsheets save it."""

from __future__ import annotations

import csv
import gzip
import io
import math
import re
import zlib
from pathlib import Path

import numpy as np

from ..catalog.choose.table.spreadsheet import DELIMITERS, TITLE_ROWS
from ..core.shape import Array, Sizes
from ..storage.text import decode_text

# Each column's names, the preferred first.
_NAMES = {
    "height": ("height", "h"),
    "width": ("width", "w"),
    "length": ("length", "frames", "num_frames", "tokens", "num_tokens", "duration", "seconds"),
}
_SECONDS = ("duration", "seconds")
_GROUPED = r"[1-9]\d{0,2}([,.' \u00a0\u202f]\d{3})+"


def read_sizes(path: Path, encoding: str | None = None) -> Sizes:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        header, columns, rows = _table(decode_text(data, path, encoding), path)
    except (EOFError, zlib.error, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as CSV ({error}); save it again") from None
    if not rows:
        raise ValueError(f"{path} has no rows under its header")
    if rows[-1][1][0].lower().rstrip(":") in ("total", "sum", "mean", "average"):
        raise ValueError(f"{path}, line {rows[-1][0]}, is a {rows[-1][1][0]!r} row, not a sample; remove it")
    for line, row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"{path}, line {line}, has more cells than the header; quote numbers that hold a comma")
    return Sizes(**{axis: _numbers(rows, at, header[at], path) for axis, at in columns.items()})


def _name(cell: str) -> str:
    """ "Width (px)" is "width"."""
    return re.sub(r"[\s-]+", "_", re.sub(r"\s*[(\[](px|pixels|s|sec|seconds)[)\]]$", "", cell.strip().lower()))


def _table(text: str, path: Path) -> tuple[list[str], dict[str, int], list[tuple[int, list[str]]]]:
    """The header, where each column is, and the other rows with their line numbers."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for row, _ in zip(reader, range(TITLE_ROWS)):
            header = [_name(cell) for cell in row]
            found = {axis: next((n for n in names if n in header), None) for axis, names in _NAMES.items()}
            columns = {axis: header.index(name) for axis, name in found.items() if name}
            if not columns or ("height" in columns) != ("width" in columns):
                continue
            if twice := [header[at] for at in columns.values() if header.count(header[at]) > 1]:
                raise ValueError(f"{path} has two columns named {twice[0]}; remove one")
            if len(header) == 1 and delimiter == ",":
                break  # a lone column has no delimiter, so a comma in it is part of a number
            cells = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            return (header, columns, [(n, row) for n, row in cells if any(row) and list(map(_name, row)) != header])
    raise ValueError(f"{path} needs a header that names height and width, or one of {', '.join(_NAMES['length'])}")


def _numbers(rows: list[tuple[int, list[str]]], at: int, name: str, path: Path) -> Array:
    """Pixels, frames and tokens are whole, so a mark before three digits groups thousands. Seconds are not."""
    cells = [row[at] if at < len(row) else "" for _, row in rows]
    counts = name not in (*_SECONDS, "length")
    decimal_comma = any(re.fullmatch(r"\d+,(\d{1,2}|\d{4,})|0,\d+", cell) for cell in cells)
    values = []
    for (line, _), cell in zip(rows, cells):
        text = cell
        if counts and re.fullmatch(_GROUPED, cell):
            text = re.sub(r"\D", "", cell)
        elif (both := re.fullmatch(_GROUPED + r"([.,])(\d+)", cell)) and cell.count(both[2]) == 1:
            text = re.sub(r"\D", "", cell[: both.start(2)]) + "." + both[3]
        elif re.fullmatch(r"\d+,\d+", cell):
            if not decimal_comma:
                raise ValueError(f"{path}, line {line}: {name} {cell!r} may be thousands or decimals; use no comma")
            text = cell.replace(",", ".")
        try:
            values.append(float(text))
        except ValueError:
            values.append(math.nan)
        if not 0 < values[-1] < 2**53 or (counts and values[-1] % 1):
            kind = "a whole number" if counts else "a number"
            raise ValueError(f"{path}, line {line}: {name} is {cell!r}, not {kind} above zero; mend or remove the row")
    column = np.array(values)
    return column if name in _SECONDS or (column % 1).any() else column.astype(np.int64)
