"""How other tools name the files that belong to a sample."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..media.kinds import NAMED
from ..storage.cells import Cells
from ..storage.tables import NoHeader, TableFile
from .rows import Row, file_rows

_ARRAY = rf"(?:{'|'.join(ending for ending, kind in NAMED.items() if kind.holds_arrays)})"
_SIZE, _WINDOW = r"\d{4,}x\d{4,}", r"\d{5,}-\d{3,}(?:-\d+)?"
# The ways to read the name of a file beside a.png. Where several fit, the first that names some media is taken,
# and else the last. A window is a run of a video's frames that was cached on its own.
_LAYOUTS = [
    re.compile(f"(?P<stem>.+){pattern}", re.IGNORECASE | re.DOTALL)
    for pattern in (
        rf"\.(?P<field>{_ARRAY})",  # a.npy
        rf"\.(?P<field>[a-z]\w*\.{_ARRAY})",  # a.text.npy
        # kohya's sd-scripts
        rf"_{_SIZE}_(?P<field>[a-z]\w*\.npz)",  # a_0640x0480_sdxl.npz
        r"_(?P<field>(?:te_outputs|[a-z0-9]+_te)\.npz)",  # a_te_outputs.npz, a_flux_te.npz
        # musubi-tuner
        rf"_{_SIZE}_(?P<field>[a-z0-9]+\.safetensors)",  # a_0640x0480_wan.safetensors
        r"_(?P<field>[a-z0-9]+_te\.safetensors)",  # a_wan_te.safetensors
        rf"_(?P<window>{_WINDOW})_{_SIZE}_(?P<field>[a-z0-9]+\.safetensors)",  # a_00000-049_0640x0480_wan.safetensors
        rf"_(?P<window>{_WINDOW})_(?P<field>[a-z0-9]+_te\.safetensors)",
        # OneTrainer
        r"-(?P<field>(?:mask|cond)label\.png)",  # a-masklabel.png
    )
]
# Hugging Face's imagefolder, audiofolder and videofolder: a table with a row for each sample, which names its files.
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMN = re.compile(r"(?:(.+)[_ ])?file[_ -]?names?", re.IGNORECASE)


class Reading(NamedTuple):
    stem: str
    field: str
    window: str = ""


def readings(name: str) -> list[Reading]:
    """Each thing that a file beside media may be."""
    found = (match.groupdict() for layout in _LAYOUTS if (match := layout.fullmatch(name)))
    return [Reading(composed(parts["stem"]), parts["field"].lower(), parts.get("window", "")) for parts in found]


def composed(name: str) -> str:
    # macOS stores accents decomposed, and other tools composed.
    return unicodedata.normalize("NFC", name)


class Listed(NamedTuple):
    """A row of metadata. Its first file is its media; each of the others is to be a field with a name of its own."""

    place: str
    files: list[tuple[str, str]]  # that name, and the path from the table's folder
    values: dict[str, Any]


def listed_samples(path: Path, encoding: str | None) -> Iterator[Listed]:
    """Nothing for a table that names no files, such as LJSpeech's metadata.csv."""
    for number, (place, row) in enumerate(
        _csv_rows(path, encoding) if path.suffix.lower() == ".csv" else file_rows([path], encoding)
    ):
        columns = {column: found[1] or "file" for column in row if (found := _FILE_COLUMN.fullmatch(column))}
        if "file_name" in columns:  # beside it, a column such as "Original filename" is only text
            columns = {column: name for column, name in columns.items() if column.endswith(("file_name", "file_names"))}
        if not (columns or number):
            return
        files = []
        for column in sorted(columns, key=lambda column: columns[column] != "file"):
            names = row[column] if isinstance(row[column], list) else [row[column]]
            numbered = [f".{at}" * isinstance(row[column], list) for at in range(len(names))]
            files += [(columns[column] + at, str(name).replace("\\", "/")) for at, name in zip(numbered, names) if name]
        yield Listed(place, files, row)


def _csv_rows(path: Path, encoding: str | None) -> list[Row]:
    file = TableFile(str(path.absolute()), encoding=encoding)
    try:
        with file.csv_rows(lambda names: any(_FILE_COLUMN.fullmatch(name) for name in names)) as sheet:
            rows = list(sheet.rows)
    except NoHeader:
        return []
    header = sheet.header if "file_name" in sheet.header else [*map(str.lower, sheet.header)]
    cells = Cells(str(path))
    columns = cells.note_rows(
        header, [row for _, row in rows], sheet.delimiter, [*filter(_FILE_COLUMN.fullmatch, header)]
    )
    values = zip(*(cells.converted(name, own) for name, own in columns.items()))
    return [(f"line {line} of {path}", dict(zip(columns, own))) for (line, _), own in zip(rows, values)]
