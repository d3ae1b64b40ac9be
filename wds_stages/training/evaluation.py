"""Loaders that give each sample once, unshuffled, with all ranks in step."""

from __future__ import annotations

import copy
from typing import Any

import webdataset as wds

from ..execution.planned.dataset import PlannedDataset, flattened
from ..execution.stage import evaluation_steps
from .even_steps import even_steps
from .loader import WebLoader
from .streamed_progress import StreamedProgress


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
