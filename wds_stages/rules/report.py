"""What a stage will do to a dataset, worked out from sizes alone."""

from __future__ import annotations

import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..core.cost import product_cost
from ..core.shape import Array, Shape, describe
from ..plans.epoch import EpochPlan
from ..plans.order import ranges
from ..plans.population import Population
from .buckets.aspect_fit import cropped_share
from .buckets.length import LengthBuckets
from .epoch_length import streamed_length
from .planner import REPEAT_WARNING, plan_buckets, plan_schedule
from .rule import BucketRule, HasRule, Rule, rule_of

_ROWS_SHOWN = 48


@dataclass
class BucketRow:
    shape: Shape
    samples: int
    batch_size: int
    batches: int


@dataclass
class Report:
    """`print(report)` gives a table, and `as_dict()` plain values. Shares run from 0 to 1."""

    samples: int
    world_size: int
    num_workers: int
    steps: int
    with_epoch: int  # for each worker of a streamed pipeline
    cropped: float  # the mean share of a picture
    padded: float  # of the batches' length
    upscaled: float  # of the samples
    repeated: float  # repeats over real samples
    dropped: int
    skipped: int
    balance: float  # the dearest rank's cost over the mean, averaged over steps
    buckets: list[BucketRow]
    advice: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        rows = [{**vars(row), "shape": row.shape._asdict()} for row in self.buckets]
        return {**asdict(replace(self, buckets=[])), "buckets": rows}

    def __str__(self) -> str:
        rows = sorted(sorted(self.buckets, key=lambda row: -row.samples)[:_ROWS_SHOWN], key=lambda row: row.shape)
        lines = [f"{'bucket':>18} {'samples':>10} {'batch size':>11} {'batches':>9}"]
        lines += [f"{describe(r.shape):>18} {r.samples:>10,} {r.batch_size:>11,} {r.batches:>9,}" for r in rows]
        if len(rows) < len(self.buckets):
            lines.append(f"{'':>6}and {len(self.buckets) - len(rows)} smaller buckets")
        facts = {
            "samples": f"{self.samples:,} ({self.dropped:,} dropped, {self.skipped:,} skipped)",
            "steps": f"{self.steps:,} an epoch on each of {self.world_size} rank(s)",
            "with_epoch": f"{self.with_epoch:,} if streamed with {self.num_workers} worker(s)",
            **{name: f"{getattr(self, name):.2%}" for name in ("cropped", "padded", "upscaled", "repeated")},
            "balance": f"{self.balance:.3f} (the dearest rank over the mean)",
        }
        lines += ["", *(f"{name:<11}{text}" for name, text in facts.items())]
        return "\n".join(lines + [f"advice: {text}" for text in self.advice])


def make_report(population: Population, stage: HasRule, world_size: int, num_workers: int, skipped: int = 0) -> Report:
    rule, refused = rule_of(stage), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if isinstance(rule, BucketRule):
            plan = plan_buckets(population, rule, world_size, 0, lambda *why: refused.append(why) is None)  # type: ignore[func-returns-value]
        elif rule.continuous:
            raise ValueError("a multigrid run has no epochs to report on; read its steps with schedule.at(step)")
        else:
            plan = plan_schedule(population, rule, world_size, 0, 0)
    counts, totals, kind = plan.layout.count.ravel(), plan.totals(), plan.kind.ravel()
    shapes = np.array([k.shape for k in plan.kinds], float)[kind]
    cropped = padded = upscaled = 0.0
    costs = np.array([_cost(rule, k.shape) for k in plan.kinds])[kind]
    if population.sizes is not None:
        samples = plan.samples[ranges(plan.starts.ravel(), counts)]
        heights, widths, lengths = (column[samples] for column in population.sizes.columns())
        if isinstance(rule, BucketRule) and isinstance(rule.buckets, LengthBuckets):
            shapes[:, 2], costs = _longest(plan, rule, rule.buckets)
            padded = 1 - lengths.sum() / (shapes[:, 2] * totals.ravel()).sum()
        elif population.sizes.height is not None:
            high, wide, long = shapes.repeat(counts, axis=0).T
            cropped = cropped_share(heights / widths, high / wide).mean()
            upscaled = ((high > heights) | (wide > widths)).mean()
            padded = np.maximum(0, long - lengths).sum() / long.sum()
    costs = costs.reshape(totals.shape) * totals
    held, batches = np.bincount(kind, counts, len(plan.kinds)), np.bincount(kind, minlength=len(plan.kinds))
    sizes = population.sizes and population.sizes.take(plan.samples)
    report = Report(
        samples=len(population) + skipped,
        world_size=world_size,
        num_workers=num_workers,
        steps=len(plan),
        with_epoch=streamed_length(len(population) - len(refused), stage, num_workers, world_size, sizes).per_worker,
        cropped=float(cropped),
        padded=float(padded),
        upscaled=float(upscaled),
        repeated=float(totals.sum() / counts.sum() - 1),
        dropped=plan.dropped,
        skipped=len(refused) + skipped,
        balance=float((costs.max(1) / costs.mean(1)).mean()),
        buckets=[BucketRow(k.shape, int(n), k.batch_size, int(b)) for k, n, b in zip(plan.kinds, held, batches) if n],
    )
    report.advice = [str(warning.message) for warning in caught] + _advice(report, rule)
    if refused:
        report.advice.append(f"{len(refused)} sample(s) fit no batch, which stops a run; the first {refused[0][1]}")
    return report


def _cost(rule: Rule, shape: Shape) -> float:
    return rule.capacity.cost_of(shape) if isinstance(rule, BucketRule) else float(product_cost(shape))


def _longest(plan: EpochPlan, rule: BucketRule, buckets: LengthBuckets) -> tuple[Array, Array]:
    """Each batch's length, and the cost of one sample in it."""
    lengths = np.stack([plan.share(rank).lengths for rank in range(plan.world_size)], axis=1).ravel()
    distinct, which = np.unique(lengths, return_inverse=True)
    return lengths, np.array([rule.capacity.cost_of(buckets.padded(n)) for n in distinct.tolist()])[which]


def _advice(report: Report, rule: Rule) -> list[str]:
    slots = sum(row.batch_size * row.batches for row in report.buckets)
    empty = 1 - sum(row.samples for row in report.buckets) / slots
    by_bucket = isinstance(rule, BucketRule)
    by_cost = isinstance(rule, BucketRule) and rule.sync == "cost"
    fewer = 'sync="cost", ' if by_bucket and not by_cost else ""
    checks = [
        (by_bucket and report.cropped > 0.08, "much is cropped; use more buckets, a finer step, or AspectBuckets.fit"),
        (by_bucket and report.upscaled > 0.25, "many pictures are upscaled; lower the area, or give several areas"),
        (report.padded > 0.1, "much is padding; leave LengthBuckets to find its own boundaries, or lower the budget"),
        (by_cost and report.repeated > REPEAT_WARNING, 'many samples are repeats; use remainder="partial"'),
        (report.balance > 1.1, "ranks often wait for the dearest; use a budget, fewer buckets or fewer ranks"),
        (empty > 0.15, f"batches are {empty:.0%} empty; use {fewer}fewer buckets, fewer ranks or a smaller batch"),
    ]
    return [text for wasteful, text in checks if wasteful]
