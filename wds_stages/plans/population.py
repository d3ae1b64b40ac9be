"""The samples that a plan is made for."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..core.shape import Array, Sizes
from .order import reading_order


@dataclass(frozen=True)
class Population:
    """`count` samples in storage order, of which a plan takes `members` (rising; None for all)."""

    count: int
    sizes: Sizes | None = None
    shards: Array | None = None  # the samples in each
    members: Array | None = None
    seed: int = 0
    shuffle: bool = True

    def __len__(self) -> int:
        return self.count if self.members is None else len(self.members)

    def without(self, samples: Array) -> Population:
        keep = np.zeros(self.count, bool)
        keep[slice(None) if self.members is None else self.members] = True
        keep[samples] = False
        return replace(self, members=np.flatnonzero(keep))

    def member_sizes(self) -> Sizes:
        if self.sizes is None:
            raise TypeError("buckets need each sample's size; pass Sizes(...) rather than a number")
        return self.sizes if self.members is None else self.sizes.take(self.members)

    def ids(self, rows: Array) -> Array:
        """The storage numbers of these rows of the members."""
        return rows if self.members is None else self.members[rows]

    def order(self, world_size: int, rng: np.random.Generator | None) -> Array:
        """The rows of the members, in reading order."""
        shards = self.shards
        if shards is not None and self.members is not None:
            shards = np.diff(self.members.searchsorted(np.cumsum(shards)), prepend=0)
        return reading_order(len(self), shards, world_size, rng)
