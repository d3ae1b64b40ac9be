"""The options that describe buckets."""

from __future__ import annotations

import argparse
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.shape import Sizes
from ..rules.buckets.aspect import PICKS, AspectBuckets
from ..rules.buckets.exact import ExactBuckets
from ..rules.buckets.length import LengthBuckets
from ..rules.buckets.saved import load_buckets
from ..rules.buckets.video import VideoBuckets

_FORMS = (
    "aspect (see --area), sdxl, fit:COUNT, length, length:EDGE,EDGE,..., video, video:PRESET, exact, exact:AXES, "
    "HxW,HxW,... or a saved .json file (default: by the data)"
)
_MOST_CHANNELS = 128


def area(text: str) -> float:
    """Pixels, from 262144, 512x512 or 512*512."""
    return math.prod(float(part) for part in re.split(r"[x*]", text))


def numbers(text: str) -> list[float]:
    return [float(part) if "." in part else int(part) for part in text.split(",") if part]


def add_bucket_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--buckets", help=_FORMS)
    add("--area", type=area, nargs="+", help="pixels, as 512x512 (the default); several make tiers")
    add("--min-side", type=int, help="default: half the side of the least area")
    add("--max-side", type=int, help="default: twice the side of the largest area")
    add("--step", type=int, default=64, help="sides are multiples of this (default: 64)")
    add("--pick", choices=PICKS, help="among the areas that an image is large enough for (default: largest)")
    add("--tier-weights", type=numbers, nargs="+", metavar="W", help="for --pick random: one for each area")
    add("--no-upscale", action="store_true", help="as kohya's bucket_no_upscale: images keep their size, or shrink")
    add("--fps", type=float, help="for video: count frames at this rate")
    add("--pad-multiple", type=int, default=1, help="for lengths")


class _Asked(NamedTuple):
    """Each method makes one kind of buckets, from what follows the colon in --buckets."""

    arguments: argparse.Namespace
    sizes: Callable[[], Sizes]

    def aspect(self, detail: str) -> AspectBuckets:
        given = self.arguments
        return AspectBuckets.for_area(
            self.areas,
            min_side=given.min_side,
            max_side=given.max_side,
            step=given.step,
            pick=given.pick or "largest",
            weights=given.tier_weights and [weight for some in given.tier_weights for weight in some],
            upscale=not given.no_upscale,
        )

    def fit(self, count: str) -> AspectBuckets:
        return AspectBuckets.fit(self.sizes(), count=int(count or 16), area=max(self.areas), step=self.arguments.step)

    def sdxl(self, detail: str) -> AspectBuckets:
        return AspectBuckets.sdxl()

    def listed(self, pairs: str) -> AspectBuckets:
        return AspectBuckets([int(side) for side in pair.split("x")] for pair in pairs.split(","))

    def exact(self, axes: str) -> ExactBuckets:
        return ExactBuckets(axes or "CHW")

    def length(self, edges: str) -> LengthBuckets:
        return LengthBuckets(numbers(edges) or None, pad_multiple=self.arguments.pad_multiple)

    def video(self, preset: str) -> VideoBuckets:
        return VideoBuckets.preset(preset or "default", fps=self.arguments.fps)

    def saved(self, path: str) -> Any:
        return load_buckets(path)

    @property
    def areas(self) -> list[float]:
        return self.arguments.area or [512 * 512]


# Each form of --buckets, whose group is the detail.
_KINDS: dict[str, Callable[[_Asked, str], Any]] = {
    r"((?is:.*\.json))": _Asked.saved,
    r"aspect()": _Asked.aspect,
    r"fit:?(\d*)": _Asked.fit,
    r"sdxl()": _Asked.sdxl,
    r"(\d+x\d+(?:,\d+x\d+)*)": _Asked.listed,
    r"exact(?::|$)(.*)": _Asked.exact,
    r"length(?::|$)((?:\d+(?:\.\d+)?(?:,|$))*)": _Asked.length,
    r"video(?::|$)(.*)": _Asked.video,
}
# The options that one kind alone takes.
_KIND_WITH = {"pick": "aspect", "tier_weights": "aspect", "no_upscale": "aspect", "fps": "video"}


def make_buckets(arguments: argparse.Namespace, sizes: Callable[[], Sizes]) -> Any:
    """`sizes` is called only if the buckets depend on the data."""
    special = [name for name in _KIND_WITH if getattr(arguments, name)]
    implied = _KIND_WITH[special[0]] if special else arguments.area and "aspect"
    text = arguments.buckets or implied or _kind_for(sizes())
    for name in special:
        if text.partition(":")[0] != _KIND_WITH[name]:
            raise ValueError(f"--{name.replace('_', '-')} is for --buckets {_KIND_WITH[name]}, not {text}")
    for form, make in _KINDS.items():
        if found := re.fullmatch(form, text):
            return make(_Asked(arguments, sizes), found[1])
    raise ValueError(f"--buckets must be {_FORMS}, not {text!r}")


def _kind_for(sizes: Sizes) -> str:
    heights, widths, lengths = sizes.columns()
    if (heights == 1).all() and (widths == 1).all():
        if len(lengths) > 1 and lengths.dtype.kind != "f" and lengths.min() == lengths.max() <= _MOST_CHANNELS:
            warnings.warn(
                f"every sample has the length {lengths[0]}; if that is the channels of latents, pass --buckets exact, "
                "or exact:CTHW for video",
                stacklevel=1,
            )
        return "length"
    return "aspect" if (lengths == 1).all() else "video"
