"""Packs an epoch span by span, so that the copies of a sample lie apart.

Copies have one length. Where few other samples have it, a single packing puts them in one row, or in equal rows,
which then share a step. Here each span of the epoch has its own histogram, with one copy of a sample in it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.shape import Array
from .order import ranges
from .packing import Histogram, Pattern

# A span of fewer steps has too few rows of like cost to balance the ranks.
_SPAN_STEPS, _MOST_SPANS = 8, 10


class Spanned(NamedTuple):
    """Here a class is of one span: span × the histogram's classes + class."""

    classes: Array  # of each sample
    patterns: list[Pattern]
    spans: int


def spans_of(originals: Array, world_size: int, steps: int) -> Array:
    """The span of each sample, given in reading order. Copies have equal `originals`.

    >>> spans_of(np.array([7, 7, 8, 9]), 1, 4).tolist()
    [0, 1, 1, 1]
    """
    times = np.arange(len(originals)) * world_size / len(originals) % 1  # along each rank's run
    order = np.lexsort((times, originals))
    copies = np.unique(originals, return_counts=True)[1]
    nth, of = ranges(np.zeros_like(copies), copies), copies.repeat(copies)
    count = min(int(copies.max()), max(1, steps // min(_SPAN_STEPS, world_size)), _MOST_SPANS)
    spans = np.empty(len(order), np.int64)
    spans[order] = np.clip(times[order] * count, nth * count // of, ((nth + 1) * count - 1) // of)
    return spans


def pack_spans(
    classes: Array, spans: Array, tops: Array, pack: Callable[[Histogram], list[Pattern]], passed: float
) -> Spanned:
    """A span passes the samples of its emptiest rows on to the next: one row, or the share `passed` of them.

    The more it passes, the fuller the rows, and the more copies meet.
    """
    spans, count, patterns = spans.copy(), int(spans.max()) + 1, []
    for span in range(count):
        rows = np.flatnonzero(spans == span)
        counts = np.bincount(classes[rows], minlength=len(tops))
        used = np.flatnonzero(counts)
        own = [Pattern(used[each.classes].tolist(), each.copies) for each in pack(Histogram(tops[used], counts[used]))]
        if own and span < count - 1:
            own, left = _without_emptiest(own, tops, passed)
            by_class = rows[np.argsort(classes[rows], kind="stable")]
            spans[by_class[ranges(np.cumsum(counts) - left, left)]] += 1
        patterns += [Pattern([span * len(tops) + slot for slot in each.classes], each.copies) for each in own]
    return Spanned(spans * len(tops) + classes, patterns, count)


def _without_emptiest(patterns: list[Pattern], tops: Array, share: float) -> tuple[list[Pattern], Array]:
    """The patterns that stay, and how many samples of each class the rest held."""
    going, left = max(1, int(share * sum(each.copies for each in patterns))), np.zeros(len(tops), np.int64)
    kept = []
    for slots, copies in sorted(patterns, key=lambda each: tops[each.classes].sum()):
        if gone := min(going, copies):
            np.add.at(left, slots, gone)
            going -= gone
        if copies > gone:
            kept.append(Pattern(slots, copies - gone))
    return kept, left
