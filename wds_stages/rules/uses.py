"""The one way in which a stored sample becomes several rows."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

# What tells a stored sample from all others in an epoch. It ends with the sample's number.
Origin: TypeAlias = tuple[int | str, ...]


class Use(NamedTuple):
    """Which of a stored sample's rows this is. A field is None where that kind of row does not apply.

    A plan makes rows with `Population.repeated(times, mark)`, whose marks have these names. A stream gets them from
    `Rule.uses`. Another reason to come several times is one more field before `whole`.
    """

    copy: int | None = None  # of a mix
    piece: int | None = None  # of a split, or a tier
    whole: float | None = None  # the sample's length, where the rule may cut it

    @classmethod
    def of_marks(cls, marks: Mapping[str, Sequence[Any]], count: int) -> list[Use]:
        """For `count` rows of a plan."""
        return list(map(cls, *(marks.get(name) or itertools.repeat(None, count) for name in cls._fields)))

    def seed(self, origin: Origin) -> Origin:
        """Each row has a generator of its own.

        >>> Use(copy=1, piece=0, whole=9).seed((7,))
        ('piece', 0, 'copy', 1, 7)
        """
        for name, number in zip(self._fields, self[:-1]):
            if number is not None:
                origin = (name, number, *origin)
        return origin


ONCE = Use()
