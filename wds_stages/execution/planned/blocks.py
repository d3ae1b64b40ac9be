"""A source's blocks as one stage sees them: their samples, less those the handler lets go, and their counts."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ...catalog.counts import Tallies
from ...catalog.mixing.supply import Supply
from ...catalog.source import Cut, Request, Source
from ...catalog.tar.reader import Reader
from ...compat import planner_1, planners
from ...core.errors import Handler, sample_error
from ...core.seeds import generator
from ...core.shape import Array
from ...plans.course import Refuse, Tally
from ...plans.population import BLOCK_SIZE, Population, Recipe, Shuffle, summed
from ...plans.position import Outset
from ...rules.arrange import PART
from ...rules.rule import Rule
from ...sizing.axis import Axis
from ...sizing.measure import Measure
from ...storage.files import digest

# Each lane holds a shard open, which for one that must be unpacked or downloaded whole means a copy on disk.
_LANES_OF_COPIES = 8
_LOOSEN = "; loosen where(), or check the fractions of split() and the keys of join()"
_SLICE = 1 << 16
# A mix's usual length is found from so many epochs, or from as many as take no longer to count than so many rows.
_EPOCHS_TRIED, _ROWS_TRIED, _ROWS_A_BLOCK, _ROWS_A_PART = 24, 3_000_000, 20_000, 2_000
_ROOM = 0.002
_KEPT = {"turn": 32, "steps": 32, "usual": 4, "counts": 4, "tallies": 2}

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """All that decides an epoch's batches besides the ranks and the epoch, each resolved by the dataset."""

    source: Source
    rule: Rule
    axis: Axis | None
    handler: Handler
    seed: int
    shuffle: Shuffle
    block_size: int = BLOCK_SIZE
    outset: Outset | None = None
    # The handler is asked once for each sample, not once an epoch.
    answers: dict[int, bool] = field(default_factory=dict)

    @property
    def measure(self) -> Measure | None:
        return self.axis.column if self.axis else None

    def of_planner(self, planner: int) -> Settings:
        axis, source = self.axis and planners.axis_of(self.axis, planner), planners.source_of(self.source, planner)
        return replace(self, source=source, rule=planners.rule_of(self.rule, planner), axis=axis)

    def request(self, epoch: int = 0) -> Request:
        return replace(self._request, epoch=epoch)

    @functools.cached_property
    def _request(self) -> Request:
        rule = self.rule
        request = Request(self.measure, rule.strata, 0, rule.cutting.used_length if rule.cutting else math.inf)
        if self.source.leaves()[0].source is self.source:
            return request
        return replace(
            request,
            kind=rule.settings()["kind"],
            key=rule.tally_key(),
            by_part=rule.column == PART,
            block_size=self.block_size,
            shuffled=bool(self.shuffle),
            outset=self.outset,
        )

    def supply(self) -> Supply | None:
        return self.source.supply(self._request)

    def recipe(self, epoch: int = 0) -> Recipe:
        """For an epoch that has not begun."""
        blocks = -(-self.source.extent(self.request(epoch)) // self.block_size)
        return Recipe(
            blocks=blocks, lanes=_LANES_OF_COPIES if self.source.shards.copied_whole else self.source.shards.lanes
        )


class SourceBlocks:
    """The `Blocks` of one recipe. It holds a population only while there is but one.

    What it keeps is by the source's `turn`, since a mix may have other samples in each epoch.
    """

    def __init__(self, settings: Settings, recipe: Recipe) -> None:
        self.settings, self.recipe = settings.of_planner(recipe.planner), recipe
        source, self.shuffle = self.settings.source, settings.shuffle
        seeds = source.seeds
        self.seed = int(generator("parts", settings.seed, *seeds).integers(2**62)) if seeds else settings.seed
        self.may_be_empty, self.steady_from = source.may_be_empty, source.steady_from
        self._held: tuple[Any, Population] | None = None
        self._skipped: dict[int, set[int]] = {}
        self._chosen: dict[int, Array] = {}  # for each block: how many the filters let through, and a sum of them
        self._known: dict[tuple[Any, ...], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    @functools.cached_property
    def supply(self) -> Supply | None:
        return self.settings.supply()

    @property
    def in_order(self) -> bool:
        return self.supply is not None

    def population(self, block: int, epoch: int) -> Population:
        if (held := self._held) and held[0] == self._turn(epoch):
            return held[1]
        found = self.settings.source.block(
            Cut(block, self.recipe.blocks, bool(self.shuffle)), self.settings.request(epoch)
        )
        population, problems = found.sound()
        refuse = self.refuser(block)
        if (
            stop := next((number for number in sorted(problems) if not refuse(number, problems[number])), None)
        ) is not None:
            population = population.without(np.flatnonzero(population.stored(np.arange(population.count)) >= stop))
        self._chosen[block] = summed(_number_slices(population) if found.chosen is None else [found.chosen])
        population = replace(population, seed=self.seed, shuffle=self.shuffle, recipe=self.recipe, block=block)
        population = planners.population_of(population)
        if self.recipe.blocks == 1:
            if not len(population) and not self.may_be_empty:
                raise self._none_left(f"; the first {problems[min(problems)]}" if problems else _LOOSEN)
            self._held = self._turn(epoch), population
        return population

    def counts(self, epoch: int = 0) -> Array:
        if (supply := self.supply) and self.settings.measure is None:
            return self._once(("counts", self._turn(epoch)), lambda: supply.counts(epoch, self.recipe.blocks))
        if self.recipe.blocks == 1:
            return np.array([len(self._held[1] if self._held and not self.supply else self.population(0, epoch))])
        return np.array([tally["members"][0] for tally in self.tallies(epoch)])

    def steps(self, world_size: int, epoch: int = 0) -> Sequence[int]:
        def counted() -> list[int]:
            return [self.settings.rule.steps(tally, world_size) for tally in self.tallies(epoch)]

        return self._once(("steps", self._turn(epoch), world_size), counted)

    def spare(self, world_size: int, epoch: int) -> Sequence[int]:
        """Where a mix's samples take turns, some epochs need a step or two more than others."""
        none, supply, rule = [0] * self.recipe.blocks, self.supply, self.settings.rule
        if supply is None or not rule.same_length or not (self.settings.measure or rule.column):
            return none
        first = max(self.steady_from, supply.first_epoch + supply.has_gaps(supply.first_epoch))
        usual = epoch >= first and self._once(("usual", world_size), lambda: self._usual(supply, world_size, first))
        if not usual:
            return none
        steps = np.array(self.steps(world_size, epoch))
        spare = min(0, usual - steps.sum()) if rule.remainder == "drop" else max(0, usual - steps.sum())
        room = np.cumsum(np.append(0, steps))  # a block without a step gains none
        listed: list[int] = np.diff(room * max(spare, -room[-1]) // max(1, room[-1])).tolist()
        return listed

    def _usual(self, supply: Supply, world_size: int, first: int) -> int:
        """The length of every epoch from `first` on: that of the longest of the first few, and room for a longer.

        It is 0 if they all hold the same samples. Under "drop", the shortest takes the longest's place.
        """
        work = sum(stop - start for start, stop in supply.window(first))
        work += self.recipe.blocks * (_ROWS_A_BLOCK + _ROWS_A_PART * len(supply.feeders))
        tried = max(1, min(_EPOCHS_TRIED, _ROWS_TRIED // work))
        again = next((n for n in range(1, tried + 1) if self._turn(first + n) == self._turn(first)), 0)
        if again == 1:
            return 0
        lengths = [sum(self.steps(world_size, epoch)) for epoch in range(first, first + (again or tried))]
        least, most = min(lengths), max(lengths)
        room = 0 if again else (most - least) // (2 if tried == _EPOCHS_TRIED else 1) + int(most * _ROOM)
        return max(1, least - room) if self.settings.rule.remainder == "drop" else most + room

    def tallies(self, epoch: int = 0) -> list[Tally]:
        epoch *= self.supply is not None  # no other source's counts change

        def counted() -> list[Tally]:
            tallies = self._kept(epoch).gather(lambda block: self._tally(block, epoch))
            if not any(tally["members"][0] for tally in tallies) and not self.may_be_empty:
                raise self._none_left(f"{_LOOSEN}, or fix what the handler was told of")
            return tallies

        if self.recipe.blocks == 1:
            return [self._tally(0, epoch)]
        return self._once(("tallies", self._turn(epoch)), counted)

    def _turn(self, epoch: int) -> Any:
        return self._once(("turn", epoch), lambda: self.settings.source.turn(self.settings.request(epoch)))

    def _once(self, key: tuple[Any, ...], make: Callable[[], T]) -> T:
        """The last few answers of each kind are kept."""
        if key not in self._known:
            value = make()
            for old in [each for each in self._known if each[0] == key[0]][: 1 - _KEPT[key[0]] or None]:
                del self._known[old]
            self._known[key] = value
        known: T = self._known[key]
        return known

    def miscounted(self, epoch: int) -> Exception:
        self._kept(epoch).discard()
        return ValueError(
            "a block's samples do not match the counts that were made for it, so the epoch's length was wrong. "
            "A function given to where() or size= must give the same answer every time, and needs a new id when it "
            "changes. The counts have been removed; start the run again"
        )

    def refuser(self, block: int) -> Refuse:
        return functools.partial(self._refuse, block)

    def skipped(self, block: int) -> int:
        return len(self._skipped.get(block, ()))

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with. The places of a mix say which data each of its parts has."""
        draws = {"seed": self.settings.seed, "shuffle": self.shuffle}
        if self.supply:
            parts = digest([each.key for each in self.supply.feeders])
            return self.settings.source.shards.identity | {"the parts' samples (a digest)": parts} | draws
        if self.recipe.blocks == 1 and not self._chosen:
            self.population(0, 0)
        sums = [self._chosen[0]] if self.recipe.blocks == 1 else [tally["chosen"] for tally in self.tallies()]
        count, selection = np.sum(sums, axis=0).tolist()
        shards = self.settings.source.shards.identity
        if self.recipe.planner == 1 and count != shards["samples"]:
            selection = planner_1.selection(self.population(0, 0))
        selection = 0 if count == shards["samples"] else selection % 2**32
        return shards | {"samples in use": count, "selection": selection} | draws

    def _kept(self, epoch: int) -> Tallies:
        source, measure = self.settings.source, self.settings.measure
        parts = [source.key(), self.settings.rule.tally_key(), source.sizes_key(measure)]
        key = None if None in parts else [*parts, self.recipe.blocks, bool(self.shuffle)]
        if key and self.supply:
            key.append(self._turn(epoch))
        return Tallies(key, self.recipe.blocks, source.shards.counts_home)

    def _tally(self, block: int, epoch: int = 0) -> Tally:
        population, rule = self.population(block, epoch), self.settings.rule
        own = {"members": np.array([len(population)]), "chosen": self._chosen[block]}
        return {**rule.tally(rule.items(population).unspent()), **own}

    def _refuse(self, block: int, number: int, problem: str) -> bool:
        answers = self.settings.answers
        if number not in answers:
            with contextlib.closing(Reader(self.settings.source.shards)) as reader:
                error = sample_error(*reader.key_and_url(number), problem)
            goes_on = self.settings.handler(error)
            if not goes_on and self.recipe.blocks > 1:
                raise ValueError(f"the handler asked to stop, but blocks have no first bad sample to stop at: {error}")
            answers[number] = goes_on
        self._skipped.setdefault(block, set()).add(number)
        return answers[number]

    def _none_left(self, cause: str) -> ValueError:
        count = self.settings.source.shards.identity["samples"]
        return ValueError(f"none of the {count} samples is left after the filters and the handler{cause}")


def _number_slices(population: Population) -> Iterator[Array]:
    """The members' storage numbers, a few at a time."""
    for start in range(0, len(population), _SLICE):
        yield population.stored(population.rows(np.arange(start, min(len(population), start + _SLICE))))
