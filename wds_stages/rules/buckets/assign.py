"""What a kind of bucket must offer, and how any kind is applied to many samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ...core.seeds import generator
from ...core.shape import Array, Measures, Shape, Sizes, as_shape


class Buckets(Protocol):
    """Maps a sample's size to the shape it is batched at. Implement this for a kind of your own.

    Two more members are optional. `measures` ("picture" or "length") says which media field to look
    for. `assign_all(sizes, rng)` returns (a label for each sample, the shape of each label) and makes
    planning fast; how many samples get each label must not depend on `rng`.
    """

    @property
    def shapes(self) -> Sequence[Shape]:
        """The shapes that samples can be given."""

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        """The shape for a sample of this size. Raise ValueError for one that has no place."""


def measures(buckets: Buckets) -> Measures:
    return getattr(buckets, "measures", "any")


def assign_one(buckets: Buckets, size: Shape, rng: np.random.Generator) -> Shape:
    shape = buckets.assign(size, rng)
    return shape if type(shape) is Shape else as_shape("the result of assign", shape)


def assign_all(buckets: Buckets, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, list[Shape], dict[int, str]]:
    """A label for each sample (-1: refused), each label's shape, and the reason for each refusal."""
    if hasattr(buckets, "assign_all"):
        labels, shapes = buckets.assign_all(sizes, rng)
        return labels, list(shapes), {}
    # The draws are the same in every epoch, so that the length is too; `rng` only says who gets which.
    fixed = generator("assign")
    _, firsts, kinds = np.unique(np.stack(sizes.columns(), 1), axis=0, return_index=True, return_inverse=True)
    kinds = kinds.reshape(-1)
    labels = np.full(len(sizes), -1, np.int32)
    found: dict[Shape, int] = {}
    refused: dict[int, str] = {}
    for first, rows in zip(firsts, np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum())):
        size, before = sizes[first], fixed.bit_generator.state
        try:
            drawn = [assign_one(buckets, size, fixed)]
            if fixed.bit_generator.state != before:
                drawn += [assign_one(buckets, size, fixed) for _ in rows[1:]]
        except ValueError as error:
            refused.update(dict.fromkeys(rows.tolist(), no_bucket(error)))
        else:
            labels[rows] = rng.permutation([found.setdefault(shape, len(found)) for shape in drawn])
    return labels, list(found), refused


def no_bucket(error: Exception) -> str:
    return f"fits no bucket ({error}); change the buckets"
