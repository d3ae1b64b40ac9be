"""Evaluation and prediction that see each real sample once."""

from __future__ import annotations

from typing import Any

from transformers import EvalPrediction
from transformers.trainer_utils import (
    EvalLoopOutput,
    PredictionOutput,
    denumpify_detensorize,
)

from ..training.loader import WebLoader
from .base import Base, changed, filled, is_ours
from .inputs import Inputs
from .predictions import BatchOutput, Gathered, Outputs, together


class Predictions(PredictionOutput):
    """With `keys`: each row's key or, for packed rows, the list of its real samples' keys."""

    keys: list[Any]


class Evaluating(Base):
    control: Any
    _eval_loaders: dict[int, tuple[Any, Any]]
    _keys: list[Any]

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)
        # Some trainers would prepare a dataset that is passed to them here.
        with changed(self, eval_dataset=eval_dataset, _eval_loaders=dict(self._eval_loaders)):
            return super().evaluate(None, *args, **kwargs)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The output also has `keys`, which say what sample each row is."""
        output = super().predict(test_dataset, *args, **kwargs)
        if is_ours(test_dataset):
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
            calls = prepare.parts(prepare(batch))
            calls = filled(calls, *self._most_calls([calls]))
            step = gathered.add([self._predicted(batch, inputs, loss_only, ignore_keys) for inputs in calls])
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

    def _predicted(
        self, batch: Any, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None
    ) -> BatchOutput | None:
        """None on all but the first of the ranks that share a batch, and for one of repeats alone."""
        # Trainer gives no loss unless every name is there, and SpeechT5 lists one that it does not need.
        names = [name for name in self.label_names if name in inputs.keywords or "labels" not in inputs.keywords]
        with self._mean_loss(inputs, 1.0), changed(self, label_names=names or self.label_names):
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
        return BatchOutput.of(batch, inputs, loss, Outputs(logits, labels, shown, each))

    def _metrics_of(self, outputs: Outputs, **options: Any) -> Any:
        if self.compute_metrics is None or outputs.predictions is None or outputs.label_ids is None:
            return {}
        return self.compute_metrics(EvalPrediction(*outputs), **options) or {}
