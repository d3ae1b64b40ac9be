"""Real processes under torchrun, with gloo."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import wds_stages as ws
from tests.helpers import ROOT, all_keys, finish, free_port, start_torchrun, torchrun
from tests.scripts.on_ranks import PHOTO_BUCKETS
from tests.training.tokens import job_results

pytestmark = pytest.mark.xdist_group("ranks")
SCRIPT = ROOT / "tests/scripts/on_ranks.py"
PHOTOS = [f"{n:09d}" for n in range(240)]


def results(folder, name="rank"):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-*.json"))]


@pytest.fixture
def job(tmp_path):
    def job(name, urls, ranks=2, **options):
        torchrun(ranks, SCRIPT, name, Path(urls[0]).parent, tmp_path, **options)
        return [rank[name] for rank in results(tmp_path)]

    return job


@pytest.fixture(scope="module")
def jobs(shards, tmp_path_factory):
    names, out = "with_epoch,schedules,disagreement,gradients,accelerate", tmp_path_factory.mktemp("ranks")
    torchrun(2, SCRIPT, names, Path(shards[0]).parent, out)
    return job_results(out)


def joined(parts):
    return sorted(key for part in parts for key in part)


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_photo_once_in_each_of_two_epochs(job, photo_shards, ranks):
    first, second = zip(*job("two_epochs", photo_shards, ranks))
    assert joined(first) == joined(second) == PHOTOS
    assert first != second


def test_a_run_killed_on_2_ranks_finishes_on_3(job, photo_shards, tmp_path):
    job("killed", photo_shards, 2, succeeds=False)
    before = results(tmp_path, "before")
    assert 0 < len(joined(before)) < 240
    assert joined(before + job("killed", photo_shards, 3)) == PHOTOS


def test_the_stock_recipe_gives_each_bucket_its_share_of_the_photos(job, photo_shards):
    ranks = job("stock_recipe", photo_shards)
    assert all(lengths == [promised] * 20 for promised, lengths, _ in ranks)
    seen = Counter(tuple(shape) for *_, shapes in ranks for shape in shapes)
    true = Counter(PHOTO_BUCKETS.assign(size).hw for size in ws.IndexedShards(photo_shards).sizes())
    assert seen.total() == pytest.approx(20 * 240, rel=0.2) and seen.keys() == true.keys()
    for shape, count in true.items():
        expected = count / 240 * seen.total()
        assert abs(seen[shape] - expected) < 3.5 * expected**0.5, shape


def test_with_epoch_gives_per_rank_batches(jobs, shards):
    for rank, result in enumerate(jobs["with_epoch"]):
        assert result == [[steps, steps, shards[rank::2]] for steps in (11, 11, 12)]


def test_ranks_see_one_shape_at_every_step_of_both_schedules(jobs):
    first, second = jobs["schedules"]
    assert first == second
    assert len(first) == 4
    for none, two, three in first.values():
        assert none == two == three
        assert [step for step, *_ in none] == list(range(len(none)))
        assert len({height for _, height, _ in none}) > 2


def test_ranks_that_differ_all_get_an_error(jobs):
    for messages in jobs["disagreement"]:
        assert [name in message for name, message in zip(("shards is", "seed is", "batch_size is"), messages)] == [
            True
        ] * 3


def test_loss_weight_gives_the_gradient_of_one_process(jobs):
    torch.manual_seed(0)
    model, unequal = torch.nn.Linear(3, 1, bias=False), 0
    for (gradient, mine), (_, theirs) in zip(*jobs["gradients"]):
        model.zero_grad()
        model(torch.tensor(mine + theirs)).square().mean().backward()
        torch.testing.assert_close(torch.tensor(gradient), model.weight.grad)
        unequal += len(mine) != len(theirs)
    assert unequal >= 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_data_module_on_one_node_and_on_two(shards, tmp_path, nodes):
    (folder := tmp_path / "shards").mkdir()
    for url in shards:
        shutil.copy(url, folder)
    port = free_port()
    launchers = [
        start_torchrun(2 // nodes, SCRIPT, "data_module", folder, tmp_path, nodes=nodes, node=node, port=port)
        for node in range(nodes)
    ]
    for launcher in launchers:
        finish(launcher)
    prepared, train, val, test, lopsided = zip(*job_results(tmp_path)["data_module"])
    assert prepared == ([6, True], [6, nodes == 2])
    assert joined(train) == joined(val) == all_keys(86)
    assert (joined(test), joined(lopsided)) == (all_keys(44), all_keys(15))


def test_accelerate_leaves_the_loader_alone_and_checkpoints_it(jobs):
    assert joined(jobs["accelerate"]) == all_keys(86)
