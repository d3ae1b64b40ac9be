"""What a model declares of itself: its parameters, and what kind of loss it has."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel  # type: ignore[import-untyped]
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import PretrainedConfig, PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_CTC_MAPPING_NAMES
from transformers.utils.generic import TransformersKwargs

BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Model:
    """Of a module as the user trains it, wrapped for DDP, FSDP, PEFT or `torch.compile`, or not at all."""

    def __init__(self, wrapped: Any) -> None:
        unwrapped = extract_model_from_parallel(wrapped, keep_torch_compile=False)
        self.inner = inner = unwrapped.get_base_model() if hasattr(unwrapped, "get_base_model") else unwrapped  # PEFT
        # What to call outside a training step. Only a wrapper that holds the weights is needed.
        self.runner = next((each for each in wrapped.modules() if each is unwrapped or _holds_weights(each)), wrapped)
        # It keeps transformers' conventions, such as the label -100.
        self.stock = isinstance(inner, PreTrainedModel)
        self.config: Any = inner.config if self.stock else PretrainedConfig()
        self.main: str = getattr(inner, "main_input_name", "input_ids")

        parameters = inspect.signature(inner.forward).parameters
        self.named = {name for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
        self.taken = set(self.named)
        if len(self.named) < len(parameters):
            self.taken |= {*TransformersKwargs.__annotations__, *BOUNDS, "position_ids", "seq_idx", "shift_labels"}
            self.taken |= {"use_cache"} if self.stock else set()

        self.seq2seq = self.stock and bool(self.config.is_encoder_decoder)
        self.ctc = self._is_among(MODEL_FOR_CTC_MAPPING_NAMES)
        # The loss leaves out each row's first label. GPT-2's class does not say so by its `loss_type`,
        # and some that say so do not, which `Trials` corrects.
        causal = LOSS_MAPPING.get(getattr(inner, "loss_type", "")) is ForCausalLMLoss
        self.shifts = (causal or self._is_among(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)) and not self.seq2seq
        # It has an encoder of images or sound beside its language model.
        self.multimodal = self.stock and not self.seq2seq and self.config.get_text_config() is not self.config

    @property
    def device(self) -> torch.device:
        first = next(self.inner.parameters(), None)
        return torch.device("cpu") if first is None or first.is_meta else first.device

    @functools.cached_property
    def rope_index(self) -> Any:
        """The method by which a model such as Qwen2-VL places an image's tokens on three axes, or None."""
        return next((each.get_rope_index for each in self.inner.modules() if hasattr(each, "get_rope_index")), None)

    @functools.cached_property
    def counts_padding(self) -> bool:
        """Given no position_ids, it numbers a row's columns from 0. RoBERTa and Qwen2-VL skip padding themselves."""
        own = any(hasattr(each, "create_position_ids_from_input_ids") for each in self.inner.modules())
        return "position_ids" in self.named and not own and self.rope_index is None

    @functools.cached_property
    def fsdp_modules(self) -> list[Any]:
        kind = getattr(sys.modules["torch.distributed.fsdp"], "FSDPModule", ())
        return [each for each in self.runner.modules() if isinstance(each, kind)]

    @functools.cached_property
    def sharded(self) -> bool:
        """Then every rank must take part in every call."""
        return bool(self.fsdp_modules) or _holds_weights(self.runner) or is_deepspeed_zero3_enabled()  # type: ignore[no-untyped-call]

    def _is_among(self, classes: Mapping[str, Any]) -> bool:
        """In one of transformers' tables of auto classes, which list them by name."""
        return self.stock and any(kind.__name__ in classes.values() for kind in type(self.inner).__mro__)


def _holds_weights(module: Any) -> bool:
    return isinstance(module, FullyShardedDataParallel)
