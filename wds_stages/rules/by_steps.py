"""The rule for a schedule that runs over the ends of the data without a break."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.step import Step
from ..plans.by_stream import StreamCourse
from ..plans.course import Blocks, Course, Refuse
from ..plans.plan import Plan
from ..plans.population import Population
from .by_epochs import EpochScheduleRule
from .grouping import Grouping, StreamPlace
from .rule import Rule


@dataclass(frozen=True)
class StepScheduleRule(EpochScheduleRule):
    """It reads one shuffle after another. Every batch is full, and an epoch is a number of steps."""

    def choices(self, planner: int) -> Sequence[Step] | None:
        return None

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        raise ValueError("a multigrid run has no epochs to report on; read its steps with schedule.at(step)")

    def course(self, blocks: Blocks, world_size: int, epoch_steps: int | None) -> Course:
        return StreamCourse(blocks, self, world_size, self.epoch_steps(epoch_steps))

    def epoch_steps(self, asked: int | None) -> int:
        steps = asked or getattr(self.schedule, "total_steps", None)
        if steps is None:
            raise ValueError("this schedule has no total_steps, so give it one, or pass steps= to ws.WebLoader")
        return steps

    def grouping(self, place: StreamPlace) -> Grouping:
        if not place.told:
            warnings.warn(
                "multigrid_batched starts at step 0 on every pass, since only ws.WebLoader can tell it the step",
                stacklevel=4,
            )
        return super().grouping(place)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"kind": f"{type(self.schedule).__name__} without breaks"}

    def evaluation(self) -> Rule:
        raise ValueError("multigrid_batched has no end, so it cannot evaluate; use multiscale_batched")
