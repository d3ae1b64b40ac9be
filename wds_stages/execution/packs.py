"""The stage that packs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.checks import function, whole
from ..core.cost import Cost
from ..core.errors import Handler
from ..core.shape import Measures, Shape
from ..media.collated import reads_of
from ..media.fields import fields_of
from ..media.image.fit import fit_image
from ..media.kinds import IMAGE, kind_of
from ..media.measure import Measure, SizeSpec
from ..media.packed import PackCollate
from ..media.patches import PatchCollate
from ..rules.packs import MOST_ROWS, PackRule, squared_length
from ..rules.patch_grid import PatchGrid
from .finish import Collate, Transform
from .lengths import measuring_collated, overlong_of
from .stage import Stage


@dataclass(frozen=True)
class _OnGrid:
    """Where `size=` gave only a length, measures the picture for the transform."""

    transform: Transform
    grid: PatchGrid
    measure: Measure

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        if shape.hw == (1, 1) and any(kind_of(*field) is IMAGE for field in fields_of(sample).items()):
            shape = self.grid.assign(self.measure(sample))._replace(length=shape.length)
        return self.transform(sample, shape, rng)


def pack_batched(
    capacity: float,
    *,
    rows: int = 1,
    max_samples: int | None = None,
    grid: PatchGrid | None = None,
    size: SizeSpec = None,
    size_id: str | None = None,
    overlong: str = "error",
    cost: Cost | None = None,
    transform: Transform | None = None,
    collate: Collate | None = None,
    remainder: str = "partial",
    buffer_bytes: int = 512 << 20,
    seed: int = 0,
    handler: Handler | None = None,
) -> Stage:
    """A stage whose batches are `rows` rows, each of whole samples whose lengths sum to at most `capacity`.

    Batches carry `__row__`, each sample's row. The arguments not listed are those of `bucket_batched`.

    Args:
        max_samples: the most in a row.
        grid: packs pictures, whose length is then their count of patches, or a greater one that `size` gives.
        overlong: what becomes of a sample over the capacity: "error" (to the handler), "truncate", "window" (a
            fresh one in each epoch) or "split". All but the first add `__span__`, each sample's (start, stop).
        cost: of one sample, from `Shape(length=...)`; by default its length squared. A plan balances the ranks by it.
        transform: is given each sample's own shape. For `patch_collate` it is by default `fit_image(crop="none")`.
        collate: is given a list of rows, each a list of samples. By default `pack_collate`, or with a grid
            `patch_collate`.

    >>> samples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}, {"input_ids": [6]}, {"input_ids": [7]}]
    >>> sorted(next(pack_batched(4, rows=2)(samples))["input_ids"].tolist())
    [[1, 2, 3, 6], [4, 5, 7, 0]]
    """
    too_long = overlong_of("capacity", capacity, overlong, transform)
    if too_long is None:
        raise ValueError("capacity must be a number above zero, not None")
    if cost is not None:
        function("cost", cost)
    most = None if max_samples is None else whole("max_samples", max_samples)
    named = size if isinstance(size, str) and "json." not in size and ";" not in size else None
    stated = callable(size) or ("length" in size if isinstance(size, Mapping) else "json." in str(size))
    rule = PackRule(
        too_long,
        whole("rows", rows, most=MOST_ROWS),
        most,
        grid,
        stated and grid is not None,
        cost or squared_length,
        remainder,
    )
    measures: Measures = "length" if grid is None else "any" if stated else "picture"
    if reads_of(collate).keys and not isinstance(collate, PackCollate):
        raise TypeError("dict_collate_and_pad cannot collate rows; pass collate=pack_collate(...), or leave it out")
    if collate is None:
        collate = PackCollate(None, prefer=named) if grid is None else PatchCollate(grid.patch, "image")
    if grid is not None and isinstance(collate, PatchCollate):
        if collate.patch != grid.patch:
            raise ValueError(
                f"the grid has patches of {grid.patch} and the collate of {collate.patch}; make them equal"
            )
        transform = transform or fit_image(named, output="tensor", crop="none", key=collate.key)
    measure = measuring_collated(
        Measure(size, measures, size_id=size_id).taken_by(transform), transform, collate, bounded=True
    )
    if grid is not None and stated and callable(transform) and transform is not fit_image:  # type: ignore[comparison-overlap]
        transform = _OnGrid(transform, grid, Measure(None, "picture").taken_by(transform))
    return Stage(rule, transform, collate, seed, handler, measure, whole("buffer_bytes", buffer_bytes))
