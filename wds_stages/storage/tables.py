"""The one reader each of JSON Lines, Parquet and CSV, for files that are local or remote, compressed or not."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO, TypeVar
from urllib.parse import unquote

from ..core.extras import need
from ..core.naming import shown
from .ranges import Ranges
from .shard import Shard
from .text import marked_encoding

T = TypeVar("T")

# How much of a table is in memory at once.
ROWS, BYTES = 1 << 14, 1 << 23
_DELIMITERS, _TITLE_ROWS, _LONGEST_CELL = ";,\t|", 20, 1 << 28
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


class NoHeader(ValueError):
    """No line near the top of a CSV file names the columns that are needed. Its argument is the first line."""


@dataclass(frozen=True)
class TableFile:
    """`encoding` is for text that is not Unicode; `other_encodings` says whether the user has a way to name one."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict)
    encoding: str | None = None
    other_encodings: bool = True

    def __str__(self) -> str:
        return shown(self.url)

    def json_rows(self) -> Iterator[tuple[int, dict[str, Any], int]]:
        """Each line's number, its object and its length."""
        with self._text() as text:
            for number, line in enumerate(text, 1):
                if not (line := line.lstrip("\ufeff").strip()):  # files that were joined keep their byte-order marks
                    continue
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise ValueError(
                        f"line {number} of {self} is not valid JSON ({error}); JSON Lines has one whole object a line"
                    ) from None
                if not isinstance(row, dict):
                    raise ValueError(f'line {number} of {self} is no object; write one a line, as in {{"text": "..."}}')
                yield number, row, len(line)

    def parquet_batches(self) -> Iterator[Any]:
        """Arrow tables, the first of them empty."""
        pa, parquet = need("pyarrow", "tables"), need("pyarrow.parquet", "tables")
        try:
            file = parquet.ParquetFile(Ranges(self.url, self.options).opened([]), buffer_size=1 << 20, pre_buffer=False)
            yield file.schema_arrow.empty_table()
            size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            yield from map(pa.table, file.iter_batches(batch_rows(file.metadata.num_rows, size), use_threads=False))
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{self} cannot be read ({error}); it is cut short or damaged, so copy it again") from None

    @contextlib.contextmanager
    def csv_rows(self, is_header: Callable[[list[str]], bool]) -> Iterator[Sheet]:
        """The header is the first line that `is_header` takes, under the separator that gives it the most cells."""
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        with self._text() as text:
            head = list(itertools.islice(text, _TITLE_ROWS))
            for skipped, line in enumerate(head):  # noqa: B007
                splits = {each: [cell.strip() for cell in next(_reader([line], each), [])] for each in _DELIMITERS}
                if fitting := [each for each, cells in splits.items() if is_header(cells)]:
                    break
            else:
                raise NoHeader(next((line.strip()[:200] for line in head if line.strip()), ""))
            delimiter = max(fitting, key=lambda each: len(splits[each]))
            quoted = delimiter in ",;" or self._has_quoting(skipped, delimiter)
            quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
            reader = _reader(itertools.chain(head[skipped:], text), delimiter, strict=True, quoting=quoting)
            try:
                header = next(reader)
                yield Sheet([cell.strip() for cell in header], delimiter, self._filled(reader, header, skipped))
            except csv.Error as error:
                raise ValueError(
                    f"line {skipped + reader.line_num} of {self} is not CSV ({error}); a cell that begins with a "
                    "quote must end with one, and the quotes inside it must be doubled"
                ) from None

    def _filled(self, reader: Any, header: list[str], skipped: int) -> Iterator[tuple[int, list[str]]]:
        for row in reader:
            if len(row) != len(header):
                if any(map(str.strip, row[len(header) :])):
                    raise ValueError(
                        f"line {skipped + reader.line_num} of {self} has more cells than the header; "
                        "put quotes around a cell that holds the separator"
                    )
                row = (row + [""] * len(header))[: len(header)]
            # Files that were joined have their headers again, and their byte-order marks.
            if "".join(row).strip() and (row[0].lstrip("\ufeff") != header[0] or row[1:] != header[1:]):
                yield skipped + reader.line_num, row

    def _has_quoting(self, skipped: int, delimiter: str) -> bool:
        """Between tabs or bars a quote is text, unless the file's quotes are those that a spreadsheet would write."""
        lines: list[str] = []  # of one row
        needed, like_excel, width, doubtful = False, True, 0, 0
        with self._text() as text:
            if not any('"' in block for block in iter(lambda: text.read(1 << 16), "")):
                return False
        with self._text() as text:
            reader = _reader(_noting(itertools.islice(text, skipped, None), lines), delimiter, strict=True)
            try:
                for row in reader:
                    written = "".join(lines)
                    for cell in row if '"' in written or "," in written else ():
                        quoted = '"' + cell.replace('"', '""') + '"' in written
                        if '"' in cell and not quoted:
                            return False
                        if "\n" in cell and delimiter in cell:
                            if all(line.count(delimiter) == width - 1 for line in lines if line.strip()):
                                return False
                            doubtful = doubtful or skipped + reader.line_num
                        elif quoted and (not width or any(mark in cell for mark in ('"', "\n", delimiter))):
                            needed = True
                        elif cell and quoted != ("," in cell):  # Excel also quotes each cell that has a comma
                            like_excel = False
                    width = width or len(row)
                    lines.clear()
            except csv.Error:
                return False
        if doubtful and not needed:
            raise ValueError(
                f"line {doubtful} of {self} closes a quote from an earlier line, so those lines may be one row or "
                "several; give each row all its cells, or save the table as CSV or JSON Lines"
            )
        return needed or like_excel

    @contextlib.contextmanager
    def _text(self) -> Iterator[TextIO]:
        named = self.encoding if self.encoding and not self._is_utf_8() else None
        try:
            with Shard(self.url, self.options).open() as stream:
                head = stream.peek(4)[:4]  # type: ignore[attr-defined]
                yield io.TextIOWrapper(stream, marked_encoding(head) or named or json.detect_encoding(head))
        except UnicodeError as error:
            option = ", or name its encoding, as in --encoding cp1252" * self.other_encodings
            raise ValueError(
                f"{self} is not UTF-8 text ({error}); save it as UTF-8{option}. "
                'In Excel that is Save As, with the type "CSV UTF-8" rather than "CSV"'
            ) from None

    def _is_utf_8(self) -> bool:
        """One `--encoding` serves a whole folder, in which some files may be Unicode."""
        with contextlib.suppress(UnicodeError), Shard(self.url, self.options).open() as stream:
            return all("\0" not in line for line in io.TextIOWrapper(stream, "utf-8"))
        return False


@dataclass
class Sheet:
    """Each of `rows` is a line's number and as many cells as the header has. Empty rows are left out."""

    header: list[str]
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", **options)


def _noting(lines: Iterable[str], noted: list[str]) -> Iterator[str]:
    for line in lines:
        noted.append(line)
        yield line


def partitions(paths: Sequence[str]) -> list[dict[str, Any]]:
    """For each file of a table, the columns in the names of the folders just above it, as Spark and pandas write.

    >>> partitions(["t/lang=en/year=2024/0.parquet", "t/lang=a%2Fb/year=__HIVE_DEFAULT_PARTITION__/0.parquet"])
    [{'year': 2024, 'lang': 'en'}, {'year': None, 'lang': 'a/b'}]
    """
    found: list[dict[str, Any]] = []
    for path in paths:
        folders = (re.fullmatch(r"([^=]+)=(.*)", name) for name in path.split("/")[-2::-1])
        named = {unquote(each[1]): unquote(each[2]) for each in itertools.takewhile(bool, folders) if each}
        found.append({name: None if text == "__HIVE_DEFAULT_PARTITION__" else text for name, text in named.items()})
    texts = {name for own in found for name, text in own.items() if text is not None and not _WHOLE.fullmatch(text)}
    return [{name: text if name in texts or text is None else int(text) for name, text in own.items()} for own in found]


def batch_rows(rows: int, size: int) -> int:
    """The rows in a batch, where so many rows take `size` bytes."""
    return max(1, min(ROWS, BYTES * rows // max(1, size)))


def batches(rows: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, held = [], 0
    for row in rows:
        batch.append(row)
        held += size(row)
        if len(batch) == ROWS or held >= BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
