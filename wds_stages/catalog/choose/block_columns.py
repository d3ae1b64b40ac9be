"""What a block's samples are called in `where` and `group_by`: sizes, keys, JSON fields and joined columns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.naming import sample_name, shown
from ...core.shape import Array, Shape
from ...media.kinds import BY_ENDING, NAMED, extension
from ...media.paths import split_path
from ...sizing.measure import Measure
from ..columns import DEFAULT_COLUMNS, KEYS, Column, JsonField
from ..source import Block, Cut, Request, Source
from ..tar.reader import Reader
from ..values import Numbers, Problems, Runs, Values

BUILT_IN = (*Shape._fields, "key", "url")
_PICTURE, _LENGTH = DEFAULT_COLUMNS
_DEFAULTS = {"height": _PICTURE, "width": _PICTURE, "length": _LENGTH}


class BlockColumns:
    """`rows[name]` has a value for every row of the block, a member or not, and is read when it is asked for.

    Sizes are those of the stored samples, whatever the stage measures.
    """

    def __init__(self, source: Source, cut: Cut, request: Request) -> None:
        self.source, self._cut, self._measure = source, cut, request.measure
        self.block: Block = source.block(cut, request)
        self.members: Array = self.block.population.rows(np.arange(len(self.block.population)))
        self._measured: dict[Measure, dict[str, Numbers]] = {}
        self._sizes: dict[str, Numbers] = {}  # those that have been asked for

    def __getitem__(self, name: str) -> Values:
        return self.built_in(name) if name in BUILT_IN and name not in self.source.joined else self.fields([name])[0]

    def fields(self, names: Sequence[str]) -> list[Values]:
        """A joined column, else a field's size, else a value inside a joined column, else one in the sample."""
        source, found = self.source, dict[str, Values]()
        for name in names:
            if name in source.joined:
                found[name] = source.joined_column(self._cut, name)
            elif measure := size_named(source, name):
                found[name] = self._sizes_by(measure)[extension(name)]
            elif inside := path_into(source.joined, name):
                values = source.joined_path(self._cut, *inside)
                if inside[1] == name or not values.is_blank():  # else it may be a field of its own, as "cls" is
                    found[name] = values
        if stored := [name for name in names if name not in found]:
            found.update(zip(stored, self._read([_json_field(source, name) for name in stored])))
        return [found[name] for name in names]

    def built_in(self, name: str) -> Values:
        if name == "key":
            keys: Values = self._read([KEYS])[0]
            return keys
        return self._urls() if name == "url" else self._size(name)

    def split_keys(self) -> Values:
        self.source.check([KEYS])
        return self.source.split_keys(self._cut)

    def shapes(self) -> list[Numbers]:
        """Height, width and length, where a sample with no image is 1 by 1."""
        return [Numbers(self._size("height").numbers), Numbers(self._size("width").numbers), self._size("length")]

    def key_and_url(self, row: int) -> tuple[str, str]:
        reader = Reader(self.source.shards)
        try:
            return reader.key_and_url(int(self.block.population.stored(row)))
        finally:
            reader.close()

    def with_stage_sizes(self) -> BlockColumns | None:
        """As they would be if the sizes that were asked for meant the stage's; None if those are the same."""
        other = copy.copy(self)
        other._sizes = {
            axis: own.replaced(self._of_stage(axis), self._staged[axis])
            for axis, own in self._sizes.items()
            if self._rows_at_odds(axis).any()
        }
        if not other._sizes:
            return None
        other._sizes = self._sizes | other._sizes
        return other

    def two_meanings(self, row: int) -> ValueError:
        """For a sample that a filter judges otherwise by the stage's sizes."""
        axis = next((axis for axis in self._sizes if self._rows_at_odds(axis)[row]), next(iter(self._sizes)))
        own, staged = (sizes[axis].numbers[row].item() for sizes in (self._sizes, self._staged))
        return self._unclear(axis, row, f"is {own:g} as it is stored, but {staged:g} as the stage measures it")

    def _size(self, axis: str) -> Numbers:
        """That of the sample's one media field or array, else the one that all have. A still's length is 1."""
        if axis not in self._sizes:
            own = self._sizes_by(_DEFAULTS[axis])[axis]
            lacking, differing = own.unknown()[self.members], np.zeros(len(own), bool)
            # A few samples that cannot be measured are damaged, and not worth measuring each field for.
            if (lacking.all() or (lacking & self._of_stage(axis)[self.members]).any()) and len(self._rivals(axis)) > 1:
                own, differing = self._agreed(axis, own)
            if axis == "length" and own.unknown()[self.members].any():
                frames = self._sizes_by(_PICTURE)[axis]
                own = own.replaced(own.unknown() & ~frames.unknown(), frames)
            lacking = own.unknown()[self.members]
            if len(rows := self.members[lacking & differing[self.members]]):
                raise self._unclear(axis, rows[0], "differs from field to field")
            if lacking.all() and len(rows := self.members[self._of_stage(axis)[self.members]]):
                raise self._unclear(axis, rows[0], "is not that of any media or array, and would depend on the stage")
            self._sizes[axis] = own
        return self._sizes[axis]

    def _agreed(self, axis: str, own: Numbers) -> tuple[Numbers, Array]:
        """With the size that a sample's fields all have where it had none, and the rows whose fields differ."""
        agreed, differing = own, np.zeros(len(own), bool)
        for name in self._rivals(axis):
            other = self._sizes_by(Measure(name, _DEFAULTS[axis].measures))[axis]
            known = own.unknown() & ~other.unknown()
            differing |= known & ~agreed.unknown() & (agreed.numbers != other.numbers)
            agreed = agreed.replaced(known, other)
        return agreed.replaced(differing, own), differing

    def _rivals(self, axis: str) -> list[str]:
        """The fields that could give this size: the media of its kind, else the arrays."""
        media, arrays = self._sized_fields(axis)
        return media or arrays

    def _sized_fields(self, axis: str) -> tuple[list[str], list[str]]:
        endings = {name: extension(name) for name in (*self.source.joined, *self.source.shards.fields)}
        kinds = {name: BY_ENDING[ending] for name, ending in endings.items() if ending in BY_ENDING}
        media = [name for name, kind in kinds.items() if _DEFAULTS[axis].measures in kind.measures]
        return media, [name for name, ending in endings.items() if ending in NAMED and NAMED[ending].holds_arrays]

    def _unclear(self, axis: str, row: int, why: str) -> ValueError:
        names = "".join(f"{name}.{axis}, " for names in self._sized_fields(axis) for name in names[:4])
        return ValueError(
            f"{axis!r} has no one meaning: for sample {sample_name(*self.key_and_url(row))} it {why}. Name what you "
            f"mean instead: {names}a JSON field or a column from compute()"
        )

    @functools.cached_property
    def _staged(self) -> dict[str, Numbers]:
        sizes, problems = self.block.population.true_sizes, Problems.of(self.block.problems)
        assert sizes is not None
        return {axis: Numbers(numbers, problems=problems) for axis, numbers in zip(Shape._fields, sizes.columns())}

    def _of_stage(self, axis: str) -> Array:
        """True for each row for which the stage has this size. In another kind of size, 1 stands for none."""
        if self._measure is None:
            return np.zeros(self.block.population.count, bool)
        staged, default = self._staged, _DEFAULTS[axis]
        present = [staged[each].numbers != 1 for each, measure in _DEFAULTS.items() if measure is default]
        known: Array = ~staged[axis].unknown()
        return known if self._measure.measures == default.measures else known & np.any(present, axis=0)

    def _rows_at_odds(self, axis: str) -> Array:
        own, both = self._sizes[axis], self._of_stage(axis)
        return both & ~own.unknown() & (own.numbers != self._staged[axis].numbers) if both.any() else both

    def _sizes_by(self, measure: Measure) -> dict[str, Numbers]:
        if measure not in self._measured:
            key, stage = self.source.sizes_key, self._measure
            # The stage's column is at hand, where another with the same values would take a pass over the shards.
            (column,) = self._read([stage if stage and key(stage) == key(measure) else measure])
            sizes = zip(Shape._fields, column.sizes.columns())
            self._measured[measure] = {axis: Numbers(numbers, problems=column.problems) for axis, numbers in sizes}
        return self._measured[measure]

    def _read(self, columns: Sequence[Column]) -> list[Any]:
        self.source.check(columns)
        return self.source.columns(self._cut, columns)

    def _urls(self) -> Values:
        population, shards = self.block.population, self.source.shards
        counts = population.shards[population.shards > 0] if population.shards is not None else np.empty(0, np.int64)
        numbers = shards.starts.searchsorted(population.stored(counts.cumsum() - counts), "right") - 1
        return Runs([shown(shards.url(number)) for number in numbers.tolist()], counts)


def size_named(source: Source, name: str) -> Measure | None:
    """For a name such as "flac.length" or "npz.latents.height", if the samples have such a field."""
    path, _, axis = name.rpartition(".")
    if axis not in _DEFAULTS or path in ("", "json"):
        return None
    field = split_path(dict.fromkeys([*source.joined, *source.shards.fields]), path)
    sized = field and extension(field[0].removesuffix(".gz")) in NAMED
    return Measure(path, _DEFAULTS[axis].measures) if sized else None


def stored_columns(source: Source, names: Iterable[str]) -> list[Column]:
    """The columns that an index may keep for these names."""
    built_in: dict[str, Sequence[Column]] = {"key": [KEYS], "url": [], "length": DEFAULT_COLUMNS}
    built_in |= {"height": [_PICTURE], "width": [_PICTURE]}
    own = (built_in.get(name.lower(), [size_named(source, name) or _json_field(source, name)]) for name in names)
    return [column for columns in own for column in columns]


def _json_field(source: Source, name: str) -> JsonField:
    return JsonField(name.removeprefix("json."), "json" not in source.joined)


def path_into(joined: Sequence[str], name: str) -> tuple[str, str] | None:
    """The joined column that a name leads into, and the whole path. A joined "json" replaces the stored one.

    >>> path_into(["meta"], "meta.lang"), path_into(["json"], "score"), path_into(["score"], "json.score")
    (('meta', 'meta.lang'), ('json', 'json.score'), None)
    """
    if split := split_path(dict.fromkeys(joined), name):
        return split[0], name
    return ("json", f"json.{name}") if "json" in joined else None
