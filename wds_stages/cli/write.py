"""Pack a folder of media or arrays, or a table, into shuffled, indexed shards."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..storage.text import decode_text
from ..writer.shards import write_shards
from ..writer.tars import Tars


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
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
    add("--column", help="a table's column of tokens, without which a row is left out (default: input_ids or tokens)")
    add("--classes", metavar="A,B,...", help="the subfolders in the order of their numbers, or a file with one a line")
    add("--finish", action="store_true", help="with just the pattern: finish a write that was stopped at its very end")


def run(arguments: argparse.Namespace) -> int:
    if arguments.finish != (arguments.folder is None):
        raise ValueError("pass a folder or a table and then a pattern, or --finish and just the pattern")
    if arguments.finish:
        shards = Tars(arguments.pattern, overwrite=False).finish()
        print(f"{arguments.pattern} has {len(shards)} whole shards, indexed")
        return 0
    if (classes := arguments.classes) and os.path.isfile(classes):
        classes = decode_text(Path(classes).read_bytes(), Path(classes), arguments.encoding).splitlines()
    names = ("max_count", "max_bytes", "seed", "overwrite", "encoding", "fields", "column")
    options = {name: getattr(arguments, name) for name in names}
    written = write_shards(arguments.folder, arguments.pattern, classes=classes, **options)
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
    if written.unlisted:
        print(f"  {len(written.unlisted):,} samples have no row in the metadata, such as {written.unlisted[0]}")
    if written.unused:
        print(f"  {len(written.unused):,} files are neither media nor beside any, such as {written.unused[0]}")
    if written.skipped:
        print(f"  {len(written.skipped):,} files or rows were skipped, as listed above")
    return 0
