"""What a way of going through the blocks is given, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from ..core.seeds import generator
from ..core.shape import Array
from .population import Population, Recipe, Shuffle
from .position import Leg, Position
from .share import Share

# The few numbers about a block from which a rule can tell its steps.
Tally: TypeAlias = Mapping[str, Array]
# Is told a sample's storage number and why it fits no batch; answers as a handler does.
Refuse: TypeAlias = Callable[[int, str], bool]


class Blocks(Protocol):
    """A dataset cut into `recipe.blocks` blocks."""

    recipe: Recipe
    seed: int
    steady_from: int  # the epoch from which all have as many samples
    shuffle: Shuffle
    may_be_empty: bool  # an epoch of no steps is then no mistake

    @property
    def in_order(self) -> bool:
        """Whether the blocks keep their order, since each goes on where the one before stopped."""

    def population(self, block: int, epoch: int) -> Population: ...

    def counts(self, epoch: int) -> Array:
        """The members of each block."""

    def steps(self, world_size: int, epoch: int) -> Sequence[int]:
        """The steps that each block takes by itself."""

    def spare(self, world_size: int, epoch: int) -> Sequence[int]:
        """The steps to add to each block, or under "drop" to take from it, so that the epoch has its usual length."""

    def miscounted(self, epoch: int) -> Exception:
        """The error for a block whose plan is not as long as `steps` said."""

    def refuser(self, block: int) -> Refuse: ...

    def skipped(self, block: int) -> int:
        """The samples of a block that the handler has let go."""


def block_order(blocks: Blocks, epoch: int) -> Array:
    count, shuffled = blocks.recipe.blocks, blocks.shuffle and not blocks.in_order
    return generator("block order", blocks.seed, epoch).permutation(count) if shuffled else np.arange(count)


@dataclass(frozen=True)
class Stretch:
    """Steps that are planned at once: a block, or the rest of one."""

    position: Position  # of its first step. It is complete: its last leg is the current one
    done: int  # the epoch's steps before it
    steps: int
    later: int  # the epoch's steps after it
    following: Position | None  # of the epoch's next stretch
    end: Position  # of the next epoch
    resized: bool = False  # the steps just before it had another world size or other settings
    idle_last: bool = False  # this rank has only a repeat in the epoch's last step
    dropped: int = 0  # this and `skipped` are over all ranks
    skipped: int = 0

    @property
    def length(self) -> int:
        """Of the epoch."""
        return self.done + self.steps + self.later

    @property
    def global_step(self) -> int:
        """Of its first step."""
        return (self.position.first_step or 0) + self.done

    def after(self, steps: int) -> Position:
        """Where a loader stands that has taken so many of these steps."""
        if steps < self.steps:
            return self.position.after(steps)
        return self.following if self.following and self.later else self.end

    def plain(self) -> dict[str, Any]:
        return {name: value.plain() if isinstance(value, Position) else value for name, value in vars(self).items()}

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> Stretch:
        values: dict[str, Any] = {k: Position.parse(v) if isinstance(v, dict) else v for k, v in plain.items()}
        return cls(**values)


class Course(Protocol):
    """Takes one world size and rule through the blocks."""

    def stretch(self, position: Position, rank: int) -> tuple[Stretch, Share | None]:
        """The steps from `position` that are planned at once, and this rank's batches if there are any."""

    def seek(self, position: Position, step: int) -> Position:
        """The position of another step of the same epoch."""

    def batches(self, position: Position) -> list[Array]:
        """The storage numbers in every rank's batch at a position that `seek` gave."""

    def rest(self, position: Position) -> Population:
        """The block that a position is in, with its unseen rows as the members."""


class Settable(Protocol):
    def settings(self) -> dict[str, Any]: ...

    def with_settings(self, settings: Mapping[str, Any]) -> Any: ...


R = TypeVar("R", bound=Settable)


def legs_and_rules(position: Position, rule: R, world_size: int) -> tuple[list[Leg], list[R], bool]:
    """The legs that took steps and then the current one; the rule that each ran under; and whether it is new."""
    current, legs = Leg(world_size, rule.settings()), [leg for leg in position.legs if leg.steps]
    last = legs[-1] if legs else position.legs[-1] if position.legs else current
    resized = (last.world_size, last.settings) != (world_size, current.settings)
    if legs and not resized:
        current = legs.pop()
    try:
        return [*legs, current], [*(as_it_was(rule, leg.settings) for leg in legs), rule], resized
    except ValueError as error:
        raise refusal(str(error)) from None


def as_it_was(rule: Settable, settings: Mapping[str, Any]) -> Any:
    kind = rule.settings()["kind"]
    if settings.get("kind") != kind:
        raise ValueError(f"its buckets or schedule were {settings.get('kind')}, and are now {kind}")
    try:
        return rule.with_settings(settings)
    except (LookupError, TypeError) as error:
        raise ValueError(f"its settings are damaged ({error!r})") from None


def checked(leg: Leg, checksum: int, within: bool = True) -> Leg:
    """The leg with its plan's checksum, which must be the one it had. `within`: that plan is longer than the leg."""
    if leg.plan not in (None, checksum) or not within:
        raise refusal("its plan comes out differently now; the cost, the sizes or NumPy's generators have changed")
    return replace(leg, plan=checksum)


def refusal(cause: str) -> ValueError:
    return ValueError(
        f"the loader state cannot be resumed within its epoch: {cause}. Restore the earlier settings, or start "
        "the next epoch with set_epoch"
    )
