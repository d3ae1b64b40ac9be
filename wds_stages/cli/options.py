"""The options that describe shards and a stage, shared by the commands."""

from __future__ import annotations

import argparse
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from ..core.cost import quadratic_cost
from ..core.errors import SKIP_HINT
from ..core.shape import Sizes
from ..execution.planned.indexed_shards import IndexedShards
from ..execution.stage import Stage, bucket_batched
from ..rules.buckets.aspect import PICKS, AspectBuckets
from ..rules.buckets.exact import ExactBuckets
from ..rules.buckets.length import LengthBuckets
from ..rules.buckets.saved import load_buckets
from ..rules.buckets.video import VideoBuckets
from ..rules.rule import REMAINDERS

_BUCKETS = (
    "aspect (see --area), sdxl, fit:COUNT, length, length:EDGE,EDGE,..., video, video:PRESET, exact, exact:AXES, "
    "HxW,HxW,... or a saved .json file (default: by the data)"
)


def area(text: str) -> float:
    """Pixels, from 262144, 512x512 or 512*512."""
    return math.prod(float(part) for part in re.split(r"[x*]", text))


def add_shard_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("shards", nargs="+", help=what)
    parser.add_argument("--size", help="where sizes are: jpg, json.duration, or height=json.h,width=json.w")
    parser.add_argument("--index-dir", help="where to keep the indexes (default: beside the shards, else the cache)")


def add_stage_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--buckets", help=_BUCKETS)
    add("--area", type=area, nargs="+", help="pixels, as 512x512 (the default); several make tiers")
    add("--min-side", type=int, help="default: half the side of the least area")
    add("--max-side", type=int, help="default: twice the side of the largest area")
    add("--step", type=int, default=64, help="sides are multiples of this (default: 64)")
    add("--pick", choices=PICKS, default="largest", help="among the areas that a picture is large enough for")
    add("--tier-weights", type=float, nargs="+", help="for --pick random: one for each area")
    add("--no-upscale", action="store_true", help="as kohya's bucket_no_upscale: pictures keep their size, or shrink")
    add("--fps", type=float, help="for video: count frames at this rate")
    add("--pad-multiple", type=int, default=1, help="for lengths")
    add("--batch-size", type=int, help="on one rank (default: 16, unless there is a budget)")
    add("--budget", type=area, help="the most a batch may cost: pixels, tokens or seconds")
    add("--quadratic", type=float, metavar="Q", help="cost d + d*d/Q")
    add("--batch-multiple", type=int, default=1)
    add("--sync", choices=("cost", "shape"), default="cost")
    add("--remainder", choices=REMAINDERS, default="partial")


def size_spec(text: str | None) -> Any:
    return dict(part.split("=", 1) for part in text.split(",")) if text and "=" in text else text


def _warn(error: Exception) -> bool:
    warnings.warn(str(error).removesuffix(f", {SKIP_HINT}"), stacklevel=1)
    return True


def open_shards(
    arguments: argparse.Namespace, seed: int = 0, urls: list[str] | None = None, **more: Any
) -> IndexedShards:
    """Bad samples and shards are reported and passed over, since the aim is to look."""
    options = {"rank": 0, "world_size": 1, "index_dir": arguments.index_dir, "handler": _warn}
    return IndexedShards(urls or arguments.shards, seed=seed, **options, **more)


def make_buckets(arguments: argparse.Namespace, sizes: Callable[[], Sizes]) -> Any:
    tiered = arguments.pick != "largest" or arguments.tier_weights or arguments.no_upscale
    text = arguments.buckets or (
        "aspect" if arguments.area or tiered else "video" if arguments.fps else _kind_for(sizes())
    )
    kind, _, detail = text.partition(":")
    if (tiered and kind != "aspect") or (arguments.fps is not None and kind != "video"):
        raise ValueError(f"--pick, --tier-weights and --no-upscale are for aspect buckets, --fps for video; not {text}")
    areas, step = arguments.area or [512 * 512], arguments.step
    if text.lower().endswith(".json"):
        return load_buckets(text)
    if kind == "aspect":
        low = arguments.min_side or max(step, int(math.sqrt(min(areas)) / 2 // step) * step)
        high = arguments.max_side or int(math.sqrt(max(areas)) * 2 // step) * step
        options = {"pick": arguments.pick, "weights": arguments.tier_weights, "upscale": not arguments.no_upscale}
        return AspectBuckets.for_area(areas, min_side=low, max_side=max(low, high), step=step, **options)
    if kind == "exact":
        return ExactBuckets(detail or "CHW")
    if kind == "sdxl":
        return AspectBuckets.sdxl()
    if kind == "fit" and (detail or "16").isdecimal():
        return AspectBuckets.fit(sizes(), count=int(detail or 16), area=max(areas), step=step)
    if kind == "length" and re.fullmatch(r"(\d+(\.\d+)?,?)*", detail):
        edges = [float(edge) if "." in edge else int(edge) for edge in detail.split(",") if edge]
        return LengthBuckets(edges or None, pad_multiple=arguments.pad_multiple)
    if kind == "video":
        return VideoBuckets.preset(detail or "default", fps=arguments.fps)
    if re.fullmatch(r"\d+x\d+(,\d+x\d+)*", text):
        return AspectBuckets([int(side) for side in pair.split("x")] for pair in text.split(","))
    raise ValueError(f"--buckets must be {_BUCKETS}, not {text!r}")


def _kind_for(sizes: Sizes) -> str:
    heights, widths, lengths = sizes.columns()
    if (heights == 1).all() and (widths == 1).all():
        return "length"
    return "aspect" if (lengths == 1).all() else "video"


def make_stage(arguments: argparse.Namespace, buckets: Any, **more: Any) -> Stage:
    return bucket_batched(
        buckets,
        batch_size=16 if arguments.batch_size is None and arguments.budget is None else arguments.batch_size,
        budget=arguments.budget,
        cost=None if arguments.quadratic is None else quadratic_cost(arguments.quadratic),
        batch_multiple=arguments.batch_multiple,
        size=size_spec(arguments.size),
        sync=arguments.sync,
        remainder=arguments.remainder,
        **more,
    )
