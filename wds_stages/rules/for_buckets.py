"""The one place that tells which rule serves which buckets."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.cost import Capacity
from ..plans.course import Refuse
from ..plans.plan import Plan
from ..plans.population import Population
from .buckets.aspect import AspectBuckets
from .buckets.assign import Buckets
from .buckets.length import LengthBuckets
from .every_tier import EveryTierRule
from .lengths import LengthRule
from .overrides import overrides
from .rule import Rule
from .shapes import ShapeRule


@dataclass(frozen=True)
class _AssignedLengthRule(ShapeRule):
    """For LengthBuckets with an `assign` of the user's, which version 0.1 planned without."""

    buckets: LengthBuckets

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        released = LengthRule(self.buckets, self.capacity, self.sync, self.remainder)
        plan = released.plan if population.recipe.planner == 1 else super().plan
        return plan(population, world_size, epoch, first_step, refuse)


def rule_for(buckets: Buckets, capacity: Capacity, sync: str, remainder: str) -> Rule:
    if isinstance(buckets, LengthBuckets) and overrides(buckets, LengthBuckets, "assign"):
        return _AssignedLengthRule(buckets, capacity, sync, remainder)
    if isinstance(buckets, AspectBuckets) and buckets.pick == "all":
        return EveryTierRule(buckets, capacity, sync, remainder)
    if isinstance(buckets, LengthBuckets):
        return LengthRule(buckets, capacity, sync, remainder)
    return ShapeRule(buckets, capacity, sync, remainder)
