"""Collates rows of packed tokens."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.checks import whole
from ...core.errors import Problem
from ...core.factory import Made, factory
from ...core.shape import Array
from ..arrays import as_array
from ..fields import find_field
from ..kinds import ARRAY, kind_of
from ..needs import PER_TOKEN, Needs
from . import empty_batch
from .sequences import bad_sample, collate_error, collate_rest, path_to, sequence, stored_vectors, value_at

IGNORED = -100  # the label that torch's cross entropy skips
_MOST_PADDED = 1 << 28  # rows × capacity, which is 7 GiB of tokens' tensors


class PackedRows(list[list[Any]]):
    """What a pack's collate is given: a list of rows, each a list of samples, that knows how long a row may be."""

    def __init__(self, rows: Iterable[list[Any]], capacity: float) -> None:
        super().__init__(rows)
        self.capacity = capacity


def samples_of(rows: Sequence[Sequence[Any]], collate: str) -> list[Mapping[Any, Any]]:
    if not len(rows) or not all(isinstance(row, (list, tuple)) for row in rows):
        raise TypeError(f"{collate} takes a list of rows, each a list of samples; use it with pack_batched")
    samples = list(itertools.chain.from_iterable(rows))
    if not all(issubclass(kind, Mapping) for kind in set(map(type, samples))):
        raise TypeError(f"{collate} needs samples that are dicts; leave out .to_tuple() before the stage")
    return samples


def places(rows: Sequence[Sequence[Any]], lengths: Sequence[int]) -> tuple[Array, list[int], int]:
    """Where each sample starts when the rows stand end to end; how much of each row is used; and a row's width.

    The width is the capacity, or else that of the longest row.

    >>> places([["a"], ["b", "c"]], [2, 1, 3])
    (array([0, 4, 5]), [2, 4], 4)
    """
    counts = np.array([len(row) for row in rows])
    before = np.concatenate([[0], np.cumsum(lengths)])  # samples + 1: the length of all that come earlier
    edges = before[np.concatenate([[0], np.cumsum(counts)])]  # rows + 1: the same
    used = (edges[1:] - edges[:-1]).tolist()
    width = int(getattr(rows, "capacity", max(used)))
    if len(rows) * width > _MOST_PADDED:
        raise ValueError(
            f"{len(rows)} row(s) of {width:,} are over the limit of {_MOST_PADDED:,} in a batch; lower capacity or rows"
        )
    if max(used) > width:
        sample = rows[used.index(max(used))][0]
        problem = f"is in a row of {max(used)}, over the capacity of {width}"
        raise collate_error(sample, f"{problem}; make size= give the length that is collated")
    return before[:-1] + (np.arange(len(rows)) * width - edges[:-1]).repeat(counts), used, width


@dataclass(frozen=True)
class PackCollate(Made):
    key: str | None  # None: input_ids, or else the one array that the samples hold
    labels: str | None = None
    flatten: bool = False
    value: int = 0
    prefer: str | None = None  # the field that was measured, which is taken for a key of None if there are no input_ids

    @property
    def needs(self) -> Needs:
        return Needs(rows=True, tokens=self.key or "input_ids", per_token=(self.labels,) if self.labels else ())

    def __call__(self, rows: Sequence[Sequence[Any]]) -> dict[Any, Any]:
        samples = samples_of(rows, "pack_collate")
        key = self.key or _only_array(samples[0], self.prefer)
        tokens, lengths = _joined(samples, key, "key")
        targets, counts = (tokens, lengths) if self.labels is None else _joined(samples, self.labels, "labels")
        if counts != lengths:
            sample, count, length = next(each for each in zip(samples, counts, lengths) if each[1] != each[2])
            raise bad_sample(sample, f"has {count} labels for {length} tokens; give one for each token")
        if self.labels is None and path_to(samples[0], "labels"):
            warnings.warn(
                'the samples have labels, which are not used; pass pack_collate(labels="labels")', stacklevel=2
            )
        starts, used, width = places([samples] if self.flatten else rows, lengths)
        sizes = np.array(lengths)
        numbers = np.arange(len(samples), dtype=np.int32).repeat(sizes)  # each token's sample
        positions = np.arange(len(tokens)) - (np.cumsum(sizes) - sizes).repeat(sizes)
        made = {
            "input_ids": _in_rows(tokens, used, width, self.value, torch.int64),
            "labels": _in_rows(targets, used, width, IGNORED, torch.int64),
            "position_ids": _in_rows(positions, used, width, 0, torch.int64),
            "seq_idx": _in_rows(numbers, used, width, -1, torch.int32),
        }
        labels = made["labels"].numpy().reshape(-1)
        labels[starts[sizes > 0]] = IGNORED
        for at in [at for at, sample in enumerate(samples) if not sample.get("__real__", True)]:
            labels[starts[at] : starts[at] + lengths[at]] = IGNORED
        taken = [key] if self.labels is None else [key, self.labels]
        batch = {name: value for name, value in collate_rest(samples, taken).items() if name not in taken} | made
        if self.flatten:
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor([*starts.tolist(), width], dtype=torch.int32)
            batch["max_length_q"] = batch["max_length_k"] = max(lengths)
        return batch


def _joined(samples: Sequence[Any], key: str, argument: str) -> tuple[Array, list[int]]:
    """The samples' tokens end to end, and how many each has."""
    if (stored := stored_vectors(samples, key)) and stored.dtype.kind in "iu":
        return stored.joined(), stored.lengths
    tokens = [_tokens(sample, key, argument) for sample in samples]
    return np.concatenate(tokens, dtype=np.int64, casting="unsafe"), list(map(len, tokens))


def _in_rows(values: Array, used: list[int], width: int, fill: int, dtype: torch.dtype) -> torch.Tensor:
    """Rows × width, where each row takes the next `used` values."""
    batch, start = empty_batch((len(used), width), dtype), 0
    for row, count in zip(batch.numpy(), used):
        row[:count], row[count:] = values[start : start + count], fill
        start += count
    return batch


def _only_array(sample: Mapping[Any, Any], prefer: str | None) -> Any:
    if path_to(sample, "input_ids"):
        return "input_ids"
    path = path_to(sample, prefer) if prefer and prefer.removesuffix(".npy") not in PER_TOKEN else None
    if (
        path and ARRAY is kind_of(prefer, value := value_at(sample, path)) and as_array(value).max(initial=0) > 1
    ):  # no mask
        return prefer
    try:
        return find_field(sample, None, (), "collate=pack_collate(key")
    except Problem:
        problem = f"has no single field of tokens among {list(sample)}"
        raise bad_sample(sample, f'{problem}; name it, as in collate=pack_collate("ids")') from None


def _tokens(sample: Any, key: str, argument: str) -> Array:
    tokens = sequence(sample, key, argument)
    tokens = tokens if isinstance(tokens, np.ndarray) else as_array(tokens)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and len(tokens)):
        problem = f"has a {key!r} of {tokens.dtype} with shape {tokens.shape}, which is no list of tokens"
        raise bad_sample(sample, f"{problem}; store whole numbers along one axis, or pass a collate of your own")
    return tokens


@factory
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
