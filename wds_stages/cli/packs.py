"""The options that plan packed rows in place of buckets, and those for long samples."""

from __future__ import annotations

import argparse

from ..execution.stages import Stage, pack_batched
from ..rules.overlong import CHOICES
from ..rules.patch_grid import RULES, PatchGrid
from .options import by_axis, stage_cost, stage_size

_FOR_GRIDS = ("patch", "min_patches", "merge", "rule")
_FOR_PACKS = ("rows", "max_samples", "max_patches", *_FOR_GRIDS)
_NOT_FOR_PACKS = ("buckets", "area", "pick", "tier_weights", "no_upscale", "fps", "schedule", "save_buckets")
_REPLACED = {"batch_size": "--rows", "budget": "--rows", "max_length": "its capacity"}


def capacity(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def add_pack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-length", type=by_axis(capacity), help="for length buckets: the longest that a sample may be"
    )
    parser.add_argument("--overlong", choices=CHOICES, default="error", help="for a sample over that, or over --pack")
    add = parser.add_argument_group("packs", "In place of buckets, as in pack_batched.").add_argument
    add(
        "--pack",
        "--capacity",
        type=by_axis(capacity),
        metavar="CAPACITY",
        help="the tokens, patches or seconds in a row",
    )
    add("--rows", type=int, help="in a batch, on one rank (default: 1)")
    add("--max-samples", type=int, help="the most in a row")
    add("--max-patches", type=int, help="packs images, as at most so many patches each")
    add("--min-patches", type=int)
    add("--patch", type=int, help="its side in pixels (default: 16)")
    add("--merge", type=int, help="a grid's sides are multiples of this")
    add("--rule", choices=RULES, help="whose grids to give (default: siglip2)")


def refuse_stray_options(arguments: argparse.Namespace) -> None:
    """An option that would have no effect means that the report is not of the run that the user has in mind."""
    given = {name for name, value in vars(arguments).items() if value is not None and value is not False}

    def refuse(names: tuple[str, ...], why: str) -> None:
        if stray := [name for name in names if name in given]:
            raise ValueError(f"--{stray[0].replace('_', '-')} {why}")

    if "pack" not in given:
        refuse(_FOR_PACKS, "is for packs; add --pack CAPACITY")
        if "schedule" in given and ("max_length" in given or arguments.overlong != "error"):
            raise ValueError("--max-length and --overlong are for lengths, not for --schedule; leave them out")
        return
    refuse(_NOT_FOR_PACKS, "is not for packs; pass it or --pack")
    for name, instead in _REPLACED.items():
        refuse((name,), f"is not for --pack, which goes by {instead}")
    if "max_patches" not in given:
        refuse(_FOR_GRIDS, "is for images as patches; add --max-patches")


def pack_stage(arguments: argparse.Namespace) -> Stage:
    options = {name: value for name in _FOR_GRIDS if (value := getattr(arguments, name)) is not None}
    return pack_batched(
        arguments.pack,
        rows=1 if arguments.rows is None else arguments.rows,
        max_samples=arguments.max_samples,
        grid=None if arguments.max_patches is None else PatchGrid(max_patches=arguments.max_patches, **options),
        size=stage_size(arguments),
        overlong=arguments.overlong,
        cost=stage_cost(arguments),
        remainder=arguments.remainder,
    )
