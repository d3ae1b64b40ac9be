"""What a kind of bucket must offer, and how any kind is applied to many samples.

Buckets may draw at random. Each shape must still get as many samples in every epoch.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array, Measures, Shape, Sizes, as_shape
from ..overrides import shortcut


class Buckets(Protocol):
    """Maps a sample's size to the shape it is batched at. Implement this for a kind of your own.

    Some more members are optional. `measures` ("picture" or "length") says which media field to look
    for. `assign_all(sizes, rng)` returns (a label for each sample, the shape of each label) and makes
    planning fast; how many samples get each label must not depend on `rng`. A subclass that overrides
    `assign` alone is planned through it. Buckets that draw may have `strata(sizes)`, equal numbers for sizes
    that draw alike, which lets a mix rotate among them.
    """

    @property
    def shapes(self) -> Sequence[Shape]:
        """The shapes that samples can be given."""

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The shape for a sample of this size. Raise ValueError for one that has no place."""


def measures(buckets: Buckets) -> Measures:
    return getattr(buckets, "measures", "any")


def measuring(buckets: Buckets) -> dict[str, Any]:
    """How these buckets want sizes taken: by which `axes`, or at what `fps`."""
    return dict(buckets.measuring()) if hasattr(buckets, "measuring") else {}


def assign_one(buckets: Buckets, size: Shape, rng: np.random.Generator) -> Shape:
    shape = buckets.assign(size, rng)
    return shape if type(shape) is Shape else as_shape("the result of assign", shape)


def assign_all(buckets: Buckets, sizes: Sizes, rng: np.random.Generator) -> Assigned:
    if (in_bulk := shortcut(buckets, "assign_all", "assign")) is None:
        return fresh_draws(functools.partial(outcome_of, buckets), sizes, rng)
    return with_refusals(buckets, sizes, *in_bulk(sizes, rng))


def may_draw(buckets: Buckets, sizes: Sizes) -> bool:
    """Whether any of these sizes gets its shape by lot."""
    if in_bulk := shortcut(buckets, "assign_all", "assign"):
        return draws(functools.partial(in_bulk, sizes))
    return any(draws(functools.partial(outcome_of, buckets, size)) for size, _ in by_size(sizes))


def with_refusals(buckets: Buckets, sizes: Sizes, labels: Array, shapes: Sequence[Shape]) -> Assigned:
    """Adds why each sample with a label of -1 has no bucket."""
    why = functools.cache(lambda size: outcome_of(buckets, size, generator("assign")))
    reasons = {row: why(sizes[row]) for row in np.flatnonzero(labels < 0).tolist()}
    refused = {row: text if isinstance(text, str) else no_bucket("assign_all gave -1") for row, text in reasons.items()}
    return Assigned(labels, list(shapes), refused)


def outcome_of(buckets: Buckets, size: Shape, rng: np.random.Generator) -> Outcome:
    try:
        return assign_one(buckets, size, rng)
    except ValueError as error:
        return no_bucket(error)


def no_bucket(why: object) -> str:
    return f"fits no bucket ({why}); change the buckets"


# A sample's shape, or why it has none.
Outcome: TypeAlias = Shape | str
Assign: TypeAlias = Callable[[Shape, np.random.Generator], Outcome]

# Sizes that get the same shapes from this many seeds are likely to get the same from any.
_PROBES = 4


class Assigned(NamedTuple):
    labels: Array  # -1 for a sample that is refused
    shapes: list[Shape]  # by label
    refused: dict[int, str]  # why, by row


def fresh_draws(assign: Assign, sizes: Sizes, rng: np.random.Generator) -> Assigned:
    """The n-th smallest sample draws with the seed n; then `rng` pairs samples that may trade their seeds.

    A pair trades only if each then gets the very shape that the other had. So the counts stay, and every shape is
    one that `assign` gave that size. If 600x800 drew 256² with the seed 0 and 610x790 drew 512² with the seed 1,
    they trade if 600x800 draws 512² with the seed 1 and 610x790 draws 256² with the seed 0.
    """
    rows: list[Array] = []
    outcomes: list[Outcome] = []  # this and the next are in order of size
    size_at: list[Shape] = []
    peers: dict[tuple[Outcome, ...], list[int]] = {}
    for size, same in by_size(sizes):
        places = range(len(outcomes), len(outcomes) + len(same))
        if draws(functools.partial(assign, size)):
            outcomes += [assign(size, _seeded(place)) for place in places]
            peers.setdefault(tuple(assign(size, _seeded(-1 - n)) for n in range(_PROBES)), []).extend(places)
        else:
            outcomes += [assign(size, _seeded(0))] * len(same)
        size_at += [size] * len(same)
        rows.append(rng.permutation(same))
    found = _numbered(outcomes)
    for places_alike in peers.values():
        for a, b in _pairs(places_alike, rng):
            if size_at[a] != size_at[b] and outcomes[a] != outcomes[b]:
                traded = assign(size_at[a], _seeded(b)), assign(size_at[b], _seeded(a))
                if traded == (outcomes[b], outcomes[a]):
                    outcomes[a], outcomes[b] = traded
    alone = sum(len(places) == 1 and len(set(probed)) > 1 for probed, places in peers.items())
    if alone > len(sizes) / 2:
        warnings.warn(
            f"{alone} of {len(sizes)} samples get the same draw from assign in every epoch, since no other sample "
            "is offered the same shapes and an epoch's length must not change; draw among fewer shapes",
            stacklevel=2,
        )
    order, labels = np.concatenate(rows), np.empty(len(sizes), np.int32)
    labels[order] = [found.get(outcome, -1) for outcome in outcomes]
    refused = {row: outcome for row, outcome in zip(order.tolist(), outcomes) if isinstance(outcome, str)}
    return Assigned(labels, [shape for shape in found if isinstance(shape, Shape)], refused)


def draws(job: Callable[[np.random.Generator], object]) -> bool:
    """Whether a job uses its generator."""
    rng = _seeded(0)
    before = rng.bit_generator.state
    job(rng)
    return bool(rng.bit_generator.state != before)


def _seeded(number: int) -> np.random.Generator:
    return generator("assign", number)


def _numbered(outcomes: Sequence[Outcome]) -> dict[Outcome, int]:
    shapes = sorted(outcome for outcome in set(outcomes) if isinstance(outcome, Shape))
    return {shape: label for label, shape in enumerate(shapes)}


def _pairs(places: Sequence[int], rng: np.random.Generator) -> list[list[int]]:
    """Random pairs. Each sits out one time in len(places), or else two peers would trade in every epoch."""
    pairs = rng.permutation(places)[: len(places) // 2 * 2].reshape(-1, 2)
    kept: list[list[int]] = pairs[rng.random(len(pairs)) * len(places) >= 1].tolist()
    return kept


def by_size(sizes: Sizes) -> Iterator[tuple[Shape, Array]]:
    """Each distinct size, rising, and the rows that have it.

    >>> [(size.length, rows.tolist()) for size, rows in by_size(Sizes(length=[7, 3, 7]))]
    [(3, [1]), (7, [0, 2])]
    """
    if not len(sizes):
        return
    columns = [_narrowed(column) for column in sizes.columns()]
    order = np.lexsort(columns[::-1])
    changes = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    for rows in np.split(order, np.flatnonzero(changes) + 1):
        yield sizes[rows[0]], rows


def own_sizes(sizes: Sizes) -> tuple[Array, list[Shape]]:
    """A label for each row, and the distinct sizes, rising."""
    labels, shapes = np.empty(len(sizes), np.int32), []
    for label, (size, rows) in enumerate(by_size(sizes)):
        labels[rows] = label
        shapes.append(size)
    return labels, shapes


def _narrowed(column: Array) -> Array:
    """NumPy sorts integers of up to 16 bits by radix, which is several times faster."""
    return column.astype(np.min_scalar_type(column.max())) if column.dtype.kind == "i" and column.min() >= 0 else column
