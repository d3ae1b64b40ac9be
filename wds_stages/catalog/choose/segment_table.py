"""Reads which segments some recordings have, from a table or from a list in each sample."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.naming import sample_name
from ...core.shape import Array
from ...plans.population import BLOCK_SIZE
from ...storage.scratch import Scratch
from ..source import Request, Source
from ..values import ArrowValues, Values, pyarrow, typed, whole_array
from .block_columns import BlockColumns
from .table.building import in_memory
from .table.files import read_batches, table_files
from .table.lookup import in_batches, mapped
from .table.match import KEY, Match, sample_values
from .vocabulary import Vocabulary

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
_OWN = _RECORDING, _START, _STOP = "__recording__", "__start__", "__stop__"


class Times(NamedTuple):
    """The names of the columns. Without `start`, segments begin at 0. `end` takes the place of `duration`."""

    start: str | None
    duration: str
    end: str | None


class SegmentTable:
    """A row for each segment, by recording and then in the table's order, in a file that workers map.

    `unjudged` says, by storage number, why the filters before could not tell whether a recording is wanted.
    """

    def __init__(self, source: Source, table: Any, on: str, times: Times) -> None:
        pa, self._scratch, self.unjudged = pyarrow(), Scratch(), dict[int, str]()
        listed = (
            isinstance(table, str)
            and not os.path.isfile(table)
            and table.partition(".")[0] in (*source.joined, *source.shards.fields)
        )
        name, rows, numbers = self._from_samples(source, table) if listed else self._from_table(source, table, on)
        starts, stops = _spans(rows, times, name)
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        self.names: list[str] = [each for each in rows.column_names if each[:2] != "__"]
        columns = dict(zip(_OWN, (numbers, starts, stops))) | {each: rows[each] for each in self.names}
        self._path, rows = self._scratch.folder() / "segments", pa.table(columns).take(order).combine_chunks()
        with pa.ipc.new_file(str(self._path), rows.schema) as writer:
            writer.write_table(rows)
        self.digest = hashlib.blake2b(mapped(self._path), digest_size=10).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_rows", "spans")}

    @functools.cached_property
    def _rows(self) -> Any:
        return pyarrow().ipc.open_file(mapped(self._path)).read_all()

    @functools.cached_property
    def spans(self) -> tuple[Array, Array, Array]:
        """Each segment's recording, by its storage number; its start; and its stop."""
        recordings, starts, stops = (whole_array(self._rows[name]).to_numpy() for name in _OWN)
        return recordings, starts, stops

    def column(self, name: str, rows: Array) -> Values:
        return ArrowValues(whole_array(self._rows[name].take(rows)))

    def _blocks(self, source: Source) -> Iterator[BlockColumns]:
        for cut in source.cuts(BLOCK_SIZE):
            yield (rows := BlockColumns(source, cut, Request.bare()))
            self.unjudged |= rows.block.sound()[1]

    def _from_samples(self, source: Source, path: str) -> tuple[str, Any, Array]:
        entries, numbers = list[dict[str, Any]](), list[int]()
        for rows in self._blocks(source):
            values = rows.fields([path])[0]
            lists = values.tolist()
            for row, number in zip(rows.members.tolist(), rows.block.population.stored(rows.members).tolist()):
                own = [] if lists[row] is None else lists[row]
                if row in values.problems or not (
                    isinstance(own, list) and all(isinstance(each, dict) for each in own)
                ):
                    why = values.problems.get(row) or f"has {str(own)[:80]} at {path!r}, which is no list of dicts"
                    raise ValueError(
                        f"sample {sample_name(*rows.key_and_url(row))} {why}; fix it, or leave it out with where()"
                    )
                entries += own
                numbers += [number] * len(own)
        if not entries:
            raise ValueError(
                f"no sample has segments at {path!r}; {Vocabulary(source).advice(path.removeprefix('json.'), ())}"
            )
        names = dict.fromkeys(name for entry in entries for name in entry)
        return (
            repr(path),
            pyarrow().table({name: typed([each.get(name) for each in entries]) for name in names}),
            np.array(numbers),
        )

    def _from_table(self, source: Source, table: Any, on: str) -> tuple[str, Any, Array]:
        """A row whose recording is not in the source gets -1."""
        match, compute = Match.of(on, KEY), pyarrow("compute")
        if isinstance(table, (os.PathLike, Iterable)) and not hasattr(table, "__arrow_c_stream__"):
            files = table_files(table, source.shards.options)
            name, batches = str(files[0]), read_batches(files, match.on, self._scratch.folder())
        else:
            name, batches = "given to segments()", (("given to segments()", each) for each in in_batches(table))
        rows = in_memory(batches, match, name)
        wanted = whole_array(rows.column(0)).dictionary_encode()
        paths: list[str] = wanted.dictionary.to_pylist()
        ends = {end: at for at, end in enumerate(dict.fromkeys(end for path in paths for end in _ends(path)))}
        known, found, example = pyarrow().array(list(ends), wanted.dictionary.type), np.full(len(ends), -1), None
        for block in self._blocks(source):
            keys = sample_values(block.built_in(KEY), KEY, ()).take(block.members)
            places = compute.index_in(keys, known).fill_null(-1).to_numpy()
            own, places, example = block.members[places >= 0], places[places >= 0], example or keys[:1].to_pylist()
            if len(twice := np.flatnonzero((found[places] >= 0) | (np.bincount(places, minlength=1)[places] > 1))):
                raise ValueError(
                    f"sample {sample_name(*block.key_and_url(int(own[twice[0]])))} shares its key with another, so "
                    f"table {name} cannot say whose segments are meant; call segments() on each dataset, then mix"
                )
            found[places] = block.block.population.stored(own)
        if (found < 0).all():
            raise ValueError(
                f"table {name} has segments for none of the samples: its first {on} is "
                f"{wanted.dictionary[0].as_py()!r}, and their first key is {(example or [None])[0]!r}; check on="
            )
        meant = [next((end for end in _ends(path) if found[ends[end]] >= 0), None) for path in paths]
        first = dict(zip(reversed(meant), reversed(paths)))
        for path, key in zip(paths, meant):
            if key is not None and first[key] != path:
                raise ValueError(
                    f"table {name} names both {first[key]!r} and {path!r}, and either may be sample {key}; write "
                    f"the samples' keys in its column {on!r}, and leave out the rows of other recordings"
                )
        numbers = np.array([-1 if key is None else found[ends[key]] for key in meant])
        return f"table {name}", rows, numbers[wanted.indices.to_numpy()]


def _ends(path: str) -> list[str]:
    """The keys that a path may stand for, the likeliest first. A manifest has the paths that the files once had.

    >>> _ends("data/ami/a")
    ['data/ami/a', 'ami/a', 'a']
    """
    return [path, *(path[slash.end() :] for slash in re.finditer("/", path))]


def _spans(rows: Any, times: Times, name: str) -> tuple[Array, Array]:
    """NaN stands for a time that is missing, of which the handler is told."""

    def seconds(argument: str, column: str) -> Array:
        if column not in rows.column_names:
            known = [each for each in rows.column_names if each[:2] != "__"]
            hint = {"start": ", or pass start=None if all begin at 0", "duration": ", or that of their ends with end="}
            raise ValueError(
                f"{name} has no column {column!r}, only {known}; name it with {argument}={hint.get(argument, '')}"
            )
        values, types = whole_array(rows[column]), pyarrow().types
        if types.is_integer(values.type) or types.is_floating(values.type):
            numbers: Array = values.cast(pyarrow().float64()).fill_null(np.nan).to_numpy()
            return numbers
        return np.array(list(map(_seconds, ArrowValues(values).tolist())))

    starts = np.zeros(rows.num_rows) if times.start is None else seconds("start", times.start)
    if times.start == "offset":  # NeMo leaves it out where it is 0
        starts = np.where(whole_array(rows["offset"]).is_null().to_numpy(zero_copy_only=False), 0, starts)
    return starts, seconds("end", times.end) if times.end else starts + seconds("duration", times.duration)


def _seconds(value: Any) -> float:
    """From a number, or a time as in subtitles.

    >>> _seconds("01:02:03,5"), _seconds(" 7.25")
    (3723.5, 7.25)
    """
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    if clock := _CLOCK.fullmatch(text := str(value).strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    with contextlib.suppress(ValueError):
        return float(text)
    return np.nan
