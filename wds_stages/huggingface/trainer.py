"""The trainer: its loaders, its checkpoints and its steps."""

from __future__ import annotations

import inspect
import itertools
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import (
    get_last_checkpoint,
    has_length,
)
from transformers.utils.import_utils import is_datasets_available

from ..core.extras import need
from ..core.seeds import generator
from ..execution.planned.dataset import PlannedDataset
from ..execution.ranks import follow_trainer
from ..training.datamodule import loader_options
from ..training.evaluation import evaluation_loader, for_evaluation
from ..training.loader import WebLoader
from ..training.weights import mean_factor
from .base import is_ours
from .evaluating import Evaluating

STATE_FILE = "loader_state.json"


class ShardTrainerMixin(Evaluating):
    """Makes a subclass of `transformers.Trainer` a `ShardTrainer`. It must come first among the bases.

    class ShardSFTTrainer(ShardTrainerMixin, trl.SFTTrainer): ...
    """

    model: Any
    model_wrapped: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = inspect.getfullargspec(inspect.unwrap(super().__init__)).args[1:]
        if len(names) < len(args):  # a subclass that passes its *args on
            names = list(inspect.signature(Trainer).parameters)
        given = dict(zip(names, args)) | kwargs
        ours = {name: given[name] for name in ("train_dataset", "eval_dataset") if is_ours(given.get(name))}
        # Some trainers take only a dataset of their own kind, and prepare it as they are made.
        args = tuple(
            _stand_in() if name in ours else value for name, value in itertools.zip_longest(names[: len(args)], args)
        )
        super().__init__(*args, **kwargs | {name: _stand_in() for name in ours if name in kwargs})
        for name, dataset in ours.items():
            setattr(self, name, dataset)
        if ours and given.get("data_collator") is not None:
            warnings.warn(
                "data_collator is not used on a stage's batches; give it to the stage as collate=", stacklevel=2
            )
        self._checkpoint: Path | None = None
        self._train_loader: WebLoader | None = None
        self._eval_loaders = {}
        self._keys = []
        self._factor = 0.0  # the weight of one real label in this step

    # Loaders

    def get_train_dataloader(self) -> Any:
        if not is_ours(loader := self.train_dataset):
            return super().get_train_dataloader()
        options = self._loader_options()
        if not isinstance(loader, WebLoader):
            loader = WebLoader(loader, **options)
            if not isinstance(loader.source, PlannedDataset) and not has_length(loader) and self.args.max_steps > 0:
                steps = self.args.max_steps * self.args.gradient_accumulation_steps
                loader = WebLoader(loader.source, steps=steps, **options)
        if not isinstance(loader.source, PlannedDataset) and not has_length(loader):
            raise ValueError("a streamed dataset has no length; set max_steps, or pass ws.WebLoader(dataset, steps=N)")
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if not is_ours(dataset):
            return super().get_eval_dataloader(eval_dataset)
        if id(dataset) not in self._eval_loaders:
            self._eval_loaders[id(dataset)] = dataset, self.get_test_dataloader(dataset)
        return self._eval_loaders[id(dataset)][1]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        options = self._loader_options()
        return (
            test_dataset
            if isinstance(test_dataset, WebLoader)
            else evaluation_loader(for_evaluation(test_dataset), **options)
        )

    def num_examples(self, dataloader: Any) -> int:
        """The real samples of one pass over the data. A stream's are not known, so they are estimated as usual."""
        if isinstance(source := getattr(dataloader, "source", None), PlannedDataset):
            return int(source.shares.blocks().counts().sum())
        return int(super().num_examples(dataloader))

    def _loader_options(self) -> dict[str, Any]:
        args, shared = self.args, self.get_tp_size()
        if args.n_gpu > 1:
            raise ValueError(
                f"one process sees {args.n_gpu} GPUs, and DataParallel would split the stage's batches again; start "
                "a process for each with torchrun or `accelerate launch`, or set CUDA_VISIBLE_DEVICES"
            )
        if self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError("ShardTrainer cannot weigh the loss under context or sequence parallelism; turn it off")
        follow_trainer((args.process_index // shared, args.world_size // shared))
        seed = generator(args.seed if args.data_seed is None else args.data_seed, args.process_index // shared)
        return loader_options(
            args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            # Trainer seeds all ranks alike, and so their workers would be.
            generator=torch.Generator().manual_seed(int(seed.integers(2**62))),
        )

    # Checkpoints

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (found := resume_from_checkpoint) is True:
            found = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._checkpoint = Path(found) if found and not self.args.ignore_data_skip else None
        if is_ours(self.train_dataset) and self._train_loader is None:
            self._undo_preparation()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _undo_preparation(self) -> None:
        """After `evaluate`, accelerate takes the model for prepared and adds no DDP, so each rank would train alone."""
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if not sharded and self.accelerator.unwrap_model(self.model) is self.model:
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint begins with this, so one that is complete has the loader's state."""
        super().save_model(output_dir, _internal_call=_internal_call)
        if _internal_call and output_dir and self._train_loader is not None and self.args.should_save:
            Path(output_dir, STATE_FILE).write_text(json.dumps(self._train_loader.state_dict()))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._train_loader = dataloader if isinstance(dataloader, WebLoader) else None
        if self._train_loader is None:
            return super().set_initial_training_values(args, dataloader)
        self._prepare = self._model_inputs()
        dataloader.set_epoch(0)
        length = len(dataloader)
        epochs, updates, examples, _, batch_size, _, steps = super().set_initial_training_values(args, dataloader)
        taken = 0 if self._checkpoint is None else self._resume(dataloader, self._checkpoint)
        # With another world size or batch size, the steps taken say nothing of the epochs that are left.
        group, later = args.gradient_accumulation_steps, dataloader.progress.later_lengths()
        done, rest = (math.ceil(count / group) for count in (dataloader.step, len(dataloader) - dataloader.step))
        if args.max_steps > 0:  # which ends the run, so where epochs differ, any bound on their number serves
            epochs = dataloader.epoch + 1 + math.ceil(max(0, steps - taken - rest) / (1 if later else updates))
        else:
            shares = (min(1, args.num_train_epochs - epoch) for epoch in range(dataloader.epoch, epochs))
            each = itertools.chain([done + rest], (math.ceil(n / group) for n in later or itertools.repeat(length)))
            steps = taken - done + sum(math.ceil(round(share * count, 6)) for share, count in zip(shares, each))
        per_pass = len(dataloader.source) if isinstance(dataloader.source, PlannedDataset) else length
        passes = args.num_train_epochs if later and args.max_steps <= 0 else length / per_pass * steps / updates
        return epochs, updates, examples, round(examples * passes), batch_size, length, steps

    @staticmethod
    def _resume(loader: WebLoader, checkpoint: Path) -> int:
        """Loads the loader's state. Returns the optimizer's steps so far."""
        if not (checkpoint / STATE_FILE).exists():
            raise ValueError(
                f"{checkpoint} has no {STATE_FILE}, so the place in the data is unknown; resume from a checkpoint "
                "of a ShardTrainer, or set ignore_data_skip=True to start the epoch afresh"
            )
        loader.load_state_dict(json.loads((checkpoint / STATE_FILE).read_text()))
        return int(json.loads((checkpoint / "trainer_state.json").read_text())["global_step"])

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Gives the epoch to go on with, which Trainer would work out from the global step."""
        place = super()._init_training_state(*args, **kwargs)
        if self._train_loader is None:
            return place
        return int(self.state.epoch or 0) if self._checkpoint is None else self._train_loader.epoch, 0

    def _run_epoch(self, *args: Any, **arguments: Any) -> Any:
        """Tells it this epoch's own length, which a schedule or a change of world size may alter."""
        if (loader := self._train_loader) is not None:
            if self.state.global_step >= self.state.max_steps:
                return None
            loader.set_epoch(arguments["epoch"])
            group = self.args.gradient_accumulation_steps
            done = math.ceil(loader.step / group) * group
            length = done + len(loader) - loader.step
            arguments |= {
                "steps_trained_in_current_epoch": done,
                "steps_in_epoch": length,
                "num_update_steps_per_epoch": math.ceil(length / group),
            }
        return super()._run_epoch(*args, **arguments)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if dataloader is self._train_loader:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    # Steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """One optimizer step's batches, each weighted by its share of all ranks' real labels in that step."""
        if self._train_loader is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = list(itertools.islice(epoch_iterator, num_batches))
        self._factor = mean_factor(sum(self._prepare(batch).items for batch in batches))
        return batches, None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._train_loader is None:
            return super().training_step(model, inputs, num_items_in_batch)
        prepared = self._prepare(inputs)
        with self._mean_loss(prepared.items, prepared.items * self._factor):
            return super().training_step(model, prepared.keywords, None)


class ShardTrainer(ShardTrainerMixin, Trainer):
    """A `transformers.Trainer` for datasets with a stage composed onto them, or `ws.WebLoader`s.

    Training, evaluation and prediction each see every sample once. The loss is the mean over the real labels of
    all ranks and accumulated batches. A checkpoint resumes at the next batch, on any world size. The stage sets
    the batch size, so `per_device_train_batch_size` is not used.

        ShardTrainer(model=model, args=args, train_dataset=IndexedShards(urls).compose(stage)).train()
    """


def _stand_in() -> Any:
    row = {"input_ids": [0, 0], "labels": [0, 0]}
    return need("datasets", "huggingface").Dataset.from_list([row]) if is_datasets_available() else [row]
