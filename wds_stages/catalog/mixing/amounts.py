"""How much of each part a mix takes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.checks import one_of, positive
from ...core.shape import Array

# Neighbouring Fibonacci numbers: multiples of the one, modulo the other, spread most evenly.
_STRIDE, _PERIOD = 28657, 46368


@dataclass(frozen=True)
class Amounts:
    """One of `repeats`, `weights` (a number for each part) and `temperature`."""

    by: str = "samples"
    repeats: tuple[float, ...] | None = None
    weights: tuple[float, ...] | None = None
    temperature: float = 1
    total: float | None = None

    @classmethod
    def checked(
        cls, names: Sequence[Hashable], repeats: Any, weights: Any, temperature: Any, by: str, total: Any
    ) -> Amounts:
        given = {"repeats": repeats, "weights": weights, "temperature": temperature}
        if len(chosen := [name for name, value in given.items() if value is not None]) > 1:
            raise ValueError(f"pass at most one of repeats, weights and temperature, not {' and '.join(chosen)}")
        by, total = one_of("by", by, ("samples", "length")), None if total is None else positive("total", total)
        if weights is not None:
            return cls(by, weights=_by_part("weights", weights, names, None), total=total)
        if temperature is not None or (total is not None and repeats is None):
            heat = temperature if temperature == math.inf else positive("temperature", 1 if not chosen else temperature)
            return cls(by, temperature=heat, total=total)
        if total is not None:
            raise ValueError("repeats already settle the epoch's size, so remove total, or use weights")
        repeats = dict.fromkeys(names, repeats) if isinstance(repeats, numbers.Real) else repeats
        return cls(by, repeats=_by_part("repeats", {} if repeats is None else repeats, names, 1))

    def passes(self, sizes: Sequence[float]) -> list[float]:
        """How often an epoch goes over each of some parts of these sizes.

        >>> Amounts(weights=(1, 1)).passes([100, 300])
        [2.0, 0.666666667]
        """
        if self.repeats is not None:
            return list(self.repeats)
        weights = self.weights or [(size / max(sizes)) ** (1 / self.temperature) for size in sizes]
        shares = [weight / max(weights) for weight in weights]
        total = self.total or sum(sizes)
        # Rounded, so that two passes do not come out as a little under two.
        return [float(f"{share / sum(shares) * total / size:.9g}") for share, size in zip(shares, sizes)]

    def of(self, parts: Sequence[int]) -> Amounts:
        """For a mix of just these parts, whose size is no longer the whole's `total`."""
        repeats, weights = (each and tuple(each[at] for at in parts) for each in (self.repeats, self.weights))
        return Amounts(self.by, repeats, weights, self.temperature)

    @staticmethod
    def once(phases: Sequence[Amounts]) -> Amounts:
        """One pass over each part that is taken at all."""
        taken = zip(*(each.repeats or each.weights or () for each in phases))
        return Amounts(phases[0].by, repeats=tuple(int(any(own)) for own in taken) or None)


def checked_phases(names: Sequence[Hashable], phases: Any, by: str) -> tuple[Amounts, ...]:
    """A part that a phase does not name has no share in it."""
    if isinstance(phases, (str, Mapping)) or not isinstance(phases, Iterable) or not (phases := list(phases)):
        raise ValueError(f"phases must be a list of (total, weights), one for each epoch, not {phases!r}")
    found = []
    for number, phase in enumerate(phases):
        if not isinstance(phase, Sequence) or len(phase) != 2:
            raise ValueError(f"phase {number} must be a pair (total, weights), not {phase!r}")
        total, weights = phase
        weights = _by_part(f"the weights of phase {number}", weights, names, 0)
        found.append(Amounts.checked(names, None, weights, None, by, positive(f"the total of phase {number}", total)))
    return tuple(found)


class Asked(NamedTuple):
    """The passes over each leaf in one epoch. With `promptly`, a fraction f reaches every sample in 1/f epochs."""

    passes: Array
    promptly: bool

    def samples(self, counts: Array, first: int, stop: int) -> Array:
        """How many samples the epochs from `first` to `stop` take of leaves that have so many.

        Each epoch takes as many in all. Where that leaves parts of a sample, the leaves take turns at them.

        >>> Asked(np.array([0.25, 0.25]), False).samples(np.array([10, 2]), 0, 2).tolist()
        [5.0, 1.0]
        """
        each = counts * self.passes
        each = np.where(np.abs(each - np.round(each)) <= 1e-8 * each, np.round(each), each)
        if self.promptly:
            least = np.ceil(counts / np.ceil(1 / np.maximum(self.passes, 1e-300) - 1e-6))
            each = np.where(each >= 1, np.maximum(np.round(each), least * (self.passes < 1)), each)
        over = np.cumsum(np.append(0, each % 1))
        if over[-1]:
            rare = ((each > 0) & (each < 1)).any()  # those must come at some time
            over = over / over[-1] * max(round(over[-1]), rare)
        result: Array = np.floor(each) * (stop - first) + np.diff(_rounded(over, stop) - _rounded(over, first))
        return result


def _rounded(values: Array, epochs: int) -> Array:
    """The sum over so many epochs of each value, rounded up or down by a threshold that differs from epoch to epoch."""

    def ups(count: int) -> Array:
        return np.sort((np.arange(count) * _STRIDE % _PERIOD + 0.5) / _PERIOD).searchsorted(values % 1)

    rounds, more = divmod(epochs, _PERIOD)
    result: Array = np.floor(values) * epochs + ups(more) + (rounds and rounds * ups(_PERIOD))
    return result


def _by_part(argument: str, given: Any, names: Sequence[Hashable], default: float | None) -> tuple[float, ...]:
    if not isinstance(given, Mapping):
        values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
        if len(values) != len(names):
            raise ValueError(f"{argument} must map each of the parts {list(names)} to a number, not {given!r}")
        given = dict(zip(names, values))
    known = set(names)
    for name in given:
        if name not in known:
            raise ValueError(f"{argument} names the part {name!r}, but the mix's parts are {list(names)}")
    for name in names:
        if name not in given and default is None:
            raise ValueError(f"{argument} has no number for the part {name!r}; give it one, or 0 to leave it out")
        value = given.get(name, default)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{argument} must give the part {name!r} a finite number of at least 0, not {value!r}")
    if not any(values := [float(given.get(name, default)) for name in names]):
        raise ValueError(f"{argument} are all zero, for {list(names)}; give at least one part more than 0")
    return tuple(values)
