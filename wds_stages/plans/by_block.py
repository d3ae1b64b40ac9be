"""The course that plans each block by itself."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from ..core.shape import Array
from .course import Blocks, Refuse, Settable, Stretch, as_it_was, block_order, checked, legs_and_rules
from .laps import in_turn
from .plan import NothingLeftError, Plan
from .population import Population
from .position import Leg, Position
from .share import Share


class Planner(Settable, Protocol):
    """A rule, as this layer sees it."""

    def items(self, population: Population) -> Population: ...

    def lengthened(
        self, spare: int, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse
    ) -> Plan: ...

    def first_step(self, blocks: Blocks, world_size: int, epoch: int) -> int | None: ...


class _Planned(NamedTuple):
    """The last leg of a block."""

    legs: list[Leg]  # all of them, with their checksums
    first_step: int | None  # of the epoch
    done: int  # the epoch's steps before this leg
    population: Population  # what the earlier legs left
    plan: Plan | None
    dropped: int


@dataclass
class BlockCourse:
    """To resume, it makes the plans of the block's earlier legs again, and plans what they did not take.

    A block of 10 samples, left after 2 steps of 1 sample on 2 ranks, goes on with a plan for the other 6.
    """

    blocks: Blocks
    rule: Planner
    world_size: int
    _held: tuple[Position, _Planned] | None = None

    def stretch(self, position: Position, rank: int) -> tuple[Stretch, Share | None]:
        epoch, order = position.epoch, block_order(self.blocks, position.epoch)
        legs, first, done, _, plan, dropped = self._planned(position)
        start, planned = legs[-1].steps, 0 if plan is None else len(plan)
        share = None if plan is None else plan.share(rank, start)
        later, stop = sum(self._steps(epoch)[position.block + 1 :]), done + planned
        here = replace(position, first_step=first, legs=tuple(legs), recipe=self.blocks.recipe)
        following = replace(here, legs=(self._leg(0),), block=position.block + 1, before=stop)
        return Stretch(
            here,
            done + start,
            planned - start,
            later,
            following if following.block < len(order) else None,
            position.start_of(epoch + 1, None if first is None else first + stop + later),
            resized=legs_and_rules(position, self.rule, self.world_size)[2],
            idle_last=share is not None and not later and not share.real[share.bounds[-2]],
            dropped=dropped,
            skipped=self.blocks.skipped(int(order[position.block])),
        ), share

    def seek(self, position: Position, step: int) -> Position:
        legs = legs_and_rules(position, self.rule, self.world_size)[0]
        position = replace(position, legs=tuple(legs), recipe=self.blocks.recipe)
        if self.blocks.recipe.blocks == 1 or (position.before <= step <= position.steps and len(legs) > 1):
            return position.at(step)
        steps = self._steps(position.epoch)
        if len(legs) > 1 and step >= position.before:
            planned = self._planned(position)
            steps[position.block] = planned.done - position.before + (0 if planned.plan is None else len(planned.plan))
        starts = np.cumsum([0, *steps])
        if step < position.before != starts[position.block]:
            raise ValueError(
                f"step {step} lies in a finished block that had other ranks or settings; resume with those"
            )
        starts += position.before - starts[position.block]
        if (block := int(starts.searchsorted(step, "right")) - 1) != position.block:
            position = replace(position, legs=(self._leg(0),), block=block, before=int(starts[block]))
        return position.at(step)

    def batches(self, position: Position) -> list[Array]:
        plan, step = self._as_run(position).plan, position.legs[-1].steps
        assert plan is not None
        return [plan.batch(step, rank).indices for rank in range(plan.world_size)]

    def rest(self, position: Position) -> Population:
        *_, population, plan, _ = self._as_run(position)
        return population if plan is None else population.without(plan.seen(position.legs[-1].steps))

    def _as_run(self, position: Position) -> _Planned:
        """On the ranks and under the settings of the position's own last leg."""
        last = position.legs[-1]
        key = replace(position, legs=(*position.legs[:-1], replace(last, steps=0, plan=None, spare=0)))
        if self._held is None or self._held[0] != key:
            course, self._held = BlockCourse(self.blocks, as_it_was(self.rule, last.settings), last.world_size), None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the run itself has warned
                self._held = key, course._planned(position, as_run=True)
        return self._held[1]

    def _planned(self, position: Position, *, as_run: bool = False) -> _Planned:
        """With `as_run`, the rule may have other settings than the blocks' counts were made for."""
        epoch, several = position.epoch, self.blocks.recipe.blocks > 1
        block = int(block_order(self.blocks, epoch)[position.block])
        counted = self.rule.first_step(self.blocks, self.world_size, epoch if position.first_step is None else 0)
        first = counted if counted is None or position.first_step is None else position.first_step
        legs, rules, _ = legs_and_rules(position, self.rule, self.world_size)
        if len(legs) == 1 and legs[0].plan is None:
            legs[0] = replace(legs[0], spare=self.blocks.spare(self.world_size, epoch)[block])
        population, done = self.rule.items(self.blocks.population(block, epoch)).unspent(), position.before
        refuse = self.blocks.refuser(block)

        def plan_of(leg: Leg, rule: Planner) -> Plan:
            plan = rule.lengthened(leg.spare, population, leg.world_size, epoch, (first or 0) + done, refuse)
            return in_turn(plan) if len(plan) else plan

        for leg, rule in zip(legs[:-1], rules):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about settings that are no longer in use
                earlier = plan_of(leg, rule)
            checked(leg, earlier.checksum(), leg.steps < len(earlier))
            population, done = population.without(earlier.seen(leg.steps)), done + leg.steps
            del earlier  # or two plans would be in memory at once
        counts = self.blocks.steps(self.world_size, epoch) if several else [0]
        plan, dropped, last = None, 0, legs[-1]
        try:
            if len(population):
                made = plan_of(last, self.rule)
                plan, dropped = made if len(made) else None, made.dropped  # its only step may have been spare
            if plan is not None:
                legs[-1] = checked(last, plan.checksum(), last.steps < len(plan))
        except NothingLeftError as error:
            if not (done or any(counts) or (self.blocks.may_be_empty and not error.dropped)):
                if several and error.dropped:
                    raise ValueError(f"in each of {len(counts)} blocks, {error}, or raise block_size") from None
                raise
            dropped = error.dropped
        if plan is None:
            checked(last, 0, not last.steps)
        if (
            several
            and len(legs) == 1
            and not as_run
            and (0 if plan is None else len(plan)) != counts[block] + last.spare
        ):
            raise self.blocks.miscounted(epoch)
        return _Planned(legs, first, done, population, plan, dropped)

    def _steps(self, epoch: int) -> list[int]:
        """Of the blocks, in the epoch's order. A lone one is not counted."""
        if self.blocks.recipe.blocks == 1:
            return [0]
        steps = np.add(self.blocks.steps(self.world_size, epoch), self.blocks.spare(self.world_size, epoch))
        listed: list[int] = steps[block_order(self.blocks, epoch)].tolist()
        return listed

    def _leg(self, steps: int) -> Leg:
        return Leg(self.world_size, self.rule.settings(), steps)
