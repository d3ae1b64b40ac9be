"""`arrange=`: what the samples of a batch must have in common, or must not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..core.checks import whole

PART = "__source__"


def _check_column(column: Any) -> None:
    if not isinstance(column, str) or not column:
        raise TypeError(f"column must be a name, such as 'cls', a JSON field or {PART!r}, not {column!r}")


@dataclass(frozen=True)
class Same:
    """For `arrange=`: at each step, the samples of all ranks have one value of a column.

    Args:
        column: "__source__" for the part of a mix, or any name that `group_by` takes.

        bucket_batched(buckets, batch_size=8, arrange=Same("__source__"))
    """

    column: str

    def __post_init__(self) -> None:
        _check_column(self.column)


@dataclass(frozen=True)
class Groups:
    """For `arrange=`: a batch is runs of `size` samples with one value of a column, and each run has another value.

    Marked repeats complete a run. For 8 classes of 4 samples each:

        batched(32, arrange=Groups("cls", 4))
    """

    column: str
    size: int

    def __post_init__(self) -> None:
        _check_column(self.column)
        object.__setattr__(self, "size", whole("the size of a group", self.size))


@dataclass(frozen=True)
class Quota:
    """For `arrange=`: a batch has so many samples of each part of a mix, in this order.

    A larger batch has them in the same proportions. Marked repeats make up for a part that has too few.

        batched(4, arrange=Quota({"instance": 2, "class": 2}))
    """

    counts: Mapping[Any, int]

    def __post_init__(self) -> None:
        if not isinstance(self.counts, Mapping) or not self.counts:
            raise TypeError(
                f"Quota takes a count for each part of a mix, as in {{'a': 2, 'b': 2}}, not {self.counts!r}"
            )
        counts = {part: whole(f"the quota of the part {part!r}", count) for part, count in self.counts.items()}
        object.__setattr__(self, "counts", counts)


Arrange: TypeAlias = Same | Groups | Quota
