"""A source whose samples are segments of another's long recordings.

Its shards are the recordings' own, seen as if they held a sample for each segment. So filters, joins, groups and
mixes need know nothing of segments.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.errors import NOT_THE_SAMPLE, Problem, ShardError, explain
from ...core.shape import Array, Shape, Span
from ...media.audio.recording import SLACK_SECONDS
from ...media.kind import bad_span
from ...media.kinds import REVISION
from ...sizing.fields import whole_seconds
from ...sizing.measure import Measure
from ...storage import arrayfile
from ...storage.files import cache_home, digest, locked
from ...storage.parallel import Background
from ...storage.remote import CONNECTIONS
from ..columns import KEYS, Column, Computed, SizeColumn, join_column
from ..source import Cut, Source
from ..tar.indexing import Entry
from ..tar.measuring import StoredSample
from ..tar.reader import OpenShard
from ..tar.shard_list import ShardList
from ..tar.source import AllSamples, cut_shards
from ..values import ListValues, Problems, Text, Values
from .adding import Adding
from .segment_table import SegmentTable, Times

# Each segment is a read of its own, so nothing is gained by reading few recordings at a time.
_LANES = 4096


def segments(source: Source, table: Any, on: str, times: Times) -> Source:
    def wrap(recordings: Source) -> Source:
        if isinstance(recordings.shards, SegmentShards):
            raise ValueError("these samples are segments already; call segments() once, on the recordings")
        return Segments(SegmentShards(recordings, SegmentTable(recordings, table, on, times)))

    return source.wrapped(wrap)


class Segments(Adding):
    """It adds each row's columns."""

    def __init__(self, shards: SegmentShards) -> None:
        super().__init__(AllSamples(shards))
        self._shards, self.names = shards, shards.table.names

    @property
    def identity(self) -> Any:
        return self._shards.table.digest

    def splits(self, seed: int) -> int:
        return self._shards.recordings.splits(seed)

    def split_keys(self, cut: Cut) -> Values:
        touched = cut_shards(self._shards, cut)[0].tolist()
        keys: Values = join_column([self._shards.of_recordings(number, KEYS) for number in touched])
        return keys

    def problems(self, cut: Cut) -> Mapping[int, str]:
        return Problems.join(
            (len(own.lengths), own.problems)
            for own in map(self._shards.checked, cut_shards(self._shards, cut)[0].tolist())
        )

    def joined_column(self, cut: Cut, name: str) -> Values:
        return self._shards.table.column(name, self.inner.numbers(cut))

    def add(self, numbers: Array, samples: list[Any]) -> None:
        for name in self.names:
            for sample, value in zip(samples, self._shards.table.column(name, numbers).tolist()):
                if isinstance(sample, dict):
                    sample[name] = value


class SegmentShards(ShardList):
    in_parts, lanes = True, _LANES

    def __init__(self, recordings: Source, table: SegmentTable) -> None:
        self.recordings, self.table, self._stored = recordings, table, recordings.shards
        self.options, self.counts_home = self._stored.options, self._stored.counts_home

    @property
    def fields(self) -> Sequence[str]:
        return [*self.recordings.joined, *self._stored.fields]

    @functools.cached_property
    def counts(self) -> Array:
        return np.diff(self.table.spans[0].searchsorted(self._stored.starts))

    @functools.cached_property
    def contents(self) -> Sequence[str]:
        """Those of the recordings, and where their segments lie."""
        recordings, starts, stops = self.table.spans
        own = zip(self._stored.contents, self._stored.starts.tolist(), map(slice, self.starts, self.starts[1:]))
        return [
            digest(content, *(each.tobytes() for each in (recordings[at] - first, starts[at], stops[at])))
            for content, first, at in own
        ]

    @property
    def fingerprints(self) -> Sequence[str]:
        return self._stored.fingerprints

    @property
    def copied_whole(self) -> bool:
        return self._stored.copied_whole

    def entry(self, number: int) -> Entry:
        return self._stored.entry(number)

    def url(self, number: int) -> str:
        return self._stored.url(number)

    def readable(self, number: int) -> None:
        return None

    def opened(self, number: int) -> OpenShard:
        return _OpenSegments(self, number)

    def compute(self, column: Computed) -> list[str]:
        raise ValueError(
            "compute() keeps its columns in the recordings' indexes; call it before segments(), or add the column "
            "to their table"
        )

    def positions(self, number: int) -> Array:
        """For each of a shard's segments, its recording's position in the shard."""
        positions: Array = (
            self.table.spans[0][self.starts[number] : self.starts[number + 1]] - self._stored.starts[number]
        )
        return positions

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        def of_shard(number: int) -> list[Any]:
            return [self._column(number, column) for column in columns]

        # Each shard's recordings are read one after another, which from a server is mostly waiting.
        threads = 1 if any(column.is_function for column in columns) or self.recordings.joined else CONNECTIONS
        with Background(threads) as pool:
            return [join_column(parts) for parts in zip(*pool.map(of_shard, numbers.tolist()))]

    def of_recordings(self, number: int, column: Column) -> Any:
        return self._stored.columns(np.array([number]), [column])[0].take(self.positions(number))

    def _column(self, number: int, column: Column) -> Any:
        if column.gives == "keys":
            with contextlib.closing(self.opened(number)) as shard:
                return Text.of([shard.key(position) for position in range(self.counts[number])])
        if isinstance(column, Measure):
            return self._sizes(number, replace(column, unit=None), column.unit)
        if not self.recordings.joined:
            return self.of_recordings(number, column)
        values, problems = self._made(number, lambda sample, spans: [column(sample)] * len(spans))
        return ListValues(values, problems=Problems.of(problems))

    def checked(self, number: int) -> SizeColumn:
        """Its problems are those of the spans, whatever is measured."""

        def check(sample: dict[str, Any], spans: list[Span]) -> list[Any]:
            if (seconds := whole_seconds(sample)) is None:
                raise Problem("has no sound or video that can be read, to take a segment of; replace it")
            no_time = Problem("has a start, end or duration in its table that is missing or is no time; correct it")
            return [
                (bad_span(span, seconds, SLACK_SECONDS) or Shape())
                if math.isfinite(span.stop - span.start)
                else no_time
                for span in spans
            ]

        column, recordings = self._kept(number, "spans", check), self.positions(number) + self._stored.starts[number]
        unjudged = np.flatnonzero(np.isin(recordings, list(self.table.unjudged))).tolist()
        own = {row: self.table.unjudged[int(recordings[row])] for row in unjudged}
        return replace(column, problems=Problems.of({**column.problems, **own})) if own else column

    def _sizes(self, number: int, measure: Measure, unit: Any) -> SizeColumn:
        def sizes(sample: dict[str, Any], spans: list[Span]) -> list[Any]:
            if not measure.is_function:
                return replace(measure, unit=unit).of_spans(sample, spans)
            found = []
            for position, span in enumerate(spans, sample["__position__"]):
                own = StoredSample(
                    sample, __span__=span, __key__=f"{sample['__key__']}_{position - sample['__position__']:04d}"
                )
                own.url, own.position = self.url(number), position
                del own["__position__"]
                found.append(_tried(functools.partial(measure, own)))
            return found

        return self._kept(number, measure.id and f"{measure.id} {unit}", sizes)

    def _kept(
        self, number: int, name: str | None, make: Callable[[dict[str, Any], list[Span]], list[Any]]
    ) -> SizeColumn:
        """The cache keeps a column that has a name, since making it reads each recording's header."""
        known = self.contents[number], self.fingerprints[number], self.recordings.added_key(), name, REVISION
        path = cache_home() / "segments" / digest(*known)
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path) if name else contextlib.nullcontext():
            try:
                meta, arrays = arrayfile.parse(path.read_bytes() if name else b"")
            except (OSError, ValueError):
                shapes, problems = self._made(number, make)
                table = np.array([shape or Shape() for shape in shapes], np.float64).reshape(-1, 3)
                seconds = any(isinstance(shape.length, float) for shape in shapes if shape)
                arrays = {
                    "sides": table[:, :2].astype(np.int32),
                    "lengths": table[:, 2].astype(np.float64 if seconds else np.int64),
                }
                meta = json.loads(json.dumps(problems))
                if name:
                    arrayfile.save(path, meta, arrays)
        return SizeColumn(
            arrays["sides"], arrays["lengths"], Problems.of({int(row): text for row, text in meta.items()})
        )

    def _made(
        self, number: int, make: Callable[[dict[str, Any], list[Span]], list[Any]]
    ) -> tuple[list[Any], dict[int, str]]:
        """What `make` gives for each recording's spans, with None where it gives or raises an error; and those."""
        found: list[Any] = []
        with contextlib.closing(_OpenSegments(self, number)) as shard:
            for _, run in itertools.groupby(range(self.counts[number]), shard.positions.__getitem__):
                spans = list(map(shard.span, run))
                if isinstance(sample := shard.recording(len(found)), ShardError):
                    raise sample
                made = _tried(functools.partial(make, sample | {"__position__": len(found)}, spans))
                found += [made] * len(spans) if isinstance(made, Exception) else made
        problems = {
            row: explain(each, "cannot be measured") for row, each in enumerate(found) if isinstance(each, Exception)
        }
        return [None if row in problems else each for row, each in enumerate(found)], problems


def _tried(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (*NOT_THE_SAMPLE, ShardError):
        raise
    except Exception as error:
        return error


class _OpenSegments(OpenShard):
    """Its positions are those of segments, and it has no index of its own."""

    def __init__(self, shards: SegmentShards, number: int) -> None:
        self.entry = shards.entry(number)
        self._recordings, self._first_recording = shards.recordings, int(shards.recordings.shards.starts[number])
        self._stored, own = OpenShard(self.entry), slice(shards.starts[number], shards.starts[number + 1])
        self.positions, (_, starts, stops) = shards.positions(number), shards.table.spans
        self.shard, self._starts, self._stops = self._stored.shard, starts[own], stops[own]

    def span(self, position: int) -> Span:
        return Span(self._starts.item(position), self._stops.item(position))

    def key(self, position: int) -> str:
        recording = self.positions.item(position)
        return f"{self._stored.key(recording)}_{position - self.positions.searchsorted(recording):04d}"

    def recording(self, position: int) -> dict[str, Any] | ShardError:
        found = [self._stored.in_parts(recording := self.positions.item(position))]
        if self._recordings.joined:
            self._recordings.complete(np.array([self._first_recording + recording]), found)
        return found[0]

    def in_parts(self, position: int) -> dict[str, Any] | ShardError:
        if isinstance(sample := self.recording(position), dict):
            sample.update(__key__=self.key(position), __span__=self.span(position))
        return sample

    def read(self, positions: Sequence[int], only: Collection[str] | None = None) -> list[dict[str, Any] | ShardError]:
        return list(map(self.in_parts, positions))

    def first(self, count: int, most_bytes: int) -> list[dict[str, Any] | ShardError]:
        return self.read(range(min(count, len(self.positions))))

    def close(self) -> None:
        self._stored.close()
