"""What a training step needs to know of a batch: its loss weights and its learning-rate factor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..execution.ranks import has_group


def sum_over_ranks(value: int, group: Any = None) -> int:
    if not has_group():
        return value
    # NCCL reduces only on the GPU.
    on_gpu = "nccl" in str(dist.get_backend(group)) and "gloo" not in str(dist.get_backend(group))
    total = torch.tensor([value], device="cuda" if on_gpu else "cpu")
    dist.all_reduce(total, group=group)
    return int(total)


def loss_weight(batch: Mapping[str, Any], *, group: Any = None) -> torch.Tensor:
    """One weight a sample, such that DDP's gradient of `(losses * weights).sum()` is the mean over the real
    samples of all ranks. Repeats weigh 0.

    It sums one number over the ranks of `group` (by default all), so each must call it at each step.

    >>> loss_weight({"__real__": torch.tensor([True, True, False])})
    tensor([0.5000, 0.5000, 0.0000])
    """
    if not isinstance(batch, Mapping) or "__real__" not in batch:
        raise TypeError("loss_weight needs a stage's dict batch, which has __real__")
    real = torch.as_tensor(batch["__real__"])
    ranks = dist.get_world_size(group) if has_group() else 1
    return real.float() * (ranks / max(1, sum_over_ranks(int(real.sum()), group)))


@contextlib.contextmanager
def scaled_lr(optimizer: torch.optim.Optimizer, batch: Mapping[str, Any]) -> Iterator[None]:
    """Multiplies the learning rates by the batch's `__lr_scale__`, and puts them back for your scheduler.

    with scaled_lr(optimizer, batch):
        optimizer.step()
    scheduler.step()
    """
    rates = [group["lr"] for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate * batch["__lr_scale__"]
    try:
        yield
    finally:
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate
