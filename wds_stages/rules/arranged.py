"""The rules that add an `arrange=` to a rule with pools."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.cost import Capacity, cost_name
from ..core.seeds import generator, value_code
from ..core.shape import Array, Shape, Sizes, describe
from ..plans.course import Refuse, Tally
from ..plans.deal import homes
from ..plans.layout import Layout, bucket_layout
from ..plans.plan import Plan, all_dropped
from ..plans.population import Population
from ..plans.runs import RunPlan, batches_by_pool, most_batches, quota_slots, value_runs
from .arrange import PART, Arrange, Groups, Quota, Same
from .axes import Axes
from .buckets.assign import may_draw
from .grouping import Grouping, StreamPlace
from .lengths import LengthRule
from .overlong import Overlong
from .pooled import PooledRule, Pools
from .rule import Rule
from .shapes import ShapeRule
from .uses import Use
from .waste import Waste

# Bands of lengths are joined until a value has about this many runs in each, so that few need repeats.
_RUNS_IN_A_BAND = 8


def arranged(rule: PooledRule, arrange: Arrange | None) -> Rule:
    if arrange is None:
        return rule
    if isinstance(arrange, Same):
        return SameRule(rule, arrange)
    if isinstance(arrange, Groups):
        return GroupsRule(rule, arrange)
    if isinstance(arrange, Quota):
        return QuotaRule(rule, arrange)
    raise TypeError(f"arrange must be Same(...), Groups(...) or Quota(...), not {arrange!r}")


def one_bucket(batch_size: int, remainder: str) -> PooledRule:
    """`batched` as a rule with pools."""
    return ShapeRule(_OneBucket(), Capacity.checked(batch_size, None, 1, None), "cost", remainder)


class _OneBucket:
    shapes = (Shape(),)

    def assign(self, size: Shape, rng: np.random.Generator | None = None) -> Shape:
        return Shape()

    def assign_all(self, sizes: Sizes, rng: np.random.Generator) -> tuple[Array, Sequence[Shape]]:
        return np.zeros(len(sizes), np.int32), self.shapes


@dataclass(frozen=True)
class ArrangedRule(Rule):
    """The inner rule says which samples fit together. Each row's value is its mark "value"."""

    inner: PooledRule
    arrange: Any

    @property
    def remainder(self) -> str:  # type: ignore[override]
        return self.inner.remainder

    @property
    def column(self) -> str:
        return str(self.arrange.column)

    @property
    def cutting(self) -> Overlong | None:
        return self.inner.cutting

    @property
    def axes(self) -> Axes | None:
        return self.inner.axes

    def items(self, population: Population) -> Population:
        if "value" not in population.marks:
            raise ValueError("arrange= needs each sample's value, which sizes alone do not give; use ws.IndexedShards")
        if population.sizes is None:
            population = replace(population, sizes=Sizes(length=np.broadcast_to(np.int8(1), population.count)))
        return self.inner.items(population)

    def strata(self, sizes: Sizes) -> Array:
        return self.inner.strata(sizes)

    def holds(self, count: int, size: Shape) -> bool:
        return self.inner.holds(count, size)

    def uses(self, size: Shape) -> Sequence[tuple[Use, Shape]]:
        return self.inner.uses(size)

    def grouping(self, place: StreamPlace) -> Grouping:
        """Only for the batch that stands in for one that failed. `check_stream` refuses a stream."""
        return self.inner.grouping(place)

    def check_stream(self) -> None:
        raise ValueError(
            "arrange= needs to know all the samples before it reads any, which a stream does not; compose the stage "
            "onto ws.IndexedShards or ws.mix"
        )

    def settings(self) -> dict[str, Any]:
        settings = self.inner.settings()
        return settings | {"kind": f"{settings['kind']}, {self._named}"}

    @property
    @abstractmethod
    def _named(self) -> str: ...

    def with_settings(self, settings: Mapping[str, Any]) -> Rule:
        return replace(self, inner=self.inner.with_settings(settings))  # type: ignore[arg-type]

    def evaluation(self) -> Rule:
        return replace(self, inner=self.inner.evaluation())  # type: ignore[arg-type]

    def cost_of(self, shape: Shape) -> float:
        return self.inner.cost_of(shape)

    def waste(self, plan: Plan) -> Waste:
        return self.inner.waste(plan)

    def advice(self, report: Any) -> list[str]:
        return self.inner.advice(report)


def _values(population: Population) -> Array:
    """The members'."""
    values = population.marks["value"]
    return values if population.members is None else values[population.members]


def _by_value(population: Population) -> list[Array]:
    """For each value, its places among the members."""
    values = _values(population)
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(order) else []


def _side_by_side(count: int, places: Sequence[Array], found: Sequence[Pools]) -> Pools:
    """The pools that were found for the samples at each of these places, numbered one after another."""
    pools = Pools(np.full(count, -1, np.int32), [], [], {})
    for own, each in zip(places, found):
        pools.labels[own] = np.where(each.labels < 0, -1, each.labels + len(pools.shapes))
        pools.shapes, pools.batch_sizes = pools.shapes + each.shapes, pools.batch_sizes + each.batch_sizes
        pools.refused |= {int(own[at]): why for at, why in each.refused.items()}
        pools.dropped += each.dropped
    return pools


class SameRule(ArrangedRule):
    """Each value has steps of its own, and all values go through the epoch at one pace."""

    @property
    def _named(self) -> str:
        return f"the same {self.column}"

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        rng, sizes, places = population.generator("plan", epoch), population.member_sizes(), _by_value(population)
        draws = rng or generator("plan", population.seed)
        found = [self.inner.pools(sizes.take(own), world_size, draws) for own in places]
        pools = _side_by_side(len(population), places, found)
        pools.tell(population, refuse)
        parts, times, first = [], [], 0
        for own, each in zip(places, found):
            each.labels[pools.labels[own] < 0] = -1
            if each.counts().any():
                layout = self.inner.layout(each, world_size, draws, rng)
                steps = len(layout.pool)
                parts.append(Layout(layout.pool + first, layout.count))
                times.append((np.arange(steps) + (rng.random(steps) if rng else 0.5)) / max(1, steps))
            first += len(each.shapes)
        order = np.argsort(np.concatenate(times), kind="stable")
        layout = Layout(np.concatenate([p.pool for p in parts])[order], np.concatenate([p.count for p in parts])[order])
        return self.inner.filled(population, pools, layout, epoch, rng)

    def tally(self, population: Population) -> Tally:
        """The values' tallies, end to end."""
        own = [self.inner.tally(replace(population, members=population.rows(each))) for each in _by_value(population)]
        names = sorted({name for tally in own for name in tally})
        ones = [np.ones(len(tally["counts"]), np.int64) for tally in own]  # for the sides of a value that has none
        joined = {name: np.concatenate([tally.get(name, one) for tally, one in zip(own, ones)]) for name in names}
        return joined | {"ends": np.cumsum([0, *map(len, ones)])}

    def tally_key(self) -> Any:
        return (key := self.inner.tally_key()) and [*key, self._named]

    def steps(self, tally: Tally, world_size: int) -> int:
        ends, names = tally["ends"].tolist(), tally.keys() - {"ends", "members", "chosen"}
        own = ({name: tally[name][start:stop] for name in names} for start, stop in zip(ends, ends[1:]))
        return sum(self.inner.steps(each, world_size) for each in own)


class _UnitRule(ArrangedRule):
    """A batch is a whole number of units, which are laid out in steps as samples are elsewhere."""

    def __init__(self, inner: PooledRule, arrange: Any) -> None:
        super().__init__(inner, arrange)
        given = inner.capacity.batch_size
        for size in given.values() if isinstance(given, Mapping) else [given or self.unit]:
            if size % self.unit:
                raise ValueError(f"under {arrange}, batch_size must be a multiple of {self.unit}, not {size}")

    @property
    @abstractmethod
    def unit(self) -> int:
        """Its samples."""

    @abstractmethod
    def _units(self, counts: Array, size: int) -> int:
        """The room in units that a pool takes, with so many samples of each value, and `size` units in a batch."""

    @abstractmethod
    def _whole(self, values: Array, everywhere: int) -> bool:
        """Whether a band with these values is large enough, where the block has so many distinct ones."""

    def _pools(self, population: Population, rng: np.random.Generator) -> Pools:
        """They do not depend on the world size, so that a tally is small."""
        inner, sizes = replace(self.inner, remainder="partial"), population.member_sizes()
        if isinstance(inner, ShapeRule) and may_draw(inner.buckets, sizes):
            # Each value draws by itself, so that it has as many samples of each shape in every epoch.
            places = _by_value(population)
            pools = _side_by_side(len(sizes), places, [inner.pools(sizes.take(own), 1, rng) for own in places])
            shapes = sorted(set(pools.shapes))
            return _merged(pools, [shapes.index(shape) for shape in pools.shapes], inner)
        pools = inner.pools(sizes, 1, rng)
        if isinstance(inner, LengthRule) and inner.buckets.boundaries is None:
            return _merged(pools, list(self._wider(pools, _values(population))), inner)
        return pools

    def _wider(self, pools: Pools, values: Array) -> Iterator[int]:
        """For each band, from the longest, the number of the wider one that it joins."""
        by_band = np.split(
            values[np.argsort(pools.labels, kind="stable")], np.cumsum([(pools.labels < 0).sum(), *pools.counts()])
        )
        everywhere, bands, numbers, start = len(np.unique(values)), by_band[1:-1], list[int](), 0
        for at in range(len(bands)):
            if self._whole(np.concatenate(bands[start : at + 1]), everywhere):
                numbers, start = numbers + [max(numbers, default=-1) + 1] * (at + 1 - start), at + 1
        yield from numbers + [max(numbers, default=0)] * (len(bands) - start)

    def _room(self, pools: Pools, cells: Sequence[Array]) -> tuple[Array, list[int]]:
        """For each pool: the units that it takes, and those of a full batch."""
        step, sizes = math.lcm(self.unit, self.inner.capacity.multiple), []
        for shape, size, counts in zip(pools.shapes, pools.batch_sizes, cells):
            if size < self.unit and counts.any():
                raise ValueError(
                    f"a batch of {describe(shape)} holds {size} sample(s), and {self.arrange} needs {self.unit}; "
                    "raise budget, or lower max_length"
                )
            sizes.append(max(1, (size - size % step or size) // self.unit))
        return np.array([self._units(counts, size) for counts, size in zip(cells, sizes)], np.int64), sizes

    def _sorted(self, population: Population, pools: Pools, order: Array) -> tuple[list[Array], list[Array]]:
        """For each pool: its rows by value, and within each as in `order`; and how many each value has."""
        order = order[pools.labels[order] >= 0]
        values, count = self._numbered(_values(population))
        cells = pools.labels[order].astype(np.int64) * count + values[order]
        rows = population.rows(
            order[np.argsort(cells.astype(np.min_scalar_type(len(pools.shapes) * count)), kind="stable")]
        )
        counts = np.bincount(cells, minlength=len(pools.shapes) * count).reshape(-1, count)
        return np.split(rows, np.cumsum(counts.sum(1))[:-1]), list(counts)

    @abstractmethod
    def _numbered(self, values: Array) -> tuple[Array, int]:
        """The values as numbers from 0, and how many there may be."""

    @abstractmethod
    def _dealt(
        self, rows: Array, counts: Array, room: Array, others: Sequence[Array], rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """As `value_runs`. `others` has the pool's rows of each value, seen or not."""

    def _planned_pools(self, population: Population, rng: np.random.Generator) -> tuple[Pools, list[Sequence[Array]]]:
        """The members' pools, and each pool's `others`."""
        pools = self._pools(population, rng)
        return pools, [()] * len(pools.shapes)

    def plan(self, population: Population, world_size: int, epoch: int, first_step: int, refuse: Refuse) -> Plan:
        rng, inner = population.generator("plan", epoch), self.inner
        draws = rng or generator("plan", population.seed)
        pools, others = self._planned_pools(population, draws)
        pools.tell(population, refuse)
        by_pool, cells = self._sorted(population, pools, homes(population, world_size, rng)[0])
        units, sizes = self._room(pools, cells)
        if not inner.steps_of(units, sizes, world_size):
            raise all_dropped(int(pools.counts().sum()), world_size)
        costs = [self.unit * inner.cost_of(shape) for shape in pools.shapes]
        layout = bucket_layout(
            units, sizes, costs, world_size=world_size, sync=inner.sync, remainder=self.remainder, rng=rng
        )
        count, starts = layout.count.ravel().copy(), np.zeros(layout.count.size, np.int64)
        tables, fillers, first = list[Array](), list[Array](), 0
        for pool, batches in enumerate(batches_by_pool(layout, len(sizes))):
            if len(batches):
                table, filler, count[batches] = self._dealt(
                    by_pool[pool], cells[pool], count[batches], others[pool], draws
                )
                starts[layout.pool.ravel() == pool] = first  # a rank with nothing real left repeats the first unit
                starts[batches] += (np.cumsum(count[batches]) - count[batches]) * (count[batches] > 0) * self.unit
                tables, fillers, first = [*tables, table.ravel()], [*fillers, filler.ravel()], first + table.size
        filler, shape = np.concatenate(fillers), layout.count.shape
        return RunPlan(
            population=population,
            samples=np.concatenate(tables),
            starts=starts.reshape(shape),
            layout=Layout(layout.pool, count.reshape(shape) * self.unit),
            form=layout.pool,
            forms=[form._replace(batch_size=size * self.unit) for form, size in zip(pools.forms, sizes)],
            pad=self.remainder == "pad",
            epoch=epoch,
            dropped=int(pools.counts().sum() - np.count_nonzero(~filler)),
            shape_for=inner.shape_for,
            unit=self.unit,
            filler=filler,
            parts=self._parts,
        )

    @property
    def _parts(self) -> Array | None:
        return None

    def tally(self, population: Population) -> Tally:
        if not len(population):
            return {"units": np.empty(0, np.int64), "sizes": np.empty(0, np.int64)}
        pools = self._planned_pools(population, generator("tally"))[0]
        units, sizes = self._room(pools, self._sorted(population, pools, np.arange(len(population)))[1])
        return {"units": units, "sizes": np.array(sizes, np.int64)}

    def tally_key(self) -> Any:
        key, cost = self.inner.tally_key(), cost_name(self.inner.capacity.cost)
        return key and cost and [*key, cost, *self.settings().values()]

    def steps(self, tally: Tally, world_size: int) -> int:
        return self.inner.steps_of(tally["units"], tally["sizes"].tolist(), world_size)


def _merged(pools: Pools, numbers: Sequence[int], rule: PooledRule) -> Pools:
    """With each pool under its new number. Those that share one take the largest shape and the smallest batch."""
    members = [
        [at for at, each in enumerate(numbers) if each == number] for number in range(max(numbers, default=-1) + 1)
    ]
    shapes = [Shape(*map(max, zip(*(pools.shapes[at] for at in own)))) for own in members]
    sizes = [min(pools.batch_sizes[at] for at in own) for own in members]
    if isinstance(rule, LengthRule) and rule.sided:
        sizes = [min(size, rule.capacity.count(shape)) for size, shape in zip(sizes, shapes)]
    return Pools(np.array([*numbers, -1], np.int32)[pools.labels], shapes, sizes, pools.refused)


class GroupsRule(_UnitRule):
    """A unit is a run."""

    @property
    def unit(self) -> int:
        return int(self.arrange.size)

    @property
    def _named(self) -> str:
        return f"groups of {self.unit} by {self.column}"

    def _numbered(self, values: Array) -> tuple[Array, int]:
        distinct, numbers = np.unique(values, return_inverse=True)
        return numbers, len(distinct)

    def _whole(self, values: Array, everywhere: int) -> bool:
        return len(values) >= _RUNS_IN_A_BAND * (self.unit - 1) * everywhere

    def _units(self, counts: Array, size: int) -> int:
        if self.remainder == "drop":
            return most_batches(counts // self.unit, size) * size
        runs = -(-counts // self.unit)
        return int(max(runs.sum(), runs.max() * size))  # a value with many runs needs as many batches

    def _dealt(
        self, rows: Array, counts: Array, room: Array, others: Sequence[Array], rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        return value_runs(rows, counts, self.unit, room, rng, drops=self.remainder == "drop")


class QuotaRule(_UnitRule):
    """A unit has each part's quota once."""

    @property
    def column(self) -> str:
        return PART

    @property
    def _quotas(self) -> Array:
        return np.array(list(self.arrange.counts.values()))

    @property
    def unit(self) -> int:
        return int(self._quotas.sum())

    @property
    def _named(self) -> str:
        return "quotas " + " ".join(f"{part}={count}" for part, count in self.arrange.counts.items())

    @property
    def _parts(self) -> Array:
        return np.arange(len(self._quotas)).repeat(self._quotas)

    def check_parts(self, parts: Sequence[Any]) -> None:
        named = self.arrange.counts
        for part in (each for each in named if each not in parts):
            raise ValueError(f"the quota names the part {part!r}, but the mix's parts are {list(parts)}")
        for part in (each for each in parts if each not in named):
            raise ValueError(f"the quota has no count for the part {part!r}; give it one, or remove it from the mix")

    def _numbered(self, values: Array) -> tuple[Array, int]:
        codes = np.array([value_code(part) for part in self.arrange.counts])
        order = np.argsort(codes)
        return order[codes.searchsorted(values, sorter=order)], len(codes)

    def _whole(self, values: Array, everywhere: int) -> bool:
        return len(np.unique(values)) == everywhere

    def _units(self, counts: Array, size: int) -> int:
        return int((counts // self._quotas).min() if self.remainder == "drop" else (-(-counts // self._quotas)).max())

    def _planned_pools(self, population: Population, rng: np.random.Generator) -> tuple[Pools, list[Sequence[Array]]]:
        """After a resume, the rest of a bucket may lack a part, whose repeats then come from those that were seen."""
        everything = replace(population, members=None)
        pools = self._pools(everything, rng)
        by_pool, cells = self._sorted(everything, pools, np.arange(population.count))
        for shape, counts in zip(pools.shapes, cells):
            if counts.any() and not counts.all():
                lacking, having = (list(self.arrange.counts)[at] for at in (counts.argmin(), counts.argmax()))
                where = "this epoch" if len(cells) == 1 else f"the bucket {describe(shape)}"
                raise ValueError(
                    f"{where} has samples of the part {having!r} and none of {lacking!r}, so its batches cannot meet "
                    f"the quota; add samples of {lacking!r} or raise its amount, or use fewer buckets"
                )
        if (members := population.members) is not None:
            refused = {
                int(members.searchsorted(row)): why for row, why in pools.refused.items() if population.is_member[row]
            }
            pools = replace(pools, labels=pools.labels[members], refused=refused)
        return pools, [np.split(rows, np.cumsum(counts)[:-1]) for rows, counts in zip(by_pool, cells)]

    def _dealt(
        self, rows: Array, counts: Array, room: Array, others: Sequence[Array], rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        units, by_part = int(room.sum()), zip(np.split(rows, np.cumsum(counts)[:-1]), others, self._quotas.tolist())
        found = [quota_slots(own, spare, units * quota, rng) for own, spare, quota in by_part]
        table, filler = (np.hstack([each.reshape(units, -1) for each in column]) for column in zip(*found))
        return table, filler, room
