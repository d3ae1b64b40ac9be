"""The methods of a planned dataset that choose among its samples, or add to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from webdataset import filters

from ...catalog.choose.compute import computed
from ...catalog.choose.finder import Finder
from ...catalog.choose.groups import groups
from ...catalog.choose.join import joined
from ...catalog.choose.segment_table import Times
from ...catalog.choose.segments import segments
from ...catalog.choose.shard_join import joined_shards, refuse_unmatchable
from ...catalog.choose.table.match import Match
from ...catalog.choose.vocabulary import Vocabulary
from ...catalog.choose.where import Filtered, Function, Row, Split, Sql, Test
from ...catalog.source import Source
from ...core.errors import Handler
from ...plans.population import BLOCK_SIZE
from ..stages import Stage
from .pipes import as_stored, maps_values

Dataset = TypeVar("Dataset", bound="Choosing")


class Choosing:
    """Each method gives new datasets, and leaves this one as it is. On a mix it applies to every part."""

    block_size: int | None
    handler: Handler
    pipeline: list[Any]
    _finder: tuple[Source, Finder] | None = None

    @property
    def source(self) -> Source:
        raise NotImplementedError

    def _over(self: Dataset, source: Source) -> Dataset:
        raise NotImplementedError

    def append(self, step: Any) -> None:
        super().append(step)  # type: ignore[misc]
        self.pipeline = [_reading(self.source, self.pipeline[1:]), *self.pipeline[1:]]

    def where(
        self: Dataset, fn: str | Callable[[Row], Any], fields: Iterable[str] = (), id: str | None = None
    ) -> Dataset:
        """The samples for which an SQL expression or `fn(row)` is true, chosen without reading any media.

        Both see `height`, `width`, `length`, `key`, `url` and the joined columns. Sizes are the stored sample's, and
        `flac.length` or `jpg.width` is one field's. SQL sees every JSON field, and a function those in `fields`.
        With an `id`, which you change whenever the function changes, a large dataset's counts are kept between runs.

            shards.where("width >= 512 AND score > 5")
            shards.where(lambda row: min(row.hw) >= 256 and row.score > 5, fields=["score"])
        """
        if isinstance(fn, str):
            return self._passing(Sql(fn, Vocabulary(self.source)))
        if not callable(fn):
            raise TypeError(f"where's first argument must be a function or an SQL expression, not {fn!r}")
        return self._passing(Function(fn, fields, id, Vocabulary(self.source)))

    def join(
        self: Dataset,
        table: Any,
        *,
        on: str | Sequence[str] = "key",
        to: str | Sequence[str] = "key",
        missing: str = "error",
    ) -> Dataset:
        """Gives each sample the columns of its row in a table, or the fields of its key in other shards.

        They replace the sample's fields of the same name.

        Args:
            table: Parquet, CSV or JSON Lines (a file, a pattern or a list), an Arrow table, or `IndexedShards`.
            on, to: the table's column and the samples' column whose values must match, or a tuple of each.
            missing: what a sample with no row gets: an "error", to "drop" out, or "none" in every column.

            shards.join("captions.parquet").where("score > 5")
            shards.join(IndexedShards("latents"))
        """
        if not isinstance(table, Choosing):
            refuse_unmatchable(self.source, Match.of(on, to).to)
            source = joined(self.source, table, on=on, to=to, missing=missing)
        elif (on, to) != ("key", "key"):
            raise ValueError("shards are joined by their keys; leave out on= and to=")
        elif len(table.pipeline) > 1:
            raise ValueError("join() reads the other shards as they are stored; put their steps after the join")
        else:
            source = joined_shards(self.source, table.source, table.handler, missing)
        return self._over(_reading(source, self.pipeline[1:]))

    def segments(
        self: Dataset,
        table: Any,
        *,
        on: str = "key",
        start: str | None = "start",
        duration: str = "duration",
        end: str | None = None,
    ) -> Dataset:
        """A sample for each row of a table of segments, which `load_audio` and `fit_video` cut from its recording.

        It has the row's columns, the recording's fields, a key of its own, and `__span__` in seconds. Only the bytes
        that the span needs are read. `split` keeps a recording's segments together.

        Args:
            table: as for `join`; or a path such as "json.segments", to a list of dicts in each sample.
            on: the table's column with the recordings' keys or file names.
            start, duration, end: the columns with the times, in seconds or as "01:02:03.5". `end` takes the place
                of `duration`, and with `start=None` all begin at 0.

            shards.segments("supervisions.jsonl.gz", on="recording_id")
        """
        return self._over(segments(self.source, table, on, Times(start, duration, end)))

    def compute(self: Dataset, fn: Callable[[dict[str, Any]], Mapping[str, Any]], *, id: str) -> Dataset:
        """Gives each sample the columns that `fn` returns for it, which also serve `where`, `group_by` and `size=`.

        `fn` gets the sample as it is stored, with its joined columns. It runs now, on all cores, and ranks that
        share the indexes share the work. The results are kept in the indexes.

        Args:
            id: the name under which they are kept. Change it whenever the function changes.

            shards.compute(lambda sample: {"tokens": len(tokenize(sample["txt"]))}, id="v1").where("tokens < 512")
        """
        return self._over(computed(self.source, fn, id))

    def split(self: Dataset, *fractions: float, seed: int = 0) -> tuple[Dataset, ...]:
        """Parts of about these fractions. A sample's part depends on its key and the seed alone.

        train, val = shards.split(0.99, 0.01)
        """
        return tuple(self._passing(share) for share in Split.each_of(fractions, seed))

    def group_by(self: Dataset, field: str) -> dict[Any, Dataset]:
        """A dataset for each value of "cls", a JSON field or a joined column. Samples that lack it go under None.

        mix(shards.group_by("lang"), temperature=3)
        """
        if not isinstance(field, str):
            raise TypeError(f"group_by takes the name of a field, such as 'cls', not {field!r}")
        found = groups(self.source, field, self.block_size or BLOCK_SIZE)
        return {value: self._over(source) for value, source in found.items()}

    def get(self, key: str) -> dict[str, Any]:
        """The sample with this key, as it is stored and with its joined columns. Raises KeyError if there is none."""
        if self._finder is None or self._finder[0] is not self.source:
            self._finder = self.source, Finder(self.source, self.block_size or BLOCK_SIZE)
        return self._finder[1].get(key)

    def _passing(self: Dataset, test: Test) -> Dataset:
        return self._over(self.source.wrapped(lambda inner: Filtered(inner, test)))


def _reading(source: Source, steps: Sequence[Any]) -> Source:
    """The source, told which fields these steps use, so that it need not read the others from joined shards."""
    if not any(leaf.source.joined for leaf in source.leaves()):
        return source
    before = list(itertools.takewhile(lambda step: not isinstance(step, Stage), steps))
    used = None if any(leaf.pipes for leaf in source.leaves()) else _fields_used(before)
    measured: list[str] | None = []
    if len(before) < len(steps) and (sizing := steps[len(before)].sizing):
        named = [as_stored(column, before).named for column in sizing.columns]
        measured = [name for names in named for name in names] if all(named) else None
    return source.wrapped(lambda leaf: leaf.reading(used, measured))


def _fields_used(steps: Sequence[Any]) -> set[str] | None:
    """The stored fields that `.to_tuple` or `.rename(keep=False)` lets through; None where all may be needed."""
    used = set[str]()
    for step in steps:
        kind = getattr(step, "f", None)
        if kind is filters.to_tuple.f:
            return used.union(*map(_names, step.args))
        if kind is filters.rename.f:
            used = used.union(*(_names(old) for new, old in step.kw.items() if new not in ("handler", "keep")))
            if not step.kw.get("keep", True):
                return used
        elif kind is filters.map_dict.f:
            used |= set(step.kw)
        elif kind is not filters.map.f or maps_values(step):
            return None
    return None


def _names(given: str | Sequence[str]) -> list[str]:
    return given.replace(";", " ").split() if isinstance(given, str) else list(given)
