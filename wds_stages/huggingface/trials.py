"""Runs a model on a few made-up tokens, to learn whether the samples of a batch affect one another.

No signature tells that. A trial leaves the weights, the gradients and the random state as they were.
"""

from __future__ import annotations

import contextlib
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ..core.seeds import generator
from ..media.needs import TOKEN_TYPES
from .model import Model
from .packs import Documents, Layout, laid_out

T = TypeVar("T")

# Two rows of documents, where -1 is padding. Documents 1 and 4 are watched.
_PACK = torch.tensor([[0] * 5 + [1] * 6 + [2] * 4, [3] * 3 + [4] * 6 + [5] * 4 + [-1] * 2])
_WATCHED = (_PACK == 1) | (_PACK == 4)
_FLOAT32_NOISE = 4e-6
_RESULTS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Trials:
    """Each runs once for a model and its kind of attention, and makes the same calls on every rank."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._epsilon = 0.0  # of the narrowest floats that the model has been seen to compute in

    def loss_shifts(self) -> bool:
        """Of a model that says it does. The decoders of BART and its like take labels that are shifted already."""
        return self._once("shift", self._loss_shifts)

    def fault_in_packs(self, layout: Layout, *, typed: bool) -> str | None:
        """What is wrong with a pack in this layout, if anything is.

        Some models attend both ways within an image or a prompt, which they find by token types. `typed` adds those.
        """
        names = [name for name in TOKEN_TYPES if typed and self._model.multimodal and name in self._model.named]
        return self._once(" ".join([layout, *names]), lambda: self._fault_in_packs(layout, names))

    def sides_that_matter(self, like: torch.Tensor, prepare: Callable[[dict[str, Any]], Any]) -> tuple[str, ...]:
        """Those on which padding changes the output, whatever the mask says. `like` is a batch's main input."""
        return self._once("padding", lambda: self._sides_that_matter(like, prepare))

    def _once(self, name: str, trial: Callable[[], T]) -> T:
        results = _RESULTS.setdefault(self._model.inner, {})
        if (key := (name, self._model.config.get_text_config()._attn_implementation)) not in results:
            with self._undisturbed():
                results[key] = trial()
        result: T = results[key]
        return result

    def _loss_shifts(self) -> bool:
        tokens, labels = self._tokens(2, 1, 6)
        try:
            output = self._output({"input_ids": tokens, "labels": labels.clone()})
            loss, logits = float(output["loss"]), output["logits"][0].float().cpu()
            shifted, unshifted = cross_entropy(logits[:-1], labels[0, 1:]), cross_entropy(logits, labels[0])
        except Exception:  # it needs other inputs
            return True
        return not 10 * abs(loss - unshifted) < abs(loss - shifted)

    def _fault_in_packs(self, layout: Layout, type_names: list[str]) -> str | None:
        model, (tokens, others) = self._model, self._tokens(2, *_PACK.shape)
        documents = Documents.of({"seq_idx": _PACK}, tokens)
        assert documents is not None
        types = dict.fromkeys(type_names, ((documents.positions() - _PACK % 3 - 1) // 2 == 0).long())  # two in each

        def watched(*changed: int) -> torch.Tensor:
            ids = torch.where(torch.isin(_PACK, torch.tensor(changed)), others, tokens)
            logits = self._logits(laid_out({"input_ids": ids, **types}, documents, layout, model))
            where = _WATCHED if layout == "rows" else _WATCHED[documents.real][None]
            if logits.shape[:2] != where.shape or logits.ndim < 3:
                raise ValueError("it gives no output for each token")
            return logits[where]

        try:
            packed = watched()
            # What changes with a later sample is rounding, as where experts get other tokens.
            moved, noise = _distance(watched(0, 3), packed), _distance(watched(5), packed) * model.shifts
            by_itself = {name: value[_WATCHED].view(2, -1) for name, value in {"input_ids": tokens, **types}.items()}
            alone = self._logits(by_itself).flatten(0, 1)
        except Exception as error:
            return f"a trial pack failed with {type(error).__name__}: {error}"
        rounding = 2 * self._epsilon**0.5
        if not moved <= max(_FLOAT32_NOISE, self._epsilon / 4, min(4 * noise, rounding)):
            return "in a trial pack, the second sample's output changed with the first sample"
        if not _distance(packed, alone) <= rounding:
            return "in a trial pack, the second sample's output was not the one that it has alone"
        return None

    def _sides_that_matter(self, like: torch.Tensor, prepare: Callable[[dict[str, Any]], Any]) -> tuple[str, ...]:
        model, found = self._model, []
        if like.is_floating_point():  # a waveform, or frames of features
            shape = 1, min(like.shape[1], 12_000 if like.ndim == 2 else 96), *like.shape[2:]
            main = torch.from_numpy(generator("trial").normal(size=shape)).to(like.dtype)
        else:
            main = self._tokens(1, 12)
        columns, length = torch.arange(main.shape[1])[None], main.shape[1] // 2
        targets = {"labels": self._tokens(1, 4)} if model.seq2seq else {}

        def logits(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            fields = prepare({model.main: values, "attention_mask": mask.long()})
            return self._logits({name: value for name, value in fields.items() if name != "labels"} | targets)

        for side, mask in (("right", columns < length), ("left", columns >= main.shape[1] - length)):
            with contextlib.suppress(Exception):  # a model that needs other inputs cannot be tried
                alone = logits(main[mask][None], mask[mask][None])
                padded = logits(main * mask.view(*mask.shape, *[1] * (main.ndim - 2)), mask)
                padded = padded[:, : alone.shape[1]] if side == "right" else padded[:, -alone.shape[1] :]
                # Rounding grows with depth, and language models are the deep ones.
                rounding = 2 * self._epsilon**0.5 if model.shifts or model.seq2seq else max(1e-4, 8 * self._epsilon)
                found += [side] * (not _distance(padded, alone) <= rounding)
        return tuple(found)

    def _tokens(self, *shape: int) -> torch.Tensor:
        """From the middle of the vocabulary, since its ends hold special and unused tokens."""
        config = self._model.config
        text = config.get_text_config()
        settings = (item for each in (config, text) for item in vars(each).items())
        special = [value for name, value in settings if "token" in name and type(value) is int]
        count = getattr(text, "vocab_size", 16)
        return torch.from_numpy(generator("trial").choice(np.setdiff1d(range(count // 8, count // 2), special), shape))

    def _output(self, keywords: Mapping[str, Any]) -> Mapping[str, Any]:
        model = self._model
        cache = {"use_cache": False} if "use_cache" in model.taken and model.shifts else {}
        output = model.runner(**on_device(keywords, model.device) | cache)
        # Its config may ask for tuples.
        return (
            output if isinstance(output, Mapping) else dict(zip(("loss", "logits")["labels" not in keywords :], output))
        )

    def _logits(self, keywords: Mapping[str, Any]) -> torch.Tensor:
        output = self._output(keywords)
        logits: torch.Tensor = output["logits"] if "logits" in output else output["last_hidden_state"]
        return logits.float().cpu()

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        model, device = self._model, self._model.device
        modes = {module: module.training for module in model.runner.modules()}
        states = random.getstate(), np.random.get_state()
        # A GPU may round float32 products to TF32, which has float16's precision.
        self._epsilon = torch.finfo(torch.float32 if device.type == "cpu" else torch.float16).eps
        hook = torch.nn.modules.module.register_module_forward_hook(self._note_precision)
        try:
            model.runner.eval()
            devices = [] if device.type == "cpu" else [device]
            with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), torch.no_grad():
                yield
        finally:
            hook.remove()
            for module, training in modes.items():
                module.training = training
            for module in model.fsdp_modules:
                module.reshard()
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _note_precision(self, module: Any, inputs: Any, output: Any) -> None:
        """The logits do not show it: accelerate and many models widen them."""
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            self._epsilon = max(self._epsilon, min(torch.finfo(output.dtype).eps, torch.finfo(torch.bfloat16).eps))


def on_device(keywords: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in keywords.items()}


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """As a share of the size of `other`. Some models give tokens that they must never predict the lowest float."""
    usual = ~(other.abs() > 1e9)
    return float((one - other)[usual].norm() / other[usual].norm().clamp(min=1e-30))
