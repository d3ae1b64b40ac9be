"""The numbers in a CSV file's cells, as spreadsheets in any country write them. Only whole columns can tell how."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, NamedTuple

CAPTIONS = ("txt", "text", "caption", "transcription")  # which stay text, as one may be "1984"
_NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
# Other spaces, the minus sign, and the full-width forms of ASCII.
_PLAIN = {0xA0: " ", 0x202F: " ", 0x2212: "-"} | {0xFEE0 + code: chr(code) for code in range(33, 127)}
_ENOUGH = 1000
_LIKE_A_NUMBER = re.compile(r"[+-]?[\d.,e+-]*\d")


class _Spelling(NamedTuple):
    pattern: re.Pattern[str]
    kind: type
    grouping: str = ""  # the marks between thousands
    decimal: str = ""


def _number(grouping: str, decimal: str) -> list[_Spelling]:
    """A number that begins with a zero, such as 007, is a name, and stays text."""
    whole = r"(?:0|[1-9]\d{0,17}" + (rf"|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}}){{1,5}})" if grouping else ")")
    fraction = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?|inf|infinity"
    forms = ((whole, int), (fraction, float))
    return [_Spelling(re.compile(f"[+-]?(?:{form})", re.ASCII), kind, grouping, decimal) for form, kind in forms]


# Marks between thousands and before decimals, in order of preference.
_MARKS = (("", "."), ("", ","), (",", "."), (".", ","), (" '", "."), (" '", ","))
_SPELLINGS = (*(each for marks in _MARKS for each in _number(*marks)), _Spelling(re.compile("true|false"), bool))
_ANY_NUMBER = re.compile("|".join(each.pattern.pattern for each in _SPELLINGS if each.kind is float), re.ASCII)


@dataclass
class _Seen:
    possible: Sequence[_Spelling] = _SPELLINGS
    values: int = 0
    with_comma: str = ""  # an example
    odd: list[str] = field(default_factory=list)  # the first cell that is no number
    odd_count: int = 0


class Cells:
    """Is shown all of a table's cells, and then converts them. The columns in `whole` are known to hold counts."""

    def __init__(self, table: str, whole: Iterable[str] = ()) -> None:
        self._table, self._whole = table, set(whole)
        self._seen: dict[str, _Seen] = {}
        self._converters: dict[str, Callable[[str], Any] | None] = {}

    def note_rows(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], delimiter: str, keys: Collection[str]
    ) -> dict[str, Sequence[str]]:
        """Gives the cells of each column that has a name. Captions and `keys` stay text."""
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"{self._table} has two columns named {twice[0]!r}; remove one")
        columns: dict[str, Sequence[str]] = {}
        for name, cells in zip(header, zip(*rows)):
            is_caption = name.lower() in CAPTIONS and name not in keys
            if name:
                columns[name] = cells if is_caption else [cell.strip() for cell in cells]
                if not (is_caption or name in keys):
                    self.note(name, columns[name], delimiter)
        return columns

    def note(self, column: str, cells: Sequence[str], delimiter: str) -> None:
        seen = self._seen.setdefault(column, _Seen())
        if not seen.possible and seen.values > _ENOUGH and 2 * seen.odd_count > seen.values:
            return  # it is plainly text
        words = [word for word in _words(cells) if word not in _NO_VALUE]
        # Plain whole numbers fit every spelling of a number, and plain decimals all those with a decimal point.
        others = [*filterfalse(_SPELLINGS[0].pattern.fullmatch, words)]
        rest = [*filterfalse(_SPELLINGS[1].pattern.fullmatch, others)]

        def fits(each: _Spelling) -> bool:
            tried = words if each.kind is bool else rest if (each.kind, each.decimal) == (float, ".") else others
            return each.decimal != delimiter and all(map(each.pattern.fullmatch, tried))

        seen.possible = [*filter(fits, seen.possible)]
        odd = [] if seen.possible else [word for word in rest if not _LIKE_A_NUMBER.fullmatch(word)]
        seen.values, seen.odd, seen.odd_count = seen.values + len(words), seen.odd or odd[:1], seen.odd_count + len(odd)
        seen.with_comma = seen.with_comma or next((word for word in rest if "," in word), "")

    def converted(self, column: str, cells: Sequence[str]) -> Sequence[Any]:
        """Numbers or booleans, with None where there is no value; else the cells as they are."""
        if column not in self._converters:
            self._converters[column] = self._converter(column)
        if (convert := self._converters[column]) is None:
            return cells
        return [None if word in _NO_VALUE else convert(word) for word in _words(cells)]

    def _converter(self, column: str) -> Callable[[str], Any] | None:
        seen = self._seen.get(column, _Seen())
        if not (seen.values and seen.possible):
            if seen.odd and seen.values > 2 * seen.odd_count:
                warnings.warn(
                    f"the column {column!r} of {self._table} is mostly numbers, but is read as text because of "
                    f"{seen.odd[0]!r}; make that cell a plain number, or empty",
                    stacklevel=1,
                )
            return None
        _, kind, grouping, decimal = self._spelling(column, seen)
        if kind is bool:
            return "true".__eq__
        marks = str.maketrans(decimal, ".", grouping)
        return kind if (grouping, decimal) == ("", ".") else lambda word: kind(word.translate(marks))

    def _spelling(self, column: str, seen: _Seen) -> _Spelling:
        """Where a column can be read with either decimal mark, as 1.200 can, the other columns decide."""
        if column in self._whole and (counts := [each for each in seen.possible if each.kind is int]):
            return counts[0]
        marks = [{each.decimal for each in other.possible} for other in self._seen.values() if other.values]
        if len(shown := [mark for mark in ".," if {mark} in marks]) == 1:
            return next((each for each in seen.possible if each.decimal == shown[0]), seen.possible[0])
        if len({each.decimal for each in seen.possible}) > 1 and seen.with_comma:
            raise ValueError(
                f"the column {column!r} of {self._table} has {seen.with_comma!r}, which may be thousands or decimals; "
                "save it with no commas in numbers"
            )
        return seen.possible[0]


def is_number(cell: str) -> bool:
    """Whether it is one in some spelling."""
    return _ANY_NUMBER.fullmatch(next(_words([cell]))) is not None


def _words(cells: Sequence[str]) -> Iterator[str]:
    plain = cells if "".join(cells).isascii() else [cell.translate(_PLAIN) for cell in cells]
    return map(str.lower, map(str.strip, plain))
