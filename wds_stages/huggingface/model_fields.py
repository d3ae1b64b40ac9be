"""Gives a batch's fields the names and the layout that a model expects."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..media.arrays import as_array
from ..media.collate import as_tensor
from ..media.collate.packed import IGNORED

_STORED = re.compile(r"(\w+)\.(?:npy|pth|json)(_mask|)")


def renamed(fields: Mapping[Any, Any], main: str, names: Collection[str]) -> dict[Any, Any]:
    """Adds those of `names` that are stored with an ending, or stand beside `main` in a dict such as an .npz.

    >>> renamed({"ids.npy": 1, "ids.npy_mask": 2, "other.npy": 3}, "ids", ["ids"])
    {'ids': 1, 'ids_mask': 2, 'ids.npy': 1, 'ids.npy_mask': 2, 'other.npy': 3}
    """
    found: dict[Any, Any] = {}
    for name, value in fields.items():
        if (match := _STORED.fullmatch(str(name))) and match[1] in names:
            found[match[1] + match[2]] = value
        elif main not in fields and isinstance(value, Mapping) and main in value:
            found |= {inner: value[inner] for each in names for inner in (each, f"{each}_mask") if inner in value}
    return found | dict(fields)


def as_rows(value: Any) -> list[torch.Tensor] | None:
    """Each sample's vector, where a field has one for each, stacked or not."""
    if isinstance(value, torch.Tensor):
        return list(value) if value.ndim == 2 else None
    if not isinstance(value, list):
        return None
    try:
        rows = [as_tensor(as_array(each).copy()) for each in value]
    except (TypeError, ValueError):
        return None
    return rows if all(row.ndim == 1 for row in rows) else None


def padded_like(rows: list[torch.Tensor], mask: torch.Tensor, fill: int) -> torch.Tensor | None:
    """None unless each row has a number for each place that the mask marks.

    >>> padded_like([torch.tensor([5]), torch.tensor([6, 7])], torch.tensor([[0, 1], [1, 1]]), -100).tolist()
    [[-100, 5], [6, 7]]
    """
    if list(map(len, rows)) != mask.count_nonzero(1).tolist():
        return None
    values = torch.cat([row if row.is_floating_point() else row.long() for row in rows])
    return values.new_full(mask.shape, fill).masked_scatter(mask != 0, values)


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
