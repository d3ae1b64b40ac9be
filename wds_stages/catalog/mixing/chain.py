"""The shards of a mix's parts, end to end."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...core.shape import Array
from ...plans.order import ranges
from ...storage.files import digest
from ..columns import Column
from ..tar.indexing import Entry
from ..tar.reader import OpenShard
from ..tar.shard_list import ShardList


class Chain(ShardList):
    """A shard that several parts use is listed for each, so that a storage number tells the part."""

    def __init__(self, lists: Sequence[ShardList]) -> None:
        self._lists = lists
        self._distinct = {each: at for at, each in reversed([*enumerate(lists)])}  # with the first place of each
        self.lanes, self.in_parts = max(each.lanes for each in lists), any(each.in_parts for each in lists)
        self.counts_home = next(filter(None, (each.counts_home for each in lists)), None)

    @cached_property
    def firsts(self) -> Array:
        """Each list's first storage number, and the total."""
        return np.cumsum([0, *(each.starts[-1] for each in self._lists)])

    @cached_property
    def _first_shards(self) -> list[int]:
        return list(itertools.accumulate((len(each.starts) - 1 for each in self._lists), initial=0))

    @property
    def counts(self) -> Array:
        return np.concatenate([np.diff(each.starts) for each in self._lists])

    @property
    def contents(self) -> Sequence[str]:
        return [content for each in self._lists for content in each.contents]

    @property
    def fingerprints(self) -> Sequence[str]:
        return [fingerprint for each in self._lists for fingerprint in each.fingerprints]

    @property
    def copied_whole(self) -> bool:
        return any(each.copied_whole for each in self._distinct)

    @cached_property
    def identity(self) -> dict[str, Any]:
        own = [each.identity for each in self._lists]
        sums = {name: sum(each[name] for each in own) for name in ("shards", "samples")}
        digests = {name: [each[name] for each in own] for name in ("shard contents", "shard bytes")}
        return sums | {name: digest(listed) if all(listed) else None for name, listed in digests.items()}

    @cached_property
    def twins(self) -> Mapping[int, int]:
        codes: dict[str, int] = {}
        coded = {
            each: np.array([codes.setdefault(content, len(codes)) for content in each.contents], np.int32)
            for each in self._distinct
        }
        return _Twins(np.concatenate([coded[each] for each in self._lists]))

    def first_listing(self, number: int) -> int:
        at = bisect.bisect_right(self._first_shards, number) - 1
        return number - self._first_shards[at] + self._first_shards[self._distinct[self._lists[at]]]

    def entry(self, number: int) -> Entry:
        at = bisect.bisect_right(self._first_shards, number) - 1
        return self._lists[at].entry(number - self._first_shards[at])

    def opened(self, number: int) -> OpenShard:
        at = bisect.bisect_right(self._first_shards, number) - 1
        return self._lists[at].opened(number - self._first_shards[at])

    def readable(self, number: int) -> Entry | None:
        at = bisect.bisect_right(self._first_shards, number) - 1
        return self._lists[at].readable(number - self._first_shards[at])

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        raise TypeError("a mix's parts each have columns of their own")


class _Twins(Mapping[int, int]):
    """From a code for each shard's content. It is an array, since 1,000 groups list each shard 1,000 times.

    >>> dict(_Twins(np.array([0, 1, 0, 0])))
    {2: 1, 3: 2}
    """

    def __init__(self, codes: Array) -> None:
        listings = np.bincount(codes)
        self._earlier = np.empty_like(codes)
        self._earlier[codes.argsort(kind="stable")] = ranges(np.zeros_like(listings), listings)

    def __getitem__(self, number: int) -> int:
        if not (earlier := int(self._earlier[number])):
            raise KeyError(number)
        return earlier

    def __iter__(self) -> Iterator[int]:
        return map(int, np.flatnonzero(self._earlier))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._earlier))
