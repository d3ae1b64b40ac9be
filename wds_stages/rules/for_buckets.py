"""The one place that tells which rule serves which buckets."""

from __future__ import annotations

from ..core.cost import Capacity
from .buckets.assign import Buckets
from .buckets.length import LengthBuckets
from .lengths import LengthRule
from .rule import Rule
from .shapes import ShapeRule


def rule_for(buckets: Buckets, capacity: Capacity, sync: str, remainder: str) -> Rule:
    if isinstance(buckets, LengthBuckets):
        return LengthRule(buckets, capacity, sync, remainder)
    return ShapeRule(buckets, capacity, sync, remainder)
