"""Train, validation and test loaders from a global batch size."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import webdataset as wds
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..core.checks import positive, whole
from ..execution.launchers import local_rank
from ..execution.planned.agreement import waited_for
from ..execution.planned.dataset import PlannedDataset, flattened
from ..execution.ranks import Ranks
from .evaluation import evaluation_loader, for_evaluation
from .loader import WebLoader
from .map_style import map_style_loader

Builder: TypeAlias = Callable[..., Any]
Builders: TypeAlias = Builder | Sequence[Builder] | Mapping[str, Builder]

_SPLITS = {
    None: ("train", "val", "test", "predict"),
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
_WORKER_OPTIONS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")


class DataModule:
    """Divides a global batch size or budget among the ranks, and makes the loaders.

    `train`, `val`, `test` and `predict` are builders: functions that return a planned, streamed or map-style
    dataset, or a loader. Each is given, for one rank, those of `batch_size`, `budget`, `num_workers`, `rank`
    and `world_size` that it names. All but `train` may be a list or dict of builders, or return one of
    datasets. Evaluation is not shuffled and sees each sample once; count the samples whose `__real__` is True.
    Other keywords go to the loaders, and `steps` to the training one alone.

        data = DataModule(train=lambda batch_size: shards.compose(bucket_batched(buckets, batch_size=batch_size)),
                          global_batch_size=256, num_workers=8)
        data.prepare_data()
        loader = data.train_dataloader()
    """

    def __init__(
        self,
        train: Builder | None = None,
        val: Builders | None = None,
        test: Builders | None = None,
        *,
        predict: Builders | None = None,
        global_batch_size: int | None = None,
        global_budget: float | None = None,
        global_eval_batch_size: int | None = None,
        num_workers: int = 0,
        **loader_kwargs: Any,
    ) -> None:
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._builders: dict[str, Any] = {name: builder for name, builder in given.items() if builder is not None}
        for name, builder in self._builders.items():
            if not (callable(builder) or (name != "train" and _several(builder, callable))):
                raise TypeError(f"{name} must build a dataset, as in {name}=lambda batch_size: ..., not be one")
        self.global_batch_size = _optional(whole, "global_batch_size", global_batch_size)
        self.global_budget = _optional(positive, "global_budget", global_budget)
        self.global_eval_batch_size = _optional(whole, "global_eval_batch_size", global_eval_batch_size)
        self.num_workers = whole("num_workers", num_workers, 0)
        self._loader_kwargs = loader_kwargs
        self._datasets: dict[str, _Sets] = {}
        self._loaders: dict[str, Any] = {}

    def prepare_data(self) -> None:
        """Builds the indexes, once on each node. Call it on every rank; the others wait, however long it takes."""
        with waited_for("prepare_data"):
            if local_rank() == 0:
                self._build_indexes()

    def setup(self, stage: str | None = None) -> None:
        """Calls the builders: for "fit", "validate", "test" or "predict", or all of them."""
        for split in _SPLITS.get(stage, ()):
            if split in self._builders:
                self._dataset(split)

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        """Of the `predict` data, else of the test data, else of the validation data."""
        return self._loader(next((split for split in ("predict", "test", "val") if split in self._builders), "predict"))

    def _build_indexes(self) -> None:
        for split in self._builders:
            self._dataset(split).map(_prepare)

    def _values(self, split: str) -> dict[str, Any]:
        rank, world_size = Ranks().get()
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

    def _dataset(self, split: str) -> _Sets:
        if split not in self._builders:
            raise ValueError(f"this data module has no {split} data; pass {split}= a builder")
        if split not in self._datasets:
            builder, values = self._builders[split], self._values(split)
            sets = _Sets.of(builder, callable).map(lambda each: _call(each, values, split))
            if split != "train" and callable(builder):
                sets = _Sets.of(sets.whole(), _is_data)
            self._datasets[split] = sets.map(flattened if split == "train" else for_evaluation)
        return self._datasets[split]

    def _loader(self, split: str) -> Any:
        if split not in self._loaders:
            self._loaders[split] = self._dataset(split).map(lambda each: self._new_loader(each, split)).whole()
        return self._loaders[split]

    def _new_loader(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, (DataLoader, wds.WebLoader)):
            return dataset
        options = {"persistent_workers": True, "pin_memory": torch.cuda.is_available(), **self._loader_kwargs}
        steps, options = options.pop("steps", None), loader_options(self.num_workers, **options)
        if not isinstance(dataset, IterableDataset):
            values = self._values(split)
            if values["batch_size"] is None:
                raise ValueError(
                    f"the map-style {split} dataset needs global_batch_size; for a budget, have the builder "
                    "return a DataLoader with ws.PlannedBatchSampler"
                )
            return map_style_loader(dataset, values["batch_size"], *Ranks().get(), training=split == "train", **options)
        return WebLoader(dataset, steps=steps, **options) if split == "train" else evaluation_loader(dataset, **options)


def loader_options(num_workers: int, **options: Any) -> dict[str, Any]:
    """A DataLoader's keywords, less those that it refuses when it has no workers."""
    return {k: v for k, v in options.items() if num_workers or k not in _WORKER_OPTIONS} | {"num_workers": num_workers}


def _prepare(dataset: Any) -> None:
    dataset = dataset.source if isinstance(dataset, WebLoader) else dataset
    if isinstance(dataset, PlannedDataset):
        dataset.prepare_data()


def _is_data(value: Any) -> bool:
    return isinstance(value, (Dataset, DataLoader))


def _several(value: Any, is_one: Callable[[Any], bool]) -> bool:
    """Whether it is a list or dict of such things. A list of samples is one dataset."""
    if not isinstance(value, (list, tuple, dict)) or not value:
        return False
    return all(map(is_one, value.values() if isinstance(value, dict) else value))


class _Sets(NamedTuple):
    """What a split's builders made: one dataset or loader, or several."""

    items: list[Any]
    form: Callable[[list[Any]], Any]  # gives them the form in which they came

    @classmethod
    def of(cls, value: Any, is_one: Callable[[Any], bool]) -> _Sets:
        if not _several(value, is_one):
            return cls([value], operator.itemgetter(0))
        if isinstance(value, dict):
            return cls(list(value.values()), functools.partial(_named, list(value)))
        return cls(list(value), list)

    def map(self, function: Callable[[Any], Any]) -> _Sets:
        return _Sets([function(item) for item in self.items], self.form)

    def whole(self) -> Any:
        return self.form(self.items)


def _named(names: list[str], items: list[Any]) -> dict[str, Any]:
    return dict(zip(names, items))


def _optional(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return None if value is None else check(name, value)


def _call(builder: Builder, values: dict[str, Any], split: str) -> Any:
    """Passes what the builder names."""
    named: dict[str, Any] = {}
    for parameter in inspect.signature(builder).parameters.values():
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= {name: values[name] for name in ("batch_size", "budget") if values[name] is not None}
        elif parameter.name in values and parameter.kind is not parameter.POSITIONAL_ONLY:
            if required or values[parameter.name] is not None:
                named[parameter.name] = values[parameter.name]
        elif required and parameter.kind is not parameter.VAR_POSITIONAL:
            raise TypeError(
                f"the {split} builder asks for {parameter.name!r}, but can be given only {list(values)}; rename it"
            )
    asked = [name for name in ("batch_size", "budget") if name in named]
    if asked and not any(named[name] for name in asked):
        raise ValueError(f"the {split} builder asks for {asked[0]}, so pass global_{asked[0]} to the data module")
    return builder(**named)
