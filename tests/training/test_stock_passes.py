"""Under a loader that is not ours, each pass is a new epoch, and a look at a batch is no pass."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

import wds_stages as ws
from tests.helpers import all_keys, real_keys, streamed, write_samples

LOADERS = {
    "no workers": {},
    "fresh": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}
SERVED = {"served": {"num_workers": 1, "multiprocessing_context": "forkserver"}}
EVERY = pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)
AND_SERVED = pytest.mark.parametrize("options", (LOADERS | SERVED).values(), ids=LOADERS | SERVED)
COUNT = 24


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    samples = [{"json": json.dumps(list(range(20 + n))).encode()} for n in range(COUNT)]
    return write_samples(tmp_path_factory.mktemp("numbers"), samples, 4)


def draw(sample, shape, rng):
    return {"draw": rng.random()}


STAGE = ws.batched(3, transform=draw)


def draws(batches, name="draw"):
    return {key: value for batch in batches for key, value in zip(batch["__key__"], batch[name].tolist())}


def all_new(*epochs):
    values = [value for epoch in epochs for value in epoch.values()]
    return len(set(values)) == len(values)


# Streamed


@AND_SERVED
def test_a_streams_draws_are_new_in_each_pass_and_the_same_in_each_run(urls, options):
    def run(peeks):
        loader = wds.WebLoader(streamed(urls, shardshuffle=100, seed=0).compose(STAGE), batch_size=None, **options)
        return [(peeks and next(iter(loader)), draws(loader))[1] for _ in range(2)]

    epochs = run(peeks=False)
    assert all_new(*epochs) and [sorted(epoch) for epoch in epochs] == [all_keys(COUNT)] * 2
    assert run(peeks=True) == epochs


@EVERY
def test_a_stream_that_is_left_early_moves_on_too(urls, options):
    loader = DataLoader(streamed(urls).compose(STAGE), batch_size=None, **options)
    assert all_new(*(draws(itertools.islice(loader, 2)) for _ in range(3)))


class Wrapper(IterableDataset):
    def __init__(self, inner, stage=iter):
        self.inner, self.stage = inner, stage

    def __iter__(self):
        return self.stage(self.inner)


@EVERY
@pytest.mark.parametrize("stage", [STAGE, lambda samples: STAGE(samples)], ids=["held", "hidden"])
def test_in_a_dataset_of_the_users_own(urls, options, stage):
    loader = DataLoader(Wrapper(streamed(urls), stage), batch_size=None, **options)
    assert all_new(draws(loader), draws(loader))


def test_windows_are_new_in_each_pass(urls):
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=4, size="json", max_length=4, overlong="window")
    dataset = streamed(urls).decode().compose(stage)
    first, second = ([span for batch in dataset for span in batch["__span__"]] for _ in range(2))
    assert first != second


MULTIGRID = ws.Multigrid(ws.Shape(16, 16), 1, milestones=[0, 8, 16, 20])


@EVERY
@pytest.mark.parametrize("cut", ["dataset", "loader", "loop"])
def test_a_schedule_goes_on_from_pass_to_pass(urls, options, cut):
    dataset = streamed(urls).compose(ws.multigrid_batched(MULTIGRID))
    dataset = dataset.with_epoch(6 // options.get("num_workers", 1)) if cut == "dataset" else dataset.repeat()
    loader = wds.WebLoader(dataset, batch_size=None, **options)
    loader = loader.with_epoch(6) if cut == "loader" else loader
    next(iter(loader))
    batches = [batch for _ in range(3) for batch in itertools.islice(loader, 6 if cut == "loop" else None)]
    assert [batch["__step__"] for batch in batches] == list(range(18))
    assert [batch["__shape__"] for batch in batches] == [MULTIGRID.at(step).shape for step in range(18)]


def test_progressive_resizing_grows_over_the_passes_of_a_finite_stream(urls):
    dataset = streamed(urls).compose(ws.multiscale_batched(ws.Progressive(8, 16, 2, steps=6, stages=2, divisor=8)))
    assert [{batch["__shape__"].height for batch in dataset} for _ in range(2)] == [{8}, {16}]


def test_a_hidden_schedule_is_refused(urls):
    stage = ws.multigrid_batched(MULTIGRID)
    with pytest.raises(ValueError, match=r"step 0 in every pass.*ws\.WebLoader"):
        next(iter(DataLoader(Wrapper(streamed(urls), lambda samples: stage(samples)), None, num_workers=1)))


# Planned


def planned(urls, stage=STAGE, **options):
    return ws.IndexedShards(urls, **options).compose(stage)


def epochs_of(dataset, count):
    loader = ws.WebLoader(dataset)
    return [list(draws(loader).items()) for _ in range(count)]


@AND_SERVED
def test_a_plan_moves_on_and_ranks_agree_though_one_looks_at_batches(urls, options):
    """Workers have made all four batches by the time that the first is taken."""
    for rank in range(2):
        dataset = planned(urls, rank=rank, world_size=2)
        loader, got = DataLoader(dataset, batch_size=None, **options), []
        for looks in (1, 3):
            list(itertools.islice(loader, looks * (rank == 0)))
            got.append(list(draws(itertools.islice(loader, len(loader))).items()))  # as Lightning stops
        assert (got, dataset.epoch) == (epochs_of(dataset, 2), 2)


@EVERY
def test_it_goes_on_from_the_epoch_that_was_set_also_in_a_wrapper(urls, options):
    expected, dataset = epochs_of(planned(urls), 4), planned(urls)
    loader = DataLoader(Wrapper(dataset), batch_size=None, **options)
    for _ in range(2):
        dataset.set_epoch(2)
        assert [list(draws(loader).items()) for _ in range(2)] == expected[2:]


@pytest.mark.parametrize("make", [DataLoader, ws.WebLoader])
@EVERY
def test_each_round_of_a_repeat_is_an_epoch(urls, options, make):
    expected = [pair for epoch in epochs_of(planned(urls), 4) for pair in epoch]

    def pairs(batches):
        return [pair for batch in batches for pair in draws([batch]).items()]

    twice = make(planned(urls).repeat(2), batch_size=None, **options)
    assert pairs(twice) + pairs(twice) == expected
    assert pairs(itertools.islice(make(planned(urls).repeat(), batch_size=None, **options), 32)) == expected


@EVERY
def test_a_cut_pass_is_not_the_same_for_ever(urls, options):
    cut = wds.WebLoader(planned(urls), batch_size=None, **options).with_epoch(3)
    assert all_new(draws(cut), draws(cut), draws(cut))
    loader = DataLoader(planned(urls), batch_size=None, **options)
    first, *later = (draws(itertools.islice(loader, 3)) for _ in range(4))
    assert first == later[0] and all_new(*later)


@EVERY
def test_samples_that_the_loader_batches(urls, options):
    loader = DataLoader(ws.IndexedShards(urls), batch_size=4, **options)
    first = next(iter(loader))["__key__"]
    assert first == next(iter(loader))["__key__"]
    one, two = ([key for batch in loader for key in batch["__key__"]] for _ in range(2))
    assert one[:4] == first and one != two and sorted(one) == sorted(two) == all_keys(COUNT)


def test_our_loader_starts_at_the_epoch_that_was_set(urls):
    list(dataset := planned(urls))
    assert (dataset.epoch, ws.WebLoader(dataset).epoch) == (1, 0)


def first_of_each(requests):
    return [request[0] for request in requests]


class Requests:
    def __getitem__(self, request):
        return request


@EVERY
def test_a_batch_sampler_moves_on(options):
    stage = ws.batched(4)
    loader = DataLoader(
        Requests(), batch_sampler=ws.PlannedBatchSampler(12, stage), collate_fn=first_of_each, **options
    )
    for epoch in range(2):
        next(iter(loader))
        plan = ws.plan_epoch(12, stage, epoch=epoch)
        assert list(loader) == [plan.batch(step).indices.tolist() for step in range(3)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_modules_map_style_loader_moves_on(workers):
    rows = [{"__key__": key} for key in all_keys(10)]
    loader = ws.DataModule(lambda: rows, global_batch_size=4, num_workers=workers).train_dataloader()
    first = next(iter(loader))["__key__"]
    one, two = real_keys(loader), real_keys(loader)
    assert one[:4] == first and one != two and sorted(one) == sorted(two) == all_keys(10)


@pytest.mark.filterwarnings("ignore")
@EVERY
@pytest.mark.parametrize("taken", [3, None])
def test_torchdatas_loader_goes_on_from_the_epoch_of_its_state(urls, options, taken):
    from torchdata.stateful_dataloader import StatefulDataLoader

    expected = epochs_of(planned(urls), 3)
    before, after = (StatefulDataLoader(planned(urls), batch_size=None, **options) for _ in range(2))
    list(before)
    seen = list(draws(itertools.islice(before, taken)).items())
    after.load_state_dict(before.state_dict())
    seen += [pair for _ in range(2 if taken else 1) for pair in draws(after).items()]
    assert seen == expected[1] + expected[2]


# The global generators


def drawn():
    return torch.tensor([torch.rand((), dtype=torch.float64), np.random.rand(), random.random()])


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


def with_draws(sample, *_):
    return {**sample, "draws": drawn()}


def draws_for_batch(samples):
    return {"draws": drawn()[None]}


PLACES = {
    "before": lambda shards: shards.map(with_draws).compose(ws.batched(1)),
    "transform": lambda shards: shards.compose(
        ws.bucket_batched(ws.LengthBuckets(), batch_size=1, size="json", transform=with_draws)
    ),
    "collate": lambda shards: shards.compose(ws.batched(1, collate=draws_for_batch)),
    "after": lambda shards: shards.compose(ws.batched(1)).map(with_draws),
    "part of a mix": lambda shards: ws.mix({"all": shards.map(with_draws)}).compose(ws.batched(1)),
    "no stage": lambda shards: shards.map(with_draws),
}


def numbers(batches):
    return [number for batch in batches for number in batch["draws"].flatten().tolist()]


@pytest.mark.parametrize("place", PLACES)
def test_global_draws_differ_by_rank_and_epoch_and_survive_a_resume(urls, place):
    def loader(rank, workers=0):
        return ws.WebLoader(PLACES[place](ws.IndexedShards(urls, rank=rank, world_size=2)), num_workers=workers)

    seed_all(0)
    untouched, first, second = drawn(), loader(0), loader(1)
    seed_all(0)
    epochs = [numbers(first), numbers(first), numbers(second)]
    assert torch.equal(drawn(), untouched)
    assert len(set(itertools.chain(*epochs))) == 3 * 3 * COUNT // 2
    stopped, resumed = loader(0), loader(0, workers=2)
    begun = numbers(itertools.islice(stopped, 5))
    resumed.load_state_dict(stopped.state_dict())
    assert begun + numbers(resumed) == epochs[0]


def test_global_draws_after_a_buffer_do_not_repeat(urls):
    assert len(set(numbers(ws.IndexedShards(urls).shuffle(100).map(with_draws)))) == 3 * COUNT


@pytest.mark.parametrize("workers", [0, 1])
def test_the_ranks_of_a_stream_share_no_global_draws(urls, workers):
    seen = []
    for rank in range(2):
        dataset = streamed(urls, nodesplitter=ws.split_by_rank(rank, 2)).compose(ws.batched(2, transform=with_draws))
        loader = DataLoader(dataset, batch_size=None, num_workers=workers)
        for _ in range(2):
            seed_all(0)
            seen += numbers(loader)
    assert len(set(seen)) == 2 * 3 * COUNT
