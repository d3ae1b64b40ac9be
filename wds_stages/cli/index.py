"""Build the shards' indexes ahead of a run."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from ..catalog.columns import DEFAULT_COLUMNS, Column, JsonField
from ..catalog.index_store import IndexStore
from ..catalog.indexing import index_shards
from ..storage.urls import expand
from .options import add_shard_arguments, size_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, "paths or URLs: patterns, globs or folders")
    parser.add_argument("--field", action="append", default=[], help="a JSON field to keep, for where(); repeatable")
    parser.add_argument("--workers", type=int, help="shards indexed at once")


def run(arguments: argparse.Namespace) -> int:
    columns: list[Column] = [*DEFAULT_COLUMNS, *(JsonField(f.removeprefix("json.")) for f in arguments.field)]
    if (spec := size_spec(arguments.size)) is not None:
        kinds = list(DEFAULT_COLUMNS)
        if isinstance(spec, dict):
            kinds = kinds[:1] if "height" in spec else kinds[1:]
        columns += [replace(column, spec=spec) for column in kinds]
    store = IndexStore.at(arguments.index_dir)
    found = index_shards(expand(arguments.shards, {}), store, columns, workers=arguments.workers, read=False)
    errors = [error for indexed in found for error in indexed.errors]
    for error in errors:
        print(error, file=sys.stderr)
    entries = [indexed.entry for indexed in found if indexed.entry]
    places = ", ".join(sorted({str(entry.index_path.parent) for entry in entries})[:3])
    print(f"indexed {sum(entry.samples for entry in entries):,} samples in {len(entries)} shards: {places}")
    return 1 if errors else 0
