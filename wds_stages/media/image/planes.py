"""Copies pixels into planes of red, green and blue."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from ...core.shape import Array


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
