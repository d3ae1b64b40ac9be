"""The loader that knows its length and its place."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import webdataset as wds
from torch.utils.data import IterableDataset

from ..core.checks import whole
from ..execution.planned.dataset import PlannedDataset, flattened
from ..execution.planned.pipes import for_stored_fields, keeps_count
from ..execution.ranks import check_length, detected_size
from ..execution.stock import notice_lightning, parts_of, ranks_of, refuse_second_split, resamples
from .feed import Feed, FeedLoader, Packer
from .planned_progress import PlannedProgress
from .progress import Progress
from .short_epochs import ShortEpochs
from .streamed_progress import StreamedProgress

_REFUSED = {"batch_size": None, "shuffle": False, "sampler": None, "batch_sampler": None, "in_order": True}


class WebLoader(wds.WebLoader):  # type: ignore[misc]
    """A `wds.WebLoader` with a true `len`, `set_epoch`, and a small state that resumes exactly.

    Each full pass moves to the next epoch, unless `set_epoch` says otherwise. `steps=N` gives N batches an epoch
    on every rank, and the next epoch goes on where it stopped. A streamed dataset's `with_epoch(n)` stands for n
    steps a worker. Other keywords go to the DataLoader. On planned data, workers prefetch more than its default,
    and persist if they run no code of yours.

        loader = WebLoader(IndexedShards(urls).compose(stage), num_workers=4)
        for epoch in range(loader.epoch, epochs):
            loader.set_epoch(epoch)
            for batch in loader: ...
    """

    def __init__(
        self, dataset: Any, *, num_workers: int = 0, steps: int | None = None, **dataloader_kwargs: Any
    ) -> None:
        if not isinstance(dataset, IterableDataset):
            raise TypeError(
                f"dataset must be a webdataset pipeline or ws.IndexedShards, not {type(dataset).__name__}; "
                "for a map-style dataset use a DataLoader with ws.PlannedBatchSampler"
            )
        for name, allowed in _REFUSED.items():
            if dataloader_kwargs.pop(name, allowed) not in (None, allowed):
                raise ValueError(f"ws.WebLoader takes no {name}: the dataset's stage orders and batches the samples")
        self.source, self.num_workers = flattened(dataset), whole("num_workers", num_workers, 0)
        self._options = dataloader_kwargs
        steps = None if steps is None else whole("steps", steps)
        planned = isinstance(self.source, PlannedDataset)
        rounds, most = getattr(self.source, "repetitions", 1), getattr(self.source, "nsamples", -1)
        if rounds == sys.maxsize and most >= 0:
            steps = steps or whole("with_epoch's count", most) * max(1, num_workers)
        if (rounds == sys.maxsize and most >= 0) or (planned and rounds != 1):
            self.source = copy.copy(self.source)
            self.source.repetitions, self.source.nsamples = 1, -1
        # A rule with epochs of its own is cut into short ones here; any other pipeline is told their length.
        cut = planned and steps is not None and self.source.shares.rule.epoch_steps(steps) is None
        self._told_steps = None if cut else steps
        self.progress: Progress
        if planned:
            self.progress = ShortEpochs(self.source, steps) if cut and steps else PlannedProgress(self.source, steps)
        else:
            self.progress = StreamedProgress(steps, functools.partial(_hang_warning, self.source))
        wds.DataPipeline.__init__(self, self._data_loader())
        if planned and rounds != 1 and steps is None:  # so that each round is an epoch of the loader's
            self.repetitions, self.nsamples = rounds, most * max(1, num_workers)

    def _data_loader(self) -> FeedLoader:
        feed = Feed(self.source, isinstance(self.source, PlannedDataset), self._told_steps)
        options: dict[str, Any] = self._options | {"collate_fn": Packer(self._options.get("collate_fn"))}
        if self.num_workers and isinstance(self.source, PlannedDataset):
            # Batches differ in cost, most of all under a schedule or a budget. Prefetching more evens that out.
            stage = self.source.batching
            uneven = self.source.has_cycles or (stage and stage.sizing and stage.sizing.bounded)
            options["prefetch_factor"] = options.get("prefetch_factor") or (8 if uneven else 4)
            # A worker that persists would miss what the program changes in its own steps between epochs.
            own = self.source.runs_user_code or any(map(self._options.get, ("collate_fn", "worker_init_fn")))
            options.setdefault("persistent_workers", not own)
        return FeedLoader(feed, num_workers=self.num_workers, **options)

    def __copy__(self) -> WebLoader:
        result = object.__new__(type(self))
        result.__dict__.update(vars(self))
        return result

    def __getstate__(self) -> dict[str, Any]:
        # Each process needs workers, and shared memory to reach them, of its own.
        return vars(self) | {"pipeline": self.pipeline[1:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.pipeline = [self._data_loader(), *state["pipeline"]]

    def append(self, step: Any) -> None:
        super().append(for_stored_fields(step) if isinstance(self.source, PlannedDataset) else step)

    def iterator1(self) -> Iterator[Any]:
        refuse_second_split(self.source)
        if self.progress.steps:
            check_length(self.progress.steps)
        batches = self.progress.timed(self.pipeline[0])
        for step in self.pipeline[1:]:
            batches = self.invoke(step, batches)
        return batches

    def __len__(self) -> int:
        """The epoch's steps on this rank, done and to come."""
        notice_lightning()
        if self.repetitions != 1 or not all(map(keeps_count, self.pipeline[1:])):
            raise TypeError("the length is unknown, since a step after the loader can change the count")
        return self.progress.length()

    def __bool__(self) -> bool:
        return True

    def with_epoch(self, nsamples: int = -1, nbatches: int = -1) -> WebLoader:
        """The same as `steps=`."""
        if self.pipeline[1:]:
            raise ValueError("with_epoch would cut the steps after the loader; pass steps= to ws.WebLoader")
        steps = max(nsamples, nbatches)
        self.__dict__.update(vars(WebLoader(self.source, num_workers=self.num_workers, steps=steps, **self._options)))
        return self

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or comes next."""
        return self.progress.epoch

    @property
    def step(self) -> int:
        """The batches of this epoch already handed over, before a resume too."""
        return self.progress.step()

    @property
    def sampler(self) -> _ForLightning:
        """Where Lightning looks for `set_epoch`."""
        return _ForLightning(self.progress)

    batch_sampler = sampler  # Lightning reads this on whatever has a sampler

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. The epoch of a loaded state keeps its place."""
        refuse_second_split(self.source)
        self.progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank, counting the batches handed over and none prefetched."""
        return self.progress.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from `state`, on any number of workers and ranks. Other data is refused.

        A mix may have other amounts or parts than it had. That ends the state's epoch, and each part keeps its place.
        """
        self.progress.load_state_dict(state)

    def keys_at(self, step: int) -> list[list[str]]:
        """For each rank, the keys of its batch at a step of this epoch, counted from 0. No sample is read."""
        return self.progress.keys_at(whole("step", step, 0))

    def skip(self, steps: int) -> None:
        """Passes over the next steps without reading them, inside a loop or before one. Call it on every rank."""
        if whole("steps", steps, 0):
            self.progress.skip(int(steps))

    def stats(self, *, seconds: bool = False) -> dict[str, Any]:
        """For this rank's current or last pass: batches, and samples emitted, repeated, dropped and skipped.

        What a plan drops or skips before any rank reads it is counted on rank 0. A mix adds "parts". With `seconds`,
        "seconds" says where the time went: the workers' `reading` and `decoding`, summed over them; the loader's
        `waiting_for_trainer`; and the training loop's `waiting_for_batches`.
        """
        return self.progress.stats(seconds)


class _ForLightning:
    # Its DeepSpeed strategy asks for this, to report samples a second. It takes 1 wherever it finds no number.
    batch_size = 1

    def __init__(self, progress: Progress) -> None:
        self.set_epoch = progress.set_epoch


def _hang_warning(dataset: Any) -> str | None:
    if resamples(dataset) or any(getattr(part, "repetitions", 1) == sys.maxsize for part in parts_of(dataset)):
        return None
    ranks = ranks_of(dataset) or detected_size()
    if ranks == 1:
        return None
    return (
        f"this streamed dataset ends after a different number of batches on each of the {ranks} ranks, so a job "
        "that syncs gradients will hang; pass steps= to ws.WebLoader, or use ws.IndexedShards for exact epochs"
    )
