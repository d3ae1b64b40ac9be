"""The dataset that a `WebLoader` gives its DataLoader: the user's own, with orders in and counts out."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, default_convert, get_worker_info

from ..execution.planned.mailbox import Mailbox
from ..execution.planned.position import Position
from ..execution.run import CURRENT, Counts, Run
from ..media.collate import SHARED_BYTES

_ORDER_BYTES = 1 << 18


class Parcel(NamedTuple):
    """One batch (none at a worker's end), and what was counted since the parcel before."""

    batches: list[Any]
    counts: Counts


class Feed(IterableDataset[Parcel]):
    def __init__(self, dataset: Any, planned: bool, steps: int | None) -> None:
        self.dataset, self._planned, self._steps = dataset, planned, steps
        self._orders = Mailbox(_ORDER_BYTES, None)

    def start_at(self, position: Position) -> None:
        self._orders.write(position.plain())

    def __iter__(self) -> Iterator[Parcel]:
        position = Position.parse(self._orders.read())
        run = Run(position.epoch, position.global_step, endless=self._steps is not None)
        if self._planned:
            batches = self.dataset.iterate(self.dataset.prepare(position, self._steps), run.counts)
        else:
            batches = self._streamed(run)
        for batch in batches:
            yield Parcel([batch], run.counts.take())
        yield Parcel([], run.counts.take())

    def _streamed(self, run: Run) -> Iterator[Any]:
        # A context of its own keeps two loaders apart when both run in the main process.
        context, end = contextvars.copy_context(), object()
        context.run(CURRENT.set, run)
        while True:
            batches, arrived, any_batch = context.run(iter, self.dataset), run.arrived, False
            while (batch := context.run(next, batches, end)) is not end:
                any_batch = True
                yield batch
            # A schedule may carry a pass's samples over to the next without making a batch of them.
            gathering = run.arrived > arrived and any(state.items for state in run.carried.values())
            if not (run.endless and (any_batch or gathering)):
                return
            run.passes += 1


class Packer:
    """The DataLoader's collate_fn."""

    def __init__(self, convert: Callable[[Any], Any] | None) -> None:
        self._convert = convert or _converted

    def __call__(self, parcel: Parcel) -> Parcel:
        batches = [self._convert(batch) for batch in parcel.batches]
        return Parcel(batches if get_worker_info() is None else [_inlined(b) for b in batches], parcel.counts)


def _converted(batch: Any) -> Any:
    """What a DataLoader does by default, less the time it spends on each string of a long list."""
    if type(batch) is not dict:
        return default_convert(batch)  # type: ignore[no-untyped-call]
    plain = (str, bytes)
    return {
        name: value if type(value) is list and all(type(v) in plain for v in value) else _converted(value)
        for name, value in batch.items()
    }


class _Inline:
    """A small tensor that travels in the pickle. Shared memory would cost a connection and a handle for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.as_tensor, (self._array,)


_INLINE_TYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)


def _inlined(value: Any) -> Any:
    if type(value) is dict:
        return {name: _inlined(inner) for name, inner in value.items()}
    if type(value) is list and value and type(value[0]) is torch.Tensor:
        return [_inlined(inner) for inner in value]
    plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.requires_grad
    return _Inline(value) if plain and value.dtype in _INLINE_TYPES and value.nbytes < SHARED_BYTES else value
