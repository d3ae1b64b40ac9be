"""Arrays, tensors and `.npy` bytes: their shapes, and which axes are a picture's."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch

from ..core.problem import Problem, unreadable
from ..core.shape import Array, Shape
from ..core.span import Encoded, Span, as_file

NPY = b"\x93NUMPY"


def is_npy(value: Any) -> bool:
    return isinstance(value, (bytes, Span)) and value[:6] == NPY


def npy_shape(data: Encoded) -> tuple[int, ...]:
    # NumPy's own reader evaluates the header as Python, which takes longer than loading a small array.
    width = 2 if data[6:7] == b"\1" else 4
    header = data[8 + width : 8 + width + int.from_bytes(data[8 : 8 + width], "little")]
    found = re.search(rb"'shape':\s*\(([\dL, ]{0,400})\)", header) if data[:6] == NPY else None
    if found is None:
        raise unreadable(".npy file", data[:16])
    return tuple(map(int, re.findall(rb"\d+", found[1])))


def shape_of(value: Any) -> tuple[int, ...] | None:
    """The shape of an array, a tensor or `.npy` bytes; None for anything else."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return npy_shape(value) if is_npy(value) else None


def as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array: Array = np.load(as_file(value), allow_pickle=False) if is_npy(value) else np.asarray(value)
    return array


def picture_axes(shape: tuple[int, ...], tensor: bool) -> tuple[int | None, int, int, int | None]:
    """The axes of frames, height, width and channels. In doubt, channels are last in arrays and first in tensors."""
    if len(shape) == 2:
        return None, 0, 1, None
    if len(shape) == 3:
        last = shape[2] <= 4 and not (tensor and shape[0] in (1, 3, 4))
        return (None, 0, 1, 2) if last else (None, 1, 2, 0)
    if len(shape) == 4:
        if shape[3] <= 4:
            return 0, 1, 2, 3
        return (1, 2, 3, 0) if shape[1] != 3 and shape[0] in (1, 3) else (0, 2, 3, 1)
    raise Problem(f"has an array of shape {shape}, which is no image or clip; pass size= to name another field")


def picture_size(value: Any) -> Shape:
    """The size of an array that holds an image or a clip."""
    shape = shape_of(value) or ()
    frames, height, width, _ = picture_axes(shape, isinstance(value, torch.Tensor))
    return Shape(shape[height], shape[width], 1 if frames is None else shape[frames])


def as_frames(value: Any) -> Array:
    """An image or clip as (frames, height, width, channels)."""
    array = as_array(value)
    axes = picture_axes(array.shape, isinstance(value, torch.Tensor))
    array = array.transpose([axis for axis in axes if axis is not None])
    return np.expand_dims(array, tuple(i for i, axis in enumerate(axes) if axis is None))
