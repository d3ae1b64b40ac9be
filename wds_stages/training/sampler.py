"""The epoch plan for map-style datasets."""

from __future__ import annotations

from collections.abc import Iterator

from torch.utils.data import Sampler

from ..core.shape import Shape
from ..execution.planned.agreement import check_agreement
from ..execution.ranks import Ranks
from ..execution.stock import Followed, notice_lightning, refuse_second_split
from ..plans.share import Share
from ..rules.packs import PackRule
from ..rules.packs_on_axes import AxesPackRule
from ..rules.plan_epoch import Table, plan_population, population_of
from ..rules.rule import HasRule, Rule, rule_of
from .map_style import ResumableSampler, SplitByRank


class PlannedBatchSampler(ResumableSampler, SplitByRank, Followed, Sampler[list[tuple[int, Shape, bool]]]):
    """A `batch_sampler` that follows `plan_epoch`. The dataset is indexed with (index, shape, real).

    >>> import wds_stages as ws
    >>> stage = ws.bucket_batched(ws.LengthBuckets([4]), batch_size=2)
    >>> list(PlannedBatchSampler(ws.Sizes(length=[3, 2]), stage, shuffle=False))[0][1]
    (1, Shape(height=1, width=1, length=3), True)
    """

    def __init__(
        self,
        sizes: Table,
        stage: HasRule,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        _require_whole_samples(rule_of(stage))
        self._settings, self._stage = rule_of(stage).settings(), stage
        self._population, self._ranks = population_of(sizes, stage, None, seed, shuffle), Ranks(rank, world_size)
        self._agreed = False
        self._held: tuple[tuple[int, ...], Share, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's shuffle. Without it, each full pass moves to the next epoch."""
        self.epoch = epoch

    def split_among(self) -> int:
        return self._ranks.get()[1]

    @property
    def sampler(self) -> PlannedBatchSampler:
        """Where Lightning looks for `set_epoch`."""
        return self

    def __len__(self) -> int:
        notice_lightning()
        return len(self._share()[0])

    def __iter__(self) -> Iterator[list[tuple[int, Shape, bool]]]:
        refuse_second_split(self)
        share, checksum = self._share()
        if not self._agreed:
            facts = {"samples": len(self._population), "seed": self._population.seed, "plan": checksum}
            check_agreement(self._settings | facts, self._ranks.get()[1])
            self._agreed = True
        axes = rule_of(self._stage).axes
        for row in self._pass(iter(range(len(share))), len(share)):
            indices, real, shape = share.batch(row)
            if axes:  # then the shape has the batch's `lengths`
                shape = axes.padded(share.marks[f"length of {name}"][share.rows(row)].max() for name in axes.names)
            yield [(index, shape, mark) for index, mark in zip(indices.tolist(), real.tolist())]

    def _share(self) -> tuple[Share, int]:
        rank, world_size = self._ranks.get()
        if self._held is None or self._held[0] != (self.epoch, rank, world_size):
            plan = plan_population(self._population, self._stage, world_size, self.epoch)
            self._held = (self.epoch, rank, world_size), plan.share(rank), plan.checksum()
        return self._held[1:]


def _require_whole_samples(rule: Rule) -> None:
    if isinstance(rule, (PackRule, AxesPackRule)):
        raise ValueError(
            "PlannedBatchSampler gives one list of indices a batch, which cannot say what shares a row of a pack; "
            "compose the stage onto ws.IndexedShards, or use bucket_batched"
        )
    if rule.cutting is not None:
        raise ValueError(
            "PlannedBatchSampler gives indices, which cannot say what part of a sample "
            f"overlong={rule.cutting.choice!r} keeps; compose the stage onto ws.IndexedShards, or cut the samples in "
            "your dataset and give their sizes"
        )
