"""The rules for buckets that give each sample a shape, or one for each tier."""

from __future__ import annotations

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.errors import Problem
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes
from ..plans.course import Tally
from ..plans.plan import Plan
from ..plans.population import Population
from .buckets.aspect import AspectBuckets
from .buckets.assign import Assigned, assign_all, assign_one, may_draw, measures, no_bucket, own_sizes
from .grouping import Grouping, Queues, Ready, StreamPlace
from .overrides import overrides, shortcut
from .pooled import PooledRule, Pools
from .rule import Rule
from .uses import Use


@dataclass(frozen=True)
class ShapeRule(PooledRule):
    """A bucket is a pool, and its shape is the batch's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.buckets, "assign"):
            raise TypeError(
                f"buckets must be AspectBuckets, LengthBuckets, VideoBuckets or an object with .assign and "
                f".shapes, not {self.buckets!r}; a schedule goes to multiscale_batched or multigrid_batched"
            )
        shapes = [Shape(*shape) for shape in getattr(self.buckets, "shapes", ())]
        too_dear = [shape for shape in shapes if not self.capacity.count(shape)]
        # Clips may all be too short to reach the costliest shapes, so those fail by sample instead.
        stills = measures(self.buckets) == "picture" and all(shape.length == 1 for shape in shapes)
        if too_dear and (stills or too_dear == shapes):
            raise ValueError(f"a bucket {self.capacity.over_budget(too_dear[0])}, which counts pixels")

    def assigned(self, sizes: Sizes, rng: np.random.Generator) -> Assigned:
        return assign_all(self.buckets, sizes, rng)

    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator) -> Pools:
        labels, shapes, refused = self.assigned(sizes, rng)
        pools = Pools(labels, shapes, [self.capacity.count(shape) for shape in shapes], refused)
        for label, shape in enumerate(shapes):
            if not pools.batch_sizes[label]:
                rows = np.flatnonzero(labels == label)
                refused.update(dict.fromkeys(rows.tolist(), self.capacity.over_budget(shape)))
                labels[rows], pools.batch_sizes[label] = -1, 1
        return pools

    def strata(self, sizes: Sizes) -> Array:
        """Buckets that draw say which sizes draw alike, in a method `strata`. For the rest, a bucket is a stratum."""
        if shortcut(self.buckets, "strata", "assign") and (own := shortcut(self.buckets, "strata", "assign_all")):
            return np.asarray(own(sizes))
        if may_draw(self.buckets, sizes):
            return super().strata(sizes)
        return self.pools(sizes, 1, generator("strata")).labels

    def tally(self, population: Population) -> Tally:
        labels, shapes, _ = self.assigned(population.member_sizes(), generator("tally"))
        counts = np.bincount(labels + 1, minlength=len(shapes) + 1)[1:]
        return {"counts": counts, **{axis: np.array(column) for axis, column in zip(Shape._fields, zip(*shapes))}}

    def steps(self, tally: Tally, world_size: int) -> int:
        used = np.flatnonzero(tally["counts"])
        shapes = map(Shape, *(tally[axis][used].tolist() for axis in Shape._fields)) if used.size else ()
        sizes = np.array([self.capacity.count(shape) for shape in shapes], np.int64)
        return self.steps_of(tally["counts"][used][sizes > 0], sizes[sizes > 0].tolist(), world_size)

    def grouping(self, place: StreamPlace) -> Grouping:
        return self.queues(place, lambda size: assign_one(self.buckets, size, place.rng))

    def queues(self, place: StreamPlace, shape_for: Callable[[Shape], Shape]) -> Grouping:
        count = functools.cache(self.capacity.count)

        def queue_for(size: Shape) -> tuple[Shape, Shape, int]:
            try:
                shape = shape_for(size)
            except ValueError as error:
                raise Problem(no_bucket(error)) from error
            return shape, shape, count(shape)

        queues = Queues(self.capacity, place.most_bytes, queue_for)
        return CountedShapes(queues) if self._watches_shapes else queues

    def evaluation(self) -> Rule:
        buckets = self.buckets.evaluation() if hasattr(self.buckets, "evaluation") else self.buckets
        return Rule.evaluation(replace(self, buckets=buckets))

    @property
    def _watches_shapes(self) -> bool:
        """With no list, nobody chose how many shapes there are. Under "drop", rare ones have their own warning."""
        return not len(getattr(self.buckets, "shapes", ())) and self.remainder != "drop"

    def _warn_of_waste(self, plan: Plan, pools: Pools, counts: Array) -> None:
        super()._warn_of_waste(plan, pools, counts)
        if self._watches_shapes:
            warn_of_rare_shapes(counts, pools.batch_sizes, plan.world_size, len(plan))


# Stands for the shape of an image that has none, so that its row is refused when it is planned.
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
        """Two images that are offered [3, 9] and [4, -1] become three rows, of the shapes 3, 9 and 4."""
        sizes = population.member_sizes()
        sizes.require("picture", type(self.buckets).__name__)
        valid = sizes.valid()
        found, shapes = self.buckets.offers(sizes.take(valid))
        offers = np.full((len(sizes), found.shape[1]), -1, np.int32)  # images × tiers
        offers[valid] = found
        placeless = (offers < 0).all(1)
        offers[placeless, 0] = len(shapes) + valid[placeless]
        table = np.array([*shapes, Shape(0, 0), _NOWHERE], np.int32)  # shapes × (height, width, length)
        items = population.repeated((offers >= 0).sum(1), "piece")
        return replace(items, sizes=Sizes(*table[offers[offers >= 0]].T), real_sizes=items.true_sizes)

    def assigned(self, sizes: Sizes, rng: np.random.Generator) -> Assigned:
        labels, shapes = own_sizes(sizes)
        if _NOWHERE not in shapes or _NOWHERE in self.buckets.shapes:
            return Assigned(labels, shapes, {})
        why = no_bucket("it would have a side under the step, unless upscaled")
        return Assigned(labels - 1, shapes[1:], dict.fromkeys(np.flatnonzero(labels == 0).tolist(), why))

    def mean_batch(self, sizes: Sizes | None) -> Fraction:
        """In images, each of which takes a place in several batches."""
        if sizes is None:
            raise ValueError('with pick="all" an image comes several times, so pass sizes=: the Sizes of your data')
        return Rule.mean_batch(self, sizes)

    def uses(self, size: Shape) -> Sequence[tuple[Use, Shape]]:
        try:
            shapes = self.buckets.assign_each(size)
        except ValueError as error:
            raise Problem(no_bucket(error)) from error
        for shape in shapes:
            if not self.capacity.count(shape):
                raise Problem(self.capacity.over_budget(shape))
        return [(Use(piece=piece), shape) for piece, shape in enumerate(shapes)]

    def grouping(self, place: StreamPlace) -> Grouping:
        return self.queues(place, lambda shape: shape)

    def evaluation(self) -> Rule:
        return ShapeRule(self.buckets, self.capacity, self.sync, self.remainder).evaluation()


# Any small dataset has a few rare shapes, and a few more steps than full batches would need.
_MANY_SHAPES, _MORE_STEPS = 5, 1.2


def warn_of_rare_shapes(counts: Array, batch_sizes: Sequence[int], world_size: int, steps: int) -> None:
    """`counts` and `batch_sizes` have an entry for each shape, and `steps` is what they take."""
    filled = counts / np.array(batch_sizes) / world_size  # steps
    rare, least = (filled > 0) & (filled < 1), math.ceil(filled.sum())
    if rare.sum() >= _MANY_SHAPES and steps > _MORE_STEPS * least:
        warnings.warn(
            f"{rare.sum()} of {np.count_nonzero(counts)} shapes are too rare to fill a step on {world_size} rank(s). "
            f"They hold {counts[rare].sum() / counts.sum():.0%} of the samples, and short or padded batches make "
            f"{steps} steps where {least} would do; use fewer shapes (make or cache the data with a "
            "coarser step, or with AspectBuckets.fit), or a smaller batch",
            stacklevel=2,
        )


class CountedShapes(Grouping):
    """Another grouping, with that warning at the end of a pass."""

    def __init__(self, inner: Grouping) -> None:
        self._inner, self._steps = inner, 0
        self._counts: Counter[tuple[Shape, int]] = Counter()  # samples, by shape and batch size

    def add(self, item: Any, size: Shape, weight: int) -> None:
        self._inner.add(item, size, weight)

    def due(self) -> Iterator[Ready]:
        return map(self._counted, self._inner.due())

    def owed(self) -> int:
        return self._inner.owed()

    def flush(self) -> Iterator[Ready]:
        yield from map(self._counted, self._inner.flush())
        counts = np.array(list(self._counts.values()))
        warn_of_rare_shapes(counts, [size for _, size in self._counts], 1, self._steps)

    def _counted(self, ready: Ready) -> Ready:
        self._steps += 1
        self._counts[ready.shape, ready.capacity] += len(ready.items)
        return ready
