"""The part of a stage that decides its batches, with nothing about how samples are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ..core.checks import one_of, whole
from ..core.cost import Capacity
from ..core.errors import Handler
from ..core.shape import Shape, as_shape
from ..core.step import Step
from .buckets.assign import Buckets, measures
from .buckets.length import LengthBuckets
from .schedules.schedule import Schedule

REMAINDERS = ("partial", "pad", "drop")


@dataclass(frozen=True)
class BucketRule:
    """Each sample's size chooses its batch."""

    buckets: Buckets
    capacity: Capacity
    sync: str = "cost"
    remainder: str = "partial"

    def __post_init__(self) -> None:
        one_of("sync", self.sync, ("cost", "shape"))
        one_of("remainder", self.remainder, REMAINDERS)
        if not hasattr(self.buckets, "assign"):
            raise TypeError(
                f"buckets must be AspectBuckets, LengthBuckets, VideoBuckets or an object with .assign and "
                f".shapes, not {self.buckets!r}; a schedule goes to multiscale_batched or multigrid_batched"
            )
        shapes = [Shape(*shape) for shape in getattr(self.buckets, "shapes", ())]
        too_dear = [shape for shape in shapes if not self.capacity.count(shape)]
        if isinstance(self.buckets, LengthBuckets):
            if not shapes and isinstance(self.capacity.batch_size, dict):
                raise ValueError("batch_size by shape needs LengthBuckets(boundaries); or pass budget")
            return
        # Clips may all be too short to reach the dearest shapes, so those fail by sample instead.
        stills = measures(self.buckets) == "picture" and all(shape.length == 1 for shape in shapes)
        if too_dear and (stills or too_dear == shapes):
            raise ValueError(f"a bucket {self.capacity.over_budget(too_dear[0])}, which counts pixels")


@dataclass(frozen=True)
class ScheduleRule:
    """The step chooses the batch. A `continuous` schedule runs over the ends of epochs without a break."""

    schedule: Schedule
    seed: int = 0
    remainder: str = "partial"
    continuous: bool = False

    def __post_init__(self) -> None:
        one_of("remainder", self.remainder, REMAINDERS)
        if not hasattr(self.schedule, "at"):
            raise TypeError(
                f"schedule must be MultiScale, Multigrid or an object with .at(step, seed), "
                f"not {self.schedule!r}; buckets go to bucket_batched"
            )

    def step(self, step: int) -> Step:
        """What the schedule asks of this step, checked, since users write schedules too."""
        asked = self.schedule.at(step, self.seed)
        if type(asked) is Step and type(asked.shape) is Shape and asked.batch_size > 0:
            return asked
        return Step(
            as_shape(f"the shape of step {step}", asked.shape),
            whole(f"the batch size of step {step}", asked.batch_size),
            getattr(asked, "lr_scale", 1.0),
            getattr(asked, "batch_multiple", 1),
        )

    def run_length(self, steps: int | None) -> int:
        """The steps in an epoch of a continuous schedule."""
        steps = steps or getattr(self.schedule, "total_steps", None)
        if steps is None:
            raise ValueError("this schedule has no total_steps, so give it one, or pass steps= to ws.WebLoader")
        return steps


Rule: TypeAlias = BucketRule | ScheduleRule


class HasRule(Protocol):
    """A stage, as this layer sees it."""

    @property
    def rule(self) -> Rule: ...

    @property
    def handler(self) -> Handler: ...


def rule_of(stage: HasRule) -> Rule:
    if not hasattr(stage, "rule"):
        raise TypeError(f"stage must come from bucket_batched, multiscale_batched or multigrid_batched: {stage!r}")
    return stage.rule
