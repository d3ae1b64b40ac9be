"""Tells a misspelt field from one that only some samples have."""

from __future__ import annotations

import contextlib
import difflib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..media.kinds import BY_ENDING, extension
from .columns import JsonField
from .reader import Reader
from .rows import BUILT_IN
from .source import Source
from .stored import Stored

_SAMPLED, _LISTED, _LEVELS = 8, 60, 3
# The search for a field stops after so many blocks of so many samples, or a slip would cost a pass over a billion.
_BLOCKS, _BLOCK_SIZE = 8, 1 << 20


class Vocabulary:
    """Of a whole dataset, since one block, one group or one part of a mix may well lack a field."""

    def __init__(self, source: Source) -> None:
        leaves = [leaf.source for leaf in source.leaves()]
        self._joined = [name for leaf in leaves for name in leaf.joined]
        self._parts: list[Source] = [Stored(shards) for shards in dict.fromkeys(leaf.shards for leaf in leaves)]
        self._found: set[str] = set()
        self._seen: list[str] | None = None

    def has(self, name: str) -> bool:
        """For a field that is None throughout a block."""
        path = name.removeprefix("json.")
        if name not in self._found and (path in self.names() or any(self._holds(part, path) for part in self._parts)):
            self._found.add(name)
        return name in self._found

    def names(self) -> list[str]:
        """The joined columns, and the fields and JSON paths of a few samples."""
        if self._seen is None:
            names, parts = [*self._joined], self._parts[:_SAMPLED]
            names += [
                name for part in parts for sample in _some(part, _SAMPLED // len(parts)) for name in _names(sample)
            ]
            self._seen = list(dict.fromkeys(names))
        return self._seen

    def advice(self, name: str, built_in: Sequence[str] = BUILT_IN) -> str:
        known = list(dict.fromkeys([*built_in, *self.names()]))
        guess = "".join(f"did you mean {each!r}? " for each in difflib.get_close_matches(name, known, 1))
        return f"{guess}the known ones are {', '.join(known[:_LISTED])}" + " and more" * (len(known) > _LISTED)

    def _holds(self, part: Source, path: str) -> bool:
        cuts = part.cuts(_BLOCK_SIZE)[:_BLOCKS]
        return any(not part.columns(cut, [JsonField(path)])[0].is_blank() for cut in cuts)


def _some(source: Source, count: int) -> Iterator[dict[str, Any]]:
    shards = source.shards
    with contextlib.closing(Reader(shards)) as reader:
        for number in np.unique(np.linspace(0, shards.starts[-1] - 1, count).astype(np.int64)):
            if isinstance(sample := reader.read_one(*map(int, reader.locate(number))), dict):
                yield sample


def _names(sample: dict[str, Any]) -> Iterator[str]:
    for field, data in sample.items():
        if extension(field) == "json":
            with contextlib.suppress(ValueError, RecursionError):
                yield from _paths(json.loads(data), "" if field == "json" else f"{field}.", _LEVELS)
        elif not field.startswith("__") and extension(field) not in BY_ENDING:
            yield field


def _paths(value: Any, prefix: str, levels: int) -> Iterator[str]:
    for name, inner in value.items() if isinstance(value, dict) and levels else ():
        yield prefix + name
        yield from _paths(inner, f"{prefix}{name}.", levels - 1)
