"""Show what buckets, a budget or packing will do to your data, without decoding it."""

from __future__ import annotations

import argparse
import functools
import json
import re
from pathlib import Path
from typing import Any

from ..rules.buckets.length import LengthBuckets
from ..training.dry_run import plan_report
from .buckets import make_buckets
from .datasets import add_dataset_arguments, open_dataset, refuse_choosing
from .options import add_shard_arguments, add_stage_arguments, make_stage, stage_size
from .packs import add_pack_arguments, pack_stage, refuse_stray_options
from .plot import plot_plan
from .schedules import add_schedule_arguments, schedule_stage
from .sizes_csv import read_sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, "shards, or one CSV with columns among height, width and length (or frames, duration)")
    add_stage_arguments(parser)
    add_schedule_arguments(parser)
    add_pack_arguments(parser)
    add_dataset_arguments(parser)
    add = parser.add_argument
    add("--ranks", "--world-size", type=int, default=1)
    add("--workers", "--num-workers", type=int, default=0, help="on each rank, for the with_epoch value")
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", nargs="?", const="plan.png", metavar="FILE", help="draw the buckets or rows (default: plan.png)")
    add("--save-buckets", metavar="FILE", help="write the buckets as JSON, for ws.load_buckets")
    add("--encoding", help="for a CSV that is not Unicode, such as cp1252")


def run(arguments: argparse.Namespace) -> int:
    refuse_stray_options(arguments)
    first = arguments.shards[0]
    if re.search(r"\.(csv|tsv|txt)(\.gz)?$", first, re.IGNORECASE):
        if len(arguments.shards) > 1:
            raise ValueError("pass one CSV of sizes at a time")
        refuse_choosing(arguments)
        axes = dict(arguments.axes or ())
        shards, sizes = None, functools.cache(lambda: read_sizes(Path(first), arguments.encoding, axes))
    else:
        shards = opened = open_dataset(arguments)
        sizes = functools.cache(lambda: opened.some_sizes(stage_size(arguments)))
    buckets: Any = None
    if arguments.pack is not None:
        stage = pack_stage(arguments)
    elif arguments.schedule:
        stage = schedule_stage(arguments)
    else:
        buckets = LengthBuckets() if arguments.axes and not arguments.buckets else make_buckets(arguments, sizes)
        stage = make_stage(arguments, buckets, max_length=arguments.max_length, overlong=arguments.overlong)
    report = plan_report(shards or sizes(), stage, world_size=arguments.ranks, num_workers=arguments.workers)
    print(json.dumps(report.as_dict(), indent=1) if arguments.json else report)
    if arguments.save_buckets:
        buckets.save(arguments.save_buckets)
    if arguments.plot:
        plot_plan(shards.compose(stage).some_sizes() if shards else sizes(), report, Path(arguments.plot))
    return 0
