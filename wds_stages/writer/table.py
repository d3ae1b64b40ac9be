"""A table's rows as samples: lists of whole numbers become arrays, files become fields, and the rest is JSON."""

from __future__ import annotations

import array
import contextlib
import functools
import io
import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from ..core.errors import NOT_THE_SAMPLE, explain
from ..core.shape import Array
from ..media.kinds import BY_ENDING, KINDS, extension, probe
from ..storage.cells import CAPTIONS
from ..storage.files import naming
from ..storage.tar import split_name
from .folder import Folder, read_file
from .rows import Row, as_json, caption_in, field_name
from .tars import Encoded, Written, numbered

_USUAL_COLUMNS = ("input_ids", "tokens", "token_ids", "ids")
_LABELS = "labels"
_ENDINGS = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM",
    "avif": rb"....ftypavi",
    "heic": rb"....ftyp(heic|mif1)",
    "wav": rb"RIFF....WAVE|RF64",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "m4a": rb"....ftypM4[AB]",
    "mp4": rb"....ftyp",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI",
}


class TableRows:
    """Rows wait in a scratch file, so that any number can be shuffled, and so that all of them have a say in how a
    column is stored."""

    most_in_shard = 100_000

    def __init__(
        self, rows: Iterable[Row], name: str, column: str | None, fields: Sequence[str] | None, written: Written
    ) -> None:
        self._rows, self._name, self._column, self._fields, self._written = rows, name, column, fields, written
        self._columns: dict[str, None] = {}
        self._whole: set[str] = set()  # the columns that have a list of whole numbers in some row
        self._other: dict[str, str] = {}  # those that have another value, and the first row's complaint about it
        self._with_files: dict[str, None] = {}  # the places in a row where some row has a file
        self._arrays: dict[str, str] = {}  # the field of each column that is stored as an array
        self._keys: set[str] = set()
        self._ends = array.array("q", [0])
        self._scratch: BinaryIO

    @contextlib.contextmanager
    def ready(self, scratch: Path) -> Iterator[int]:
        """Reads every row, and gives the number of rows."""
        with naming(scratch), tempfile.TemporaryFile(dir=scratch) as self._scratch:
            for place, row in tqdm(self._rows, "reading", unit="row", delay=1):
                self._ends.append(self._ends[-1] + self._scratch.write(pickle.dumps((place, *self._parts(place, row)))))
            self._scratch.flush()
            self._decide()
            yield len(self._ends) - 1

    def sample(self, number: int) -> Encoded | None:
        """None for a row that is left out, which is noted."""
        start, stop = self._ends[number : number + 2]
        place, row, lists, files = pickle.loads(os.pread(self._scratch.fileno(), stop - start, start))
        if self._column and not files:
            if self._column not in row:
                raise ValueError(
                    f"{place} has no column {self._column!r}, only {list(row)}; fix it, or correct --column"
                )
            if not lists.get(self._column):
                self._written.skipped.append(f"{place} has no tokens")
                return None
        key = numbered(number) if row.get("__key__") is None else self._own_key(place, str(row["__key__"]))
        fields = {field: _npy(lists[name]) for name, field in self._arrays.items() if name in lists}
        rest = {
            name: np.frombuffer(lists[name], "<i4") if value is None and name in lists else value
            for name, value in row.items()
            if name not in self._arrays and self._keeps(name) and not re.fullmatch("__.*__", name)
        }
        try:
            fields |= self._files(files)
        except NOT_THE_SAMPLE:
            raise
        except Exception as error:
            self._written.skipped.append(f"{place} {explain(error, 'has a file that cannot be read')}")
            return None
        if files and "txt" not in fields and (caption := caption_in(rest)) is not None:
            fields["txt"] = caption.encode()
        if rest or not fields:
            fields.setdefault("json", as_json(rest))
        return key, fields

    def _own_key(self, place: str, key: str) -> str:
        if split_name(f"{key}.json") != (key, "json") or key in self._keys:
            raise ValueError(f"{place} has the __key__ {key!r}; give each row a key of its own, with no dot in it")
        self._keys.add(key)
        return key

    def _keeps(self, name: str) -> bool:
        return self._fields is None or name == self._column or name in self._fields

    def _parts(self, place: str, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes], dict[str, Any]]:
        """The row, its lists of whole numbers as int32, and its files. The row keeps only what those do not tell."""
        rest, lists, files = {}, {}, dict[str, Any]()
        for name, value in row.items():
            self._columns[name] = None
            is_tokens = name == self._column or name.lower() in (*_USUAL_COLUMNS, _LABELS)
            if not (is_tokens or self._keeps(name) or name == "__key__"):
                continue
            if (numbers := _whole_numbers(value, floats=is_tokens)) is not None:
                lists[name] = numbers.tobytes()
                value = value if len(value) and type(value[0]) is bool else None  # in case the column is JSON after all
                self._whole.update([name] * bool(len(numbers)))
            elif value is not None:
                if name not in self._other:
                    self._other[name] = f"{place} has {value!r:.60} in {name!r}"
                # Labels that went to JSON would be missed only in training.
                self._whole.update([name] * (name.lower() == _LABELS and _is_one_a_token(value, row)))
                value = _without_files(value, name, files)
            if value is not _TAKEN:
                rest[name] = value
        self._with_files.update(dict.fromkeys(files))
        return rest, lists, files

    def _decide(self) -> None:
        if len(self._ends) == 1:
            raise ValueError(f"{self._name} has no rows")
        for option, names in (("--column", [self._column] if self._column else []), ("--fields", self._fields or [])):
            if lacking := [name for name in names if name not in self._columns]:
                raise ValueError(
                    f"{self._name} has no column {lacking[0]!r}, only {list(self._columns)}; correct {option}"
                )
        whole = [name for name in self._columns if name in self._whole]
        usual = (name for wanted in _USUAL_COLUMNS for name in whole if name.lower() == wanted)
        self._column = self._column or next(usual, whole[0] if whole == [*self._columns] and len(whole) == 1 else None)
        for name in filter(self._keeps, self._other):
            if name == self._column or name.lower() == _USUAL_COLUMNS[0] or (name in whole and name.lower() == _LABELS):
                raise ValueError(f"{self._other[name]}, which must be a list of 32-bit whole numbers; fix it")
        arrays = [name for name in whole if name not in self._other and self._keeps(name)]
        arrays.sort(key=lambda name: name != self._column)
        self._arrays = {name: f"{field_name(name.replace('.', '_'))}.npy" for name in arrays}
        for names, fields in (
            (arrays, self._arrays.values()),
            ([*self._with_files], map(field_name, self._with_files)),
        ):
            if len(set(fields)) < len(names):
                raise ValueError(
                    f"{self._name} has columns that would be stored under one name, in {names}; rename one"
                )
        if self._with_files:
            self.most_in_shard = Folder.most_in_shard

    def _files(self, files: dict[str, Any]) -> dict[str, bytes]:
        """A table's only media has its ending as its name, as a folder's has; with several, each has its column's."""
        fields = {}
        for place, (data, path) in files.items():
            data, name = read_file(Path(path)) if data is None else data, field_name(place)
            ending = _ending(data, [name, path])
            if ending in BY_ENDING:
                probe(ending, data, "any")
            if ending is None:
                fields[name if "." in name or name in (*CAPTIONS, "npy") else f"{name}.bin"] = data
            else:
                alone = len(self._with_files) == 1 or name == ending
                fields[ending if alone else f"{name.removesuffix(f'.{ending}')}.{ending}"] = data
        return fields


_TAKEN: Any = object()


def _without_files(value: Any, place: str, files: dict[str, Any]) -> Any:
    """Moves a value's bytes into `files`. Hugging Face stores media as {"bytes": ..., "path": ...}."""
    if isinstance(value, bytes):
        files[place] = value, ""
        return _TAKEN
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        data, path = value["bytes"], value["path"] or ""
        if isinstance(data, bytes) or (data is None and extension(path) in BY_ENDING):
            files[place] = data, path
            return path or _TAKEN
    if isinstance(value, dict):
        inner = {name: _without_files(each, f"{place}.{name}", files) for name, each in value.items()}
        return {name: each for name, each in inner.items() if each is not _TAKEN}
    if isinstance(value, list) and not set(map(type, value)) <= {str, int, float}:
        items = [_without_files(each, f"{place}.{at}", files) for at, each in enumerate(value)]
        return [None if each is _TAKEN else each for each in items]
    return value


def _ending(data: bytes, names: Iterable[str]) -> str | None:
    """A media file's, from its names or else from its first bytes."""
    if named := [extension(name) for name in names if extension(name) in BY_ENDING]:
        return named[0]
    if any(kind.magic.match(data[:16]) for kind in KINDS if not kind.holds_arrays):
        return next((ending for ending, magic in _ENDINGS.items() if re.match(magic, data[:16], re.DOTALL)), None)
    return None


def _whole_numbers(value: Any, *, floats: bool) -> Array | None:
    """As int32, which holds any vocabulary and the -100 of labels. Some tools write tokens as `floats`, such as 5.0."""
    if not isinstance(value, (list, np.ndarray)) or (len(value) and isinstance(value[0], (str, dict, list))):
        return None
    with contextlib.suppress(ValueError), np.errstate(invalid="ignore"):  # lists among the numbers
        given = np.asarray(value)
        if given.ndim == 1 and (given.dtype.kind in ("biuf" if floats else "biu") or not len(given)):
            numbers = given.astype("<i4")
            return numbers if (numbers == given).all() else None
    return None


def _is_one_a_token(value: Any, row: dict[str, Any]) -> bool:
    lengths = [len(row[name]) for name in _USUAL_COLUMNS if isinstance(row.get(name), (list, np.ndarray))]
    return isinstance(value, list) and len(value) in lengths and any(type(each) in (int, float) for each in value)


def _npy(numbers: bytes) -> bytes:
    return _npy_header(len(numbers) // 4) + numbers


@functools.lru_cache(1 << 14)
def _npy_header(length: int) -> bytes:
    np.lib.format.write_array_header_1_0(
        out := io.BytesIO(), {"descr": "<i4", "fortran_order": False, "shape": (length,)}
    )
    return out.getvalue()
