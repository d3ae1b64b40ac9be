"""The rule for buckets that give each sample a shape."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ..core.problem import Problem
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes
from ..plans.course import Tally
from ..plans.population import Population
from .buckets.assign import assign_all, assign_one, measures, no_bucket
from .grouping import Grouping, StreamPlace
from .pooled import PooledRule, Pools
from .queues import Queues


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

    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator, planner: int) -> Pools:
        labels, shapes, refused = assign_all(self.buckets, sizes, rng)
        pools = Pools(labels, shapes, [self.capacity.count(shape) for shape in shapes], refused)
        for label, shape in enumerate(shapes):
            if not pools.batch_sizes[label]:
                rows = np.flatnonzero(labels == label)
                refused.update(dict.fromkeys(rows.tolist(), self.capacity.over_budget(shape)))
                labels[rows], pools.batch_sizes[label] = -1, 1
        return pools

    def strata(self, sizes: Sizes) -> Array:
        """Buckets that draw say which sizes draw alike, in a method `strata`. For the rest, a bucket is a stratum."""
        if hasattr(self.buckets, "strata"):
            return np.asarray(self.buckets.strata(sizes))
        first, second = (assign_all(self.buckets, sizes, generator("strata", n))[0] for n in range(2))
        return first if np.array_equal(first, second) else super().strata(sizes)

    def tally(self, population: Population) -> Tally:
        labels, shapes, _ = assign_all(self.buckets, population.member_sizes(), generator("tally"))
        counts = np.bincount(labels + 1, minlength=len(shapes) + 1)[1:]
        return {"counts": counts, **{axis: np.array(column) for axis, column in zip(Shape._fields, zip(*shapes))}}

    def steps(self, tally: Tally, world_size: int) -> int:
        used = np.flatnonzero(tally["counts"])
        shapes = map(Shape, *(tally[axis][used].tolist() for axis in Shape._fields)) if used.size else ()
        sizes = np.array([self.capacity.count(shape) for shape in shapes], np.int64)
        return self.steps_of(tally["counts"][used][sizes > 0], sizes[sizes > 0].tolist(), world_size)

    def grouping(self, place: StreamPlace) -> Grouping:
        count = functools.cache(self.capacity.count)

        def queue_for(size: Shape) -> tuple[Shape, Shape, int]:
            try:
                shape = assign_one(self.buckets, size, place.rng)
            except ValueError as error:
                raise Problem(no_bucket(error)) from error
            return shape, shape, count(shape)

        return Queues(self.capacity, place.most_bytes, queue_for)
