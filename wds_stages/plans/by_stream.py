"""The course whose steps run over the ends of blocks, and if it is endless, of epochs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from ..core.shape import Array
from .course import Blocks, Settable, Stretch, as_it_was, checked, legs_and_rules
from .pace import Pace
from .plan import all_dropped
from .population import Population
from .position import Position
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


class _LastLeg(NamedTuple):
    here: Position  # complete
    done: int  # the epoch's steps
    stream: Stream
    pace: Pace
    place: int  # that the stream has reached
    end: int | None  # the place at which the epoch ends, unless it is a number of steps
    last: int  # the leg's steps at the epoch's end


@dataclass(frozen=True)
class StreamCourse:
    """An epoch is one pass, which may end in a short step; or with `epoch_steps`, so many steps of an endless run."""

    blocks: Blocks
    rule: Pacer
    world_size: int
    epoch_steps: int | None = None
    _streams: dict[tuple[int, ...], Stream] = field(default_factory=dict)  # of the last position, by their legs

    def _last_leg(self, position: Position) -> _LastLeg:
        legs, rules, _ = legs_and_rules(position, self.rule, self.world_size)
        total = int(self.blocks.counts(position.epoch).sum())
        if self.epoch_steps is None:
            epoch, done, first = position.epoch, position.steps, position.first_step
            first = (self.rule.first_step(self.blocks, self.world_size, epoch) or 0) if first is None else first
            origin, place, end = first, epoch * total, (epoch + 1) * total
        else:
            if not position.steps:  # a jump to an epoch
                legs[-1] = replace(legs[-1], steps=position.epoch * self.epoch_steps)
            epoch, done = divmod(sum(leg.steps for leg in legs), self.epoch_steps)
            first, origin, place, end = epoch * self.epoch_steps, 0, 0, None
        earlier, key, held = None, (total,), dict(self._streams)
        self._streams.clear()
        for at, (leg, rule) in enumerate(zip(legs, rules)):
            left, key = 0 if end is None else end - place, (*key, leg.world_size, place)  # type: ignore[assignment]
            pace = rule.pace(self.blocks, epoch, origin, left // leg.world_size)
            stream = held.get(key) or Stream(self.blocks, leg.world_size, place, total, earlier)
            earlier = self._streams[key] = stream
            length = leg.steps + 1 if end is None else pass_steps(pace, left, leg.world_size, rule.remainder)
            legs[at] = checked(leg, stream.checksum(), leg.steps < max(1, length))
            origin, place = origin + leg.steps, place + pace.taken(leg.steps) * leg.world_size
        here = replace(position, epoch=epoch, first_step=first, legs=tuple(legs), recipe=self.blocks.recipe)
        last = length if self.epoch_steps is None else legs[-1].steps + self.epoch_steps - done
        return _LastLeg(here, done, stream, pace, place, end, last)

    def stretch(self, position: Position, rank: int) -> tuple[Stretch, Share | None]:
        legs, _, resized = legs_and_rules(position, self.rule, self.world_size)
        if not self.blocks.counts(position.epoch).any():  # only a source that may be empty gets this far
            here = replace(position, legs=tuple(legs), recipe=self.blocks.recipe)
            return Stretch(here, 0, 0, 0, None, position.start_of(position.epoch + 1, position.first_step)), None
        here, done, stream, pace, place, end, last = self._last_leg(position)
        start, ranks = here.legs[-1].steps, self.world_size
        if not (done or last):
            raise all_dropped(stream.total, ranks)
        # The stretch holds the steps that end in the same piece as its first.
        reached = stream.begin + pace.taken(start + 1) * ranks - 1
        reached = max(reached, place + _LEAST_STRETCH) if self.blocks.recipe.blocks == 1 else reached
        piece = stream.piece(reached if end is None else min(reached, end - 1))
        stop = last if piece.stop == end else pace.within((piece.stop - stream.begin) // ranks, last)
        share, over = None, 0 if end is None else end - stream.begin - pace.taken(last) * ranks
        if stop > start:
            forms, form = pace.forms(start, stop)
            share = stream.share(rank, pace.taken(start), forms, form, end, self.rule.remainder == "pad")
        after = here.start_of(here.epoch + 1, (here.first_step or 0) + done + last - start)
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

    def seek(self, position: Position, step: int) -> Position:
        legs = legs_and_rules(position, self.rule, self.world_size)[0]
        before = position.epoch * (self.epoch_steps or 0)
        return replace(position, legs=tuple(legs), recipe=self.blocks.recipe).at(before + step)

    def batches(self, position: Position) -> list[Array]:
        course, step = self._as_run(position), position.legs[-1].steps
        _, _, stream, pace, _, end, _ = course._last_leg(position)
        form, pad = pace.forms(step, step + 1), course.rule.remainder == "pad"
        return [stream.share(rank, pace.taken(step), *form, end, pad).indices for rank in range(course.world_size)]

    def rest(self, position: Position) -> Population:
        leg = self._as_run(position)._last_leg(position)
        return leg.stream.rest(leg.stream.piece(leg.place), leg.place)

    def _as_run(self, position: Position) -> StreamCourse:
        """On the ranks and under the settings of the position's own last leg."""
        last = position.legs[-1]
        return replace(self, rule=as_it_was(self.rule, last.settings), world_size=last.world_size)


def pass_steps(pace: Pace, samples: int, world_size: int, remainder: str) -> int:
    """The steps that so many samples take, a short last one included unless it is dropped."""
    full = pace.within(samples // world_size)
    return full + (remainder != "drop" and pace.taken(full) * world_size < samples)
