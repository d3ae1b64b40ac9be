"""Draws among tiers by fixed quotas, so that each shape's count is the same in every epoch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.shape import Array


def kinds_of(offers: Array) -> Array:
    """A number for each row of `offers` (pictures × tiers; labels from -1), equal for equal rows."""
    kinds = np.zeros(len(offers), np.int64)
    for labels in offers.T:
        codes = kinds * (int(labels.max(initial=0)) + 2) + labels + 1
        kinds = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    return kinds


def draw_by_quota(offers: Array, weights: Sequence[float], rng: np.random.Generator) -> Array:
    """One of each picture's offers. Pictures with the same offers share a quota, and `rng` says who gets which.

    With weights 1 and 3, four pictures that are offered the shapes [2, 7] get one 2 and three 7s, and a picture
    that is offered [5, -1] gets 5.
    """
    kinds = kinds_of(offers)
    order = rng.permutation(len(kinds))
    order = order[np.argsort(kinds[order].astype(np.min_scalar_type(kinds.max())), kind="stable")]
    labels = np.full(len(kinds), -1, np.int32)
    # What rounding has kept from each tier so far, among the pictures that fit the same tiers.
    owed: dict[bytes, Array] = {}
    for rows in np.split(order, np.cumsum(np.bincount(kinds))[:-1]):
        offered = offers[rows[0]]
        if (open_tiers := offered >= 0).any():
            shares = np.array(weights)[open_tiers]
            due = owed.get(open_tiers.tobytes(), 0) + len(rows) * shares / shares.sum()
            counts = _whole_numbers(due, len(rows))
            owed[open_tiers.tobytes()] = due - counts
            labels[rows] = offered[open_tiers].repeat(counts)
    return labels


def _whole_numbers(due: Array, total: int) -> Array:
    """Counts of at least 0 that sum to `total`, as near to `due` as can be."""
    counts: Array = np.maximum(0, np.floor(due) - 1).astype(np.int64)
    for _ in range(total - counts.sum()):
        counts[np.argmax(due - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(np.where(counts, counts - due, -np.inf))] -= 1
    return counts
