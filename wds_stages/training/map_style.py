"""Loaders for map-style datasets."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..core.checks import whole
from ..execution.epochs import Epochs, Pass
from ..execution.stock import counted
from ..media.collate import dict_collate

T = TypeVar("T")


class ResumableSampler:
    """A sampler that moves to the next epoch after each full pass.

    It can leave out the batches that a stopped run has taken, which its `len` still counts.
    """

    _resumed = (0, 0)

    @functools.cached_property
    def _epochs(self) -> Epochs:
        return Epochs()

    @property
    def epoch(self) -> int:
        return self._epochs.get()

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epochs.set(whole("epoch", epoch, 0))

    def resume(self, epoch: int, step: int) -> None:
        self.epoch, self._resumed = epoch, (epoch, step)

    def _pass(self, items: Iterator[T], batches: int, per_batch: int = 1) -> Iterator[T]:
        """What is left of an epoch's items."""
        first = self._resumed[1] if self.epoch == self._resumed[0] else 0
        begun = Pass(self._epochs, lambda taken, ended: ended or first + taken >= batches)
        return counted(itertools.islice(items, first * per_batch, None), begun, per_batch)


class SplitByRank:
    """A batch sampler that has split the data itself, and comes through Lightning's DDP unchanged.

    Lightning makes a DataLoader's batch sampler anew, as `type(old)(its_sampler, batch_size=old.batch_size,
    drop_last=...)`. So `batch_size`, which varies here anyway, carries the old one to that call.
    """

    drop_last = False

    def __new__(cls, *args: Any, batch_size: Any = None, **options: Any) -> Any:
        return _SameBatches(batch_size.sampler) if isinstance(batch_size, _Carrier) else super().__new__(cls)

    @property
    def batch_size(self) -> Any:
        carrier = _Carrier(1)
        carrier.sampler = self
        return carrier


class _Carrier(int):
    """A number, since Lightning's DeepSpeed strategy reads it too."""

    sampler: Any


class _SameBatches:
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler  # where Lightning looks for `set_epoch`

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        yield from self.sampler


class _TrainingSampler(ResumableSampler, DistributedSampler[int]):
    def __init__(self, dataset: Any, world_size: int, rank: int, batch_size: int) -> None:
        super().__init__(dataset, world_size, rank, shuffle=True)
        self._batch_size = batch_size

    def __iter__(self) -> Iterator[int]:
        yield from self._pass(super().__iter__(), -(-len(self) // self._batch_size), self._batch_size)


class _UnpaddedSampler(DistributedSampler[int]):
    """Each sample on one rank. It is a DistributedSampler so that Lightning does not add its own."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]


class _EpochLoader(DataLoader[Any]):
    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)  # type: ignore[attr-defined]


def _collate(samples: list[Any]) -> Any:
    batch = dict_collate(samples)
    if isinstance(batch, dict):
        batch.setdefault("__real__", torch.ones(len(samples), dtype=torch.bool))
    return batch


def map_style_loader(
    dataset: Any, batch_size: int, rank: int, world_size: int, *, training: bool, **options: Any
) -> DataLoader[Any]:
    sampler = (
        _TrainingSampler(dataset, world_size, rank, batch_size)
        if training
        else _UnpaddedSampler(dataset, world_size, rank, shuffle=False)
    )
    options = {"collate_fn": _collate} | options | ({} if training else {"drop_last": False})
    return _EpochLoader(dataset, batch_size=batch_size, sampler=sampler, **options)
