"""How releases 0.1 and 0.2 packed rows and dropped a remainder, in which their states finish their epochs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.shape import Array
from ..plans.packing import Pattern
from ..plans.packing_epoch import RowSettings
from ..rules.lengths import LengthRule
from ..rules.packs import PackRule
from ..rules.pooled import PooledRule
from ..rules.rule import Rule
from ..rules.shapes import EveryTierRule, ShapeRule


def rule_of(rule: Rule) -> Rule:
    kind = _OLD.get(type(rule))
    return kind(**vars(rule)) if kind else rule


class _RowSettings(RowSettings):
    def _may_save(self, patterns: list[Pattern], total: Any) -> bool:
        """It never tried best fit."""
        return False

    def kept(self, rows: Array, count: int, rng: np.random.Generator | None) -> Array:
        return super().kept(rows, count, rng) if rng else rows[:count]


class _PackRule(PackRule):
    @property
    def _settings(self) -> RowSettings:
        return _RowSettings(**vars(super()._settings))


class _DropsLeftovers(PooledRule):
    """It dropped only from the batches that filled no step of their own pool."""

    def _kept(self, counts: Array, sizes: Array, world_size: int, rng: np.random.Generator) -> Array:
        return counts


class _LengthRule(_DropsLeftovers, LengthRule):
    _drops_from_all = False


class OldShapeRule(_DropsLeftovers, ShapeRule):
    pass


class _EveryTierRule(_DropsLeftovers, EveryTierRule):
    pass


_OLD: dict[type[Rule], type[Rule]] = {
    PackRule: _PackRule,
    LengthRule: _LengthRule,
    ShapeRule: OldShapeRule,
    EveryTierRule: _EveryTierRule,
}
