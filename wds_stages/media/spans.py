"""Cuts a span out of a sample's arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import torch

from .arrays import is_npy, shape_of
from .arrays.formats import outline
from .arrays.rewrite import rewritten
from .arrays.stored import Stored
from .kinds import ARRAY


def cut(sample: Any, whole: int, span: slice, axis: int = 0, name: Any = None) -> Any:
    """The sample with each array and list of length `whole` cut to `span`; the same object if it has none.

    An array's length is along `axis`, else its first. Each keeps its form, so `.npz` bytes stay `.npz` bytes.

    >>> cut({"ids": [5, 6, 7], "json": {"labels": [1, 2, 3], "tags": ["a"]}}, 3, slice(1, 3))
    {'ids': [6, 7], 'json': {'labels': [2, 3], 'tags': ['a']}}
    """
    if isinstance(sample, Mapping):
        fields = {key: v if str(key)[:2] == "__" else cut(v, whole, span, axis, key) for key, v in sample.items()}
        return sample if all(fields[key] is value for key, value in sample.items()) else fields
    if isinstance(sample, list) and len(sample) == whole:
        return sample[span]
    if isinstance(sample, tuple) or (isinstance(sample, list) and sample and _is_array(sample[0])):
        values = [cut(value, whole, span, axis) for value in sample]
        if all(new is old for new, old in zip(values, sample)):
            return sample
        if isinstance(sample, list):
            return values
        return type(sample)(*values) if hasattr(sample, "_fields") else tuple(values)
    if isinstance(sample, bytes) and not is_npy(sample):
        inside = _outline(name, sample)
        if isinstance(inside, bytes) or cut(inside, whole, span, axis) is inside:
            return sample
        return rewritten(name, sample, lambda content: cut(content, whole, span, axis))
    shape = shape_of(sample) or ()
    for along in (axis, 0):
        if -len(shape) <= along < len(shape) and shape[along] == whole:
            if isinstance(sample, Stored):  # an outline is cut only to learn whether its file must be
                return None
            index = (*[slice(None)] * (along % len(shape)), span)
            if isinstance(sample, bytes):
                return rewritten(name, sample, itemgetter(index))
            piece = sample[index]
            return piece.clone() if isinstance(piece, torch.Tensor) else piece  # a view is saved with all its storage
    return sample


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _outline(name: Any, data: bytes) -> Any:
    """As it is measured; or the data, if it holds nothing that can be."""
    try:
        inside = outline(name, data)
        return json.loads(inside) if isinstance(inside, bytes) and ARRAY.magic.match(inside) else inside
    except ValueError:  # a pickle, or a damaged file, of which whatever reads it will tell
        return data
