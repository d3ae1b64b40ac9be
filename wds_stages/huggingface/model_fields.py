"""Gives a batch's fields the names, the padding and the labels that a model expects."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..core.naming import sample_name
from ..media.arrays import as_array, is_npy, shape_of
from ..media.collate import as_tensor
from ..media.collate.beside import numbers_in
from ..media.needs import IGNORED, LOSS_MASKS, PER_TOKEN
from .model import Model

_STORED = re.compile(r"(\w+)\.(?:npy|pth|json|cls)(_mask|)")
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32)


def renamed(fields: Mapping[Any, Any], main: str, names: Collection[str]) -> dict[Any, Any]:
    """Adds those of `names` that are stored with an ending, or stand beside `main` in a dict such as an .npz.

    >>> renamed({"ids.npy": 1, "ids.npy_mask": 2, "other.npy": 3}, "ids", ["ids"])
    {'ids': 1, 'ids_mask': 2, 'ids.npy': 1, 'ids.npy_mask': 2, 'other.npy': 3}
    """
    found: dict[Any, Any] = {}
    for name, value in fields.items():
        if (match := _STORED.fullmatch(str(name))) and match[1] in names:
            found[match[1] + match[2]] = value
        elif isinstance(value, Mapping) and main in value:
            found |= {inner: value[inner] for each in names for inner in (each, f"{each}_mask") if inner in value}
    return found | dict(fields)


def with_json(fields: Mapping[Any, Any], names: Collection[str]) -> dict[Any, Any]:
    """Adds those of `names` that are in the samples' JSON, decoded or not. A sample's own field comes first.

    >>> with_json({"json": [b'{"label": 1}', None], "label": [None, 0]}, ["label"])["label"]
    [1, 0]
    """
    result, stored = dict(fields), fields.get("json")
    if isinstance(stored, Mapping):
        columns = {name: stored[name] for name in names if isinstance(stored.get(name), (list, torch.Tensor))}
        stored = [dict(zip(columns, values)) for values in zip(*columns.values())]
    each = list(map(numbers_in, stored)) if isinstance(stored, list) else []
    for name in names:
        own = result.get(name, [None] * len(each))
        if isinstance(own, list) and any(name in numbers for numbers in each):
            result[name] = [numbers.get(name) if value is None else value for value, numbers in zip(own, each)]
    return result


def is_mask(mask: Any, values: Any) -> bool:
    return isinstance(mask, torch.Tensor) and isinstance(values, torch.Tensor) and mask.shape == values.shape[:2]


def stacked(value: Any) -> Any:
    """`.npy` files of one shape, as a collate would have given them had they been decoded."""
    files = isinstance(value, list) and all(map(is_npy, value)) and len(set(map(shape_of, value))) == 1
    return as_tensor(np.stack(list(map(as_array, value)))) if files else value


def widened(value: Any) -> Any:
    return value.long() if isinstance(value, torch.Tensor) and value.dtype in _NARROW else value


def learn_tokens(fields: dict[str, Any]) -> None:
    """For a causal model: with no labels it learns its tokens. Neither padding nor what a mask leaves out is learnt."""
    if "shift_labels" in fields or not isinstance(
        labels := fields.get("labels", fields.get("input_ids")), torch.Tensor
    ):
        return
    for name in ("attention_mask", *LOSS_MASKS):
        if is_mask(fields.get(name), labels) and labels.ndim == 2:
            labels = labels.masked_fill(fields[name] == 0, IGNORED)
    fields["labels"] = labels


def mask_padding(fields: dict[str, Any], model: Model, batch: Mapping[str, Any]) -> None:
    """For a row a sample: keeps padding out of attention and of the loss."""
    main, mask = fields.get(model.main), fields.get(f"{model.main}_mask")
    if model.stock and isinstance(main, torch.Tensor):
        # Where the collate made no mask, stored rows are as long as the batch's, and its own mask is the only one.
        known = next((each for each in (mask, fields.get("attention_mask")) if is_mask(each, main)), None)
        _pad_the_rest(fields, torch.ones(main.shape[:2]) if known is None else known, model, batch)
    if "attention_mask" not in fields and is_mask(mask, main) and (model.shifts or "attention_mask" in model.named):
        fields["attention_mask"] = fields[f"{model.main}_mask"].long()
    if not model.stock:
        return
    if isinstance(fields.get("labels"), torch.Tensor):
        fields["labels"] = _labels(fields["labels"], fields.get("labels_mask"), model)
    if model.shifts:
        learn_tokens(fields)
    if not is_mask(mask := fields.get("attention_mask"), fields.get("input_ids")):
        return
    padding = fields["attention_mask"] == 0
    # A classifier finds a row's last token by the padding token.
    if not model.shifts and isinstance(pad := getattr(model.config, "pad_token_id", None), int) and pad >= 0:
        fields["input_ids"] = fields["input_ids"].masked_fill(padding, pad)
    if padding[:, :1].any():
        _start_after_padding(fields, ~padding, model)


def _pad_the_rest(fields: dict[str, Any], mask: torch.Tensor, model: Model, batch: Mapping[str, Any]) -> None:
    """Makes tensors of the labels and their like that were not among the collate's keys."""
    for name in fields.keys() & set(PER_TOKEN):
        value = fields[name]
        if f"{name}_mask" in fields or is_mask(mask, value) or not isinstance(value, (list, torch.Tensor)):
            continue
        own_length = name == "labels" and not model.shifts  # they may be a sample's classes, or a transcript
        if isinstance(value, torch.Tensor) and (own_length or value.ndim != 2):
            continue
        if (rows := _tensors(value)) is None:
            continue
        if own_length and None in rows:
            lacking = [row is None for row in rows].index(True)
            raise ValueError(
                f"sample {sample_name(batch['__key__'][lacking], batch['__url__'][lacking])} has no label, though "
                "others in its batch do, and this model cannot learn from its input alone; give it one in the "
                "transform, or leave such samples out with where()"
            )
        whole = [_absent(name, fields[model.main][at], mask[at]) if row is None else row for at, row in enumerate(rows)]
        if own_length and (model.seq2seq or model.ctc) and whole[0].ndim:
            fields[name] = torch.nn.utils.rnn.pad_sequence(whole, batch_first=True, padding_value=IGNORED)
        elif [row.shape for row in whole] == [(count,) for count in mask.count_nonzero(1).tolist()]:
            values = torch.cat(whole)
            fields[name] = values.new_full(mask.shape, IGNORED * (name == "labels")).masked_scatter(mask != 0, values)
        elif len({row.shape for row in whole}) == 1 and (own_length or whole[0].shape == mask.shape[1:]):
            kind = torch.float32 if any(row.is_floating_point() for row in whole) else torch.int64
            fields[name] = torch.stack([row.to(kind) for row in whole])
        elif isinstance(value, list) or name in LOSS_MASKS:
            raise ValueError(
                f"the batch's {name} differ in length, and are not one for each of its {model.main}; name them "
                f"too, as in collate=ws.dict_collate_and_pad([{model.main!r}, {name!r}])"
            )


def _tensors(values: Sequence[Any] | torch.Tensor) -> list[torch.Tensor | None] | None:
    """Each sample's numbers, decoded or not, with None for a sample that has none; None if they are no numbers."""

    def one(value: Any) -> torch.Tensor:
        value = json.loads(value) if isinstance(value, bytes) and not is_npy(value) else value
        tensor = as_tensor(as_array(value).copy())
        return tensor if tensor.is_floating_point() else tensor.long()

    try:
        return [None if value is None else one(value) for value in values]
    except (TypeError, ValueError):
        return None


def _absent(name: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """What stands for a field in a sample that lacks it."""
    tokens = tokens[mask != 0]
    if name in ("labels", "position_ids"):
        return tokens if name == "labels" else torch.arange(len(tokens))
    return torch.full((len(tokens),), int(name in ("attention_mask", *LOSS_MASKS)))


def _labels(labels: torch.Tensor, mask: Any, model: Model) -> torch.Tensor:
    """In the type that the loss takes, with -100 on padding."""
    problem = getattr(model.config, "problem_type", None)
    scores = problem in ("regression", "multi_label_classification") and not model.shifts
    labels = labels.float() if scores or labels.dtype == torch.float64 else widened(labels)
    spectrogram = model.seq2seq and labels.ndim == 3
    if not is_mask(mask, labels) or not (spectrogram or (labels.ndim == 2 and labels.dtype == torch.int64)):
        return labels
    if not model.seq2seq:
        return labels.masked_fill(mask == 0, IGNORED)
    result = torch.full_like(labels, IGNORED)  # a decoder begins at the first column, so its padding goes last
    result[torch.arange(mask.shape[1]) < mask.count_nonzero(1)[:, None]] = labels[mask != 0]
    return result


def _start_after_padding(fields: dict[str, Any], real: torch.Tensor, model: Model) -> None:
    """A row that is padded on the left still begins at position 0, and nothing predicts its first token."""
    before = real.long().cumsum(1) - real.long()  # rows × columns: the real tokens to the left
    if model.shifts and is_mask(real, fields.get("labels")) and fields["labels"].ndim == 2:
        fields["labels"] = fields["labels"].masked_fill((before == 0) & ~real[:, :1], IGNORED)
    if model.counts_padding:
        fields.setdefault("position_ids", before * real)


def of_repeats(batch: Mapping[Any, Any], labels: torch.Tensor, real: torch.Tensor) -> torch.Tensor | None:
    """Which labels belong to repeats, in a form that broadcasts to them; None if the batch does not tell.

    Samples that share a row are told apart by `seq_idx`, or by `position_ids` that start again.

    >>> flat = {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])}
    >>> of_repeats(flat, torch.ones(1, 5), torch.tensor([False, True])).tolist()
    [[True, True, False, False, False]]
    """
    column = (-1, *[1] * (labels.ndim - 1))
    if len(labels) == len(real):
        return ~real.view(column)
    rows = torch.as_tensor(batch.get("__row__", [-2]))
    if len(labels) == rows[-1] + 1 and not torch.isin(rows[real], rows[~real]).any():
        return torch.isin(torch.arange(len(labels)), rows[~real]).view(column)
    owners, positions = batch.get("seq_idx"), batch.get("position_ids")
    if labels.ndim != 2:
        return None
    if getattr(owners, "shape", None) == labels.shape:
        owners = torch.as_tensor(owners)
    elif getattr(positions, "shape", None) == labels.shape and len(labels) == 1:
        positions = torch.as_tensor(positions)
        owners = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1) - 1
    else:
        return None
    labelled = owners[labels != IGNORED]
    if owners.max() + 1 == real.sum():  # the collate has left the repeats out
        return torch.zeros_like(labels, dtype=torch.bool)
    if owners.max() + 1 < len(real) or (labelled >= len(real)).any():
        return None
    return torch.isin(owners, (~real).nonzero()[:, 0])
