"""Turns a stage's batch into the keywords with which a model gives the loss that the real samples have alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..media.needs import IGNORED, PER_TOKEN, TOKEN_TYPES
from .model import Model
from .model_fields import is_mask, learn_tokens, mask_padding, of_repeats, renamed, stacked, widened, with_json
from .packs import Documents, Layout, laid_out, layouts_for
from .trials import Trials, on_device


def model_inputs(model: torch.nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for a transformers model, on its device, as `ShardTrainer` passes them.

    Padding, prompts and repeats carry no loss, and the samples of a pack cannot see each other. The first call tries
    the model on a few tokens, and raises if it cannot keep samples apart. Under FSDP every rank must make that call.

        for batch in loader:
            model(**model_inputs(model, batch)).loss.backward()
    """
    prepare = ModelInputs(Model(model))
    inputs = prepare(batch)
    if len(parts := prepare.parts(inputs)) > 1:
        raise ValueError(
            f"padding changes the output of {type(prepare.model.inner).__name__}, whatever the attention mask says; "
            "use batch_size=1 and accumulate gradients, or ShardTrainer, which runs such samples one at a time"
        )
    keywords = parts[0].keywords
    if not inputs.samples and getattr(keywords.get("labels"), "dtype", None) == torch.int64:
        keywords = keywords | {"labels": torch.full_like(keywords["labels"], IGNORED)}
    return on_device(keywords, prepare.model.device)


class Inputs(NamedTuple):
    """For one call of the model."""

    keywords: dict[str, Any]
    samples: list[int]  # the places in the batch of the real samples
    items: int  # what the loss is to be a mean over: real labels, else real samples
    tokens: int  # of the main input, less padding and repeats
    packed: bool = False  # samples may share a row
    summed: bool = False  # the model gives the sum over the items

    def idle(self) -> Inputs:
        """For a rank that must call the model when the others do."""
        return self._replace(samples=[], items=0, tokens=0)


@dataclass(frozen=True)
class ModelInputs:
    model: Model
    label_names: Collection[str] = ()
    keep_unused: bool = False
    pairs: bool = False  # TRL's: all the chosen rows, then all the rejected, for a loss that the trainer makes

    def __post_init__(self) -> None:
        self.model.shifts = self.model.shifts and (self.pairs or Trials(self.model).loss_shifts())

    @property
    def _label(self) -> str:
        return "labels" if "labels" in self.label_names else next(iter(self.label_names), "labels")

    def __call__(self, batch: Any) -> Inputs:
        if not isinstance(batch, Mapping) or "__real__" not in batch:
            raise TypeError(
                f"the model needs a stage's dict batches, which have __real__, not {_described(batch)}; compose "
                "ws.bucket_batched, ws.pack_batched or ws.batched onto the dataset, with a collate that returns a dict"
            )
        model, real = self.model, torch.as_tensor(batch["__real__"])
        samples, fields = real.nonzero()[:, 0].tolist(), self.fields(batch)
        if self.pairs:
            return _of_pairs(fields, samples, len(real))
        if model.sharded and model.shifts:  # now, since some ranks may meet their first pack before the others
            for typed in (False, True):
                self._layout(batch, typed=typed)
        flattened = "position_ids" in batch and _rows(batch.get(model.main)) == 1 < len(real)
        if packed := "__row__" in batch or flattened:
            self._check_packed(fields)
        else:
            mask_padding(fields, model, batch)
        if not packed and len(samples) < len(real) and self._has_rows(fields, len(real)):
            # With nothing real, one row stays: the other ranks wait for this one's gradient, which is then zero.
            fields = {n: _take(v, samples or [0]) if _rows(v) == len(real) else v for n, v in fields.items()}
        elif 0 < len(samples) < len(real):
            fields = self._without_labels_of_repeats(fields, batch, real)
        keywords, tokens = self._taken(fields), _real_tokens(fields, model.main, real if packed else None)
        if documents := self._documents(fields, batch, packed):
            if isinstance(layout := self._layout(batch, typed=bool(keywords.keys() & TOKEN_TYPES)), ValueError):
                raise layout
            if not model.shifts and is_mask(documents.real, keywords.get("labels")):
                keywords["labels"] = _unshifted(keywords, documents, batch.get("__first_labels__"))
            keywords, packed = laid_out(keywords, documents, layout, model), packed or layout != "rows"
        return self._inputs(keywords, samples, tokens)._replace(packed=packed)

    def parts(self, inputs: Inputs) -> list[Inputs]:
        """The batch as it is; or each sample by itself, for a model whose output changes with padding."""
        model, keywords = self.model, inputs.keywords
        mask, main = keywords.get("attention_mask"), keywords.get(model.main)
        if not model.stock or "labels" not in model.named or model.multimodal or self.pairs:
            return [inputs]
        if not isinstance(main, torch.Tensor) or not is_mask(mask, main):
            return [inputs]
        sides = Trials(model).sides_that_matter(main, self._padded)
        if len(main) != len(inputs.samples) or not self._has_rows(keywords, len(main)):
            return [inputs]
        real = keywords["attention_mask"] != 0
        if all(real[:, -1 if side == "right" else 0].all() for side in sides):
            return [inputs]
        own_length = {self._label, "decoder_input_ids", "decoder_attention_mask"} if model.seq2seq or model.ctc else ()
        along = {n for n, v in keywords.items() if is_mask(real, v) and n not in own_length}
        return [
            self._inputs(
                {n: v[[row]][:, real[row]] if n in along else _take(v, [row]) for n, v in keywords.items()},
                [sample],
                int(real[row].sum()),
            )
            for row, sample in enumerate(inputs.samples)
        ]

    def fields(self, batch: Mapping[Any, Any]) -> dict[Any, Any]:
        """Under the names that transformers' own collators give them."""
        model, label = self.model, self._label
        fields = {name: value for name, value in batch.items() if not str(name).startswith("__")}
        # A causal model has no use for a sample's class.
        beside = {*PER_TOKEN, *self.label_names, *["label"] * (not model.shifts)}
        fields = with_json(renamed(fields, model.main, {*model.named, *beside}), beside)
        if label == "labels" and "labels" not in fields and "label" in beside & fields.keys():
            fields["labels"] = fields.pop("label")
        fields |= {name: stacked(fields[name]) for name in fields.keys() & model.named}
        return fields | {name: widened(fields[name]) for name in fields.keys() & {"input_ids", *PER_TOKEN}}

    def _padded(self, fields: dict[str, Any]) -> dict[str, Any]:
        mask_padding(fields, self.model, {})
        return self._taken(fields)

    def _taken(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        taken = {*self.model.taken, *self.label_names, "labels"}
        keywords = {name: value for name, value in fields.items() if self.keep_unused or name in taken}
        if not keywords:
            raise ValueError(
                f"the model takes none of the batch's fields ({', '.join(map(str, fields))}); give them the names "
                "of its parameters in the stage's transform, or set remove_unused_columns=False"
            )
        return keywords

    def _has_rows(self, fields: Mapping[str, Any], count: int) -> bool:
        """Whether all that the model is given has so many rows."""
        return all(_rows(value) in (None, count) for value in self._taken(fields).values())

    def _check_packed(self, fields: dict[str, Any]) -> None:
        """What is still one entry a sample cannot go to a model that takes rows."""
        model, tokens = self.model, fields.get("input_ids")
        if not model.stock or not isinstance(tokens, torch.Tensor):
            return
        if isinstance(mask := fields.get("attention_mask"), list) or not (
            getattr(mask, "ndim", 0) > 2 or is_mask(mask, tokens)
        ):
            fields.pop("attention_mask", None)  # the samples' own, from a tokenizer
        if model.shifts and "labels" not in fields:
            learn_tokens(fields)
        for name in sorted(fields.keys() & model.named - {"attention_mask", "position_ids", "labels"}):
            if isinstance(fields[name], list) and all(each is None for each in fields[name]):
                del fields[name]
            elif isinstance(fields[name], list) or (name in PER_TOKEN and not is_mask(tokens, fields[name])):
                raise ValueError(
                    f"the model takes {name}, but the batch has one for each sample and not one for its rows; pass "
                    f"pack_collate(concat=[{name!r}]) to join them, or per_token=[{name!r}] if each token has an entry"
                )

    def _documents(self, fields: Mapping[str, Any], batch: Mapping[str, Any], packed: bool) -> Documents | None:
        """None where no row holds several, or where the collate has made a mask that keeps them apart."""
        tokens = fields.get("input_ids")
        if (
            not self.model.stock
            or getattr(tokens, "ndim", 0) != 2
            or getattr(fields.get("attention_mask"), "ndim", 0) > 2
        ):
            return None
        documents = Documents.of(fields, fields["input_ids"])
        if documents is None and packed and len(fields["input_ids"]) < len(batch["__real__"]):
            raise ValueError(
                "the samples of a row would see each other, since nothing says where one ends; make the collate give "
                "position_ids that start again, or a seq_idx that holds each token's sample"
            )
        return documents if documents and (packed or documents.share_rows) else None

    def _layout(self, batch: Mapping[str, Any], *, typed: bool) -> Layout | ValueError:
        """The first in which the model keeps the samples of a pack apart, or else the refusal."""
        fault: str | None = "it has an encoder and a decoder"
        for layout in () if self.model.seq2seq else layouts_for(self.model, flattened="cu_seq_lens_q" in batch):
            if (fault := Trials(self.model).fault_in_packs(layout, typed=typed)) is None:
                return layout
        return ValueError(
            f"{type(self.model.inner).__name__} cannot keep packed samples apart: {fault}. Give each sample a row of "
            "its own, with ws.bucket_batched(ws.LengthBuckets(), ...) and ws.dict_collate_and_pad"
        )

    def _without_labels_of_repeats(
        self, fields: dict[str, Any], batch: Mapping[Any, Any], real: torch.Tensor
    ) -> dict[str, Any]:
        """For batches whose rows cannot be taken out."""
        for name in (self._label, "shift_labels"):
            if (labels := fields.get(name)) is None:
                continue
            whole = isinstance(labels, torch.Tensor) and labels.dtype == torch.int64 and labels.ndim
            if not whole or self.model.ctc or (repeated := of_repeats(batch, labels, real)) is None:
                raise ValueError(
                    f"this batch has repeats, which cannot be kept out of the loss, since its fields are not all one "
                    f"row a sample; make the collate give {name!r} as whole numbers: a row for each sample, or with "
                    "a seq_idx that holds each token's sample"
                )
            fields = fields | {name: labels.masked_fill(repeated, IGNORED)}
        return fields

    def _inputs(self, keywords: dict[str, Any], samples: list[int], tokens: int) -> Inputs:
        model, labels = self.model, keywords.get("shift_labels", keywords.get(self._label))
        items = len(samples)
        if isinstance(labels, torch.Tensor) and not model.ctc:  # whose loss has a term for each sample
            shifted = model.shifts and labels.ndim > 1 and "shift_labels" not in keywords
            items = int(((labels[..., 1:] if shifted else labels) != IGNORED).sum())
        inputs = Inputs(keywords, samples, items, tokens, summed=model.ctc and model.config.ctc_loss_reduction == "sum")
        return inputs if samples else inputs.idle()


def _unshifted(keywords: Mapping[str, Any], documents: Documents, firsts: torch.Tensor | None) -> torch.Tensor:
    """A pack's labels for a model that tags each token, the first of a document too."""
    labels: torch.Tensor = keywords["labels"]
    later = documents.real & ~documents.starts & (labels != IGNORED if labels.ndim == 2 else False)
    if later.any() and torch.equal(labels[later], keywords["input_ids"][later]):
        raise ValueError("this model does not predict the next token, so it would learn to copy; store labels for it")
    return labels if firsts is None else labels.masked_scatter(documents.starts, firsts)


def _of_pairs(fields: Mapping[str, Any], samples: list[int], count: int) -> Inputs:
    if _rows(fields.get("input_ids")) != 2 * count or not all(isinstance(v, torch.Tensor) for v in fields.values()):
        raise ValueError(
            f"this trainer needs a chosen and a rejected row for each sample, but the batch has {', '.join(fields)}; "
            "give the stage the trainer's own collate, such as collate=DataCollatorForPreference(pad_token_id)"
        )
    if len(samples) < count:
        kept = samples or [0]
        rows = {count: kept, 2 * count: [*kept, *(count + row for row in kept)]}
        if stray := fields.keys() - {"input_ids", *PER_TOKEN, "ref_chosen_logps", "ref_rejected_logps", "margin"}:
            if samples:
                raise ValueError(f'repeats cannot be taken out of {sorted(stray)}; use remainder="partial" or "drop"')
        else:
            fields = {name: value[rows[len(value)]] for name, value in fields.items()}
    inputs = Inputs(dict(fields), samples, len(samples), _real_tokens(fields, "input_ids", None))
    return inputs if samples else inputs.idle()


def _real_tokens(fields: Mapping[str, Any], name: str, real: torch.Tensor | None) -> int:
    """`real` is given where the repeats are still in the batch."""
    if not isinstance(main := fields.get(name), torch.Tensor):
        return 0
    masks = (fields.get("attention_mask"), fields.get(f"{name}_mask"))
    counted = next((torch.as_tensor(mask) != 0 for mask in masks if is_mask(mask, main)), None)
    if real is not None and is_mask(owners := fields.get("seq_idx"), main):
        counted = torch.isin(torch.as_tensor(owners), real.nonzero()[:, 0])
    return main.numel() if counted is None else int(counted.sum())


def _described(batch: Any) -> str:
    return f"one with {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"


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
