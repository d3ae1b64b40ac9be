"""The methods of a planned dataset that choose among its samples, or add to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ...catalog.choose.finder import Finder
from ...catalog.choose.groups import groups
from ...catalog.choose.join import joined
from ...catalog.choose.vocabulary import Vocabulary
from ...catalog.choose.where import Filtered, Function, Row, Split, Sql, Test
from ...catalog.source import Source
from ...plans.population import BLOCK_SIZE

Dataset = TypeVar("Dataset", bound="Choosing")


class Choosing:
    """Each method gives new datasets, and leaves this one as it is. On a mix it applies to every part."""

    block_size: int | None
    _finder: tuple[Source, Finder] | None = None

    @property
    def source(self) -> Source:
        raise NotImplementedError

    def _over(self: Dataset, source: Source) -> Dataset:
        raise NotImplementedError

    def where(
        self: Dataset, fn: str | Callable[[Row], Any], fields: Iterable[str] = (), id: str | None = None
    ) -> Dataset:
        """The samples for which an SQL expression or `fn(row)` is true, chosen without reading any media.

        Both see `height`, `width`, `length`, `key`, `url` and the joined columns. SQL sees every JSON field, and
        a function those in `fields`. With an `id`, which you change whenever the function changes, a large
        dataset's counts are kept between runs.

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
        """Gives each sample the columns of its row in a table, as fields that replace those of the same name.

        Args:
            table: Parquet, CSV or JSON Lines (a file, a pattern or a list), or an Arrow table.
            on, to: the table's column and the samples' column whose values must match, or a tuple of each.
            missing: what a sample with no row gets: an "error", to "drop" out, or "none" in every column.

            shards.join("captions.parquet").where("score > 5")
        """
        return self._over(joined(self.source, table, on=on, to=to, missing=missing))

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
