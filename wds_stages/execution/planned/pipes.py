"""What webdataset's steps do to the count of samples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from webdataset import filters

_BEFORE_STAGE = ("decode", "map", "map_dict", "rename", "to_tuple")
_KEEP_COUNT = [getattr(filters, name).f for name in (*_BEFORE_STAGE, "map_tuple")]


def step_name(step: Any) -> str:
    inner = getattr(step, "f", step)
    return str(getattr(inner, "__name__", type(inner).__name__)).lstrip("_")


def keeps_count(step: Any) -> bool:
    """Whether a step is one of webdataset's that give one item for each they take."""
    return any(getattr(step, "f", None) is known for known in _KEEP_COUNT)


def require_kept_count(steps: Iterable[Any], place: str) -> None:
    for step in steps:
        if not keeps_count(step):
            raise ValueError(
                f"{step_name(step)} cannot come {place}, since the plan must know every sample; only "
                f"{', '.join(_BEFORE_STAGE)} can. Filter with .where(fn); IndexedShards shuffles and splits by itself"
            )
