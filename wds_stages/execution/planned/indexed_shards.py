"""The source that makes a stage run planned."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import webdataset as wds
from webdataset.compat import FluidInterface

from ...catalog.index_store import IndexStore
from ...catalog.shards import Corpus
from ...catalog.where import Filter, Row
from ...core.checks import function, whole
from ...core.errors import Handler
from ...core.failures import Failures
from ...core.shape import Shape, Sizes
from ...core.step import Step
from ...media.measure import Measure, SizeSpec
from ...rules.rule import ScheduleRule
from ...rules.schedules.multiscale import MultiScale
from ...storage.urls import Urls, expand
from ..ranks import Ranks
from ..run import CURRENT, Counts, worker_place
from ..stage import Stage, evaluation_steps
from .agreement import check_agreement
from .batches import PlannedBatches, ShareReader, planned_samples
from .mailbox import Mailbox
from .planning import Planning, Prepared
from .position import Position

_ONE_BY_ONE = ScheduleRule(MultiScale.of([Step(Shape(), 1)], Step(Shape(), 1)))
_BEFORE_STAGE = ("decode", "map", "map_dict", "rename", "to_tuple")


def _step_name(step: Any) -> str:
    inner = getattr(step, "f", step)
    return str(getattr(inner, "__name__", type(inner).__name__)).lstrip("_")


def keeps_count(step: Any) -> bool:
    """Whether a step is one of webdataset's that give one item for each they take."""
    theirs = getattr(getattr(step, "f", None), "__module__", "").startswith("webdataset")
    return theirs and _step_name(step) in (*_BEFORE_STAGE, "map_tuple")


class IndexedShards(wds.DataPipeline, FluidInterface):  # type: ignore[misc]
    """Tar shards with an index, built on first use. A stage composed onto them gives exact epochs.

    Each sample comes once an epoch over all ranks, and all ranks take the same number of steps. Only
    `.decode`, `.map`, `.map_dict`, `.rename` and `.to_tuple` may come before the stage. With no stage it
    yields the samples.

    Args:
        urls: paths or URLs: a brace pattern, a list, parts joined by `::`, a glob or a folder.
        rank, world_size: the data-parallel ones, where they are not the process group's.
        index_dir: where to keep the indexes, rather than beside the shards or in the user's cache.
        handler: is given the error for a damaged shard, and for bad samples if the stage has no handler.
        storage_options: for fsspec, such as `{"endpoint_url": ...}`.

        IndexedShards("shards/train-{000000..000127}.tar", seed=0).compose(stage)
    """

    def __init__(
        self,
        urls: Urls,
        *,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        index_dir: str | os.PathLike[str] | None = None,
        handler: Handler = wds.reraise_exception,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        function("handler", handler)
        self.seed, self.shuffled, self.ranks = whole("seed", seed, 0), bool(shuffle), Ranks(rank, world_size)
        store = IndexStore.at(index_dir, storage_options)
        self.corpus = Corpus(expand(urls, store.options), store, handler)
        super().__init__(self.corpus)
        self.filters: tuple[Filter, ...] = ()
        self._epoch = Mailbox(32, 0)
        self._checked = False
        self._replan()

    def where(self, fn: Callable[[Row], Any], *, fields: Iterable[str] = ()) -> IndexedShards:
        """The samples for which `fn(row)` is true, chosen from the index, so that the length stays exact.

        A row has `height`, `width`, `length` and the named JSON `fields`, as attributes and as items.

            shards.where(lambda row: min(row.hw) >= 256 and row.score > 5, fields=["score"])
        """
        function("where's first argument", fn)
        result: IndexedShards = self.compose()
        result.filters += (Filter(fn, (fields,) if isinstance(fields, str) else tuple(fields)),)
        result._replan()
        return result

    def sizes(self, size: SizeSpec = None) -> Sizes:
        """The sizes of the samples that pass `where`, for `AspectBuckets.fit`, `plan_report` and the like."""
        measure = self.planning.measure if size is None else None
        population = Planning(
            self.corpus, self.filters, _ONE_BY_ONE, measure or Measure(size), self.planning.handler, 0, False
        ).population
        return population.member_sizes()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle, for a loader other than `ws.WebLoader`, which has a `set_epoch` of its own."""
        self._epoch.write(whole("epoch", epoch, 0))

    @property
    def epoch(self) -> int:
        return int(self._epoch.read())

    def evaluation(self) -> IndexedShards:
        """A copy that is not shuffled and drops nothing."""
        result: IndexedShards = copy.copy(self)
        result.pipeline = evaluation_steps(self.pipeline)
        result.shuffled = False
        result._replan()
        return result

    def append(self, step: Any) -> None:
        first = isinstance(step, Stage) and self.batching is None
        for earlier in self.pipeline[1:] if first else ():
            if not keeps_count(earlier):
                raise ValueError(
                    f"{_step_name(earlier)} cannot come between IndexedShards and the stage, since the plan must "
                    f"know every sample; only {', '.join(_BEFORE_STAGE)} can. Filter with .where(fn); "
                    "IndexedShards shuffles and splits by itself"
                )
        super().append(step)
        if first:
            self._replan()

    def with_epoch(self, *_: Any, **__: Any) -> Any:
        raise ValueError("IndexedShards has an exact length, so remove with_epoch; len(loader) gives the steps")

    @property
    def batching(self) -> Stage | None:
        """The stage that runs planned."""
        return next((step for step in self.pipeline if isinstance(step, Stage)), None)

    @property
    def count_changer(self) -> str | None:
        """The name of a step that makes the length unknown."""
        odd = (_step_name(step) for step in self.pipeline[1:] if step is not self.batching and not keeps_count(step))
        return "repeat" if self.repetitions != 1 else next(odd, None)

    def __len__(self) -> int:
        self.require_length()
        return self.length_of(self.prepare(Position(self.epoch)))

    def __bool__(self) -> bool:
        return True

    def require_length(self) -> None:
        if self.count_changer:
            raise TypeError(f"the length is unknown, since the step {self.count_changer} can change the count")

    def length_of(self, prepared: Prepared) -> int:
        """The epoch's steps on this rank, done and to come."""
        if self.batching is None and prepared.share is not None:
            return prepared.done + int(prepared.share.real.sum())
        return prepared.done + prepared.remaining

    def prepare(self, position: Position, steps: int | None = None) -> Prepared:
        return self.planning.prepare(position, *self.ranks.get(), steps)

    def check_ranks(self, prepared: Prepared) -> None:
        leg = prepared.position.legs[-1]
        facts = {"epoch": prepared.position.epoch, "step": prepared.done, "world_size": leg.world_size}
        facts |= {"steps": prepared.done + prepared.remaining, "plan": leg.plan or 0}
        check_agreement(prepared.data | leg.settings | facts, leg.world_size)

    def iterator1(self) -> Iterator[Any]:
        run = CURRENT.get()  # set when this feeds a streamed pipeline under ws.WebLoader
        prepared = self.prepare(Position(self.epoch if run is None else run.epoch + run.passes))
        if not self._checked:
            self.check_ranks(prepared)
            self._checked = True
        return self.iterate(prepared, run.counts if run and self.batching else Counts())

    def iterate(self, prepared: Prepared, counts: Counts) -> Iterator[Any]:
        """This worker's turns of a prepared epoch."""
        if prepared.share is None:
            return iter(())
        source, stage = ShareReader(prepared, self.corpus), self.batching
        rank, world_size = self.ranks.get()
        if rank == worker_place()[0] == 0:
            counts.add(Counts(dropped=prepared.dropped, skipped=prepared.skipped))
        items: Iterator[Any]
        if stage is None:
            items, after = planned_samples(source, Failures(self.corpus.handler), counts), self.pipeline[1:]
        else:
            at = self.pipeline.index(stage)
            before, after = self.pipeline[1:at], self.pipeline[at + 1 :]
            finisher = replace(stage, handler=self.planning.handler).finisher(counts)
            first = prepared.global_step if isinstance(stage.rule, ScheduleRule) else None
            items = iter(PlannedBatches(source, before, stage.rule, finisher, first, alone=world_size == 1))
        for step in after:
            items = self.invoke(step, items)
        return iter(items)

    def _replan(self) -> None:
        stage, handler = self.batching, self.corpus.handler
        if stage is not None and getattr(stage.handler, "__name__", "") != "reraise_exception":
            handler = stage.handler
        rule, measure = (_ONE_BY_ONE, None) if stage is None else (stage.rule, stage.measure)
        self.planning = Planning(self.corpus, self.filters, rule, measure, handler, self.seed, self.shuffled)
        self._checked = False
