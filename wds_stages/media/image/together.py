"""Fields that take an image's crop and flip, such as masks and depth maps, and what each field is padded with."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...core.checks import one_of, whole
from ...core.errors import Problem
from ...core.file_slice import FileSlice
from ...core.shape import Array
from ..arrays import as_array, as_frames, is_npy, picture_axes
from ..fields import FieldSpec
from ..kinds import BY_ENDING
from .decode import Picture
from .header import SAME_SIZE, ImageHeader, likeness
from .placement import Placement
from .resize import Fill, Pixels, render


class Values(NamedTuple):
    """Height × width × channels, as stored."""

    array: Array
    orientation: int = 1
    flat: bool = False  # it was stored with no axis of channels
    image: Image.Image | None = None  # if it was stored as one


@dataclass(frozen=True)
class Companion:
    """One entry of `together=`."""

    spec: FieldSpec
    method: str
    fill: Fill
    made_on: str | None  # `together_as`

    def orientation(self, own: ImageHeader, main: ImageHeader) -> int:
        """How to turn it. With no orientation of its own, it fits the image's pixels as stored, or as shown."""
        if own.orientation == 1 and main.orientation != 1:
            stored, shown = (likeness(own.shown, size) for size in ((main.height, main.width), main.shown))
            if self.made_on is None and stored == shown:
                raise Problem(
                    f"has an image that is turned when it is shown (orientation {main.orientation}), and the size of "
                    f'its {self.spec!r} does not tell whether that must turn too; pass together_as="stored" if it '
                    'matches the pixels as stored, or together_as="shown" if it matches what a viewer shows'
                )
            if self.made_on == "stored" or (self.made_on is None and stored > shown):
                own = own._replace(orientation=main.orientation)
        crossed = likeness(own.shown[::-1], main.shown)
        if crossed > likeness(own.shown, main.shown) and (self.made_on is None or crossed == SAME_SIZE):
            raise Problem(
                "is shown as {}x{}, but its {!r} as {}x{}, a quarter turn from it; ".format(
                    *main.shown, self.spec, *own.shown
                )
                + ("turn one of them" if self.made_on is None else "correct together_as=")
            )
        return own.orientation

    def picture(self, picture: Picture, main: ImageHeader) -> Picture:
        """A second image, which then shows as the first does."""
        picture.header = picture.header._replace(orientation=self.orientation(picture.header, main))
        return picture

    def values(self, value: Any, main: ImageHeader) -> Values:
        """Of an encoded image, a PIL image or an array."""
        if isinstance(value, Image.Image) or (isinstance(value, (bytes, FileSlice)) and not is_npy(value)):
            source = (picture := Picture(value)).source()
            assert isinstance(source, Image.Image)
            array = np.asarray(source)
            return Values(np.atleast_3d(array), picture.header.orientation, array.ndim == 2, source)
        array = as_array(value)
        if array.ndim == 3:
            first = self._channels_first(array.shape, isinstance(value, torch.Tensor), main)
            return Values(array.transpose(1, 2, 0) if first else array)
        if array.ndim != 2 and len(as_frames(array)) != 1:
            raise Problem(f"has a clip in {self.spec!r}, where an image belongs; use fit_video")
        return Values(as_frames(array)[0], flat=array.ndim == 2)

    def _channels_first(self, shape: tuple[int, ...], tensor: bool, main: ImageHeader) -> bool:
        """The two axes that are most like the image are its height and width."""
        first, last = (
            (max(likeness(sides, main.shown), likeness(sides, (main.height, main.width))), sides[0] == sides[1])
            for sides in (shape[1:], shape[:2])
        )
        if first[0] != last[0]:
            return first[0] > last[0]
        if min(shape[0], shape[2]) <= 4:
            return picture_axes(shape, tensor)[3] == 0
        if first == last:
            raise Problem(
                f"has a {self.spec!r} of shape {shape}, whose height and width cannot be told from its channels; "
                "store it at the image's aspect ratio"
            )
        return first > last  # stretched to a square

    def fitted(self, values: Values, main: ImageHeader, place: Placement) -> torch.Tensor:
        """Channels × height × width, or with no channels if it had none."""
        array, fill = values.array, self.fill
        orientation = self.orientation(ImageHeader(len(array), array.shape[1], values.orientation), main)
        if isinstance(fill, tuple) and len(fill) != array.shape[2]:
            raise Problem(f"has {array.shape[2]} channel(s) in {self.spec!r}, whose fill is {fill}; correct fill=")
        array = array.astype(_label_type(array.dtype, fill) if self.method == "nearest" else np.float32, copy=False)
        method = self.method if array.size else "nearest"  # the masks of an image with no objects
        fitted = render(Pixels(array, array.shape[:2], orientation), place, method, fill)
        return fitted[0] if values.flat else fitted

    def as_pil(self, fitted: torch.Tensor, values: Values) -> Any:
        """A PIL image, if it was stored as one and Pillow has a mode for it."""
        if values.image is None or (fitted.ndim == 3 and fitted.dtype != torch.uint8):
            return fitted
        result = Image.fromarray(np.ascontiguousarray(fitted if fitted.ndim == 2 else fitted.permute(1, 2, 0)))
        if values.image.mode == "P" and result.mode == "L":
            result.putpalette(values.image.getpalette() or [])
        return result


def _label_type(own: np.dtype[Any], fill: Fill) -> Any:
    """One that holds the labels and the fill. torch can do little with unsigned types above 8 bits."""
    own = np.dtype(np.int32) if own.kind == "u" and own.itemsize > 1 else own.newbyteorder("=")
    fills = np.array(fill)
    if own.kind != "f" and fills.dtype.kind == "f":
        return np.float32
    return own if own.kind == "f" or np.array_equal(fills.astype(own), fills) else np.promote_types(own, np.int32)


def companions_and_fill(
    together: Any, together_as: Any, fill: Any, crop: str, own_names: tuple[Any, ...]
) -> tuple[tuple[Companion, ...], Fill]:
    """From a transform's arguments. `fill` may call the image by one of `own_names`, or by its field's ending."""
    together = together or {}
    if not isinstance(together, Mapping):
        raise TypeError(f'together maps fields to methods, as in {{"mask.png": "nearest"}}, not {together!r}')
    made_on = None if together_as is None else one_of("together_as", together_as, ("stored", "shown"))
    fills = dict(fill) if isinstance(fill, Mapping) else {own_names[0]: fill}
    given = {spec: fills.pop(spec) for spec in together if spec in fills}
    if len(fills) > 1 or any(name not in (*own_names, *BY_ENDING) for name in fills):
        raise ValueError(f"fill has entries for {list(fills)}, but takes only {[own_names[0], *together]}")
    colour = _colour(next(iter(fills.values()), 0))
    companions = []
    for spec, method in together.items():
        if one_of("a method in together", method, ("nearest", "bilinear", "image")) == "image":
            own = _colour(given.get(spec, colour))
        elif method == "nearest" and crop == "pad" and spec not in given:
            raise ValueError(
                f'crop="pad" needs a label for the padding of {spec!r}, such as the one that your loss ignores: '
                f"pass fill={{{spec!r}: 255}}"
            )
        else:
            own = _numbers(spec, given.get(spec, 0))
        companions.append(Companion(spec, method, own, made_on))
    return tuple(companions), colour


def _colour(fill: Any) -> Fill:
    if np.ndim(fill) == 0:
        return whole("fill", fill, 0, 255)
    if np.shape(fill) != (3,):
        raise ValueError(f"an image's fill is a grey level or (red, green, blue), from 0 to 255, not {fill!r}")
    return tuple(whole("each of fill", each, 0, 255) for each in fill)


def _numbers(spec: FieldSpec, fill: Any) -> Fill:
    each = np.ravel(fill).tolist()
    if not each or not all(isinstance(number, numbers.Real) for number in each):
        raise ValueError(f"the fill of {spec!r} is a number, or one for each channel, not {fill!r}")
    each = [int(number) if number % 1 == 0 else number for number in each]
    return tuple(each) if np.ndim(fill) else each[0]
