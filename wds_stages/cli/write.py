"""Pack a folder of media or arrays, or a table of tokens, into shuffled, indexed shards."""

from __future__ import annotations

import argparse
import sys

from ..writer.shards import write_shards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        help="media files, in class subfolders or not, with captions, JSON or arrays beside them; "
        "or JSON Lines or Parquet: a file, a pattern or a folder",
    )
    add("pattern", help="such as 'shards/train-%%06d.tar'")
    add(
        "--max-count",
        type=int,
        help="samples in a shard (default: 5000, or 100,000 rows; fewer to make 16 shards)",
    )
    add("--max-bytes", type=float, default=1 << 30, help="bytes in a shard (default: 1 GiB)")
    add("--seed", type=int, default=0, help="for the shuffle")
    add("--overwrite", action="store_true", help="replace the shards of this name")
    add("--encoding", help="for text that is not Unicode, such as cp1252")
    add(
        "--fields",
        action="extend",
        type=lambda text: text.split(","),
        help="endings such as mask.png,depth.png, which make a.mask.png a field of a.jpg; "
        "for a table, the columns to keep beside the tokens (default: all)",
    )
    add("--column", help="a table's column of tokens (default: input_ids, tokens, or its one list of numbers)")


def run(arguments: argparse.Namespace) -> int:
    names = ("max_count", "max_bytes", "seed", "overwrite", "encoding", "fields", "column")
    options = {name: getattr(arguments, name) for name in names}
    written = write_shards(arguments.folder, arguments.pattern, **options)
    for reason in written.skipped:
        print(f"skipped {reason}", file=sys.stderr)
    print(f"wrote {written.samples:,} samples to {len(written.shards)} shards ({written.size / 1e6:,.1f} MB), indexed")
    print(f"  {written.shards[0]} to {written.shards[-1].name}")
    if written.classes:
        shown = ", ".join(f"{number} {name}" for number, name in enumerate(written.classes[:10]))
        print(f"  {len(written.classes)} classes: {shown}{', ...' * (len(written.classes) > 10)}")
    print(f"  fields: {', '.join(f'{name} ({count:,})' for name, count in written.fields.most_common(20))}")
    print(f"  {written.captions:,} captions")
    if like := written.like_fields:
        field = ".".join(like[0].name.lower().split(".")[-2:])
        print(f"  {len(like):,} files such as {like[0]} are samples of their own; as fields, pass --fields {field}")
    if written.shared_stems:
        print(f"  {written.shared_stems:,} files share a stem with another; each is a sample, with the same caption")
    if written.unused:
        print(f"  {len(written.unused):,} files are neither media nor beside any, such as {written.unused[0]}")
    if written.skipped:
        print(f"  {len(written.skipped):,} files or rows were skipped, as listed above")
    return 0
