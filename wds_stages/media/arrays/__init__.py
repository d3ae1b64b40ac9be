"""Arrays, tensors and `.npy` bytes: their shapes, and which axes are an image's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...core.errors import Problem
from ...core.shape import Array, Shape
from .npy import is_npy as is_npy
from .npy import npy_shape, npy_view


def shape_of(value: Any) -> tuple[int, ...] | None:
    """The shape of an array, a tensor or `.npy` bytes; None for anything else."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return npy_shape(value) if is_npy(value) else None


def as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return npy_view(value[:]) if is_npy(value) else np.asarray(value)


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
    frames, height, width, _ = picture_axes(
        shape, isinstance(value, torch.Tensor) or getattr(value, "is_tensor", False)
    )
    return Shape(shape[height], shape[width], 1 if frames is None else shape[frames])


def as_frames(value: Any) -> Array:
    """An image or clip as (frames, height, width, channels)."""
    array = as_array(value)
    axes = picture_axes(array.shape, isinstance(value, torch.Tensor))
    array = array.transpose([axis for axis in axes if axis is not None])
    return np.expand_dims(array, tuple(i for i, axis in enumerate(axes) if axis is None))
