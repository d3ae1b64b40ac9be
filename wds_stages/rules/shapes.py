"""The rule for buckets that give each sample a shape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..core.problem import Problem
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes
from ..plans.course import Tally
from ..plans.plan import Plan
from ..plans.population import Population
from .buckets.assign import assign_all, assign_one, may_draw, measures, no_bucket
from .buckets.draws import Assigned
from .grouping import Grouping, StreamPlace
from .overrides import shortcut
from .pooled import PooledRule, Pools
from .queues import Queues
from .rare import CountedShapes, warn_of_rare_shapes
from .rule import Rule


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
        # Clips may all be too short to reach the dearest shapes, so those fail by sample instead.
        stills = measures(self.buckets) == "picture" and all(shape.length == 1 for shape in shapes)
        if too_dear and (stills or too_dear == shapes):
            raise ValueError(f"a bucket {self.capacity.over_budget(too_dear[0])}, which counts pixels")

    def assigned(self, sizes: Sizes, rng: np.random.Generator, planner: int) -> Assigned:
        return assign_all(self.buckets, sizes, rng, released=planner == 1)

    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator, planner: int) -> Pools:
        labels, shapes, refused = self.assigned(sizes, rng, planner)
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
        labels, shapes, _ = self.assigned(population.member_sizes(), generator("tally"), population.recipe.planner)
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

    def budget_holds(self, size: Shape, shape: Shape) -> bool:
        budget = self.capacity.budget
        return budget is None or self.cost_of(size) * self.capacity.count(shape) <= budget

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
