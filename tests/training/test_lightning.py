import json
from pathlib import Path

import pytest

import wds_stages as ws
from tests.helpers import ROOT, all_keys, run, streamed

pytestmark = pytest.mark.filterwarnings("ignore")
SCRIPT = ROOT / "tests/scripts/with_lightning.py"


def logs(folder):
    return [list(map(json.loads, path.read_text().splitlines())) for path in sorted(folder.glob("rank-*.jsonl"))]


def training(log):
    return [entry for entry in log if entry[0] == "train"]


def validated(ranks, epoch):
    return sorted(key for log in ranks for kind, at, keys in log if (kind, at) == ("val", epoch) for key in keys)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_resume_mid_epoch_to_the_same_batches_and_validate_every_epoch(shards, tmp_path, strategy):
    whole, resumed, folder = tmp_path / "whole", tmp_path / "resumed", Path(shards[0]).parent
    whole.mkdir()
    resumed.mkdir()
    run(SCRIPT, folder, whole, strategy, 2)
    run(SCRIPT, folder, resumed, strategy, 2, whole / "step=3.ckpt")
    assert len(logs(whole)) == 2
    assert [training(log) for log in logs(resumed)] == [training(log)[3:] for log in logs(whole)]
    for epoch in (0, 1):
        batches = [entry[2][1] for log in logs(whole) for entry in training(log) if entry[1] == epoch]
        assert sorted(key for keys, real, *_ in batches for key, mark in zip(keys, real) if mark) == all_keys(86)
        assert validated(logs(whole), epoch) == validated(logs(resumed), epoch) == all_keys(86)
    if strategy == "ddp":
        assert "Lightning cannot follow" in run(
            SCRIPT, folder, resumed, "auto", 1, whole / "step=3.ckpt", succeeds=False
        )


@pytest.fixture
def fit(shards, tmp_path):
    from tests.scripts import with_lightning

    def fit(name, checkpoint=None, **options):
        (tmp_path / name).mkdir()
        checkpoint = checkpoint and tmp_path / "whole" / checkpoint
        with_lightning.fit(Path(shards[0]).parent, tmp_path / name, checkpoint=checkpoint, workers=0, **options)
        return training(*logs(tmp_path / name))

    return fit


def test_checkpoints_at_every_kind_of_place(fit):
    whole = fit("whole")
    steps = len(whole) // 2
    assert [entry[2][1] for entry in whole[:steps]] != [entry[2][1] for entry in whole[steps:]]
    for name, done in [("end-epoch=0", steps), *((f"step={n}", n) for n in (steps - 1, steps, steps + 1))]:
        assert fit(name, f"{name}.ckpt") == whole[done:], name


def test_a_streamed_schedule_keeps_its_step(fit, shards):
    def builder(folder, batch_size):
        stage = ws.multiscale_batched(ws.MultiScale(16, 2, divisor=4), transform=ws.fit_image(output="tensor"))
        return streamed(shards).compose(stage)

    for name, checkpoint, first in [("whole", None, 0), ("middle", "step=7.ckpt", 7), ("end", "end-epoch=0.ckpt", 5)]:
        log = fit(name, checkpoint, builder=builder, steps=5)
        assert [(step, batch[3]) for *_, (step, batch) in log] == [(n, n) for n in range(first, 10)]
