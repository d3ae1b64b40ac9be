"""Which samples there are. Sources wrap sources."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ..core.shape import Array, Sizes
from ..media.paths import json_value
from ..plans.population import BLOCK_SIZE, Population
from ..plans.position import Outset
from ..sizing.measure import Measure
from .columns import KEYS, Column
from .tar.reader import Reader
from .tar.shard_list import ShardList
from .values import ListValues, Problems, Values

if TYPE_CHECKING:
    from .mixing.supply import Supply

# One of webdataset's steps, such as `.decode()`.
Pipe: TypeAlias = Callable[[Iterator[Any]], Iterable[Any]]


class Cut(NamedTuple):
    """Block `number` of so many. Each holds the same samples whatever the seed; unshuffled, they are in order."""

    number: int = 0
    of: int = 1
    shuffled: bool = True
    span: int = 1  # blocks, from `number` on, that are taken as one


@dataclass(frozen=True)
class Request:
    """What a plan needs of a block. `strata` is the rule's; without a `measure`, sizes do not matter."""

    measure: Measure | None
    strata: Callable[[Sizes], Array]
    epoch: int = 0
    used_length: float = math.inf  # of a longer sample, the rule uses only this much
    # The rest is for mixes.
    kind: str = ""  # of the rule, which settles the pieces that it cuts
    key: Any = "any rule"  # its `tally_key`
    by_part: bool = False  # it wants each row's part as the mark "value"
    block_size: int = BLOCK_SIZE
    shuffled: bool = True
    outset: Outset | None = None

    @classmethod
    def bare(cls) -> Request:
        """For the samples alone, where there is no stage."""
        return cls(None, _one_stratum)


def _one_stratum(sizes: Sizes) -> Array:
    return np.zeros(len(sizes), np.int64)


@dataclass(frozen=True)
class Block:
    """`problems` says, by row, why members cannot be planned. They go to the handler, unless a filter rejects them."""

    population: Population
    problems: Mapping[int, str] = field(default_factory=dict)
    # The storage numbers that the filters let through, where the population holds more or fewer than those.
    chosen: Array | None = None
    unplanned: Mapping[int, str] = field(default_factory=dict)  # problems of samples with no row, by storage number

    def sound(self) -> tuple[Population, dict[int, str]]:
        """The population without the members that have a problem, and those problems by storage number."""
        population, rows = self.population, np.fromiter(self.problems, np.int64, len(self.problems))
        if population.members is not None and len(rows):
            rows = rows[np.isin(rows, population.members, kind="table")]
        problems = {int(population.stored(row)): self.problems[row] for row in rows.tolist()}
        return population.without(rows) if problems else population, {**problems, **self.unplanned}

    def keeping(self, members: Array, problems: Mapping[int, str]) -> Block:
        """Only these members, some of which may have further problems."""
        return Block(
            replace(self.population, members=members), {**self.problems, **problems} if problems else self.problems
        )


class Leaf(NamedTuple):
    """A source that is no mix, under the name of the part that holds it, with the steps that apply to it alone."""

    name: Any
    source: Source
    pipes: tuple[Pipe, ...] = ()
    seeds: tuple[int, ...] = ()  # those that were given to the parts that hold it


class Source(ABC):
    """Frozen settings: whatever a source keeps between calls, it can make again."""

    @property
    @abstractmethod
    def shards(self) -> ShardList:
        """Where its samples are stored."""

    @abstractmethod
    def block(self, cut: Cut, request: Request) -> Block:
        """Its rows are all the samples of the shards that the cut touches; its members are those in use."""

    @abstractmethod
    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        """Each column, with a value for every row of that block."""

    def check(self, columns: Sequence[Column]) -> None:
        """Is told which columns choose its samples, for `ShardList.check`."""
        self.shards.check(columns)

    def numbers(self, cut: Cut) -> Array:
        """The storage number of every row of that block."""
        population = self.block(cut, Request.bare()).population
        numbers: Array = population.stored(np.arange(population.count))
        return numbers

    @abstractmethod
    def key(self) -> Any:
        """Plain values that settle which samples it gives, so that counts of them can be kept; or None."""

    def sizes_key(self, measure: Measure | None) -> Any:
        """The same for the sizes that a measure gives them. Stages that name one field differently get one key."""
        return "no sizes" if measure is None else self.shards.plainest(measure).id

    def extent(self, request: Request) -> int:
        """The rows that its blocks must hold between them."""
        self.shards.load([request.measure] if request.measure else [])
        return int(self.shards.starts[-1])

    @property
    def may_be_empty(self) -> bool:
        """Whether an epoch without a usable sample is a job that is done, and not a mistake."""
        return any(leaf.source is not self and leaf.source.may_be_empty for leaf in self.leaves())

    def stand_ins(self) -> Array:
        """The storage numbers of a few samples outside its blocks, to repeat when all those inside fail."""
        return np.empty(0, np.int64)

    def turn(self, request: Request) -> Any:
        """A plain value that is the same for all the epochs in which its blocks hold the same samples."""
        return None

    @property
    def steady_from(self) -> int:
        """The epoch from which every epoch asks for as much."""
        return 0

    @property
    def seeds(self) -> Sequence[int]:
        """Those of its parts, which go into its shuffle."""
        return ()

    def supply(self, request: Request) -> Supply | None:
        """For a mix, what its parts give to each epoch."""
        return None

    def leaves(self) -> Sequence[Leaf]:
        return [Leaf(None, self)]

    def leaf_passes(self, sizes: Array, epoch: int) -> list[float]:
        """How often an epoch goes over each leaf, from the leaves' sizes as rows of (samples, length)."""
        return [1.0]

    def weighs_length(self) -> bool:
        """Whether that depends on their lengths."""
        return False

    def evaluation(self) -> Source:
        """Its form for evaluation, in which each sample comes once."""
        return self

    def epoch_facts(self, request: Request) -> dict[str, Any]:
        """Settings that may change between epochs, but not within one."""
        return {}

    def wrapped(self, wrap: Callable[[Source], Source]) -> Source:
        """This source under a filter, a join or the like, which a mix hands on to its parts."""
        return wrap(self)

    def only(self, keeps: Callable[[Source], bool]) -> Source | None:
        """Without the leaves that `keeps` turns down; None if that leaves nothing."""
        return self if keeps(self) else None

    def cuts(self, block_size: int) -> list[Cut]:
        """Every block, for a pass over the samples."""
        blocks = -(-self.extent(Request.bare()) // block_size)
        return [Cut(number, blocks) for number in range(blocks)]

    @property
    def joined(self) -> Sequence[str]:
        """The names of the fields that `complete` adds."""
        return ()

    def added_key(self) -> Any:
        """Plain values that settle what `complete` adds to a sample, whichever samples there are."""
        return []

    def split_keys(self, cut: Cut) -> Values:
        """For every row of the block, the key that `split` goes by. A segment has its recording's."""
        keys: Values = self.columns(cut, [KEYS])[0]
        return keys

    def splits(self, seed: int) -> int:
        """How many times it has been split with this seed."""
        return 0

    def joined_column(self, cut: Cut, name: str) -> Values:
        """One of those, with a value for every row of the block."""
        raise KeyError(name)

    def joined_path(self, cut: Cut, name: str, path: str) -> Values:
        """The same for a path, such as "meta.lang", that begins with one of those."""
        documents = self.joined_column(cut, name)
        values, problems = [], dict(documents.problems)
        for row, document in enumerate(documents.tolist()):
            document, parsed = document.encode() if isinstance(document, str) else document, dict[str, Any]()
            values.append(json_value({name: document}, path, parsed))
            if parsed[name] is None and document not in (None, b"", b"null"):
                problems[row] = f"has a joined {name!r} that is not JSON; fix its row"
        return ListValues(values, problems=Problems.of(problems))

    def complete(self, numbers: Array, samples: list[Any]) -> None:
        """Adds to samples that have been read (or are errors) the fields that are not in their shards."""
        return

    def reading(self, used: Collection[str] | None, measured: Collection[str] | None) -> Source:
        """This source, free to add only the fields that its steps use and the paths that a stage measures.

        With None for `used` it keeps what it was told before. With None for `measured` it adds all.
        """
        return self

    def keys(self, numbers: Array, reader: Reader) -> list[str]:
        """Of these samples, from the indexes alone."""
        return [reader.key_and_url(number)[0] for number in numbers.tolist()]

    def pipes(self, number: int) -> Sequence[Pipe]:
        """The steps that apply to this sample alone, before the dataset's own."""
        return ()

    def notes(self, numbers: Array) -> dict[str, list[Any]]:
        """What a batch says of each of these samples, besides its key and shard."""
        return {}


class Wrapper(Source):
    """Does all as its inner source does, but for what a subclass overrides."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    @property
    def shards(self) -> ShardList:
        return self.inner.shards

    def block(self, cut: Cut, request: Request) -> Block:
        return self.inner.block(cut, request)

    def columns(self, cut: Cut, columns: Sequence[Column]) -> list[Any]:
        return self.inner.columns(cut, columns)

    def numbers(self, cut: Cut) -> Array:
        return self.inner.numbers(cut)

    def check(self, columns: Sequence[Column]) -> None:
        self.inner.check(columns)

    def key(self) -> Any:
        return self.inner.key()

    def sizes_key(self, measure: Measure | None) -> Any:
        return self.inner.sizes_key(measure)

    def extent(self, request: Request) -> int:
        return self.inner.extent(request)

    @property
    def may_be_empty(self) -> bool:
        return self.inner.may_be_empty

    def stand_ins(self) -> Array:
        return self.inner.stand_ins()

    @property
    def joined(self) -> Sequence[str]:
        return self.inner.joined

    def added_key(self) -> Any:
        return self.inner.added_key()

    def split_keys(self, cut: Cut) -> Values:
        return self.inner.split_keys(cut)

    def splits(self, seed: int) -> int:
        return self.inner.splits(seed)

    def joined_column(self, cut: Cut, name: str) -> Values:
        return self.inner.joined_column(cut, name)

    def joined_path(self, cut: Cut, name: str, path: str) -> Values:
        own = self.joined.count(name) > self.inner.joined.count(name)
        return super().joined_path(cut, name, path) if own else self.inner.joined_path(cut, name, path)

    def complete(self, numbers: Array, samples: list[Any]) -> None:
        self.inner.complete(numbers, samples)

    def reading(self, used: Collection[str] | None, measured: Collection[str] | None) -> Source:
        result = copy.copy(self)
        result.inner = self.inner.reading(used, measured)
        return result
