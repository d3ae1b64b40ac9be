"""Makes a column from an indexed shard's samples, reading only what is looked at, and notes what that was."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch

from ...core.errors import NOT_THE_SAMPLE, ShardError, explain
from ...core.file_slice import FileSlice, read_at
from ...core.naming import shown
from ...storage.parallel import in_parallel
from ..columns import Column, keep_column, label
from .index import SUMMED_WHOLE, ShardIndex

# Reading this much at once takes less time than reading a header through a FileSlice.
_WHOLE = 16 << 10
# A function goes through a shard in about so many runs for each process, of at most so many samples.
_RUNS, _MOST_SAMPLES = 16, 1024


class Effort(NamedTuple):
    """How a user's function is run on one shard. `report` is told the fraction that is done."""

    processes: int = 1
    report: Callable[[float], None] = lambda fraction: None
    forks_at: float = 0  # until then, by `time.monotonic`, it runs in this process


class Unread(NamedTuple):
    read: Callable[[], Any]


class StoredSample(dict[str, Any]):
    """The dict that a user's function gets. Each field is read when it is first used."""

    __slots__ = ("position", "url")
    position: int  # in its shard
    url: str  # whole, which `__url__` is not

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if type(value) is Unread:
            value = self[name] = value.read()
        return value

    def __iter__(self) -> Iterator[str]:
        """Being overridden, it makes `dict(sample)`, `**sample` and `copy` go through `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def pop(self, name: str, /, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    # A dict's own would pass over `__getitem__`.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    popitem, setdefault = MutableMapping.popitem, MutableMapping.setdefault


@dataclass
class Made:
    """A column over a run of samples, and what was read for it."""

    values: list[Any] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)
    fields: set[str] = field(default_factory=set)
    sums: dict[int, int] = field(default_factory=dict)  # of large members that were read whole, by member


class _Watched(FileSlice):
    def __init__(self, handle: int, offset: int, size: int, member: int, name: str, made: Made) -> None:
        FileSlice.__init__(self, handle, offset, size)
        self._member, self._name, self._made = member, name, made

    def __getitem__(self, part: slice) -> bytes:
        data = FileSlice.__getitem__(self, part)
        self._made.fields.add(self._name)
        if SUMMED_WHOLE < len(data) == len(self):
            self._made.sums[self._member] = crc32(data)
        return data

    def whole(self) -> bytes:
        return self[:]


def add_column(index: ShardIndex, column: Column, handle: int, url: str, effort: Effort) -> None:
    """Makes a column from the unpacked tar that is open as `handle`."""
    made = StoredSamples(index, handle, url).made(column, effort)
    keep_column(index, column, made.values, made.problems)["reads"] = sorted(made.fields)
    index.arrays.pop(sums := f"sums of {column.id or label(column)}", None)
    if made.sums:
        index.arrays[sums] = np.array(list(made.sums.items()), np.int64)


@functools.cache
def _one_thread(process: int) -> None:
    """As in a DataLoader's worker. The threads of torch do not survive a fork, and it would wait for them."""
    torch.set_num_threads(1)


def in_child(job: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A job that may be run in a forked process."""
    parent = os.getpid()

    def run(item: Any) -> Any:
        if os.getpid() != parent:
            _one_thread(os.getpid())
        return job(item)

    return run


class StoredSamples:
    """The samples of the unpacked tar that is open as `handle`."""

    def __init__(self, index: ShardIndex, handle: int, url: str) -> None:
        self._index, self._handle, self._url, self._shown = index, handle, url, shown(url)
        self._names = tuple(map(index.meta["fields"].__getitem__, index.arrays["fields"].tolist()))  # of each member
        self._bounds, self._offsets, self._sizes = (index.arrays[n].tolist() for n in ("bounds", "offsets", "sizes"))

    def made(self, column: Column, effort: Effort = Effort()) -> Made:  # noqa: B008
        count, whole = len(self._index), Made()
        if not column.is_function:
            return self._run(column, range(count))
        step = max(1, min(_MOST_SAMPLES, count // (_RUNS * effort.processes)))
        runs = [range(start, min(count, start + step)) for start in range(0, count, step)]
        job = in_child(functools.partial(self._run, column))

        def results() -> Iterator[Made]:
            while runs and time.monotonic() < effort.forks_at:
                yield job(runs.pop(0))
            yield from in_parallel(job, runs, effort.processes, fork=True)

        for made in results():
            whole.values += made.values
            whole.problems |= made.problems
            whole.fields |= made.fields
            whole.sums |= made.sums
            effort.report(len(whole.values) / count)
        return whole

    def _run(self, column: Column, positions: range) -> Made:
        made, names, bounds = Made(), self._names, self._bounds
        # A shard has few sets of field names, so what follows from the names is settled once for each.
        way_for = functools.lru_cache(256)(functools.partial(self._way, column, made))
        add, problems = made.values.append, made.problems
        for position in positions:
            try:
                add(way_for(names[bounds[position] : bounds[position + 1]])(position))
            except (*NOT_THE_SAMPLE, ShardError):
                raise
            except Exception as error:
                add(None)
                problems[position] = explain(error, "cannot be measured")
        return made

    def _way(self, column: Column, made: Made, names: tuple[str, ...]) -> Callable[[int], Any]:
        """What gives the value of a sample with these fields, given its position."""
        if column.is_function:
            return lambda position: column(self._for_function(position, made))
        settled = column.by_names(names)
        if settled is None:
            return lambda position: column(self._sample(position, made))
        if isinstance(settled, str):
            return lambda position: made.problems.__setitem__(position, settled)
        made.fields.add(settled[0])
        at, value_of = names.index(settled[0]), settled[1]
        handle, bounds, offsets, sizes = self._handle, self._bounds, self._offsets, self._sizes

        def one_field(position: int) -> Any:
            member = bounds[position] + at
            offset, size = offsets[member], sizes[member]
            return value_of(read_at(handle, size, offset) if size <= _WHOLE else FileSlice(handle, offset, size))

        return one_field

    def _sample(self, position: int, made: Made) -> dict[str, Any]:
        sample: dict[str, Any] = {"__key__": self._index.key(position), "__url__": self._shown}
        for member in range(self._bounds[position], self._bounds[position + 1]):
            name = self._names[member]
            sample[name] = _Watched(self._handle, self._offsets[member], self._sizes[member], member, name, made)
        return sample

    def _for_function(self, position: int, made: Made) -> StoredSample:
        fields = self._sample(position, made).items()
        sample = StoredSample({name: Unread(v.whole) if type(v) is _Watched else v for name, v in fields})
        sample.url, sample.position = self._url, position
        return sample
