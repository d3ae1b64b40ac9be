"""What a training step needs to know of a batch: its loss weights and its learning-rate factor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, overload

import torch
import torch.distributed as dist

from ..execution.launchers import local_rank
from ..execution.ranks import has_group

Batch: TypeAlias = Mapping[str, Any]


def group_device(group: Any = None, beside: torch.device | None = None) -> torch.device:
    """Where this rank's tensors must lie for a collective. `beside` is a device that the caller is known to use.

    A bare "cuda" would be GPU 0 on every rank, unless the script has called `set_device`.
    """
    # Such as "cpu:gloo,cuda:nccl". NCCL alone reduces only on the GPU.
    kinds = [part.partition(":")[0] for part in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    for known in (getattr(group or dist.group.WORLD, "bound_device_id", None), beside):
        if known is not None and known.type == kinds[0] and known.index is not None:
            return known
    devices = getattr(torch, kinds[0])
    return torch.device(kinds[0], devices.current_device() or local_rank() % devices.device_count())


def sum_over_ranks(value: float, group: Any = None, beside: torch.device | None = None) -> float:
    if not has_group():
        return value
    total = torch.tensor([value], dtype=torch.float64, device=group_device(group, beside))
    dist.all_reduce(total, group=group)
    return float(total)


def mean_factor(count: float, group: Any = None, beside: torch.device | None = None) -> float:
    """What makes DDP's mean of the ranks' sums a mean over all their items, of which this rank has `count`."""
    total = sum_over_ranks(count, group, beside)
    return (dist.get_world_size(group) if has_group() else 1) / total if total else 0.0


@overload
def loss_weight(batch: Batch, *, counts: Any = None, group: Any = None) -> torch.Tensor: ...
@overload
def loss_weight(batch: Sequence[Batch], *, counts: Any = None, group: Any = None) -> list[torch.Tensor]: ...
def loss_weight(batch: Any, *, counts: Any = None, group: Any = None) -> Any:
    """One weight a sample, such that DDP's gradient of `(losses * weights).sum()` is the mean over the real
    samples of all ranks. Repeats weigh 0.

    It sums one number over the ranks of `group` (by default all), so each must call it at each step.

    >>> batch = {"__real__": torch.tensor([True, True, False])}
    >>> loss_weight(batch)
    tensor([0.5000, 0.5000, 0.0000])

    `counts` is each sample's number of tokens, or the name of a field that holds it. `losses` are then each
    sample's mean over its own tokens, and the result is the mean over all real tokens.

    >>> loss_weight(batch, counts=[1, 3, 1])
    tensor([0.2500, 0.7500, 0.0000])

    Given the list of batches of one accumulated step (and a list of counts), it returns a list of weights.
    Add up the batches' gradients, and do not divide by their number.

    >>> loss_weight([batch, batch])
    [tensor([0.2500, 0.2500, 0.0000]), tensor([0.2500, 0.2500, 0.0000])]
    """
    if not isinstance(batch, (list, tuple)):
        return loss_weight([batch], counts=[counts], group=group)[0]
    counts = [counts] * len(batch) if counts is None or isinstance(counts, str) else list(counts)
    if len(counts) != len(batch):
        raise ValueError(f"for {len(batch)} batches, counts must be a list of {len(batch)}, not of {len(counts)}")
    items = [_real_items(*pair) for pair in zip(batch, counts)]
    factor = mean_factor(sum(float(each.sum()) for each in items), group, items[0].device if items else None)
    return [each * factor for each in items]


def _real_items(batch: Any, counts: Any) -> torch.Tensor:
    if not isinstance(batch, Mapping) or "__real__" not in batch:
        raise TypeError("loss_weight needs a stage's dict batch, which has __real__")
    real = torch.as_tensor(batch["__real__"]).float()
    if counts is None:
        return real
    if isinstance(counts, str) and counts not in batch:
        raise ValueError(f"counts names the field {counts!r}, but the batch has only {', '.join(map(str, batch))}")
    counts = torch.as_tensor(batch[counts] if isinstance(counts, str) else counts).detach()
    if counts.shape != real.shape:
        fix = 'a row holds several, as batch["__row__"] says' if "__row__" in batch else "for a mask, pass mask.sum(1)"
        raise ValueError(
            f"counts must be one number for each of the batch's {len(real)} samples, but has the shape "
            f"{tuple(counts.shape)}; {fix}"
        )
    if not (counts.isfinite() & (counts >= 0)).all():
        raise ValueError(f"counts must be 0 or more, not {counts.tolist()}")
    return torch.mul(real.to(counts.device), counts.float())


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
