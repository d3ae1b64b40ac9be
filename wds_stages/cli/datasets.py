"""The options of `plan` that say which samples there are, and how they are mixed and shuffled."""

from __future__ import annotations

import argparse
import os
import re
from typing import Any

from ..execution.planned.dataset import PlannedDataset
from ..execution.planned.mix import mix
from .options import open_shards

_SHUFFLES = {"lanes": True, "full": "full", "none": False}


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shuffle", choices=_SHUFFLES, default="lanes")
    add("--block-size", type=int, help="as given to IndexedShards, so that the counts serve the run")
    add = parser.add_argument_group(
        "a mix", "Each of the shards' arguments is a part, as NAME=SHARDS or SHARDS."
    ).add_argument
    add("--weights", metavar="W,W,...", help="each part's share: in their order, or as NAME=W")
    add("--repeats", metavar="R,R,...", help="passes over each part, likewise")
    add("--temperature", type=float)
    add("--by", choices=("samples", "length"), default="samples", help="what shares count")
    add("--total", type=float, help="the epoch's size in that unit")


def open_dataset(arguments: argparse.Namespace) -> PlannedDataset:
    shuffle = _SHUFFLES[arguments.shuffle]
    options: dict[str, Any] = {"shuffle": shuffle, "block_size": arguments.block_size}
    amounts = {name: _numbers(name, getattr(arguments, name)) for name in ("weights", "repeats")}
    amounts |= {"temperature": arguments.temperature, "total": arguments.total}
    parts = [_named(text) for text in arguments.shards]
    if all(value is None for value in amounts.values()) and all(name == urls for name, urls in parts):
        return open_shards(arguments, **options)
    named: dict[str, list[str]] = {}
    for name, urls in parts:
        named.setdefault(name, []).append(urls)
    datasets = {name: open_shards(arguments, urls=urls, **options) for name, urls in named.items()}
    return mix(datasets, by=arguments.by, shuffle=options["shuffle"], **amounts)


def _named(text: str) -> tuple[str, str]:
    """A folder may be called lang=en, so a path that exists is never taken for a name."""
    found = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (found[1], found[2]) if found and not os.path.exists(text.partition("/")[0]) else (text, text)


def _numbers(option: str, text: str | None) -> Any:
    if text is None:
        return None
    cells = [cell.rpartition("=") for cell in re.split(r"[,;\s]+", text.strip())]
    try:
        numbers = [float(number) for *_, number in cells]
    except ValueError:
        raise ValueError(f"--{option} takes one number for each part, as 3,1 or photos=3,art=1, not {text!r}") from None
    return dict(zip((name for name, *_ in cells), numbers)) if "=" in text else numbers
