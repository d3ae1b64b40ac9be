"""Train, validation and test loaders from a global batch size."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

from ..core.checks import positive, whole
from ..execution.planned.dataset import PlannedDataset, flattened
from ..execution.ranks import Ranks
from ..execution.stage import evaluation_steps
from .even_steps import even_steps
from .loader import WebLoader
from .map_style import map_style_loader
from .streamed_progress import StreamedProgress
from .weights import sum_over_ranks

Builder = Callable[..., Any]

_SPLITS = {None: ("train", "val", "test"), "fit": ("train", "val"), "validate": ("val",), "test": ("test",)}
_WORKER_OPTIONS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")


class DataModule:
    """Divides a global batch size or budget among the ranks, and makes the loaders.

    `train`, `val` and `test` are builders: functions that return a planned, streamed or map-style dataset,
    or a loader. Each is given, for one rank, those of `batch_size`, `budget`, `num_workers`, `rank` and
    `world_size` that it names. Evaluation is not shuffled and sees each sample once; count the samples
    whose `__real__` is True. Other keywords go to the loaders, and `steps` to the training one alone.

        data = DataModule(train=lambda batch_size: shards.compose(bucket_batched(buckets, batch_size=batch_size)),
                          global_batch_size=256, num_workers=8)
        data.prepare_data()
        loader = data.train_dataloader()
    """

    def __init__(
        self,
        train: Builder | None = None,
        val: Builder | None = None,
        test: Builder | None = None,
        *,
        global_batch_size: int | None = None,
        global_budget: float | None = None,
        global_eval_batch_size: int | None = None,
        num_workers: int = 0,
        **loader_kwargs: Any,
    ) -> None:
        self._builders = {name: b for name, b in (("train", train), ("val", val), ("test", test)) if b is not None}
        for name, builder in self._builders.items():
            if not callable(builder):
                raise TypeError(f"{name} must build a dataset, as in {name}=lambda batch_size: ..., not be one")
        self.global_batch_size = _optional(whole, "global_batch_size", global_batch_size)
        self.global_budget = _optional(positive, "global_budget", global_budget)
        self.global_eval_batch_size = _optional(whole, "global_eval_batch_size", global_eval_batch_size)
        self.num_workers = whole("num_workers", num_workers, 0)
        self._loader_kwargs = loader_kwargs
        self._datasets: dict[str, Any] = {}
        self._loaders: dict[str, Any] = {}

    def prepare_data(self) -> None:
        """Builds the indexes, once on each node. Call it on every rank; the others wait."""
        failed = True
        try:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                self._build_indexes()
            failed = False
        finally:
            failures = sum_over_ranks(failed)
        if failures:
            raise RuntimeError(f"prepare_data failed on {failures} other rank(s); see their errors")

    def setup(self, stage: str | None = None) -> None:
        """Calls the builders: for "fit", "validate" or "test", or all of them."""
        for split in _SPLITS.get(stage, ()):
            if split in self._builders:
                self._dataset(split)

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def _place(self) -> tuple[int, int]:
        """(rank, world_size)."""
        return Ranks().get()

    def _build_indexes(self) -> None:
        for split in self._builders:
            dataset = self._dataset(split)
            if isinstance(dataset, PlannedDataset):
                dataset.prepare_data()

    def _values(self, split: str) -> dict[str, Any]:
        rank, world_size = self._place()
        name = "global_eval_batch_size" if split != "train" and self.global_eval_batch_size else "global_batch_size"
        size, budget = getattr(self, name), self.global_budget
        if size is not None and size % world_size:
            raise ValueError(f"{name}={size} does not divide among {world_size} ranks; use a multiple of {world_size}")
        if isinstance(budget, int) and budget % world_size:
            raise ValueError(
                f"global_budget={budget} does not divide among {world_size} ranks; use a multiple of {world_size}"
            )
        return {
            "batch_size": size and size // world_size,
            "budget": budget and (budget // world_size if isinstance(budget, int) else budget / world_size),
            "num_workers": self.num_workers,
            "rank": rank,
            "world_size": world_size,
        }

    def _dataset(self, split: str) -> Any:
        if split not in self._builders:
            raise ValueError(f"this data module has no {split} data; pass {split}= a builder")
        if split not in self._datasets:
            dataset = flattened(_call(self._builders[split], self._values(split), split))
            self._datasets[split] = dataset if split == "train" else _for_evaluation(dataset)
        return self._datasets[split]

    def _loader(self, split: str) -> Any:
        if split not in self._loaders:
            self._loaders[split] = self._new_loader(split)
        return self._loaders[split]

    def _new_loader(self, split: str) -> Any:
        dataset, training = self._dataset(split), split == "train"
        if isinstance(dataset, (DataLoader, wds.WebLoader)):
            return dataset
        options = {"persistent_workers": True, "pin_memory": torch.cuda.is_available(), **self._loader_kwargs}
        options = {k: v for k, v in options.items() if self.num_workers or k not in _WORKER_OPTIONS}
        options["num_workers"], steps = self.num_workers, options.pop("steps", None)
        if not isinstance(dataset, IterableDataset):
            values = self._values(split)
            if values["batch_size"] is None:
                raise ValueError(
                    f"the map-style {split} dataset needs global_batch_size; for a budget, have the builder "
                    "return a DataLoader with ws.PlannedBatchSampler"
                )
            return map_style_loader(dataset, values["batch_size"], *self._place(), training=training, **options)
        loader = WebLoader(dataset, steps=steps if training else None, **options)
        if not training and isinstance(loader.progress, StreamedProgress) and loader.progress.steps is None:
            loader.progress.warning = _no_warning
            return loader.compose(even_steps)
        return loader


def _no_warning() -> None:
    return None


def _optional(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return None if value is None else check(name, value)


def _for_evaluation(dataset: Any) -> Any:
    if isinstance(dataset, PlannedDataset):
        return dataset.evaluation()
    if isinstance(dataset, wds.DataPipeline) and not isinstance(dataset, wds.WebLoader):
        dataset = copy.copy(dataset)
        dataset.pipeline = evaluation_steps(dataset.pipeline)
    return dataset


def _call(builder: Builder, values: dict[str, Any], split: str) -> Any:
    """Passes what the builder names. A first parameter of another name takes the batch size or the budget."""
    parameters: Iterable[inspect.Parameter] = inspect.signature(builder).parameters.values()
    sizing = {name: values[name] for name in ("batch_size", "budget") if values[name] is not None}
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for at, parameter in enumerate(parameters):
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= {} if positional else sizing
        elif parameter.name in values and parameter.kind is not parameter.POSITIONAL_ONLY:
            if required or values[parameter.name] is not None:
                named[parameter.name] = values[parameter.name]
        elif at == 0 and required and sizing and parameter.kind is not parameter.KEYWORD_ONLY:
            positional.append(next(iter(sizing.values())))
        elif required and parameter.kind is not parameter.VAR_POSITIONAL:
            raise TypeError(f"the {split} builder asks for {parameter.name!r}, but can be given only {list(values)}")
    asked = [name for name in ("batch_size", "budget") if name in named]
    if asked and not any(named[name] for name in asked):
        raise ValueError(f"the {split} builder asks for {asked[0]}, so pass global_{asked[0]} to the data module")
    return builder(*positional, **named)
