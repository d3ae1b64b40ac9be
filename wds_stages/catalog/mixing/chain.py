"""The shards of a mix's parts, end to end."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.shape import Array
from ..columns import Column
from ..indexing import Entry
from ..shard_list import ShardList


class Chain(ShardList):
    """A shard that several parts use is listed for each, so that a storage number tells the part."""

    def __init__(self, lists: Sequence[ShardList]) -> None:
        self._lists = lists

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
        return any(each.copied_whole for each in {id(each): each for each in self._lists}.values())

    def entry(self, number: int) -> Entry:
        at = bisect.bisect_right(self._first_shards, number) - 1
        return self._lists[at].entry(number - self._first_shards[at])

    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        raise TypeError("a mix's parts each have columns of their own")

    def counts_folder(self) -> Path | None:
        return next(filter(None, (each.counts_folder() for each in self._lists)), None)
