"""The progress of one pass. Stages are frozen settings; whatever changes lives here."""

from __future__ import annotations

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
    # For each part of a mix: its real samples, and their tokens, seconds or frames.
    parts: dict[Any, list[float]] | None = None

    def add(self, other: Counts) -> None:
        for name, value in vars(other).items():
            if value and name != "parts":
                setattr(self, name, getattr(self, name) + value)
        for part, (samples, length) in (other.parts or {}).items():
            self.add_part(part, samples, length)

    def add_part(self, part: Any, samples: float, length: float) -> None:
        self.parts = self.parts or {}
        so_far = self.parts.get(part, (0, 0))
        self.parts[part] = [so_far[0] + samples, so_far[1] + length]

    def take(self) -> Counts:
        """The counts since the last call."""
        taken = Counts(**vars(self))
        vars(self).update(vars(Counts()))
        return taken

    def stats(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _COUNTED}


@dataclass
class Run:
    """One pass of a loader, as the steps of a pipeline in one worker see it."""

    epoch: int = 0
    first_step: int = 0
    cut_at: int = 0  # the batches, of all workers, after which the loop is expected to leave; 0 if it is not
    endless: bool = False  # the dataset starts again whenever it ends
    arrived: int = 0  # samples that have reached a stage
    gathering: bool = False  # a stage holds samples from before the dataset started again
    stopped: bool = False  # a handler has asked to stop
    counts: Counts = field(default_factory=Counts)
    kept: dict[Any, Any] = field(default_factory=dict)  # what each step keeps when the dataset starts again


# Set by `ws.WebLoader`, while it takes a batch from its dataset.
CURRENT: ContextVar[Run | None] = ContextVar("wds_stages_run", default=None)
