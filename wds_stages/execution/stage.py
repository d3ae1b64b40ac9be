"""The stages: frozen settings that say what a batch should be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from webdataset import reraise_exception

from ..core.checks import function, whole
from ..core.cost import Capacity, Cost
from ..core.errors import Handler
from ..core.failures import Failures
from ..media.arrays.load import LoadArrays
from ..media.arrays.stacked import stacking
from ..media.audio.load import load_audio
from ..media.collate import dict_collate
from ..media.image.fit import fit_image
from ..media.measure import Measure, SizeSpec
from ..media.packed import pack_collate
from ..media.pad import dict_collate_and_pad
from ..media.patches import patch_collate
from ..media.video.fit import AtRate, fit_video
from ..rules.buckets.assign import Buckets, measures, measuring
from ..rules.by_epochs import EpochScheduleRule
from ..rules.by_steps import StepScheduleRule
from ..rules.fixed import FixedRule
from ..rules.for_buckets import rule_for
from ..rules.rule import Rule
from ..rules.schedules.schedule import Schedule
from .finish import Collate, Finisher, Transform
from .lengths import gives_sides, measuring_collated, overlong_of, padding_of
from .regrown import WithinBudget
from .run import CURRENT, Counts, Run
from .streamed.runner import Batches, StreamedPass

_MAKERS = (fit_image, fit_video, load_audio, dict_collate_and_pad, pack_collate, patch_collate)


@dataclass(frozen=True, eq=False)
class Stage:
    """Called on samples it runs streamed. Composed onto `IndexedShards` it runs planned."""

    rule: Rule
    transform: Transform | None
    collate: Collate
    seed: int
    own_handler: Handler | None
    measure: Measure | None = None
    buffer_bytes: int = 0

    def __post_init__(self) -> None:
        if self.transform is not None:
            function("transform", self.transform)
        function("collate", self.collate)
        function("handler", self.handler)
        whole("seed", self.seed, 0)
        for name in ("transform", "collate"):
            if any((given := getattr(self, name)) is maker for maker in _MAKERS):
                raise TypeError(f"{given.__name__} makes a {name}; call it, as in {name}={given.__name__}(...)")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_as_released(**state)) if "handler" in state else state)

    @property
    def handler(self) -> Handler:
        """Where no source offers one."""
        return reraise_exception if self.own_handler is None else self.own_handler

    def __call__(self, samples: Iterable[Any]) -> Batches:
        run = CURRENT.get() or Run()
        finisher, told = self.finisher(run.counts, self.handler), CURRENT.get() is not None
        return Batches(StreamedPass(self.rule, self.buffer_bytes, finisher, run, told).batches(samples), run.counts)

    def finisher(self, counts: Counts, handler: Handler) -> Finisher:
        transform, collate = self.transform, self.collate
        if self.measure and self.measure.axes:
            transform = transform and WithinBudget(transform, self.measure, self.rule)
            transform, collate = LoadArrays(transform), stacking(collate, self.measure.axes)
        if self.measure and self.measure.fps and transform and not hasattr(transform, "sizing"):
            transform = AtRate(transform, self.measure.fps)
        return Finisher(self.rule, transform, collate, self.seed, self.measure, Failures(handler), counts)

    def after_maps(self) -> Stage:
        """This stage, planned behind steps that may turn an array's axes: it measures stored ones along the first.

        Under a max_length it keeps to the padded axis, as it does before a transform.
        """
        if self.measure and self.measure.axis and "max_length" not in self.rule.settings():
            return replace(self, measure=replace(self.measure, axis=None))
        return self

    def evaluation(self) -> Stage:
        """This stage for evaluation: it drops nothing, and a multi-scale schedule keeps to its base."""
        return replace(self, rule=self.rule.evaluation())


def evaluation_steps(pipeline: Iterable[Any]) -> list[Any]:
    """A pipeline's steps, with each stage in its form for evaluation."""
    return [step.evaluation() if isinstance(step, Stage) else step for step in pipeline]


def batched(
    batch_size: int,
    *,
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
    return Stage(FixedRule.of(batch_size, remainder), transform, collate, seed, handler)


def bucket_batched(
    buckets: Buckets,
    *,
    batch_size: int | Mapping[Any, int] | None = None,
    budget: float | None = None,
    cost: Cost | None = None,
    batch_multiple: int = 1,
    size: SizeSpec = None,
    size_id: str | None = None,
    max_length: float | None = None,
    overlong: str = "error",
    sync: str = "cost",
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
        size_id: a name under which the index keeps a function's sizes. Change it when the function changes.
        max_length: for LengthBuckets, the longest that a sample may be.
        overlong: what becomes of a longer one: "error" (to the handler), "truncate", "window" (a fresh one in
            each epoch) or "split". All but the first add `__span__`, each sample's (start, stop).
        sync: when planned, "cost" lets left-over batches of like cost share a step; "shape" gives all ranks
            one shape at every step, with repeats.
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
    rule = rule_for(buckets, Capacity.checked(batch_size, budget, batch_multiple, cost), sync, remainder)
    measure = Measure(size, measures(buckets), size_id=size_id, **measuring(buckets))
    if measure.fps is not None and transform and hasattr(transform, "at_rate"):
        transform = transform.at_rate(measure.fps)
    measure = measure.taken_by(transform)
    measure = measuring_collated(
        measure, transform, collate, bounded=budget is not None, limited=max_length is not None
    )
    too_long = overlong_of("max_length", max_length, overlong, transform)
    rule = rule.for_lengths(too_long, padding_of(measure, transform, collate), gives_sides(measure))
    return Stage(rule, transform, collate, seed, handler, measure, whole("buffer_bytes", buffer_bytes))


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

    Use it with `ws.WebLoader`, which tells it the step, and `scaled_lr`, which applies `__lr_scale__`.

        multigrid_batched(Multigrid(Shape(224, 224, 16), 8, milestones=[0, 4000, 6500]), transform=fit_video())
    """
    return Stage(StepScheduleRule(schedule, seed, remainder), transform, collate, seed, handler)


def _as_released(rule: Any, measure: Any, buffer_bytes: int, handler: Handler, **rest: Any) -> Stage:
    """The stage that the first release pickled with these fields. Its default handler gave way to a source's."""
    rest |= {"remainder": rule.remainder, "handler": None if handler is reraise_exception else handler}
    if hasattr(rule, "schedule"):
        return (multigrid_batched if rule.continuous else multiscale_batched)(rule.schedule, **rest)
    limits = rule.capacity
    rest |= {"batch_size": limits.batch_size, "budget": limits.budget, "batch_multiple": limits.multiple}
    rest |= {"cost": limits.cost, "size": measure.spec, "size_id": measure.size_id}
    return bucket_batched(rule.buckets, sync=rule.sync, buffer_bytes=buffer_bytes, **rest)
