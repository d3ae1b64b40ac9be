"""Loads and stacks arrays as they were stored, for buckets that change no size."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...core.naming import sample_name
from ...core.shape import Shape
from ..fields import fields_of, key_and_url
from ..needs import Collate, Needs, needs_of
from .formats import FORMATS, format_of, load_arrays
from .npy import is_npy, npy_tensor

# kohya's sd-scripts ends the names in its caches with the latent's size: latents_96x128, original_size_96x128.
_SIZED = re.compile(r".+_\d+x\d+")


@dataclass(frozen=True)
class LoadArrays:
    """Makes each field of encoded arrays a tensor, or a dict of tensors, and `then` runs the user's transform."""

    then: Callable[[Any, Shape, np.random.Generator], Any] | None = None

    @property
    def needs(self) -> Needs:
        return Needs(rng=False) if self.then is None else needs_of(self.then)

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        fields = fields_of(sample)
        loaded = {
            name: value if type(value) is str else self._loaded(name, value, shape) for name, value in fields.items()
        }
        sample = loaded if fields is sample else _like(sample, fields, loaded)
        return sample if self.then is None else self.then(sample, shape, rng)

    def _loaded(self, name: Any, value: Any, shape: Shape) -> Any:
        stored = value
        if isinstance(stored, bytes) and is_npy(stored):
            value = npy_tensor(stored)
        else:
            form = format_of(name)
            value = load_arrays(name, stored) if form and form.arrays else stored
            value = _plain_names(value, shape) if form is FORMATS["npz"] and isinstance(value, Mapping) else value
        # The user's transform may change it in place, while a repeat shares these bytes.
        return copy.deepcopy(value) if self.then is not None and isinstance(stored, bytes) else value


def _like(sample: Any, fields: Mapping[Any, Any], loaded: Mapping[Any, Any]) -> Any:
    """A bare value for a bare value, and a tuple for a tuple."""
    return loaded[0] if fields[0] is sample else tuple(loaded.values())


def _plain_names(arrays: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
    """In a cache of kohya's, the arrays for this size, under names that are the same in every batch."""
    suffix = f"_{shape.height}x{shape.width}"
    if f"latents{suffix}" not in arrays:
        return arrays
    return {
        name.removesuffix(suffix): array
        for name, array in arrays.items()
        if name.endswith(suffix) or not _SIZED.fullmatch(name)
    }


def stacking(collate: Collate, axes: str) -> Collate:
    """Our collates leave unlike arrays as a list, where the user expects a tensor. Their own may do as it likes."""
    return collate if needs_of(collate).opaque else partial(_checked, collate, axes)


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
