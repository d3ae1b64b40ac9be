"""What the rules share that sort samples by size into pools, each with one batch size."""

from __future__ import annotations

import warnings
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.checks import one_of
from ..core.cost import Capacity
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes, Step, describe
from ..plans.copies import copies_apart
from ..plans.course import Refuse
from ..plans.evenness import evened
from ..plans.layout import Layout, bucket_layout, layout_steps
from ..plans.plan import Plan, none_fits
from ..plans.population import Population
from .buckets.assign import Buckets, measures
from .buckets.saved import Saveable
from .rule import NO_SIZE, REMAINDERS, Rule

_REPEAT_WARNING = 0.05


@dataclass
class Pools:
    labels: Array  # each sample's pool; -1 for one left out
    shapes: list[Shape]  # for lengths, the longest that a batch of the pool can be
    batch_sizes: list[int]
    refused: dict[int, str]  # why each sample was left out
    dropped: int = 0  # those left out besides, by remainder="drop"

    def counts(self) -> Array:
        return np.bincount(self.labels + 1, minlength=len(self.shapes) + 1)[1:]

    @property
    def forms(self) -> list[Step]:
        return [Step(shape, size) for shape, size in zip(self.shapes, self.batch_sizes)]

    def tell(self, population: Population, refuse: Refuse) -> None:
        """Tells the handler of those left out. If it asks to stop, all after that one are left out too."""
        for place, problem in sorted(self.refused.items()):
            if not refuse(int(population.stored(population.rows(np.array(place)))), problem):
                self.labels[place:] = -1
                break
        if not self.counts().any():
            raise none_fits(len(population))


@dataclass(frozen=True)
class PooledRule(Rule):
    """Each sample's size chooses its batch."""

    buckets: Buckets
    capacity: Capacity
    sync: str = "cost"
    remainder: str = "partial"

    def __post_init__(self) -> None:
        one_of("sync", self.sync, ("cost", "shape"))
        one_of("remainder", self.remainder, REMAINDERS)

    @abstractmethod
    def sort(self, sizes: Sizes, world_size: int, rng: np.random.Generator) -> Pools:
        """The pools of some valid sizes. The steps that they make never depend on `rng`."""

    def pools(self, sizes: Sizes, world_size: int, rng: np.random.Generator) -> Pools:
        """The same for any sizes."""
        sizes.require(measures(self.buckets), type(self.buckets).__name__)
        valid = sizes.valid()
        if valid.all():
            return self.sort(sizes, world_size, rng)
        rows, pools = np.flatnonzero(valid), Pools(np.full(len(sizes), -1, np.int32), [], [], {})
        if rows.size:
            found = self.sort(sizes.take(rows), world_size, rng)
            pools.labels[rows] = found.labels
            pools = replace(
                found, labels=pools.labels, refused={int(rows[at]): why for at, why in found.refused.items()}
            )
        for row in np.flatnonzero(~valid).tolist():
            pools.refused[row] = NO_SIZE
        return pools

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        """Sorts the samples into pools, lays the pools' counts out as steps, and fills those."""
        rng = population.generator("plan", epoch)
        draws = rng or generator("plan", population.seed)
        pools = self.pools(population.member_sizes(), world_size, draws)
        pools.tell(population, refuse)
        plan = self.filled(population, pools, self.layout(pools, world_size, draws, rng), epoch, rng)
        costs = np.array([self.cost_of(shape) for shape in pools.shapes])
        return evened(plan, costs if self.sync == "cost" else None)

    def layout(
        self, pools: Pools, world_size: int, draws: np.random.Generator, rng: np.random.Generator | None
    ) -> Layout:
        costs = [self.cost_of(shape) for shape in pools.shapes]
        kept = self._kept(pools.counts(), np.array(pools.batch_sizes), world_size, draws)
        return bucket_layout(
            kept, pools.batch_sizes, costs, world_size=world_size, sync=self.sync, remainder=self.remainder, rng=rng
        )

    def filled(
        self, population: Population, pools: Pools, layout: Layout, epoch: int, rng: np.random.Generator | None
    ) -> Plan:
        plan = Plan.fill(
            population, pools.labels, layout, pools.forms, pad=self.remainder == "pad", epoch=epoch, rng=rng
        )
        plan.dropped, plan.shape_for = plan.dropped + pools.dropped, self.shape_for
        self._warn_of_waste(plan, pools, pools.counts())
        return copies_apart(plan)

    @property
    def shape_for(self) -> Callable[[Shape], Shape] | None:
        """For `Plan.shape_for`."""
        return None

    def _kept(self, counts: Array, sizes: Array, world_size: int, rng: np.random.Generator) -> Array:
        """Each pool's samples, less the whole batches that fill no step. Any batch is as likely to be among those."""
        batches = counts // sizes
        if self.remainder != "drop" or self.sync != "cost" or (total := batches.sum()) < world_size:
            return counts
        gone = np.cumsum(batches).searchsorted(rng.choice(total, total % world_size, replace=False), "right")
        kept: Array = counts - np.bincount(gone, minlength=len(counts)) * sizes
        return kept

    def holds(self, count: int, size: Shape) -> bool:
        return self.capacity.budget is None or count * self.capacity.cost_of(size) <= self.capacity.budget

    def steps_of(self, counts: Array, batch_sizes: list[int], world_size: int) -> int:
        return layout_steps(counts, batch_sizes, world_size=world_size, sync=self.sync, remainder=self.remainder)

    def tally_key(self) -> Any:
        # Nothing tells when the code of a user's own buckets has changed.
        ours = type(self.buckets).__module__.partition(".")[0] == "wds_stages"
        return [self.settings()["kind"]] if ours else None

    def mean_batch(self, sizes: Sizes | None) -> Fraction:
        if self.capacity.budget is None and isinstance(self.capacity.batch_size, int):
            return Fraction(self.capacity.count(Shape()))
        if sizes is None:
            return super().mean_batch(None)
        pools = self.pools(sizes, 1, generator("epoch_length"))
        counts = pools.counts().tolist()
        if not any(counts):
            raise ValueError("none of these sizes fits a batch; raise budget")
        return sum(counts) / sum(map(Fraction, counts, pools.batch_sizes), Fraction(0))

    def settings(self) -> dict[str, Any]:
        buckets, size = self.buckets, self.capacity.batch_size
        whole_story = buckets.arguments() if isinstance(buckets, Saveable) else list(getattr(buckets, "shapes", ()))
        return {
            "kind": f"{type(buckets).__name__} {zlib.crc32(repr(whole_story).encode()):08x}",
            "batch_size": [[*shape, n] for shape, n in sorted(size.items())] if isinstance(size, Mapping) else size,
            "budget": self.capacity.budget,
            "batch_multiple": self.capacity.multiple,
            "sync": self.sync,
            "remainder": self.remainder,
        }

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        size = settings["batch_size"]
        size = {tuple(row[:3]): row[3] for row in size} if isinstance(size, list) else size
        capacity = Capacity.checked(size, settings["budget"], settings["batch_multiple"], self.capacity.cost)
        return replace(self, capacity=capacity, sync=settings["sync"], remainder=settings["remainder"])

    def cost_of(self, shape: Shape) -> float:
        return self.capacity.cost_of(shape)

    def advice(self, report: Any) -> list[str]:
        by_cost, repeats = self.sync == "cost", report.repeated > _REPEAT_WARNING
        fewer = "" if by_cost else 'sync="cost", '
        checks = [
            (report.cropped > 0.08, "much is cropped; use more buckets, a finer step, or AspectBuckets.fit"),
            (report.upscaled > 0.25, "many images are upscaled; lower the area, or give several areas"),
            (
                report.padded > 0.1,
                "much is padding; leave LengthBuckets to find its own boundaries, or lower the budget",
            ),
            (by_cost and repeats, 'many samples are repeats; use remainder="partial"'),
            (report.balance > 1.1, "ranks often wait for the costliest; use a budget, fewer buckets or fewer ranks"),
            (
                report.empty > 0.15,
                f"batches are {report.empty:.0%} empty; use {fewer}fewer buckets, fewer ranks or a smaller batch",
            ),
        ]
        return [text for wasteful, text in checks if wasteful]

    def _warn_of_waste(self, plan: Plan, pools: Pools, counts: Array) -> None:
        if self.remainder == "drop":
            least = np.array(pools.batch_sizes) * (plan.world_size if self.sync == "shape" else 1)
            unseen = np.flatnonzero((counts > 0) & (counts < least))
            if unseen.size:
                names = ", ".join(f"{describe(pools.shapes[p])} ({counts[p]})" for p in unseen[:10])
                warnings.warn(
                    f'with remainder="drop", {counts[unseen].sum()} samples in {len(unseen)} bucket(s) are never seen, '
                    f'as their buckets fill no batch or step: {names}; use fewer buckets, or remainder="partial"',
                    stacklevel=4,
                )
        elif self.sync == "shape" and (share := plan.totals().sum() / len(plan.samples) - 1) > _REPEAT_WARNING:
            warnings.warn(
                f'sync="shape" on {plan.world_size} rank(s) adds {share:.1%} repeats; use sync="cost" or fewer buckets',
                stacklevel=4,
            )
