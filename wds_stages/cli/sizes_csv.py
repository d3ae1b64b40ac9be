"""Reads the CSV of sizes that `plan` takes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..core.lengths import NamedSizes
from ..core.shape import Array, Sizes
from ..sizing.declared import Length
from ..storage.cells import Cells, is_number
from ..storage.tables import NoHeader, TableFile

# Each column's names, the preferred first.
_NAMES = {
    "height": ("height", "h"),
    "width": ("width", "w"),
    "length": ("length", "frames", "num_frames", "tokens", "num_tokens", "duration", "seconds"),
}
_SECONDS = ("duration", "seconds")
_ZEROS = re.compile(r"^0+(?=\d)")  # a size is a number, though it begins with a zero


def read_sizes(path: Path, encoding: str | None = None, axes: Mapping[str, Length] | None = None) -> Sizes:
    """The source of each of the named `axes` is a column."""
    wanted = {axis: _name(str(size.source)) for axis, size in (axes or {}).items()}

    def found(header: list[str]) -> dict[str, str]:
        return (wanted if set(wanted.values()) <= set(map(_name, header)) else {}) if wanted else _columns(header)

    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}; check the path")
    try:
        with TableFile(str(path.absolute()), encoding=encoding).csv_rows(lambda cells: bool(found(cells))) as sheet:
            header, rows = [*map(_name, sheet.header)], list(sheet.rows)
    except NoHeader:
        names = " and ".join(wanted.values()) or f"height and width, or one of {', '.join(_NAMES['length'])}"
        raise ValueError(f"{path} needs a header that names {names}") from None
    columns = found(header)
    if twice := [name for name in columns.values() if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]}; remove one")
    if not rows:
        raise ValueError(f"{path} has no rows under its header")
    if (label := rows[-1][1][0].strip()).lower().rstrip(":") in ("total", "sum", "mean", "average"):
        raise ValueError(f"{path}, line {rows[-1][0]}, is a {label!r} row, not a sample; remove it")
    seconds = [wanted[axis] for axis, size in axes.items() if size.unit == "seconds"] if axes else _SECONDS
    counts = [name for name in columns.values() if name not in seconds and (axes or name != "length")]
    cells = Cells(str(path), counts)
    places = {name: header.index(name) for name in columns.values()}
    texts = {name: [_ZEROS.sub("", row[at].strip()) for _, row in rows] for name, at in places.items()}

    def refusal(name: str, row: int) -> ValueError:
        kind = "a whole number" if name in counts else "a number"
        return ValueError(
            f"{path}, line {rows[row][0]}: {name} is {texts[name][row]!r}, not {kind} above zero; fix or remove the row"
        )

    def numbers(name: str) -> Array:
        values = cells.converted(name, texts[name])
        if isinstance(values[0], str):
            raise ValueError(f"{path} writes the numbers of {name} in several ways; save it with no commas in numbers")
        column = np.array(values, np.float64)
        allowed = column >= 0 if name in [*wanted.values()][1:] else column > 0
        for row in np.flatnonzero(~(allowed & (column < 2**53)) | (name in counts) & (column != column.round())):
            raise refusal(name, int(row))
        return column if name in seconds or (column % 1).any() else column.astype(np.int64)

    for name, own in texts.items():
        for row, text in enumerate(own):
            if not is_number(text):
                raise refusal(name, row)
        cells.note(name, own, sheet.delimiter)
    read = {axis: numbers(name) for axis, name in columns.items()}
    return NamedSizes(read) if axes else Sizes(**read)


def _name(cell: str) -> str:
    """ "Width (px)" is "width"."""
    return re.sub(r"[\s-]+", "_", re.sub(r"\s*[(\[](px|pixels|s|sec|seconds)[)\]]$", "", cell.lower()))


def _columns(header: list[str]) -> dict[str, str]:
    """The column for each axis that has one. Empty if this is no header."""
    header = [*map(_name, header)]
    found = {axis: name for axis, names in _NAMES.items() for name in reversed(names) if name in header}
    return found if ("height" in found) == ("width" in found) else {}
