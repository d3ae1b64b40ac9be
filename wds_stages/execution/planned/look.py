"""Resolves a stage's sizes for a planned source, from the first samples of each of its parts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...catalog.source import Leaf, Pipe, Request, Source
from ...catalog.tar.reader import Reader
from ...core.errors import NOT_THE_SAMPLE, ShardError
from ...sizing.axis import Axis
from ...sizing.measure import Measure
from ...sizing.resolve import LOOKED_AT, LOOKED_AT_BYTES, Example, resolve
from ..stages import Stage
from .pipes import as_stored, maps_values
from .samples import piped


def planned_axis(source: Source, stage: Stage, before: Sequence[Pipe]) -> Axis | None:
    """`before` are the steps between the source and the stage. Every rank looks at the same samples."""
    if (sizing := stage.sizing) is None:
        return None
    # Groups of one dataset share their shards, and so one look.
    leaves = {(id(leaf.source.shards), leaf.pipes): leaf for leaf in source.leaves()}.values()
    if any(map(maps_values, [*before, *(pipe for leaf in leaves for pipe in leaf.pipes)])):
        sizing = sizing.behind_maps()

    for leaf in leaves if sizing.others else ():
        leaf.source.shards.load([] if leaf.source.joined else sizing.columns)  # so that one pass measures them all

    def look(column: Measure) -> list[Example]:
        count = max(2, min(LOOKED_AT, 4 * LOOKED_AT // len(leaves)))
        return [example for leaf in leaves for example in _examples(leaf, column, count, stage, before)]

    return resolve(replace(sizing, column=as_stored(sizing.column, before)), look)


def _examples(leaf: Leaf, column: Measure, count: int, stage: Stage, before: Sequence[Pipe]) -> list[Example]:
    source, shards, examples = leaf.source, leaf.source.shards, []
    source.extent(Request(column, Request.bare().strata))  # so that one pass over the shards indexes and measures
    number = int(np.flatnonzero(shards.counts)[0])
    try:
        with contextlib.closing(Reader(shards)) as reader:
            samples = list(reader.shard(number).first(count, LOOKED_AT_BYTES))
    except NOT_THE_SAMPLE:
        raise
    except ShardError:  # the handler is told when the shard is reached
        return []
    source.complete(shards.starts[number] + np.arange(len(samples)), samples)
    # A function whose sizes are kept is not run again.
    kept = column.size_id and not source.joined and shards.columns(np.array([number]), [column])[0].in_unit(column.unit)
    for at, sample in enumerate(samples):
        if isinstance(sample, dict) and not (kept and at in kept.problems):
            with contextlib.suppress(Exception):  # the handler is told when it is planned
                size = kept.sizes[at] if kept else column(sample)
                examples.append(stage.example(sample, size, functools.partial(_given, sample, [*leaf.pipes, *before])))
    return examples


def _given(sample: dict[str, Any], pipes: Sequence[Pipe]) -> Any:
    return piped(dict(sample), pipes)[0]
