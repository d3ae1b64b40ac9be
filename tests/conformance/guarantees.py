"""The five guarantees, as checks on any pipeline. Its ranks run one after another, so they cannot have talked."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress, islice

import numpy as np

import wds_stages as ws
from tests.conformance.data import Data
from tests.conformance.tables import RuleLine, SourceLine


@dataclass
class Pipeline:
    """`between` adds the steps before the stage, which lose the samples in `lost`."""

    data: Data
    rule: RuleLine
    source: SourceLine
    stage_options: dict = field(default_factory=dict)
    source_options: dict = field(default_factory=dict)
    between: Callable = lambda dataset: dataset
    lost: frozenset = frozenset()

    def loader(self, rank, world_size, workers=0, steps=None):
        source = self.source.make(self.data, rank=rank, world_size=world_size, **self.source_options)
        dataset = self.between(source).compose(self.rule.make(**self.stage_options))
        return ws.WebLoader(dataset, num_workers=workers, steps=steps)

    def loaders(self, world_size):
        return [self.loader(rank, world_size) for rank in range(world_size)]

    @property
    def drops(self):
        return self.stage_options.get("remainder") == "drop" and not self.rule.endless

    def asked(self):
        """By key: how often the source asks for the sample, and the uses that the rule makes of it each time."""
        rows = (row for row in self.source.rows(self.data) if self.source.asked(row) and row.key not in self.lost)
        return {row.key: (self.source.asked(row), self.rule.uses(row)) for row in rows}


def real(batches, name="__key__"):
    """The entries of the samples that are not repeats."""
    return [entry for batch in batches for entry in compress(_listed(batch[name]), batch["__real__"].tolist())]


def _listed(values):
    return values.tolist() if hasattr(values, "tolist") else values


def essence(batch):
    """All that must be the same for two batches to be the same."""
    plain = {name: batch.get(name) for name in ("__key__", "__shape__", "__step__", "__source__")}
    return plain | {name: zlib.crc32(v.numpy().tobytes()) for name, v in batch.items() if hasattr(v, "numpy")}


def run_epoch(loaders):
    """Guarantee 1. Gives each rank's batches, and the state after each step."""
    lengths, ranks, states = [len(loader) for loader in loaders], [], []
    for loader in loaders:
        batches, saved = zip(*((batch, json.dumps(loader.state_dict())) for batch in loader))
        ranks.append(list(batches))
        states.append(saved)
    assert len({*lengths, *map(len, ranks)}) == 1, f"promised {lengths} steps, and gave {list(map(len, ranks))}"
    assert len(set(states)) == 1, "the ranks' states differ"
    assert max(map(len, states[0])) < 2000, "the state is not small"
    return ranks, [json.loads(state) for state in states[0]]


def check_counts(pipeline, batches):
    """Guarantee 2, for all the batches of an epoch."""
    asked, seen = pipeline.asked(), Counter(real(batches))
    assert set(seen) <= set(asked), "samples came that were not asked for"
    if pipeline.rule.endless:
        # Some number of whole passes, and a part of the next.
        least = max(math.ceil(seen[key] / (math.ceil(times) * uses)) - 1 for key, (times, uses) in asked.items())
        behind = {key for key, (times, uses) in asked.items() if seen[key] < least * math.floor(times) * uses}
        assert not behind, f"others came {least + 1} times before these came {least}"
        return
    for key, (times, uses) in asked.items():
        allowed = {math.floor(times) * uses, math.ceil(times) * uses}
        assert seen[key] <= max(allowed) if pipeline.drops else seen[key] in allowed, f"{key}: {seen[key]} times"
    if "drawn" in batches[0]:
        assert len(set(real(batches, "drawn"))) == seen.total(), "two real uses share a generator"


def check_budget(pipeline, batches):
    """Guarantee 3, but for the balance."""
    for batch in batches:
        assert 0 < pipeline.rule.spent(batch) <= pipeline.rule.budget
        assert len(batch["__real__"]) == len(batch["__key__"]) == len(batch["__url__"])


def check_epochs(pipeline, loaders):
    """Guarantees 1 to 3, over two epochs. Gives each rank's batches of both, and the states of the first."""
    first, states = run_epoch(loaders)
    stats = sum((Counter(loader.stats() | {"parts": 0}) for loader in loaders), Counter())
    second, _ = run_epoch(loaders)
    same = pipeline.rule.same_length and not pipeline.source.phased
    assert len(first[0]) == len(second[0]) or not same, "the epochs differ in length"
    epochs = [[batch for rank in ranks for batch in rank] for ranks in (first, second)]
    check_budget(pipeline, epochs[0] + epochs[1])
    check_counts(pipeline, epochs[0])
    check_counts(pipeline, epochs[0] * pipeline.rule.endless + epochs[1])
    assert stats["emitted"] == len(real(epochs[0]))
    assert stats["emitted"] + stats["repeated"] == sum(len(batch["__key__"]) for batch in epochs[0])
    asked = pipeline.asked().values()
    if not (pipeline.rule.endless or pipeline.lost or any(times % 1 for times, _ in asked)):
        assert stats["emitted"] + stats["dropped"] == sum(times * uses for times, uses in asked), "a loss is uncounted"
    return first, second, states


def check_same_batches(loader, state, expected):
    """Guarantee 4, on the same rank of as many ranks."""
    loader.load_state_dict(state)
    assert [essence(batch) for batch in loader] == [essence(batch) for batch in expected]


def check_other_ranks(pipeline, world_sizes, state, ranks, done):
    """Guarantee 4, for a state taken `done` steps into the batches `ranks`.

    Each world size takes half of what is left of the epoch, and the last takes it all.
    """
    seen = [batch for rank in ranks for batch in rank[:done]]
    for leg, world_size in enumerate(world_sizes, 1):
        loaders = pipeline.loaders(world_size)
        for loader in loaders:
            loader.load_state_dict(state)
        (left,) = {len(loader) - loader.step for loader in loaders}
        steps = left // 2 if leg < len(world_sizes) else None
        taken = [list(islice(loader, steps)) for loader in loaders]
        assert set(map(len, taken)) == {left if steps is None else steps}, (
            "the steps after the resume are not as promised"
        )
        (state,) = map(json.loads, {json.dumps(loader.state_dict()) for loader in loaders})
        seen += [batch for rank in taken for batch in rank]
    check_budget(pipeline, seen)
    check_counts(pipeline, seen)
    if not (pipeline.rule.endless or pipeline.drops):
        assert _uses(seen) == _uses([batch for rank in ranks for batch in rank])


def check_all(pipeline):
    """Guarantees 1 to 4, with a resume at every step."""
    loaders = pipeline.loaders(2)
    first, second, states = check_epochs(pipeline, loaders)
    assert [essence(batch) for batch in first[0]] != [essence(batch) for batch in second[0]]
    for done, state in enumerate(states, 1):
        rank = done % 2
        check_same_batches(loaders[rank], state, first[rank][done:] or second[rank])
    for world_size, done in ((3, len(states) // 2), (1, len(states) - 1)):
        if done:
            check_other_ranks(pipeline, [world_size], states[done - 1], first, done)


def _uses(batches):
    spans = real(batches, "__span__") if "__span__" in batches[0] else ()
    return Counter(real(batches)), Counter(zip(real(batches), map(tuple, spans)))


def imbalance(pipeline, ranks):
    """Guarantee 3: what the busiest rank spends over the mean, over the epoch."""
    spent = np.array([[pipeline.rule.spent(batch) for batch in rank] for rank in ranks])
    return spent.max(0).sum() / spent.mean(0).sum()


def share_at_home(ranks):
    """Guarantee 5: the share of the samples that the rank read which read most of their shard."""
    read = [Counter(real(rank, "__url__")) for rank in ranks]
    total = sum(read, Counter())
    return sum(max(counts[url] for counts in read) for url in total) / total.total()
