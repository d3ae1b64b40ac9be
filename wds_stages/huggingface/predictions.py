"""Gathers a model's outputs for batches of unequal sizes and shapes from all ranks."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..execution.ranks import has_group
from ..media.needs import IGNORED
from .inputs import Inputs


class Outputs(NamedTuple):
    """In the order of transformers' EvalPrediction. Each is None, a tensor, or tensors in tuples and dicts."""

    predictions: Any = None
    label_ids: Any = None
    inputs: Any = None
    losses: Any = None


class BatchOutput(NamedTuple):
    """What one rank made of one batch."""

    outputs: Outputs
    names: list[tuple[Any, Any]]  # each row's shard and key; for a packed row, None and its keys
    samples: int
    total_loss: float | None
    items: int  # that the loss is a mean over

    @classmethod
    def of(cls, batch: Mapping[str, Any], inputs: Inputs, loss: Any, outputs: Outputs) -> BatchOutput:
        size = len(batch["__real__"])
        names = [(batch["__url__"][at], batch["__key__"][at]) for at in inputs.samples]
        # Packed tokens have outputs by row, and packed images may have them by sample.
        by_row = inputs.packed and getattr(outputs.label_ids, "ndim", 2) > 1
        if by_row:
            given = (inputs.keywords.get("input_ids"), *inputs.keywords.values())
            count = len(next(value for value in given if isinstance(value, torch.Tensor)))
            keys: list[list[Any]] = [[] for _ in range(count)]
            for (_, key), at in zip(names, inputs.samples):
                keys[int(batch["__row__"][at]) if count > 1 else 0].append(key)  # a flattened pack is one row
            names = [(None, row) for row in keys]

        def real(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
            tensor = tensors[0].detach()
            return (tensor[inputs.samples] if not by_row and tensor.shape[:1] == (size,) else tensor).cpu()

        total = None if loss is None else float(loss) * inputs.items
        return cls(Outputs(*nested(real, [outputs])), names, len(inputs.samples), total, inputs.items)


class Gathered:
    """All ranks' parts. Each rank must call `add` at each step."""

    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self._parts: list[BatchOutput] = []
        self._total, self._items, self.samples = 0.0, 0, 0

    @property
    def loss(self) -> float | None:
        return self._total / self._items if self._items else None

    def add(self, own: Sequence[BatchOutput | None]) -> list[BatchOutput]:
        """Returns this step's parts."""
        everyones: list[Any] = [own]
        if has_group():
            everyones *= dist.get_world_size()
            dist.all_gather_object(everyones, own)
        parts = [each for ranks in everyones for each in ranks if each is not None]
        for each in parts:
            self.samples += each.samples
            if each.total_loss is not None:
                self._total, self._items = self._total + each.total_loss, self._items + each.items
        self._parts += [each for each in parts if self._keep and each.outputs.predictions is not None]
        return parts

    def result(self, join: bool) -> tuple[Outputs, list[Any]]:
        """As NumPy arrays, with each row's key: sorted by shard and key, or with `join` False, a list of batches."""
        names = [name for part in self._parts for name in part.names]
        if any(isinstance(key, list) for _, key in names):  # a flattened batch of one sample looks like any other
            names = [(url, key if isinstance(key, list) else [key]) for url, key in names]
        if not self._parts:
            return Outputs(), []
        if not join:
            batches = [nested(lambda one: _as_numpy(one[0]), [part.outputs]) for part in self._parts]
            lists = (None if each[0] is None else list(each) for each in zip(*batches))
            return Outputs(*lists), [key for _, key in names]
        order = list(range(len(names))) if isinstance(names[0][1], list) else _stored_order(names)

        def in_order(tensors: Sequence[torch.Tensor]) -> Any:
            whole = _joined(tensors)
            return _as_numpy(whole[order] if len(whole) == len(order) else whole)

        return Outputs(*nested(in_order, [part.outputs for part in self._parts])), [names[at][1] for at in order]


def together(parts: Sequence[BatchOutput]) -> Outputs:
    return Outputs(*nested(_joined, [part.outputs for part in parts]))


def nested(function: Callable[[Sequence[torch.Tensor]], Any], parts: Sequence[Any]) -> Any:
    """Calls `function` on the tensors that stand at the same place in each of `parts`, and keeps their nesting."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return function(parts)
    if isinstance(first, Mapping):
        return {name: nested(function, [part[name] for part in parts]) for name in first}
    if isinstance(first, (list, tuple)):
        return tuple(nested(function, group) for group in zip(*parts))
    return first


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One after another along the first axis, padded along all others.

    >>> _joined([torch.tensor([[1]]), torch.tensor([[2, 3]])]).tolist()
    [[1, -100], [2, 3]]
    """
    tensors = [torch.atleast_1d(each) for each in tensors]  # type: ignore[no-untyped-call]
    shapes = {each.shape[1:] for each in tensors}
    if len(shapes) == 1:
        return torch.cat(tensors)
    kind = tensors[0].dtype if tensors[0].dtype.is_signed else torch.int64
    result = torch.full([sum(map(len, tensors)), *map(max, zip(*shapes))], IGNORED, dtype=kind)
    for rows, each in zip(torch.split(result, [len(each) for each in tensors]), tensors):
        rows[tuple(map(slice, each.shape))] = each
    return result


def _as_numpy(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _stored_order(names: Sequence[tuple[Any, Any]]) -> list[int]:
    """The order that sorts (shard, key) pairs, with numbers in them taken as numbers.

    >>> _stored_order([("b.tar", "1"), ("a.tar", "10"), ("a.tar", "9")])
    [2, 1, 0]
    """

    def natural(text: Any) -> list[Any]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", str(text)))]

    return sorted(range(len(names)), key=lambda at: [natural(text) for text in names[at]])
