"""Packs samples with several lengths into layers: one row for each rank, all of which cost about the same.

Samples with an image are spread so that their rows have equal work on the other axes, and text fills the rest. Rows
exchange samples until none is overfull. Then rows of like cost form a layer, in which all or none have an image.

A table has a row for each sample and a column for each axis. A sample's signature says on which axes it is not 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..core.shape import Array
from .order import ranges
from .packing import classify, count_rows
from .packing_epoch import RowSettings, dealt, sorted_places

# A row with images gets at least so many if there are enough, since a few can add up to equal work and one cannot.
_IN_A_ROW = 8
# Samples whose lengths agree in so many leading bits may change places, so that ranks read their own. If the rows
# then cannot be made to fit, the next is tried. The first is for few samples, and would unbalance many ranks.
_BITS, _FEW_RANKS, _FEW_SAMPLES = (2, 7, 9), 4, 5000
_OUTLIER = 1.05  # times as long as the sample that is a layer further down
# Above so many samples, they are packed in groups of about so many.
_MANY, _GROUP = 400_000, 16
# A row that costs no more than this over its layer's mean is left alone.
_UNEVEN = 0.006
# The exchanges that two rows try in a round. Where few rows need one, each tries more.
_LEAST_TRIED, _TRIED_A_ROUND = 16, 30_000
_ROUNDS, _PATIENCE = 900, 45  # for the rows to fit, and for a tenth of what is over to go
_MOST_TRIED = 4_000_000  # for balance
_OVERFULL, _AWAY = 1000.0, 2e-5  # the weights of being overfull and of an exchange, beside a squared imbalance


def signatures(table: Array) -> Array:
    result: Array = (table[:, 1:] > 0) @ (1 << np.arange(table.shape[1] - 1))
    return result


def pack_rows(table: Array, capacities: Array, rng: np.random.Generator | None = None) -> Array:
    """Each sample's row, numbered from 0. With no `rng`, the rows' number follows from the lengths alone."""
    if not _others_bind(table, capacities):
        classes, _, patterns = RowSettings(float(capacities[0]), 1, None, "partial").pack(table[:, 0], rng)
        copies = np.array([pattern.copies for pattern in patterns])
        sizes = np.array([len(pattern.classes) for pattern in patterns])
        slots = np.concatenate([pattern.classes for pattern in patterns]).astype(classes.dtype)
        slots = slots[ranges((np.cumsum(sizes) - sizes).repeat(copies), sizes.repeat(copies))]
        rows, order = np.empty(len(table), np.int64), rng.permutation(len(table)) if rng else np.arange(len(table))
        rows[order[np.argsort(classes[order], kind="stable")]] = np.arange(copies.sum()).repeat(sizes.repeat(copies))[
            np.argsort(slots, kind="stable")
        ]
        return rows
    return _pack_vectors(table / capacities * (1 + 1e-12 * (table < capacities)))


def _pack_vectors(shares: Array) -> Array:
    """From the largest down, samples go to the emptiest rows. What finds no room is packed in further rows."""
    rows, left, first = np.empty(len(shares), np.int64), np.argsort(-shares.max(1), kind="stable"), 0
    while len(left):
        loads = np.zeros((min(len(left), math.ceil(shares[left].sum(0).max() * 1.004)), shares.shape[1]))
        refused = []
        for chunk in np.array_split(left, -(-len(left) // max(1, len(loads) // 4))):
            for attempt in range(3):
                score = loads.max(1) if attempt == 0 else (loads + shares[chunk].mean(0)).max(1)
                own = np.argpartition(score, len(chunk) - 1)[: len(chunk)]
                # A sample that is heavy on the other axes goes to a row that is light on them; later, by size.
                by = (_lean(shares[chunk]), _lean(loads[own])) if attempt == 0 else (shares[chunk].max(1), score[own])
                chunk, own = chunk[np.argsort(-by[0], kind="stable")], own[np.argsort(by[1], kind="stable")]
                fits = (loads[own] + shares[chunk] <= 1).all(1)
                loads[own[fits]] += shares[chunk[fits]]
                rows[chunk[fits]] = first + own[fits]
                if not len(chunk := chunk[~fits]):
                    break
            refused.append(chunk)
        left, first = np.concatenate(refused), first + len(loads)
    return np.unique(rows, return_inverse=True)[1]


def _lean(shares: Array) -> Array:
    lean: Array = shares[:, 1:].max(1) - shares[:, 0]
    return lean


def count_apart(table: Array, capacities: Array) -> Array:
    """The rows of each signature in `rows_apart`."""
    if _others_bind(table, capacities):
        return np.bincount(rows_apart(table, capacities)[1])
    kinds, settings = signatures(table), RowSettings(float(capacities[0]), 1, None, "partial")
    own = (table[kinds == kind, 0] for kind in range(kinds.max() + 1))
    return np.array([len(lengths) and count_rows(settings.pack(lengths).patterns) for lengths in own])


def _others_bind(table: Array, capacities: Array) -> bool:
    """Whether a row may fill up on another axis than the first."""
    shares = (
        table[:, axis] * capacities[0] > table[:, 0] * most
        for axis, most in enumerate(capacities)
        if axis and most < math.inf
    )
    return any(each.any() for each in shares)


class Layers(NamedTuple):
    """Every sample in a row, and the marked repeats. A row is its layer × the ranks + its rank."""

    samples: Array
    rows: Array
    filler: Array
    total: int  # of the layers


def rows_apart(table: Array, capacities: Array) -> tuple[Array, Array]:
    """A packing in which each row has one signature or is known to have several: each sample's row, each row's."""
    kinds, rows, first = signatures(table), np.empty(len(table), np.int64), 0
    if _others_bind(table, capacities):
        order = np.lexsort(table.T)
        rows[order] = pack_rows(table[order], capacities)
    else:
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            own = np.flatnonzero(kinds == kind)
            rows[own] = first + pack_rows(table[own], capacities)
            first = int(rows[own].max()) + 1
    of_row = np.zeros(rows.max() + 1, np.int64)
    np.bitwise_or.at(of_row, rows, kinds)
    return rows, of_row


def plain_layers(table: Array, costs: Array, capacities: Array, world_size: int) -> Layers:
    """Never fails: `rows_apart`, with the rows of each signature in layers by their cost."""
    rows, kinds = rows_apart(table, capacities)
    order = np.lexsort((-np.bincount(rows, costs), kinds))
    counts = np.bincount(kinds)
    layers = -(-counts // world_size)
    places = np.empty(len(order), np.int64)
    places[order] = ranges((np.cumsum(layers) - layers) * world_size, counts)
    return _filled(np.arange(len(table)), places[rows], np.zeros(len(table), bool), int(layers.sum()), world_size)


def _filled(samples: Array, rows: Array, filler: Array, count: int, world_size: int) -> Layers:
    """A rank with no row repeats the first row of its layer."""
    sizes = np.bincount(rows, minlength=count * world_size)
    empty = np.flatnonzero(sizes == 0)
    model = empty // world_size * world_size + (sizes > 0).reshape(count, -1).argmax(1)[empty // world_size]
    copies = (
        np.argsort(rows, kind="stable")[ranges((np.cumsum(sizes) - sizes)[model], sizes[model])]
        if len(empty)
        else empty
    )
    rows = np.append(rows, empty.repeat(sizes[model]))
    return Layers(np.append(samples, samples[copies]), rows, np.append(filler, np.ones(len(copies), bool)), count)


def stretched(layers: Layers, count: int, world_size: int) -> Layers:
    """With more layers, each of which takes half the ranks' rows of another."""
    while more := min(count - layers.total, layers.total):
        layer, rank = np.divmod(layers.rows, world_size)
        moving = (layer < more) & (rank >= -(-world_size // 2))
        again = np.flatnonzero((layer < more) & (world_size == 1))  # a lone rank's row is repeated
        rows = np.append(layers.rows + moving * layers.total * world_size, layers.rows[again] + layers.total)
        samples, filler = np.append(layers.samples, layers.samples[again]), np.append(layers.filler, again >= 0)
        layers = _filled(samples, rows, filler, layers.total + more, world_size)
    return layers


@dataclass
class Balancing:
    """`table` is in reading order. `costs` are the first axis's, and each other axis is balanced by its sum."""

    table: Array
    costs: Array
    capacities: Array
    world_size: int
    rng: np.random.Generator

    def fitted(self, count: int) -> Rows | None:
        """The samples in so many layers' rows, or None if they do not fit."""
        kinds, ranks = signatures(self.table), self.world_size
        group = 1 if len(kinds) <= _MANY else _group_size(ranks)
        # A signature is made up with repeats of its shortest sample, to whole groups and to one for each rank.
        counts, repeats = np.bincount(kinds), []
        for kind in np.flatnonzero(counts).tolist():
            if lacking := (wanted := max(counts[kind], ranks * bool(kind))) + -wanted % group - counts[kind]:
                own = np.flatnonzero(kinds == kind)
                repeats.append(own[self.table[own, 0].argmin()].repeat(lacking))
        originals = np.concatenate([np.arange(len(kinds)), *repeats])
        table, kinds = self.table[originals], kinds[originals]
        placed = self._spread(table, kinds, count) if group == 1 else self._in_groups(table, kinds, count, group)
        if placed is None:
            return None
        rows = Rows(self, originals, placed, count * ranks)
        return rows if rows.make_fit() else None

    def _in_groups(self, table: Array, kinds: Array, count: int, size: int) -> Array | None:
        """Each sample's row. Groups of nearly equal samples are packed as one, and each such row stands for `size`."""
        others = table[:, 1:] @ (0.9 / table.shape[1] / np.maximum(table[:, 1:].max(0), 1e-30))
        ticks = table[:, 0] * (1 if (table[:1000, 0] % 1 == 0).all() else 2**16 / table[:, 0].max())
        groups = np.argsort(kinds * (ticks.max() + 2) + np.ceil(ticks) + others).reshape(-1, size)
        longest = np.stack([column[groups].max(1) for column in table.T], 1)
        ranks = max(1, self.world_size // size)
        job = Balancing(longest, np.ones(len(groups)), self.capacities, ranks, self.rng)
        placed = job._spread(longest, kinds[groups[:, 0]], layers := count * self.world_size // (size * ranks))
        if placed is None or not (packed := Rows(job, np.arange(len(groups)), placed, layers * ranks)).make_fit():
            return None
        rows = np.empty(len(table), np.int64)
        rows[groups] = packed.of_samples()[:, None] * size + np.arange(size)
        return rows

    def _spread(self, table: Array, kinds: Array, count: int) -> Array | None:
        """Each sample's row. Each signature but 0 has layers of its own, and text goes wherever there is room."""
        ranks, capacity = self.world_size, self.capacities[0]
        rows, used = np.empty(len(table), np.int64), np.zeros(count * ranks)
        order = np.argsort(-table[:, 0], kind="stable")
        text, *others = (order[kinds[order] == kind] for kind in [0, *np.flatnonzero(np.bincount(kinds)[1:]) + 1])
        if (wanted := self._layers_of([table[own] for own in others], count, text=bool(len(text)))) is None:
            return None
        blocks = np.split(np.arange(len(used)), np.cumsum(wanted) * ranks)
        reserved = np.zeros(len(used))
        for own, block in zip(others, blocks):
            reserved[block] = table[own, 0].sum() / len(block)
        # Long texts go first, while there is room for them anywhere.
        long = int(np.count_nonzero(table[text, 0] > (capacity - reserved.mean()) / 12))
        rows[text[:long]] = self._long_texts(table[text[:long], 0], reserved)
        used += np.bincount(rows[text[:long]], table[text[:long], 0], len(used))
        for own, block in zip(others, blocks):
            limits = np.append(capacity, np.maximum(table[own, 1:].sum(0) / len(block), 1e-30))
            own = own[np.argsort(-(table[own] / limits).max(1), kind="stable")]
            loads = np.zeros((len(block), table.shape[1]))
            loads[:, 0] = used[block]
            rows[own] = block[_to_emptiest(table[own], loads, limits, self.rng)]
            used += np.bincount(rows[own], table[own, 0], len(used))
        rows[text[long:]] = _to_emptiest(table[text[long:], :1], used[:, None], np.ones(1), self.rng)
        return rows

    def _layers_of(self, tables: Sequence[Array], count: int, *, text: bool) -> Array | None:
        """How many layers each signature but 0 gets. They take all, unless that would leave a row too few samples."""
        most = np.array([len(table) // self.world_size for table in tables], np.int64)
        least = np.array(
            [math.ceil((each.sum(0) / self.capacities).max() / self.world_size) for each in tables], np.int64
        )
        if least.sum() > count or (most < least).any():
            return None
        if text and most.sum() < count * _IN_A_ROW // 3:
            most = np.clip(np.maximum(most // _IN_A_ROW, np.ceil(least * 1.3).astype(np.int64)), least, most)
        more = np.append(0, np.cumsum(most - least))
        wanted: Array = least + np.diff(more * min(more[-1], count - least.sum()) // max(1, more[-1]))
        return wanted

    def _long_texts(self, lengths: Array, reserved: Array) -> Array:
        """Their rows. `reserved` is what images will take of each.

        The very longest are few and differ much. So the next longest join them in one layer, until its rows cost
        about the same; and likewise in the next layer.
        """
        rows, loads, ranks, done = np.empty(len(lengths), np.int64), reserved.copy(), self.world_size, 0
        for stop in range(len(loads), 0, -ranks):
            if len(lengths) - done <= ranks or lengths[done] < _OUTLIER * lengths[done + ranks - 1]:
                break
            costs, most = np.zeros(ranks), lengths[done] ** 2
            while done < len(lengths):
                # Images can give way a little.
                room = self.capacities[0] - loads[stop - ranks : stop] + reserved[stop - ranks : stop] / 4
                own = int(np.argmin(np.where(room >= lengths[done], costs, np.inf)))
                if room[own] < lengths[done] or costs[own] + lengths[done] ** 2 / 2 > most:
                    break
                rows[done], costs[own] = stop - ranks + own, costs[own] + lengths[done] ** 2
                loads[rows[done]] += lengths[done]
                done += 1
        rows[done:] = _to_emptiest(lengths[done:, None], loads[:, None], np.ones(1), self.rng)
        return rows


def _group_size(ranks: int) -> int:
    """Near `_GROUP`, and such that a layer is whole groups, or a group is whole layers."""
    sizes = [size for size in range(_GROUP // 2, max(ranks, _GROUP) + 1) if not (size % ranks and ranks % size)]
    return min(sizes, key=lambda size: abs(size - _GROUP))


def _to_emptiest(table: Array, loads: Array, limits: Array, rng: np.random.Generator) -> Array:
    """For samples from the largest down, the row that is emptiest on its fullest axis, for many rows at a time."""
    rows, loads, start = np.empty(len(table), np.int64), loads + rng.random((len(loads), 1)) * 1e-9, 0
    while start < len(table):
        # Small chunks matter most at the end, where the last differences are made up.
        size = max(1, len(loads) // (8 if len(table) - start < 3 * len(loads) else 3))
        chunk = table[start : start + size]
        fullness = functools.reduce(np.maximum, (loads / limits).T)
        own = np.argpartition(fullness, len(chunk) - 1)[: len(chunk)]
        rows[start : start + size] = own = own[np.argsort(fullness[own], kind="stable")]
        loads[own] += chunk
        start += size
    return rows


class Rows:
    """The slots of all rows, some of them empty, and each row's load: its lengths, its cost and its samples.

    Repeats are numbered after the samples, and the last number stands for an empty slot.
    """

    def __init__(self, job: Balancing, originals: Array, rows: Array, count: int) -> None:
        self.job, self.rng, self.ranks, self.axes = job, job.rng, job.world_size, job.table.shape[1]
        self.originals, self.limits = originals, job.capacities * (1 + 1e-12)
        self.weights = np.zeros((len(originals) + 1, self.axes + 2))
        self.weights[:-1, : self.axes], self.weights[:-1, -2:] = job.table[originals], 1
        self.weights[:-1, -2] = job.costs[originals]
        filled = np.bincount(rows, minlength=count)
        self.sizes = filled + np.maximum(2, filled // 4)
        self.starts, self.slots = np.cumsum(self.sizes) - self.sizes, np.full(self.sizes.sum(), len(originals))
        self.slots[ranges(self.starts, filled)] = sorted_places(rows.copy())[1]
        self.loads = np.stack([np.bincount(rows, column, count) for column in self.weights[:-1].T], 1)

    def make_fit(self) -> bool:
        """Overfull rows exchange samples with others. Returns whether all fit in the end."""
        stalled, least = 0, math.inf
        for _ in range(_ROUNDS):
            if not (over := self._overfull(self.loads)).any():
                return True
            stalled, least = (0, over.sum()) if over.sum() < 0.9 * least else (stalled + 1, least)
            if stalled > _PATIENCE:
                break
            rows = np.flatnonzero(over)
            # Of a few, the one with the most room. They are of the same rank, for as long as that serves.
            draws, step = (2 + _tries(len(rows)) // 32, len(rows)), 1 if stalled > 8 else self.ranks
            drawn = (rows + self.rng.integers(-256, 257, draws) * step) % len(self.loads)
            fullness = (self.loads[drawn, : self.axes] / self.limits).max(2)
            self._exchange(rows, drawn[fullness.argmin(0), np.arange(len(rows))], None)
        return False

    def of_samples(self) -> Array:
        """The row of each sample and repeat."""
        rows, slots = np.empty(len(self.originals) + 1, np.int64), self.slots[ranges(self.starts, self.sizes)]
        rows[slots] = np.arange(len(self.sizes)).repeat(self.sizes)
        return rows[:-1]

    def renumbered(self, numbers: Array, rng: np.random.Generator) -> Rows:
        """The same rows, where sample n is called `numbers[n]`, with other draws from here on."""
        job, back = self.job, np.argsort(numbers)
        job = replace(job, table=job.table[back], costs=job.costs[back], rng=rng)
        order = np.append(back, np.arange(len(back), len(self.originals)))
        return Rows(job, numbers[self.originals[order]], self.of_samples()[order], len(self.sizes))

    def layers(self, *, local: bool) -> Layers:
        """`local` gives ranks the samples from their own share of the reading order, where the lengths allow."""
        present = np.flatnonzero(self.loads[:, -1] > 0)
        kinds = signatures(self.loads[present, : self.axes] > 1e-7)
        count, places = len(self.loads) // self.ranks, np.full(len(self.loads), -1)
        first = 0
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            own = present[kinds == kind]
            places[first : first + len(own)] = own[_by_median_cuts(self.loads[own, 1:-1], self.ranks)]
            first += len(own) + -len(own) % self.ranks
        places[places < 0] = np.flatnonzero(self.loads[:, -1] == 0)
        order = self.rng.permuted(self.rng.permutation(places.reshape(count, -1)), axis=1).ravel()
        self.starts, self.sizes, self.loads = self.starts[order], self.sizes[order], self.loads[order]
        few = self.ranks <= _FEW_RANKS and len(self.originals) < _FEW_SAMPLES
        for bits in _BITS[not few :] if local else ():
            if self._dealt(bits):
                break
        self._even_out()
        return self._result()

    def _dealt(self, bits: int) -> bool:
        table, count = self.job.table, len(self.job.table)
        classes = np.zeros(count, np.int64)
        for axis, column in enumerate(table.T):
            own = classify(
                column + (column == 0) * 1e-3, min(bits, 5) if axis and self.limits[axis] == math.inf else bits
            )[0]
            classes = classes * (int(own.max()) + 1) + own
            classes = (np.cumsum(np.bincount(classes) > 0) - 1)[classes]
        by_rank = np.arange(len(self.loads)).reshape(-1, self.ranks).T.ravel()
        slots, rows = ranges(self.starts[by_rank], self.sizes[by_rank]), by_rank.repeat(self.sizes[by_rank])
        real = self.slots[slots] < count
        slots, rows, before = slots[real], rows[real], (self.slots.copy(), self.loads.copy())
        batches, old = np.bincount(rows, minlength=len(by_rank))[by_rank].reshape(self.ranks, -1), self.slots[slots]
        new = self.slots[slots] = dealt(classes, classes[old], batches, int(classes.max()) + 1, True)
        for load, weights in zip(self.loads.T[:-1], self.weights.T):
            load += np.bincount(rows, weights[new] - weights[old], len(load))
        if not (fits := self.make_fit()):
            self.slots, self.loads = before
        return fits

    def _even_out(self) -> None:
        """A layer's busiest rows, which keep the others waiting, exchange samples with those."""
        tried = stalled = 0
        while self.ranks > 1 and tried < _MOST_TRIED and stalled < 6:
            costs = self.loads[:, 1:-1].reshape(-1, self.ranks, self.axes)
            means = np.maximum(costs.mean(1), 1e-30)
            excess = (costs / means[:, None]).max(2) - 1
            if not len(rows := np.flatnonzero((excess > _UNEVEN) & (excess > 0.4 * excess.max(1, keepdims=True)))):
                break
            rows = rows[np.argsort(-excess.ravel()[rows], kind="stable")[: _MOST_TRIED // _LEAST_TRIED // 16]]
            layer, draws = rows // self.ranks, (2 + _tries(len(rows)) // 64, len(rows))
            drawn = layer * self.ranks + (rows + self.rng.integers(1, self.ranks, draws)) % self.ranks
            likeness = ((self.loads[drawn, 1:-1] / means[layer] - 1) * (self.loads[rows, 1:-1] / means[layer] - 1)).sum(
                2
            )
            made = self._exchange(rows, drawn[likeness.argmin(0), np.arange(len(rows))], means[layer])
            tried, stalled = (
                tried + len(rows) * _tries(len(rows)) + len(self.loads),
                stalled + 1 if made <= len(rows) // 100 else 0,
            )

    def _overfull(self, loads: Array) -> Array:
        over: Array = sum(
            np.maximum(0, loads[..., at] / most - 1) for at, most in enumerate(self.limits) if most < math.inf
        )  # type: ignore[assignment]
        return over

    def _exchange(self, rows: Array, others: Array, means: Array | None) -> int:
        """Each pair of rows tries some exchanges of one slot for another, and makes the best. Returns how many did.

        With their layer's `means` the aim is to be near those, and without, to fit.
        """
        first, tries, loads = np.zeros(2 * len(rows), bool), _tries(len(rows)), self.loads
        first[np.unique(np.stack([rows, others], 1), return_index=True)[1]] = True
        alone = first.reshape(-1, 2).all(1)  # a row is in one pair at most
        rows, others = rows[alone], others[alone]
        ours, theirs = (
            self.starts[own, None] + (self.rng.random((len(own), tries)) * self.sizes[own, None]).astype(np.int64)
            for own in (rows, others)
        )
        moved = self.weights[self.slots[ours]] - self.weights[self.slots[theirs]]  # pairs × tries × weights
        # To fit, the smallest exchange that serves is best.
        gain = -1e-9 - 1e-4 * np.abs(moved[..., 0]) / self.limits[0] if means is None else np.full(ours.shape, -_AWAY)
        for own, sign in ((rows, -1), (others, 1)):
            before = loads[own, None]
            over = self._overfull(after := before + sign * moved)
            if means is None:  # two rows that are a little overfull are nearer to fitting than one that is much so
                gain += _OVERFULL * (self._overfull(before) ** 1.2 - over**1.2)
            else:
                spreads = (np.square(each[..., 1:-1] / means[alone, None] - 1).sum(2) for each in (before, after))
                gain += np.subtract(*spreads) - (over > 0) * 1e9
            # No row loses an axis or gains one, and none is left empty.
            gain[((after > 1e-7) != (before > 1e-7))[..., [*range(1, self.axes), -1]].any(2)] = -1e9
        best = gain.argmax(1)
        made = np.flatnonzero(gain[np.arange(len(rows)), best] > 0)
        here, there = ours[made, best[made]], theirs[made, best[made]]
        self.slots[here], self.slots[there] = self.slots[there], self.slots[here]
        loads[rows[made]] -= moved[made, best[made]]
        loads[others[made]] += moved[made, best[made]]
        return len(made)

    def _result(self) -> Layers:
        numbers, rows = self.slots[ranges(self.starts, self.sizes)], np.arange(len(self.sizes)).repeat(self.sizes)
        numbers, rows = numbers[held := numbers < len(self.originals)], rows[held]
        layers, layer = (
            np.unique(rows // self.ranks, return_inverse=True)
            if (self.loads[:, -1] == 0).any()
            else (self.sizes[:: self.ranks], rows // self.ranks)
        )
        filled = _filled(
            self.originals[numbers],
            layer * self.ranks + rows % self.ranks,
            numbers >= len(self.job.table),
            len(layers),
            self.ranks,
        )
        return stretched(filled, len(self.sizes) // self.ranks, self.ranks)


def _tries(rows: int) -> int:
    return min(512, max(_LEAST_TRIED, _TRIED_A_ROUND // rows))


def _by_median_cuts(costs: Array, size: int) -> Array:
    """An order in which each run of `size` rows is alike. Each part is halved along the cost that varies most in it.

    >>> _by_median_cuts(np.array([[1.0, 5], [9, 5], [2, 5], [8, 5]]), 2).tolist()
    [0, 2, 3, 1]
    """
    order, starts = np.arange(len(costs)), np.zeros(1, np.int64)
    while ((counts := np.diff(starts, append=len(costs))) > size).any():
        own, part = costs[order], np.arange(len(starts)).repeat(counts)
        means = np.maximum(np.add.reduceat(own, starts) / counts[:, None], 1e-30)
        axis = (np.add.reduceat(np.square(own), starts) / np.square(means)).argmax(1)[part]
        along = own[np.arange(len(own)), axis]
        order = order[np.argsort(part + along / (2 * np.maximum.reduceat(along, starts)[part] + 1e-30), kind="stable")]
        starts = np.unique(np.append(starts, starts + -(-counts // size) // 2 * size))
    return order
