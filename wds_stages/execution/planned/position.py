"""Where a loader stands, and the plain form in which that is saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...core.checks import MOST_RANKS, whole

FORMAT = "wds-stages loader state"
VERSION = 1


@dataclass(frozen=True)
class Leg:
    """Steps taken with one world size and one set of settings. `plan` is the checksum of their plan."""

    world_size: int
    settings: dict[str, Any]
    steps: int = 0
    plan: int | None = None


@dataclass(frozen=True)
class Position:
    """`first_step` is the global step at which the epoch began; None if it follows from the epoch.

    The legs are this epoch's, or for a continuous schedule the whole run's.
    """

    epoch: int = 0
    first_step: int | None = None
    legs: tuple[Leg, ...] = ()

    @property
    def steps(self) -> int:
        return sum(leg.steps for leg in self.legs)

    @property
    def global_step(self) -> int:
        """Of a streamed loader's next batch. A planned one's is in `Prepared`."""
        return (self.first_step or 0) + self.steps

    def after(self, steps: int) -> Position:
        last = self.legs[-1]
        return replace(self, legs=(*self.legs[:-1], replace(last, steps=last.steps + steps)))

    def plain(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "first_step": self.first_step, "legs": [dict(vars(leg)) for leg in self.legs]}

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> Position:
        legs = tuple(
            Leg(
                whole("world_size", leg["world_size"], 1, MOST_RANKS),
                dict(leg["settings"]),
                whole("steps", leg["steps"], 0),
                leg["plan"],
            )
            for leg in plain["legs"]
        )
        first = plain["first_step"]
        return cls(whole("epoch", plain["epoch"], 0), None if first is None else whole("first_step", first, 0), legs)


def write_state(position: Position, data: Mapping[str, Any]) -> dict[str, Any]:
    taken = replace(position, legs=tuple(leg for leg in position.legs if leg.steps))
    return {"format": FORMAT, "version": VERSION, **taken.plain(), "steps": taken.steps, "data": dict(data)}


def read_state(state: Any) -> tuple[Position, dict[str, Any]]:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError("this is not a loader's state; pass what ws.WebLoader.state_dict() returned")
    if state.get("version") != VERSION:
        raise ValueError(f"the loader state has version {state.get('version')!r}, not {VERSION}; upgrade wds-stages")
    try:
        position = Position.parse(state)
        if position.steps != state["steps"]:
            raise ValueError("its legs do not add up to its steps")
        return position, dict(state["data"])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the loader state is damaged ({error!r}); use another checkpoint") from None
