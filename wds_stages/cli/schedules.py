"""The option that plans with a schedule in place of buckets."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

from ..execution.stages import Stage, batched, multiscale_batched
from ..rules.schedules.multiscale import MultiScale
from ..rules.schedules.progressive import Progressive
from .options import BATCH_SIZE

_FORMS = "fixed (as batched), multiscale:SIDE or progressive:FIRST,LAST,STEPS[,STAGES]"
_FOR_BUCKETS = ("buckets", "area", "pick", "tier_weights", "no_upscale", "fps", "budget", "save_buckets")


def add_schedule_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--schedule", help=f"in place of buckets: {_FORMS}; the report is of the first epoch")
    parser.add_argument("--divisor", type=int, default=32, help="a schedule's sides are multiples of this")


def _fixed(batch_size: int, divisor: int, remainder: str) -> Stage:
    return batched(batch_size, remainder=remainder)


def _multiscale(batch_size: int, divisor: int, remainder: str, side: int) -> Stage:
    return multiscale_batched(MultiScale(side, batch_size, divisor=divisor), remainder=remainder)


def _progressive(
    batch_size: int, divisor: int, remainder: str, first: int, last: int, steps: int, stages: int = 4
) -> Stage:
    schedule = Progressive(first, last, batch_size, steps=steps, stages=stages, divisor=divisor)
    return multiscale_batched(schedule, remainder=remainder)


_KINDS: dict[str, Callable[..., Stage]] = {
    r"fixed": _fixed,
    r"multiscale:\d+": _multiscale,
    r"progressive:\d+(,\d+){2,3}": _progressive,
}


def schedule_stage(arguments: argparse.Namespace) -> Stage:
    if given := [name for name in _FOR_BUCKETS if getattr(arguments, name)]:
        raise ValueError(f"--{given[0].replace('_', '-')} is for buckets, and --schedule takes their place; pass one")
    batch_size = BATCH_SIZE if arguments.batch_size is None else arguments.batch_size
    for form, make in _KINDS.items():
        if re.fullmatch(form, arguments.schedule):
            numbers = map(int, re.findall(r"\d+", arguments.schedule))
            return make(batch_size, arguments.divisor, arguments.remainder, *numbers)
    raise ValueError(f"--schedule must be {_FORMS}, not {arguments.schedule!r}")
