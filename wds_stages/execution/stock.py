"""What the libraries that call us offer no way to learn but a look at the stack. No other module looks there.

A stock DataLoader tells its dataset nothing of passes, a pipeline tells its steps nothing of `with_epoch`, and
accelerate and Lightning do not tell a loader that they are using it.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import webdataset as wds
from torch.utils.data import DataLoader, Dataset, IterableDataset, dataloader, get_worker_info

from ..core.process import worker_place
from ..core.run import CURRENT, Run
from ..storage.files import digest
from .epochs import Cut, Epochs, Loop, Pass
from .mailbox import Mailbox
from .ranks import RankSplitter, detected_size

# The stack


def _frames() -> Iterator[FrameType]:
    """Innermost first. In a forked process they go on into those of its parent."""
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _caller(kinds: tuple[type, ...], *methods: str) -> Any:
    """The nearest object of these classes whose method has led here, or None."""
    owners = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_name in methods) if kinds else ()
    return next((owner for owner in owners if isinstance(owner, kinds)), None)


def _imported(module: str, *classes: str) -> tuple[type, ...]:
    return tuple(kind for name in classes if (kind := getattr(sys.modules.get(module), name, None)))


def _running() -> list[tuple[Any, dict[Any, Any]]]:
    """The datasets that this process is iterating, innermost first, each with notes that last as long as that does."""
    found = []
    for frame in itertools.takewhile(lambda frame: frame.f_code is not BaseProcess.run.__code__, _frames()):
        iterates = frame.f_code is wds.DataPipeline.iterator.__code__ or frame.f_code.co_name == "__iter__"
        if iterates and isinstance(dataset := frame.f_locals.get("self"), IterableDataset):
            found.append((dataset, frame.f_locals.setdefault("wds_stages notes", {})))
    return found


def calling_place() -> str:
    """A name for the place in the user's program that has led here, which is the same on every rank.

    Generators are left out, since one rank may wrap its loader in a progress bar, and so are the outermost calls,
    which differ by how each rank was started.
    """
    calls = (
        (frame.f_code.co_name, frame.f_lineno)
        for frame in _frames()
        if not frame.f_code.co_flags & inspect.CO_GENERATOR
        and frame.f_globals.get("__name__", "").partition(".")[0] not in ("wds_stages", "webdataset", "torch")
    )
    return digest(list(itertools.islice(calls, 6)))


# Datasets


class Followed:
    """A stage or a planned dataset. A stock DataLoader over one is watched, and its workers are told of each pass."""

    def begin_pass(self, rounds: int = 1) -> tuple[str, Pass] | None:
        """For one with epochs of its own: their name, and a pass that goes through it so many times."""
        return None

    def split_among(self) -> int:
        """The ranks among which it has split the data."""
        return 1

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        if get_spawning_popen() is None or (watch := _starting_loader()) is None:
            return reduced
        refuse_second_split(watch.dataset)  # this worker will not have the stack that shows it
        return (*reduced[:2], {**(reduced[2] if len(reduced) > 2 else {}), "_orders": _Handover(watch.orders)})


class Driven(IterableDataset[Any]):
    """What `ws.WebLoader` gives its DataLoader. It needs no watching."""


def parts_of(dataset: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """A dataset and all that it is made of: the steps of a pipeline, and the datasets that a wrapper holds."""
    if id(dataset) in (seen := set() if seen is None else seen):
        return
    seen.add(id(dataset))
    yield dataset
    if isinstance(dataset, (Dataset, DataLoader)) and not isinstance(dataset, Driven):
        for value in vars(dataset).values():
            parts: Any = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            if not isinstance(dataset, wds.DataPipeline):  # a list may hold all its samples
                parts = itertools.takewhile(lambda part: isinstance(part, (Dataset, DataLoader, Followed)), parts)
            for part in parts:
                yield from parts_of(part, seen)


def ranks_of(dataset: Any) -> int | None:
    """The ranks among which a dataset has split its data; None if none of its parts says."""
    parts = list(parts_of(dataset))
    sizes = [size for part in parts if isinstance(part, Followed) and (size := part.split_among()) > 1]
    sizes += [part.ranks.get()[1] for part in parts if isinstance(part, RankSplitter)]
    sizes += [detected_size() for part in parts if part is wds.split_by_node]
    return max(sizes, default=None)


def resamples(dataset: Any) -> bool:
    return any(isinstance(part, wds.ResampledShards) and part.nshards == sys.maxsize for part in parts_of(dataset))


# Passes


def _cuts(running: Sequence[tuple[Any, dict[Any, Any]]], key: Any) -> list[Cut]:
    """Those of the pipelines that have a `with_epoch`, in the batches of the step that `key` stands for."""
    return [
        notes.setdefault(("cut", key), Cut(_share(dataset.nsamples, dataset, running)))
        for dataset, notes in running
        if isinstance(dataset, wds.DataPipeline) and dataset.repetitions != 1 and dataset.nsamples > 0
    ]


def _share(count: int, dataset: Any, running: Sequence[tuple[Any, Any]]) -> int:
    """Of a dataset's `count` batches, those that come from the running part, where webdataset mixes several."""
    for mix in parts_of(dataset):
        if isinstance(mix, (wds.RandomMix, wds.RoundRobin)):
            weights = getattr(mix, "probs", None)
            weights = [1] * len(mix.datasets) if weights is None else weights
            ours = [weight for part, weight in zip(mix.datasets, weights) if any(part is each for each, _ in running)]
            count = max(1, int(count * ours[0] / sum(weights))) if ours else count
    return count


def _this_pass(running: Sequence[tuple[Any, dict[Any, Any]]]) -> tuple[Any, dict[Any, Any]]:
    """The dataset that the loader was given, and its notes. They outlast the rounds of a dataset that repeats."""
    return next((each for each in reversed(running) if not isinstance(each[0], wds.WebLoader)), (None, {}))


_STREAMS: dict[int, Epochs] = {}  # by a dataset's id, since pipelines share their stages and copy their attributes


def _stream_pass(dataset: Any) -> Pass:
    if id(dataset) not in _STREAMS:
        _STREAMS[id(dataset)] = Epochs()
        weakref.finalize(dataset, _STREAMS.pop, id(dataset))
    return Pass(_STREAMS[id(dataset)], lambda taken, whole: taken > 1 or whole)


def stream_loop(stage: Any, samples: Any, *, needs_step: bool) -> tuple[Run, Loop, tuple[Any, ...]] | None:
    """For a stage that is being called: its pass, its loop, and a key for what it keeps. None outside any dataset."""
    running, run, passes = _running(), CURRENT.get(), list[Pass]()
    dataset, notes = _this_pass(running)
    dataset = samples if dataset is None and isinstance(samples, IterableDataset) else dataset
    if run is None and dataset is None and get_worker_info() is None:
        return None
    if (run := run or notes.get("run")) is None:
        refuse_second_split(dataset)
        if get_worker_info() is None:
            passes.append(begun := _stream_pass(dataset))
            run = Run(begun.epoch, begun.step, begun.usual_stop)
        else:
            run = _workers_run(needs_step)
        run.endless = bool(running) and getattr(running[0][0], "repetitions", 1) == sys.maxsize
        notes["run"] = run
    key, (worker, workers) = (id(stage), id(running[0][0]) if running else None), worker_place()
    stop = len(range(worker, run.cut_at, workers))
    loop = run.kept.setdefault(("loop", key), Loop(passes, usual_stop=stop and _share(stop, dataset, running)))
    loop.cuts = _cuts(running, key)
    return run, loop, key


def _workers_run(needs_step: bool) -> Run:
    if _orders is not None:
        return Run(*_orders.read()["stream"])
    if needs_step:
        raise ValueError(
            "this schedule would start at step 0 in every pass, since the loader's dataset hides the stage; "
            "compose the stage onto the pipeline itself, or use ws.WebLoader"
        )
    # A fresh worker has a new seed in each pass, and a persistent one can count.
    return Run(getattr(get_worker_info(), "seed", 0) + next(_unwatched_passes))


def planned_loop(dataset: Followed, epochs: Epochs) -> tuple[int, Loop]:
    """For a planned dataset that begins to be iterated: its epoch, and the loop that will move it on."""
    running = _running()
    if (run := CURRENT.get()) is not None:
        first, notes = run.epoch, run.kept
    elif get_worker_info() is not None:
        told = _orders.read()["planned"] if _orders else {}
        first, notes = told.get(epochs.name, epochs.get()), _this_pass(running)[1]
    else:
        begun = dataset.begin_pass()
        assert begun is not None
        return begun[1].epoch, Loop([begun[1]], _cuts(running, epochs.name))
    return first + next(notes.setdefault(epochs.name, itertools.count())), Loop()


def counted(items: Iterator[Any], begun: Pass, per_batch: int = 1) -> Iterator[Any]:
    """A sampler's items, with its pass told of the batches that the loop takes, not of prefetched ones."""
    if (iterator := _loader_iterator("_next_index")) is not None:
        _Watch.of(iterator).loop.passes.append(begun)
        yield from items
        return
    loop = Loop([begun])
    for number, item in enumerate(items):
        loop.took(number % per_batch == 0)
        yield item
    loop.took(0, ended=True)


# A DataLoader with workers

_orders: Mailbox | None = None  # in a worker: what its loader's watch says of the current pass
_unwatched_passes = itertools.count(step=1 << 32)


class _Watch:
    """Follows a DataLoader's iterator in the main process, where alone it is known what the loop has taken.

    Workers cannot tell a look at one batch from a pass, since they work ahead, nor can they agree on when one began.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.orders = dataset, Mailbox(1 << 16, None)
        self.begin()

    @staticmethod
    def of(iterator: Any) -> _Watch:
        if not isinstance(iterator, _Watched):
            kind: type = type(iterator)
            iterator.__class__, iterator.wds_stages_watch = _watched(kind), _Watch(iterator._dataset)
        watch: _Watch = iterator.wds_stages_watch
        return watch

    def begin(self) -> None:
        self.loop = Loop()
        if not isinstance(self.dataset, IterableDataset):
            return
        parts = list(parts_of(self.dataset))
        rounds = max([part.repetitions for part in parts if isinstance(part, wds.DataPipeline)], default=1)
        planned = dict(filter(None, (part.begin_pass(rounds) for part in parts if isinstance(part, Followed))))
        stream = _stream_pass(self.dataset)
        loop = self.loop = Loop([stream, *planned.values()], _cuts(_running(), None), stream.usual_stop)
        stop, epochs = 0 if loop.left == math.inf else loop.left, {name: each.epoch for name, each in planned.items()}
        self.orders.write({"stream": [stream.epoch, stream.step, stop], "planned": epochs})


class _Watched:
    wds_stages_watch: _Watch

    def _reset(self, loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:  # persistent workers are about to begin another pass
            self.wds_stages_watch.begin()
        super()._reset(loader, first_iter, **options)  # type: ignore[misc]

    def __next__(self) -> Any:
        try:
            batch = super().__next__()  # type: ignore[misc]
        except StopIteration:
            self.wds_stages_watch.loop.took(0, ended=True)
            raise
        self.wds_stages_watch.loop.took()
        return batch


@functools.cache
def _watched(kind: type) -> type:
    return type(kind.__name__, (_Watched, kind), {})


def _loader_iterator(method: str) -> Any:
    """The iterator of the DataLoader with workers whose method has led here, or None."""
    iterator = _caller((dataloader._BaseDataLoaderIter,), method)
    return iterator if iterator is not None and iterator._num_workers and get_worker_info() is None else None


def _starting_loader() -> _Watch | None:
    """The watch on the DataLoader that is starting a worker, if its dataset holds something of ours."""
    iterator = _loader_iterator("__init__")
    if iterator is None or not isinstance(iterator._dataset, IterableDataset):
        return None
    return _Watch.of(iterator) if any(isinstance(part, Followed) for part in parts_of(iterator._dataset)) else None


class _Handover:
    """Is unpickled in a worker that was not forked, and gives it its orders."""

    def __init__(self, orders: Mailbox) -> None:
        self._mailbox = orders

    def __reduce__(self) -> tuple[Any, ...]:
        return _obey, (self._mailbox,)


def _obey(orders: Mailbox | None) -> None:
    global _orders
    _orders = orders


def _before_fork() -> None:
    if get_worker_info() is None:
        _obey(watch.orders if (watch := _starting_loader()) else None)


os.register_at_fork(before=_before_fork)


# Trainers


def refuse_second_split(data: Any) -> None:
    """Raises if accelerate is about to deal one rank's share among several processes."""
    kinds = _imported("accelerate.data_loader", "IterableDatasetShard", "BatchSamplerShard", "DataLoaderDispatcher")
    splitter = _caller(kinds, "set_epoch", "__iter__", "_iter_with_split", "_iter_with_no_split")
    if splitter is None or getattr(splitter, "state", splitter).num_processes == 1 or resamples(data):
        return
    if (ranks := ranks_of(data) or 1) > 1:
        raise ValueError(
            f"accelerate would split data that is already split among {ranks} ranks, and lose samples. Use "
            "wds_stages.huggingface.ShardTrainer in place of Trainer; in your own loop, give accelerator.prepare "
            "no DataLoader, and use ws.WebLoader or the PlannedBatchSampler's loader as it is"
        )


# Each is called with Lightning's fit loop when that takes up one of our loaders. They live in the layers above.
ON_FIT: list[Callable[[Any], None]] = []


def notice_lightning() -> None:
    """For a loader's `__len__`, which a Trainer calls before it takes any batch."""
    kinds = _imported("lightning.pytorch.loops", "_FitLoop") + _imported("pytorch_lightning.loops", "_FitLoop")
    if (loop := _caller(kinds, "setup_data")) is not None:
        for join in ON_FIT:
            join(loop)
