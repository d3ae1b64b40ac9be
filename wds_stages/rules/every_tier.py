"""The rule for buckets with pick="all", where a picture comes once in each tier that it is large enough for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.problem import Problem
from ..core.shape import Shape, Sizes
from ..plans.population import Population
from .buckets.aspect import AspectBuckets
from .buckets.assign import no_bucket
from .buckets.distinct import own_sizes
from .buckets.draws import Assigned
from .grouping import Grouping, Ready, StreamPlace
from .overrides import overrides
from .rule import Rule
from .shapes import ShapeRule

# Stands for the shape of a picture that has none, so that its row is refused when it is planned.
_NOWHERE = Shape(1, 1)


@dataclass(frozen=True)
class EveryTierRule(ShapeRule):
    """Its `items` are planned with the shape of their tier as their size."""

    buckets: AspectBuckets

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(overrides(self.buckets, AspectBuckets, method) for method in ("assign", "assign_all")):
            raise ValueError(
                f'pick="all" would pass over the assign of {type(self.buckets).__name__}, which gives one shape; '
                "override assign_each and offers instead, or use another pick"
            )

    def items(self, population: Population) -> Population:
        """Two pictures that are offered [3, 9] and [4, -1] become three rows, of the shapes 3, 9 and 4."""
        sizes = population.member_sizes()
        sizes.require("picture", type(self.buckets).__name__)
        valid = sizes.valid()
        found, shapes = self.buckets.offers(sizes.take(valid))
        offers = np.full((len(sizes), found.shape[1]), -1, np.int32)  # pictures × tiers
        offers[valid] = found
        placeless = (offers < 0).all(1)
        offers[placeless, 0] = len(shapes) + valid[placeless]
        table = np.array([*shapes, Shape(0, 0), _NOWHERE], np.int32)  # shapes × (height, width, length)
        items = population.repeated((offers >= 0).sum(1), "piece")
        return replace(items, sizes=Sizes(*table[offers[offers >= 0]].T), real_sizes=items.true_sizes)

    def assigned(self, sizes: Sizes, rng: np.random.Generator, planner: int) -> Assigned:
        labels, shapes = own_sizes(sizes)
        if _NOWHERE not in shapes or _NOWHERE in self.buckets.shapes:
            return Assigned(labels, shapes, {})
        why = no_bucket("it would have a side under the step, unless upscaled")
        return Assigned(labels - 1, shapes[1:], dict.fromkeys(np.flatnonzero(labels == 0).tolist(), why))

    def mean_batch(self, sizes: Sizes | None) -> Fraction:
        """In pictures, each of which takes a place in several batches."""
        if sizes is None:
            raise ValueError('with pick="all" a picture comes several times, so pass sizes=: the Sizes of your data')
        return Rule.mean_batch(self, sizes)

    def grouping(self, place: StreamPlace) -> Grouping:
        return _EveryTier(self, self.queues(place, lambda shape: shape))

    def evaluation(self) -> Rule:
        return ShapeRule(self.buckets, self.capacity, self.sync, self.remainder).evaluation()


class _EveryTier(Grouping):
    """Puts a copy of each picture in the queue of each of its shapes."""

    def __init__(self, rule: EveryTierRule, queues: Grouping) -> None:
        self._rule, self._queues = rule, queues
        self._copies: Sequence[tuple[Any, Shape, int]] = ()

    def add(self, item: Any, size: Shape, weight: int) -> None:
        try:
            shapes = self._rule.buckets.assign_each(size)
        except ValueError as error:
            raise Problem(no_bucket(error)) from error
        for shape in shapes:
            if not self._rule.capacity.count(shape):
                raise Problem(self._rule.capacity.over_budget(shape))
        self._copies = [(item.again(piece), shape, weight) for piece, shape in enumerate(shapes)]

    def due(self) -> Iterator[Ready]:
        copies, self._copies = self._copies, ()
        for copy in copies:
            self._queues.add(*copy)
            yield from self._queues.due()

    def flush(self) -> Iterator[Ready]:
        return self._queues.flush()
