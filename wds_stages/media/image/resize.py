"""Scales and crops pixels as a Placement says, on torch's vectorised kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image

from ...core.shape import Array
from ..arrays.lazy import shared_tensor
from .placement import Placement, Window

# For each EXIF orientation, what turns stored pixels into shown ones: swap the axes, then flip rows, columns.
_TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
# These are what `interpolate(antialias=True)` calls. Unlike it, they take a size and a scale at once, which
# is how a crop costs no copy, and a reduced JPEG (its size rounded up) is not shifted.
_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "bicubic": torch._C._nn._upsample_bicubic2d_aa,
    "bilinear": torch._C._nn._upsample_bilinear2d_aa,
}
_START_CHOICES = 12
_MOST_SHIFT = 0.03  # of an output pixel
# The rest of timm's names. Pillow does what torch has no kernel for.
INTERPOLATIONS = (*_KERNELS, "nearest", "lanczos", "box", "hamming")
# What padding is made of: one value, or one for each channel.
Fill: TypeAlias = float | tuple[float, ...]


class Pixels(NamedTuple):
    """Height × width × channels, as stored. The image ends at `extent`, which may be inside the last pixel."""

    array: Array
    extent: tuple[float, float]
    orientation: int = 1
    channels: int | None = None  # if not all: RGB is scaled fastest with an unused fourth


def stored_windows(place: Placement, orientation: int) -> tuple[Window, Window]:
    """The rows and columns of the stored pixels that a placement keeps."""
    swap, flip_rows, flip_columns = _TURNS[orientation]
    rows = place.rows.mirrored() if flip_rows else place.rows
    columns = place.columns.mirrored() if flip_columns != place.flip else place.columns
    return (columns, rows) if swap else (rows, columns)


def as_shown(picture: torch.Tensor, place: Placement, orientation: int, fill: Fill = 0) -> torch.Tensor:
    """Turns, flips and pads channels × height × width. Done after scaling, when there are few pixels."""
    swap, flip_rows, flip_columns = _TURNS[orientation]
    if (swap or flip_rows or flip_columns != place.flip) and picture.dtype == torch.uint8:
        copy_planes(planes := np.empty(picture.shape, np.uint8), picture.numpy())
        picture = torch.from_numpy(planes)  # torch is slow to flip any other layout
    if swap:
        picture = picture.transpose(-1, -2)
    if flip_rows or flip_columns != place.flip:
        picture = picture.flip([-2] * flip_rows + [-1] * (flip_columns != place.flip))
    if not any(place.padding):
        return picture
    (top, left, bottom, right), (channels, height, width) = place.padding, picture.shape
    padded = torch.empty((channels, top + height + bottom, left + width + right), dtype=picture.dtype)
    padded.numpy()[:] = np.reshape(fill, (-1, 1, 1))
    copy_planes(padded.numpy()[:, top : top + height, left : left + width], picture.numpy())
    return padded


def render(pixels: Pixels, place: Placement, method: str = "bicubic", fill: Fill = 0) -> torch.Tensor:
    """Channels × height × width. It may be a view into a slightly larger tensor."""
    rows, columns = stored_windows(place, pixels.orientation)
    if method == "nearest":
        array = pixels.array[_nearest(rows, len(pixels.array))][:, _nearest(columns, pixels.array.shape[1])]
        picture = torch.from_numpy(array).permute(2, 0, 1)[: pixels.channels]
    else:
        picture = (_with_torch if method in _KERNELS else _with_pillow)(pixels, rows, columns, method)
    return as_shown(picture, place, pixels.orientation, fill)


def _with_torch(pixels: Pixels, rows: Window, columns: Window, method: str) -> torch.Tensor:
    down = _Crop.of(rows, pixels.array.shape[0], pixels.extent[0])
    across = _Crop.of(columns, pixels.array.shape[1], pixels.extent[1])
    array = np.ascontiguousarray(pixels.array[down.source, across.source])
    if (down.scale, across.scale) != (1, 1):
        array = _scaled(array, method, (down.output, across.output), down.scale, across.scale)
    elif not array.flags.writeable:
        array = array.copy()
    # NumPy slices in a fraction of torch's time.
    return torch.from_numpy(array[down.kept, across.kept, : pixels.channels].transpose(2, 0, 1))


def _scaled(array: Array, method: str, output: tuple[int, int], down: float, across: float) -> Array:
    """Height × width × channels, both in and out."""
    # The uint8 vector path repacks any layout but channels last, which it tells from the strides, the first too.
    array = array.reshape(1, *array.shape).transpose(0, 3, 1, 2)
    picture = torch.from_numpy(array) if array.flags.writeable else shared_tensor(array)
    scaled: Array = _KERNELS[method](picture, output, False, down, across).numpy()[0].transpose(1, 2, 0)
    return scaled


def scale_rows(plane: Array, scale: float, rows: int) -> Array:
    """The first `rows` rows of a plane of bytes, scaled in height alone. Its width is a multiple of 4."""
    # Columns do not mix, so any four bytes pass for a pixel. The kernel skips an axis whose size stays the same.
    output = rows + (rows == len(plane) and scale != 1), plane.shape[1] // 4
    return _scaled(plane.reshape(len(plane), -1, 4), "bicubic", output, scale, 1.0)[:rows].reshape(rows, -1)


def _with_pillow(pixels: Pixels, rows: Window, columns: Window, method: str) -> torch.Tensor:
    (top, bottom), (left, right) = rows.within(pixels.extent[0]), columns.within(pixels.extent[1])
    image = Image.fromarray(np.ascontiguousarray(pixels.array[..., :3]))
    image = image.resize((columns.size, rows.size), Image.Resampling[method.upper()], (left, top, right, bottom))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _nearest(window: Window, pixels: int) -> Array:
    return (2 * np.arange(window.start, window.start + window.size) + 1) * pixels // (2 * window.scaled)


def _aligned(latest: int, scale: float) -> int:
    """A source pixel at or before `latest` whose edge is next to an output pixel's, since the kernel starts there."""

    def shift(start: int) -> float:
        return abs(start * scale - round(start * scale))

    nearby = min(range(max(0, latest - _START_CHOICES), latest + 1), key=shift)
    return next(start for start in itertools.chain([nearby], range(latest, -1, -1)) if shift(start) <= _MOST_SHIFT)


class _Crop(NamedTuple):
    """Along one axis: the source pixels to scale, how many come out, and which of those to keep."""

    source: slice
    scale: float
    output: int
    kept: slice

    @classmethod
    @functools.lru_cache(maxsize=1024)  # all the frames of a clip are cut alike
    def of(cls, window: Window, pixels: int, extent: float) -> _Crop:
        scale = window.scaled / extent
        reach = 2 * max(1, 1 / scale)
        first, stop = 0, pixels
        if window.size < 0.8 * window.scaled:
            # Leave out what is cropped.
            first = _aligned(max(0, math.floor(window.start / scale - reach)), scale)
            stop = min(pixels, math.ceil((window.start + window.size) / scale + reach))
        skipped = window.start - round(first * scale)
        output = skipped + window.size
        if scale == 1:
            output = stop - first
        elif output == stop - first:
            output += 1  # the kernel skips an axis whose size stays the same, whatever the scale
        return cls(slice(first, stop), scale, output, slice(skipped, skipped + window.size))


def _is_rgbx(picture: Array) -> bool:
    """Whether this is a view, as 3 × height × width, of rows of pixels that are four bytes each."""
    return (
        picture.ndim == 3
        and picture.dtype == np.uint8
        and picture.strides[::2] == (1, 4)
        and len(picture) == 3
        and picture.strides[1] >= 4
    )


def copy_planes(out: Array, picture: Array) -> None:
    """`out[:] = picture`, in half the time for RGBX pixels."""
    if not _is_rgbx(picture) or picture.shape[1] < 2:
        out[...] = picture
        return
    # NumPy picks out every fourth byte one at a time, but narrows words to their first byte with vector
    # instructions. The words that begin at the last pixel could reach past the end, so the last row goes slowly.
    words = picture[:, :-1].__array_interface__ | {"typestr": "<u4", "descr": [("", "<u4")], "strides": picture.strides}
    np.copyto(out[:, :-1], np.asarray(SimpleNamespace(__array_interface__=words)), casting="unsafe")
    out[:, -1] = picture[:, -1]
