import json
from functools import partial
from unittest.mock import Mock

import lightning
import pytest
import pytorch_lightning
import torch

import wds_stages as ws
from tests.helpers import ROOT, all_keys, real_keys, run, streamed
from tests.scripts.with_lightning import Model, Notes, Rows, module, trainer_for
from tests.training.tokens import job_results, token_data, token_shards, token_stage, tokens
from wds_stages.lightning import ExactResume, ShardDataModule

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("lightning")]
SCRIPT = ROOT / "tests/scripts/with_lightning.py"
COUNT, STEPS = 23, 4  # an epoch's, with a global batch size of 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return token_shards(tmp_path_factory.mktemp("tokens"), COUNT)


@pytest.fixture(scope="module")
def launch(folder, tmp_path_factory):
    run(SCRIPT, folder, out := tmp_path_factory.mktemp("lightning"), warm=True)
    return out


@pytest.fixture(scope="module")
def jobs(launch):
    return job_results(launch)


def keys_of(*logs, epoch=0):
    return sorted(key for log in logs for at, _, keys, _ in log if at == epoch for key in keys)


def test_two_ranks_stopped_by_max_steps_go_on_with_the_next_batch(jobs):
    ranks = jobs["stopped_by_max_steps"]
    for (whole, _, weights), (first, *_), (rest, _, resumed_weights) in ranks:
        assert (len(first), first + rest, resumed_weights) == (3, whole, weights)
    for epoch in (0, 1):
        assert keys_of(*(rank[0][0] for rank in ranks), epoch=epoch) == all_keys(COUNT)


def test_each_validation_set_is_seen_once_in_each_epoch(jobs):
    first, second = (rank[2][1] for rank in jobs["stopped_by_max_steps"])
    for name, count in (("epoch 1, set 0", COUNT), ("epoch 1, set 1", 8)):
        assert sorted(first[name] + second[name]) == all_keys(count)


def test_a_checkpoint_from_two_ranks_is_refused_on_one_in_mid_epoch_but_not_at_an_epochs_end(folder, launch):
    with pytest.raises(ValueError, match="Lightning cannot follow"):
        trainer_for(max_epochs=2).fit(Model(), module(folder), ckpt_path=launch / "stopped_by_max_steps/3.ckpt")
    trainer_for(max_steps=3 * STEPS).fit(
        model := Model(), module(folder), ckpt_path=launch / "stopped_by_max_steps/-1.ckpt"
    )
    assert keys_of(model.seen, epoch=2) == all_keys(COUNT)


def test_predict_gives_each_sample_once(jobs):
    assert sorted(jobs["predict"][0] + jobs["predict"][1]) == all_keys(COUNT)


def test_a_planned_batch_sampler_is_not_split_again_and_resumes(jobs):
    ranks = jobs["batch_sampler"]
    assert all(first + rest == whole for whole, first, rest, _ in ranks), "has fit_loop._data_fetcher changed?"
    assert [keys_of(ranks[0][0], ranks[1][0], epoch=epoch) for epoch in (0, 1)] == [all_keys(COUNT)] * 2
    assert [keys for *_, keys, _ in ranks[0][0][:STEPS]] != [keys for *_, keys, _ in ranks[0][0][STEPS:]]
    assert sorted(ranks[0][3] + ranks[1][3]) == all_keys(COUNT)


def test_workers_that_inherit_nothing_know_their_rank_and_get_each_epoch(jobs, folder):
    (first, here), (second, there) = jobs["fresh_workers"]
    for rank, seen in enumerate((first, second)):
        loader = ws.WebLoader(ws.IndexedShards(folder, rank=rank, world_size=2).decode().compose(token_stage(3)))
        assert [keys for *_, keys, _ in seen] == [real_keys([batch]) for _ in range(2) for batch in loader]
    assert sorted(here["epoch 1, set 0"] + there["epoch 1, set 0"]) == all_keys(COUNT)


def test_packs_of_a_mix_resume(jobs):
    ranks = jobs["packs_of_a_mix"]
    assert all(len(first) == 2 and first + rest == whole for whole, first, rest in ranks)
    assert keys_of(ranks[0][0], ranks[1][0], epoch=1) == sorted(all_keys(COUNT) + all_keys(8))


def test_a_logged_mean_is_exact_when_lightning_is_told_the_batch_size(folder):
    class Logging(Model):
        def validation_step(self, batch):
            numbers = batch["input_ids"][batch["__real__"], 0].float()
            self.log("told", numbers.mean(), batch_size=len(numbers))
            self.log("guessed", numbers.mean())

    data = ShardDataModule(val=partial(token_data, folder, 6, remainder="pad"))
    (metrics,) = trainer_for().validate(Logging(), datamodule=data, verbose=False)
    assert metrics["guessed"] != metrics["told"] == pytest.approx((COUNT - 1) / 2)


def test_a_long_prepare_data_outlasts_the_groups_timeout(jobs):
    assert keys_of(*jobs["long_preparation"]) == all_keys(COUNT)


def test_pytorch_lightning_takes_the_same_module(jobs):
    assert keys_of(*jobs["other_name"]) == all_keys(COUNT)


def test_tensor_parallel_ranks_get_the_same_batches(jobs):
    first, second = jobs["tensor_parallel"]
    assert first == second
    assert keys_of(first[0]) == sorted(first[1]["epoch 0, set 0"]) == all_keys(COUNT)
    assert len(first[0]) == STEPS


def test_a_trainer_on_one_device_of_a_job_sees_all(jobs):
    assert sorted(jobs["one_device_of_two"][0]["epoch 0, set 0"]) == all_keys(COUNT)


def test_an_epoch_length_from_before_the_launch_is_refused(jobs):
    first, second = jobs["length_before_launch"]
    assert "pass it world_size=2" in first["at the loader"] and "pass it world_size=2" in second["at the call"]
    assert first["given the size"] == second["given the size"] == 50


def test_ddp_spawn(folder, tmp_path):
    run(SCRIPT, folder, tmp_path, "spawn", warm=True)
    assert keys_of(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))) == all_keys(COUNT)


class Everywhere(lightning.Callback):
    """Saves at each place where a checkpoint can be made, as `{place}-{batches done}.ckpt`."""

    def __init__(self, out):
        self.out = out

    def save(self, place, trainer, model, *_):
        if not trainer.fit_loop._should_accumulate():
            trainer.save_checkpoint(self.out / f"{place}-{len(model.seen)}.ckpt")

    def setup(self, *_, **__):
        for hook in ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"):
            setattr(self, hook, partial(self.save, hook))


def resumes_exactly(out, data, checkpoints, stop=None, total=None, model=Model, **options):
    """Whether each checkpoint of a run that stops at `stop` leads to the batches and weights of an unstopped one."""
    total = total or {"max_epochs": 3}
    trainer_for(**total, **options).fit(whole := model(), data())
    trainer_for(**stop or total, **options, callbacks=Everywhere(out)).fit(model(), data())
    found = sorted(out.glob(f"{checkpoints}.ckpt"))
    assert found
    for path in found:
        trainer_for(**total, **options).fit(resumed := model(), data(), ckpt_path=path)
        assert resumed.seen == whole.seen[int(path.stem.split("-")[1]) :], path.name
        torch.testing.assert_close(resumed.layer.weight, whole.layer.weight, rtol=0, atol=0, msg=path.name)
    return whole.seen


@pytest.mark.parametrize("total", [{"max_epochs": 3}, {"max_steps": 9}], ids=["by epochs", "by steps"])
@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("validated", [False, True])
def test_checkpoints_at_every_kind_of_place(folder, tmp_path, total, limit, validated):
    data, end = partial(module, folder, partial(token_data, folder) if validated else None), limit or STEPS
    for stop in (end, end + 2):
        (out := tmp_path / str(stop)).mkdir()
        resumes_exactly(out, data, f"*-{stop}", {"max_steps": stop}, total, limit_train_batches=limit)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 2},
        {"val_check_interval": 2},
        {"limit_train_batches": 0.75},
        {"reload_dataloaders_every_n_epochs": 1},
        {"model": partial(Model, asks_for_length=True)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_resume_with_other_settings(folder, tmp_path, options):
    data, steps = partial(module, folder, partial(token_data, folder)), 6 // options.get("accumulate_grad_batches", 1)
    resumes_exactly(tmp_path, data, "*-[46]", {"max_steps": steps}, **options)


def test_a_map_style_dataset_resumes(tmp_path):
    rows = [{"input_ids": torch.tensor(tokens(row)[:3]), "__key__": row} for row in range(COUNT)]
    data = partial(ShardDataModule, lambda: [row | {"__key__": str(row["__key__"])} for row in rows])
    resumes_exactly(tmp_path, partial(data, global_batch_size=6, num_workers=1), "*epoch_end-[46]", {"max_steps": 6})


def bare_sampler(folder):
    return torch.utils.data.DataLoader(Rows(), batch_sampler=ws.PlannedBatchSampler(COUNT, ws.batched(6)))


BARE = {
    "planned": lambda folder: ws.WebLoader(token_data(folder, 6)),
    "short epochs": lambda folder: ws.WebLoader(token_data(folder, 6), steps=3),
    "batch sampler": bare_sampler,
}


@pytest.mark.parametrize(
    ("kind", "model"),
    [*((kind, Model) for kind in BARE), ("planned", partial(Model, asks_for_length=True))],
    ids=[*BARE, "asked for its length"],
)
def test_a_bare_loader_resumes_with_no_callback(folder, tmp_path, kind, model):
    """It needs Lightning's `_loaded_checkpoint`, `_loaded_from_state_dict` and `_combined_loader_states_to_load`."""
    resumes_exactly(tmp_path, partial(BARE[kind], folder), "*-[46]", {"max_steps": 6}, model=model)


def test_a_trainer_on_other_data_gets_no_callback(folder):
    rows = [{"input_ids": torch.tensor([1]), "__key__": "0", "__real__": True}]
    (trainer := trainer_for(max_epochs=1)).fit(Model(), torch.utils.data.DataLoader(rows), BARE["planned"](folder))
    assert not any(isinstance(callback, ExactResume) for callback in trainer.callbacks)


def test_a_state_from_within_a_pass_is_never_dropped_at_an_epochs_end(folder, tmp_path):
    def fit(stage, checkpoint=None, seed=0, **options):
        loader = ws.WebLoader(ws.IndexedShards(folder, seed=seed).decode().compose(stage), steps=2)
        (trainer := trainer_for(**options)).fit(model := Model(), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{options['max_epochs']}.ckpt")
        return [key for _, _, keys, _ in model.seen for key in keys]

    def stage(size):
        schedule = ws.MultiScale.from_shapes([1], budget=size)
        return ws.multigrid_batched(schedule, transform=first_tokens)

    seen = fit(stage(4), max_epochs=1) + fit(stage(7), tmp_path / "1.ckpt", max_epochs=2)
    assert len(seen) == len(set(seen)) == 22
    with pytest.raises(ValueError, match=r"seed is 1 here.*remove 'combined_loader'"):
        fit(stage(4), tmp_path / "1.ckpt", seed=1, max_epochs=2)


@pytest.mark.parametrize("kind", BARE)
def test_deepspeeds_strategy_finds_a_batch_size(folder, kind):
    """DeepSpeed itself needs a GPU, so this calls only the strategy's method that reads the loader."""
    (trainer := trainer_for(max_steps=1)).fit(model := Model(), BARE[kind](folder))
    size = lightning.pytorch.strategies.DeepSpeedStrategy._auto_select_batch_size(Mock(lightning_module=model))
    assert json.dumps(size) == "1" and model.trainer is trainer


def test_short_epochs_resume(folder, tmp_path):
    seen = resumes_exactly(tmp_path, partial(module, folder, steps=3), "*epoch_end-*", {"max_steps": 7})
    assert sorted(key for _, _, keys, _ in seen[:STEPS] for key in keys) == all_keys(COUNT)


def scheduled(source, batch_size):
    stage = ws.multiscale_batched(ws.MultiScale(16, batch_size, divisor=4), transform=first_tokens)
    return source.decode().compose(stage)


def first_tokens(sample, shape, rng):
    return {"input_ids": sample["npy"][:3]}


def test_a_streamed_schedule_keeps_its_step(folder, tmp_path):
    def fit(checkpoint=None, **options):
        builder = partial(scheduled, streamed(f"{folder}/part-{{000..002}}.tar"))
        data = ShardDataModule(builder, global_batch_size=2, steps=5)
        trainer_for(max_epochs=2, **options).fit(model := Model(), data, ckpt_path=checkpoint)
        return [step for *_, step in model.seen]

    assert fit(callbacks=Everywhere(tmp_path), reload_dataloaders_every_n_epochs=1) == list(range(10))
    assert fit(tmp_path / "on_train_batch_end-7.ckpt") == [7, 8, 9]
    assert fit(tmp_path / "on_train_epoch_end-5.ckpt") == [5, 6, 7, 8, 9]


def test_a_stream_with_no_length_does_not_start_its_schedule_again(folder, tmp_path):
    data = ShardDataModule(partial(scheduled, streamed(f"{folder}/part-{{000..002}}.tar")), global_batch_size=2)
    trainer_for(max_steps=3, callbacks=Everywhere(tmp_path)).fit(Model(), data)
    trainer_for(max_steps=5).fit(model := Model(), data, ckpt_path=tmp_path / "on_train_end-3.ckpt")
    assert [step for *_, step in model.seen] == [4, 5]  # Lightning had fetched one ahead


def test_a_reload_calls_the_builder_again_and_the_schedule_goes_on(folder):
    def builder():
        return scheduled(ws.IndexedShards(folder), 8 >> trainer.current_epoch)

    trainer = trainer_for(max_epochs=3, reload_dataloaders_every_n_epochs=1)
    trainer.fit(model := Model(), ShardDataModule(builder))
    assert [keys_of(model.seen, epoch=epoch) for epoch in range(3)] == [all_keys(COUNT)] * 3
    lengths = [sum(at == epoch for at, *_ in model.seen) for epoch in range(3)]
    assert lengths[0] < lengths[1] < lengths[2]
    assert [step for *_, step in model.seen] == list(range(sum(lengths)))


def test_an_epoch_may_begin_on_other_shards_after_a_resume(folder, tmp_path):
    (trainer := trainer_for(max_steps=STEPS)).fit(Model(), module(folder))
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    trainer_for(max_epochs=2).fit(model := Model(), module(f"{folder}/part-000.tar"), ckpt_path=tmp_path / "end.ckpt")
    assert keys_of(model.seen, epoch=1) == all_keys(8)


@pytest.mark.parametrize("form", ["dict of builders", "builder of a list"])
def test_several_sets_in_other_forms(folder, form):
    sets = {"all": partial(token_data, folder, 4), "part": partial(token_data, f"{folder}/part-000.tar", 4)}
    data = ShardDataModule(val=sets if form == "dict of builders" else lambda: [build() for build in sets.values()])
    trainer_for().validate(model := Model(), data, verbose=False)
    assert [sorted(keys) for keys in model.evaluated.values()] == [all_keys(COUNT), all_keys(8)]


@pytest.mark.parametrize("package", [lightning, pytorch_lightning], ids=lambda package: package.__name__)
def test_under_either_name_a_batch_reaches_the_models_own_hooks_whole(folder, package):
    class Hooked(Notes, package.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"moved": True}

        def predict_step(self, batch):
            return batch["moved"], type(batch["__shape__"]), batch["__real__"].sum()

    outputs = trainer_for(package).predict(Hooked(), ShardDataModule(test=partial(token_data, folder, 6)))
    assert {output[:2] for output in outputs} == {(True, ws.Shape)}
    assert sum(output[2] for output in outputs) == COUNT


class Changing:
    """Epochs of 12, 4 and 4 steps, or with `longer`, of 4, 12 and 12."""

    def __init__(self, longer):
        self.sizes, self.change = ((6, 2), 4) if longer else ((2, 6), 12)

    def at(self, step, seed=0):
        return ws.Step(ws.Shape(), self.sizes[step >= self.change])


def changing(folder, longer):
    plain = token_stage(1)
    stage = ws.multiscale_batched(Changing(longer), transform=plain.transform, collate=plain.collate)
    return ws.IndexedShards(folder).decode().compose(stage)


@pytest.mark.parametrize("longer", [True, False])
def test_epochs_of_different_lengths_are_whole_validated_and_resume(folder, tmp_path, longer):
    data = partial(ShardDataModule, lambda: changing(folder, longer), partial(token_data, folder, 12))
    trainer_for(max_epochs=3).fit(whole := Model(), data())
    assert [keys_of(whole.seen, epoch=epoch) for epoch in range(3)] == [all_keys(COUNT)] * 3, "has fit_loop changed?"
    assert [sorted(keys) for keys in whole.evaluated.values()] == [all_keys(COUNT)] * 3
    resumes_exactly(tmp_path, data, "*-4" if longer else "*-1[46]", {"max_steps": 16})
    trainer_for(max_epochs=3, limit_train_batches=0.5).fit(half := Model(), data())
    assert len(half.seen) == len(whole.seen) // 2


def test_a_batch_samplers_epochs_may_differ_in_length_too():
    sampler = ws.PlannedBatchSampler(COUNT, ws.multiscale_batched(Changing(True)))
    loader = torch.utils.data.DataLoader(Rows(), batch_sampler=sampler)
    trainer_for(max_epochs=2).fit(model := Model(), loader)
    assert keys_of(model.seen, epoch=1) == all_keys(COUNT)


@pytest.mark.parametrize("options", [{}, {"callbacks": ExactResume()}, {"reload_dataloaders_every_n_epochs": 1}])
def test_a_bare_loaders_longer_epoch_is_whole(folder, options):
    trainer_for(max_epochs=2, **options).fit(model := Model(), ws.WebLoader(changing(folder, True)))
    assert keys_of(model.seen, epoch=1) == all_keys(COUNT)


def test_lightnings_private_data_fetcher(folder):
    """`iter` on it must drop what it has fetched ahead, and start the loader again."""

    class Restart(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if len(model.seen) == 1:
                iter(trainer.fit_loop._data_fetcher)

    trainer_for(max_steps=2, callbacks=Restart()).fit(model := Model(), module(folder))
    assert model.seen[0][2] == model.seen[1][2]
