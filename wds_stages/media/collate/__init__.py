"""Turns a list of samples into a batch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...core.shape import Array
from ..image.resize import copy_planes
from ..needs import Needs
from .arena import ARENA, SHARED_BYTES


def dict_collate(samples: Sequence[Any], *, keep: Collection[str] = ()) -> Any:
    """Stacks numbers, arrays and tensors of one shape, and leaves the rest as lists, one entry a sample.

    Dicts nest, and tuple samples give a tuple. PIL images, strings, bytes and lists stay as they are. A key
    that some samples lack gives None for them. `keep` names fields that stay lists; "json.id" reaches inside.

    >>> dict_collate([{"x": 1, "tags": ["a"]}, {"x": 2, "tags": ["b", "c"]}])
    {'x': tensor([1, 2]), 'tags': [['a'], ['b', 'c']]}
    """
    samples, kept = list(samples), {keep} if isinstance(keep, str) else set(keep)
    if not samples:
        raise ValueError("there are no samples to collate")
    if all(isinstance(sample, tuple) and len(sample) == len(samples[0]) for sample in samples):
        columns = [_column(list(values), at, kept) for at, values in enumerate(zip(*samples))]
        return type(samples[0])(*columns) if hasattr(samples[0], "_fields") else tuple(columns)
    return _column(samples, None, kept)


vars(dict_collate)["needs"] = Needs()


def _column(values: list[Any], path: Any, keep: set[Any]) -> Any:
    first = values[0]
    if path in keep or first is None or isinstance(first, (str, bytes, list, tuple)):
        return values
    if all(isinstance(value, (dict, Mapping)) for value in values):
        names = dict.fromkeys(itertools.chain.from_iterable(values))
        return {
            name: _column([value.get(name) for value in values], name if path is None else f"{path}.{name}", keep)
            for name in names
        }
    if all(isinstance(value, (int, float)) and not isinstance(value, np.generic) for value in values):
        if any(isinstance(value, int) and not -(2**63) <= value < 2**63 for value in values):
            return values
        return torch.from_numpy(np.array(values))
    if all(is_numeric(value) and np.shape(value) == np.shape(first) for value in values):
        return stack([as_tensor(value) for value in values])
    return values


def is_numeric(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, (torch.Tensor, float)) or (isinstance(value, int) and abs(value) < 2**63)


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array: Array = np.asarray(value)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def promoted(types: Iterable[torch.dtype]) -> torch.dtype:
    kinds = set(types)
    if len(kinds) > 1:  # torch does not promote its wider unsigned types
        kinds = {torch.int64 if k in (torch.uint16, torch.uint32, torch.uint64) else k for k in kinds}
    return functools.reduce(torch.promote_types, kinds)


def empty_batch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In a worker this is already in shared memory, so that the loader's queue need not copy it."""
    size = math.prod(shape) * dtype.itemsize
    if size < SHARED_BYTES:
        return torch.empty(shape, dtype=dtype)
    if torch.utils.data.get_worker_info() is None:  # torch's own memory of this size is fresh pages each time
        return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)
    if ARENA:
        return torch.empty(shape, dtype=dtype) if (batch := ARENA[0].empty(shape, dtype)) is None else batch
    storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if not tensors[0].is_cpu or any(tensor.requires_grad for tensor in tensors):
        return torch.stack(list(tensors))
    batch = empty_batch((len(tensors), *tensors[0].shape), promoted(tensor.dtype for tensor in tensors))
    if batch.dtype == torch.uint8:  # NumPy is faster at turning interleaved pixels into planes
        rows = batch.numpy()
        for at, tensor in enumerate(tensors):
            copy_planes(rows[at, ...], tensor.numpy())
    elif all(tensor.dtype == batch.dtype for tensor in tensors):
        torch.stack(list(tensors), out=batch)
    else:
        for row, tensor in zip(batch, tensors):
            row.copy_(tensor)
    return batch
