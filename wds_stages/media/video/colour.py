"""Turns decoded frames into the RGB that a player shows on an ordinary screen."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np
import torch

from ...core.shape import Array
from ..container import pyav
from ..image.placement import Placement
from ..image.resize import Fill, Pixels, render, stored_windows
from .yuv import with_fewer_rows

# Codes of ITU-T H.273
_UNSPECIFIED, _BT2020, _PQ, _HLG = 2, 9, 16, 18
# BT.2408 puts the white of ordinary video at this many nits, on an HLG screen whose peak is 1,000.
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000
# Light up to this share of white is kept as it is; all that is brighter is squeezed into the rest.
_KNEE = 0.6
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class Renderer:
    """Turns frames like `first` into 3 × height × width."""

    def __init__(self, first: Any, place: Placement, fill: Fill, orientation: int) -> None:
        self._place, self._fill, self._orientation = place, fill, orientation
        self._shrink, self._convert = (pyav("video").video.reformatter.VideoReformatter() for _ in range(2))
        self._height, self._width = (window.scaled for window in stored_windows(place, self._orientation))
        # FFmpeg reads all untagged video as BT.601. Players go by its size, and this is mpv's rule.
        high_definition = first.width >= 1280 or first.height > 576
        untagged = first.colorspace == _UNSPECIFIED and not (first.format.is_rgb or first.format.has_palette)
        self._matrix = "ITU709" if untagged and high_definition else None
        self._transfer, self._wide = first.color_trc, first.color_primaries in (_BT2020, _UNSPECIFIED)
        if self._transfer in (_PQ, _HLG):
            warnings.warn(
                "fit_video tone-maps HDR clips (PQ and HLG) to 8-bit BT.709, which is many times slower than decoding "
                "other clips; convert them once beforehand",
                stacklevel=1,
            )

    def __call__(self, frame: Any) -> torch.Tensor:
        frame, extent = self._shrunk(frame)
        if self._transfer in (_PQ, _HLG):
            array = tone_mapped(self._rgb(frame, "rgb48le"), self._transfer, self._wide)
        else:
            # Four bytes a pixel are quicker to scale, but the FFmpeg of av 18.0 and earlier then leaves the last
            # columns of some widths unwritten.
            array = self._rgb(frame, "rgb24" if 0 < frame.width % 16 < 8 else "rgba")
        return render(Pixels(array, extent, self._orientation, channels=3), self._place, fill=self._fill)

    def _shrunk(self, frame: Any) -> tuple[Any, tuple[int, int]]:
        """A frame that is quicker to convert, and the height and width of the picture in it."""
        if (lower := with_fewer_rows(frame, self._height)) is not None:
            return lower, (self._height, frame.width)
        # FFmpeg is quick at scaling or at converting colours, but not at both at once. So it shrinks large frames
        # as they are, to twice the size needed, which keeps the colour planes' detail.
        if frame.height * frame.width > 8 * self._height * self._width:
            frame = self._shrink.reformat(frame, 2 * self._width, 2 * self._height, interpolation="BICUBIC", threads=1)
        return frame, (frame.height, frame.width)

    def _rgb(self, frame: Any, form: str) -> Array:
        array: Array = self._convert.reformat(frame, format=form, src_colorspace=self._matrix, threads=1).to_ndarray()
        return array


def tone_mapped(signal: Array, transfer: int, wide: bool) -> Array:
    """Height × width × 3, from 16-bit PQ or HLG to 8-bit BT.709. `wide` says that the primaries are BT.2020's."""
    light = _light(transfer)[signal]
    if transfer == _HLG:  # it codes the scene's light, to which the screen adds a gamma of 1.2
        light *= (_HLG_PEAK_NITS / _WHITE_NITS * (light @ _BT2020_LUMINANCE) ** 0.2)[..., None]
    if wide:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    # All three channels are dimmed alike, by the brightest, which keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    above = (peak - _KNEE) / (1 - _KNEE)
    light *= ((_KNEE + (1 - _KNEE) * above / (1 + above)) / peak)[..., None]
    coded: Array = (255 * light ** np.float32(1 / 2.4) + 0.5).astype(np.uint8)
    return coded


@functools.cache
def _light(transfer: int) -> Array:
    """For each 16-bit code, by BT.2100: the light as a share of white (PQ) or of the scene's peak (HLG)."""
    code = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        root = code ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = 10_000 / _WHITE_NITS * ratio ** (1 / 0.1593017578125)
    else:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(light, np.float32)
