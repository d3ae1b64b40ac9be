"""Agreement, loss weights and waiting, on two real ranks."""

from types import SimpleNamespace

import pytest
import torch

import wds_stages as ws
from tests.helpers import ROOT, all_keys, torchrun
from tests.scripts.in_a_group import model
from tests.training.tokens import job_results, token_shards, tokens
from wds_stages.execution.planned import agreement
from wds_stages.training.weights import group_device

pytestmark = pytest.mark.xdist_group("group")
COUNT = 31


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    out = tmp_path_factory.mktemp("group")
    torchrun(2, ROOT / "tests/scripts/in_a_group.py", token_shards(out / "shards", COUNT), out)
    return job_results(out)


def test_ranks_agree_after_one_has_peeked(jobs):
    assert [sorted(first + second) for first, second in zip(*jobs["peeks"])] == [all_keys(COUNT)] * 2
    assert agreement._PATIENCE_SECONDS <= 3, "a lone peek waits this long"


def test_ranks_that_differ_are_still_told_after_peeks_and_through_a_progress_bar(jobs):
    first, second = jobs["differ_after_peeks"]
    assert "batch_size is 6 here and 7 on rank 1" in first
    assert "batch_size is 7 here and 6 on rank 0" in second


def test_a_rank_that_comes_late_finds_the_difference(jobs):
    assert jobs["late_rank_differs"][0] is None
    assert "batch_size is 9 here and 8 on rank 0" in jobs["late_rank_differs"][1]


def test_torchs_private_get_default_store_is_the_groups_store(jobs):
    assert jobs["stores"] == [True, True]


def test_an_accumulated_step_has_the_gradient_of_one_batch_of_its_real_samples(jobs):
    alone, unequal, repeats = model(), 0, 0
    for (counts, gradient, mine, repeated), (_, _, theirs, more) in zip(*jobs["accumulated"]):
        losses = [alone(torch.tensor(tokens(int(key))))[:, 0].square() for key in mine + theirs]
        alone.zero_grad()
        (torch.cat(losses) if counts else torch.stack([each.mean() for each in losses])).mean().backward()
        torch.testing.assert_close(torch.tensor(gradient), alone[1].weight.grad)
        unequal, repeats = unequal + (len(mine) != len(theirs)), repeats + repeated + more
    assert unequal and repeats


def test_prepare_data_opens_no_group_outlasts_the_timeout_and_passes_on_a_failure(jobs):
    assert jobs["long_preparation"] == [
        [True, "no disk"],
        [True, "prepare_data failed on 1 other rank(s); see their errors"],
    ]


def test_no_rank_waits_for_ever_for_a_dead_one(jobs):
    assert "likely killed" in jobs["silent_rank"][1]


def test_accelerate_leaves_our_loader_alone_and_may_not_split_a_share_again(jobs):
    for found in map(dict, jobs["prepared_by_accelerate"]):
        assert [found.pop(name) for name in ("left alone", "not split", "resampled")] == [True, "runs", "runs"]
        assert len(found) == 8 and all("already split among 2 ranks" in each for each in found.values()), found


@pytest.mark.parametrize(
    ("bound", "batch", "current", "visible", "expected"),
    [
        (None, "cpu", 0, 4, 3),
        (None, "cpu", 0, 1, 0),
        (None, "cpu", 2, 4, 2),
        (None, "cuda:1", 0, 4, 1),
        (2, "cpu", 0, 4, 2),
    ],
)
def test_under_nccl_the_sum_lies_on_this_ranks_gpu(monkeypatch, bound, batch, current, visible, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    group = SimpleNamespace(bound_device_id=bound and torch.device("cuda", bound))
    assert group_device(group, torch.device(batch)) == torch.device("cuda", expected)


@pytest.mark.parametrize(
    ("many", "counts", "message"),
    [
        (False, [1, 2, 3], "one number for each of the batch's 2 samples"),
        (False, torch.ones(2, 5), r"pass mask.sum\(1\)"),
        (False, [1, -1], "0 or more"),
        (False, [1, float("nan")], "0 or more"),
        (False, "lenght", "has only __real__, length"),
        (True, [[1, 2]], "a list of 2, not of 1"),
    ],
)
def test_counts_that_do_not_fit_are_refused(many, counts, message):
    batch = {"__real__": torch.tensor([True, False]), "length": [1, 2]}
    with pytest.raises(ValueError, match=message):
        ws.loss_weight([batch, batch] if many else batch, counts=counts)


def test_a_step_with_nothing_real_weighs_nothing():
    assert ws.loss_weight({"__real__": torch.tensor([False, True])}, counts=[4, 0]).tolist() == [0, 0]
