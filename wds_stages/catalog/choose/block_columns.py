"""What a block's samples are called in `where` and `group_by`: sizes, keys, JSON fields and joined columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.naming import shown
from ...core.shape import Array, Shape
from ...media.paths import json_value, split_path
from ..columns import DEFAULT_COLUMNS, KEYS, JsonField
from ..source import Block, Cut, Request, Source
from ..tar.reader import Reader
from ..values import Numbers, Problems, Runs, Values

BUILT_IN = (*Shape._fields, "key", "url")
_PICTURE, _LENGTH = DEFAULT_COLUMNS


class BlockColumns:
    """Each column has a value for every row of the block, a member or not, and is read when it is asked for."""

    def __init__(self, source: Source, cut: Cut, request: Request) -> None:
        self.source, self._cut, self._measure = source, cut, request.measure
        self.block: Block = source.block(cut, request)
        self.members: Array = self.block.population.rows(np.arange(len(self.block.population)))
        self._sizes: dict[str, list[Numbers]] = {}

    def fields(self, names: Sequence[str]) -> list[Values]:
        """A joined column, else a value inside one, else a value in the sample."""
        source, found = self.source, dict[str, Values]()
        for name in names:
            if name in source.joined:
                found[name] = source.joined_column(self._cut, name)
            elif inside := path_into(source.joined, name):
                values = InnerValues.at(source.joined_column(self._cut, inside[0]), *inside)
                if inside[1] == name or not values.is_blank():  # else it may be a field of its own, as "cls" is
                    found[name] = values
        if stored := [name for name in names if name not in found]:
            columns = [JsonField(name.removeprefix("json."), "json" not in source.joined) for name in stored]
            found.update(zip(stored, source.columns(self._cut, columns)))
        return [found[name] for name in names]

    def built_in(self, name: str) -> Values:
        if name == "key":
            keys: Values = self.source.columns(self._cut, [KEYS])[0]
            return keys
        if name == "url":
            return self._urls()
        return self._lengths() if name == "length" else self._sides()[Shape._fields.index(name)]

    def shapes(self) -> list[Numbers]:
        """Height, width and length, where a sample with no picture is 1 by 1."""
        lengths = self._measured()[2] if self._measure else self._lengths()
        return [*(Numbers(side.numbers) for side in self._sides()), lengths]

    def key_and_url(self, row: int) -> tuple[str, str]:
        reader = Reader(self.source.shards)
        try:
            return reader.key_and_url(int(self.block.population.stored(row)))
        finally:
            reader.close()

    def _sides(self) -> list[Numbers]:
        """The stage's, and the picture's where the stage measures something else."""
        if self._measure is None:
            return self._default("picture")[:2]
        height, width, _ = own = self._measured()
        flat = (height.numbers == 1) & (width.numbers == 1) & ~height.unknown()
        if self._measure.measures == "picture" or not flat[self.members].any():
            return own[:2]
        return [side.replaced(flat, other) for side, other in zip(own[:2], self._default("picture"))]

    def _lengths(self) -> Numbers:
        """The same for lengths. A still picture with nothing beside it has a length of 1."""
        if self._measure is None:
            lengths = self._default("length")[2]
            if not lengths.unknown()[self.members].any():
                return lengths
            frames = self._default("picture")[2]
            return lengths.replaced(lengths.unknown() & ~frames.unknown(), frames)
        own = self._measured()[2]
        still = (own.numbers == 1) & ~own.unknown()
        if self._measure.measures == "length" or not still[self.members].any():
            return own
        lengths = self._default("length")[2]
        return own.replaced(still & ~lengths.unknown(), lengths)

    def _measured(self) -> list[Numbers]:
        sizes, problems = self.block.population.true_sizes, Problems.of(self.block.problems)
        assert sizes is not None
        return [Numbers(numbers, problems=problems) for numbers in sizes.columns()]

    def _default(self, measures: str) -> list[Numbers]:
        if measures not in self._sizes:
            column = self.source.columns(self._cut, [_PICTURE if measures == "picture" else _LENGTH])[0]
            self._sizes[measures] = [Numbers(numbers, problems=column.problems) for numbers in column.sizes.columns()]
        return self._sizes[measures]

    def _urls(self) -> Values:
        population, shards = self.block.population, self.source.shards
        counts = population.shards[population.shards > 0] if population.shards is not None else np.empty(0, np.int64)
        numbers = shards.starts.searchsorted(population.stored(counts.cumsum() - counts), "right") - 1
        return Runs([shown(shards.url(number)) for number in numbers.tolist()], counts)


def path_into(joined: Sequence[str], name: str) -> tuple[str, str] | None:
    """The joined column that a name leads into, and the whole path. A joined "json" replaces the stored one.

    >>> path_into(["meta"], "meta.lang"), path_into(["json"], "score"), path_into(["score"], "json.score")
    (('meta', 'meta.lang'), ('json', 'json.score'), None)
    """
    if split := split_path(dict.fromkeys(joined), name):
        return split[0], name
    return ("json", f"json.{name}") if "json" in joined else None


@dataclass
class InnerValues(Values):
    values: list[Any]

    @classmethod
    def at(cls, documents: Values, column: str, path: str) -> InnerValues:
        values, problems = [], dict(documents.problems)
        for row, document in enumerate(documents.tolist()):
            document, parsed = document.encode() if isinstance(document, str) else document, dict[str, Any]()
            values.append(json_value({column: document}, path, parsed))
            if parsed[column] is None and document not in (None, b"", b"null"):
                problems[row] = f"has a joined {column!r} that is not JSON; mend its row"
        return cls(values, problems=Problems.of(problems))

    def __len__(self) -> int:
        return len(self.values)

    def tolist(self) -> list[Any]:
        return list(self.values)
