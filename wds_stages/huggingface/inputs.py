"""Turns a stage's batch into the keywords of a model whose loss is a mean, and which knows nothing of repeats."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..media.collate.packed import IGNORED
from .model_fields import as_rows, of_repeats, padded_like, renamed

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32)


class Inputs(NamedTuple):
    keywords: dict[str, Any]
    items: int  # what the loss is a mean over: real labels, else real samples
    samples: list[int]  # the places in the batch of the real samples
    packed: bool  # samples may share a row


@dataclass(frozen=True)
class ModelInputs:
    taken: Collection[str] | None  # the keywords to pass, or None for all
    named: Collection[str]  # the model's own parameters
    main: str
    label: str
    shifts: bool  # the loss leaves out each row's first label
    stock: bool  # the model keeps transformers' conventions: it skips the label -100, and parts a pack by position_ids
    counts_padding: bool  # given no position_ids, the model numbers a row's columns from 0

    def __call__(self, batch: Any) -> Inputs:
        if not isinstance(batch, Mapping) or "__real__" not in batch:
            raise TypeError(
                f"ShardTrainer needs a stage's dict batches, which have __real__, not {_described(batch)}; compose "
                "ws.bucket_batched, ws.pack_batched or ws.batched onto the dataset, with a collate that returns a dict"
            )
        real = torch.as_tensor(batch["__real__"])
        packed = "__row__" in batch or ("position_ids" in batch and _rows(batch.get(self.main)) == 1 < len(real))
        keywords, samples = self._keywords(batch, packed), real.nonzero()[:, 0].tolist()
        if len(samples) < len(real):
            # With nothing real, one row stays: the other ranks wait for this one's gradient, which is then zero.
            rows = samples or [0]
            if not packed and all(_rows(value) in (None, len(real)) for value in keywords.values()):
                keywords = {name: _take(value, rows) for name, value in keywords.items()}
            elif samples:
                keywords = self._without_labels_of_repeats(keywords, batch, real)
        return Inputs(keywords, self._count(keywords, len(samples)) if samples else 0, samples, packed)

    def _keywords(self, batch: Mapping[Any, Any], packed: bool) -> dict[str, Any]:
        fields = {name: value for name, value in batch.items() if not str(name).startswith("__")}
        if not packed:  # there, the stored fields are one entry a sample, and the collate has named the rows
            fields = renamed(fields, self.main, {*self.named, self.label, "label"})
        # Under the names that transformers' own collators give them.
        if self.label == "labels" and "labels" not in fields and "label" in fields:
            fields["labels"] = fields.pop("label")
        for name in ("input_ids", "labels"):
            if isinstance(fields.get(name), torch.Tensor) and fields[name].dtype in _NARROW:
                fields[name] = fields[name].long()
        (self._keep_apart if packed else self._mask_padding)(fields)
        keywords = {name: value for name, value in fields.items() if self.taken is None or name in self.taken}
        if not keywords:
            raise ValueError(
                f"the model takes none of the batch's fields ({', '.join(map(str, fields))}); give them the names "
                "of its parameters in the stage's transform, or set remove_unused_columns=False"
            )
        return keywords

    def _mask_padding(self, fields: dict[str, Any]) -> None:
        """Keeps padding out of attention and of the loss. A causal model with no labels learns its own tokens."""
        mask: Any
        mask, labels_mask = fields.get(f"{self.main}_mask"), fields.get("labels_mask")
        if "attention_mask" in self.named and "attention_mask" not in fields and _is_mask(mask, fields.get(self.main)):
            fields["attention_mask"] = fields[f"{self.main}_mask"].long()
        if not self.stock:
            return
        mask = fields.get("attention_mask") if mask is None else mask
        if _is_mask(mask, fields.get(self.main)):
            self._pad_the_rest(fields, mask)
        if self.shifts and "input_ids" in fields and not fields.keys() & {"labels", "shift_labels"}:
            fields["labels"], labels_mask = fields["input_ids"], fields.get("attention_mask", mask)
        labels: Any = fields.get("labels")
        if _is_mask(labels_mask, labels) and labels.dtype == torch.int64 and labels.ndim == 2:
            fields["labels"] = labels.masked_fill(labels_mask == 0, IGNORED)
        if _is_mask(mask := fields.get("attention_mask"), fields.get("input_ids")) and not mask[:, :1].all():
            self._start_after_padding(fields, mask)

    def _pad_the_rest(self, fields: dict[str, Any], mask: torch.Tensor) -> None:
        """Pads the fields that have a number for each token, and were not among the collate's keys."""
        for name in fields.keys() & {"labels", "attention_mask", "token_type_ids", "position_ids"}:
            value = fields[name]
            if f"{name}_mask" in fields or _is_mask(mask, value) or (rows := as_rows(value)) is None:
                continue
            if name == "labels" and not self.shifts and isinstance(value, torch.Tensor):
                continue  # they may be a sample's classes
            if (padded := padded_like(rows, mask, IGNORED if name == "labels" else 0)) is not None:
                fields[name] = padded
            elif isinstance(value, list):
                raise ValueError(
                    f"the batch's {name} differ in length, and are not one for each of its {self.main}; name them "
                    f"too, as in collate=ws.dict_collate_and_pad([{self.main!r}, {name!r}])"
                )

    def _start_after_padding(self, fields: dict[str, Any], mask: torch.Tensor) -> None:
        """A row that is padded on the left still begins at position 0, and nothing predicts its first token."""
        before = mask.long().cumsum(1) - mask.long()  # rows × columns: the real tokens to the left
        if self.shifts and _is_mask(mask, fields.get("labels")) and fields["labels"].ndim == 2:
            fields["labels"] = fields["labels"].masked_fill((before == 0) & (mask[:, :1] == 0), IGNORED)
        if self.counts_padding:
            fields.setdefault("position_ids", before * mask.long())

    def _keep_apart(self, fields: dict[str, Any]) -> None:
        """transformers parts the samples of a row by position_ids, but only with no mask and no cache."""
        if not self.stock or "position_ids" not in fields:
            return
        if getattr(fields.get("attention_mask"), "ndim", 0) < 3:  # the samples' own, from a tokenizer
            fields.pop("attention_mask", None)
        if "use_cache" in self.named:
            fields["use_cache"] = False
        if "position_ids" not in self.named or not self.shifts:
            warnings.warn(
                "this model may not part the samples of a pack, and then they attend to one another: that takes a "
                "causal model with position_ids, or flash attention. If it does not, use ws.bucket_batched",
                stacklevel=1,
            )

    def _without_labels_of_repeats(
        self, keywords: dict[str, Any], batch: Mapping[Any, Any], real: torch.Tensor
    ) -> dict[str, Any]:
        """For batches whose rows cannot be taken out."""
        for name in (self.label, "shift_labels"):
            if (labels := keywords.get(name)) is None:
                continue
            whole = isinstance(labels, torch.Tensor) and labels.dtype == torch.int64 and labels.ndim
            if not whole or (repeated := of_repeats(batch, labels, real)) is None:
                raise ValueError(
                    f"this batch has repeats, which cannot be kept out of the loss, since its fields are not all one "
                    f"row a sample; make the collate give {name!r} as whole numbers: a row for each sample, or with "
                    "a seq_idx that holds each token's sample"
                )
            keywords = keywords | {name: labels.masked_fill(repeated, IGNORED)}
        return keywords

    def _count(self, keywords: Mapping[str, Any], samples: int) -> int:
        labels = keywords.get("shift_labels", keywords.get(self.label))
        if not isinstance(labels, torch.Tensor):
            return samples
        shifted = self.shifts and labels.ndim > 1 and "shift_labels" not in keywords
        return int(((labels[..., 1:] if shifted else labels) != IGNORED).sum())


def _described(batch: Any) -> str:
    return f"one with {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"


def _is_mask(mask: Any, main: Any) -> bool:
    return isinstance(mask, torch.Tensor) and isinstance(main, torch.Tensor) and mask.shape == main.shape[:2]


def _rows(value: Any) -> int | None:
    """None for what is the same for the whole batch."""
    if isinstance(value, Mapping):
        lengths = {_rows(inner) for inner in value.values()} - {None}
        return -1 if len(lengths) > 1 else next(iter(lengths), None)
    return len(value) if isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim) else None


def _take(value: Any, rows: list[int]) -> Any:
    if _rows(value) is None:
        return value
    if isinstance(value, Mapping):
        return {name: _take(inner, rows) for name, inner in value.items()}
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]
