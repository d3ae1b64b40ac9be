"""Leads Trainer's loop through a loader's epochs, from wherever a checkpoint left them.

Trainer works out its place from the global step, which says nothing after a change of world size. So it is shown
each epoch as a new one that has only the batches left, and it never skips any.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from ..training.loader import WebLoader


class Epochs(TrainerCallback):
    """What Trainer takes for the loader. As the first callback, it corrects the counts in Trainer's state."""

    def __init__(self, loader: WebLoader, accumulated: int) -> None:
        self.loader, self._accumulated = loader, accumulated
        self.first = 0  # the loader's epoch with which this run begins
        self.ahead = 0  # Trainer's number for an epoch, less the loader's
        self.tokens = 0  # the real ones that all ranks have been given, before a resume too
        self._epoch = self._done = self._length = 0

    def set_epoch(self, epoch: int) -> None:
        loader = self.loader
        self._epoch = epoch - self.ahead
        loader.set_epoch(self._epoch)
        self._done = math.ceil(loader.step / self._accumulated) * self._accumulated
        self._length = self._done + len(self)

    def __len__(self) -> int:
        return len(self.loader) - self.loader.step

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def took(self, batches: int, tokens: int) -> None:
        self._done, self.tokens = self._done + batches, self.tokens + tokens

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.num_train_epochs -= self.ahead
        self.tokens = state.num_input_tokens_seen

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self._epoch + self._done / self._length
        if args.include_num_input_tokens_seen not in (False, "no"):
            state.num_input_tokens_seen = self.tokens
