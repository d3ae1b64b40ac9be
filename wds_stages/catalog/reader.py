"""Reads samples by number from indexed shards."""

from __future__ import annotations

import resource
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import OutageError, ShardError
from ..core.naming import sample_name
from ..core.shape import Array
from .open_shard import OpenShard
from .shard_list import ShardList


def _most_open() -> int:
    """Each open shard takes two file handles. This leaves room for a second reader and for the program's own."""
    handles = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(4, min(handles if handles > 0 else 1 << 20, 8192) // 6)


class Reader:
    """Samples are numbered through the shards in order."""

    def __init__(self, shards: ShardList) -> None:
        self.shards, self._starts = shards, shards.starts
        self._open: OrderedDict[int, OpenShard] = OrderedDict()
        self._most_open = _most_open()
        self.remote = False  # whether any shard met so far is read by ranges
        self._local: set[int] = set()

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """The shard of each sample, and its position there."""
        shards = self._starts.searchsorted(samples, "right") - 1
        return shards, samples - self._starts[shards]

    def reaches_server(self, shards: Sequence[int]) -> bool:
        """Whether any of these shards, or of those asked about before, is read by ranges."""
        if not (self.remote or self._local.issuperset(shards)):
            self.remote = any((entry := self.shards.readable(shard)) and entry.by_ranges for shard in shards)
            self._local.update(shards)
        return self.remote

    def shard(self, number: int) -> OpenShard:
        if number not in self._open and (number := self.shards.first_listing(number)) not in self._open:
            if len(self._open) == self._most_open:
                self._open.popitem(last=False)[1].close()
            self._open[number] = OpenShard(self.shards.entry(number))
        self._open.move_to_end(number)
        return self._open[number]

    def key_and_url(self, sample: int) -> tuple[str, str]:
        shard, position = map(int, self.locate(np.array(sample)))
        return self.shard(shard).index.key(position), self.shard(shard).shard.name

    def name(self, sample: int) -> str:
        return sample_name(*self.key_and_url(sample))

    def read(self, shards: Sequence[int], positions: Sequence[int]) -> list[dict[str, Any] | ShardError]:
        """Each sample, or why it cannot be read. One on a server costs a request of its own."""
        result: list[Any] = [None] * len(shards)
        places: dict[int, list[int]] = {}
        for at, shard in enumerate(shards):
            places.setdefault(shard, []).append(at)
        for shard, own in places.items():
            try:
                samples = self.shard(shard).read([positions[at] for at in own])
            except OutageError:
                raise
            except ShardError as error:
                samples = [error] * len(own)
            for at, sample in zip(own, samples):
                result[at] = sample
        return result

    def read_one(self, shard: int, position: int) -> dict[str, Any] | ShardError:
        return self.read([shard], [position])[0]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
