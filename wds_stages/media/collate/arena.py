"""Shared memory that a worker uses again and again to hand its batches to the main process.

torch takes a new segment for each tensor, whose pages both processes must then fault in and free. Here a segment
is free again once neither process holds a tensor in it, or a view of one. Its header has the counts that say so.
"""

from __future__ import annotations

import math
import os
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# From this size on, a tensor goes from a worker through shared memory. Below it, a pipe is faster.
SHARED_BYTES = 1 << 16
_HEADER = 64  # bytes
_RETURNED, _MAPPED, _RETIRED = range(3)
# Each takes a file handle in both processes. Batches beyond those, which the user must be keeping, go by the pipe.
_MOST_SEGMENTS = 48


class _Segment:
    def __init__(self, storage: Any) -> None:
        self.storage, whole = storage, torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        self.header, self.bytes = whole[:_HEADER].view(np.int64), whole[_HEADER:]
        self.name, self.sent, self.held = uuid.uuid4().hex, 0, False

    def tensor(self, size: int, on_release: Any) -> torch.Tensor:
        """Its first bytes. The array lives exactly as long as the tensor's storage."""
        weakref.finalize(view := self.bytes[:size], on_release).atexit = False
        return torch.from_numpy(view)


class Arena:
    """One worker's."""

    def __init__(self) -> None:
        self._segments: dict[int, _Segment] = {}  # by the address of their bytes

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """None if there is no room, as in a container's small /dev/shm."""
        size = math.prod(shape) * dtype.itemsize
        free = [each for each in self._segments.values() if not each.held and each.sent == each.header[_RETURNED]]
        fitting = [each for each in free if size <= len(each.bytes) <= 8 * size]
        if (segment := min(fitting, key=lambda each: len(each.bytes), default=None) or self._new(size, free)) is None:
            return None
        segment.held = True
        return segment.tensor(size, lambda: setattr(segment, "held", False)).view(dtype).view(tuple(shape))

    def _new(self, size: int, free: list[_Segment]) -> _Segment | None:
        # It takes the place of one that is a little too small, so that batches of many sizes soon all fit.
        full = len(self._segments) >= _MOST_SEGMENTS
        for old in [each for each in free if full or size / 8 <= len(each.bytes) < size][:1]:
            self._segments.pop(old.bytes.ctypes.data).header[_RETIRED] = 1
        if len(self._segments) >= _MOST_SEGMENTS:
            return None
        try:
            segment = _Segment(torch.UntypedStorage._new_shared(_HEADER + size + size // 16))  # type: ignore[no-untyped-call]
        except RuntimeError:
            return None
        segment.header[:] = 0
        self._segments[segment.bytes.ctypes.data] = segment
        return segment

    def lent(self, tensor: torch.Tensor) -> Any:
        """What to send in place of a tensor; None if there is no room."""
        if (segment := self._segments.get(tensor.untyped_storage().data_ptr())) is None:
            copy = self.empty(tensor.shape, tensor.dtype)
            return None if copy is None else self.lent(copy.copy_(tensor))
        segment.sent += 1
        # Until the main process has said that it has the segment, the segment goes along.
        storage = None if segment.header[_MAPPED] else segment.storage
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _Lent(os.getpid(), segment.name, storage, tensor.untyped_storage().nbytes(), tensor.dtype, layout)


class _Lent:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return _borrowed, self._arguments


_BORROWED: dict[tuple[int, str], _Segment] = {}  # in the main process, by their worker and their name


def _borrowed(worker: int, name: str, storage: Any, size: int, dtype: torch.dtype, layout: Any) -> torch.Tensor:
    if (segment := _BORROWED.get((worker, name))) is None:
        forget_unused()
        segment = _BORROWED[worker, name] = _Segment(storage)
        segment.header[_MAPPED] = 1
    process, returned = os.getpid(), segment.header[_RETURNED : _RETURNED + 1]

    def give_back() -> None:
        if os.getpid() == process:  # and not a process that was forked while it held the tensor
            np.add(returned, 1, out=returned)

    return torch.empty(0, dtype=dtype).set_(segment.tensor(size, give_back).untyped_storage(), *layout)


def forget_unused() -> None:
    """Lets go of the segments of workers that have ended, and of those that a worker has given up."""
    for (worker, name), segment in list(_BORROWED.items()):
        try:
            os.kill(worker, 0)
            unused = segment.header[_RETIRED]
        except OSError:
            unused = True
        if unused:
            _BORROWED.pop((worker, name), None)


os.register_at_fork(after_in_child=_BORROWED.clear)
# Set in the workers of a `WebLoader`, which alone knows how to send what is made in it.
ARENA: list[Arena] = []
