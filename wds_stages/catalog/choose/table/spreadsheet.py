"""Reads CSV as spreadsheets and scripts save it."""

from __future__ import annotations

import csv
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from ....media.kinds import NOT_MEDIA
from ...values import pyarrow
from .batches import batches

DELIMITERS = ",;\t|"
TITLE_ROWS = 20
_LONGEST_CELL = 1 << 28
_NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "none"]


class _Spelling(NamedTuple):
    pattern: str
    type: str
    grouping: str = ""  # the mark between thousands
    decimal: str = ""


def _number(grouping: str, decimal: str) -> Iterator[_Spelling]:
    """A number that begins with a zero, such as 007, is a name, and stays text."""
    whole = r"(0|[1-9]\d{0,17}" + (rf"|[1-9]\d{{0,2}}({grouping}\d{{3}}){{1,5}})" if grouping else ")")
    yield _Spelling(f"[+-]?{whole}", "int64", grouping, decimal)
    fraction = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?"
    yield _Spelling(f"[+-]?({fraction}|inf|infinity)", "float64", grouping, decimal)


_SPACES = r"[ '\x{a0}\x{202f}]"
# Marks between thousands and before decimals, in order of preference.
_MARKS = (("", "."), ("", ","), (",", "."), ("[.]", ","), (_SPACES, "."), (_SPACES, ","))
_SPELLINGS = (*(each for marks in _MARKS for each in _number(*marks)), _Spelling("true|false", "bool"))


class Spreadsheets:
    """Reads files as text, and notes how each column could be read. Only all its cells together tell."""

    def __init__(self, on: str) -> None:
        self._on = on
        self._possible: dict[str, list[_Spelling]] = {}
        self._examples: dict[str, str] = {}  # for each column that has a value: one with a comma, if any
        self._lead = Counter[str]()  # the cells that look like numbers, less those that do not
        self._odd: dict[str, str] = {}  # the first of the latter

    def read(self, text: TextIO, name: str) -> Iterator[Any]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        head = list(itertools.islice(text, TITLE_ROWS))
        skipped, delimiter = self._find_header(head, name)
        reader = _reader(itertools.chain(head[skipped:], text), delimiter, strict=True)
        try:
            written = next(reader)
            header = [cell.strip() for cell in written]
            if self._on not in header:  # it is in another letter case, and so the other names will be
                header = [self._on if cell.lower() == self._on.lower() else cell.lower() for cell in header]
            rows = (
                _filled(row, len(header), f"table {name}, line {skipped + reader.line_num},")
                for row in reader
                if row != written and any(map(str.strip, row))
            )
            yield self._batch(header, [], delimiter, name)
            for batch in batches(rows, lambda row: sum(map(len, row))):
                yield self._batch(header, batch, delimiter, name)
        except csv.Error as error:
            raise ValueError(
                f"table {name}, line {skipped + reader.line_num}, is not CSV ({error}); a cell that begins with a "
                "quote must end with one, and the quotes inside it must be doubled"
            ) from None

    def type_of(self, name: str) -> Any:
        """The Arrow type of a column, once every file has been read."""
        spelling = self._spelling(name)
        if spelling is None and self._lead[name] > 0 and name in self._odd:
            warnings.warn(
                f"the table's column {name!r} is mostly numbers, but is read as text because of {self._odd[name]!r}; "
                "make that cell a plain number, or empty",
                stacklevel=1,
            )
        return pyarrow().type_for_alias(spelling.type if spelling else "large_string")

    def converted(self, name: str, cells: Any) -> Any:
        compute, spelling = pyarrow("compute"), self._spelling(name)
        if spelling is None:
            return cells
        cells = compute.replace_substring_regex(_words(cells), "|".join([r"^\+", spelling.grouping or "^ "]), "")
        return compute.replace_substring(cells, ",", ".").cast(self.type_of(name))

    def _spelling(self, name: str) -> _Spelling | None:
        """Where a column can be read with either decimal mark, as 1.200 can, the other columns decide."""
        possible = self._possible.get(name, []) if name in self._examples else []
        marks = [{spelling.decimal for spelling in each} for each in self._possible.values()]
        shown = [mark for mark in ".," if {mark} in marks]
        if len(shown) == 1:
            possible = [spelling for spelling in possible if spelling.decimal == shown[0]] or possible
        elif len({spelling.decimal for spelling in possible}) > 1 and self._examples[name]:
            raise ValueError(
                f"the table's column {name!r} has {self._examples[name]!r}, which may be thousands or decimals; "
                "save it with no commas in numbers"
            )
        return possible[0] if possible else None

    def _find_header(self, head: list[str], name: str) -> tuple[int, str]:
        """The lines above the header, and its delimiter."""
        for number, line in enumerate(head):
            splits: dict[str, list[str]] = {each: next(_reader([line], each), []) for each in DELIMITERS}
            fitting = [d for d, cells in splits.items() if self._on.lower() in (c.strip().lower() for c in cells)]
            if fitting:
                return number, max(fitting, key=lambda delimiter: len(splits[delimiter]))
        first = next((line.strip() for line in head if line.strip()), "")
        raise ValueError(
            f"table {name} has no column {self._on!r}: it begins {first[:200]!r}; "
            "give it a header, and name the column of keys with on="
        )

    def _batch(self, header: list[str], rows: list[list[str]], delimiter: str, name: str) -> Any:
        pa, compute = pyarrow(), pyarrow("compute")
        columns = [pa.array(cells, pa.large_string()) for cells in (zip(*rows) if rows else [[]] * len(header))]
        for at, column in enumerate(header):
            if column != self._on and column.lower() in NOT_MEDIA - {"cls"}:  # a caption may be "1984"
                continue
            columns[at] = compute.utf8_trim_whitespace(columns[at])
            if column == self._on:
                continue
            possible = self._possible.get(column, _SPELLINGS)
            words = _words(columns[at] if possible else columns[at][:0]).drop_null()
            self._possible[column] = _fitting([each for each in possible if each.decimal != delimiter], words)
            if len(words):
                odd = words.filter(compute.invert(compute.match_substring_regex(words, r"^[+-]?[\d.,e+-]*\d$")))
                self._lead[column] += len(words) - 2 * len(odd)
                if len(odd):
                    self._odd.setdefault(column, odd[0].as_py())
                with_comma = words.filter(compute.match_substring(words, ","))
                self._examples[column] = with_comma[0].as_py() if len(with_comma) else self._examples.get(column, "")
        return pa.table(columns, names=header, metadata={"spreadsheet": name})


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)


def _filled(row: list[str], cells: int, place: str) -> list[str]:
    if len(row) == cells:
        return row
    if any(map(str.strip, row[cells:])):
        raise ValueError(f"{place} has more cells than the header; put quotes around a cell that holds the separator")
    return (row + [""] * cells)[:cells]


def _fitting(spellings: list[_Spelling], words: Any) -> list[_Spelling]:
    compute = pyarrow("compute")
    # Plain whole numbers fit every spelling of a number, so only the other words need trying against each.
    others = words.filter(compute.invert(compute.match_substring_regex(words, f"^({_SPELLINGS[0].pattern})$")))

    def fits(spelling: _Spelling, cells: Any) -> bool:
        return bool(compute.all(compute.match_substring_regex(cells, f"^({spelling.pattern})$"), min_count=0).as_py())

    return [each for each in spellings if fits(each, words if each.type == "bool" else others)]


def _words(cells: Any) -> Any:
    """The cells in lower case, and null where they say that there is no value."""
    compute = pyarrow("compute")
    words = compute.ascii_lower(compute.replace_substring(cells, "\N{MINUS SIGN}", "-"))
    return compute.if_else(compute.is_in(words, pyarrow().array(_NO_VALUE, words.type)), None, words)
