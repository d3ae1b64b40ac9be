"""Carries a small message from the main process to its workers."""

from __future__ import annotations

import json
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch


class Mailbox:
    """Shared memory is the one thing that reaches both fresh and persistent workers, forked or spawned."""

    def __init__(self, capacity: int, message: Any) -> None:
        self._cells = torch.empty(4 + capacity, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]
        self.write(message)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Only a process that is being started can be handed shared memory. Any other copy gets its own.
        if get_spawning_popen() is None:
            return Mailbox, (len(self._cells) - 4, self.read())
        return super().__reduce_ex__(protocol)

    def write(self, message: Any) -> None:
        text = json.dumps(message).encode()
        if 4 + len(text) > len(self._cells):
            raise ValueError("this epoch has been resized too often; start the next one with set_epoch")
        self._cells.numpy().data[: 4 + len(text)] = len(text).to_bytes(4, "little") + text

    def read(self) -> Any:
        cells = self._cells.numpy().data
        return json.loads(bytes(cells[4 : 4 + int.from_bytes(cells[:4], "little")]))
