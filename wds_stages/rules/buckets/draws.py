"""Plans with any `assign`, though it may draw at random, so that each shape's count is the same in every epoch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array, Shape, Sizes
from .distinct import by_size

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


def fixed_draws(assign: Assign, sizes: Sizes, rng: np.random.Generator) -> Assigned:
    """The draws of version 0.1, in which only samples of the very same size traded shapes."""
    fixed = generator("assign")
    labels = np.full(len(sizes), -1, np.int32)
    found: dict[Shape, int] = {}
    refused: dict[int, str] = {}
    for size, rows in by_size(sizes):
        before = fixed.bit_generator.state
        drawn = [assign(size, fixed)]
        while len(drawn) < len(rows) and isinstance(drawn[-1], Shape) and fixed.bit_generator.state != before:
            drawn.append(assign(size, fixed))
        if isinstance(drawn[-1], str):
            refused.update(dict.fromkeys(rows.tolist(), drawn[-1]))
        else:
            labels[rows] = rng.permutation([found.setdefault(s, len(found)) for s in drawn if isinstance(s, Shape)])
    return Assigned(labels, list(found), refused)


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
