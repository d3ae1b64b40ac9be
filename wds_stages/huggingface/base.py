"""What training and evaluation share: the inputs that the model takes, and its loss over one batch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import webdataset as wds
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.generic import TransformersKwargs

from .inputs import ModelInputs

_Trainer: Any = Any if TYPE_CHECKING else object


class Base(_Trainer):  # type: ignore[misc]
    @contextlib.contextmanager
    def _mean_loss(self, count: int, weight: float) -> Iterator[None]:
        """Within this, `compute_loss` (a subclass's too) gives `weight` times the mean over this one batch.

        Some models divide their loss by `num_items_in_batch` and others take it and do not, so the one number
        for which all agree is the batch's own count. Trainer's own scaling is turned off.
        """
        inner = self.compute_loss

        def compute_loss(model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
            items = torch.tensor(max(1, count), device=self.args.device)
            result = inner(model, inputs, return_outputs=return_outputs, num_items_in_batch=items)
            loss = result[0] if return_outputs else result
            loss = (loss if count else loss.nan_to_num()) * weight
            return (loss, result[1]) if return_outputs else loss

        with (
            changed(self, compute_loss=compute_loss, current_gradient_accumulation_steps=1),
            changed(self.args, average_tokens_across_devices=False),
        ):
            yield

    def _model_inputs(self) -> ModelInputs:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
        parameters = inspect.signature(model.forward).parameters
        label = "labels" if "labels" in self.label_names or not self.label_names else self.label_names[0]
        taken = {*parameters, *self.label_names, "labels"}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            taken |= {*TransformersKwargs.__annotations__, "shift_labels"}
        # Trainer's own test misses the models whose names do not say so, such as GPT-2's.
        causal = any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(model).__mro__)
        shifts = self._loss_shifts_labels or (causal and not model.config.is_encoder_decoder)
        return ModelInputs(
            taken=taken if self.args.remove_unused_columns else None,
            named=set(parameters),
            main=getattr(model, "main_input_name", "input_ids"),
            label=label,
            shifts=shifts,
            stock=isinstance(model, PreTrainedModel),
            counts_padding="position_ids" in parameters and not any(map(_numbers_positions, model.modules())),
        )


def is_ours(dataset: Any) -> bool:
    if isinstance(dataset, Mapping):
        return any(map(is_ours, dataset.values()))
    return isinstance(dataset, wds.DataPipeline)


def _numbers_positions(module: Any) -> bool:
    """As RoBERTa and Qwen2-VL do, by rules of their own that skip padding."""
    return hasattr(module, "create_position_ids_from_input_ids") or hasattr(module, "get_rope_index")


@contextlib.contextmanager
def changed(target: Any, **values: Any) -> Iterator[None]:
    """Sets attributes for a while."""
    before = {name: vars(target)[name] for name in values if name in vars(target)}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(target)[name]
        vars(target).update(before)
