"""Lays out rows of several documents in the ways in which models keep them apart."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from ..media.needs import IGNORED
from .model import BOUNDS, Model

# "rows" are as they were packed, with positions that start again. "flat" is one row with no padding, and seq_idx.
# "bounded" adds cu_seq_lens_q and its like. None has an attention mask or a cache, with which models ignore positions.
Layout: TypeAlias = Literal["rows", "flat", "bounded"]


class Documents(NamedTuple):
    """Both are rows × columns."""

    real: torch.Tensor  # False on padding
    starts: torch.Tensor  # True at each document's first token

    @classmethod
    def of(cls, fields: Mapping[str, Any], tokens: torch.Tensor) -> Documents | None:
        """By the positions, the mask and `seq_idx`; None if the batch has neither the first nor the last.

        >>> Documents.of({"position_ids": torch.tensor([[0, 1, 0]])}, torch.ones(1, 3)).starts.tolist()
        [[True, False, True]]
        """
        positions = fields.get("position_ids")
        if getattr(positions, "shape", None) == (4, *tokens.shape):  # Qwen2-VL's, of which the first are the text's
            positions = fields["position_ids"][0]
        positions, owners, mask = (
            each.long() if isinstance(each, torch.Tensor) and each.shape == tokens.shape else None
            for each in (positions, fields.get("seq_idx"), fields.get("attention_mask"))
        )
        if positions is None and owners is None:
            return None
        real, starts = torch.ones_like(tokens, dtype=torch.bool), torch.zeros_like(tokens, dtype=torch.bool)
        starts[:, :1] = True
        for values, step in ((positions, 1), (owners, 0), (mask, 0)):
            if values is not None:
                starts[:, 1:] |= values.diff() != step
        real &= (True if owners is None else owners >= 0) & (True if mask is None else mask != 0)
        return cls(real, starts & real)

    @property
    def share_rows(self) -> bool:
        return bool((self.starts.sum(1) > 1).any())

    def positions(self) -> torch.Tensor:
        """From 0 in each document, and 0 on padding."""
        columns = torch.arange(self.real.shape[1], device=self.real.device)
        result: torch.Tensor = (columns - (columns * self.starts).cummax(1).values) * self.real
        return result


def layouts_for(model: Model, *, flattened: bool) -> tuple[Layout, ...]:
    """The best first. Rows cost least where attention takes a mask, and bounds spare flash attention a search.

    A multimodal model hands its keywords to its image encoder too, whose flash attention would take the text's bounds.
    """
    flat: tuple[Layout, ...] = ("flat", "bounded") if model.multimodal else ("bounded", "flat")
    return flat if flattened else ("rows", *flat)


def laid_out(keywords: Mapping[str, Any], documents: Documents, layout: Layout, model: Model) -> dict[str, Any]:
    given = {name: value for name, value in keywords.items() if name not in ("attention_mask", "seq_idx", *BOUNDS)}
    real, starts = documents
    if model.shifts and "shift_labels" not in given and _is_per_token(given.get("labels"), real):
        given["labels"] = given["labels"].masked_fill(starts | ~real, IGNORED)
    given.pop("position_ids", None)
    added: dict[str, Any] = {"use_cache": False}
    if layout != "rows":
        if not real.any():  # a model needs a token
            real = starts = (torch.arange(real.numel(), device=real.device) == 0).view(real.shape)
        given = {name: value[real][None] if _is_per_token(value, real) else value for name, value in given.items()}
        documents = Documents(real[real][None], starts[real][None])
        added["seq_idx"] = (documents.starts.cumsum(1) - 1).int()
    if layout == "bounded":
        bounds = torch.nn.functional.pad(documents.starts[0], (0, 1), value=True).nonzero()[:, 0].int()
        added |= dict(zip(BOUNDS, (bounds, bounds, *[int(bounds.diff().max())] * 2)))
    added["position_ids"] = _on_three_axes(given, documents, model) if model.rope_index else documents.positions()
    return given | {name: value for name, value in added.items() if name in model.taken}


def _is_per_token(value: Any, real: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == real.shape


def _on_three_axes(given: Mapping[str, Any], documents: Documents, model: Model) -> torch.Tensor:
    """4 × rows × columns: the positions in the text, then those that the model gives each document alone."""
    real, positions = documents.real, documents.positions()
    result = positions.expand(4, -1, -1).clone()
    wanted = inspect.signature(model.rope_index).parameters
    arguments = {name: value for name, value in given.items() if name in wanted}
    if all(_is_per_token(value, real) for value in arguments.values()):  # so there is only text
        return result
    if "mm_token_type_ids" in wanted and "mm_token_type_ids" not in arguments:
        raise ValueError(
            "this model places images by mm_token_type_ids, which the batch lacks; keep it from the processor's "
            'output, and pass pack_collate(per_token=["mm_token_type_ids"])'
        )
    # Each document in a row of its own, with padding.
    places = documents.starts[real].cumsum(0) - 1, positions[real]
    shape = int(places[0][-1]) + 1, int(places[1].max()) + 1
    for name, value in (arguments | {"attention_mask": real.long()}).items():
        if _is_per_token(value, real):
            arguments[name] = value.new_zeros(shape).index_put(places, value[real])
    own = model.rope_index(**arguments)[0][-3:, places[0], places[1]]
    result = result.to(own.dtype)
    result[1:, real] = own
    return result
