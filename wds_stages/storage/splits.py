"""Tells a folder that is one dataset from one that holds several, such as a training and a test split."""

from __future__ import annotations

import fnmatch
import importlib
import itertools
import os
import re
import string
from collections.abc import Callable, Sequence
from typing import TypeAlias

from braceexpand import braceexpand

from ..core.errors import ShardError

Groups: TypeAlias = dict[str, list[str]]  # the shards of each split

# The words by which Hugging Face's `datasets` finds a split in a file's name.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_REST = "the rest"
_ENERGON = (".nv-meta/split.yaml", ".nv-meta/split.json")
_MOST_SHOWN = 8


def refuse_several(folder: str, shards: Sequence[str], others: Sequence[str], energon: Groups | None) -> None:
    """`shards` are paths from `folder`, and `others` the names of the files beside them."""
    if energon is not None:
        groups, what = energon, "is an Energon dataset, whose .nv-meta divides or excludes its shards"
    elif len(groups := _shar_fields(shards, others)) > 1:
        what = "is in lhotse's Shar format, where each field has its own shards of the same cuts"
    else:
        groups, what = _named_splits(shards), "holds several splits"
    if len(groups) > 1:
        choices = [f"{folder}/{_pattern(own, shards)} ({name})" for name, own in groups.items() if own]
        more = ", and more" * (len(choices) > _MOST_SHOWN)
        raise ShardError(
            f"{folder} {what}; pass one of {', '.join(choices[:_MOST_SHOWN])}{more}, or a list of patterns"
        )


def _grouped(shards: Sequence[str], name_of: Callable[[str], str]) -> Groups:
    groups: Groups = {}
    for shard in shards:
        groups.setdefault(name_of(shard), []).append(shard)
    return groups


def _named_splits(shards: Sequence[str]) -> Groups:
    def split(shard: str) -> str:
        words = re.split(r"[-._ 0-9]+", shard.rpartition("/")[2].lower())
        return " and ".join(sorted({_SPLITS[word] for word in words if word in _SPLITS})) or _REST

    groups = _grouped(shards, split)
    return {} if set(groups) == {"train", _REST} else groups


def _shar_fields(shards: Sequence[str], others: Sequence[str]) -> Groups:
    """Shar has recording.000000.tar and features.000000.tar, most often beside cuts.000000.jsonl.gz."""
    fields = _grouped(shards, lambda shard: shard.rpartition("/")[2].partition(".")[0])
    has_cuts = any(re.fullmatch(r"cuts\.(.*\.)?jsonl(\.gz)?", name) for name in others)
    return fields if has_cuts or {"recording", "features"} & set(fields) else {}


def energon_splits(root: str, shards: Sequence[str], read: Callable[[str], bytes | None]) -> Groups | None:
    """What the `.nv-meta` in `root` says of these shards, which are paths from there. None if there is none."""
    if (text := next(filter(None, (read(f"{root}/{name}") for name in _ENERGON)), None)) is None:
        return None
    if b"split_parts" not in text:  # some servers have a page for every address
        return None
    try:
        listed = importlib.import_module("yaml").safe_load(text)
        split_of = {name: part for part, own in listed["split_parts"].items() for name in _expanded(own)}
        excluded = _expanded(listed.get("exclude"))
    except Exception as error:
        raise ShardError(
            f"{root} is an Energon dataset whose list of splits cannot be read ({error}); "
            "pass the shards of one split as a pattern" + ", or install PyYAML" * isinstance(error, ImportError)
        ) from None
    split_of |= {name.rpartition(".tar/")[0] + ".tar": "with excluded samples" for name in excluded if ".tar/" in name}
    split_of |= dict.fromkeys(excluded, "excluded")
    # The empty group stands for a split, where none of the shards can be taken as they are.
    groups = _grouped(shards, lambda shard: split_of.get(shard, "in no split"))
    return groups if set(groups) & set(listed["split_parts"]) else groups | {"": []}


def _expanded(patterns: Sequence[str] | None) -> list[str]:
    return [name for pattern in patterns or () for name in braceexpand(pattern)]


def _pattern(own: Sequence[str], shards: Sequence[str]) -> str:
    """A glob, or else braces, for just these of the shards.

    >>> _pattern(["a-0.tar", "a-1.tar"], ["a-0.tar", "a-1.tar", "a-val-0.tar"])
    'a-[0-9]*.tar'
    >>> _pattern(["s0.tar", "s1.tar", "s3.tar"], ["s0.tar", "s1.tar", "s2.tar", "s3.tar"])
    's{{0..1},3}.tar'
    """
    endings = {"".join(name.rpartition(".t")[1:]) for name in own}
    ending = endings.pop() if len(endings) == 1 else ""
    start = os.path.commonprefix([name.removesuffix(ending) for name in own]).rstrip(string.digits)  # noqa: RUF071
    for glob in (f"{start}*{ending}", f"{start}[0-9]*{ending}"):
        if fnmatch.filter(shards, glob) == list(own):
            return glob
    middles = [name[len(start) : len(name) - len(ending)] for name in own]
    runs = itertools.groupby(enumerate(middles), lambda at: int(at[1]) - at[0] if at[1].isdecimal() else at)
    spans = [[middle for _, middle in run] for _, run in runs]
    parts = [span[0] if len(span) == 1 else f"{{{span[0]}..{span[-1]}}}" for span in spans]
    return start + (parts[0] if len(parts) == 1 else f"{{{','.join(parts)}}}") + ending
