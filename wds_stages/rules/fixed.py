"""The rule for batches of one size, whatever their samples' sizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..core.checks import MOST_IN_BATCH, whole
from ..core.shape import Shape
from ..core.step import Step
from .by_epochs import EpochScheduleRule
from .schedules.multiscale import MultiScale


@dataclass(frozen=True)
class FixedRule(EpochScheduleRule):
    """A schedule with one choice, whose batches need no number."""

    @classmethod
    def of(cls, batch_size: int, remainder: str = "partial") -> FixedRule:
        step = Step(Shape(), whole("batch_size", batch_size, 1, MOST_IN_BATCH))
        return cls(MultiScale.of([step], step), 0, remainder)

    def labels(self, step: int, lr_scale: float) -> dict[str, Any]:
        return {}
