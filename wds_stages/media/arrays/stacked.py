"""Makes sure that arrays of one size did stack, which they cannot if they differ on an axis that is not counted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ...core.naming import sample_name
from ..collate import dict_collate
from ..fields import fields_of, key_and_url

Collate = Callable[[list[Any]], Any]


def stacking(collate: Collate, axes: str) -> Collate:
    """Our collates leave unlike arrays as a list, where the user expects a tensor. Their own may do as it likes."""
    return partial(_checked, collate, axes) if collate is dict_collate or hasattr(collate, "reads") else collate


def _checked(collate: Collate, axes: str, samples: list[Any]) -> Any:
    batch = collate(samples)
    columns = dict(_columns(fields_of(batch) if isinstance(batch, (tuple, Mapping)) else {0: batch}))
    if any(getattr(column, "ndim", 0) == len(axes) + 1 for column in columns.values()):
        return batch
    for name, column in columns.items():
        if isinstance(column, list) and all(getattr(array, "ndim", 0) == len(axes) for array in column):
            holders = {tuple(array.shape): sample for array, sample in zip(column, samples)}
            if len(holders) > 1:
                told = (f"{shape} of sample {sample_name(*key_and_url(sample))}" for shape, sample in holders.items())
                raise ValueError(
                    f"{name!r} has the shapes {' and '.join(told)}, which have one size under the axes {axes!r} "
                    "but cannot be stacked; correct axes= or size=, or keep such samples apart with where()"
                )
    return batch


def _columns(batch: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for name, column in batch.items():
        if isinstance(column, Mapping):
            yield from ((f"{name}.{inner}", each) for inner, each in _columns(column))
        else:
            yield name, column
