"""The plain form in which a loader's place is saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..compat import planner_1
from ..plans.position import Position

FORMAT = "wds-stages loader state"
VERSION = 3


def epoch_of(state: Any) -> int | None:
    """The `epoch` of the loader that saved a state. None if it is not a loader's state."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        return None
    return int(state["short_epoch"][0] if "short_epoch" in state else state["epoch"])


class State(NamedTuple):
    """`data` must always agree with the loader's; `facts` only within an epoch. A mix has `places` for its parts."""

    position: Position
    data: dict[str, Any]
    facts: dict[str, Any]
    places: str | None = None
    version: int = VERSION

    def plain(self) -> dict[str, Any]:
        position = self.position
        # At the start of a block, a leg with no steps still tells the world size and the settings.
        legs = tuple(leg for leg in position.legs if leg.steps) or (position.legs if position.before else ())
        position = (
            replace(position, legs=legs) if position.steps else position.start_of(position.epoch, position.first_step)
        )
        facts = self.facts if position.steps else {}
        return {
            "format": FORMAT,
            "version": VERSION,
            **position.plain(),
            "steps": position.steps,
            "data": self.data,
            **({"facts": facts} if facts else {}),
            **({"places": self.places} if self.places else {}),
        }

    @classmethod
    def parse(cls, state: Any) -> State:
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError("this is not a loader's state; pass what ws.WebLoader.state_dict() returned")
        if state.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"the loader state has version {state.get('version')!r}, not {VERSION}; upgrade wds-stages"
            )
        try:
            position = Position.parse(state)
            if position.steps != state["steps"]:
                raise ValueError("its legs do not add up to its steps")
            if state["version"] == 1 and position.steps:
                position = replace(position, recipe=planner_1.RECIPE)
            places = str(state["places"]) if "places" in state else None
            return cls(position, dict(state["data"]), dict(state.get("facts", {})), places, state["version"])
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"the loader state is damaged ({error!r}); use another checkpoint") from None
