"""The dataset that a `WebLoader` gives its DataLoader: the user's own, with orders in and counts out."""

from __future__ import annotations

import contextvars
import functools
import itertools
import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import webdataset as wds
from torch.utils.data import DataLoader, default_convert, get_worker_info

from ..core.process import worker_place
from ..core.run import CURRENT, Counts, Run
from ..core.seeds import generator
from ..execution.mailbox import Mailbox
from ..execution.planned.worker_steps import NOTHING, nth_step
from ..execution.ranks import RankSplitter
from ..execution.stock import Driven, parts_of
from ..media.collate.arena import ARENA, SHARED_BYTES, Arena, forget_unused
from ..plans.course import Stretch
from ..plans.position import Position
from ..storage.files import written_whole
from ..storage.scratch import Scratch

_ORDER_BYTES = 1 << 18
_COUNT_EPOCHS = (wds.detshuffle, wds.ResampledShards)


class Parcel(NamedTuple):
    """One turn of a worker, and what was counted since the parcel before."""

    batches: list[Any]  # one, or none where a planned turn's sample was dropped
    counts: Counts
    stretch: Stretch | None = None  # where that differs from the worker's parcel before
    ended: bool = False  # it is no turn, but the worker's last word
    stopped: bool = False  # a handler has asked to stop
    step: int = 0  # of the pass


class Feed(Driven):
    def __init__(self, dataset: Any, planned: bool, steps: int | None) -> None:
        self.dataset, self._planned, self._steps = dataset, planned, steps
        self.rotated = planned and dataset.has_cycles
        self._orders, self._scratch = Mailbox(_ORDER_BYTES, None), Scratch()
        # These count their own passes, which a fresh worker forgets.
        self._counting = [(part, part.epoch) for part in parts_of(dataset) if isinstance(part, _COUNT_EPOCHS)]

    def start_at(self, position: Position, cut_at: int) -> None:
        if outset := position.outset:  # the places of a mix may not fit the mailbox
            with written_whole(path := self._scratch.folder() / "places") as file:
                file.write(outset.places.encode())
            position = replace(position, outset=outset._replace(places=str(path)))
        self._orders.write([position.plain(), cut_at])

    def __iter__(self) -> Iterator[Parcel]:
        if get_worker_info() is not None:
            _end_with_parent(os.getpid())
            ARENA[:] = ARENA or [Arena()]
        place, cut_at = self._orders.read()
        position = Position.parse(place)
        if outset := position.outset:
            position = replace(position, outset=outset._replace(places=Path(outset.places).read_text()))
        run = Run(position.epoch, position.global_step, cut_at, endless=self._steps is not None and not self._planned)
        # A context of its own keeps two loaders apart when both run in the main process.
        context, told = contextvars.copy_context(), None
        context.run(CURRENT.set, run)
        if self._planned:
            counts = Counts()  # without those of a second stage
            turns = self.dataset.iterate(
                self.dataset.prepare(position, self._steps), self._steps, counts, rotated=self.rotated
            )
        else:
            counts, turns = run.counts, self._streamed(run)
        began, steps = (
            time.perf_counter(),
            (nth_step(n, *worker_place(), rotated=self.rotated) for n in itertools.count()),
        )
        while (turn := context.run(next, turns, None)) is not None:
            stretch, batch = turn
            counts.working += time.perf_counter() - began
            yield Parcel(
                [] if batch is NOTHING else [batch],
                counts.take(),
                None if stretch is told else stretch,
                step=next(steps),
            )
            told, began = stretch, time.perf_counter()
        yield Parcel([], counts.take(), ended=True, stopped=run.stopped)

    def _streamed(self, run: Run) -> Iterator[tuple[None, Any]]:
        for rounds in itertools.count():
            run.gathering = any_batch = False
            for part, first in self._counting:
                part.epoch = first + run.epoch + rounds
            for batch in self.dataset:
                any_batch = True
                yield None, batch
            if run.stopped or not (run.endless and (any_batch or run.gathering)):
                return


@functools.cache
def _end_with_parent(worker: int) -> None:
    """A killed rank's worker would wait for ever to send its batches, and keep the rank's sockets open, so that
    the other ranks hang rather than fail."""

    def watch() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class FeedLoader(DataLoader[Parcel]):
    """A DataLoader takes its workers' seed from torch's global generator at each pass. A resumed run makes one pass
    more, and its dropout would differ from there on. So this one draws from a copy."""

    dataset: Feed

    def __init__(self, feed: Feed, **options: Any) -> None:
        super().__init__(feed, batch_size=None, **options)
        weakref.finalize(self, forget_unused).atexit = False
        self._own_seeds = self.generator is None

    def parcels(self) -> Iterator[Parcel]:
        """One pass, in the order of its steps."""
        try:
            if not (self.dataset.rotated and self.num_workers > 1):
                yield from self
                return
            early, due = dict[int, Parcel](), 0
            for parcel in self:
                if parcel.ended:
                    yield parcel
                else:
                    early[parcel.step] = parcel
                while due in early:
                    yield early.pop(due)
                    due += 1
        finally:
            forget_unused()

    def start_at(self, position: Position, cut_at: int = 0) -> None:
        self.dataset.start_at(position, cut_at)
        if self._own_seeds:
            seeds = self.generator = torch.Generator().set_state(torch.get_rng_state())
            drawn = int(torch.randint(2**62, (), generator=seeds))
            ranks = [part.ranks.get()[0] for part in parts_of(self.dataset.dataset) if isinstance(part, RankSplitter)]
            seeds.manual_seed(int(generator(drawn, position.epoch, position.global_step, *ranks).integers(2**62)))


class Packer:
    """The DataLoader's collate_fn."""

    def __init__(self, convert: Callable[[Any], Any] | None) -> None:
        self._convert = convert or _converted

    def __call__(self, parcel: Parcel) -> Parcel:
        batches = [self._convert(batch) for batch in parcel.batches]
        return parcel._replace(batches=batches if get_worker_info() is None else [_for_sending(b) for b in batches])


def _converted(batch: Any) -> Any:
    """What a DataLoader does by default, less the time it spends on each string of a long list."""
    if type(batch) is not dict:
        return default_convert(batch)  # type: ignore[no-untyped-call]
    plain = (str, bytes)
    return {
        name: value if type(value) is list and all(type(v) in plain for v in value) else _converted(value)
        for name, value in batch.items()
    }


class _Inline:
    """A tensor that travels in the pickle. For a small one, that is faster than shared memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._arguments = tensor.reshape(-1).contiguous().view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, self._arguments


def _from_bytes(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def _for_sending(value: Any) -> Any:
    if type(value) is dict:
        return {name: _for_sending(inner) for name, inner in value.items()}
    if type(value) is list and value and type(value[0]) in (torch.Tensor, dict, list):
        return [_for_sending(inner) for inner in value]
    if not (type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided) or value.requires_grad:
        return value
    if value.is_quantized or value.is_nested or value.is_conj() or value.is_neg():
        return value
    return (value.nbytes >= SHARED_BYTES and ARENA[0].lent(value)) or _Inline(value)
