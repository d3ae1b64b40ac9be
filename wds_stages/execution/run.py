"""The progress of one pass. Stages are frozen settings; whatever changes lives here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

_COUNTED = ("batches", "emitted", "repeated", "dropped", "skipped")


@dataclass
class Counts:
    batches: int = 0
    emitted: int = 0  # real samples
    repeated: int = 0
    dropped: int = 0  # by remainder="drop"
    skipped: int = 0  # by a handler, or by a step before the stage
    reading: float = 0.0  # seconds
    working: float = 0.0  # seconds, reading included
    parts: Counter[str] | None = None  # the real samples from each part of a mix

    def add(self, other: Counts) -> None:
        for name, value in vars(other).items():
            if value and name != "parts":
                setattr(self, name, getattr(self, name) + value)
        if other.parts:
            self.add_parts(other.parts)

    def add_parts(self, names: Iterable[Any]) -> None:
        """Each real sample's part, or a Counter of those."""
        if self.parts is None:
            self.parts = Counter()
        self.parts.update(names)

    def take(self) -> Counts:
        """The counts since the last call."""
        taken = Counts(**vars(self))
        vars(self).update(vars(Counts()))
        return taken

    def stats(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _COUNTED}


@dataclass
class Run:
    """What `WebLoader` tells the stages in one worker."""

    epoch: int = 0
    first_step: int = 0
    endless: bool = False  # the dataset starts again whenever it ends
    passes: int = 0
    arrived: int = 0  # samples that have reached a stage
    gathering: bool = False  # a stage holds samples of the last pass for its next batch
    counts: Counts = field(default_factory=Counts)
    carried: dict[int, Any] = field(default_factory=dict)  # what each stage keeps from one pass to the next


CURRENT: ContextVar[Run | None] = ContextVar("wds_stages_run", default=None)
