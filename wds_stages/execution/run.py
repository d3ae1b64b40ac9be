"""The progress of one pass. Stages are frozen settings; whatever changes lives here."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info


@dataclass
class Counts:
    batches: int = 0
    emitted: int = 0  # real samples
    repeated: int = 0
    dropped: int = 0  # by remainder="drop"
    skipped: int = 0  # by a handler, or by a step before the stage

    def add(self, other: Counts) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def take(self) -> Counts:
        """The counts since the last call."""
        taken = Counts(**vars(self))
        vars(self).update(vars(Counts()))
        return taken


@dataclass
class Run:
    """What `WebLoader` tells the stages in one worker."""

    epoch: int = 0
    first_step: int = 0
    endless: bool = False  # the dataset starts again whenever it ends
    passes: int = 0
    arrived: int = 0  # samples that have reached a stage
    counts: Counts = field(default_factory=Counts)
    carried: dict[int, Any] = field(default_factory=dict)  # what each stage keeps from one pass to the next


CURRENT: ContextVar[Run | None] = ContextVar("wds_stages_run", default=None)


def worker_place() -> tuple[int, int]:
    """This worker's number, and how many there are."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)
