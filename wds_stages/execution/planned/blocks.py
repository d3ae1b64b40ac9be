"""A source's blocks as one stage sees them: their samples, less those the handler lets go, and their counts."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...catalog.counts import Tallies
from ...catalog.source import Cut, Request, Source
from ...catalog.tar.reader import Reader
from ...compat import planner_1, planners
from ...core.errors import Handler, sample_error
from ...core.shape import Array
from ...plans.course import Refuse, Tally
from ...plans.population import BLOCK_SIZE, LANES, Population, Recipe, Shuffle
from ...rules.rule import Rule
from ...sizing.axis import Axis
from ...sizing.measure import Measure

# Each lane holds a shard open, which for one that must be unpacked or downloaded whole means a copy on disk.
_LANES_OF_COPIES = 8
_LOOSEN = "; loosen where(), or check the fractions of split() and the keys of join()"
_SLICE = 1 << 16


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
    # The handler is asked once for each sample, not once an epoch.
    answers: dict[int, bool] = field(default_factory=dict)

    @property
    def measure(self) -> Measure | None:
        return self.axis.column if self.axis else None

    def of_planner(self, planner: int) -> Settings:
        axis = self.axis and planners.axis_of(self.axis, planner)
        return replace(self, rule=planners.rule_of(self.rule, planner), axis=axis)

    def request(self, epoch: int = 0) -> Request:
        cutting = self.rule.cutting
        return Request(self.measure, self.rule.strata, epoch, cutting.used_length if cutting else math.inf)

    def recipe(self) -> Recipe:
        """For an epoch that has not begun."""
        blocks = -(-self.source.extent(self.request()) // self.block_size)
        return Recipe(blocks=blocks, lanes=_LANES_OF_COPIES if self.source.shards.copied_whole else LANES)


class SourceBlocks:
    """The `Blocks` of one recipe. It holds a population only while there is but one."""

    def __init__(self, settings: Settings, recipe: Recipe) -> None:
        self.settings, self.recipe = settings.of_planner(recipe.planner), recipe
        self.seed, self.shuffle = settings.seed, settings.shuffle
        self.may_be_empty = settings.source.may_be_empty
        self._held: tuple[int, Population] | None = None
        self._skipped: dict[int, set[int]] = {}
        self._chosen: dict[int, Array] = {}  # for each block: how many the filters let through, and a sum of them
        self._steps: dict[int, Sequence[int]] = {}
        self._tallies: list[Tally] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def population(self, block: int, epoch: int) -> Population:
        epoch *= self.settings.source.rotates(self.settings.request())
        if (held := self._held) and held[0] == epoch:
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
        self._chosen[block] = _summed(_number_slices(population) if found.chosen is None else [found.chosen])
        population = replace(population, seed=self.seed, shuffle=self.shuffle, recipe=self.recipe, block=block)
        population = planners.population_of(population)
        if self.recipe.blocks == 1:
            if not len(population) and not self.may_be_empty:
                raise self._none_left(f"; the first {problems[min(problems)]}" if problems else _LOOSEN)
            self._held = epoch, population
        return population

    def counts(self) -> Array:
        if self.recipe.blocks == 1:
            return np.array([len(self._held[1] if self._held else self.population(0, 0))])
        return np.array([tally["members"][0] for tally in self.tallies()])

    def steps(self, world_size: int) -> Sequence[int]:
        if world_size not in self._steps:
            self._steps[world_size] = [self.settings.rule.steps(tally, world_size) for tally in self.tallies()]
        return self._steps[world_size]

    def tallies(self) -> list[Tally]:
        if self._tallies is None:
            tallies = self._kept().gather(self._tally)
            if not any(tally["members"][0] for tally in tallies) and not self.may_be_empty:
                raise self._none_left(f"{_LOOSEN}, or mend what the handler was told of")
            self._tallies = tallies
        return self._tallies

    def miscounted(self) -> Exception:
        self._kept().discard()
        return ValueError(
            "a block's samples do not match the counts that were made for it, so the epoch's length was wrong. "
            "A function given to where() or size= must give the same answer every time, and needs a new id when it "
            "changes. The counts have been removed; start the run again"
        )

    def refuser(self, block: int) -> Refuse:
        return functools.partial(self._refuse, block)

    def skipped(self, block: int) -> int:
        return len(self._skipped.get(block, ()))

    @functools.cached_property
    def shares(self) -> dict[Any, dict[str, float]]:
        """For a mix, each part's. Every block has its share of each, so one tells for all."""
        return self.settings.source.shares(self.settings.request(), lambda: self.population(0, 0))

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        if self.recipe.blocks == 1 and not self._chosen:
            self.population(0, 0)
        sums = [self._chosen[0]] if self.recipe.blocks == 1 else [tally["chosen"] for tally in self.tallies()]
        count, selection = np.sum(sums, axis=0).tolist()
        shards = self.settings.source.shards.identity
        if self.recipe.planner == 1 and count != shards["samples"]:
            selection = planner_1.selection(self.population(0, 0))
        selection = 0 if count == shards["samples"] else selection % 2**32
        return shards | {"samples in use": count, "selection": selection, "seed": self.seed, "shuffle": self.shuffle}

    def _kept(self) -> Tallies:
        source, measure = self.settings.source, self.settings.measure
        parts = [source.key(), self.settings.rule.tally_key(), source.sizes_key(measure)]
        key = None if None in parts else [*parts, self.recipe.blocks, bool(self.shuffle)]
        return Tallies(key, self.recipe.blocks, source.shards.counts_home)

    def _tally(self, block: int) -> Tally:
        population, rule = self.population(block, 0), self.settings.rule
        own = {"members": np.array([len(population)]), "chosen": self._chosen[block]}
        return {**rule.tally(rule.items(population)), **own}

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


def _summed(slices: Iterable[Array]) -> Array:
    """The count and a checksum of some numbers, both of which add up over blocks, however those are cut."""
    count = total = 0
    for numbers in slices:
        mixed = numbers.astype(np.uint32)
        for _ in range(2):
            mixed *= np.uint32(0x9E3779B1)
            mixed ^= mixed >> np.uint32(15)
        count, total = count + len(numbers), total + int(mixed.sum(dtype=np.uint32))
    return np.array([count, total % 2**32], np.int64)
