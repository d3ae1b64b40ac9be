"""Collates rows of packed tokens."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..core.checks import whole
from ..core.problem import Problem
from ..core.shape import Array
from .arrays import as_array
from .collate import empty_batch
from .collated import Reads
from .fields import find_field
from .kinds import ARRAY, kind_of
from .sequences import collate_error, collate_rest, path_to, sequence, value_at

IGNORED = -100  # the label that torch's cross entropy skips


class Rows(list[list[Any]]):
    """What a pack's collate is given: a list of rows, each a list of samples, that knows how long a row may be."""

    def __init__(self, rows: Iterable[list[Any]], capacity: float) -> None:
        super().__init__(rows)
        self.capacity = capacity


def samples_of(rows: Sequence[Sequence[Any]], collate: str) -> list[Mapping[Any, Any]]:
    if not len(rows) or not all(isinstance(row, (list, tuple)) for row in rows):
        raise TypeError(f"{collate} takes a list of rows, each a list of samples; use it with pack_batched")
    samples = [sample for row in rows for sample in row]
    if not all(isinstance(sample, (dict, Mapping)) for sample in samples):
        raise TypeError(f"{collate} needs samples that are dicts; leave out .to_tuple() before the stage")
    return samples


def places(rows: Sequence[Sequence[Any]], lengths: Sequence[int]) -> tuple[list[int], int]:
    """Where each sample starts when the rows stand end to end, and a row's width: the capacity, else the longest."""
    starts, used, each = [], [], iter(lengths)
    for row in rows:
        used.append(0)
        for _, length in zip(row, each):
            starts.append(used[-1])
            used[-1] += length
    width = int(getattr(rows, "capacity", max(used)))
    if max(used) > width:
        sample = rows[used.index(max(used))][0]
        problem = f"is in a row of {max(used)}, over the capacity of {width}"
        raise collate_error(sample, f"{problem}; make size= give the length that is collated")
    shifts = np.repeat(np.arange(len(rows)) * width, [len(row) for row in rows])
    return (shifts + starts).tolist(), width


@dataclass(frozen=True)
class PackCollate:
    key: str | None  # None: the one array that the samples hold
    labels: str | None = None
    flatten: bool = False
    value: int = 0
    prefer: str | None = None  # the field that was measured, which is taken for a key of None if it is an array

    @property
    def reads(self) -> Reads:
        return Reads(() if self.key is None else (self.key,))

    def __call__(self, rows: Sequence[Sequence[Any]]) -> dict[Any, Any]:
        samples = samples_of(rows, "pack_collate")
        key = self.key or _only_array(samples[0], self.prefer)
        tokens = [_tokens(sample, key, "key") for sample in samples]
        targets = tokens if self.labels is None else [_tokens(sample, self.labels, "labels") for sample in samples]
        lengths = [len(ids) for ids in tokens]
        if self.labels is None and path_to(samples[0], "labels"):
            warnings.warn(
                'the samples have labels, which are not used; pass pack_collate(labels="labels")', stacklevel=2
            )
        starts, width = places([samples] if self.flatten else rows, lengths)
        shape = (1 if self.flatten else len(rows), width)
        made = {name: empty_batch(shape, torch.int64) for name in ("input_ids", "labels", "position_ids")}
        made["seq_idx"] = empty_batch(shape, torch.int32)
        ids, labels, positions, numbers = (tensor.numpy().reshape(-1) for tensor in made.values())
        ids[:], labels[:], positions[:], numbers[:] = self.value, IGNORED, 0, -1
        count = np.arange(max(lengths))
        for number, (sample, own, target, start, length) in enumerate(zip(samples, tokens, targets, starts, lengths)):
            if len(target) != length:
                raise collate_error(sample, f"has {len(target)} labels for {length} tokens; give one for each token")
            place = slice(start, start + length)
            ids[place], positions[place], numbers[place] = own, count[:length], number
            if sample.get("__real__", True):
                labels[start + 1 : start + length] = target[1:]
        taken = [key] if self.labels is None else [key, self.labels]
        batch = {name: value for name, value in collate_rest(samples, taken).items() if name not in taken} | made
        if self.flatten:
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor([*starts, width], dtype=torch.int32)
            batch["max_length_q"] = batch["max_length_k"] = max(lengths)
        return batch


def _only_array(sample: Mapping[Any, Any], prefer: str | None) -> Any:
    if prefer and (path := path_to(sample, prefer)) and ARRAY is kind_of(prefer, value_at(sample, path)):
        return prefer
    if path_to(sample, "input_ids"):
        return "input_ids"
    try:
        return find_field(sample, None, (), "collate=pack_collate(key")
    except Problem:
        problem = f"has no single field of tokens among {list(sample)}"
        raise collate_error(sample, f'{problem}; name it, as in collate=pack_collate("ids")') from None


def _tokens(sample: Any, key: str, argument: str) -> Array:
    tokens = sequence(sample, key, argument)
    tokens = tokens if isinstance(tokens, np.ndarray) else as_array(tokens)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and len(tokens)):
        problem = f"has a {key!r} of {tokens.dtype} with shape {tokens.shape}, which is no list of tokens"
        raise collate_error(sample, f"{problem}; store whole numbers along one axis, or pass a collate of your own")
    return tokens


def pack_collate(
    key: str = "input_ids", *, labels: str | None = None, flatten: bool = False, value: int = 0
) -> PackCollate:
    """A collate for `pack_batched` that gives `input_ids`, `labels`, `position_ids` and `seq_idx`, rows × capacity.

    It reads tokens from `key` and targets from `labels` (by default, the tokens), decoded or as `.npy` bytes;
    "ids" also finds the field "ids.npy". Labels are not shifted, and are −100 at each sample's start, on
    padding and throughout a repeat. `seq_idx` is a token's sample, counted through the batch, and −1 on
    padding, which holds `value`. Other fields stay one entry a sample.

    `flatten=True` gives one row with no padding, and adds `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and
    `max_length_k`, as transformers' DataCollatorWithFlattening does.

    >>> batch = pack_collate()([[{"input_ids": [5, 6]}, {"input_ids": [7, 8]}], [{"input_ids": [9, 9, 9]}]])
    >>> batch["labels"].tolist(), batch["seq_idx"].tolist()
    ([[-100, 6, -100, 8], [-100, 9, 9, -100]], [[0, 0, 1, 1], [2, 2, 2, -1]])
    """
    if not isinstance(key, str) or not isinstance(labels, (str, type(None))):
        raise TypeError('key and labels must name fields, as in collate=pack_collate("input_ids", labels="labels")')
    return PackCollate(key, labels, bool(flatten), whole("value", value, -(2**63)))
