"""The trainer: its loaders, its checkpoints and its steps."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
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
from ..media.needs import LOSS_MASKS
from ..training.datamodule import loader_options
from ..training.evaluation import evaluation_loader, for_evaluation
from ..training.loader import WebLoader
from ..training.weights import mean_factor, sum_over_ranks
from .base import changed, filled, is_ours
from .epochs import Epochs
from .evaluating import Evaluating
from .inputs import Inputs, ModelInputs

STATE_FILE = "loader_state.json"
# Before 5.3, Trainer has one method for the whole loop, and none for an epoch.
_ONE_LOOP = not hasattr(Trainer, "_run_epoch")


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
        ours = {name: given[name] for name in _datasets(given) if is_ours(given[name])}
        settings = given.get("args") if ours else None
        if ours and given.get("data_collator") is not None:
            raise ValueError(
                "data_collator cannot be used, since the stage makes the batches; give it to the stage as collate=, "
                "with a transform that leaves only the fields that it takes, or leave it out"
            )
        if getattr(settings, "precompute_ref_log_probs", False):
            raise ValueError("precompute_ref_log_probs needs a dataset that TRL can add columns to; turn it off")
        # Some trainers take only a dataset of their own kind, and prepare it as they are made.
        self._stand_in = stand_in = _stand_in() if ours else None
        args = tuple(
            stand_in if name in ours else value for name, value in itertools.zip_longest(names[: len(args)], args)
        )
        # TRL would look for messages, to make the masks that are stored with the tokens here.
        masked = getattr(settings, "assistant_only_loss", False) and len(ours) == len(_datasets(given))
        with changed(settings, assistant_only_loss=False) if masked else contextlib.nullcontext():
            super().__init__(*args, **kwargs | {name: stand_in for name in ours if name in kwargs})
        for name, dataset in ours.items():
            setattr(self, name, dataset)
        self._checkpoint: Path | None = None
        self._epochs: Epochs | None = None
        self._prepare: ModelInputs | None = None
        self._eval_loaders = {}
        self._keys = []
        self._factor = 0.0  # the weight of one real label in this step
        self._calls: list[int] = []  # of the model, for each batch that is left of this step

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's, which tokenises."""
        return dataset if dataset is self._stand_in else super()._prepare_dataset(dataset, *args, **kwargs)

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
        parallel = getattr(self.accelerator, "parallelism_config", None)
        if getattr(parallel, "cp_size", 1) * getattr(parallel, "sp_size", 1) > 1:
            raise ValueError("ShardTrainer cannot weigh the loss under context or sequence parallelism; turn it off")
        follow_trainer((args.process_index // shared, args.world_size // shared))
        seed = generator(args.seed if args.data_seed is None else args.data_seed, args.process_index // shared)
        return loader_options(
            args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
            # Trainer seeds all ranks alike, and so their workers would be.
            generator=torch.Generator().manual_seed(int(seed.integers(2**62))),
        )

    # Checkpoints

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (found := resume_from_checkpoint) is True:
            found = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._checkpoint = Path(found) if found else None
        if is_ours(self.train_dataset) and self._epochs is None:
            self._undo_preparation()
        followed = {"get_train_dataloader": functools.partial(self._followed, self.get_train_dataloader)}
        try:
            with changed(self, **followed if _ONE_LOOP else {}):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.pop_callback(Epochs)

    def _followed(self, get_loader: Callable[[], Any]) -> Any:
        """A loop that is one method can be led only through the loader that it is given."""
        loader = get_loader()
        return Epochs(loader, self.args.gradient_accumulation_steps) if isinstance(loader, WebLoader) else loader

    def _undo_preparation(self) -> None:
        """After `evaluate`, accelerate takes the model for prepared and adds no DDP, so each rank would train alone."""
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if not sharded and self.accelerator.unwrap_model(self.model) is self.model:
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, model: Any = None) -> None:
        """Trainer cannot load weights into a model that was sharded on loading, and may go on without them."""
        if not getattr(self, "is_distributed_loading_by_transformers", False):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif Path(self.model.config.name_or_path).resolve() != Path(resume_from_checkpoint).resolve():
            raise ValueError(
                "a model with a distributed_config cannot be given new weights; to resume, load it from "
                f"{resume_from_checkpoint}"
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint begins with this, so one that is complete has the loader's state."""
        super().save_model(output_dir, _internal_call=_internal_call)
        if _internal_call and output_dir and self._epochs is not None and self.args.should_save:
            Path(output_dir, STATE_FILE).write_text(json.dumps(self._epochs.loader.state_dict()))

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        if isinstance(dataloader, WebLoader):
            dataloader = Epochs(dataloader, args.gradient_accumulation_steps)
        self._epochs, self._prepare = dataloader if isinstance(dataloader, Epochs) else None, None
        if self._epochs is None:
            return super().set_initial_training_values(args, dataloader, *more)
        self.pop_callback(Epochs)  # of an earlier attempt, as when the batch size is searched for
        self.callback_handler.callbacks.insert(0, self._epochs)
        loader = self._epochs.loader
        loader.set_epoch(0)
        length = len(loader)
        epochs, updates, examples, _, *others, _, steps = super().set_initial_training_values(args, loader, *more)
        taken = self._resume(self._epochs)
        counted = 0 if args.ignore_data_skip else taken
        # With another world size or batch size, the steps taken say nothing of the epochs that are left.
        group, later = args.gradient_accumulation_steps, loader.progress.later_lengths()
        done, rest = (math.ceil(count / group) for count in (loader.step, len(loader) - loader.step))
        if args.max_steps > 0:  # which ends the run, so where epochs differ, any bound on their number serves
            epochs = self._epochs.first + 1 + math.ceil(max(0, steps - taken - rest) / (1 if later else updates))
        else:
            shares = (min(1, args.num_train_epochs - epoch) for epoch in range(loader.epoch, epochs))
            each = itertools.chain([done + rest], (math.ceil(n / group) for n in later or itertools.repeat(length)))
            steps = counted - done + sum(math.ceil(round(share * count, 6)) for share, count in zip(shares, each))
        per_pass = len(loader.source) if isinstance(loader.source, PlannedDataset) else length
        passes = args.num_train_epochs if later and args.max_steps <= 0 else length / per_pass * steps / updates
        epochs = epochs if taken < steps else self._epochs.first
        if _ONE_LOOP:  # with one update in an epoch, it numbers the first by the global step and skips no batch
            self._epochs.ahead, updates = taken - self._epochs.first, 1
        return epochs + self._epochs.ahead, updates, examples, round(examples * passes), *others, length, steps

    def _resume(self, epochs: Epochs) -> int:
        """Loads the loader's state. Returns the optimizer's steps so far."""
        if (checkpoint := self._checkpoint) is None:
            return 0
        if not (self.args.ignore_data_skip or (checkpoint / STATE_FILE).exists()):
            raise ValueError(
                f"{checkpoint} has no {STATE_FILE}, so the place in the data is unknown; resume from a checkpoint "
                "of a ShardTrainer, or set ignore_data_skip=True to start the epoch afresh"
            )
        state = json.loads(path.read_text()) if (path := checkpoint / "trainer_state.json").exists() else {}
        if self.args.ignore_data_skip:
            epochs.first = int(state.get("epoch") or 0)
        else:
            epochs.loader.load_state_dict(json.loads((checkpoint / STATE_FILE).read_text()))
            epochs.first = epochs.loader.epoch
        return int(state.get("global_step", 0))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Gives the epoch to go on with, and no batches to skip."""
        place = super()._init_training_state(*args, **kwargs)
        return place if self._epochs is None else (self._epochs.first, 0)

    def _run_epoch(self, *args: Any, **arguments: Any) -> Any:
        """Tells it this epoch's own length, which a schedule or a change of world size may alter."""
        if (epochs := self._epochs) is not None:
            epochs.set_epoch(arguments["epoch"])
            updates = math.ceil(len(epochs) / self.args.gradient_accumulation_steps)
            arguments |= {"steps_in_epoch": len(epochs), "num_update_steps_per_epoch": updates}
        return super()._run_epoch(*args, **arguments)

    # Steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """One optimizer step's batches, each weighted by its share of all ranks' real labels in that step."""
        if self._epochs is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches, first = list(itertools.islice(epoch_iterator, num_batches)), self._prepare is None
        prepare = self._prepare = self._prepare or self._model_inputs()  # only now is the model wrapped
        whole = list(map(prepare, batches))
        if first and batches:
            self._check_masks(prepare.fields(batches[0]), whole[0])
        self._calls = self._most_calls(list(map(prepare.parts, whole)))
        self._factor = mean_factor(sum(inputs.items for inputs in whole))
        counts = self.args.include_num_input_tokens_seen not in (False, "no")
        tokens = sum_over_ranks(sum(inputs.tokens for inputs in whole)) if counts else 0
        self._epochs.took(len(batches), int(tokens) // self.get_tp_size())
        return batches, None

    def _check_masks(self, fields: Mapping[str, Any], inputs: Inputs) -> None:
        """What is stored decides which tokens are learnt, so TRL's settings must agree with it."""
        completion = getattr(self.args, "completion_only_loss", None)
        if completion is False and "completion_mask" in fields:
            raise ValueError(
                "completion_only_loss=False, but the samples have a completion_mask, which is always honoured; "
                "leave that setting out, or remove the field in the stage's transform"
            )
        asked = completion or getattr(self.args, "assistant_only_loss", False)
        if asked and not fields.keys() & {*LOSS_MASKS} and 0 < inputs.items == inputs.tokens - len(inputs.samples):
            raise ValueError(
                f"{'completion' if completion else 'assistant'}_only_loss=True, but every token of the first batch "
                "would be learnt; store completion_mask, assistant_masks or labels beside the tokens, or turn it off"
            )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._epochs is None or self._prepare is None:
            return super().training_step(model, inputs, num_items_in_batch)
        calls = filled(self._prepare.parts(self._prepare(inputs)), self._calls.pop(0) if self._calls else 1)
        loss, syncs = 0.0, self.accelerator.sync_gradients
        for number, call in enumerate(calls, 1):
            self.accelerator.sync_gradients = syncs and number == len(calls)  # DeepSpeed steps on it
            with self._mean_loss(call, call.items * self._factor):
                loss += super().training_step(model, dict(call.keywords), None)
        return loss


class ShardTrainer(ShardTrainerMixin, Trainer):
    """A `transformers.Trainer` for datasets with a stage composed onto them, or `ws.WebLoader`s.

    Training, evaluation and prediction each see every sample once. The loss is the mean over the real labels of
    all ranks and accumulated batches. A checkpoint resumes at the next batch, on any world size. The stage sets
    the batch size, so `per_device_train_batch_size` is not used.

        ShardTrainer(model=model, args=args, train_dataset=IndexedShards(urls).compose(stage)).train()
    """


def _datasets(given: Mapping[str, Any]) -> list[str]:
    return [name for name in ("train_dataset", "eval_dataset") if given.get(name) is not None]


def _stand_in() -> Any:
    row = {"input_ids": [0, 0], "labels": [0, 0]}
    return need("datasets", "huggingface").Dataset.from_list([row]) if is_datasets_available() else [row]
