"""Finds one sample by its key."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ...core.naming import shown
from ...core.shape import Array
from ..source import Cut, Request, Source
from ..tar.reader import Reader
from ..values import Text
from .block_columns import BlockColumns
from .key_hash import hash_keys


class Finder:
    """Goes through the keys a block at a time. The last block's are kept, so in a dataset of one it is quick."""

    def __init__(self, source: Source, block_size: int) -> None:
        self._source, self._block_size = source.wrapped(lambda leaf: leaf.reading(None, None)), block_size
        self._last: dict[int, tuple[Cut, Array, Array]] = {}  # for each part

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": {}}

    def get(self, key: str) -> dict[str, Any]:
        if not isinstance(key, str):
            raise TypeError(f"a key is text, as in '000123', not {key!r}")
        parts = [leaf.source for leaf in self._source.leaves()]
        found = [sample for at, part in enumerate(parts) for sample in self._in_part(at, part, key)]
        if not found:
            raise KeyError(f"no sample has the key {key!r}, or where() or join() leaves it out")
        if others := [sample["__url__"] for sample in found if sample["__url__"] != found[0]["__url__"]]:
            raise ValueError(
                f"the key {key!r} is in both {shown(found[0]['__url__'])} and {shown(others[0])}; to choose, filter "
                "by url first"
            )
        return found[0]

    def _in_part(self, at: int, part: Source, key: str) -> list[dict[str, Any]]:
        """The first two with this key, in the first block that has any."""
        wanted, last = hash_keys(Text.of([key]), 0), self._last.get(at)
        for cut in sorted(part.cuts(self._block_size), key=lambda cut: last is None or cut != last[0]):
            if last is None or cut != last[0]:
                rows = BlockColumns(part, cut, Request.bare())
                hashes = hash_keys(rows.built_in("key").text(), 0)[rows.members]
                last = self._last[at] = cut, hashes, rows.block.population.stored(rows.members)
            numbers = last[2][np.flatnonzero(last[1] == wanted)[:2]]
            if samples := [sample for sample in _read(part, numbers) if sample["__key__"] == key]:
                return samples
        return []


def _read(source: Source, numbers: Array) -> list[Any]:
    with contextlib.closing(Reader(source.shards)) as reader:
        samples = [reader.read_one(*map(int, reader.locate(number))) for number in numbers]
    source.complete(numbers, samples)
    for error in samples:
        if isinstance(error, Exception):
            raise error
    return samples
