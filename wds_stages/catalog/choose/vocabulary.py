"""Tells a misspelt field from one that only some samples have."""

from __future__ import annotations

import contextlib
import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...media.kinds import BY_ENDING, extension
from ..columns import JsonField
from ..source import Request, Source
from ..tar.reader import Reader
from ..tar.shard_list import ShardList
from ..tar.source import AllSamples
from .block_columns import BUILT_IN, BlockColumns, path_into, size_named

_SAMPLED, _LISTED, _LEVELS = 8, 60, 3
# The search for a field stops after so many blocks of so many samples, or a slip would cost a pass over a billion.
_BLOCKS, _BLOCK_SIZE = 8, 1 << 20
# The same in samples, for the search that comes before any block is read.
SEARCHED = 100_000


class Vocabulary:
    """Of a whole dataset, since one block, one group or one part of a mix may well lack a field."""

    def __init__(self, source: Source) -> None:
        leaves = [leaf.source for leaf in source.leaves()]
        self._joined = [name for leaf in leaves for name in leaf.joined]
        self._joins = [leaf for leaf in leaves if leaf.joined]
        stored = dict.fromkeys(leaf.shards for leaf in leaves if "json" not in leaf.joined)
        self._parts: list[Source] = [AllSamples(shards) for shards in stored]
        self._found: set[str] = set()
        self._spellings: dict[str, str | None] = {}
        self._seen: list[str] | None = None

    def has(self, name: str) -> bool:
        """For a field that is None throughout a block."""
        path, parts = name.removeprefix("json."), [*self._parts, *(j for j in self._joins if path_into(j.joined, name))]
        if self._is_size(name):
            return True
        if name not in self._found and (path in self.names() or any(self._holds(part, name) for part in parts)):
            self._found.add(name)
        return name in self._found

    def spelling(self, name: str) -> str | None:
        """The field that SQL means by a name, or None. It looks at few shards, where reading a field would cost a
        pass over them all, and for remote ones a download. "json.NAME" is taken as it is."""
        if name not in self._spellings:
            self._spellings[name] = self._spelling(name)
        return self._spellings[name]

    def _spelling(self, name: str) -> str | None:
        field, lists = JsonField(name), [part.shards for part in self._parts]

        def found(shards: ShardList, numbers: Iterable[int]) -> bool:
            return any(not shards.columns(np.array([number]), [field])[0].is_blank() for number in numbers)

        if name.startswith("json.") or name in self._joined or self._is_size(name):
            return name
        if any(each.holds(field) for each in lists):
            return name
        if path_into(self._joined, name):
            return in_any_case(name, self.names())
        if any(found(each, _spread(each, 1)) for each in lists):
            return name
        if (spelt := in_any_case(name, self.names())) in self.names():
            return spelt
        return name if any(found(each, _spread(each, SEARCHED // len(lists))) for each in lists) else None

    def is_small(self) -> bool:
        """Whether `spelling` searches every shard."""
        return all(part.shards.starts[-1] <= SEARCHED // len(self._parts) for part in self._parts)

    def names(self) -> list[str]:
        """The joined columns, and the fields and JSON paths of a few samples."""
        if self._seen is None:
            names, parts = [*self._joined], [*self._joins[: _SAMPLED // 2], *self._parts][:_SAMPLED]
            names += [
                name for part in parts for sample in _some(part, _SAMPLED // len(parts)) for name in _names(sample)
            ]
            self._seen = list(dict.fromkeys(names))
        return self._seen

    def advice(self, name: str, built_in: Sequence[str] = BUILT_IN) -> str:
        known = list(dict.fromkeys([*built_in, *self.names()]))
        guess = "".join(f"did you mean {each!r}? " for each in difflib.get_close_matches(name, known, 1))
        return f"{guess}the known ones are {', '.join(known[:_LISTED])}" + " and more" * (len(known) > _LISTED)

    def _is_size(self, name: str) -> bool:
        return any(size_named(part, name) for part in (*self._parts, *self._joins))

    def _holds(self, part: Source, name: str) -> bool:
        cuts = part.cuts(_BLOCK_SIZE)[:_BLOCKS]
        return any(not BlockColumns(part, cut, Request.bare()).fields([name])[0].is_blank() for cut in cuts)


def in_any_case(name: str, known: Sequence[str]) -> str:
    """As in SQL elsewhere, a name's letter case counts only where two names differ by nothing else."""
    return name if name in known else next((each for each in known if each.lower() == name.lower()), name)


def _spread(shards: ShardList, samples: int) -> list[int]:
    """Evenly spaced shards that hold about so many samples."""
    filled = np.flatnonzero(shards.counts)
    count = min(len(filled), max(1, -(-samples * len(filled) // int(shards.starts[-1]))))
    numbers: list[int] = filled[np.linspace(0, len(filled) - 1, count).round().astype(int)].tolist()
    return numbers


def _some(source: Source, count: int) -> Iterator[dict[str, Any]]:
    shards = source.shards
    with contextlib.closing(Reader(shards)) as reader:
        for number in np.unique(np.linspace(0, shards.starts[-1] - 1, count).astype(np.int64)):
            if isinstance(sample := reader.read_one(*map(int, reader.locate(number))), dict):
                source.complete(np.array([number]), [sample])
                yield sample


def _names(sample: dict[str, Any]) -> Iterator[str]:
    for field, data in sample.items():
        if extension(field) == "json" or isinstance(data, dict):
            with contextlib.suppress(ValueError, RecursionError):
                document = json.loads(data) if isinstance(data, bytes) else data
                yield from _paths(document, "" if field == "json" else f"{field}.", _LEVELS)
        elif not field.startswith("__") and extension(field) not in BY_ENDING:
            yield field


def _paths(value: Any, prefix: str, levels: int) -> Iterator[str]:
    for name, inner in value.items() if isinstance(value, dict) and levels else ():
        yield prefix + name
        yield from _paths(inner, f"{prefix}{name}.", levels - 1)
