"""The part of a stage that decides its batches, with nothing about how samples are read."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from ..core.cost import product_cost
from ..core.errors import Handler
from ..core.shape import Array, Shape, Sizes, as_sizes
from ..plans.by_block import BlockCourse
from ..plans.course import Blocks, Course, Refuse, Tally
from ..plans.plan import NothingLeftError, Plan
from ..plans.population import Population
from .axes import Axes
from .grouping import Grouping, StreamPlace
from .overlong import Overlong
from .uses import ONCE, Use
from .waste import Waste, picture_waste

REMAINDERS = ("partial", "pad", "drop")
NO_SIZE = "has a size that is not a number above zero; remove it"


class Rule(ABC):
    """Which samples may share a batch. A rule is a frozen dataclass with a `remainder`.

    A new kind needs the four abstract methods. The others have defaults that are right, if not the fastest.
    """

    remainder: str

    @property
    def same_length(self) -> bool:
        """Whether every epoch has as many steps."""
        return True

    # Planned

    @property
    def column(self) -> str | None:
        """The column that `plan` wants as the mark "value", if it wants one. "__source__" is the part of a mix."""
        return None

    def check_parts(self, parts: Sequence[Any]) -> None:  # noqa: B027
        """Is told the names of a mix's parts, if its `column` is that."""

    @abstractmethod
    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        """The batches of one block, which begin at the global step `first_step`.

        Their number may depend only on the settings, the world size and the multiset of the members' `sizes`.
        `refuse` is told of each sample that fits no batch.
        """

    def lengthened(
        self, spare: int, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse
    ) -> Plan:
        """The plan with so many steps more, or fewer, which gives a mix's epoch its usual length."""
        return self.plan(population, world_size, epoch, first_step, refuse).lengthened(spare)

    def items(self, population: Population) -> Population:
        """The rows to plan, where a sample comes as several. It may depend only on the settings' `kind`."""
        return population

    def strata(self, sizes: Sizes) -> Array:
        """A label for each size, such that in a plan the longest with a label can stand for any other.

        A mix rotates samples within a label. -1 is for a size that fits no batch.
        """
        return distinct(sizes)[1]

    def course(self, blocks: Blocks, world_size: int, epoch_steps: int | None) -> Course:
        """How its steps go through the blocks."""
        return BlockCourse(blocks, self, world_size)

    def epoch_steps(self, asked: int | None) -> int | None:
        """For a rule that runs over the ends of the data, the steps in an epoch, given what the loader `asked`."""
        return None

    def first_step(self, blocks: Blocks, world_size: int, epoch: int) -> int | None:
        """The global step at which an epoch begins; None if the rule does not count steps."""
        return None

    def labels(self, step: int, lr_scale: float) -> dict[str, Any]:
        """What the batch of a global step says of it."""
        return {}

    # Sizes

    @property
    def cutting(self) -> Overlong | None:
        """How long samples are cut, if they are."""
        return None

    @property
    def axes(self) -> Axes | None:
        """Where a size is several lengths with names."""
        return None

    def holds(self, count: int, size: Shape) -> bool:
        """Whether a batch of so many samples keeps its budget, if they are collated at this size."""
        return True

    # The length, from counts alone

    def tally(self, population: Population) -> Tally:
        """The few numbers about a block's `items` that `steps` needs."""
        if population.sizes is None:
            return {"counts": np.array([len(population)])}
        sizes = population.member_sizes()
        firsts, labels = distinct(sizes)
        return {"counts": np.bincount(labels), **dict(zip(Shape._fields, sizes.take(firsts).columns()))}

    def tally_key(self) -> Any:
        """Plain values that settle all that `items`, `strata` and `tally` do, so that tallies can be kept; or None."""
        return None

    def steps(self, tally: Tally, world_size: int) -> int:
        """The length of the plan of a block with this tally."""
        counts = tally["counts"]
        sizes = Sizes(*(tally[axis].repeat(counts) for axis in Shape._fields)) if "length" in tally else None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the real plan will warn
                return len(self.plan(Population(int(counts.sum()), sizes), world_size, 0, 0, lambda *_: True))
        except NothingLeftError:
            return 0

    # Streamed

    def check_stream(self) -> None:  # noqa: B027
        """Raises if the rule runs only planned."""

    def uses(self, size: Shape) -> Sequence[tuple[Use, Shape]]:
        """The rows that a sample becomes, each with its size: what `items` is to a plan. It may raise a Problem."""
        if (cutting := self.cutting) is None:
            return ((ONCE, size),)
        (height, width, whole), splits = size, cutting.choice == "split"
        pieces = enumerate(cutting.lengths(whole))
        return [(Use(None, piece if splits else None, whole), Shape(height, width, length)) for piece, length in pieces]

    @abstractmethod
    def grouping(self, place: StreamPlace) -> Grouping:
        """Where one worker's samples wait for their batch."""

    def mean_batch(self, sizes: Sizes | None) -> Fraction:
        """The samples in a batch, on average, for the length of a stream."""
        if sizes is None:
            raise ValueError("this stage's batch size varies, so pass sizes=: the Sizes of your data, or of a part")
        return Fraction(len(sizes), max(1, self.steps(self.tally(self.items(Population(len(sizes), sizes))), 1)))

    # States and evaluation

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Plain values for a state. "kind" stands for all that the others cannot rebuild, which must not change."""

    @abstractmethod
    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        """The rule as it was when it gave these settings, which are of its own kind."""

    def evaluation(self) -> Rule:
        """Its form for evaluation, which drops nothing."""
        return replace(self, remainder="partial") if self.remainder == "drop" else self  # type: ignore[type-var]

    # The dry run

    def cost_of(self, shape: Shape) -> float:
        """Of one sample in a batch of this shape."""
        return float(product_cost(shape))

    def waste(self, plan: Plan) -> Waste:
        return picture_waste(plan, self.cost_of)

    def advice(self, report: Any) -> list[str]:
        """What would cure the waste that a Report shows."""
        return []


def distinct(sizes: Sizes) -> tuple[Array, Array]:
    """A row with each distinct size, and which of those each row has."""
    _, firsts, labels = np.unique(np.stack(sizes.columns(), 1), axis=0, return_index=True, return_inverse=True)
    return firsts, labels.reshape(-1)


class HasRule(Protocol):
    """A stage, as this layer sees it."""

    @property
    def rule(self) -> Rule: ...

    @property
    def handler(self) -> Handler: ...


def rule_of(stage: HasRule) -> Rule:
    if not hasattr(stage, "rule"):
        raise TypeError(f"stage must come from bucket_batched, multiscale_batched or the like: {stage!r}")
    return stage.rule


def sizes_for(rule: Rule, given: Any) -> Sizes:
    if rule.axes is not None:
        return rule.axes.sizes(given)
    if isinstance(given, Mapping):
        raise TypeError(f"the sizes have the axes {list(given)}, but the stage's size has none; pass Sizes(...)")
    return as_sizes(given)
