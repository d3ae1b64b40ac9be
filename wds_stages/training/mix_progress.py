"""What a loader's state and statistics say of the parts of a mix."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ..catalog.mixing.supply import Supply, same_places
from ..catalog.source import Cut
from ..core.run import Counts
from ..execution.planned.dataset import PlannedDataset
from ..plans.course import Course
from ..plans.position import Outset, Position
from .state import State

Totals: TypeAlias = dict[Any, Any]  # for each part, its samples and their length


class MixProgress:
    """A place in the middle of a block is worked out from the block's plan, which is made again here and held."""

    def __init__(self, dataset: PlannedDataset, epoch_steps: int | None) -> None:
        self._dataset, self._epoch_steps = dataset, epoch_steps
        self._course: tuple[Any, Course] | None = None
        self._places: list[tuple[Position, str]] = []

    def __reduce__(self) -> Any:
        return MixProgress, (self._dataset, self._epoch_steps)

    def supply(self, position: Position) -> Supply | None:
        return self._dataset.shares.blocks(position).supply

    def course(self, position: Position) -> Course:
        key = self._dataset.shares.blocks(position), self._dataset.ranks.get()[1]
        if self._course is None or self._course[0] != key:
            self._course = key, self._dataset.shares.course(position, key[1], self._epoch_steps)
        return self._course[1]

    def places(self, position: Position) -> str | None:
        """None where there is no mix, or its steps run over the ends of its passes, so that it cannot be changed."""
        supply = self.supply(position)
        if supply is None or self._dataset.shares.rule.epoch_steps(self._epoch_steps):
            return None
        if not position.steps or position.recipe is None:
            return supply.places(position.epoch)
        found = next((places for each, places in self._places if each == position), None)
        if found is None:
            rest = self.course(position).rest(position)
            found = supply.places(position.epoch, Cut(rest.block, position.recipe.blocks), rest)
        self._places = [*(each for each in self._places if each[0] != position), (position, found)][-2:]
        return found

    def used(self, position: Position) -> Totals:
        """By all ranks, since the run began."""
        supply, places = self.supply(position), self.places(position)
        return {part: np.array(amount) for part, amount in supply.used(places).items()} if supply and places else {}

    def between(self, start: Position, stop: Position, before: Totals) -> Totals:
        """What all ranks take from one position to another, added to `before`."""
        first = self.used(start)
        return {part: used - first.get(part, used) + before.get(part, 0) for part, used in self.used(stop).items()}

    def followed(self, state: State) -> tuple[Position, bool]:
        """Where this mix goes on from a state, and whether that is the start of an epoch that the change has begun."""
        position, places, today = state.position, str(state.places), self.supply(Position())
        assert today is not None
        if today.check(places):
            same = replace(position, outset=today.cut_as(places, position.outset))
            start = same.start_of(same.epoch)
            if position.steps:
                ours = self._dataset.source_facts(start)
                if ours == {name: state.facts.get(name) for name in ours}:
                    return same, False
            elif same_places(str(self.places(start)), places):
                return same, False
        epoch = position.epoch + bool(position.steps)
        first_step = None if position.first_step is None else position.global_step
        return Position(epoch, first_step, outset=Outset(epoch, places)), True

    def parts(self, position: Position, counts: Counts, epoch: int) -> dict[Any, dict[str, float]]:
        """For `stats`. `counts` are of a pass over `epoch`, which may have just ended."""
        supply, given = self.supply(position), counts.parts or {}
        parts: dict[Any, dict[str, float]] = {}
        if supply is None:  # release 0.2 began this epoch
            supply = self.supply(position.start_of(position.epoch))
        if supply is None:
            return {}
        used, unit = self.used(position), int(supply.by_length)
        emitted = sum(amounts[unit] for amounts in given.values())
        for name, shares in supply.shares(max(supply.first_epoch, epoch)).items():
            samples, length = given.get(name, (0, 0))
            real = {"real_share": (samples, length)[unit] / emitted} if emitted else {}
            parts[name] = shares | real | {"emitted": int(samples), "length": length}
            if name in used:
                parts[name] |= {"used_samples": int(used[name][0]), "used_length": float(used[name][1])}
        return parts

    def saved_counts(self, counts: Counts, start: Position, here: Position, before: Totals) -> list[list[float]]:
        """Each part's so far in this epoch, over all ranks. Only a lone rank knows which samples have failed."""
        totals = (counts.parts or {}) if self._dataset.ranks.get()[1] == 1 else self.between(start, here, before)
        return [[round(float(each), 6) for each in totals.get(name, (0, 0))] for name in self._names()]

    def loaded_counts(self, saved: Any) -> Totals:
        try:
            return dict(zip(self._names(), np.array(saved, float).reshape(-1, 2)))
        except (TypeError, ValueError):
            raise ValueError("the loader state is damaged (its counts); use another checkpoint") from None

    def own_counts(self, totals: Totals) -> Counts:
        """An even share of the totals, so that the ranks' counts add up on any world size."""
        (rank, ranks), counts = self._dataset.ranks.get(), Counts()
        for part, amounts in totals.items():
            counts.add_part(part, *((int(n) + rank) // ranks if n % 1 == 0 else n / ranks for n in amounts.tolist()))
        return counts

    def _names(self) -> list[Any]:
        return list(dict.fromkeys(leaf.name for leaf in self._dataset.source.leaves()))
