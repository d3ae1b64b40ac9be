"""The image transform."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...core.checks import one_of, whole
from ...core.errors import Problem
from ...core.factory import Made, factory
from ...core.shape import Shape, as_shape
from ..collate import stack
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields
from ..kinds import ARRAY, IMAGE, kind_of
from ..needs import Decodes, Needs
from .decode import Picture
from .header import ImageHeader
from .placement import Cropping, Placement
from .resize import INTERPOLATIONS, Fill, copy_planes, render
from .together import Companion, companions_and_fill

OUTPUTS = ("pil", "tensor")
_CROP_OPTIONS = ("count", "shape", "crop", "flip", "scale", "ratio", "crop_pct")
_MOST_CROPS = _MOST_FIXED = 1024


def to_pil(picture: torch.Tensor) -> Image.Image:
    """From 3 × height × width."""
    copy_planes(planes := np.empty(picture.shape, np.uint8), picture.numpy())
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes])


class _Crops(NamedTuple):
    """One entry of `crops=`."""

    many: int | None  # None for one crop, on its own
    shape: Shape | None
    cropping: Cropping


@dataclass(frozen=True)
class FitImage(Made):
    field: FieldSpec | None
    output: str
    cropping: Cropping
    key: str
    together: tuple[Companion, ...]
    fill: Fill
    interpolation: str = "bicubic"
    shape: Shape | None = None
    crops: Mapping[str, _Crops] | None = None

    @property
    def needs(self) -> Needs:
        croppings = [each.cropping for each in self.crops.values()] if self.crops else [self.cropping]
        decodes = Decodes("image", self.field, self.key, self._together)
        return Needs(decodes=(decodes,), rng=any(cropping.draws for cropping in croppings))

    @functools.cached_property
    def _together(self) -> tuple[FieldSpec, ...]:
        return tuple(each.spec for each in self.together)

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        fields = fields_of(sample)
        name = find_field(fields, self.field, ("image",), "field", self._together)
        if (kind := kind_of(name, fields[name])) and kind not in (IMAGE, ARRAY):
            raise Problem(f"has {kind.name} in {name!r}, not an image; use fit_video or load_audio")
        picture, shape = Picture(fields[name]), self.shape or shape
        if self.crops:
            several = self._several(picture, self.crops, shape, rng)
            return with_fields(sample, name, several if isinstance(sample, Mapping) else {self.key: several})
        place, notes = self._placed(*picture.header.shown, shape, rng)
        new: dict[Any, Any] = {self.key: self._images(picture, [place], self.fill)[0]}
        for companion in self.together:
            other = find_field(fields, companion.spec, (), "together")
            new[other] = self._companion(companion, fields[other], picture.header, place)
        return with_fields(sample, name, new | notes)

    def _placed(self, height: int, width: int, shape: Shape, rng: Any) -> tuple[Placement, dict[str, Any]]:
        if (placed := self._fixed.get((height, width, shape))) is None:
            place = self.cropping.place(height, width, shape, rng)
            placed = place, self.cropping.notes(height, width, place)
            if not self.cropping.draws and len(self._fixed) < _MOST_FIXED:
                self._fixed[height, width, shape] = placed
        return placed

    @functools.cached_property
    def _fixed(self) -> dict[tuple[int, int, Shape], tuple[Placement, dict[str, Any]]]:
        """The crops that draw nothing, by size. Photos come in few sizes."""
        return {}

    def _several(
        self, picture: Picture, crops: Mapping[str, _Crops], shape: Shape, rng: np.random.Generator
    ) -> dict[str, Any]:
        size = picture.header.shown
        places = {
            name: [each.cropping.place(*size, each.shape or shape, rng) for _ in range(each.many or 1)]
            for name, each in crops.items()
        }
        images = iter(self._images(picture, [place for some in places.values() for place in some], self.fill))
        new: dict[str, Any] = {"original_size": size}
        for name, each in crops.items():
            taken = [next(images) for _ in places[name]]
            notes = [each.cropping.notes(*size, place) for place in places[name]]
            if each.many is None:
                new[name] = taken[0]
            else:
                new[name] = taken if self.output == "pil" else stack(taken)
            for note in ("crop_box", "flipped", "padding"):
                if note in notes[0]:
                    new[f"{name}_{note}"] = notes[0][note] if each.many is None else [n[note] for n in notes]
        return new

    def _images(self, picture: Picture, places: list[Placement], fill: Fill) -> list[Any]:
        # A reduced decode smooths, which these two must not.
        pixels = picture.rgb() if self.interpolation in ("nearest", "box") else picture.rgb(*places)
        images = [render(pixels, place, self.interpolation, fill) for place in places]
        return [to_pil(image) for image in images] if self.output == "pil" else images

    def _companion(self, companion: Companion, value: Any, main: ImageHeader, place: Placement) -> Any:
        if companion.method == "image":
            return self._images(companion.picture(Picture(value), main), [place], companion.fill)[0]
        fitted = companion.fitted(values := companion.values(value, main), main, place)
        return companion.as_pil(fitted, values) if self.output == "pil" else fitted


@factory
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
    fill: Fill | Mapping[FieldSpec, Fill] = 0,
    crop_pct: float = 1.0,
    interpolation: str = "bicubic",
    shape: Shape | tuple[int, int] | None = None,
    crops: Mapping[str, Mapping[str, Any]] | None = None,
    together_as: str | None = None,
) -> FitImage:
    """A transform that decodes a sample's image to the batch's shape, in RGB, as a viewer shows it.

    The image replaces its encoded field, under `key`: a PIL image, or with `output="tensor"` uint8 that
    collates to (N, 3, H, W). It adds `original_size` (height, width), `crop_box` (top, left, bottom, right, in
    the original's pixels) and `crop_top_left` (top, left, in the scaled image).

    Args:
        crop: "center", "random", "random_resized" (a share `scale` of the area, stretched by `ratio`), "pad"
            (the whole image, on `fill`) or "none" (stretched).
        flip: mirrors half the images, and adds `flipped`.
        together: fields that take the same crop and flip, each with its method: "nearest" for labels,
            "bilinear" for depth and other values, "image" for a second image.
        together_as: whether those match the image's pixels as "stored" or as "shown", where EXIF turns the image.
            By default their size decides, and a sample whose size cannot goes to the handler.
        fill: a grey level, or (red, green, blue), or a mapping by field, as in {"image": 128, "mask.png": 255}.
            Under crop="pad", each "nearest" field needs an entry.
        crop_pct: scales to the shape over this share before cropping, as timm and torchvision evaluate.
        interpolation: "bicubic", "bilinear", "nearest", "lanczos", "box" or "hamming".
        shape: a (height, width) in place of the batch's, for `batched`, whose batches have none.
        crops: several crops from one decode, in place of `key`. Each name gives a `count`, and its own `shape`,
            `crop`, `flip`, `scale`, `ratio` or `crop_pct`.

        fit_image("jpg", output="tensor", crop="random", flip=True, together={"mask.png": "nearest"})
    """
    check_spec("field", field)
    companions, colour = companions_and_fill(together, together_as, fill, crop, (key, field))
    if together and crops:
        raise ValueError("together= follows one crop, so it cannot go with crops=")
    cropping = Cropping(crop, bool(flip), scale, ratio, crop_pct, as_timm=shape is not None)
    return FitImage(
        field,
        one_of("output", output, OUTPUTS),
        cropping,
        key,
        companions,
        colour,
        one_of("interpolation", interpolation, INTERPOLATIONS),
        None if shape is None else as_shape("shape", shape),
        None if crops is None else _checked_crops(crops, cropping),
    )


def _checked_crops(crops: Any, cropping: Cropping) -> dict[str, _Crops]:
    if not (isinstance(crops, Mapping) and crops and all(isinstance(each, Mapping) for each in crops.values())):
        raise TypeError(f'crops maps names to options, as in {{"local": {{"count": 8, "shape": (96, 96)}}}}: {crops!r}')
    checked = {}
    for name, given in crops.items():
        options = {one_of(f"an option of crops[{name!r}]", key, _CROP_OPTIONS): value for key, value in given.items()}
        count, shape = options.pop("count", None), options.pop("shape", None)
        checked[name] = _Crops(
            None if count is None else whole(f"the count of {name!r}", count, most=_MOST_CROPS),
            None if shape is None else as_shape(f"the shape of {name!r}", shape),
            replace(cropping, **options),
        )
    return checked
