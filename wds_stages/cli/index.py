"""Build the shards' indexes ahead of a run, and a manifest of them."""

from __future__ import annotations

import argparse
import re
import sys
from dataclasses import replace

from ..catalog.columns import DEFAULT_COLUMNS, Column, JsonField
from ..catalog.manifest.build import build_manifest
from ..catalog.manifest.file import Manifest
from ..catalog.manifest.places import is_manifest
from ..catalog.tar.index_store import IndexStore
from ..catalog.tar.indexing import index_shards
from ..core.naming import shown
from ..storage.urls import expand
from .options import add_shard_arguments, size_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, "paths or URLs: patterns, globs, folders or manifests")
    add = parser.add_argument
    add("--fields", "--field", action="append", default=[], metavar="A,B", help="JSON fields to keep, for where()")
    add("--manifest", metavar="FILE.wsset", help="write a manifest, or bring one up to date")
    add("--part", type=_part, metavar="I/N", help="do every Nth shard; the same command without --part then merges")
    add("--workers", type=int, help="shards indexed at once")


def run(arguments: argparse.Namespace) -> int:
    store, urls, columns = IndexStore.at(arguments.index_dir), expand(arguments.shards, {}), _columns(arguments)
    part, workers = arguments.part, arguments.workers
    if arguments.manifest:
        built = build_manifest(urls, arguments.manifest, store, columns, part=part, workers=workers)
        errors = list(built.errors)
        summary = f"indexed {built.samples:,} samples in {built.shards} shards: {shown(built.url)}"
        summary += f" ({built.reused} of the shards were listed already)" * bool(built.reused)
        summary += "\nonce every part is done, run this without --part to merge them" * bool(part)
    else:
        urls = [each for url in urls for each in (Manifest(url, {}).shard_urls() if is_manifest(url) else [url])]
        found = index_shards(urls[part or slice(None)], store, columns, workers=workers, read=False)
        errors = [str(error) for indexed in found for error in indexed.errors]
        entries = [indexed.entry for indexed in found if indexed.entry]
        places = ", ".join(sorted({str(entry.index_path.parent) for entry in entries})[:3])
        summary = f"indexed {sum(entry.samples for entry in entries):,} samples in {len(entries)} shards: {places}"
    for error in errors:
        print(error, file=sys.stderr)
    print(summary)
    return 1 if errors else 0


def _columns(arguments: argparse.Namespace) -> list[Column]:
    names = [name.strip().removeprefix("json.") for listed in arguments.fields for name in listed.split(",")]
    columns: list[Column] = [*DEFAULT_COLUMNS, *(JsonField(name) for name in names if name)]
    if (spec := size_spec(arguments.size)) is not None:
        kinds = list(DEFAULT_COLUMNS)
        if isinstance(spec, dict):
            kinds = kinds[:1] if "height" in spec else kinds[1:]
        columns += [replace(column, spec=spec) for column in kinds]
    return columns


def _part(text: str) -> slice:
    """Part N is part 0, so that jobs may count from 0 or from 1."""
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if found is None or not int(found[1]) <= int(found[2]) > 0:
        raise argparse.ArgumentTypeError(f"must be I/N, with I from 0 to N-1 or from 1 to N, not {text!r}")
    return slice(int(found[1]) % int(found[2]), None, int(found[2]))
