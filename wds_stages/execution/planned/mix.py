"""`mix`: several planned datasets as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ...catalog.mixing.amounts import Amounts, checked_phases
from ...catalog.mixing.mix import Mix, Part
from ...catalog.source import Source
from ...core.checks import whole
from ...core.errors import Handler
from ...core.naming import shown
from ...plans.population import Shuffle
from ..ranks import Ranks
from .dataset import PlannedDataset, flattened
from .pipes import require_kept_count


def mix(
    parts: Mapping[Any, PlannedDataset],
    *,
    repeats: Mapping[Any, float] | float | None = None,
    weights: Mapping[Any, float] | Sequence[float] | None = None,
    temperature: float | None = None,
    by: str = "samples",
    total: float | None = None,
    phases: Sequence[tuple[float, Mapping[Any, float] | Sequence[float]]] | None = None,
    seed: int = 0,
    shuffle: Shuffle = True,
    rank: int | None = None,
    world_size: int | None = None,
) -> PlannedDataset:
    """A planned dataset that blends named ones, evenly over the epoch and the ranks. Its batches carry `__source__`.

    Each part keeps its place from epoch to epoch, so no sample comes again before the others have come. A loader's
    state keeps those places, and loads into a mix with other amounts or parts. A step such as `.decode()` on a part
    applies to that part. Give at most one of `repeats`, `weights`, `temperature` and `phases`.

    Args:
        repeats: passes over each part in an epoch; 1 for a part that is not named.
        weights: each part's share.
        temperature: shares in proportion to size ** (1 / temperature); `math.inf` makes them equal.
        by: what shares count: "samples", or "length" (tokens, seconds or frames, as the stage measures them).
        total: the epoch's size in that unit; by default, the sum of the parts' sizes.
        phases: a (total, weights) for each epoch. The last one repeats.
        seed: the order depends on it and on the parts' own seeds.
        shuffle: the mix's own applies, and not its parts'.
        rank, world_size: by default, those that the parts were given.

        mix({"photos": photos, "art": art}, weights={"photos": 3, "art": 1}).compose(stage)
    """
    if not isinstance(parts, Mapping) or not parts:
        raise TypeError('mix needs a dict of named datasets, as in mix({"photos": a, "art": b})')
    datasets = {name: _checked(name, flattened(part)) for name, part in parts.items()}
    if phases is None:
        amounts: Sequence[Amounts] = [Amounts.checked(list(datasets), repeats, weights, temperature, by, total)]
    elif any(each is not None for each in (repeats, weights, temperature, total)):
        raise ValueError(
            "phases give each epoch's total and weights, so remove repeats, weights, temperature and total"
        )
    else:
        amounts = checked_phases(list(datasets), phases, by)
    own = [Part(name, each.source, tuple(each.pipeline[1:]), each.seed) for name, each in datasets.items()]
    if rank is None and world_size is None:
        given = _distinct(dataset.ranks.given for dataset in datasets.values() if dataset.ranks.given)
        if len(given) > 1:
            raise ValueError(f"the parts were given different ranks, {given}; pass rank= and world_size= to mix")
        rank, world_size = given[0] if given else (None, None)
    handlers = _distinct(dataset.handler for dataset in datasets.values())
    return PlannedDataset(
        Mix(own, amounts, whole("seed", seed, 0)),
        seed=seed,
        shuffle=shuffle,
        ranks=Ranks(rank, world_size),
        handler=handlers[0]
        if len(handlers) == 1
        else _HandlerByPart([(d.source, d.handler) for d in datasets.values()]),
        block_size=min((dataset.block_size for dataset in datasets.values() if dataset.block_size), default=None),
    )


class _HandlerByPart:
    """Gives a bad sample to the handler of the part whose shard it is in, and raises where that is not clear."""

    def __init__(self, parts: Sequence[tuple[Source, Handler]]) -> None:
        self._parts = parts

    def __call__(self, error: Exception) -> bool:
        handlers = _distinct(self._by_shard.get(getattr(error, "url", ""), ()))
        if len(handlers) != 1:
            raise error
        return bool(handlers[0](error))

    @cached_property
    def _by_shard(self) -> dict[str, list[Handler]]:
        found: dict[str, list[Handler]] = {}
        for source, handler in self._parts:
            for shards in (leaf.source.shards for leaf in source.leaves()):
                for number in range(len(shards.counts)):
                    found.setdefault(shown(shards.url(number)), []).append(handler)
        return found


def _checked(name: Any, part: Any) -> PlannedDataset:
    if not isinstance(part, PlannedDataset):
        raise TypeError(
            f"the part {name!r} must be ws.IndexedShards or a mix, not {type(part).__name__}; "
            "streams are blended with wds.RandomMix"
        )
    if part.batching is not None or part.repetitions != 1:
        raise ValueError(f"the part {name!r} has a stage or a repeat; put the stage on the mix, and pass repeats=")
    require_kept_count(part.pipeline[1:], f"in the part {name!r} of a mix")
    return part


def _distinct(values: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    for value in values:
        found += [] if value in found else [value]
    return found
