"""The rules in which the step, and not the samples, decides a batch's shape and size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ..core.checks import MOST_IN_BATCH, one_of, whole
from ..core.seeds import generator
from ..core.shape import Array, Shape, Sizes, Step, as_shape
from ..plans.by_stream import StreamCourse, pass_steps
from ..plans.course import Blocks, Course, Refuse
from ..plans.layout import Layout, evenly
from ..plans.pace import Pace, Rounds, Walk
from ..plans.plan import Plan
from ..plans.population import Population
from .grouping import Grouping, Ready, StreamPlace
from .overrides import redefined
from .rule import REMAINDERS, Rule
from .schedules.multiscale import MultiScale
from .schedules.schedule import Schedule


@dataclass(frozen=True)
class EpochScheduleRule(Rule):
    """The step chooses the batch."""

    schedule: Schedule
    seed: int = 0
    remainder: str = "partial"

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

    @property
    def choices(self) -> Sequence[Step] | None:
        """The steps that the schedule takes equally often and in any order, if that is all it does."""
        return None if redefined(self.schedule, "at", beside="choices") else getattr(self.schedule, "choices", None)

    @property
    def same_length(self) -> bool:
        return self.choices is not None

    def strata(self, sizes: Sizes) -> Array:
        return np.zeros(len(sizes), np.int8)

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        """Whole steps while the samples last, and then a short one that the ranks share evenly."""
        count, choices = len(population), self.choices
        pace = Walk(self.step, first_step) if choices is None else Rounds(choices, count // world_size, None)
        full, steps = pace.within(count // world_size), pass_steps(pace, count, world_size, self.remainder)
        forms, form = pace.forms(0, steps)  # steps
        rng = population.generator("plan", epoch)
        if rng and choices is not None:
            rng.shuffle(form[:full])
        counts = np.array([each.batch_size for each in forms], np.int32)[form, None].repeat(world_size, 1)
        if steps > full:
            counts[-1] = evenly(count - pace.taken(full) * world_size, world_size)
        layout = Layout(np.broadcast_to(np.int32(0), counts.shape), counts)
        form = np.broadcast_to(form[:, None], counts.shape)
        return Plan.fill(population, None, layout, forms, pad=self.remainder == "pad", epoch=epoch, rng=rng, form=form)

    def course(self, blocks: Blocks, world_size: int, epoch_steps: int | None) -> Course:
        """Steps run over the ends of blocks, so that only the epoch's last is short."""
        if blocks.recipe.blocks == 1:
            return super().course(blocks, world_size, None)
        return StreamCourse(blocks, self, world_size)

    def pace(self, blocks: Blocks, epoch: int, first_step: int, samples: int) -> Pace:
        choices = self.choices
        if choices is None:
            return Walk(self.step, first_step)
        return Rounds(choices, samples, generator("rounds", blocks.seed, epoch) if blocks.shuffle else None)

    def first_step(self, blocks: Blocks, world_size: int, epoch: int) -> int:
        def length(of: int, first: int) -> int:
            count = int(blocks.counts(min(of, blocks.steady_from)).sum())
            return pass_steps(self.pace(blocks, 0, first, count // world_size), count, world_size, self.remainder)

        first = 0
        for earlier in range(epoch):
            if self.choices is not None and earlier >= blocks.steady_from:
                return first + (epoch - earlier) * length(earlier, 0)
            first += length(earlier, first)
        return first

    def labels(self, step: int, lr_scale: float) -> dict[str, Any]:
        return {"__step__": step, "__lr_scale__": float(lr_scale)}

    def tally_key(self) -> Any:
        return ["count"]

    def grouping(self, place: StreamPlace) -> Grouping:
        return _NextStep(self, place)

    def mean_batch(self, sizes: Sizes | None) -> Fraction:
        if (choices := self.choices) is None:
            raise ValueError(
                f"the length of a {type(self.schedule).__name__} is in steps, not epochs; pass steps= to ws.WebLoader"
            )
        return Fraction(sum(choice.batch_size for choice in choices), len(choices))

    def settings(self) -> dict[str, Any]:
        own = self.schedule.settings() if self._settable else {}  # type: ignore[attr-defined]
        return {"kind": type(self.schedule).__name__, "stage_seed": int(self.seed), "remainder": self.remainder, **own}

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        schedule = self.schedule.from_settings(settings) if self._settable else self.schedule  # type: ignore[attr-defined]
        return replace(self, schedule=schedule, seed=settings["stage_seed"], remainder=settings["remainder"])

    def evaluation(self) -> Rule:
        schedule = self.schedule.evaluation() if hasattr(self.schedule, "evaluation") else self.schedule
        return Rule.evaluation(replace(self, schedule=schedule))

    def advice(self, report: Any) -> list[str]:
        return [f"batches are {report.empty:.0%} empty; use fewer ranks or a smaller batch"] * (report.empty > 0.15)

    @property
    def _settable(self) -> bool:
        """A subclass may do more than the settings that it inherits can say."""
        return "from_settings" in vars(type(self.schedule))


class _NextStep(Grouping):
    """A worker's next step, and the samples gathered for it."""

    keeps_step = True

    def __init__(self, rule: EpochScheduleRule, place: StreamPlace) -> None:
        self._rule, self._step, self._workers = rule, place.first_step, place.workers
        self._items: list[Any] = []

    def add(self, item: Any, size: Shape, weight: int) -> None:
        if not self._items:
            self._asked = self._rule.step(self._step)
        self._items.append(item)

    def due(self) -> Iterator[Ready]:
        return self.flush() if len(self._items) == self._asked.batch_size else iter(())

    def flush(self) -> Iterator[Ready]:
        if self._items:
            items, self._items, asked = self._items, [], self._asked
            yield Ready(items, asked.shape, asked.batch_size, labels=self._rule.labels(self._step, asked.lr_scale))

    def owed(self) -> int:
        return 0  # samples leave in the order in which they came

    def emitted(self) -> None:
        self._step += self._workers


@dataclass(frozen=True)
class StepScheduleRule(EpochScheduleRule):
    """It reads one shuffle after another. Every batch is full, and an epoch is a number of steps."""

    @property
    def choices(self) -> Sequence[Step] | None:
        return None

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        raise ValueError("a multigrid run has no epochs to report on; read its steps with schedule.at(step)")

    def course(self, blocks: Blocks, world_size: int, epoch_steps: int | None) -> Course:
        if blocks.steady_from:
            raise ValueError("a phase is an epoch, and multigrid_batched runs over their ends; give the mix one phase")
        return StreamCourse(blocks, self, world_size, self.epoch_steps(epoch_steps))

    def epoch_steps(self, asked: int | None) -> int:
        steps = asked or getattr(self.schedule, "total_steps", None)
        if steps is None:
            raise ValueError("this schedule has no total_steps, so give it one, or pass steps= to ws.WebLoader")
        return steps

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"kind": f"{type(self.schedule).__name__} without breaks"}

    def evaluation(self) -> Rule:
        raise ValueError("multigrid_batched has no end, so it cannot evaluate; use multiscale_batched")


@dataclass(frozen=True)
class FixedRule(EpochScheduleRule):
    """A schedule with one choice, whose batches need no number."""

    @classmethod
    def of(cls, batch_size: int, remainder: str = "partial") -> FixedRule:
        step = Step(Shape(), whole("batch_size", batch_size, 1, MOST_IN_BATCH))
        return cls(MultiScale.of([step], step), 0, remainder)

    def labels(self, step: int, lr_scale: float) -> dict[str, Any]:
        return {}
