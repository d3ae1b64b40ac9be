"""The course that plans each block by itself."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from .course import Blocks, Refuse, Settable, Stretch, block_order, checked, legs_and_rules
from .plan import NothingLeftError, Plan
from .population import Population
from .position import Leg, Position
from .share import Share


class Planner(Settable, Protocol):
    """A rule, as this layer sees it."""

    def items(self, population: Population) -> Population: ...

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan: ...

    def first_step(self, blocks: Blocks, world_size: int, epoch: int) -> int | None: ...


@dataclass(frozen=True)
class BlockCourse:
    """To resume, it makes the plans of the block's earlier legs again, and plans what they did not take.

    A block of 10 samples, left after 2 steps of 1 sample on 2 ranks, goes on with a plan for the other 6.
    """

    blocks: Blocks
    rule: Planner
    world_size: int

    def stretch(self, position: Position, rank: int) -> tuple[Stretch, Share | None]:
        epoch, order = position.epoch, block_order(self.blocks, position.epoch)
        block = int(order[position.block])
        counted = self.rule.first_step(self.blocks, self.world_size, epoch if position.first_step is None else 0)
        first = counted if counted is None or position.first_step is None else position.first_step
        legs, rules, resized = legs_and_rules(position, self.rule, self.world_size)
        population, done = self.rule.items(self.blocks.population(block, epoch)), position.before
        refuse = self.blocks.refuser(block)
        for leg, rule in zip(legs[:-1], rules):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about settings that are no longer in use
                earlier = rule.plan(population, leg.world_size, epoch, (first or 0) + done, refuse)
            checked(leg, earlier.checksum(), leg.steps < len(earlier))
            population, done = population.without(earlier.seen(leg.steps)), done + leg.steps
            del earlier  # or two plans would be in memory at once
        counts = self.blocks.steps(self.world_size) if len(order) > 1 else [0]
        share, planned, dropped, start = None, 0, 0, legs[-1].steps
        try:
            if len(population):
                plan = self.rule.plan(population, self.world_size, epoch, (first or 0) + done, refuse)
                legs[-1] = checked(legs[-1], plan.checksum(), start < len(plan))
                share, planned, dropped = plan.share(rank, start), len(plan), plan.dropped
        except NothingLeftError as error:
            if not (done or any(counts) or (self.blocks.may_be_empty and not error.dropped)):
                if len(order) > 1 and error.dropped:
                    raise ValueError(f"in each of {len(order)} blocks, {error}, or raise block_size") from None
                raise
            dropped = error.dropped
        if share is None:
            checked(legs[-1], 0, not start)
        if len(order) > 1 and len(legs) == 1 and planned != counts[block]:
            raise self.blocks.miscounted()
        later, stop = sum(counts[other] for other in order[position.block + 1 :]), done + planned
        here = replace(position, first_step=first, legs=tuple(legs), recipe=self.blocks.recipe)
        following = replace(here, legs=(self._leg(0),), block=position.block + 1, before=stop)
        return Stretch(
            here,
            done + start,
            planned - start,
            later,
            following if following.block < len(order) else None,
            Position(epoch + 1, None if first is None else first + stop + later),
            resized=resized,
            idle_last=share is not None and not later and not share.real[share.bounds[-2]],
            dropped=dropped,
            skipped=self.blocks.skipped(block),
        ), share

    def seek(self, start: Position, steps: int) -> Position:
        order, block, before = block_order(self.blocks, start.epoch), 0, 0
        if len(order) > 1:
            ends = np.cumsum([0, *np.take(self.blocks.steps(self.world_size), order)])
            block = int(ends.searchsorted(steps, "right")) - 1
            before = int(ends[block])
        return replace(start, legs=(self._leg(steps - before),), recipe=self.blocks.recipe, block=block, before=before)

    def _leg(self, steps: int) -> Leg:
        return Leg(self.world_size, self.rule.settings(), steps)
