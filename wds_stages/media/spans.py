"""Cuts a span out of a sample's arrays."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import as_array, shape_of


def cut(sample: Any, whole: int, span: slice, axis: int = 0) -> Any:
    """The sample with each array and list of length `whole` cut to `span`; the same object if it has none.

    An array's length is along `axis`, else its first. Each keeps its form, so `.npy` bytes stay `.npy` bytes.

    >>> cut({"ids": [5, 6, 7], "json": {"labels": [1, 2, 3], "tags": ["a"]}}, 3, slice(1, 3))
    {'ids': [6, 7], 'json': {'labels': [2, 3], 'tags': ['a']}}
    """
    if isinstance(sample, Mapping):
        fields = {name: v if str(name)[:2] == "__" else cut(v, whole, span, axis) for name, v in sample.items()}
        return sample if all(fields[name] is value for name, value in sample.items()) else fields
    if isinstance(sample, list) and len(sample) == whole:
        return sample[span]
    if isinstance(sample, tuple):
        values = [cut(value, whole, span, axis) for value in sample]
        if all(new is old for new, old in zip(values, sample)):
            return sample
        return type(sample)(*values) if hasattr(sample, "_fields") else tuple(values)
    shape = shape_of(sample) or ()
    for along in (axis, 0):
        if -len(shape) <= along < len(shape) and shape[along] == whole:
            index = (*[slice(None)] * (along % len(shape)), span)
            if not isinstance(sample, bytes):
                return sample[index]
            np.save(encoded := io.BytesIO(), as_array(sample)[index])
            return encoded.getvalue()
    return sample
