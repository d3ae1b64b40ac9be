"""Decode every sample, compare it with its index, and list the bad ones. Exits with 1 if there are any."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from ..catalog.columns import DEFAULT_COLUMNS
from ..catalog.manifest.file import Manifest
from ..catalog.manifest.places import is_manifest
from ..catalog.tar.checking import Bad, check_samples, keys_tell_apart
from ..catalog.tar.index_store import IndexStore
from ..catalog.tar.indexing import Entry, index_shards
from ..core.checks import whole
from ..core.naming import sample_name, shown
from ..sizing.measure import Measure
from ..storage.files import written_whole
from ..storage.urls import expand
from .options import add_shard_arguments, size_spec

_DEFAULT = Path("bad-samples.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, "paths or URLs: patterns, globs, folders or manifests")
    add = parser.add_argument
    add("-o", "--output", type=_table, help=f"the .jsonl table of bad samples (default: {_DEFAULT}, if there are any)")
    add("--workers", type=int, help="samples decoded at once (default: one for each CPU)")


def run(arguments: argparse.Namespace) -> int:
    workers = None if arguments.workers is None else whole("--workers", arguments.workers)
    given = expand(arguments.shards, {})
    manifests = {url: Manifest(url, {}) for url in given if is_manifest(url)}
    urls = [each for url in given for each in (manifests[url].shard_urls() if url in manifests else [url])]
    store = IndexStore.at(arguments.index_dir)
    found = index_shards(list(dict.fromkeys(urls)), store, DEFAULT_COLUMNS, workers=workers, read=False)
    entries = [indexed.entry for indexed in found if indexed.entry]
    faults = [str(error) for indexed in found for error in indexed.errors]
    faults += [fault for manifest in manifests.values() for fault in _outdated(manifest, entries)]
    bad: list[Bad] = []
    total = sum(entry.samples for entry in entries)
    with tqdm(total=total, desc="checking", unit="sample", delay=1) as progress:
        for checked in check_samples(entries, _stated(arguments.size), workers):
            if lines := [f"sample {sample_name(each.key, each.shard)} {each.problem}" for each in checked.bad]:
                progress.write("\n".join(map(_printable, lines)))
            bad += checked.bad
            faults += [checked.error] if checked.error else []
            progress.update(checked.samples)
    for fault in (faults := list(dict.fromkeys(faults))):
        print(_printable(fault))
    summary = f"checked {total:,} samples in {len(found):,} shards: {len(bad):,} bad"
    print(summary + f", and {len(faults)} fault(s) of whole shards" * bool(faults))
    if bad or arguments.output:
        _write(path := arguments.output or _DEFAULT, bad)
    if bad:
        print(f"to leave them out:\n{_recipe(str(path), entries, bad)}")
    return 1 if bad or faults else 0


def _stated(text: str | None) -> list[Measure]:
    if (spec := size_spec(text)) is None:
        return []
    if isinstance(spec, dict):
        return [Measure(spec, "picture" if "height" in spec else "length")]
    return [Measure(spec, "length" if "json." in spec else "any")]


def _outdated(manifest: Manifest, entries: Sequence[Entry]) -> Iterator[str]:
    by_url = {entry.url: entry for entry in entries}
    for number, url in enumerate(manifest.shard_urls()):
        entry, listed = by_url.get(url), manifest.listed(number)
        if entry and (entry.content != listed.content or len({entry.fingerprint, listed.fingerprint} - {""}) > 1):
            yield (
                f"shard {shown(url)} changed after manifest {shown(manifest.url)} was written; restore it, or "
                "bring the manifest up to date with `wds-stages index SHARDS --manifest FILE`"
            )


def _table(text: str) -> Path:
    """No CSV, since a spreadsheet would take a key such as -x1 for a formula."""
    if (path := Path(text)).suffix.lower() != ".jsonl":
        raise argparse.ArgumentTypeError(f"must end in .jsonl, not {text!r}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def _printable(text: str) -> str:
    """A key may hold any bytes, and a terminal would obey some."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _write(path: Path, bad: Sequence[Bad]) -> None:
    """A joined column replaces a field of its name, so these have names that no dataset uses."""
    with written_whole(path) as file:
        for each in {each[:2]: each for each in bad}.values():
            row = {"key": each.key, "bad_shard": each.shard, "bad_reason": _printable(each.problem)}
            file.write(json.dumps(row).encode() + b"\n")
        if not bad:  # only a row can name the columns, and no sample's key ends in a dot
            file.write(json.dumps({"key": ".", "bad_shard": None, "bad_reason": None}).encode() + b"\n")


def _recipe(path: str, entries: Sequence[Entry], bad: Sequence[Bad]) -> str:
    """A table's keys must be text, and `join` would take out the good samples that share one."""
    if all(each.key.isprintable() and each.shard.isprintable() for each in bad) and keys_tell_apart(entries, bad):
        return f'    shards = shards.join({path!r}, missing="none").where("bad_reason IS NULL")'
    return (
        f'    bad = {{(row["bad_shard"], row["key"]) for row in map(json.loads, open({path!r}))}}\n'
        "    shards = shards.where(lambda row: (row.url, row.key) not in bad)"
    )
