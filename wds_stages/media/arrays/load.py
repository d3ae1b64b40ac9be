"""The transform that gives a sample's arrays as they were stored, for buckets that change no size."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.shape import Shape
from ..fields import fields_of
from ..kinds import ARRAY, extension
from .formats import load_arrays
from .npy import is_npy, npy_tensor

# kohya's sd-scripts ends the names in its caches with the latent's size: latents_96x128, original_size_96x128.
_SIZED = re.compile(r".+_\d+x\d+")
_LARGE_BLOCK_BYTES = 31 << 20  # glibc takes no note of one over 32 MiB


@dataclass(frozen=True)
class LoadArrays:
    """Makes each field of encoded arrays a tensor, or a dict of tensors, and `then` runs the user's transform."""

    then: Callable[[Any, Shape, np.random.Generator], Any] | None = None

    def __post_init__(self) -> None:
        # glibc gives memory back once twice the largest block yet freed lies idle, which a batch and its samples
        # just reach, so each batch would fault its pages in again. Freeing a large, untouched block moves that mark.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    @property
    def uses_rng(self) -> bool:
        """Making a generator takes as long as viewing an array."""
        return self.then is not None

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
            ending = extension(name.removesuffix(".gz") if isinstance(name, str) else name)
            value = load_arrays(name, stored) if ending in ARRAY.endings else stored
            value = _plain_names(value, shape) if ending == "npz" and isinstance(value, Mapping) else value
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
