"""The course whose steps run over the ends of blocks, and if it is endless, of epochs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

from .course import Blocks, Settable, Stretch, checked, legs_and_rules
from .pace import Pace
from .plan import all_dropped
from .position import Leg, Position
from .share import Share
from .stream import Stream

# A small dataset's passes are planned many at a time, up to about this many samples.
_LEAST_STRETCH = 1 << 20


class Pacer(Settable, Protocol):
    """A rule whose batches follow from the step, as this layer sees it."""

    @property
    def remainder(self) -> str: ...

    def pace(self, blocks: Blocks, epoch: int, first_step: int, samples: int) -> Pace:
        """For a leg that begins at this global step, with so many samples left for each rank."""

    def first_step(self, blocks: Blocks, world_size: int, epoch: int) -> int | None: ...


@dataclass(frozen=True)
class StreamCourse:
    """An epoch is one pass, which may end in a short step; or with `epoch_steps`, so many steps of an endless run."""

    blocks: Blocks
    rule: Pacer
    world_size: int
    epoch_steps: int | None = None

    def stretch(self, position: Position, rank: int) -> tuple[Stretch, Share | None]:
        legs, rules, resized = legs_and_rules(position, self.rule, self.world_size)
        total, ranks = int(self.blocks.counts().sum()), self.world_size
        if not total:  # only a source that may be empty gets this far
            here = replace(position, legs=tuple(legs), recipe=self.blocks.recipe)
            return Stretch(here, 0, 0, 0, None, Position(position.epoch + 1, position.first_step)), None
        if self.epoch_steps is None:
            epoch, done, first = position.epoch, position.steps, position.first_step
            origin = first = (self.rule.first_step(self.blocks, ranks, epoch) or 0) if first is None else first
            place, end = epoch * total, (epoch + 1) * total
        else:
            if not position.steps:  # a jump to an epoch
                legs[-1] = replace(legs[-1], steps=position.epoch * self.epoch_steps)
            epoch, done = divmod(sum(leg.steps for leg in legs), self.epoch_steps)
            first, origin, place, end = epoch * self.epoch_steps, 0, 0, None
        earlier = None
        for at, (leg, rule) in enumerate(zip(legs, rules)):
            left = 0 if end is None else end - place
            pace = rule.pace(self.blocks, epoch, origin, left // leg.world_size)
            stream = earlier = Stream(self.blocks, leg.world_size, place, earlier)
            length = leg.steps + 1 if end is None else pass_steps(pace, left, leg.world_size, rule.remainder)
            legs[at] = checked(leg, stream.checksum(), leg.steps < max(1, length))
            origin, place = origin + leg.steps, place + pace.taken(leg.steps) * leg.world_size
        start, here = legs[-1].steps, Position(epoch, first, tuple(legs), self.blocks.recipe)
        last = length if self.epoch_steps is None else start + self.epoch_steps - done  # in the leg's steps
        if not (done or last):
            raise all_dropped(total, ranks)
        # The stretch holds the steps that end in the same piece as its first.
        reached = stream.begin + pace.taken(start + 1) * ranks - 1
        reached = max(reached, place + _LEAST_STRETCH) if self.blocks.recipe.blocks == 1 else reached
        piece = stream.piece(reached if end is None else min(reached, end - 1))
        stop = last if piece.stop == end else pace.within((piece.stop - stream.begin) // ranks, last)
        share, over = None, 0 if end is None else end - stream.begin - pace.taken(last) * ranks
        if stop > start:
            forms, form = pace.forms(start, stop)
            share = stream.share(rank, pace.taken(start), forms, form, end, self.rule.remainder == "pad")
        after = Position(epoch + 1, first + done + last - start)
        return Stretch(
            here,
            done,
            stop - start,
            last - stop,
            here.after(stop - start) if stop < last else None,
            after if end else replace(after, legs=here.after(last - start).legs, recipe=here.recipe),
            resized=resized,
            idle_last=over < 0 and stream.begin + pace.taken(last - 1) * ranks + rank >= (end or 0),
            dropped=max(0, over) if stop == last else 0,
            skipped=self.blocks.skipped(piece.block),
        ), share

    def seek(self, start: Position, steps: int) -> Position:
        before = start.epoch * (self.epoch_steps or 0)
        leg = Leg(self.world_size, self.rule.settings(), before + steps)
        return replace(start, legs=(leg,), recipe=self.blocks.recipe)


def pass_steps(pace: Pace, samples: int, world_size: int, remainder: str) -> int:
    """The steps that so many samples take, a short last one included unless it is dropped."""
    full = pace.within(samples // world_size)
    return full + (remainder != "drop" and pace.taken(full) * world_size < samples)
