"""Mixes whose amounts or parts change: between epochs by phases, and at any step through a state."""

import json
import random
import resource
import subprocess
import sys
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

import wds_stages as ws
from tests.catalog.test_mix import lengths, real, shares, tokens
from tests.helpers import Collect, npy, write_samples

SIZES = {"a": (900, 40), "b": (300, 120), "c": (60, 20)}
EDGES = [10, 30, 60]


def by_edges(**options):
    return ws.bucket_batched(ws.LengthBuckets(EDGES), budget=480, size="json.n", **options)


STAGES = {
    "batched": lambda: ws.batched(16),
    "edges": by_edges,
    "bands": lambda: lengths(480),
    "packs": lambda: ws.pack_batched(240, rows=2, size="json.n", collate=lambda rows: ws.dict_collate([*chain(*rows)])),
}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    found = {}
    for seed, name in enumerate(SIZES):
        samples = [
            each | {"npy": npy(np.ones(json.loads(each["json"])["n"], "u1"))} for each in tokens(*SIZES[name], seed)
        ]
        found[name] = write_samples(folder / name, samples, 4)
    return found


def loaders(urls, stage, state=None, *, ranks=1, names="abc", block_size=None, steps=None, workers=0, **amounts):
    for rank in range(ranks):
        parts = {name: ws.IndexedShards(urls[name], block_size=block_size) for name in names}
        dataset = ws.mix(parts, rank=rank, world_size=ranks, **amounts).compose(stage)
        loader = ws.WebLoader(dataset, steps=steps, num_workers=workers)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        yield loader


def loader(*args, **options):
    return next(loaders(*args, **options))


def everything(urls):
    return {name: real(ws.mix({name: ws.IndexedShards(urls[name])}).compose(ws.batched(100))) for name in urls}


def spread(seen, samples, edges=()):
    """The most times that a sample has come, less the fewest, in the bucket where that is greatest."""
    buckets = {}
    for sample in samples:
        buckets.setdefault(np.searchsorted(edges, sample[2]), []).append(seen[sample])
    return max(max(times) - min(times) for times in buckets.values())


@pytest.mark.parametrize("stage", STAGES)
def test_a_part_goes_on_with_the_samples_that_it_has_not_given(urls, stage):
    state, drawn = None, []
    for weight in (0.9, 0.45):
        run = loader(urls, STAGES[stage](), state, names="ab", weights=[weight, 1 - weight], total=400)
        drawn += [sample for sample in real(run) if sample[0] == "a"]
        state = run.state_dict()
    assert (len(drawn), len(set(drawn))) == (540, 540)


@pytest.mark.parametrize("block_size", [None, 200])
@pytest.mark.parametrize(("stage", "edges"), [("batched", ()), ("edges", EDGES)])
def test_no_sample_comes_again_before_the_rest_of_its_bucket(urls, stage, edges, block_size):
    rng, samples, seen, state, sizes = random.Random(0), everything(urls), Counter(), None, []
    for _ in range(60):
        names = "a" + "".join(rng.sample("bc", rng.randint(0, 2)))
        amounts = {"weights": [rng.uniform(0.1, 1) for _ in names], "total": rng.choice([150, 700, 2500])}
        ranks = list(
            loaders(
                urls, STAGES[stage](), state, ranks=rng.randint(1, 3), names=names, block_size=block_size, **amounts
            )
        )
        steps = rng.randint(1, 12)
        for step in zip(*[list(islice(each, steps)) for each in ranks]):
            seen.update(real(step))
            assert max(spread(seen, own, edges) for own in samples.values()) <= 1
        (text,) = {json.dumps({**each.state_dict(), "counts": None}) for each in ranks}
        state, sizes = ranks[0].state_dict(), [*sizes, len(text)]
    assert min(seen[sample] for own in samples.values() for sample in own) >= 2
    assert max(sizes) < 3000


@pytest.mark.parametrize("block_size", [None, 200])
@pytest.mark.parametrize("stage", ["bands", "packs"])
def test_changes_within_one_pass_repeat_nothing_and_lose_nothing(urls, stage, block_size):
    rng, seen, state = random.Random(1), Counter(), None
    options = {"names": "ab", "block_size": block_size}
    for _ in range(12):
        weights = [rng.uniform(1, 3), 1]
        ranks = list(
            loaders(urls, STAGES[stage](), state, ranks=rng.randint(1, 2), weights=weights, total=200, **options)
        )
        seen.update(sample for each in ranks for sample in real(islice(each, 1)))
        state = ranks[0].state_dict()
    left = {name: SIZES[name][0] - sum(part == name for part, *_ in seen) for name in "ab"}
    seen.update(real(loader(urls, STAGES[stage](), state, weights=left, total=sum(left.values()), **options)))
    assert (len(seen), set(seen.values())) == (1200, {1})


def test_a_change_keeps_the_pieces_of_a_split_sample_that_were_not_seen(tmp_path):
    sizes, first, parts = np.random.default_rng(0).integers(1, 200, (2, 80)), 1, {}
    for name, own in zip("ab", sizes):
        documents = np.split(np.arange(first, first + own.sum()), np.cumsum(own)[:-1])
        parts[name] = ws.IndexedShards(
            write_samples(tmp_path / name, [{"input_ids.npy": npy(d)} for d in documents], 2)
        )
        first += own.sum()
    given, state = Counter(), None
    for repeats, steps in ((0.9, 9), (0.5, 7), (0.8, 5), (1, None)):
        run = ws.WebLoader(ws.mix(parts, repeats=repeats).compose(ws.pack_batched(64, rows=4, overlong="split")))
        run.load_state_dict(state or run.state_dict())
        new = Counter(token for batch in islice(run, steps) for token in batch["input_ids"].flatten().tolist() if token)
        assert steps is None or not new.keys() & given.keys()
        given, state = given + new, run.state_dict()
    assert set(given) == set(range(1, first))


@pytest.mark.parametrize("block_size", [None, 200])
@pytest.mark.parametrize("by", ["samples", "length"])
@pytest.mark.parametrize("stage", STAGES)
def test_each_phase_has_its_shares_and_the_last_repeats(urls, stage, by, block_size):
    scale = 30 if by == "length" else 1
    phases = [(1000 * scale, {"a": 3, "b": 1}), (600 * scale, {"a": 1, "b": 2, "c": 1})]
    options = {"phases": phases, "by": by, "block_size": block_size}
    run, steps, epochs = loader(urls, STAGES[stage](), **options), [], []
    for total, weights in (*phases, *phases[1:] * 2):
        steps.append(len(run))
        batches = list(run)
        epochs.append(seen := real(batches))
        assert len(batches) == steps[-1]
        # `batched` takes a fixed count of each part, and blocks this small differ in their mean length.
        within = 0.02 if (stage, by, block_size) == ("batched", "length", 200) else 0.01
        assert shares(seen, by) == pytest.approx({n: w / sum(weights.values()) for n, w in weights.items()}, abs=within)
        assert sum(length if by == "length" else 1 for *_, length in seen) == pytest.approx(total, rel=within + 0.01)
    assert steps[0] > steps[1] == steps[2] == steps[3]
    assert spread(Counter(chain(*epochs)), everything(urls)["a"]) == 1
    fresh = loader(urls, STAGES[stage](), **options)
    fresh.set_epoch(2)
    assert real(fresh) == epochs[2]


def test_a_later_phase_may_be_edited_without_ending_the_epoch(urls):
    first = (500, [1, 1, 1])
    run = loader(urls, by_edges(), phases=[first, (300, [1, 0, 0])])
    state, *_ = (run.state_dict() for _ in islice(run, 3) if run.step == 3)
    edited = loader(urls, by_edges(), state, phases=[first, (300, [0, 1, 0])])
    assert (edited.epoch, real(edited)) == (0, real(loader(urls, by_edges(), state, phases=[first])))
    assert set(shares(real(edited))) == {"b"}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_changed_mix_resumes_exactly_and_keeps_its_places_under_set_epoch(urls, workers):
    old = loader(urls, by_edges(), names="ab")
    before = real(islice(old, 9))
    options = {"weights": [3, 1, 1], "total": 250, "workers": workers}
    new = loader(urls, by_edges(), old.state_dict(), **options)
    assert (new.epoch, new.step) == (1, 0)
    batches, states = zip(*((batch, new.state_dict()) for _ in range(2) for batch in new))
    assert not set(before) & set(real(batches))
    again = loader(urls, by_edges(), states[3], **options)
    assert real([*again, *again]) == real(batches[4:])
    # A loop that saved its own count of epochs does not take the parts back.
    behind = loader(urls, by_edges(), old.state_dict(), **options)
    behind.set_epoch(0)
    assert not set(before) & set(real(behind))


def test_places_outlive_another_stage_and_another_block_size(urls):
    old = loader(urls, STAGES["packs"](), repeats=0.4, block_size=300)
    seen = real(islice(old, 10))
    new = loader(urls, by_edges(), old.state_dict(), repeats=0.3)
    seen += real(new) + real(loader(urls, lengths(900), new.state_dict(), repeats=0.2, block_size=77))
    assert len(seen) == len(set(seen))


def test_a_state_of_other_data_is_refused(urls):
    run = loader(urls, by_edges(), names="ab")
    next(iter(run))
    state = run.state_dict()
    with pytest.raises(ValueError, match="the part 'b' has other shards"):
        loader({**urls, "b": urls["c"]}, by_edges(), state, names="ab")
    with pytest.raises(ValueError, match="none of this mix's parts"):
        loader(urls, by_edges(), state, names="c")
    with pytest.raises(ValueError, match="seed is 1 here"):
        loader(urls, by_edges(), state, names="ab", seed=1)
    with pytest.raises(ValueError, match="Restore size="):
        loader(urls, ws.batched(4), state, names="ab")
    with pytest.raises(ValueError, match="damaged"):
        loader(urls, by_edges(), state | {"places": state["places"][:-9]}, names="ab")


def test_shares_come_from_the_samples_that_can_be_planned(urls):
    run = loader(urls, lengths(60, handler=Collect()), names="ab", weights=[1, 1], by="length")
    seen = real(run)
    assert shares(seen, "length")["b"] == pytest.approx(0.5, abs=0.005)
    for name, part in run.stats()["parts"].items():
        assert part["real_share"] == pytest.approx(shares(seen, "length")[name])
        assert part["length"] == part["used_length"] == sum(n for own, _, n in seen if own == name)


def test_rare_buckets_take_turns(tmp_path):
    sizes = [(64, 64)] * 980 + [(64, 80 + 8 * n) for n in range(20)]
    urls = write_samples(tmp_path, [{"json": json.dumps({"h": h, "w": w}).encode()} for h, w in sizes], 4)
    size = {"height": "json.h", "width": "json.w"}
    stage = ws.bucket_batched(ws.AspectBuckets(sorted(set(sizes))), batch_size=8, size=size)
    run = ws.WebLoader(ws.mix({"p": ws.IndexedShards(urls)}, total=50).compose(stage))
    epochs = [list(run) for _ in range(20)]
    keys = [[key for batch in batches for key in batch["__key__"]] for batches in epochs]
    assert (len(set(map(len, epochs))), set(map(len, keys)), len(set(chain(*keys)))) == (1, {50}, 1000)
    assert max(sum(int(key) >= 980 for key in own) for own in keys) <= 2


def test_parts_that_are_asked_for_less_than_a_sample_take_turns(urls):
    groups = ws.IndexedShards(urls["a"]).group_by("n")
    run = ws.WebLoader(ws.mix(groups, temperature=float("inf"), total=13).compose(ws.batched(13)))
    seen = Counter(part for _ in range(30) for batch in run for part in batch["__source__"])
    assert (len(seen), seen.total()) == (39, 390) and max(seen.values()) - min(seen.values()) <= 3


def test_a_parts_seed_counts(urls):
    def keys(seed):
        return [sample["__key__"] for sample in ws.mix({"c": ws.IndexedShards(urls["c"], seed=seed)})]

    assert keys(0) != keys(1) == keys(1)


@pytest.mark.parametrize("steps", [None, 30])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_keeps_each_parts_counts(urls, ranks, steps):
    def totals(runs):
        parts = [run.stats()["parts"] for run in runs]
        return {name: [sum(own[name][key] for own in parts) for key in ("emitted", "length")] for name in "abc"}

    options = {"repeats": 1.5, "block_size": 400, "steps": steps}
    first = list(loaders(urls, by_edges(), ranks=ranks, **options))
    seen = [sample for run in first for sample in real(islice(run, 20))]
    second = list(loaders(urls, by_edges(), first[0].state_dict(), ranks=3, **options))
    assert totals(second) == totals(first)
    seen += [sample for run in second for sample in real(run)]
    lengths = {name: [n for part, _, n in seen if part == name] for name in "abc"}
    assert totals(second) == {name: [len(own), sum(own)] for name, own in lengths.items()}
    assert steps or {name: part["used_length"] for name, part in second[1].stats()["parts"].items()} == {
        name: sum(own) for name, own in lengths.items()
    }


def test_many_joined_parts_need_few_file_handles(urls, tmp_path):
    for n in range(150):
        (tmp_path / f"{n}.csv").write_text("key,note\n" + "".join(f"{key:04d},{n}\n" for key in range(60)))
    program = f"""
import resource, wds_stages as ws
resource.setrlimit(resource.RLIMIT_NOFILE, (128, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
parts = {{n: ws.IndexedShards({urls["c"]!r}).join(f"{tmp_path}/{{n}}.csv") for n in range(150)}}
parts = {{n: part.join(ws.IndexedShards({urls["a"]!r})) for n, part in parts.items()}}
batches = list(ws.WebLoader(ws.mix(parts, repeats=0.2).compose(ws.batched(50))))
assert sum(batch["note"].tolist() == batch["__source__"] for batch in batches) == 36
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
