"""Goes through an indexed shard's samples, reading only what is looked at."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...core.errors import NOT_THE_SAMPLE, explain
from ...core.file_slice import FileSlice, read_at
from ...core.shape import Shape
from ...sizing.measure import Measure
from .index import ShardIndex

# Reading this much at once takes less time than reading a header through a FileSlice.
_WHOLE = 16 << 10


class StoredSamples:
    """The samples of the unpacked tar that is open as `handle`."""

    def __init__(self, index: ShardIndex, handle: int, url: str) -> None:
        self._index, self._handle, self._url = index, handle, url
        self._names = tuple(map(index.meta["fields"].__getitem__, index.arrays["fields"].tolist()))  # of each member
        self._bounds, self._offsets, self._sizes = (index.arrays[n].tolist() for n in ("bounds", "offsets", "sizes"))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for position in range(len(self._index)):
            yield self._sample(position)

    def measured(self, measure: Measure) -> Iterator[Shape | str]:
        """Each sample's size, or why it has none."""
        # A shard has few sets of field names, so what follows from the names is settled once for each.
        way_for = functools.lru_cache(256)(functools.partial(self._way, replace(measure, unit=None)))
        names, bounds = self._names, self._bounds
        for position, (start, stop) in enumerate(zip(bounds, bounds[1:])):
            try:
                yield way_for(names[start:stop])(position)
            except NOT_THE_SAMPLE:
                raise
            except Exception as error:
                yield explain(error, "cannot be measured")

    def _way(self, measure: Measure, names: tuple[str, ...]) -> Callable[[int], Shape | str]:
        """What measures a sample with these fields, given its position."""
        if callable(measure.spec):
            return lambda position: measure({name: value[:] for name, value in self._sample(position).items()})
        settled = measure.by_names(names)
        if settled is None:
            return lambda position: measure(self._sample(position))
        if isinstance(settled, str):
            return lambda position: settled
        field, size_of = names.index(settled[0]), settled[1]
        handle, bounds, offsets, sizes = self._handle, self._bounds, self._offsets, self._sizes

        def one_field(position: int) -> Shape:
            member = bounds[position] + field
            offset, size = offsets[member], sizes[member]
            return size_of(read_at(handle, size, offset) if size <= _WHOLE else FileSlice(handle, offset, size))

        return one_field

    def _sample(self, position: int) -> dict[str, Any]:
        sample: dict[str, Any] = {"__key__": self._index.key(position), "__url__": self._url}
        for member in range(self._bounds[position], self._bounds[position + 1]):
            sample[self._names[member]] = FileSlice(self._handle, self._offsets[member], self._sizes[member])
        return sample
