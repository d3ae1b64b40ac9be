"""Keeps ranks in step through a streamed evaluation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..execution.ranks import detected_size, has_group
from .weights import sum_over_ranks


def even_steps(batches: Iterable[Any]) -> Iterator[Any]:
    """A rank that runs out repeats its last batch, marked as repeats, until all ranks have."""
    if not has_group() or detected_size() == 1:
        yield from batches
        return
    source, last, first = iter(batches), None, True
    while True:
        batch = next(source, None)
        having = sum_over_ranks(batch is not None)
        if not having:
            return
        if first and having < dist.get_world_size():  # some rank has no batch of its own to repeat
            offered: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(offered, batch)
            last = next(each for each in offered if each is not None)
        first = False
        if batch is not None:
            # A copy, since the training loop may change the dict that it is given.
            last = dict(batch) if isinstance(batch, dict) else batch
            yield batch
        elif isinstance(last, dict) and "__real__" in last:
            yield last | {"__real__": torch.zeros_like(last["__real__"])}
