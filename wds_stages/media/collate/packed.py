"""Collates rows of packed tokens."""

from __future__ import annotations

import itertools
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
from ..needs import IGNORED, LOSS_MASKS, PER_TOKEN, TOKEN_TYPES, Needs
from . import as_tensor, empty_batch
from .beside import Beside, bare, places_of
from .sequences import bad_sample, collate_error, collate_rest, path_to, sequence, stored_vectors, value_at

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


def places(rows: Sequence[Sequence[Any]], lengths: Sequence[int] | Array) -> tuple[Array, list[int], int]:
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
    concat: tuple[str, ...] = ()
    per_token: tuple[str, ...] = ()

    @property
    def needs(self) -> Needs:
        tokens, labels = self.key or "input_ids", self.labels or "labels"
        names = (labels, *self.per_token, *(name for name in PER_TOKEN if name != "labels" or labels != tokens))
        along = [place for name in names for place in places_of(name, tokens)]
        return Needs(rows=True, tokens=tokens, per_token=tuple(along), labels=labels, whole=self.concat)

    def __call__(self, rows: Sequence[Sequence[Any]]) -> dict[Any, Any]:
        samples = samples_of(rows, "pack_collate")
        key = self.key or _only_array(samples[0], self.prefer)
        tokens, lengths = _joined(samples, key)
        beside = Beside(samples, key, lengths, parse=bool(self.concat or self.per_token))
        columns = {"input_ids": tokens, "labels": self._targets(samples, key, tokens, beside)}  # all end to end
        counts = np.array(lengths)
        columns["seq_idx"] = np.arange(len(samples), dtype=np.int32).repeat(counts)
        for name in (*TOKEN_TYPES, *self.per_token):
            if (found := beside.per_token(name, 0, flat=False)) is not None or name in self.per_token:
                columns[bare(name)] = np.zeros(len(tokens), np.int64) if found is None else found
        kept, firsts = _documents(samples, counts, beside)
        if kept is not None:
            columns = {name: values[kept] for name, values in columns.items()}
            counts = np.bincount(columns["seq_idx"], minlength=len(samples))
        total = len(columns["seq_idx"])
        sizes = np.concatenate([firsts[1:], [total]])[: len(firsts)] - firsts  # documents
        columns["position_ids"] = np.arange(total) - firsts.repeat(sizes)

        starts, used, width = places([samples] if self.flatten else rows, counts)
        fills = {"input_ids": self.value, "labels": IGNORED, "seq_idx": -1}
        made: dict[str, Any] = {
            name: _in_rows(values, used, width, fills.get(name, 0), _wide(name, values))
            for name, values in columns.items()
        }
        labels, owners = made["labels"].numpy().reshape(-1), columns["seq_idx"][firsts]
        for at in [at for at, sample in enumerate(samples) if not sample.get("__real__", True)]:
            labels[starts[at] : starts[at] + counts[at]] = IGNORED
        heads = firsts + (starts - counts.cumsum() + counts)[owners]  # where the documents begin in the rows
        if beside.read and ((labels[heads] != IGNORED) & (labels[heads] != columns["input_ids"][firsts])).any():
            made["__first_labels__"] = torch.from_numpy(labels[heads])  # for a model that tags each token
        labels[heads] = IGNORED
        if self.flatten:
            made["cu_seq_lens_q"] = made["cu_seq_lens_k"] = torch.tensor([*firsts.tolist(), width], dtype=torch.int32)
            made["max_length_q"] = made["max_length_k"] = int(sizes.max(initial=0))
        for name in self.concat:
            own = [(s, np.atleast_1d(a)) for s, a in zip(samples, beside.each(name) or ()) if a is not None and a.size]
            made |= {bare(name): _concatenated(name, own)} if own else {}
        taken = [key, *(name for name in beside.read if bare(name) not in LOSS_MASKS)]
        gone = {*taken, *self.concat}
        return {name: value for name, value in collate_rest(samples, taken).items() if name not in gone} | made

    def _targets(self, samples: Sequence[Any], key: str, tokens: Array, beside: Beside) -> Array:
        """A sample's own labels, or else its tokens, less those that a mask leaves out."""
        if self.labels is not None and bare(self.labels) == bare(key):
            return tokens
        named = [] if self.labels is None else [self.labels]
        if named and (lacking := _lacking(samples, named[0])):
            raise bad_sample(
                lacking,
                f"has no {self.labels!r} to collate; correct labels=, or leave it out, and samples with no "
                '"labels" learn their own tokens',
            )
        masks, source = list(LOSS_MASKS), self.labels or "labels"
        if bare(source) in LOSS_MASKS or (named and sequence(samples[0], source, "labels").dtype in (bool, torch.bool)):
            masks, source = [*masks, source], "labels"
        targets = beside.per_token(source, tokens, what="labels")
        if targets is not None and targets.dtype.kind == "f":
            for sample, own in zip(samples, beside.each(source) or ()):
                if own is not None and (own % 1).any():
                    raise bad_sample(sample, f"has a {source!r} that is no list of tokens; store whole numbers")
        targets = tokens if targets is None else targets
        for name in masks:
            if (mask := beside.per_token(name, 1)) is not None:
                targets = np.where(mask != 0, targets.astype(np.int64), IGNORED)
        return targets


def _lacking(samples: Sequence[Any], key: str) -> Any:
    """A sample without that field, if there is one."""
    stored = f"{key}.npy"
    return next((sample for sample in samples if sample.get(stored) is None and not path_to(sample, key)), None)


def _documents(samples: Sequence[Any], sizes: Array, beside: Beside) -> tuple[Array | None, Array]:
    """Which tokens are no padding (None for all), and where among those each document begins.

    A stored row may hold several: its `position_ids` start again, its `attention_mask` numbers them, or TRL's
    `seq_lengths` lists them.
    """
    starts = sizes.cumsum() - sizes
    mask, listed = beside.per_token("attention_mask", 1), beside.each("seq_lengths")
    positions = beside.per_token("position_ids", np.arange(sizes.sum())) if beside.each("position_ids") else None
    if mask is None and positions is None and listed is None:
        return None, starts[sizes > 0]
    begins = np.zeros(sizes.sum() + 1, bool)
    begins[starts] = True
    for sample, start, length, own in zip(samples, starts, sizes, listed or ()):
        if own is not None:
            if own.sum() != length or (own < 0).any():
                raise bad_sample(sample, f"has seq_lengths that sum to {own.sum()}, for {length} tokens; correct them")
            begins[start + np.cumsum(own, dtype=np.int64)] = True
    kept = np.arange(sizes.sum()) if mask is None else np.flatnonzero(mask)
    begins = np.diff(np.cumsum(begins)[kept], prepend=0) > 0
    if positions is not None:
        begins[1:] |= np.diff(positions[kept].astype(np.int64)) != 1
    if mask is not None:
        begins[1:] |= mask[kept][1:] != mask[kept][:-1]
    return None if len(kept) == sizes.sum() else kept, np.flatnonzero(begins)


def _concatenated(name: str, found: Sequence[tuple[Any, Array]]) -> torch.Tensor:
    """Of some samples' arrays."""
    for sample, array in found:
        if array.shape[1:] != (first := found[0][1]).shape[1:]:
            problem = f"has a {name!r} of shape {array.shape}, which cannot follow another sample's of {first.shape}"
            raise collate_error(sample, f"{problem}; make them differ only along the first axis")
    kind = _wide(name, np.empty(0, np.result_type(*{array.dtype for _, array in found})))
    batch = empty_batch((sum(len(array) for _, array in found), *first.shape[1:]), kind)
    np.concatenate([array for _, array in found], out=batch.numpy(), casting="unsafe")
    return batch


def _wide(name: str, values: Array) -> torch.dtype:
    """Models index with int64. Bytes stay bytes where they may be pixels, and floats stay as they are."""
    if name == "seq_idx":
        return torch.int32
    indices = name in ("input_ids", "labels", *TOKEN_TYPES) or (values.dtype.kind in "iu" and values.dtype != np.uint8)
    return torch.int64 if indices else as_tensor(np.empty(0, values.dtype)).dtype


def _joined(samples: Sequence[Any], key: str) -> tuple[Array, list[int]]:
    """The samples' tokens end to end, and how many each has."""
    if (stored := stored_vectors(samples, key)) and stored.dtype.kind in "iu":
        return stored.joined(), stored.lengths
    tokens = [_tokens(sample, key) for sample in samples]
    return np.concatenate(tokens, dtype=np.int64, casting="unsafe"), list(map(len, tokens))


def _in_rows(values: Array, used: list[int], width: int, fill: int, dtype: torch.dtype) -> torch.Tensor:
    """Rows × width, where each row takes the next `used` values."""
    batch, start = empty_batch((len(used), width, *values.shape[1:]), dtype), 0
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


def _tokens(sample: Any, key: str) -> Array:
    tokens = sequence(sample, key, "key")
    tokens = tokens if isinstance(tokens, np.ndarray) else as_array(tokens)
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and len(tokens)):
        problem = f"has a {key!r} of {tokens.dtype} with shape {tokens.shape}, which is no list of tokens"
        raise bad_sample(sample, f"{problem}; store whole numbers along one axis, or pass a collate of your own")
    return tokens


@factory
def pack_collate(
    key: str = "input_ids",
    *,
    labels: str | None = None,
    flatten: bool = False,
    value: int = 0,
    concat: Iterable[str] = (),
    per_token: Iterable[str] = (),
) -> PackCollate:
    """A collate for `pack_batched` that gives `input_ids`, `labels`, `position_ids` and `seq_idx`, rows × capacity.

    It honours what is stored beside the tokens: `labels`, `assistant_masks`, `completion_mask`, the padding that an
    `attention_mask` marks, and `position_ids` that start again. Labels are not shifted, and are −100 at each
    document's start, on padding and throughout a repeat. `seq_idx` is a token's sample, counted through the batch,
    and −1 on padding. Other fields stay one entry a sample.

    Args:
        key: the tokens, decoded or as `.npy` bytes; "ids" also finds the field "ids.npy".
        labels: a field that every sample must have, of targets or a mask. Name the tokens to learn them all. By
            default a sample learns its "labels" if it has them, and else its tokens.
        flatten: gives one row with no padding, and adds `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and
            `max_length_k`, as transformers' DataCollatorWithFlattening does.
        value: the token in the padding.
        concat: fields to join along their first axis, such as "pixel_values" and "image_grid_thw". A sample may
            lack them, and so does a batch of such samples.
        per_token: more fields with one entry a token, to pack as the tokens are. They are 0 on padding, and for a
            sample that lacks them.

    >>> batch = pack_collate()([[{"input_ids": [5, 6]}, {"input_ids": [7, 8]}], [{"input_ids": [9, 9, 9]}]])
    >>> batch["labels"].tolist(), batch["seq_idx"].tolist()
    ([[-100, 6, -100, 8], [-100, 9, 9, -100]], [[0, 0, 1, 1], [2, 2, 2, -1]])
    """
    if not isinstance(key, str) or not isinstance(labels, (str, type(None))):
        raise TypeError('key and labels must name fields, as in collate=pack_collate("input_ids", labels="labels")')
    joined, along = _names("concat", concat), _names("per_token", per_token)
    made = [bare(key), "input_ids", "labels", "position_ids", "seq_idx", "attention_mask", *map(bare, joined + along)]
    for at, name in enumerate(made[6:], 6):
        if name in made[:at]:
            raise ValueError(f"pack_collate already takes care of {name!r}; leave it out of concat or per_token")
    return PackCollate(key, labels, bool(flatten), whole("value", value, -(2**63)), None, joined, along)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'{argument} must be a list of fields, as in concat=["pixel_values"], not {given!r}')
    return names
