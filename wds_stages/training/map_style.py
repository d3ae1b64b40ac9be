"""Loaders for map-style datasets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..media.collate import dict_collate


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
    sampler: DistributedSampler[int] = (DistributedSampler if training else _UnpaddedSampler)(
        dataset, world_size, rank, shuffle=training
    )
    options = {"collate_fn": _collate} | options | ({} if training else {"drop_last": False})
    return _EpochLoader(dataset, batch_size=batch_size, sampler=sampler, **options)
