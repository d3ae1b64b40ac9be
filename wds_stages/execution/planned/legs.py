"""The plan for the rest of an epoch, found by making again the plans of the legs before."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

from ...plans.epoch import EpochPlan
from ...plans.population import Population
from ...plans.stream import RunPlan
from ...rules.planner import NothingLeftError, Plan, Refuse, first_step, plan_buckets, plan_schedule
from ...rules.rule import BucketRule, Rule, ScheduleRule
from ...rules.settings import settings_of, with_settings
from .position import Leg, Position


@dataclass
class Resumed:
    position: Position  # complete: it has its first step, and its last leg is the current one
    plan: Plan | None  # None when the rest of the epoch is dropped
    start: int  # the plan's next step
    done: int  # steps of this epoch already taken


def resume(
    position: Position, population: Population, rule: Rule, world_size: int, steps: int | None, refuse: Refuse
) -> Resumed:
    """`steps` is the length of a continuous schedule's epoch."""
    current, legs = Leg(world_size, settings_of(rule)), [leg for leg in position.legs if leg.steps]
    if legs and (legs[-1].world_size, legs[-1].settings) == (world_size, current.settings):
        current = legs.pop()
    try:
        rules = [with_settings(rule, leg.settings) for leg in legs]
    except ValueError as error:
        raise _refusal(str(error)) from None
    if isinstance(rule, ScheduleRule) and rule.continuous:
        return _resume_run(position, population, [*rules, rule], [*legs, current], rule.run_length(steps))
    first, done = position.first_step, 0
    if first is None:
        first = first_step(population, rule, world_size, position.epoch) if isinstance(rule, ScheduleRule) else 0

    def plan_leg(leg: Leg, rule: Rule) -> EpochPlan:
        if isinstance(rule, BucketRule):
            return plan_buckets(population, rule, leg.world_size, position.epoch, refuse)
        return plan_schedule(population, rule, leg.world_size, position.epoch, first + done)

    for leg, earlier in zip(legs, rules):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about settings that are no longer in use
            plan = plan_leg(leg, earlier)
        _check(leg, plan, len(plan))
        population, done = population.without(plan.seen(leg.steps)), done + leg.steps
    try:
        plan = plan_leg(current, rule)
    except NothingLeftError:
        if not legs:
            raise
        return Resumed(Position(position.epoch, first, (*legs, current)), None, 0, done)
    current = _check(current, plan, len(plan))
    return Resumed(Position(position.epoch, first, (*legs, current)), plan, current.steps, done + current.steps)


def _resume_run(position: Position, population: Population, rules: list[Rule], legs: list[Leg], steps: int) -> Resumed:
    if not position.steps:  # a jump to an epoch
        legs[-1] = replace(legs[-1], steps=position.epoch * steps)
    epoch, done = divmod(sum(leg.steps for leg in legs), steps)
    origin, shuffle, opening = 0, 0, population
    for at, (leg, rule) in enumerate(zip(legs, rules)):
        assert isinstance(rule, ScheduleRule)
        first, last = origin + leg.steps, at == len(legs) - 1
        stop = (epoch + 1) * steps if last else first
        plan = RunPlan(
            population, rule, leg.world_size, first=first, stop=stop, origin=origin, shuffle=shuffle, opening=opening
        )
        legs[at] = _check(leg, plan, leg.steps + 1)
        if not last:
            origin, (shuffle, opening) = first, plan.rest()
    return Resumed(Position(epoch, epoch * steps, tuple(legs)), plan, 0, done)


def _check(leg: Leg, plan: Plan, length: int) -> Leg:
    checksum = plan.checksum()
    if leg.plan not in (None, checksum) or leg.steps >= length:
        raise _refusal("its plan comes out differently now; the cost, the sizes or NumPy's generators have changed")
    return replace(leg, plan=checksum)


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"the loader state cannot be resumed within its epoch: {cause}. Restore the earlier settings, or start "
        "the next epoch with set_epoch"
    )
