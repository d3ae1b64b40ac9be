"""An array inside a file: its shape now, and its values only when asked."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...core.errors import Problem
from ...core.file_slice import Encoded
from ...core.shape import Array


class LazyArray:
    """Stands where a decoder would put an array, or a tensor if `is_tensor`. `load` gives a tensor."""

    __slots__ = ("is_tensor", "load", "ndim", "shape")

    def __init__(self, shape: tuple[int, ...], load: Callable[[], Any], *, is_tensor: bool = False) -> None:
        self.shape, self.ndim, self.load, self.is_tensor = shape, len(shape), load, is_tensor


def part(data: Encoded, start: int, size: int) -> bytes | memoryview:
    """Some of the data, which is not copied if it is in memory."""
    if not 0 <= start <= start + size <= len(data):
        raise Problem("has an array file that is cut short; write it again or remove it")
    return memoryview(data)[start : start + size] if isinstance(data, bytes) else data[start : start + size]


def shared_tensor(array: Array) -> torch.Tensor:
    """A tensor over a read-only array's memory, of which torch would otherwise warn. It must not be written to."""
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def flat_tensor(data: bytes | memoryview, dtype: torch.dtype) -> torch.Tensor:
    return shared_tensor(np.frombuffer(data, np.uint8)).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
