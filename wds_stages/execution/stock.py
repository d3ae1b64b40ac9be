"""Notices a framework that is about to lose samples, which only the calls that lead here give away."""

from __future__ import annotations

import inspect
import itertools
import sys
import traceback
import warnings
from typing import Any

from .ranks import Ranks

_CALLS = 4


def caller(module: str, *classes: str) -> Any:
    """The object of one of a module's classes whose method has led here within a few calls, or None."""
    kinds = tuple(kind for name in classes if (kind := getattr(sys.modules.get(module), name, None)))
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), 1, 2 + _CALLS) if kinds else ()
    return next((owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), kinds)), None)


def warn_of_second_split(ranks: Ranks) -> None:
    """Warns if accelerate is dealing one rank's share among several processes."""
    splitter = caller("accelerate.data_loader", "IterableDatasetShard", "BatchSamplerShard", "DataLoaderDispatcher")
    if splitter is None or getattr(splitter, "state", splitter).num_processes == 1:
        return
    if (world_size := ranks.get()[1]) > 1:
        warnings.warn(
            f"accelerate is splitting data that is already split among {world_size} ranks, so samples are lost. Use "
            "wds_stages.huggingface.ShardTrainer in place of Trainer; in your own loop, give accelerator.prepare "
            "no DataLoader, and use ws.WebLoader or the PlannedBatchSampler's loader as it is",
            stacklevel=3,
        )
