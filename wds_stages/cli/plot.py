"""Draws a dataset's sizes with its buckets on them, or some of its packed rows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..core.extras import need
from ..core.lengths import NamedSizes, lengths_of
from ..core.shape import Sizes
from ..rules.report import Report

_MOST_POINTS = 20_000
_DATA, _BUCKETS = "#4477aa", "#cc3311"


def plot_plan(sizes: Sizes, report: Report, path: Path) -> None:
    figure = need("matplotlib.figure", "plot").Figure(figsize=(8, 6), dpi=110, layout="constrained")
    axes = figure.subplots()
    if report.example_rows:
        _rows(axes, report)
        figure.savefig(path)
        return
    if isinstance(sizes, NamedSizes):
        _cells(axes, sizes, report)
        waste = ", ".join(f"{own['padded']:.1%} of {name}" for name, own in report.axes.items()) + " padded"
    elif all(row.shape.hw == (1, 1) for row in report.buckets):
        _lengths(axes, sizes, report)
        waste = f"{report.padded:.1%} padded"
    else:
        _pictures(axes, sizes, report)
        waste = f"{report.cropped:.1%} cropped, {report.upscaled:.0%} upscaled"
    axes.set_title(f"{report.samples:,} samples in {len(report.buckets)} buckets: {waste}")
    axes.legend(loc="upper right")
    figure.savefig(path)


def _rows(axes: Any, report: Report) -> None:
    for number, lengths in enumerate(report.example_rows):
        axes.barh(number, report.capacity, color=_BUCKETS, label="padding" * (not number))
        parts = {"left": np.cumsum(lengths) - lengths, "edgecolor": "white", "linewidth": 0.8}
        axes.barh(number, lengths, color=_DATA, label="samples" * (not number), **parts)
    axes.set(xlabel="length", ylabel="rows from all through the epoch", yticks=[], xlim=(0, report.capacity))
    axes.set_title(f"{report.rows:,} rows, {report.fill:.2%} full; balance {report.balance:.3f}")
    axes.figure.legend(loc="outside lower right", ncols=2)


def _lengths(axes: Any, sizes: Sizes, report: Report) -> None:
    lengths = sizes.columns()[2]
    # A few outliers would squeeze everything else into one bar.
    top = min(lengths.max(), 1.5 * np.quantile(lengths, 0.999))
    axes.hist(lengths, bins=100, range=(0, top), color=_DATA, label="samples")
    edges = [row.shape.length for row in report.buckets]
    rug = {"transform": axes.get_xaxis_transform(), "color": _BUCKETS, "linewidth": 0.8}
    axes.vlines(edges, 0, 1 if len(edges) <= 20 else 0.05, label="upper edges of buckets", **rug)
    unit = "seconds" if lengths.dtype.kind == "f" else "tokens or frames"
    beyond = f"; {(lengths > top).sum()} longer, up to {lengths.max():g}" if top < lengths.max() else ""
    axes.set(xlabel=f"length ({unit}){beyond}", ylabel="samples", xlim=(0, top * 1.02))


def _cells(axes: Any, sizes: NamedSizes, report: Report) -> None:
    """On the first two axes. A cell is drawn as the corner to which its samples are padded."""
    (across, xs), (up, ys), *_ = sizes.take(slice(None, None, -(-len(sizes) // _MOST_POINTS))).lengths.items()
    axes.scatter(xs, ys, s=5, color=_DATA, alpha=0.3, linewidths=0, label="samples")
    corners = np.array([[lengths_of(row.shape)[name] for name in (across, up)] for row in report.buckets]).T
    corner = [(-1, 0), (0, 0), (0, -1), (0, 0)]
    axes.scatter(
        *corners, s=260, marker=corner, facecolors="none", edgecolors=_BUCKETS, linewidths=0.8, label="cells' longest"
    )
    axes.set(
        xlabel=across, ylabel=up, xlim=(0, 1.3 * np.quantile(xs, 0.999)), ylim=(0, 1.3 * np.quantile(ys, 0.999) or 1)
    )


def _pictures(axes: Any, sizes: Sizes, report: Report) -> None:
    heights, widths, _ = (column[:: -(-len(sizes) // _MOST_POINTS)] for column in sizes.columns())
    axes.scatter(widths, heights, s=9, color=_DATA, alpha=0.35, linewidths=0, label="samples")
    counts: dict[tuple[int, int], int] = {}
    for row in report.buckets:
        counts[row.shape.hw] = counts.get(row.shape.hw, 0) + row.samples
    high, wide = np.array(list(counts)).T
    reach = 1.08 * max(np.quantile(heights, 0.995), np.quantile(widths, 0.995), high.max(), wide.max())
    for height, width in counts if len(counts) <= 48 else ():
        axes.axline((0, 0), (width, height), color=_BUCKETS, alpha=0.15, linewidth=0.7)
    areas = 15 + 450 * np.array(list(counts.values())) / max(counts.values())
    axes.scatter(wide, high, s=areas, facecolors="none", edgecolors=_BUCKETS, label="buckets, by their samples")
    axes.set(xlabel="width", ylabel="height", xlim=(0, reach), ylim=(0, reach), aspect="equal")
