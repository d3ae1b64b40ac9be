"""The rows that one part gives to one block of a mix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...core.shape import Array, Sizes
from ...plans.population import Population
from ..source import Cut, Request
from .quotas import Draw, take_turn


def part_rows(
    read: Callable[[Cut], Population],
    own: Population,
    cut: Cut,
    passes: float,
    request: Request,
    draw: Draw,
    *,
    promptly: bool,
) -> Iterator[Population]:
    """`own` is the part's share of the block, as `read` gives it, and takes the fraction of a pass.

    The whole passes are laid end to end and cut into the blocks, so that a sample's copies lie in different ones.
    Of 3 blocks, with 2 passes, the second has the last third of one pass and the first third of the next.
    With `promptly`, a fraction f reaches every sample within 1/f epochs, rounded up.
    """
    whole, fraction = int(passes), float(f"{passes % 1:.9g}")
    most_epochs = 0 if whole else math.ceil(1 / fraction) if promptly and fraction else math.inf
    if cut.of == 1:
        yield _with_fraction(own, whole, 0, fraction, request, draw, most_epochs)
        return
    each, pieces = divmod(whole, cut.of)
    if each:
        yield _copies(read(Cut()), each, cut.number * each)
    copy, first = divmod(cut.number * pieces, cut.of)
    for start, stop, number in ((first, min(cut.of, first + pieces), copy), (0, first + pieces - cut.of, copy + 1)):
        if stop > start:
            piece = cut._replace(number=start, span=stop - start)
            yield _copies(own if piece == cut else read(piece), 1, each * cut.of + number)
    if fraction:
        yield _with_fraction(own, 0, whole, fraction, request, draw, most_epochs)


def joined(populations: Sequence[Population]) -> Population:
    """One population whose parts are these, in each of which every row is a member."""
    shards = [each.shards[each.shards > 0] for each in populations if each.shards is not None]
    bounded = any(each.real_sizes is not None for each in populations)
    return Population(
        sum(each.count for each in populations),
        _sizes([each.sizes for each in populations]),
        np.concatenate(shards),
        numbers=np.concatenate([each.stored(np.arange(each.count)) for each in populations]),
        real_sizes=_sizes([each.true_sizes for each in populations]) if bounded else None,
        parts=np.array([len(each) for each in shards]),
        marks={"copy": np.concatenate([each.marks["copy"] for each in populations])},
    )


def _sizes(parts: Sequence[Sizes | None]) -> Sizes | None:
    columns = [sizes.columns() for sizes in parts if sizes is not None]
    return Sizes(*map(np.concatenate, zip(*columns))) if columns else None


def _copies(population: Population, times: int | Array, first: int) -> Population:
    result = population.repeated(np.broadcast_to(times, len(population)), "copy")
    return replace(result, marks={"copy": result.marks["copy"] + np.int32(first)}) if first else result


def _with_fraction(
    population: Population,
    whole: int,
    first: int,
    fraction: float,
    request: Request,
    draw: Draw,
    most_epochs: float,
) -> Population:
    """Each member `whole` times, and those whose turn it is once more, planned as their group's longest."""
    if not (fraction and len(population)):
        return _copies(population, whole, first)
    sizes = None if population.sizes is None else population.member_sizes()
    strata = np.zeros(len(population), np.int8) if sizes is None else request.strata(sizes)
    lengths = np.ones(len(population), np.int8) if sizes is None else sizes.columns()[2]
    # A sample that fits no batch takes no turns, but must come once, to reach the handler.
    times, fitting = np.where(strata < 0, max(1, whole), whole), np.flatnonzero(strata >= 0)
    if not fitting.size:
        return _copies(population, times, first)
    turn = take_turn(strata[fitting], lengths[fitting], fraction, request.epoch, draw, most_epochs=most_epochs)
    times[fitting[turn.taken]] += 1
    result = _copies(population, times, first)
    if sizes is None:
        return result
    planned = np.arange(len(population)).repeat(times)  # for each row, the member whose size it is planned with
    planned[np.cumsum(times)[fitting[turn.taken]] - 1] = fitting[turn.longest]
    return replace(result, sizes=sizes.take(planned), real_sizes=result.sizes)
