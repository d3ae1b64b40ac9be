"""The options of `plan` that say which samples there are, and how they are mixed and shuffled."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..catalog.choose.join import MISSING
from ..execution.planned.dataset import PlannedDataset
from ..execution.planned.mix import mix
from ..plans.population import Shuffle
from .options import open_shards

_SHUFFLES: dict[str, Shuffle] = {"lanes": True, "full": "full", "none": False}


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shuffle", choices=_SHUFFLES, default="lanes")
    add("--block-size", type=int, help="as given to IndexedShards, so that the counts serve the run")
    add("--seed", type=int, default=0, help="likewise, as given to mix")
    add = parser.add_argument_group(
        "choosing samples", "Tables are joined first, then filters apply. After NAME=, either is for that part alone."
    ).add_argument
    add("--where", action="append", default=[], metavar="SQL", help='such as "width >= 512 AND score > 5"')
    add("--join", action="append", default=[], metavar="TABLE", help="Parquet, CSV or JSON Lines: a file or a pattern")
    add("--on", default="key", help="the tables' column of keys, or several, as shard,key (default: key)")
    add("--to", default="key", help="the samples' columns that those match, as uid or url,key (default: key)")
    add("--missing", choices=MISSING, default="error", help="what a sample with no row gets")
    add("--group-by", metavar="FIELD", help="mix a part for each value of this field")
    add = parser.add_argument_group(
        "a mix", "Each of the shards' arguments is a part, as NAME=SHARDS or SHARDS."
    ).add_argument
    add("--weights", metavar="W,W,...", help="each part's share: in their order, or as NAME=W")
    add("--repeats", metavar="R,R,...", help="passes over each part, likewise")
    add("--temperature", type=float)
    add("--by", choices=("samples", "length"), default="samples", help="what shares count")
    add("--total", type=float, help="the epoch's size in that unit")
    add(
        "--phase", action="append", metavar="TOTAL:W,W,...", help="one epoch's size and weights; repeat it for the next"
    )


def refuse_choosing(arguments: argparse.Namespace) -> None:
    """For a CSV of sizes, in which they would be passed over without a word."""
    for name in ("where", "join", "group_by", "weights", "repeats", "temperature", "total", "phase"):
        if getattr(arguments, name):
            raise ValueError(f"--{name.replace('_', '-')} needs shards, and a CSV holds only sizes; pass the shards")


def open_dataset(arguments: argparse.Namespace) -> PlannedDataset:
    shuffle = _SHUFFLES[arguments.shuffle]
    amounts = {name: _numbers(name, getattr(arguments, name)) for name in ("weights", "repeats")}
    amounts |= {"temperature": arguments.temperature, "total": arguments.total}
    amounts["phases"] = arguments.phase and [_phase(text) for text in arguments.phase]
    parts = [_named(text) for text in arguments.shards]
    weighted = any(value is not None for value in amounts.values())
    mixed = any(name != urls for name, urls in parts) or (weighted and not arguments.group_by)
    named: dict[Any, list[str]] = {}
    for name, urls in parts:
        named.setdefault(name if mixed else None, []).append(urls)
    datasets = {name: _chosen(arguments, name, named, shuffle) for name in named}
    if arguments.group_by:
        if mixed:
            raise ValueError("--group-by makes the parts of the mix, so give the shards without NAME=")
        datasets = {str(value): group for value, group in datasets[None].group_by(arguments.group_by).items()}
    elif not mixed:
        return datasets[None]
    return mix(datasets, by=arguments.by, shuffle=shuffle, seed=arguments.seed, **amounts)


def _chosen(
    arguments: argparse.Namespace, name: Any, named: Mapping[Any, list[str]], shuffle: Shuffle
) -> PlannedDataset:
    """One part, after its joins and filters."""

    def own(texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            part, equals, rest = text.partition("=")
            if not (equals and part in named):
                yield text
            elif part == name:
                yield rest

    dataset: PlannedDataset = open_shards(
        arguments, arguments.seed, urls=named[name], shuffle=shuffle, block_size=arguments.block_size
    )
    if home := dataset.source.shards.counts_home:
        home.uploads = True
    for table in own(arguments.join):
        on, to = tuple(arguments.on.split(",")), tuple(arguments.to.split(","))
        dataset = dataset.join(table, on=on, to=to, missing=arguments.missing)
    for text in own(arguments.where):
        dataset = dataset.where(text)
    return dataset


def _named(text: str) -> tuple[str, str]:
    """A folder may be called lang=en, so a path that exists is never taken for a name."""
    found = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (found[1], found[2]) if found and not os.path.exists(text.partition("/")[0]) else (text, text)


def _phase(text: str) -> tuple[float, Any]:
    total, _, weights = text.partition(":")
    try:
        return float(total), _numbers("phase", weights.strip())
    except ValueError:
        raise ValueError(f"--phase takes a total and weights, as 9e9:9,1 or 9e9:web=9,code=1, not {text!r}") from None


def _numbers(option: str, text: str | None) -> Any:
    if text is None:
        return None
    cells = [cell.rpartition("=") for cell in re.split(r"[,;\s]+", text.strip())]
    try:
        numbers = [float(number) for *_, number in cells]
    except ValueError:
        raise ValueError(f"--{option} takes one number for each part, as 3,1 or photos=3,art=1, not {text!r}") from None
    return dict(zip((name for name, *_ in cells), numbers)) if "=" in text else numbers
