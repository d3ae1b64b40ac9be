"""What a kind of bucket must offer, and how any kind is applied to many samples."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array, Measures, Shape, Sizes, as_shape
from ..overrides import shortcut
from .distinct import by_size
from .draws import Assigned, Outcome, draws, fixed_draws, fresh_draws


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


def assign_all(buckets: Buckets, sizes: Sizes, rng: np.random.Generator, *, released: bool = False) -> Assigned:
    """`released` asks for the labels of version 0.1, to finish an epoch that it began."""
    if released and hasattr(buckets, "released"):
        buckets = buckets.released()
    in_bulk = getattr(buckets, "assign_all", None) if released else shortcut(buckets, "assign_all", "assign")
    if in_bulk is None:
        return (fixed_draws if released else fresh_draws)(functools.partial(_outcome, buckets), sizes, rng)
    labels, shapes = in_bulk(sizes, rng)
    return Assigned(labels, list(shapes), _refusals(buckets, sizes, labels))


def may_draw(buckets: Buckets, sizes: Sizes) -> bool:
    """Whether any of these sizes gets its shape by lot."""
    if in_bulk := shortcut(buckets, "assign_all", "assign"):
        return draws(functools.partial(in_bulk, sizes))
    return any(draws(functools.partial(_outcome, buckets, size)) for size, _ in by_size(sizes))


def _refusals(buckets: Buckets, sizes: Sizes, labels: Array) -> dict[int, str]:
    """Why each sample with a label of -1 has no bucket."""
    why = functools.cache(lambda size: _outcome(buckets, size, generator("assign")))
    reasons = {row: why(sizes[row]) for row in np.flatnonzero(labels < 0).tolist()}
    return {row: text if isinstance(text, str) else no_bucket("assign_all gave -1") for row, text in reasons.items()}


def _outcome(buckets: Buckets, size: Shape, rng: np.random.Generator) -> Outcome:
    try:
        return assign_one(buckets, size, rng)
    except ValueError as error:
        return no_bucket(error)


def no_bucket(why: object) -> str:
    return f"fits no bucket ({why}); change the buckets"
