"""What must be known of a dataset's shards, whether they are listed one by one or in a manifest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.errors import OutageError, ShardError
from ...core.shape import Array
from ...plans.population import LANES
from ...sizing.measure import Measure
from ...storage.files import digest
from ..columns import Column, Computed
from ..counts import CountsHome
from .indexing import Entry

if TYPE_CHECKING:
    from .reader import OpenShard


class ShardList(ABC):
    """A sample's storage number counts through the shards in order."""

    options: Mapping[str, Any] = {}  # the user's `storage_options`
    counts_home: CountsHome | None = None  # besides the user's cache
    in_parts = False  # some of its samples are segments, of which only parts are read
    lanes = LANES  # the places in which a rank reads at once

    def load(self, columns: Sequence[Column]) -> None:  # noqa: B027
        """Is told first which columns will be wanted, so that one pass over the shards can make them all."""

    def check(self, columns: Sequence[Column]) -> None:  # noqa: B027
        """Is told which columns choose the samples, before anything that was worked out from them is trusted."""

    def compute(self, column: Computed) -> list[str]:
        """Makes the column for every shard that lacks it, and gives the names in its records."""
        raise TypeError("a mix's parts each have columns of their own")

    @property
    def fields(self) -> Sequence[str]:
        """The names of the samples' fields."""
        raise TypeError("a mix's parts each have fields of their own")

    @property
    @abstractmethod
    def counts(self) -> Array:
        """The samples in each shard."""

    @property
    @abstractmethod
    def contents(self) -> Sequence[str]:
        """Each shard's `Entry.content`."""

    @property
    @abstractmethod
    def fingerprints(self) -> Sequence[str]:
        """Each shard's `Entry.fingerprint`."""

    @property
    @abstractmethod
    def copied_whole(self) -> bool:
        """Whether some shard is read through a local copy, so that few can be read at once."""

    @abstractmethod
    def entry(self, number: int) -> Entry:
        """One shard, indexed and checked. Raises ShardError if it is missing or has changed.

        Several threads may ask at once.
        """

    def opened(self, number: int) -> OpenShard:
        from .reader import OpenShard

        return OpenShard(self.entry(number))

    def readable(self, number: int) -> Entry | None:
        """For reading ahead: the same, or None for a shard that is left to its reader, as is one with a fault."""
        try:
            return self.entry(number)
        except OutageError:
            raise
        except ShardError:
            return None

    @abstractmethod
    def columns(self, numbers: Array, columns: Sequence[Column]) -> list[Any]:
        """Each column over all the samples of these shards, in this order of shards."""

    def url(self, number: int) -> str:
        """Without opening the shard."""
        return self.entry(number).url

    def holds(self, column: Column) -> bool:
        """Whether the column is known to be at hand for every shard, with none of them opened."""
        return False

    def first_listing(self, number: int) -> int:
        """Where parts of a mix are cut from the same shards, the number that this shard has in the first."""
        return number

    def plainest(self, measure: Measure) -> Measure:
        """One name for all the measures that are known to give these shards' samples the same sizes."""
        return measure

    @cached_property
    def numbers_by_url(self) -> Mapping[str, int]:
        return {self.url(number): number for number in range(len(self.counts))}

    @cached_property
    def starts(self) -> Array:
        """Each shard's first storage number, and the total."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What tells this data from other data, wherever it lies. None stands for what cannot be known."""
        return {
            "shards": len(self.counts),
            "samples": int(self.starts[-1]),
            "shard contents": digest(list(self.contents)),
            "shard bytes": digest(list(self.fingerprints)) if all(self.fingerprints) else None,
        }

    @cached_property
    def twins(self) -> Mapping[int, int]:
        """For a shard with the same keys and sizes as earlier ones, how many those are."""
        seen, twins = Counter[str](), {}
        for number, content in enumerate(self.contents):
            if seen[content]:
                twins[number] = seen[content]
            seen[content] += 1
        return twins
