"""Arrays, tensors and lists of numbers, as a kind of media."""

from __future__ import annotations

import json
import numbers
from typing import Any

import numpy as np
import torch

from ...core.problem import Problem
from ...core.shape import Shape
from ...core.span import Span
from ..arrays import as_array, is_npy, picture_size, shape_of
from ..kind import Kind, Wanted, starts


class Arrays(Kind):
    name = "array"
    endings = ("npy",)
    magic = starts(rb"\x93NUMPY", rb"\[\s*\d")

    def holds(self, value: Any) -> bool:
        if isinstance(value, list) and value:
            return isinstance(value[0], numbers.Number) and isinstance(value[-1], numbers.Number)
        return isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim > 0

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if (shape := shape_of(value)) is not None:
            if wanted.measures == "picture":
                return picture_size(value)
            if shape:
                return Shape(length=shape[0])
        elif wanted.measures != "picture":
            ending = str(name).rpartition(".")[2].lower()
            if isinstance(value, (bytes, Span)) and ending in ("txt", "text"):
                value = value[:].decode("utf-8-sig")
            elif isinstance(value, (bytes, Span)) and (ending == "json" or self.magic.match(value[:16])):
                value = json.loads(value[:])
            if isinstance(value, (list, tuple, str)):
                return Shape(length=len(value))
            if isinstance(value, (int, float)):
                return Shape(length=value)
        raise Problem(f"has nothing in {name!r} whose size can be told; pass size= as another field or a function")

    def decode(self, data: bytes) -> Any:
        return as_array(data) if is_npy(data) else json.loads(data)
