"""A source as a webdataset pipeline, on which a stage runs planned."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import webdataset as wds
from webdataset.compat import FluidInterface

from ...catalog.choose.labels import labelled, with_axes
from ...catalog.source import Source
from ...core.checks import function, whole
from ...core.errors import Handler
from ...core.failures import Failures, Stop
from ...core.process import worker_place
from ...core.run import Counts
from ...core.shape import Sizes
from ...media.needs import Needs
from ...plans.course import Stretch
from ...plans.population import BLOCK_SIZE, Recipe, Shuffle
from ...plans.position import Position
from ...rules.arrange import PART
from ...rules.plan_epoch import checked_shuffle
from ...rules.rule import Rule
from ...sizing.axis import Axis
from ...sizing.resolve import Size, Sizing
from ..epochs import Epochs, Pass
from ..generators import keeping_globals, seed_globals
from ..items import Skips
from ..ranks import Ranks, in_main_process
from ..stages import Stage, batched, evaluation_steps
from ..stock import Followed, refuse_second_split
from .agreement import check_agreement
from .batches import PlannedBatches
from .blocks import Settings, SourceBlocks
from .choosing import Choosing
from .look import planned_axis
from .pipes import for_stored_fields, keeps_count, may_draw, require_kept_count, step_name
from .resumable import Resumable
from .samples import PlannedSamples
from .shares import Prepared, Shares
from .worker_steps import NOTHING, Maker, turns

Dataset = TypeVar("Dataset", bound="PlannedDataset")


class PlannedDataset(Choosing, Followed, wds.DataPipeline, FluidInterface):  # type: ignore[misc]
    """What `IndexedShards` and `mix` have in common. The seed, handler, rank and epoch are decided here."""

    checked: bool  # the ranks have been found to agree on it

    def __init__(
        self, source: Source, *, seed: int, shuffle: Shuffle, ranks: Ranks, handler: Handler, block_size: int | None
    ) -> None:
        function("handler", handler)
        self.seed, self.shuffled, self.ranks = whole("seed", seed, 0), checked_shuffle(shuffle), ranks
        self.handler, self.block_size = handler, None if block_size is None else whole("block_size", block_size)
        super().__init__(source)
        self.epochs = Epochs(shared=True)
        self._replan()

    @property
    def source(self) -> Source:
        source: Source = self.pipeline[0]
        return source

    def sizes(self, size: Size = None) -> Sizes:
        """The sizes of the samples that pass `where`, for `AspectBuckets.fit`, `plan_report` and the like."""
        return self._sizes(size, whole=True)

    def some_sizes(self, size: Size = None) -> Sizes:
        """The same for one block, which stands for a dataset too large to hold."""
        return self._sizes(size, whole=False)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, for a loader other than `ws.WebLoader`, which has a `set_epoch` of its own.

        It applies to this dataset and to those made from it. Without it, each full pass moves to the next epoch.
        """
        refuse_second_split(self)  # accelerate calls this on every rank, as each pass begins
        self.epochs.set(whole("epoch", epoch, 0))

    @property
    def epoch(self) -> int:
        return self.epochs.get()

    def begin_pass(self, rounds: int = 1) -> tuple[str, Pass]:
        @functools.cache
        def lengths() -> tuple[int, int]:
            stretch = self.prepare(Position(epoch)).stretch
            return max(1, stretch.length), self.length_of(stretch)

        def covered(taken: int, ended: bool) -> int:
            if ended:
                return rounds if rounds < sys.maxsize else max(1, -(-taken // lengths()[0]))
            return min(rounds, max(taken // lengths()[0], taken >= lengths()[1]))

        epoch = self.epoch
        # With no stage, one batch of a loader's may be several of our items, and so a look at it must not count.
        return self.epochs.name, Pass(self.epochs, covered, learns=self.batching is not None)

    def split_among(self) -> int:
        return self.ranks.get()[1]

    def evaluation(self: Dataset) -> Dataset:
        """A copy that is not shuffled, drops nothing, and takes each sample of a mix once."""
        result = copy.copy(self)
        result.pipeline, result.shuffled = [self.source.evaluation(), *evaluation_steps(self.pipeline[1:])], False
        result._replan()
        return result

    def prepare_data(self) -> None:
        """Builds the indexes and the counts that are missing."""
        blocks = self.shares.blocks()
        blocks.identity()
        blocks.counts()

    def __copy__(self: Dataset) -> Dataset:
        result = object.__new__(type(self))
        result.__dict__.update(vars(self), epochs=Epochs(self.epochs))
        return result

    def append(self, step: Any) -> None:
        first = isinstance(step, Stage) and self.batching is None
        if first:
            require_kept_count(self.pipeline[1:], "between IndexedShards and the stage")
        super().append(for_stored_fields(step))
        if first:
            self._replan()
            if step.rule.cutting and len(self.source.leaves()) > 1:
                _ = self.shares.settings  # parts that no one limit can cut are refused now

    def with_epoch(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "IndexedShards has an exact length, so remove with_epoch; len(loader) gives the steps, and "
            "ws.WebLoader(dataset, steps=N) gives shorter epochs"
        )

    @property
    def batching(self) -> Stage | None:
        """The stage that runs planned."""
        return next((step for step in self.pipeline if isinstance(step, Stage)), None)

    @property
    def count_changer(self) -> str | None:
        """The name of a step that makes the length unknown."""
        odd = (step_name(step) for step in self.pipeline[1:] if step is not self.batching and not keeps_count(step))
        return "repeat" if self.repetitions != 1 else next(odd, None)

    @property
    def has_cycles(self) -> bool:
        """Whether its steps follow a schedule, whose costly ones may come at fixed intervals."""
        return self.batching is not None and bool(self.batching.rule.labels(0, 1)) and not self.count_changer

    @property
    def runs_user_code(self) -> bool:
        pipes = [*self.pipeline[1:], *(pipe for leaf in self.source.leaves() for pipe in leaf.pipes)]
        return any(step.opaque if isinstance(step, Stage) else may_draw(step) for step in pipes)

    def __len__(self) -> int:
        self.require_length()
        return self.length_of(self.prepare(Position(self.epoch)).stretch)

    def __bool__(self) -> bool:
        return True

    def require_length(self) -> None:
        if self.count_changer:
            raise TypeError(f"the length is unknown, since the step {self.count_changer} can change the count")

    def length_of(self, stretch: Stretch) -> int:
        """The epoch's steps on this rank, done and to come. With no stage there are no repeats to fill the last."""
        return stretch.length - (self.batching is None and stretch.idle_last)

    def prepare(self, position: Position, epoch_steps: int | None = None) -> Prepared:
        return self.shares.prepare(position, *self.ranks.get(), epoch_steps)

    def epoch_facts(self, position: Position) -> dict[str, Any]:
        """What a state from the middle of an epoch must agree with, besides the data."""
        return {"stage seed": self.batching.seed if self.batching else 0} | self.source_facts(position)

    def source_facts(self, position: Position) -> dict[str, Any]:
        settings = self.shares.blocks(position).settings
        return settings.source.epoch_facts(settings.request(position.epoch))

    def check_ranks(self, stretch: Stretch) -> None:
        if (world_size := stretch.position.legs[-1].world_size) > 1:
            check_agreement(self.facts(stretch), world_size)

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = super().__iter__() if self.count_changer else self.iterator1()
        return items

    def iterator1(self) -> Iterator[Any]:
        return Resumable(self)

    def iterate(
        self, prepared: Prepared, epoch_steps: int | None, counts: Counts, taken: int = 0, *, rotated: bool = False
    ) -> Generator[tuple[Stretch, Any], None, None]:
        """This worker's turns of the rest of an epoch, each with its stretch and its item or NOTHING.

        Where a step can change the count, they are just the items. The user's steps find the global generators
        seeded for each turn.
        """
        seed = None
        if self.runs_user_code:
            stage_seed = self.batching.seed if self.batching else 0
            seed = functools.partial(seed_globals, self.seed, stage_seed, self.ranks.get()[0])
        with contextlib.closing(self._turns(prepared, epoch_steps, counts, taken, seed, rotated)) as made:
            items = self._after(made, prepared.stretch, seed)
            yield from keeping_globals(items, 0 if self.batching else 0.002) if seed and in_main_process() else items

    def _after(
        self, made: Iterator[tuple[Stretch, Any]], first: Stretch, seed: Callable[..., None] | None
    ) -> Iterator[tuple[Stretch, Any]]:
        """Runs the steps after the stage; with no stage, all of them."""
        steps, exact = self.pipeline[self.pipeline.index(self.batching or self.source) + 1 :], not self.count_changer
        if not steps:
            return made if exact else (turn for turn in made if turn[1] is not NOTHING)
        begun: deque[Stretch] = deque()

        def items() -> Iterator[Any]:
            for stretch, item in made:
                if exact:
                    begun.append(stretch)
                if item is not NOTHING:
                    yield item

        def results() -> Iterator[tuple[Stretch, Any]]:
            for number, item in enumerate(
                functools.reduce(lambda so_far, step: self.invoke(step, so_far), steps, items())
            ):
                while len(begun) > 1:
                    yield begun.popleft(), NOTHING
                yield begun.pop() if exact else first, item
                if seed and not exact:  # a step with a buffer may give the next item without taking a turn
                    seed(first.position.epoch, worker_place()[0], number)
            yield from ((stretch, NOTHING) for stretch in begun)

        return results()

    def _sizes(self, size: Size, *, whole: bool) -> Sizes:
        settings = replace(self.shares.settings, answers={})
        if size is not None or settings.axis is None:
            sizing = Sizing.of(size, None, "any", Needs(), Needs())
            axis = Axis(
                sizing.column, name=sizing.name, others=tuple(Axis(e.column, name=e.name) for e in sizing.others)
            )
            source = with_axes(self.source, axis) if axis.others else self.source
            settings = replace(
                settings,
                source=source,
                axis=axis,
                rule=batched(1).rule if axis.others or settings.rule.axes else settings.rule,
            )
        blocks = SourceBlocks(settings, Recipe() if whole else settings.recipe())
        found = (blocks.population(block, 0) for block in range(blocks.recipe.blocks))
        population = next(filter(len, found), None) or SourceBlocks(settings, Recipe()).population(0, 0)
        return replace(population, sizes=population.true_sizes).member_sizes()

    def facts(self, stretch: Stretch) -> dict[str, Any]:
        """What all ranks have in common. One with older indexes does not know the shards' bytes."""
        position, leg = stretch.position, stretch.position.legs[-1]
        data = self.shares.blocks(position).identity() | {"shard bytes": None}
        place = {"epoch": position.epoch, "step": stretch.done, "world_size": leg.world_size, "steps": stretch.length}
        return data | self.source_facts(position) | leg.settings | place | {"plan": leg.plan or 0}

    def _turns(
        self,
        prepared: Prepared,
        epoch_steps: int | None,
        counts: Counts,
        taken: int,
        seed: Callable[..., None] | None,
        rotated: bool,
    ) -> Generator[tuple[Stretch, Any], None, None]:
        settings = self.shares.blocks(prepared.stretch.position).settings
        stage, (rank, world_size) = self.batching, self.ranks.get()
        skips = Skips(Failures(settings.handler), counts)
        make: Maker = PlannedSamples(self.source, skips)
        if stage is not None:
            make = PlannedBatches(
                self.source, self.pipeline[1 : self.pipeline.index(stage)], stage, settings.axis, skips
            )
        prepare = functools.partial(self.prepare, epoch_steps=epoch_steps)
        planned = counts if rank == worker_place()[0] == 0 else Counts()
        try:
            yield from turns(prepared, prepare, self.source.shards, make, planned, taken, seed, rotated=rotated)
        except GeneratorExit:  # also while Python exits, when the names below are gone
            raise
        except Stop as stop:
            if world_size > 1:
                raise ValueError(
                    f"the handler asked to stop, which would leave the other ranks waiting: {stop.__cause__}"
                ) from stop.__cause__
            if stage is None:
                return
        if not self.source.may_be_empty:
            skips.failures.finish()

    def _over(self: Dataset, source: Source) -> Dataset:
        """This dataset with another source."""
        result = copy.copy(self)
        result.pipeline = [source, *self.pipeline[1:]]
        result._replan()
        return result

    def _replan(self) -> None:
        stage = self.batching or batched(1)
        before = self.pipeline[1 : self.pipeline.index(stage)] if self.batching else []
        handler, size = self.handler if stage.own_handler is None else stage.own_handler, self.block_size or BLOCK_SIZE
        source = _with_column(self.source, stage.rule)
        settings = Settings(source, stage.rule, None, handler, self.seed, self.shuffled, size)
        self.shares = Shares(settings, functools.partial(planned_axis, self.source, stage, before))
        self.checked = False


def _with_column(source: Source, rule: Rule) -> Source:
    if rule.column != PART:
        return source if rule.column is None else labelled(source, rule.column)
    if source.leaves()[0].source is source:
        raise ValueError("this arrange= goes by the parts of a mix, and the dataset is not one; use ws.mix")
    rule.check_parts(list(dict.fromkeys(leaf.name for leaf in source.leaves())))
    return source


def flattened(dataset: Any) -> Any:
    """`wds.DataPipeline(shards, stage)` means the same as `shards.compose(stage)`, however deeply it is nested."""
    steps = getattr(dataset, "pipeline", None)
    if isinstance(dataset, (PlannedDataset, wds.WebLoader)) or not steps or dataset.repetitions != 1:
        return dataset
    first = flattened(steps[0])
    return first.compose(*steps[1:]) if isinstance(first, PlannedDataset) else dataset
