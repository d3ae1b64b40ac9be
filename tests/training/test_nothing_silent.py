"""Ways of using a loader that could give a wrong epoch without a word."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import wds_stages as ws
from tests.helpers import (
    Collect,
    all_keys,
    encode,
    image_samples,
    image_stage,
    npy,
    real_keys,
    run,
    smooth,
    streamed,
    summary,
    write_samples,
)


def keys(samples):
    return [sample["__key__"] for sample in samples]


def without_sevens(sample):
    return None if int(sample["__key__"]) % 7 == 0 else sample


@pytest.mark.parametrize(("workers", "block_size"), [(0, None), (3, None), (2, 20)])
def test_with_no_stage_a_map_that_drops_resumes_exactly(shards, workers, block_size):
    dataset = ws.IndexedShards(shards, block_size=block_size).map(without_sevens)
    first, second = ws.WebLoader(dataset, num_workers=workers), ws.WebLoader(dataset)
    seen = keys(itertools.islice(first, 40))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + keys(second)) == [key for key in all_keys(86) if int(key) % 7]


def test_ranks_that_a_dropped_sample_puts_out_of_step_are_told(shards):
    with pytest.warns(UserWarning, match="stand at different steps"):
        list(ws.WebLoader(ws.IndexedShards(shards, rank=0, world_size=2).map(without_sevens)))


def test_a_nested_pipeline_evaluates_as_compose_does(shards):
    stage = ws.batched(10, remainder="drop")
    for builder in (
        lambda: wds.DataPipeline(ws.IndexedShards(shards), stage),
        lambda: wds.DataPipeline(wds.DataPipeline(ws.IndexedShards(shards), wds.decode()), stage),
    ):
        assert real_keys(ws.DataModule(val=builder).val_dataloader()) == all_keys(86)


@pytest.mark.parametrize(
    "make", [image_stage, lambda seed: ws.multiscale_batched(ws.MultiScale(16, 2, divisor=4), seed=seed)]
)
def test_another_stage_seed_is_refused_within_an_epoch(shards, make):
    first, second = (ws.WebLoader(ws.IndexedShards(shards).compose(make(seed=seed))) for seed in (0, 1))
    middle, *_, end = (first.state_dict() for _ in first)
    with pytest.raises(ValueError, match="stage seed is 1 here and 0"):
        second.load_state_dict(middle)
    second.load_state_dict(end)
    assert second.epoch == 1


def test_other_content_of_the_same_sizes_is_refused_and_a_copy_is_not(tmp_path):
    def loader(urls):
        return ws.WebLoader(ws.IndexedShards(urls).compose(ws.batched(2)))

    samples = [{"txt": b"a cat"}] * 200
    next(iter(first := loader(write_samples(tmp_path / "one", samples))))
    loader(shutil.copytree(tmp_path / "one", tmp_path / "copy", copy_function=shutil.copy)).load_state_dict(
        first.state_dict()
    )
    samples[100] = {"txt": b"a dog"}
    with pytest.raises(ValueError, match="shard bytes"):
        loader(write_samples(tmp_path / "other", samples)).load_state_dict(first.state_dict())


def test_set_epoch_moves_a_dataset_and_those_made_from_it_only(shards):
    source = ws.IndexedShards(shards)
    train, val = source.compose(ws.batched(50)), source.compose(ws.batched(50))
    mapped, loader = train.map(dict), DataLoader(val, batch_size=None, num_workers=1, persistent_workers=True)
    before = real_keys(loader)
    train.set_epoch(3)
    assert [each.epoch for each in (source, train, mapped, val)] == [0, 3, 3, 1]
    val.set_epoch(0)
    assert real_keys(loader) == before
    source.set_epoch(5)
    assert [each.epoch for each in (source, train, mapped, val)] == [5] * 4
    assert before != real_keys(loader) == real_keys(train)


@pytest.fixture
def flawed(tmp_path):
    samples = image_samples(60)
    samples[9]["jpg"] = samples[9]["jpg"][:-150]
    return write_samples(tmp_path, samples, 2)


def test_a_stages_strict_handler_beats_a_lenient_source(flawed):
    with pytest.raises(ws.SampleError, match="0009"):
        list(ws.IndexedShards(flawed, handler=Collect()).compose(image_stage(handler=wds.reraise_exception)))


@pytest.mark.parametrize("source", [streamed, lambda urls: ws.IndexedShards(urls, shuffle=False)])
def test_a_handler_that_stops_stops_every_worker(flawed, source):
    dataset = source(flawed).compose(
        ws.multiscale_batched(
            ws.MultiScale.from_shapes([8], budget=128), transform=ws.fit_image(), handler=wds.ignore_and_stop
        )
    )
    assert len(real_keys(ws.WebLoader(dataset, num_workers=2))) <= 18
    with pytest.raises(ValueError, match=r"only ws\.WebLoader can pass on"):
        list(DataLoader(dataset, batch_size=None, num_workers=2))


def test_a_shard_listed_twice_gets_other_crops(shards):
    stage = ws.batched(5, transform=lambda sample, shape, rng: {"draw": rng.random()})
    assert len({draw for b in ws.IndexedShards([shards[0]] * 2).compose(stage) for draw in b["draw"].tolist()}) == 30


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_look_at_a_batch_leaves_the_loop_and_its_state_alone(shards, options):
    dataset = ws.IndexedShards(shards).compose(image_stage())
    loader, seen = ws.WebLoader(dataset, **options), []
    for batch in loader:
        seen.append(summary(batch))
        if len(seen) in (5, 9):
            next(iter(loader))
            assert loader.state_dict()["steps"] == loader.stats()["batches"] == len(seen)
    assert (seen, loader.epoch) == ([summary(batch) for batch in dataset], 1)


def test_a_stream_that_a_look_has_restarted_says_so(shards):
    loader = ws.WebLoader(streamed(shards).compose(ws.batched(4)), num_workers=1, persistent_workers=True)
    with pytest.raises(RuntimeError, match="another loop"):
        for _ in loader:
            next(iter(loader))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_exactly_or_refuses(shards, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(ranks=1):
        dataset = ws.IndexedShards(shards, rank=0, world_size=ranks, block_size=30).compose(ws.batched(3))
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    first, second, resized = make(), make(), make(2)
    first.dataset.set_epoch(2)
    seen = real_keys(itertools.islice(first, 13))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + real_keys(second)) == all_keys(86)
    resized.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="world_size is 2 here and 1"):
        list(resized)


def test_detshuffle_advances_with_fresh_workers(shards):
    def epochs(workers):
        source = wds.DataPipeline(wds.SimpleShardList(shards), ws.tar_samples(), wds.detshuffle(50), ws.batched(86))
        loader = ws.WebLoader(source, num_workers=workers)
        return [real_keys(loader) for _ in range(2)]

    first, second = epochs(1)
    assert first != second and [first, second] == epochs(0)


def test_too_few_shards_for_the_readers_is_named(shards):
    dataset = streamed(shards[:1], nodesplitter=ws.split_by_rank(1, 2)).compose(image_stage())
    with pytest.raises(ValueError, match=r"fewer shards than readers.*ws\.IndexedShards"):
        list(dataset)


@pytest.mark.parametrize(
    ("steps", "field"),
    [
        (lambda data: data.rename(picture="npy"), "picture"),
        (lambda data: data.rename(a="tif;npy").rename(b="a"), "b"),
        (lambda data: data.to_tuple("cls npy"), 1),
        (lambda data: data.to_tuple("npy", "cls"), None),
    ],
)
def test_a_plan_measures_the_field_that_was_renamed_for_the_transform(tmp_path, steps, field):
    sample = {"npy": npy(np.zeros((32, 64, 3), np.uint8)), "thumb.png": encode(smooth(64, 32), "PNG"), "cls": b"1"}
    urls, buckets = write_samples(tmp_path, [sample] * 2), ws.AspectBuckets([(32, 64), (64, 32)])
    stage = ws.bucket_batched(buckets, batch_size=2, transform=ws.fit_image(field), collate=lambda samples: {})
    assert [batch["__shape__"].hw for batch in steps(ws.IndexedShards(urls).decode()).compose(stage)] == [(32, 64)]


def test_a_dict_of_weights_is_pointed_to_mix(shards):
    with pytest.raises(TypeError, match=r"ws\.mix"):
        ws.IndexedShards({shards[0]: 0.9, shards[1]: 0.1})


@pytest.mark.parametrize(("workers", "block_size"), [(0, None), (2, 30)])
@pytest.mark.parametrize("stage", [image_stage(), ws.batched(4)], ids=["buckets", "fixed"])
def test_short_epochs_go_on_where_the_last_stopped(shards, stage, workers, block_size):
    def make(steps=7, **options):
        return ws.WebLoader(ws.IndexedShards(shards, block_size=block_size).compose(stage), steps=steps, **options)

    passes, loader, states = make(None), make(num_workers=workers), []
    expected = [summary(batch) for _ in range(3) for batch in passes]
    next(iter(loader))
    for epoch in range(8):
        loader.set_epoch(epoch)
        batches = [(summary(batch), states.append(loader.state_dict()))[0] for batch in loader]
        assert (batches, len(loader), loader.stats()["batches"]) == (expected[7 * epoch :][:7], 7, 7)
    for done in (3, 7, len(passes), 45):
        (resumed := make()).load_state_dict(states[done - 1])
        assert (resumed.epoch, resumed.step) == divmod(done, 7)
        assert [summary(batch) for batch in resumed] == expected[done : done + 7 - done % 7]
    (jumped := make()).set_epoch(6)
    assert [summary(batch) for batch in jumped] == expected[42:49]


def test_short_epochs_stay_exact_through_a_change_of_ranks(shards):
    def group(ranks):
        return [
            ws.WebLoader(ws.IndexedShards(shards, rank=r, world_size=ranks).compose(ws.batched(1)), steps=10)
            for r in range(ranks)
        ]

    before = group(2)
    seen = Counter(key for loader in before for key in real_keys(itertools.islice(loader, 7)))
    for loader in group(3):
        loader.load_state_dict(before[0].state_dict())
        seen.update(real_keys(itertools.islice(itertools.chain(loader, loader, loader, loader), 24)))
    assert seen == Counter(all_keys(86))


def test_an_iterator_left_open_at_exit_says_nothing(shards):
    program = f"import wds_stages as ws; batches = iter(ws.IndexedShards({shards[0]!r})); next(batches)"
    assert "Exception ignored" not in run("-c", program)


def test_the_statistics_say_where_time_goes(shards):
    loader = ws.WebLoader(ws.IndexedShards(shards).compose(image_stage()), num_workers=1)
    list(loader)
    seconds = loader.stats(seconds=True)["seconds"]
    assert list(seconds) == ["reading", "decoding", "waiting_for_trainer", "waiting_for_batches"]
    assert min(seconds.values()) > 0
