"""Loaders for map-style datasets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..media.collate import dict_collate


class ResumableSampler:
    """A sampler that can leave out the batches that a stopped run has taken. Its `len` still counts them."""

    epoch: int
    _resumed = (0, 0)

    def resume(self, epoch: int, step: int) -> None:
        self.epoch, self._resumed = epoch, (epoch, step)

    @property
    def first_step(self) -> int:
        return self._resumed[1] if self.epoch == self._resumed[0] else 0


class SplitByRank:
    """A batch sampler that has split the data itself, and comes through Lightning's DDP unchanged.

    Lightning makes a DataLoader's batch sampler anew, as `type(old)(its_sampler, batch_size=old.batch_size,
    drop_last=...)`. So `batch_size`, which varies here anyway, carries the old one to that call.
    """

    drop_last = False

    def __new__(cls, *args: Any, batch_size: Any = None, **options: Any) -> Any:
        return batch_size if isinstance(batch_size, _SameBatches) else super().__new__(cls)

    @property
    def batch_size(self) -> Any:
        return _SameBatches(self)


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
        return itertools.islice(super().__iter__(), self.first_step * self._batch_size, None)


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
