"""Build the shards' indexes ahead of a run, and a manifest of them."""

from __future__ import annotations

import argparse
import itertools
import os
import pkgutil
import re
import sys
from collections.abc import Sequence
from dataclasses import replace

from ..catalog.columns import DEFAULT_COLUMNS, Column, Computed, JsonField, read_column
from ..catalog.manifest.build import build_manifest
from ..catalog.manifest.file import Manifest
from ..catalog.manifest.places import is_manifest
from ..catalog.tar.index_store import IndexStore
from ..catalog.tar.indexing import Entry, Indexed, index_shards
from ..catalog.tar.reader import load_index
from ..core.naming import sample_name, shown
from ..storage.urls import expand
from .options import add_shard_arguments, size_spec

_MOST_TOLD = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, "paths or URLs: patterns, globs, folders or manifests")
    add = parser.add_argument
    add("--fields", "--field", action="append", default=[], metavar="A,B", help="JSON fields to keep, for where()")
    add("--compute", metavar="MODULE:FUNCTION", help="a function to run ahead for compute(), which keeps its columns")
    add("--id", help="the id that compute() is given for that function (default: MODULE:FUNCTION)")
    add("--manifest", metavar="FILE.wsset", help="write a manifest, or bring one up to date")
    add("--part", type=_part, metavar="I/N", help="do every Nth shard; the same command without --part then merges")
    add("--workers", type=int, help="shards indexed at once, or processes for --compute")


def run(arguments: argparse.Namespace) -> int:
    store, urls, columns = IndexStore.at(arguments.index_dir), expand(arguments.shards, {}), _columns(arguments)
    part, workers, computed = arguments.part, arguments.workers, _computed(arguments)
    columns += [computed] if computed else []
    found: Sequence[Indexed]
    if arguments.manifest:
        built = build_manifest(urls, arguments.manifest, store, columns, part=part, workers=workers)
        errors, found = list(built.errors), built.indexed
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
    usable = computed is None or _tell_of(computed, [indexed.entry for indexed in found if indexed.entry])
    return 0 if usable and not errors else 1


def _computed(arguments: argparse.Namespace) -> Computed | None:
    if arguments.compute is None:
        if arguments.id is not None:
            raise ValueError("--id names the function in --compute; pass that too")
        return None
    if not re.fullmatch(r"[\w.]+:[\w.]+", arguments.compute) or ".py:" in arguments.compute:
        raise ValueError(
            f"--compute takes MODULE:FUNCTION, as in lengths:count for lengths.py, not {arguments.compute!r}"
        )
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(arguments.compute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--compute {arguments.compute} cannot be imported ({error}); run from its folder") from None
    if not callable(found):
        raise ValueError(f"--compute {arguments.compute} is not a function")
    return Computed(found, arguments.id or arguments.compute, retries=True)


def _tell_of(column: Computed, entries: Sequence[Entry]) -> bool:
    """Names the first samples on which the function failed. Gives False if it gave no column for any."""
    failed = 0
    for entry in entries:
        index = load_index(entry)
        problems = read_column(index, column).problems
        for row in itertools.islice(problems, max(0, _MOST_TOLD - failed)):
            print(f"sample {sample_name(index.key(row), entry.url)} {problems[row]}", file=sys.stderr)
        failed += len(problems)
    names = dict.fromkeys(name for entry in entries for name in entry.records[column.id])
    if entries:
        failures = f"; it failed on {failed:,} samples, which will go to the handler" * bool(failed)
        print(f"compute(fn, id={column.name!r}) has {', '.join(names) or 'no columns'}{failures}")
    return bool(names or not entries)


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
