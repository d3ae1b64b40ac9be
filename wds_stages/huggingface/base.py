"""What training and evaluation share: the inputs that the model takes, and its loss over one batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import webdataset as wds
from accelerate.utils import gather_object  # type: ignore[import-untyped]

from .inputs import Inputs, ModelInputs
from .model import Model

_Trainer: Any = Any if TYPE_CHECKING else object
# TRL's trainers whose collates give two rows for each sample.
_OF_PAIRS = {"trl.trainer.dpo_trainer": "DPOTrainer", "trl.trainer.reward_trainer": "RewardTrainer"}


class Base(_Trainer):  # type: ignore[misc]
    @contextlib.contextmanager
    def _mean_loss(self, inputs: Inputs, weight: float) -> Iterator[None]:
        """Within this, `compute_loss` (a subclass's too) gives `weight` times the mean over these inputs' items.

        Some models divide their loss by `num_items_in_batch` and others take it and do not, so the one number
        for which all agree is the batch's own count. Trainer's own scaling is turned off.
        """
        inner, count = self.compute_loss, inputs.items
        weight /= max(1, count) if inputs.summed else 1

        def compute_loss(model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
            items = torch.tensor(max(1, count), device=self.args.device)
            result = inner(model, inputs, return_outputs=return_outputs, num_items_in_batch=items)
            loss = result[0] if return_outputs else result
            loss = (loss if count else loss.nan_to_num()) * weight
            return (loss, result[1]) if return_outputs else loss

        with (
            changed(self, compute_loss=compute_loss, current_gradient_accumulation_steps=1),
            changed(self.args, average_tokens_across_devices=False),
            # In some versions of transformers, accelerate is told to divide by the batches of a step as well.
            changed(state := self.accelerator.gradient_state, plugin_kwargs=state.plugin_kwargs | {"num_steps": 1}),
            changed(self.accelerator, **{"gather": _gathered} if self._takes_pairs else {}),
        ):
            yield

    @property
    def _takes_pairs(self) -> bool:
        kinds = tuple(getattr(sys.modules[module], name) for module, name in _OF_PAIRS.items() if module in sys.modules)
        return isinstance(self, kinds)

    def _model_inputs(self) -> ModelInputs:
        return ModelInputs(Model(self.model), self.label_names, not self.args.remove_unused_columns, self._takes_pairs)

    def _most_calls(self, calls: Sequence[Sequence[Inputs]]) -> list[int]:
        """For each batch, how often any rank calls the model. The others must too, or DDP and FSDP would hang."""
        counts = torch.tensor([list(map(len, calls))], dtype=torch.int64, device=self.args.device)
        return self.accelerator.gather(counts).amax(0).tolist() if calls else []


def is_ours(dataset: Any) -> bool:
    if isinstance(dataset, Mapping):
        return any(map(is_ours, dataset.values()))
    return isinstance(dataset, wds.DataPipeline)


def filled(calls: list[Inputs], count: int) -> list[Inputs]:
    return calls + [calls[0].idle()] * (count - len(calls))


def _gathered(tensor: torch.Tensor) -> torch.Tensor:
    """For the metrics that TRL gathers by sample. accelerate's own needs batches of one size on all ranks."""
    return torch.cat(gather_object([tensor.detach().cpu().reshape(-1, *tensor.shape[1:])])).to(tensor.device)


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
