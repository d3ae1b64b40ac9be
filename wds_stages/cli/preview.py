"""Save real batches of images or video as a contact sheet."""

from __future__ import annotations

import argparse
import itertools

from ..core.checks import whole
from ..media.image.placement import CROPS
from ..media.video.transform import fit_video
from ..rules.buckets.assign import measures
from ..training.contact_sheet import contact_sheet
from .buckets import make_buckets
from .options import add_shard_arguments, add_stage_arguments, make_stage, open_shards, size_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, "paths or URLs: patterns, globs or folders")
    add_stage_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", "--out", default="preview.png", help="default: preview.png")
    add("--batches", type=int, default=6, help="rows of the sheet (default: 6)")
    add("--field", help="the media field, if samples have several")
    add("--crop", choices=CROPS, default="center")
    add("--seed", type=int, default=0)


def run(arguments: argparse.Namespace) -> int:
    shards = open_shards(arguments, arguments.seed)
    buckets = make_buckets(arguments, lambda: shards.some_sizes(size_spec(arguments.size) or arguments.field))
    if measures(buckets) == "length":
        raise ValueError("preview shows images and video; for lengths use `wds-stages plan --plot`")
    # One frame from the middle stands for a clip, and a still image is its own.
    transform = fit_video(arguments.field, frames=1, crop=arguments.crop)
    dataset = shards.compose(make_stage(arguments, buckets, transform=transform))
    batches = list(itertools.islice(dataset, whole("--batches", arguments.batches)))
    contact_sheet(batches, key="video").save(arguments.output)
    print(f"saved {len(batches)} batches to {arguments.output}")
    return 0
