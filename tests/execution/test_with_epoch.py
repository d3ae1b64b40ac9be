"""A stream that a stock pipeline or loader cuts gives every bucket its share."""

import functools
import itertools
from collections import Counter

import numpy as np
import pytest
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

import wds_stages as ws
from tests.helpers import all_keys, real_keys, size_table, streamed
from wds_stages import Shape

pytestmark = pytest.mark.filterwarnings("ignore:.*too rare")
TWO = ws.AspectBuckets([(16, 24), (24, 16)])
WIDE, TALL = Shape(32, 48), Shape(48, 32)


class Cycle(IterableDataset):
    """An endless source in which every `every`-th sample is rare. In this process it notes what was read."""

    def __init__(self, common, rare, every=25):
        self.sizes, self.read = [common] * (every - 1) + [rare], []

    def __iter__(self):
        for number, size in enumerate(itertools.cycle(self.sizes)):
            self.read.append(str(number))
            yield {"__key__": str(number), "size": size, "rare": size == self.sizes[-1]}


def size_of(sample):
    return sample["size"]


def rare_marks(samples):
    samples = samples if isinstance(samples[0], dict) else list(itertools.chain(*samples))
    return {"rare": [sample["rare"] for sample in samples]}


def buckets_of(buckets, **options):
    return ws.bucket_batched(buckets, size=size_of, collate=rare_marks, **options)


def rare_share(batches):
    return np.mean([rare for batch in batches for rare, real in zip(batch["rare"], batch["__real__"]) if real])


RULES = {
    "aspect": (buckets_of(TWO, batch_size=32), WIDE, TALL),
    "padded": (buckets_of(TWO, batch_size=32, remainder="pad"), WIDE, TALL),
    "dropping": (buckets_of(TWO, batch_size=32, remainder="drop"), WIDE, TALL),
    "every tier": (buckets_of(ws.AspectBuckets.for_area([256, 576], step=8, pick="all"), batch_size=64), WIDE, TALL),
    "exact": (buckets_of(ws.ExactBuckets(), batch_size=32), WIDE, TALL),
    "boundaries": (buckets_of(ws.LengthBuckets([10, 20]), budget=320), 10, 15),
    "found lengths": (buckets_of(ws.LengthBuckets(), budget=320), 10, 15),
    "packs": (ws.pack_batched(96, rows=4, size=size_of, collate=rare_marks), 12, 50),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rare_kind_gets_its_share_under_every_rule(rule):
    stage, common, rare = RULES[rule]
    dataset = wds.DataPipeline(Cycle(common, rare), stage).with_epoch(12)
    epochs = [list(dataset) for _ in range(4)]
    assert set(map(len, epochs)) == {12}
    assert rare_share(itertools.chain(*epochs)) == pytest.approx(0.04, abs=0.005)


@pytest.mark.parametrize("rule", ["aspect", "dropping", "boundaries", "found lengths"])
def test_all_that_was_read_is_used(rule):
    stage, common, rare = RULES[rule]
    source = Cycle(common, rare)
    keys = real_keys(wds.DataPipeline(source, stage, wds.map(dict)).with_epoch(12))
    assert sorted(keys) == sorted(source.read) and len(keys) > 0.8 * 12 * 32


def test_data_with_one_bucket_keeps_its_batches_full():
    dataset = wds.DataPipeline(Cycle(WIDE, WIDE), RULES["aspect"][0]).with_epoch(5)
    assert [len(batch["rare"]) for batch in dataset] == [32] * 5


def pipeline():
    return wds.DataPipeline(Cycle(WIDE, TALL), RULES["aspect"][0])


CUTS = {
    "the dataset": lambda loader: loader(pipeline().with_epoch(12)),
    "the loader": lambda loader: loader(pipeline()).with_epoch(24),
    "a repeat": lambda loader: loader(pipeline().repeat(nbatches=12)),
    "an outer pipeline": lambda loader: loader(wds.DataPipeline(pipeline(), wds.map(dict)).with_epoch(12)),
    "a mix": lambda loader: loader(wds.DataPipeline(wds.RoundRobin([pipeline(), pipeline()])).with_epoch(24)),
}


@pytest.mark.parametrize(
    ("cut", "workers", "method"),
    [*itertools.product(CUTS, [0], [None]), *itertools.product(CUTS, [2], ["fork"]), ("the loader", 2, "forkserver")],
)
def test_wherever_the_cut_is(cut, workers, method):
    options = {"num_workers": workers, "multiprocessing_context": method, "persistent_workers": workers > 0}
    loader = CUTS[cut](functools.partial(wds.WebLoader, batch_size=None, **options))
    for _ in range(2):
        assert rare_share(loader) == pytest.approx(0.04, abs=0.004)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [DataLoader, ws.WebLoader])
def test_a_loop_that_cuts_itself_is_known_after_two_passes(make, workers):
    loader = make(pipeline(), batch_size=None, num_workers=workers)
    shares = [rare_share(itertools.islice(loader, 20)) for _ in range(4)]
    assert shares[2:] == pytest.approx([0.04] * 2, abs=0.004)


def test_drop_keeps_a_rare_bucket_when_a_finite_source_starts_again():
    samples = list(itertools.islice(Cycle(WIDE, TALL), 100))
    dataset = wds.DataPipeline(samples.__iter__, RULES["dropping"][0]).with_epoch(40)
    for batches in (list(dataset), list(ws.WebLoader(dataset, steps=100))):
        assert rare_share(batches) == pytest.approx(0.04, abs=0.004)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_look_at_a_batch_leaves_no_sample_behind(shards, options):
    loader = wds.WebLoader(streamed(shards).compose(ws.bucket_batched(TWO, batch_size=4)), batch_size=None, **options)
    next(iter(loader))
    assert sorted(real_keys(loader)) == all_keys(86)


class Drawn(IterableDataset):
    def __init__(self, sizes):
        self.sizes, self.rng = sizes, np.random.default_rng(0)

    def __iter__(self):
        while True:
            yield from ({"size": self.sizes[row]} for row in self.rng.integers(len(self.sizes), size=256).tolist())


def test_cocos_sizes_in_sdxls_buckets_on_32_workers():
    """Each worker takes `epoch_length` steps an epoch, and one stands for all."""
    sizes, buckets = size_table("image_coco"), ws.AspectBuckets.sdxl()
    stage = ws.bucket_batched(buckets, batch_size=32, size=size_of, collate=lambda samples: {})
    exact, typical = (ws.epoch_length(len(sizes), stage, num_workers=4, world_size=8, sizes=s) for s in (sizes, None))
    assert typical.per_worker == pytest.approx(exact.per_worker, rel=0.05)
    dataset, seen = wds.DataPipeline(Drawn(sizes), stage).with_epoch(exact.per_worker), Counter()
    for batch in itertools.chain(*[dataset] * 10):
        seen[batch["__shape__"]] += len(batch["__real__"])
    assert seen.total() / 10 == pytest.approx(len(sizes) / 32, rel=0.04)
    labels, shapes = buckets.assign_all(sizes, None)[:2]
    for shape, count in zip(shapes, np.bincount(labels, minlength=len(shapes))):
        expected = count / len(sizes) * seen.total()
        assert abs(seen[shape] - expected) <= 4 * expected**0.5 + 1, shape
