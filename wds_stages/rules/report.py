"""What a stage will do to a dataset, worked out from sizes alone."""

from __future__ import annotations

import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..core.lengths import lengths_of
from ..core.shape import Shape, describe
from ..plans.plan import Plan
from ..plans.population import Population
from .epoch_length import streamed_length
from .rule import Rule

_ROWS_SHOWN = 48
_COLUMNS = 64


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
    cropped: float  # the mean share of an image
    padded: float  # of the batches' length
    upscaled: float  # of the samples
    repeated: float  # repeats over real samples
    dropped: int
    skipped: int
    balance: float  # the busiest rank's cost over the mean, averaged over steps
    buckets: list[BucketRow]
    advice: list[str] = field(default_factory=list)
    blocks: int = 1  # with several, the buckets, the waste and the counts dropped and skipped are one block's
    axes: dict[str, dict[str, Any]] = field(default_factory=dict)  # each named axis's "padded" and "balance"
    # The rest is known of shards only.
    shards_per_batch: float | None = None
    shards_in_20_steps: float | None = None  # on one rank
    bytes_per_byte: float | None = None  # read from a server, for each byte used
    parts: dict[Any, dict[str, float]] = field(default_factory=dict)  # of a mix
    phases: list[dict[str, Any]] = field(
        default_factory=list
    )  # each one's "steps" and "parts". The rest is the first's
    # And these of packs only.
    capacity: float | None = None
    rows: int | None = None  # over all ranks
    least_rows: int | None = None  # that any packer needs
    fill: float | None = None  # the share of the rows that real samples take
    example_rows: list[list[float]] = field(default_factory=list)  # their samples' lengths

    @property
    def empty(self) -> float:
        """The share of the batches' slots that hold no real sample."""
        if self.fill is not None:
            return 1 - self.fill
        return 1 - sum(row.samples for row in self.buckets) / sum(row.batch_size * row.batches for row in self.buckets)

    def as_dict(self) -> dict[str, Any]:
        rows = [
            {**vars(row), "shape": dict(lengths_of(row.shape)) if self.axes else row.shape._asdict()}
            for row in self.buckets
        ]
        return {**asdict(replace(self, buckets=[])), "buckets": rows}

    def __str__(self) -> str:
        lines, packed = self._table(), {}
        if self.capacity is not None:
            lines = [_drawn(lengths, self.capacity) for lengths in self.example_rows]
            packed = {
                "rows": f"{self.rows:,} of {self.capacity:.10g} (the least possible is {self.least_rows:,})",
                "fill": f"{self.fill:.2%}",
            }
        facts = {
            "samples": f"{self.samples:,} ({self.dropped:,} dropped, {self.skipped:,} skipped)",
            "steps": f"{self.steps:,} an epoch on each of {self.world_size} rank(s)",
            **packed,
            "with_epoch": f"{self.with_epoch:,} if streamed with {self.num_workers} worker(s)",
            **{name: f"{getattr(self, name):.2%}" for name in ("cropped", "padded", "upscaled", "repeated")},
            "balance": f"{self.balance:.3f} (the busiest rank over the mean)",
        }
        for name, axis in self.axes.items():
            padded = "" if axis["padded"] is None else f"{axis['padded']:.2%} padded, "
            facts[f"{name} "] = f"{padded}balance {axis['balance']:.3f}"
        if self.blocks > 1:
            facts["blocks"] = f"{self.blocks:,}; but for samples and steps, the figures are one block's"
        if self.shards_per_batch is not None:
            facts["mixing"] = (
                f"{self.shards_per_batch:.1f} shards in a batch, {self.shards_in_20_steps:.1f} in 20 steps"
            )
            facts["reading"] = f"{self.bytes_per_byte:.2f} bytes from a server for each byte used"
        for number, phase in enumerate(self.phases or [{"parts": self.parts}] * bool(self.parts)):
            lines += ["", *([f"phase {number}: {phase['steps']:,} steps"] if self.phases else [])]
            lines.append(f"{'part':>18} {'asked':>10} {'real':>11} {'passes':>9}")
            for name, part in phase["parts"].items():
                lines.append(
                    f"{name!s:>18} {part['asked_share']:>10.2%} {part['real_share']:>11.2%} {part['passes']:>9.3g}"
                )
        lines += ["", *(f"{name:<11}{text}" for name, text in facts.items())]
        return "\n".join(lines + [f"advice: {text}" for text in self.advice])

    def _table(self) -> list[str]:
        rows = sorted(sorted(self.buckets, key=lambda row: -row.samples)[:_ROWS_SHOWN], key=lambda row: row.shape)
        lines = [f"{'bucket':>18} {'samples':>10} {'batch size':>11} {'batches':>9}"]
        lines += [f"{describe(r.shape):>18} {r.samples:>10,} {r.batch_size:>11,} {r.batches:>9,}" for r in rows]
        if len(rows) < len(self.buckets):
            lines.append(f"{'':>6}and {len(self.buckets) - len(rows)} smaller buckets")
        return lines


def _drawn(lengths: list[float], capacity: float, width: int = _COLUMNS) -> str:
    """One packed row, where neighbouring samples have different marks, and dots are padding.

    >>> _drawn([4, 2, 1], 8, 16)
    '|########====##..|    3 samples,  87.5% full'
    """
    middles = (np.arange(width) + 0.5) * capacity / width  # of the columns
    owners, shown = np.unique(np.cumsum(lengths).searchsorted(middles), return_inverse=True)
    marks = "".join("." if owners[at] == len(lengths) else "#="[at % 2] for at in shown.tolist())
    return f"|{marks}| {len(lengths):>4} sample{'s,' if lengths[1:] else ', '} {sum(lengths) / capacity:>6.1%} full"


def make_report(population: Population, rule: Rule, world_size: int, num_workers: int) -> tuple[Report, Plan]:
    """For one block, with the plan that it tells of."""
    refused: dict[int, str] = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = rule.plan(rule.items(population), world_size, 0, 0, lambda *why: refused.update([why]) is None)
    counts, form, waste = plan.real_counts().ravel(), plan.form.ravel(), rule.waste(plan)
    held, batches = np.bincount(form, counts, len(plan.forms)), np.bincount(form, minlength=len(plan.forms))
    sizes = population.sizes and population.member_sizes()
    try:
        with_epoch = streamed_length(len(population) - len(refused), rule, num_workers, world_size, sizes).per_worker
    except ValueError:  # each epoch of this schedule has a length of its own, and this is the first's
        with_epoch = -(-len(plan) // max(1, num_workers))
    report = Report(
        samples=len(population),
        world_size=world_size,
        num_workers=num_workers,
        steps=len(plan),
        with_epoch=with_epoch,
        cropped=waste.cropped,
        padded=waste.padded,
        upscaled=waste.upscaled,
        repeated=float(plan.totals().sum() / counts.sum() - 1),
        dropped=plan.dropped,
        skipped=len(refused),
        balance=float((waste.costs.max(1) / waste.costs.mean(1)).mean()),
        buckets=[BucketRow(f.shape, int(n), f.batch_size, int(b)) for f, n, b in zip(plan.forms, held, batches) if n],
        axes={name: axis._asdict() for name, axis in (waste.axes or {}).items()},
        **(waste.packing._asdict() if waste.packing else {}),
    )
    report.advice = [str(warning.message) for warning in caught] + rule.advice(report)
    if refused:
        first = next(iter(refused.values()))
        report.advice.append(f"{len(refused)} sample(s) fit no batch, which stops a run; the first {first}")
    return report, plan
