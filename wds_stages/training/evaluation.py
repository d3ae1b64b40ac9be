"""Loaders that give each sample once, unshuffled, with all ranks in step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import webdataset as wds

from ..execution.planned.dataset import PlannedDataset, flattened
from ..execution.ranks import detected_size, has_group
from ..execution.stages import evaluation_steps
from .loader import WebLoader
from .streamed_progress import StreamedProgress
from .weights import group_device, sum_over_ranks


def for_evaluation(dataset: Any) -> Any:
    """A copy whose stage drops nothing and keeps to its base shape. Other kinds of dataset stay as they are."""
    if isinstance(dataset := flattened(dataset), PlannedDataset):
        return dataset.evaluation()
    if isinstance(dataset, wds.DataPipeline) and not isinstance(dataset, wds.WebLoader):
        dataset = copy.copy(dataset)
        dataset.pipeline = evaluation_steps(dataset.pipeline)
    return dataset


def evaluation_loader(dataset: Any, **options: Any) -> Any:
    """For what `for_evaluation` returned."""
    loader = WebLoader(dataset, **options)
    if isinstance(loader.progress, StreamedProgress) and loader.progress.steps is None:
        loader.progress.warning = _no_warning
        return loader.compose(even_steps)
    return loader


def _no_warning() -> None:
    return None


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
            device = group_device()
            with getattr(torch, device.type).device(device) if device.type != "cpu" else contextlib.nullcontext():
                dist.all_gather_object(offered, batch)
            last = next(each for each in offered if each is not None)
        first = False
        if batch is not None:
            # A copy, since the training loop may change the dict that it is given.
            last = dict(batch) if isinstance(batch, dict) else batch
            yield batch
        elif isinstance(last, dict) and "__real__" in last:
            yield last | {"__real__": torch.zeros_like(last["__real__"])}
