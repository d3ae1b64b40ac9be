"""Which rank this is, read where that can be known."""

from __future__ import annotations

import itertools
import numbers
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..core.checks import whole
from ..core.shape import Shape, Sizes
from ..rules.epoch_length import EpochLength, streamed_length
from ..rules.plan_epoch import table_rule
from ..rules.rule import HasRule
from .launchers import launches, number

T = TypeVar("T")
Place: TypeAlias = tuple[int, int]  # (rank, world_size)

# Left by an `epoch_length` that took this process for the only one: "process id per_worker per_rank".
_LENGTH_NOTE = "WDS_STAGES_EPOCH_LENGTH"

# A trainer's data-parallel place, under the place of the process for which it holds.
_trainers_place: dict[Place | None, Place] = {}


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _process_place() -> Place | None:
    """None where there are several ranks, and nothing says which this is."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    size, rank = number("WORLD_SIZE"), number("RANK")
    # A script may set one of the two itself, and leave the other to its launcher.
    for launch in launches():
        if size in (None, launch.size) and (not rank or rank == launch.rank):
            return launch.rank, launch.size
    return None if rank or (size or 1) > 1 else (0, 1)


def follow_trainer(place: Place | None) -> None:
    """Makes a trainer's data-parallel place that of every dataset which was given none; None ends that.

    It differs from the process's under tensor parallelism, and for a trainer on one device of a larger job.
    """
    _trainers_place.clear()
    if place is not None and (own := _process_place()) != place:
        _trainers_place[own] = place


def _detected() -> Place | None:
    own = _process_place()
    place = _trainers_place.get(own, own)
    if place == (0, 1) and not (has_group() and dist.get_world_size() > 1) and in_main_process():
        _warn_if_one_of_several()
    return place


def _warn_if_one_of_several() -> None:
    sizes = {launch.variable: launch.size for launch in launches()} or {"SLURM_NTASKS": number("SLURM_NTASKS") or 1}
    name, size = max(sizes.items(), key=lambda item: item[1])
    if size > 1:
        warnings.warn(
            f"{name} is {size}, but this process takes itself for rank 0 of 1 and reads all the data. To share "
            "the data, start the tasks with srun, mpirun or torchrun and join them in one process group; "
            "if it does run alone, pass world_size=1",
            stacklevel=1,
        )


def detected_size() -> int:
    return (_detected() or (0, number("WORLD_SIZE") or 1))[1]


class Ranks:
    """A data-parallel rank and size: as given, else the trainer's, the process group's or the launcher's.

    A spawned worker has no trainer and no process group, so pickling notes what the main process sees.
    """

    def __init__(self, rank: int | None = None, world_size: int | None = None) -> None:
        self.given: Place | None = None
        self._noted: Place | None = None
        if world_size == 1 and rank is None:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ValueError("pass rank and world_size together, or neither to detect them")
        if rank is not None:
            self.given = whole("rank", rank, 0), whole("world_size", world_size)
            if self.given[0] >= self.given[1]:
                raise ValueError(f"rank must be below world_size, but they are {rank} and {world_size}")

    def __getstate__(self) -> dict[str, Any]:
        return {"given": self.given, "_noted": self._of_main_process()}

    def get(self) -> Place:
        """(rank, world_size)."""
        if place := self.given or self._of_main_process() or _detected():
            return place
        known, missing = ("WORLD_SIZE", "RANK") if number("RANK") is None else ("RANK", "WORLD_SIZE")
        raise RuntimeError(
            f"{known} is {number(known)}, but there is no {missing} and no process group yet, so every rank would "
            "read the same data; start the process group first, or pass rank= and world_size="
        )

    def _of_main_process(self) -> Place | None:
        return _detected() if not self.given and (has_group() or _trainers_place) else self._noted


def in_main_process() -> bool:
    return get_worker_info() is None


class RankSplitter:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def __reduce__(self) -> tuple[Any, ...]:
        return split_by_rank, self.ranks.given or (), {"place": self.ranks.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.ranks = state.get("ranks") or self.ranks  # releases 0.1 and 0.2 pickled that whole
        vars(self.ranks).update(state.get("place", {}))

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

    `batch_size` is one rank's: a number or a stage. For a stage with buckets it adds the short batches that empty
    them at the end of a pass. `sizes`, of all samples or a fair part, tell how many those are, and a stage with a
    budget needs them. This does not make each sample appear once; `IndexedShards` does.

    >>> epoch_length(1_281_167, 128, num_workers=8, world_size=8)
    EpochLength(per_worker=157, per_rank=1256)
    """
    ranks = detected_size() if world_size is None else world_size
    size = batch_size if isinstance(batch_size, numbers.Real | int) else table_rule(batch_size)
    length = streamed_length(num_samples, size, num_workers, ranks, sizes)
    if world_size is None and ranks == 1 and not has_group():
        os.environ[_LENGTH_NOTE] = "{} {} {}".format(os.getpid(), *length)
    elif world_size is None and _process_place() is None and _early_length()[:1] == [os.getppid()]:
        raise _too_early(ranks)  # Lightning's first process ran this line before it started the others
    return length


def check_length(steps: int) -> None:
    """Refuses a length that `epoch_length` gave before this process, or its parent, became one of several ranks."""
    if steps in _early_length()[1:] and has_group() and (ranks := detected_size()) > 1:
        raise _too_early(ranks)


def _early_length() -> list[int]:
    return list(map(int, os.environ.get(_LENGTH_NOTE, "").split()))


def _too_early(ranks: int) -> ValueError:
    return ValueError(
        f"epoch_length was called before the {ranks} ranks were started, so it counted one, and an epoch would be "
        f"{ranks} times too long; pass it world_size={ranks}, or call it later, as in train_dataloader"
    )
