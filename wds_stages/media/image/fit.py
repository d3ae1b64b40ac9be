"""The image transform."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...core.checks import one_of, whole
from ...core.problem import Problem
from ...core.shape import Shape
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields
from ..kinds import ARRAY, IMAGE, kind_of
from .decode import Picture
from .placement import Cropping, Placement
from .resize import Pixels, render

OUTPUTS = ("pil", "tensor")


def to_pil(picture: torch.Tensor) -> Image.Image:
    """From 3 × height × width."""
    return Image.merge("RGB", [Image.fromarray(np.ascontiguousarray(plane)) for plane in picture.numpy()])


@dataclass(frozen=True)
class _FitImage:
    field: FieldSpec | None
    output: str
    cropping: Cropping
    key: str
    together: Mapping[FieldSpec, str]
    fill: int

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        fields = fields_of(sample)
        name = find_field(fields, self.field, ("image",), "field", self.together)
        if (kind := kind_of(name, fields[name])) and kind not in (IMAGE, ARRAY):
            raise Problem(f"has {kind.name} in {name!r}, not an image; use fit_video or load_audio")
        picture = Picture(fields[name])
        place = self.cropping.place(*picture.header.shown, shape, rng)
        new: dict[Any, Any] = {self.key: self._image(picture, place)}
        for spec, method in self.together.items():
            other = find_field(fields, spec, (), "together")
            new[other] = self._companion(Picture(fields[other]), place, method)
        return with_fields(sample, name, new | self.cropping.notes(*picture.header.shown, place))

    def _image(self, picture: Picture, place: Placement) -> Any:
        image = render(picture.rgb(place), place, fill=self.fill)
        return to_pil(image) if self.output == "pil" else image

    def _companion(self, picture: Picture, place: Placement, method: str) -> Any:
        if method == "image":
            return self._image(picture, place)
        source = picture.source()
        array = np.atleast_3d(np.asarray(source))
        # torch can do little with unsigned types above 8 bits.
        wider = np.int32 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype
        array = array.astype(wider if method == "nearest" else np.float32, copy=False)
        values = render(Pixels(array, array.shape[:2], picture.header.orientation), place, method)
        values = values[0] if len(values) == 1 else values
        if self.output == "tensor" or isinstance(source, np.ndarray) or (values.ndim, method) == (3, "bilinear"):
            return values
        result = Image.fromarray(np.ascontiguousarray(values if values.ndim == 2 else values.permute(1, 2, 0)))
        if source.mode == "P" and method == "nearest":
            result.putpalette(source.getpalette() or [])
        return result


def fit_image(
    field: FieldSpec | None = None,
    *,
    output: str = "pil",
    crop: str = "center",
    flip: bool = False,
    key: str = "image",
    together: Mapping[FieldSpec, str] | None = None,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    fill: int = 0,
) -> _FitImage:
    """A transform that decodes a sample's image to the batch's shape, in RGB, as a viewer shows it.

    The image replaces its encoded field, under `key`: a PIL image, or with `output="tensor"` uint8 that
    collates to (N, 3, H, W). It adds `original_size` (height, width) and `crop_top_left` (top, left, in the
    scaled image).

    `crop` is "center", "random", "random_resized" (a share `scale` of the area, stretched by `ratio`), "pad"
    (the whole image, on `fill`) or "none" (stretched). `flip` mirrors half the images. `together` names
    fields that take the same crop and flip, each with its method: "nearest" for labels, "bilinear" for
    depth and other values, "image" for a second picture.

        fit_image("jpg", output="tensor", crop="random", flip=True, together={"mask.png": "nearest"})
    """
    check_spec("field", field)
    if not isinstance(together or {}, Mapping):
        raise TypeError(f'together maps fields to methods, as in {{"mask.png": "nearest"}}, not {together!r}')
    for method in (together or {}).values():
        one_of("a method in together", method, ("nearest", "bilinear", "image"))
    cropping = Cropping(crop, bool(flip), scale, ratio)
    output = one_of("output", output, OUTPUTS)
    return _FitImage(field, output, cropping, key, dict(together or {}), whole("fill", fill, 0))
