"""Where a loader stands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..core.checks import MOST_RANKS, whole
from .population import PLANNER, Recipe

_MOST_LANES, _MOST_SPARE = 1 << 12, 1 << 22


class Outset(NamedTuple):
    """The epoch with which a mix was changed, and the places of its parts at that time."""

    epoch: int
    places: str


@dataclass(frozen=True)
class Leg:
    """Steps taken with one world size and one set of settings.

    `plan` is the checksum of their plan, which had `spare` steps added to give the epoch its usual length.
    """

    world_size: int
    settings: dict[str, Any]
    steps: int = 0
    plan: int | None = None
    spare: int = 0


@dataclass(frozen=True)
class Position:
    """`first_step` is the global step at which the epoch began; None if it follows from the epoch.

    The epoch has finished `block` blocks in `before` steps, and the legs are those of the next. Where steps run
    over the ends of blocks, the legs are the epoch's, and where they run over the ends of epochs, the whole run's.
    With no `recipe`, today's applies.
    """

    epoch: int = 0
    first_step: int | None = None
    legs: tuple[Leg, ...] = ()
    recipe: Recipe | None = None
    block: int = 0
    before: int = 0
    outset: Outset | None = None

    @property
    def steps(self) -> int:
        return self.before + sum(leg.steps for leg in self.legs)

    @property
    def global_step(self) -> int:
        """Of a streamed loader's next batch. A planned one's is in `Stretch`."""
        return (self.first_step or 0) + self.steps

    def after(self, steps: int) -> Position:
        last = self.legs[-1]
        return replace(self, legs=(*self.legs[:-1], replace(last, steps=last.steps + steps)))

    def start_of(self, epoch: int, first_step: int | None = None) -> Position:
        """Of another epoch of the same run. A mix never goes back before its outset."""
        return Position(
            epoch, first_step, outset=self.outset and self.outset._replace(epoch=min(epoch, self.outset.epoch))
        )

    def at(self, steps: int) -> Position:
        """So many steps into the epoch: back through the legs, or on along the last."""
        legs, left = list[Leg](), steps - self.before
        for leg in self.legs:
            if left < leg.steps or leg is self.legs[-1]:
                return replace(self, legs=(*legs, replace(leg, steps=left)))
            legs, left = [*legs, leg], left - leg.steps
        return self

    def plain(self) -> dict[str, Any]:
        legs = [{name: value for name, value in vars(leg).items() if value or name != "spare"} for leg in self.legs]
        plain: dict[str, Any] = {"epoch": self.epoch, "first_step": self.first_step, "legs": legs}
        plain |= {"outset": list(self.outset)} if self.outset else {}
        blocks = {"block": self.block, "before": self.before} if self.block else {}
        return plain | (self.recipe._asdict() if self.recipe else {}) | blocks

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> Position:
        legs = tuple(
            Leg(
                whole("world_size", leg["world_size"], 1, MOST_RANKS),
                dict(leg["settings"]),
                whole("steps", leg["steps"], 0),
                leg["plan"],
                whole("spare", leg.get("spare", 0), -_MOST_SPARE, _MOST_SPARE),
            )
            for leg in plain["legs"]
        )
        recipe = None
        if "planner" in plain:
            numbers = whole("blocks", plain["blocks"]), whole("lanes", plain["lanes"], 1, _MOST_LANES)
            recipe = Recipe(whole("planner", plain["planner"], 1, PLANNER), *numbers)
        first = None if plain["first_step"] is None else whole("first_step", plain["first_step"], 0)
        block = whole("block", plain.get("block", 0), 0, recipe.blocks - 1 if recipe else 0)
        epoch, outset = whole("epoch", plain["epoch"], 0), None
        if "outset" in plain:
            outset = Outset(whole("the outset's epoch", plain["outset"][0], 0, epoch), str(plain["outset"][1]))
        return cls(epoch, first, legs, recipe, block, whole("before", plain.get("before", 0), 0), outset)
