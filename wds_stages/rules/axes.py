"""The named axes of a stage's size, and what its arguments say of each."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.checks import function, positive
from ..core.lengths import Lengths, NamedShape, NamedSizes
from ..core.seeds import generator
from ..core.shape import Array, describe_length

NamedCost = Callable[[Lengths], float]


class Padding(NamedTuple):
    """What the collate pads to, in tokens or frames; or with a `rate`, in samples of audio."""

    least: int
    multiple: int
    rate: int | None = None

    def of(self, length: float) -> float:
        """The same kind of length, padded. One in another unit stays as it is."""
        if isinstance(length, float) != bool(self.rate):
            return length
        count = int(length * self.rate + 1e-4) if self.rate else length
        padded = self.least or count + -count % self.multiple
        return max(length, padded / self.rate if self.rate else padded)


@dataclass(frozen=True)
class Axes:
    """`paddings` has, for each axis, all that is added to a batch's longest: by the buckets, then by the collate."""

    names: tuple[str, ...]
    seconds: tuple[bool, ...]
    paddings: tuple[tuple[Padding, ...], ...] = ()

    def __post_init__(self) -> None:
        for name in self.names:
            if not isinstance(name, str) or not name.isidentifier() or hasattr(dict, name):
                raise ValueError(f"an axis of size needs a name that can be an attribute, such as 'text', not {name!r}")

    def shape(self, lengths: Iterable[float]) -> NamedShape:
        """Seconds are floats, and counts are ints."""
        typed = (float(length) if seconds else int(length) for length, seconds in zip(lengths, self.seconds))
        return NamedShape.of(zip(self.names, typed))

    def padded(self, lengths: Iterable[float]) -> NamedShape:
        """Of a batch with these longest lengths."""
        own = list(self.shape(lengths).lengths.values())
        for axis, paddings in enumerate(self.paddings):
            for padding in paddings:
                own[axis] = padding.of(own[axis])
        return self.shape(own)

    def limits(self, argument: str, given: Any) -> tuple[float | None, ...]:
        """A number for each axis, or None for one that is not named."""
        if not isinstance(given, Mapping) or not given:
            raise ValueError(f"{argument} must give a number for some of the axes {list(self.names)}, not {given!r}")
        for name in (each for each in given if each not in self.names):
            raise ValueError(f"{argument} names the axis {name!r}, but size has only {list(self.names)}")
        return tuple(positive(f"{argument}[{name!r}]", given[name]) if name in given else None for name in self.names)

    def over(self, lengths: Mapping[str, float], limits: Iterable[float | None], argument: str) -> str | None:
        """Why a sample passes one of the limits, if it does."""
        for (name, length), most in zip(lengths.items(), limits):
            if most is not None and length > most:
                return f"has {name} of {describe_length(length)}, over the {argument} of {most:.10g}; raise that"
        return None

    def check_cost(self, cost: NamedCost) -> None:
        function("cost", cost)
        try:
            cost(self.shape([8] * len(self.names)).lengths)
        except (AttributeError, KeyError) as error:
            name = error.name if isinstance(error, AttributeError) else error.args[0]
            raise ValueError(f"cost reads the axis {name!r}, but size has only {list(self.names)}") from None

    def cost_sum(self, cost: NamedCost) -> int | None:
        """Stands for a user's cost in the name of kept counts: a checksum of what it gives for many lengths."""
        probes = np.exp2(generator("costs").uniform(0, 17, (256, len(self.names))))
        try:
            return zlib.crc32(np.array([float(cost(self.shape(each).lengths)) for each in probes]).tobytes())
        except (ArithmeticError, LookupError, ValueError):  # a cost need not take every length
            return None

    def sizes(self, given: Any) -> NamedSizes:
        """From a dict of arrays."""
        if isinstance(given, NamedSizes):
            return given
        if not isinstance(given, Mapping) or set(given) != set(self.names):
            found = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise ValueError(
                f"the sizes must be a dict with an array for each of the axes {list(self.names)}, not {found}"
            )
        columns = {name: _column(name, given[name], seconds) for name, seconds in zip(self.names, self.seconds)}
        if len(counts := {len(column) for column in columns.values()}) > 1:
            raise ValueError(f"the sizes must have one length a sample on each axis, but have {sorted(counts)}")
        return NamedSizes(columns)


def _column(name: str, values: Any, seconds: bool) -> Array:
    column = np.asarray(values)
    if column.ndim != 1 or column.dtype.kind not in "iuf":
        raise ValueError(
            f"the sizes of {name!r} must be one number a sample, not {column.dtype} of shape {column.shape}"
        )
    if not seconds and (column % 1 != 0).any():
        raise ValueError(f"the axis {name!r} is a Count, but some of its sizes are no whole numbers; use Seconds")
    return column.astype(np.float64 if seconds else np.int64)
