"""Pack a folder of images, audio or video into shuffled, indexed shards."""

from __future__ import annotations

import argparse
import sys

from ..writer.shards import write_shards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", help="media files, in class subfolders or not, with .txt, .caption or .json files beside them")
    add("pattern", help="such as 'shards/train-%%06d.tar'")
    add("--max-count", type=int, help="samples in a shard (default: 5000, or fewer to make 16 shards)")
    add("--max-bytes", type=float, default=1 << 30, help="bytes in a shard (default: 1 GiB)")
    add("--seed", type=int, default=0, help="for the shuffle")
    add("--overwrite", action="store_true", help="replace the shards of this name")
    add("--encoding", help="for captions that are not Unicode, such as cp1252")


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("max_count", "max_bytes", "seed", "overwrite", "encoding")}
    written = write_shards(arguments.folder, arguments.pattern, **options)
    for reason in written.skipped:
        print(f"skipped {reason}", file=sys.stderr)
    print(f"wrote {written.samples:,} samples to {len(written.shards)} shards ({written.size / 1e6:,.1f} MB), indexed")
    print(f"  {written.shards[0]} to {written.shards[-1].name}")
    if written.classes:
        names = ", ".join(f"{number} {name}" for number, name in enumerate(written.classes[:10]))
        print(f"  {len(written.classes)} classes: {names}{', ...' * (len(written.classes) > 10)}")
    print(f"  {written.captions:,} captions")
    if written.shared_stems:
        print(f"  {written.shared_stems:,} files share a stem with another; each is a sample, with the same caption")
    if written.unused:
        print(f"  {len(written.unused):,} files are neither media nor beside any, such as {written.unused[0]}")
    if written.skipped:
        print(f"  {len(written.skipped):,} files were skipped, as listed above")
    return 0
