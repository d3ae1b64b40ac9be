"""The stages: frozen settings that say what a batch should be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

import numpy as np
from webdataset import reraise_exception

from ..core.checks import function, one_of, positive, whole
from ..core.cost import Capacity
from ..core.errors import Handler
from ..core.factory import Made, factory
from ..core.seeds import generator
from ..core.shape import Measures, Shape, Span
from ..media.arrays.transform import LoadArrays, stacking
from ..media.collate import dict_collate
from ..media.collate.packed import PackCollate
from ..media.collate.patches import PatchCollate
from ..media.fields import fields_of
from ..media.image.transform import fit_image
from ..media.kinds import kind_of
from ..media.needs import Collate, Needs, Transform, check_step, needs_of
from ..rules.arrange import Arrange
from ..rules.arranged import arranged, one_bucket
from ..rules.axes import Axes, Padding
from ..rules.buckets.aspect import AspectBuckets
from ..rules.buckets.assign import Buckets, measures, measuring
from ..rules.buckets.length import LengthBuckets
from ..rules.cells import CellRule
from ..rules.lengths import LengthRule
from ..rules.overlong import CHOICES, Overlong
from ..rules.overrides import overrides
from ..rules.packs import MOST_ROWS, PackRule, squared_length
from ..rules.packs_on_axes import AxesPackRule
from ..rules.patch_grid import PatchGrid
from ..rules.pooled import PooledRule
from ..rules.rule import Rule
from ..rules.scheduled import EpochScheduleRule, FixedRule, StepScheduleRule
from ..rules.schedules.schedule import Schedule
from ..rules.shapes import EveryTierRule, ShapeRule
from ..sizing.axis import Axis
from ..sizing.declared import Length
from ..sizing.measure import Measure
from ..sizing.resolve import Example, Size, Sizing, named_axes
from .collating import Collating
from .items import Skips
from .stock import Followed
from .streamed import Batches
from .transforming import Transforming


@dataclass(frozen=True, eq=False)
class Stage(Followed, Made):
    """Called on samples it runs streamed. Composed onto `IndexedShards` it runs planned."""

    rule: Rule
    transform: Transform | None
    collate: Collate
    seed: int
    own_handler: Handler | None
    sizing: Sizing | None = None
    buffer_bytes: int = 0

    def __post_init__(self) -> None:
        if self.transform is not None:
            check_step("transform", self.transform)
        check_step("collate", self.collate)
        function("handler", self.handler)
        whole("seed", self.seed, 0)

    @property
    def handler(self) -> Handler:
        """Where no source offers one."""
        return reraise_exception if self.own_handler is None else self.own_handler

    @property
    def opaque(self) -> bool:
        """Whether it runs code of the user's on the samples."""
        return needs_of(self.transform).opaque or needs_of(self.collate).opaque

    def __call__(self, samples: Iterable[Any]) -> Batches:
        self.rule.check_stream()
        return Batches(self, samples)

    def finishing(self, axis: Axis | None, skips: Skips) -> tuple[Transforming, Collating]:
        """The last two steps of both ways of running."""
        transform, collate, frames = self.transform, self.collate, self.sizing.frame_count if self.sizing else None
        if axis and axis.column.axes:
            transform, collate = LoadArrays(transform), stacking(collate, axis.column.axes)
        # Our collates read no `__span__`.
        transforming = Transforming(
            self.rule, axis, transform, self.seed, frames, skips, spans=needs_of(collate).opaque
        )
        return transforming, Collating(self.rule, axis, collate, skips)

    def example(self, stored: Any, size: Shape, given: Callable[[], Any]) -> Example:
        """A sample for `resolve` to look at. `given` makes of it what this stage is given."""

        def made() -> Any:
            sample = given()
            sample = {**sample, "__span__": Span.of(size.length)} if isinstance(sample, Mapping) else sample
            return self.transform(sample, size, generator("example")) if self.transform else sample

        return Example(stored, size.length, given, made)

    def evaluation(self) -> Stage:
        """This stage for evaluation: it drops nothing, and a multi-scale schedule keeps to its base."""
        return replace(self, rule=self.rule.evaluation()).made_by(methodcaller("evaluation"), self)


def evaluation_steps(pipeline: Iterable[Any]) -> list[Any]:
    """A pipeline's steps, with each stage in its form for evaluation."""
    return [step.evaluation() if isinstance(step, Stage) else step for step in pipeline]


@factory
def batched(
    batch_size: int,
    *,
    arrange: Arrange | None = None,
    transform: Transform | None = None,
    collate: Collate = dict_collate,
    remainder: str = "partial",
    seed: int = 0,
    handler: Handler | None = None,
) -> Stage:
    """A stage of `batch_size` samples a batch, which needs no sizes. The rest is as in `bucket_batched`.

    On `IndexedShards` it takes the place of `.batched(n)` and `with_epoch`.

    >>> [batch["x"].tolist() for batch in batched(2)({"x": n} for n in range(3))]
    [[0, 1], [2]]
    """
    rule: Rule = FixedRule.of(batch_size, remainder)
    if arrange is not None:
        rule = arranged(one_bucket(batch_size, remainder), arrange)
    return Stage(rule, transform, collate, seed, handler)


@factory
def bucket_batched(
    buckets: Buckets,
    *,
    batch_size: int | Mapping[Any, int] | None = None,
    budget: float | Mapping[str, float] | None = None,
    cost: Callable[[Any], float] | None = None,
    batch_multiple: int = 1,
    size: Size = None,
    size_id: str | None = None,
    max_length: float | Mapping[str, float] | None = None,
    overlong: str = "error",
    sync: str = "cost",
    arrange: Arrange | None = None,
    buffer_bytes: int = 512 << 20,
    transform: Transform | None = None,
    collate: Collate = dict_collate,
    remainder: str = "partial",
    seed: int = 0,
    handler: Handler | None = None,
) -> Stage:
    """A stage that batches samples of one bucket together.

    Args:
        batch_size: samples in a batch, on one rank: a number, or a mapping by shape.
        budget: the most that count × `cost(shape)` may be. With it, `batch_size` is a cap.
        batch_multiple: full batches are lowered to a multiple of this.
        size: where a sample's size is. None finds the one media field; else a field ("jpg;png"), a path into
            JSON ("json.duration"), a mapping of such paths by "height", "width" and "length", or a function.
            `Count` and `Seconds` also say what a length counts, and which fields have it. A dict of them gives several
            lengths, each on a named axis. Then `cost` gets the lengths by name, and `budget` and `max_length` may be
            dicts. Batches carry `__lengths__`.
        size_id: a name under which the index keeps a function's sizes. Change it when the function changes.
        max_length: for LengthBuckets, the longest that a sample may be.
        overlong: what becomes of a longer one: "error" (to the handler), "truncate", "window" (a fresh one in
            each epoch) or "split". All but the first add `__span__`, each sample's (start, stop).
        sync: when planned, "cost" lets left-over batches of like cost share a step; "shape" gives all ranks
            one shape at every step, with repeats.
        arrange: when planned, what a batch is made of: `Same`, `Groups` or `Quota`.
        buffer_bytes: when streamed, the most that each worker holds.
        transform: `transform(sample, shape, rng)`, run once a sample's batch is complete.
        remainder: what becomes of a short batch: "partial", "pad" (with marked repeats) or "drop".
        handler: is given the error for a sample that cannot be measured, decoded or placed. By default it is a
            planned source's, and otherwise raises.

    >>> import wds_stages as ws
    >>> stage = bucket_batched(ws.LengthBuckets([2, 8]), batch_size=2, collate=ws.dict_collate_and_pad("ids"))
    >>> [batch["ids"].tolist() for batch in stage([{"ids": [1]}, {"ids": [4, 5, 6]}, {"ids": [2, 3]}])]
    [[[1, 0], [2, 3]], [[4, 5, 6]]]
    """
    if named_axes(size):
        _refuse_cutting(overlong)
        sizing = Sizing.of(size, size_id, "length", needs_of(transform), needs_of(collate))
        axes, more = _axes(sizing, getattr(buckets, "pad_multiple", 1)), {"sync": sync, "remainder": remainder}
        cells = CellRule.checked(buckets, axes, batch_size, budget, batch_multiple, cost, max_length, **more)
        return Stage(
            arranged(cells, arrange), transform, collate, seed, handler, sizing, whole("buffer_bytes", buffer_bytes)
        )
    if isinstance(budget, Mapping):
        raise ValueError(
            f"budget names the axes {list(budget)}, but size has none; pass size={{name: Count(...), ...}}"
        )
    capacity, too_long = Capacity.checked(batch_size, budget, batch_multiple, cost), None
    if isinstance(max_length, Mapping):
        raise ValueError(f"max_length names the axes {list(max_length)}, but size has none; pass one number")
    if max_length is not None or one_of("overlong", overlong, CHOICES) != "error":
        too_long = _overlong("max_length", max_length, overlong)
    needs = needs_of(transform), needs_of(collate)
    sizing = Sizing.of(size, size_id, measures(buckets), *needs, budget is not None, too_long, **measuring(buckets))
    rule: PooledRule
    if isinstance(buckets, LengthBuckets) and not overrides(buckets, LengthBuckets, "assign"):
        rule = _length_rule(LengthRule(buckets, capacity, sync, remainder, too_long), sizing)
    elif too_long:
        raise ValueError("max_length is for LengthBuckets; these buckets set the length themselves")
    elif isinstance(buckets, AspectBuckets) and buckets.pick == "all":
        rule = EveryTierRule(buckets, capacity, sync, remainder)
    else:
        rule = ShapeRule(buckets, capacity, sync, remainder)
    most_bytes = whole("buffer_bytes", buffer_bytes)
    return Stage(arranged(rule, arrange), transform, collate, seed, handler, sizing, most_bytes)


def _length_rule(rule: LengthRule, sizing: Sizing) -> LengthRule:
    pad, rate = sizing.collate, sizing.decodes and sizing.decodes.sample_rate
    if (pad.exactly or pad.multiple > 1) and sizing.is_padded:
        rule = rule.padded_by(Padding(pad.exactly or 0, pad.multiple, rate))
    return rule.with_sides() if sizing.gives_sides else rule


def _axes(sizing: Sizing, multiple: float | None = None) -> Axes:
    """`multiple` is the buckets', and applies to counts. A pack has none, and pads no sample."""
    each = sizing, *sizing.others
    seconds = tuple(own.column.unit == "seconds" for own in each)

    def paddings(own: Sizing) -> Iterator[Padding]:
        pad, rate = own.collate, own.decodes and own.decodes.sample_rate
        if multiple not in (None, 1) and own.column.unit == "count":
            yield Padding(0, whole("with named axes, pad_multiple", multiple))
        if multiple and (pad.exactly or pad.multiple > 1) and own.is_padded:
            yield Padding(pad.exactly or 0, pad.multiple, rate)

    return Axes(tuple(own.name or "" for own in each), seconds, tuple(tuple(paddings(own)) for own in each))


def _refuse_cutting(overlong: str) -> None:
    if one_of("overlong", overlong, CHOICES) != "error":
        raise ValueError(
            f"overlong={overlong!r} would cut one axis of a sample away from the others; leave it out, and filter "
            "long samples with where(), or pass a handler"
        )


def _overlong(argument: str, most: float | None, choice: str) -> Overlong:
    if most is None and argument == "max_length":
        raise ValueError(f"overlong={choice!r} needs {argument}, the length to cut at")
    return Overlong(positive(argument, most), choice, argument)


@factory
def multiscale_batched(
    schedule: Schedule,
    *,
    transform: Transform | None = None,
    collate: Collate = dict_collate,
    remainder: str = "partial",
    seed: int = 0,
    handler: Handler | None = None,
) -> Stage:
    """A stage whose shape and batch size follow a schedule, the same on every rank. An epoch is one pass.

    Batches carry `__step__` and `__lr_scale__`. The other arguments are those of `bucket_batched`.

        multiscale_batched(MultiScale(256, 128), transform=fit_image(crop="random_resized", flip=True))
    """
    return Stage(EpochScheduleRule(schedule, seed, remainder), transform, collate, seed, handler)


@factory
def multigrid_batched(
    schedule: Schedule,
    *,
    transform: Transform | None = None,
    collate: Collate = dict_collate,
    remainder: str = "partial",
    seed: int = 0,
    handler: Handler | None = None,
) -> Stage:
    """Like `multiscale_batched`, but its length is in steps, and it runs over the data's end without a break.

    Use it with `scaled_lr`, which applies `__lr_scale__`. Only `ws.WebLoader` can resume it at a later step.

        multigrid_batched(Multigrid(Shape(224, 224, 16), 8, milestones=[0, 4000, 6500]), transform=fit_video())
    """
    return Stage(StepScheduleRule(schedule, seed, remainder), transform, collate, seed, handler)


@dataclass(frozen=True)
class _OnGrid:
    """Where `size=` gave only a length, measures the image for the transform."""

    transform: Transform
    grid: PatchGrid
    measure: Measure

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        kinds = (kind_of(*field) for field in fields_of(sample).items())
        if shape.hw == (1, 1) and any(kind and "picture" in kind.measures and not kind.units for kind in kinds):
            shape = self.grid.assign(self.measure(sample))._replace(length=shape.length)
        return self.transform(sample, shape, rng)


@factory
def pack_batched(
    capacity: float | Mapping[str, float],
    *,
    rows: int = 1,
    max_samples: int | None = None,
    grid: PatchGrid | None = None,
    size: Size = None,
    size_id: str | None = None,
    overlong: str = "error",
    cost: Callable[[Any], float] | None = None,
    transform: Transform | None = None,
    collate: Collate | None = None,
    remainder: str = "partial",
    buffer_bytes: int = 512 << 20,
    seed: int = 0,
    handler: Handler | None = None,
) -> Stage:
    """A stage whose batches are `rows` rows, each of whole samples whose lengths sum to at most `capacity`.

    Batches carry `__row__`, each sample's row. The arguments not listed are those of `bucket_batched`.

    Args:
        capacity: with named axes in `size`, that of the first, or a dict. Ranks are balanced on every axis, and at
            each step all or none of them have a sample that is not 0 on it.
        max_samples: the most in a row.
        grid: packs images, whose length is then their count of patches, or a greater one that `size` gives.
        overlong: what becomes of a sample over the capacity: "error" (to the handler), "truncate", "window" (a
            fresh one in each epoch) or "split". All but the first add `__span__`, each sample's (start, stop).
        cost: of one sample, from `Shape(length=...)`; by default its length squared. A plan balances the ranks by it.
        transform: is given each sample's own shape. For `patch_collate` it is by default `fit_image(crop="none")`.
        collate: is given a list of rows, each a list of samples. By default `pack_collate`, or with a grid
            `patch_collate`.

    >>> samples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}, {"input_ids": [6]}, {"input_ids": [7]}]
    >>> sorted(next(pack_batched(4, rows=2)(samples))["input_ids"].tolist())
    [[1, 2, 3, 6], [4, 5, 7, 0]]
    """
    most = None if max_samples is None else whole("max_samples", max_samples)
    rows, most_bytes = whole("rows", rows, most=MOST_ROWS), whole("buffer_bytes", buffer_bytes)
    if needs_of(collate).rows is False:
        raise TypeError("dict_collate_and_pad cannot collate rows; pass collate=pack_collate(...), or leave it out")
    if axes := named_axes(size):
        _refuse_cutting(overlong)
        if grid is not None:
            raise ValueError("grid= counts the patches itself, and takes no size with named axes; remove one of them")
        collate = collate or PackCollate(None, prefer=_field_named(next(iter(axes.values()))))
        sizing = Sizing.of(size, size_id, "length", needs_of(transform), replace(needs_of(collate), rows=True))
        on_axes = AxesPackRule.checked(_axes(sizing), capacity, rows, most, cost, remainder)
        return Stage(on_axes, transform, collate, seed, handler, sizing, most_bytes)
    if isinstance(capacity, Mapping):
        raise ValueError(
            f"capacity names the axes {list(capacity)}, but size has none; pass size={{name: Count(...), ...}}"
        )
    too_long = _overlong("capacity", capacity, overlong)
    if cost is not None:
        function("cost", cost)
    named = _field_named(size)
    # With a grid, whether `size=` gives the length, and not only the image.
    stated = (
        isinstance(size, Length)
        or callable(size)
        or ("length" in size if isinstance(size, Mapping) else "json." in str(size))
    )
    rule = PackRule(too_long, rows, most, grid, stated and grid is not None, cost or squared_length, remainder)
    if collate is None:
        collate = PackCollate(None, prefer=named) if grid is None else PatchCollate(grid.patch, "image")
    if grid is not None and isinstance(collate, PatchCollate):
        if collate.patch != grid.patch:
            raise ValueError(
                f"the grid has patches of {grid.patch} and the collate of {collate.patch}; make them equal"
            )
        transform = transform or fit_image(None if stated else named, output="tensor", crop="none", key=collate.key)
    measures: Measures = "length" if grid is None else "any" if stated else "picture"
    sizing = Sizing.of(
        size, size_id, measures, needs_of(transform), replace(needs_of(collate), rows=True), True, too_long
    )
    if grid is not None and stated and transform is not None:
        check_step("transform", transform)
        transform = _OnGrid(transform, grid, Sizing.of(None, None, "picture", needs_of(transform), Needs()).column)
    return Stage(rule, transform, collate, seed, handler, sizing, most_bytes)


def _field_named(size: Size) -> str | None:
    source = size.source if isinstance(size, Length) else size
    return source if isinstance(source, str) and "json." not in source and ";" not in source else None
