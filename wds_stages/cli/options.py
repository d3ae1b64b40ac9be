"""The options that describe shards and a stage, shared by the commands."""

from __future__ import annotations

import argparse
import re
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from ..core.cost import quadratic_cost
from ..core.errors import SKIP_HINT, SampleError
from ..execution.planned.indexed_shards import IndexedShards
from ..execution.stages import Stage, bucket_batched
from ..rules.rule import REMAINDERS
from ..sizing.declared import Count, Seconds
from .buckets import add_bucket_arguments, area

BATCH_SIZE = 16
_MOST_TOLD = 20


def add_shard_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("shards", nargs="+", help=what)
    parser.add_argument("--size", help="where sizes are: jpg, json.duration, or height=json.h,width=json.w")
    parser.add_argument("--index-dir", help="where to keep the indexes (default: beside the shards, else the cache)")


def add_stage_arguments(parser: argparse.ArgumentParser) -> None:
    add_bucket_arguments(parser)
    add = parser.add_argument
    add("--batch-size", type=int, help=f"on one rank (default: {BATCH_SIZE}, unless there is a budget)")
    add(
        "--budget",
        type=by_axis(area),
        help="the most a batch may cost: pixels, tokens or seconds; or audio=600,text=3000",
    )
    add(
        "--count",
        dest="axes",
        action="append",
        type=partial(_axis, Count),
        metavar="NAME=SOURCE",
        help="an axis of a size with several lengths, such as text=labels.npy",
    )
    add(
        "--seconds",
        dest="axes",
        action="append",
        type=partial(_axis, Seconds),
        metavar="NAME=SOURCE",
        help="the same in seconds, such as audio=flac",
    )
    add(
        "--cost",
        type=by_axis(float),
        metavar="NAME=W,...",
        help="each axis's weight in a sample's cost, such as audio=1,text=0.044",
    )
    add("--quadratic", type=float, metavar="Q", help="cost d + d*d/Q")
    add("--batch-multiple", type=int, default=1)
    add("--sync", choices=("cost", "shape"), default="cost")
    add("--remainder", choices=REMAINDERS, default="partial")


def by_axis(number: Callable[[str], float]) -> Callable[[str], Any]:
    """Reads one number, or one for each of some axes."""

    @wraps(number)
    def read(text: str) -> Any:
        cells = (cell.partition("=") for cell in re.split(r"[,;]", text))
        return {name.strip(): number(value.strip()) for name, _, value in cells} if "=" in text else number(text)

    return read


def _axis(kind: type[Count | Seconds], text: str) -> tuple[str, Count | Seconds]:
    name, _, source = text.partition("=")
    return name, kind(source or name)


def stage_size(arguments: argparse.Namespace) -> Any:
    if arguments.axes and arguments.size:
        raise ValueError("--count and --seconds take the place of --size; leave that out")
    return dict(arguments.axes) if arguments.axes else size_spec(arguments.size)


def stage_cost(arguments: argparse.Namespace) -> Any:
    if (weights := arguments.cost) is None:
        return None if arguments.quadratic is None else quadratic_cost(arguments.quadratic)
    if not (arguments.axes and isinstance(weights, dict)):
        raise ValueError("--cost gives a weight to each axis of --count and --seconds, as in audio=1,text=0.044")
    return lambda lengths: sum(weight * lengths[name] for name, weight in weights.items())


def size_spec(text: str | None) -> Any:
    return dict(part.split("=", 1) for part in text.split(",")) if text and "=" in text else text


class _Warner:
    """A handler that tells of every bad shard, and of the first bad samples: a wrong option fails them all."""

    def __init__(self) -> None:
        self._samples = 0

    def __call__(self, error: Exception) -> bool:
        self._samples += (of_sample := isinstance(error, SampleError))
        if not of_sample or self._samples <= _MOST_TOLD:
            warnings.warn(str(error).removesuffix(f", {SKIP_HINT}"), stacklevel=1)
        elif self._samples == _MOST_TOLD + 1:
            warnings.warn("more samples are passed over, which are not listed", stacklevel=1)
        return True


def open_shards(
    arguments: argparse.Namespace, seed: int = 0, urls: list[str] | None = None, **more: Any
) -> IndexedShards:
    """Bad samples and shards are reported and passed over, since the aim is to look."""
    handler = vars(arguments).setdefault("warner", _Warner())  # one for all the parts of a mix
    options = {"rank": 0, "world_size": 1, "index_dir": arguments.index_dir, "handler": handler}
    return IndexedShards(urls or arguments.shards, seed=seed, **options, **more)


def make_stage(arguments: argparse.Namespace, buckets: Any, **more: Any) -> Stage:
    return bucket_batched(
        buckets,
        batch_size=BATCH_SIZE if arguments.batch_size is None and arguments.budget is None else arguments.batch_size,
        budget=arguments.budget,
        cost=stage_cost(arguments),
        batch_multiple=arguments.batch_multiple,
        size=stage_size(arguments),
        sync=arguments.sync,
        remainder=arguments.remainder,
        **more,
    )
