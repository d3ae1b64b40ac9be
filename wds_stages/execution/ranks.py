"""Which rank this is, read where that can be known."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..core.checks import whole
from ..core.shape import Shape, Sizes
from ..rules.epoch_length import EpochLength, streamed_length
from ..rules.rule import HasRule

T = TypeVar("T")


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def detected_size() -> int:
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", 1))


class Ranks:
    """A data-parallel rank and size: as given, else the process group's, else torchrun's variables.

    A spawned worker has no process group, so pickling notes what the main process sees.
    """

    def __init__(self, rank: int | None = None, world_size: int | None = None) -> None:
        self.given: tuple[int, int] | None = None
        self._noted: tuple[int, int] | None = None
        if world_size == 1 and rank is None:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ValueError("pass rank and world_size together, or neither to detect them")
        if rank is not None:
            self.given = whole("rank", rank, 0), whole("world_size", world_size)
            if self.given[0] >= self.given[1]:
                raise ValueError(f"rank must be below world_size, but they are {rank} and {world_size}")

    def __getstate__(self) -> dict[str, Any]:
        return {"given": self.given, "_noted": self._from_group() or self._noted}

    def get(self) -> tuple[int, int]:
        """(rank, world_size)."""
        if known := self.given or self._from_group() or self._noted:
            return known
        size = detected_size()
        if size > 1 and "RANK" not in os.environ:
            raise RuntimeError(
                f"WORLD_SIZE is {size}, but there is no RANK and no process group yet, so every rank would read "
                "the same data; start the process group first, or pass rank= and world_size="
            )
        return (int(os.environ["RANK"]) if size > 1 else 0), size

    @staticmethod
    def _from_group() -> tuple[int, int] | None:
        return (dist.get_rank(), dist.get_world_size()) if has_group() else None


def in_main_process() -> bool:
    return get_worker_info() is None


class RankSplitter:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def __call__(self, shards: Iterable[T]) -> Iterator[T]:
        rank, world_size = self.ranks.get()
        return itertools.islice(shards, rank, None, world_size)


def split_by_rank(rank: int | None = None, world_size: int | None = None) -> RankSplitter:
    """A `nodesplitter` that gives each rank its own shards, also in spawned workers and under Lightning.

    Pass the data-parallel rank and size where they are not the process group's.

    >>> list(split_by_rank(1, 2)(["a.tar", "b.tar", "c.tar", "d.tar"]))
    ['b.tar', 'd.tar']
    """
    return RankSplitter(Ranks(rank, world_size))


def epoch_length(
    num_samples: int,
    batch_size: int | HasRule,
    *,
    num_workers: int,
    world_size: int | None = None,
    sizes: Sizes | Iterable[Shape] | None = None,
) -> EpochLength:
    """Equal steps for all ranks of a streamed pipeline, adding up to about `num_samples`.

    `batch_size` is one rank's: a number or a stage. A stage whose batch size depends on the data needs
    `sizes`, of all samples or a fair part. This does not make each sample appear once; `IndexedShards` does.

    >>> epoch_length(1_281_167, 128, num_workers=8, world_size=8)
    EpochLength(per_worker=157, per_rank=1256)
    """
    ranks = detected_size() if world_size is None else world_size
    return streamed_length(num_samples, batch_size, num_workers, ranks, sizes)
