"""A Trainer for transformers that takes batches as a stage made them."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import webdataset as wds

from .core.extras import need
from .core.seeds import generator
from .execution.planned.dataset import PlannedDataset
from .execution.ranks import follow_trainer
from .training.datamodule import loader_options
from .training.evaluation import evaluation_loader, for_evaluation
from .training.loader import WebLoader
from .training.model_inputs import Inputs, ModelInputs
from .training.predictions import Gathered, Outputs, Part, together
from .training.weights import mean_factor

need("transformers", "huggingface")
need("accelerate", "huggingface")

from transformers import EvalPrediction, PreTrainedModel, Trainer  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402
from transformers.trainer_utils import (  # noqa: E402
    EvalLoopOutput,
    PredictionOutput,
    denumpify_detensorize,
    get_last_checkpoint,
    has_length,
)
from transformers.utils.generic import TransformersKwargs  # noqa: E402
from transformers.utils.import_utils import is_datasets_available  # noqa: E402

__all__ = ["ShardTrainer", "ShardTrainerMixin"]

STATE_FILE = "loader_state.json"

_Trainer: Any = Any if TYPE_CHECKING else object


class Predictions(PredictionOutput):
    """With `keys`: each row's key or, for packed rows, the list of its real samples' keys."""

    keys: list[Any]


class ShardTrainerMixin(_Trainer):  # type: ignore[misc]
    """Makes a subclass of `transformers.Trainer` a `ShardTrainer`. It must come first among the bases.

    class ShardSFTTrainer(ShardTrainerMixin, trl.SFTTrainer): ...
    """

    control: Any
    model: Any
    model_wrapped: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = inspect.getfullargspec(inspect.unwrap(super().__init__)).args[1:]
        if len(names) < len(args):  # a subclass that passes its *args on
            names = list(inspect.signature(Trainer).parameters)
        given = dict(zip(names, args)) | kwargs
        ours = {name: given[name] for name in ("train_dataset", "eval_dataset") if _is_ours(given.get(name))}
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
        self._eval_loaders: dict[int, tuple[Any, Any]] = {}
        self._keys: list[Any] = []
        self._factor = 0.0  # the weight of one real label in this step

    # Loaders

    def get_train_dataloader(self) -> Any:
        if not _is_ours(loader := self.train_dataset):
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
        if not _is_ours(dataset):
            return super().get_eval_dataloader(eval_dataset)
        if id(dataset) not in self._eval_loaders:
            self._eval_loaders[id(dataset)] = dataset, self.get_test_dataloader(dataset)
        return self._eval_loaders[id(dataset)][1]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_ours(test_dataset):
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
            return int(source.shares.census().counts().sum())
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
        if _is_ours(self.train_dataset) and self._train_loader is None:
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

    # The loss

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

    @contextlib.contextmanager
    def _mean_loss(self, count: int, weight: float) -> Iterator[None]:
        """Within this, `compute_loss` (a subclass's too) gives `weight` times the mean over this one batch.

        Some models divide their loss by `num_items_in_batch` and others take it and do not, so the one number
        for which all agree is the batch's own count. Trainer's own scaling is turned off.
        """
        inner = self.compute_loss

        def compute_loss(model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
            items = torch.tensor(max(1, count), device=self.args.device)
            result = inner(model, inputs, return_outputs=return_outputs, num_items_in_batch=items)
            loss = result[0] if return_outputs else result
            loss = (loss if count else loss.nan_to_num()) * weight
            return (loss, result[1]) if return_outputs else loss

        with (
            _changed(self, compute_loss=compute_loss, current_gradient_accumulation_steps=1),
            _changed(self.args, average_tokens_across_devices=False),
        ):
            yield

    def _model_inputs(self) -> ModelInputs:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
        parameters = inspect.signature(model.forward).parameters
        label = "labels" if "labels" in self.label_names or not self.label_names else self.label_names[0]
        taken = {*parameters, *self.label_names, "labels"}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            taken |= {*TransformersKwargs.__annotations__, "shift_labels"}
        # Trainer's own test misses the models whose names do not say so, such as GPT-2's.
        causal = any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(model).__mro__)
        shifts = self._loss_shifts_labels or (causal and not model.config.is_encoder_decoder)
        return ModelInputs(
            taken=taken if self.args.remove_unused_columns else None,
            named=set(parameters),
            main=getattr(model, "main_input_name", "input_ids"),
            label=label,
            shifts=shifts,
            stock=isinstance(model, PreTrainedModel),
            counts_padding="position_ids" in parameters and not any(map(_numbers_positions, model.modules())),
        )

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)
        # Some trainers would prepare a dataset that is passed to them here.
        with _changed(self, eval_dataset=eval_dataset, _eval_loaders=dict(self._eval_loaders)):
            return super().evaluate(None, *args, **kwargs)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The output also has `keys`, which say what sample each row is."""
        output = super().predict(test_dataset, *args, **kwargs)
        if _is_ours(test_dataset):
            output = Predictions(*output)
            output.keys = self._keys
        return output

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Trainer's own weighs all batches alike, and cannot gather those of unequal sizes."""
        ours = isinstance(dataloader, WebLoader)
        # Over no batches, it only makes the model ready.
        output = super().evaluation_loop(
            [] if ours else dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        if not ours:
            return output
        args, metrics = self.args, {}
        loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self.callback_handler.eval_dataloader = dataloader
        dataloader.set_epoch(0)
        gathered = Gathered(keep=not args.batch_eval_metrics or description == "Prediction")
        prepare, batches = self._model_inputs(), iter(dataloader)
        batch = next(batches, None)
        while batch is not None:
            step = gathered.add(self._predicted(batch, prepare(batch), loss_only, ignore_keys))
            self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)
            batch = next(batches, None)
            if args.batch_eval_metrics and step:
                metrics = self._metrics_of(together(step), compute_result=batch is None)
        whole, self._keys = gathered.result(args.eval_do_concat_batches)
        if not args.batch_eval_metrics:
            metrics = self._metrics_of(whole)
        metrics = denumpify_detensorize(metrics)  # type: ignore[no-untyped-call]
        metrics |= {"loss": gathered.loss} if gathered.loss is not None else {}
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(whole.predictions, whole.label_ids, output.metrics | metrics, gathered.samples)

    def _predicted(self, batch: Any, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None) -> Part | None:
        """None on all but the first of the ranks that share a batch, and for one of repeats alone."""
        with self._mean_loss(inputs.items, 1.0):
            loss, logits, labels = self.prediction_step(self.model, dict(inputs.keywords), loss_only, ignore_keys)
        if logits is not None and self.preprocess_logits_for_metrics is not None:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        if not inputs.samples or self.args.process_index % self.get_tp_size():
            return None
        main = getattr(self.model, "main_input_name", "input_ids")
        shown = inputs.keywords[main] if "inputs" in self.args.include_for_metrics else None
        each = None
        if loss is not None and "loss" in self.args.include_for_metrics:
            each = loss.repeat(len(inputs.samples))
        return Part.of(batch, inputs, loss, Outputs(logits, labels, shown, each))

    def _metrics_of(self, outputs: Outputs, **options: Any) -> Any:
        if self.compute_metrics is None or outputs.predictions is None or outputs.label_ids is None:
            return {}
        return self.compute_metrics(EvalPrediction(*outputs), **options) or {}


class ShardTrainer(ShardTrainerMixin, Trainer):
    """A `transformers.Trainer` for datasets with a stage composed onto them, or `ws.WebLoader`s.

    Training, evaluation and prediction each see every sample once. The loss is the mean over the real labels of
    all ranks and accumulated batches. A checkpoint resumes at the next batch, on any world size. The stage sets
    the batch size, so `per_device_train_batch_size` is not used.

        ShardTrainer(model=model, args=args, train_dataset=IndexedShards(urls).compose(stage)).train()
    """


def _is_ours(dataset: Any) -> bool:
    if isinstance(dataset, Mapping):
        return any(map(_is_ours, dataset.values()))
    return isinstance(dataset, wds.DataPipeline)


def _numbers_positions(module: Any) -> bool:
    """As RoBERTa and Qwen2-VL do, by rules of their own that skip padding."""
    return hasattr(module, "create_position_ids_from_input_ids") or hasattr(module, "get_rope_index")


def _stand_in() -> Any:
    row = {"input_ids": [0, 0], "labels": [0, 0]}
    return need("datasets", "huggingface").Dataset.from_list([row]) if is_datasets_available() else [row]


@contextlib.contextmanager
def _changed(target: Any, **values: Any) -> Iterator[None]:
    """Sets attributes for a while."""
    before = {name: vars(target)[name] for name in values if name in vars(target)}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(target)[name]
        vars(target).update(before)
