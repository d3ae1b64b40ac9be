"""The data module for Lightning, under both its names."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import sys
from operator import length_hint
from typing import TYPE_CHECKING, Any

from .core.extras import need
from .execution.ranks import follow_trainer
from .training.datamodule import DataModule
from .training.loader import WebLoader
from .training.map_style import ResumableSampler
from .training.state import epoch_of
from .training.streamed_progress import StreamedProgress

__all__ = ["ExactResume", "ShardDataModule"]


def _packages() -> list[Any]:
    """`lightning.pytorch` and `pytorch_lightning` are copies, and a Trainer takes only subclasses of its own classes.

    The one that the program has imported comes first, so that its hooks are inherited if their versions differ.
    """
    installed = [name for name in ("lightning", "pytorch_lightning") if importlib.util.find_spec(name)]
    names = sorted(installed or ["lightning"], key=lambda name: name not in sys.modules)
    return [need("lightning.pytorch" if name == "lightning" else name, "lightning") for name in names]


_PACKAGES = _packages()
if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
    from lightning.pytorch import LightningDataModule as _LightningDataModule
else:
    _Callback = type("_Callback", tuple(each.Callback for each in _PACKAGES), {})
    _LightningDataModule = type("_LightningDataModule", tuple(each.LightningDataModule for each in _PACKAGES), {})


class ExactResume(_Callback):
    """Makes a Trainer go on from a checkpoint at the batch after the last one that it took.

    It also gives our datasets the Trainer's data-parallel rank, and the Trainer each epoch's length.
    `ShardDataModule` adds it to its Trainer, and so does a `ws.WebLoader` or a `ws.PlannedBatchSampler` that is
    trained on. Add it yourself for the data-parallel rank where those are used only for evaluation.
    """

    def __init__(self) -> None:
        self._states: list[Any] = []
        self._step: int | None = None  # the batches done of the epoch that training goes on with

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _follow(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        follow_trainer(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        follow_trainer(None)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        self._step, states = _settle_counters(loop), loop["state_dict"].get("combined_loader", [])
        # Lightning would load none from an epoch's end, nor once `estimated_stepping_batches` has made the loader.
        if None not in map(epoch_of, states):
            self._states = loop["state_dict"].pop("combined_loader", [])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._step is None:
            return
        moved = self._load_states(trainer)
        for loader in _loaders(trainer):
            if (sampler := _resumable_sampler(loader)) is not None:
                sampler.resume(trainer.current_epoch, self._step)
                moved = True
            elif isinstance(loader, WebLoader) and loader.progress.later_lengths():
                loader.set_epoch(trainer.current_epoch)  # for its length, where only its validation is left
        if _follow_length(trainer) or moved:
            iter(trainer.fit_loop._data_fetcher)  # it may have fetched ahead, from the start of epoch 0
        loop = trainer.fit_loop.epoch_loop
        length = trainer.num_training_batches
        if loop.restarted_on_train_batch_end and loop.batch_progress.is_last_batch and length != math.inf:
            # Lightning starts its count afresh only if that has reached the length, which is now the next epoch's.
            loop.batch_progress.current.completed = length
        self._step = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._load_states(trainer)
        if _follow_length(trainer):
            iter(trainer.fit_loop._data_fetcher)  # which takes up the new limits

    def _load_states(self, trainer: Any) -> bool:
        """Loads each in its own epoch, so never one that `limit_train_batches` has left behind. True if any was."""
        loaders, loaded = [each for each in _loaders(trainer) if isinstance(each, WebLoader)], False
        for at, (loader, state) in enumerate(zip(loaders, self._states)):
            if epoch_of(state) != trainer.current_epoch:
                continue
            self._states[at], loader.progress.resizable, loaded = None, not self._step, True
            try:
                loader.progress.load_state_dict(state)
            except ValueError as error:
                if self._step:
                    raise
                # Between two passes other data is fine, as it is wherever Lightning asks for new loaders.
                if state["steps"] and not trainer.reload_dataloaders_every_n_epochs:
                    raise ValueError(
                        f"{error}. To do that under Lightning, remove 'combined_loader' from the checkpoint's "
                        "['loops']['fit_loop']['state_dict']"
                    ) from None
        return loaded


def join_fit(loop: Any) -> None:
    """Adds ExactResume to a Trainer that is setting up its training data, and has it catch up on the checkpoint."""
    trainer = loop.trainer
    if (callback := _added(trainer)) is None:
        return
    _follow(trainer)
    if checkpoint := trainer._checkpoint_connector._loaded_checkpoint:  # `estimated_stepping_batches` asks this early
        callback.on_load_checkpoint(trainer, None, checkpoint)
    elif loop._loaded_from_state_dict:
        pending = {"combined_loader": loop._combined_loader_states_to_load}
        state = loop.state_dict() | {"state_dict": pending}
        callback.on_load_checkpoint(trainer, None, {"loops": {"fit_loop": state}})
        loop.load_state_dict(state)


def _added(trainer: Any) -> ExactResume | None:
    """None if the Trainer has one already."""
    if any(isinstance(callback, ExactResume) for callback in trainer.callbacks):
        return None
    trainer.callbacks = [callback := ExactResume(), *trainer.callbacks]
    return callback


def _follow(trainer: Any) -> None:
    place = trainer.distributed_sampler_kwargs or {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
    follow_trainer((place["rank"], place["num_replicas"]))


def _follow_length(trainer: Any) -> bool:
    """Tells Lightning this epoch's length, which it reads only once. True if that has changed."""
    loop, limit = trainer.fit_loop, trainer.limit_train_batches
    combined = loop._combined_loader
    limits = list(combined.limits)
    for at, loader in enumerate(combined.flattened):
        ours = isinstance(loader, WebLoader) or _resumable_sampler(loader) is not None
        if ours and limits[at] != math.inf and (length := length_hint(loader)):
            limits[at] = min(length, limit) if isinstance(limit, int) else max(1, int(length * limit))
    if limits == combined.limits:
        return False
    combined.limits = limits
    loop.max_batches = min(limits) if combined._mode == "min_size" else max(limits)
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch not in (None, math.inf):
        trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))
    return True


def _loaders(trainer: Any) -> list[Any]:
    return list(_PACKAGES[0].utilities.CombinedLoader(trainer.train_dataloader).flattened)


def _resumable_sampler(loader: Any) -> ResumableSampler | None:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return sampler if isinstance(sampler, ResumableSampler) else None


def _settle_counters(loop: dict[str, Any]) -> int:
    """Mends a checkpoint's counts of epochs and batches. Returns the batches done of the epoch to go on with.

    Lightning counts an epoch as ended wherever training stops, and under `max_steps` takes the batches that
    were done in it off the next epoch.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    done, whole = batches["current"]["processed"], batches["is_last_batch"]
    if epochs["total"]["processed"] == epochs["total"]["started"] == epochs["total"]["ready"]:
        for counts in (epochs["total"], epochs["current"]):
            counts["processed"] = counts["completed"] = counts["processed"] - bool(done and not whole)
        if whole:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return 0 if whole else int(done)


class ShardDataModule(DataModule, _LightningDataModule):
    """`ws.DataModule` for the Trainer of `lightning` or of `pytorch_lightning`, with the same arguments.

    A checkpoint from the middle of an epoch resumes to the same batches, on the same world size and batch
    size. One from an epoch's end resumes on any. Tensor parallel ranks get the same batches.

        trainer.fit(model, datamodule=ShardDataModule(train, val, global_batch_size=256, num_workers=8))
    """

    trainer: Any

    def __init__(self, *builders: Any, **options: Any) -> None:
        _LightningDataModule.__init__(self)
        DataModule.__init__(self, *builders, **options)
        self._built_in: dict[str, int] = {}  # the epoch in which each split's builder was last called

    def prepare_data(self) -> None:
        """Lightning calls this once on each node, and makes the other ranks wait."""
        self._join_trainer()
        self._build_indexes()

    def setup(self, stage: str | None = None) -> None:
        self._join_trainer()
        super().setup(getattr(stage, "value", stage))

    def val_dataloader(self) -> Any:
        # Lightning asks even when there is no validation data, and reads an empty list as none.
        return super().val_dataloader() if "val" in self._builders else []

    def teardown(self, stage: str) -> None:
        """The next Trainer may have other ranks, and starts at its own epoch."""
        self._datasets, self._loaders, self._built_in = {}, {}, {}
        follow_trainer(None)

    def on_exception(self, exception: BaseException) -> None:
        ShardDataModule.teardown(self, "")

    def _join_trainer(self) -> None:
        if (trainer := self.trainer) is None:
            return
        _follow(trainer)
        _added(trainer)

    def _loader(self, split: str) -> Any:
        self._join_trainer()
        before = self._expire(split)
        loader = super()._loader(split)
        if (
            split == "train"
            and isinstance(loader, WebLoader)
            and isinstance(before, WebLoader)
            and before is not loader
        ):
            # A schedule's step and a short epoch's place go on, unless the data has become other data.
            with contextlib.suppress(ValueError, TypeError):
                loader.progress.load_state_dict(before.state_dict())
        return loader

    def _expire(self, split: str) -> Any:
        """Under `reload_dataloaders_every_n_epochs`, has the builder called again. Returns the loader so far."""
        loader = self._loaders.get(split)
        if self.trainer is None or not self.trainer.reload_dataloaders_every_n_epochs:
            return loader
        epoch, built_in = self.trainer.current_epoch, self._built_in.get(split, 0)
        # A new stream would start again at its first sample, where the old one goes on.
        streaming = split == "train" and isinstance(getattr(loader, "progress", None), StreamedProgress)
        if epoch != built_in and not streaming:
            self._datasets.pop(split, None)
            self._loaders.pop(split, None)
        self._built_in[split] = epoch
        return loader
