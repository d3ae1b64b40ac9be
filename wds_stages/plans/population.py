"""The samples that a plan is made for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..core.seeds import generator
from ..core.shape import Array, Sizes
from .order import ranges

Shuffle: TypeAlias = bool | Literal["full"]

# A state names the planner that made it. Whatever changes a plan needs a new number, and the old code kept.
PLANNER = 3
LANES = 64
BLOCK_SIZE = 3_500_000


class Recipe(NamedTuple):
    """What shapes an epoch's plans besides the data and the rule. A state keeps it until its epoch ends."""

    planner: int = PLANNER
    blocks: int = 1
    lanes: int = LANES


@dataclass(frozen=True)
class Population:
    """One block: `count` rows in storage order, of which a plan takes `members` (rising; None for all).

    A row is one real use of a sample. A sample that comes several times has adjacent rows.
    """

    count: int
    sizes: Sizes | None = None  # each row's, to plan with. As a multiset they are the same in every epoch
    shards: Array | None = None  # the rows in each shard
    members: Array | None = None
    seed: int = 0
    shuffle: Shuffle = True
    recipe: Recipe = field(default_factory=Recipe)
    block: int = 0
    numbers: Array | None = None  # each row's number in storage; None where that is the row
    real_sizes: Sizes | None = None  # where `sizes` only bound them
    parts: Array | None = None  # the shards in each part of a mix
    lines: Array | None = None  # the same in each block of each part, if those are read one after another
    spent: Array | None = None  # whether pieces have been seen: a row's begin at its mark "spent", unless that is -1
    by_length: bool = False  # the parts' shares count length, not samples
    marks: Mapping[str, Array] = field(default_factory=dict)  # values by row, which reach the last step
    reading_order: Callable[[Population, int, np.random.Generator], Array] | None = None  # an earlier planner's

    def __len__(self) -> int:
        return self.count if self.members is None else len(self.members)

    def generator(self, label: str, epoch: int) -> np.random.Generator | None:
        """The draws for this block in an epoch; None if it is not shuffled."""
        return generator(label, self.seed, epoch, *[self.block] * bool(self.block)) if self.shuffle else None

    @functools.cached_property
    def is_member(self) -> Array:
        """For each row."""
        member = np.zeros(self.count, bool)
        member[slice(None) if self.members is None else self.members] = True
        return member

    @functools.cached_property
    def part_edges(self) -> Array:
        """The row at which each part of a mix begins, and the count."""
        assert self.shards is not None and self.parts is not None
        edges: Array = np.append(0, np.cumsum(self.shards))[np.append(0, np.cumsum(self.parts))]
        return edges

    def without(self, rows: Array) -> Population:
        keep = self.is_member.copy()
        keep[rows] = False
        return replace(self, members=np.flatnonzero(keep))

    def unspent(self) -> Population:
        """Without the pieces that were seen before a mix was changed."""
        if self.spent is None:
            return self
        rows = np.flatnonzero(self.marks["spent"] >= 0)
        return self.without(rows[self.spent[self.marks["spent"][rows] + self.marks["piece"][rows]]])

    def member_sizes(self) -> Sizes:
        if self.sizes is None:
            raise TypeError("buckets need each sample's size; pass Sizes(...) rather than a number")
        return self.sizes if self.members is None else self.sizes.take(self.members)

    def member_shards(self) -> Array | None:
        """The members in each shard."""
        if self.shards is None or self.members is None:
            return self.shards
        return np.diff(self.members.searchsorted(np.cumsum(self.shards)), prepend=0)

    @property
    def true_sizes(self) -> Sizes | None:
        """Each row's own size."""
        return self.sizes if self.real_sizes is None else self.real_sizes

    def rows(self, places: Array) -> Array:
        """The rows at these places among the members."""
        return places if self.members is None else self.members[places]

    def stored(self, rows: Any) -> Any:
        """The storage numbers of these rows."""
        return rows if self.numbers is None else self.numbers[rows]

    @property
    def has_copies(self) -> bool:
        return "copy" in self.marks and bool(self.marks["copy"].any())

    def originals(self, rows: Array) -> Array:
        """A number for each of these rows, which the copies of a sample, or of its piece, share."""
        numbers: Array = self.stored(rows).astype(np.int64)
        if (pieces := self.marks.get("piece")) is not None:
            numbers = numbers * (int(pieces.max()) + 1) + pieces[rows]
        return numbers

    def repeated(self, times: Array, mark: str) -> Population:
        """Each member `times` times (one count a member; 0 leaves it out), with its copies numbered in `mark`.

        >>> twice = Population(3, shards=np.array([2, 1])).repeated(np.array([2, 0, 1]), "copy")
        >>> twice.numbers.tolist(), twice.marks["copy"].tolist(), twice.shards.tolist()
        ([0, 0, 2], [0, 1, 0], [2, 1])
        """
        rows, shards = self.rows(np.arange(len(self))).repeat(times), self.member_shards()
        if shards is not None:
            shards = np.diff(np.concatenate([[0], np.cumsum(times)])[np.cumsum(shards)], prepend=0)
        marks = {name: values[rows] for name, values in self.marks.items()}
        return replace(
            self,
            count=len(rows),
            sizes=None if self.sizes is None else self.sizes.take(rows),
            shards=shards,
            members=None,
            numbers=self.stored(rows),
            real_sizes=None if self.real_sizes is None else self.real_sizes.take(rows),
            marks=marks | {mark: ranges(np.zeros_like(times), times, np.int32)},
        )


def joined(parts: Sequence[Sequence[Population]]) -> Population:
    """A mix's population, from those of each part's blocks, in which every row is a member."""
    blocks = [each for part in parts for each in part]
    shards = [each.shards[each.shards > 0] for each in blocks if each.shards is not None]
    sizes = [each.sizes for each in blocks if each.sizes is not None]
    lines = np.array([len(each) for each in shards])
    return Population(
        sum(each.count for each in blocks),
        sizes[0].followed_by(sizes[1:]) if sizes else None,
        np.concatenate(shards),
        numbers=np.concatenate([each.stored(np.arange(each.count)) for each in blocks]),
        parts=np.diff(np.append(0, np.cumsum(lines))[np.cumsum([0, *map(len, parts)])]),
        lines=lines,
        marks={name: np.concatenate([each.marks[name] for each in blocks]) for name in blocks[0].marks},
    )


def summed(slices: Iterable[Array]) -> Array:
    """The count and a checksum of some numbers, both of which add up over blocks, however those are cut."""
    count = total = 0
    for numbers in slices:
        mixed = numbers.astype(np.uint32)
        for _ in range(2):
            mixed *= np.uint32(0x9E3779B1)
            mixed ^= mixed >> np.uint32(15)
        count, total = count + len(numbers), total + int(mixed.sum(dtype=np.uint32))
    return np.array([count, total % 2**32], np.int64)
