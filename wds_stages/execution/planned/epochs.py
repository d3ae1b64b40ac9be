"""The epoch that `set_epoch` gave a dataset."""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass, field

from .mailbox import Mailbox

# Workers that outlive an epoch are told of this many of the latest calls. Each takes under 64 bytes.
_TOLD = 1024


@dataclass
class _Setting:
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    when: int = 0
    epoch: int = 0


class Epochs:
    """A dataset follows the latest call on itself or on one that it was made from, and no other.

    All that are made from one source share a mailbox, since each mailbox takes a file handle.
    """

    def __init__(self, parent: Epochs | None = None) -> None:
        self._line: tuple[_Setting, ...] = (*(parent._line if parent else ()), _Setting())
        self._mailbox: Mailbox = parent._mailbox if parent else Mailbox(64 * _TOLD, {})

    def set(self, epoch: int) -> None:
        own, told = self._line[-1], self._mailbox.read()
        own.when, own.epoch = max([time.time_ns(), *(when + 1 for when, _ in told.values())]), epoch
        told.pop(own.name, None)
        self._mailbox.write(dict([*told.items(), (own.name, (own.when, epoch))][-_TOLD:]))

    def get(self) -> int:
        told = self._mailbox.read()
        return int(max(tuple(told.get(each.name, (each.when, each.epoch))) for each in self._line)[1])
