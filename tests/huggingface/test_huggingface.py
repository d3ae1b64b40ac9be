import importlib
import inspect
import json
import os
import sys
from functools import partial

import accelerate
import numpy as np
import pytest
import torch
import transformers

import wds_stages as ws
from tests.helpers import ROOT, all_keys, image_stage, streamed, torchrun
from tests.huggingface.architectures import CASES, alone, gradient
from tests.scripts import with_transformers as script
from tests.scripts.with_transformers import (
    RATE,
    Noting,
    StopAt,
    Trainer,
    arguments,
    data_for,
    model_of,
    trained,
    weights,
)
from tests.training.tokens import job_results, token_data, token_shards, token_stage, tokens
from wds_stages.catalog.tar.reader import Reader

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("transformers")]
loads_sharded = pytest.mark.skipif(not script.RECENT, reason="this transformers cannot load a model sharded")
COUNT = 29


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return token_shards(tmp_path_factory.mktemp("tokens"), COUNT)


@pytest.fixture(scope="module")
def launch(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("transformers")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # it may lead to the oldest version
    torchrun(2, ROOT / "tests/scripts/with_transformers.py", folder, out, PYTHONPATH=path)
    return out


@pytest.fixture(scope="module")
def jobs(launch):
    return job_results(launch)


def plain_loss(model, keys):
    """The mean over these samples' labels, with each sample put through the model alone."""
    losses = []
    for ids in (torch.tensor(tokens(int(key))) for key in keys):
        logits = model(input_ids=ids[None]).logits[0]
        causal = logits.ndim == 2
        losses.append(
            torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
            if causal
            else (logits - ids[0] / 10) ** 2
        )
    return torch.cat(losses).mean()


def assert_plain_training(kind, ranks, twice=0):
    """The ranks saw each sample once, and made the steps of one process with one batch a step."""
    steps = [[key for part in step for key in part] for step in zip(*(rank["steps"] for rank in ranks))]
    assert sorted(key for step in steps for key in step) == sorted(all_keys(COUNT) + all_keys(twice))
    model, losses = model_of(kind), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for keys in steps:
        optimizer.zero_grad()
        (loss := plain_loss(model, keys)).backward()
        optimizer.step()
        losses.append(loss.item())
    for rank in ranks:
        torch.testing.assert_close(torch.tensor(rank["weights"]), torch.tensor(weights(model)), rtol=0, atol=2e-6)
    assert np.mean([rank["loss"] for rank in ranks]) == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_repeats_add_nothing_under_accumulation(jobs, kind):
    ranks = [rank[kind] for rank in jobs["gradients"]]
    assert_plain_training(kind, ranks)
    assert sum(rank["repeats"] for rank in ranks) > 0


@pytest.mark.parametrize("stage", script.STAGES)
@pytest.mark.parametrize("job", ["stages", "with_trl"])
def test_each_stage_trains_evaluates_and_predicts_as_one_process_with_one_sample_at_a_time(jobs, job, stage):
    (kind, source, _), ranks = script.STAGES[stage], [rank[stage] for rank in jobs[job]]
    assert_plain_training(kind, ranks, twice=10 * (source is script.mixed))
    expected = plain_loss(model_of(kind), all_keys(COUNT)).item()
    for rank in ranks:
        assert rank["eval_loss"] == pytest.approx(expected, rel=1e-6)
        assert sorted(np.hstack(rank["keys"]).tolist()) == all_keys(COUNT)


@loads_sharded
@pytest.mark.parametrize("stage", ["padded", "packed"])
def test_fsdp(jobs, stage):
    assert_plain_training("llama", [rank[stage] for rank in jobs["sharded"]])


@loads_sharded
def test_under_fsdp_a_model_that_cannot_be_packed_is_refused_on_every_rank_and_trains_with_padding(jobs):
    for refusal, _ in jobs["sharded_hybrid"]:
        assert "cannot keep packed samples apart" in refusal
    case = CASES["JambaForCausalLM"]
    mean = np.mean([loss for _, loss in jobs["sharded_hybrid"]])
    assert mean == pytest.approx(alone(case.model(), case.samples(), case.weight), rel=2e-5)


@pytest.mark.parametrize("name", script.ON_RANKS)
def test_speech_and_images_on_two_ranks_give_the_gradient_of_the_samples_alone(jobs, name):
    case = CASES[name]
    model, samples = case.model(), case.samples()
    loss = alone(model, samples, case.weight)
    for rank in jobs["architectures"]:
        step = (torch.tensor(weights(model)) - torch.tensor(rank[name]["weights"])) / RATE
        assert (step - gradient(model)).norm() < 1e-3 * gradient(model).norm()
        assert rank[name]["eval_loss"] == pytest.approx(loss, rel=2e-5)


@pytest.mark.parametrize("stage", script.STAGES)
def test_the_tokens_seen_are_the_real_ones_of_all_ranks(jobs, stage):
    rows = [*range(COUNT), *range(10 * (script.STAGES[stage][1] is script.mixed))]
    assert [rank[stage]["tokens"] for rank in jobs["stages"]] == [sum(len(tokens(row)) for row in rows)] * 2


def test_preference_pairs_in_uneven_batches_give_the_step_of_trl_on_one_batch(jobs, tmp_path):
    import datasets
    import trl

    rows = datasets.Dataset.from_list(list(map(script.pair, range(COUNT))))
    theirs = script.preference_trainer(trl.DPOTrainer, tmp_path, per_device_train_batch_size=COUNT)(rows)
    assert theirs.train_dataset[3]["chosen_ids"] == script.pair_tokens({"npy": tokens(3)})["chosen_ids"]
    loss = theirs.evaluate()["eval_loss"]
    theirs.train()
    for rank in jobs["preferences"]:
        assert rank["repeats"] and rank["eval_loss"] == pytest.approx(loss, rel=1e-5)
        np.testing.assert_allclose(rank["weights"], weights(theirs.model), atol=2e-6)


def test_pictures_of_many_shapes_and_a_plain_module_given_by_position(shards, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, image, cls):
            logits = super().forward(image.float().mean((2, 3)) / 255)
            return {"loss": torch.nn.functional.cross_entropy(logits, cls), "logits": logits}

    class PassesOn(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    class Mixed(Noting, script.ShardTrainerMixin, PassesOn):
        pass

    data = ws.IndexedShards(shards).decode().compose(image_stage(16, remainder="pad"))
    trainer = Mixed(Model(3, 3), arguments(tmp_path, label_names=["cls"], dataloader_num_workers=1), None, data)
    assert sorted(key for step in trained(trainer)["steps"] for key in step) == all_keys(86)
    output = trainer.predict(data)
    assert output.label_ids.tolist() == [row % 3 for row in range(86)]
    loss = torch.nn.functional.cross_entropy(*map(torch.tensor, output[:2]))
    assert output.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_second_split_is_refused_and_nothing_else(jobs):
    trainers = ["Trainer", "Trainer, not dispatched", "Trainer over a WebLoader"]
    assert jobs["second_split"] == [[*trainers, "prepared", "prepared sampler"]] * 2


def eval_loss(model, urls, stage, out, decode=True):
    data = ws.IndexedShards(urls)
    return Trainer(model, arguments(out)).evaluate((data.decode() if decode else data).compose(stage))["eval_loss"]


def sharp(kind):
    """Its loss shows a wrong label, position or neighbour."""
    model = model_of(kind)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def flattened(samples, **options):
    samples = [each for row in samples for each in row] if isinstance(samples[0], list) else samples
    return transformers.DataCollatorWithFlattening(**options)([{"input_ids": s["npy"].tolist()} for s in samples])


def row_by_row(rows):
    made = [flattened(row) for row in rows]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {name: pad([each[name][0] for each in made], padding_value=-100 * (name == "labels")) for name in made[0]}


def without_repeats(rows):
    return flattened([[sample for row in rows for sample in row if sample.get("__real__", True)]])


@pytest.mark.parametrize("collate", [flattened, partial(flattened, return_seq_idx=True), row_by_row, without_repeats])
def test_repeats_add_nothing_under_a_pack_collate_of_ones_own(folder, tmp_path, collate):
    model, stage = sharp("gpt2"), ws.pack_batched(24, rows=8, remainder="pad", collate=collate)
    assert not all(batch["__real__"].all() for batch in ws.IndexedShards(folder).decode().compose(stage))
    assert eval_loss(model, folder, stage, tmp_path) == pytest.approx(plain_loss(model, all_keys(COUNT)).item())


def test_a_plain_batch_may_be_flattened(folder, tmp_path):
    model, stage = sharp("gpt2"), ws.batched(8, remainder="pad", collate=flattened)
    assert eval_loss(model, folder, stage, tmp_path) == pytest.approx(plain_loss(model, all_keys(COUNT)).item())
    data = ws.IndexedShards(folder).decode().compose(ws.batched(7, collate=flattened))
    output = Trainer(model, arguments(tmp_path)).predict(data)
    assert (len(output.keys), sorted(np.hstack(output.keys))) == (len(output.predictions), all_keys(COUNT))


def test_repeats_that_cannot_be_found_in_their_row_are_refused(folder, tmp_path):
    stage = ws.pack_batched(24, rows=8, remainder="pad", collate=partial(flattened, return_position_ids=False))
    with pytest.raises(ValueError, match="seq_idx"):
        eval_loss(model_of("llama"), folder, stage, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("keys", [["input_ids"], ["input_ids", "labels"]])
def test_padding_on_the_left_changes_no_loss(folder, tmp_path, kind, keys):
    model, stage = sharp(kind), token_stage(8, collate=ws.dict_collate_and_pad(keys, padding_side="left"))
    assert eval_loss(model, folder, stage, tmp_path) == pytest.approx(plain_loss(model, all_keys(COUNT)).item())


@pytest.mark.parametrize(
    ("keys", "options", "decode"),
    [
        ("input_ids", {}, True),
        ("input_ids", {"padding_side": "left", "pad_multiple": 16}, False),
        (["input_ids.npy", "labels.npy"], {}, False),
        (["npz.input_ids", "npz.labels"], {}, True),
        ("npz.input_ids", {}, True),
    ],
)
def test_stored_labels_are_used_however_the_collate_names_them(tmp_path, keys, options, decode):
    rows = [{"input_ids": ids, "labels": np.where(np.arange(len(ids)) < 2, -100, ids)} for ids in map(tokens, range(5))]
    stored = [{"npz": row} if "npz" in str(keys) else {f"{name}.npy": row[name] for name in row} for row in rows]
    ws.write_shards(stored, f"{tmp_path}/shards/%d.tar")
    model, counts = sharp("gpt2"), [len(row["labels"]) - 2 for row in rows]
    each = [model(**{name: torch.tensor(row[name])[None] for name in row}).loss.item() for row in rows]
    stage = ws.batched(4, collate=ws.dict_collate_and_pad(keys, **options))  # the last batch's labels come stacked
    loss = eval_loss(model, f"{tmp_path}/shards", stage, tmp_path, decode)
    assert loss == pytest.approx(np.average(each, weights=counts))


def test_labels_that_fit_no_tokens_are_refused(folder, tmp_path):
    stage = token_stage(8, collate=ws.dict_collate_and_pad("input_ids", max_length=4, truncate=True))
    with pytest.raises(ValueError, match="name them too"):
        eval_loss(model_of("llama"), folder, stage, tmp_path)


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({"num_train_epochs": 3}, 3), ({"num_train_epochs": 2.5, "gradient_accumulation_steps": 2}, 2.5), ({}, 3)],
)
def test_epochs_of_different_lengths_are_whole_and_resume(folder, tmp_path, options, epochs):
    """They take 4, 12 and 15 steps."""

    def trainer(**more):
        stage = ws.multiscale_batched(
            ws.Progressive(32, 64, 2, steps=10, stages=2), transform=script.tokens_only, collate=script.PAD
        )
        args = arguments(tmp_path, lr_scheduler_type="linear", **options or {"max_steps": 31})
        return Trainer(model_of("llama"), args, train_dataset=ws.IndexedShards(folder).decode().compose(stage), **more)

    whole = trained(first := trainer())
    keys = [key for step in whole["steps"] for key in step]
    assert sorted(keys[: int(epochs) * COUNT]) == sorted(all_keys(COUNT) * int(epochs))
    assert (first.state.epoch, first.state.max_steps) == (pytest.approx(epochs, abs=0.04), len(whole["steps"]))
    before, rest = trained(trainer(callbacks=[StopAt(6)])), trained(trainer(), resume_from_checkpoint=True)
    assert (before["steps"] + rest["steps"], rest["weights"]) == (whole["steps"], whole["weights"])


def test_tensor_parallel_ranks_get_the_same_batches_and_predict_once(jobs):
    first, second = jobs["tensor_parallel"]
    assert first["steps"] == second["steps"]
    assert_plain_training("llama", [first])
    assert first["keys"] == all_keys(COUNT)


def test_a_resumed_run_ends_with_the_same_weights(jobs):
    for whole, first, rest, from_the_end in jobs["resumed"]:
        assert first["steps"] + rest["steps"] == whole["steps"]
        assert from_the_end["steps"] == whole["steps"][len(whole["steps"]) // 2 :]
        assert rest["weights"] == from_the_end["weights"] == whole["weights"]


@pytest.mark.parametrize("place", ["middle", "end"])
def test_one_rank_finishes_what_two_began_and_reads_nothing_twice(jobs, launch, folder, tmp_path, monkeypatch, place):
    read, original = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, shards, *more: read.extend(shards) or original(self, shards, *more)
    )
    trainer = script.resumable(folder, tmp_path)
    rest = trained(trainer, resume_from_checkpoint=str(*(launch / "resumed" / place).glob("*")))["steps"]
    before = [key for rank in jobs["resumed"] for step in rank[1]["steps"] for key in step]
    keys = [key for step in rest for key in step]
    assert sorted(keys[:-COUNT] + (before if place == "middle" else all_keys(COUNT))) == all_keys(COUNT)
    assert sorted(keys[-COUNT:]) == all_keys(COUNT)
    assert len(read) == len(keys)
    assert (trainer.state.epoch, trainer.state.global_step) == (2, trainer.state.max_steps)


def test_metrics_equal_those_of_one_process(jobs, folder, tmp_path):
    by_itself, model = script.evaluated(folder, tmp_path)[0], model_of("gpt2")
    for name, count in (("all", COUNT), ("part", 10)):
        assert by_itself[f"eval_{name}_loss"] == pytest.approx(plain_loss(model, all_keys(count)).item(), rel=1e-5)
        assert by_itself[f"eval_{name}_rows"] == count
        assert by_itself[f"eval_{name}_tokens"] == sum(len(tokens(row)) - 1 for row in range(count))
        for metrics, *_ in jobs["evaluated"]:
            for measure in (f"eval_{name}_{each}" for each in ("loss", "rows", "tokens", "right")):
                assert metrics[measure] == pytest.approx(by_itself[measure], rel=1e-5)


def test_predictions_come_once_each_in_the_shards_order(jobs):
    model = model_of("bert")
    expected = [model(torch.tensor(tokens(row))[None]).logits.item() for row in range(COUNT)]
    for _, keys, predictions, labels, loss in jobs["evaluated"]:
        assert keys == all_keys(COUNT)
        np.testing.assert_allclose(np.ravel(predictions), expected, atol=1e-6)
        np.testing.assert_allclose(labels, np.arange(COUNT) / 10, rtol=1e-6)
        assert loss == pytest.approx(plain_loss(model, keys).item(), rel=1e-5)


def test_a_subclasss_own_loss_is_weighted_too(folder, tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert not any(name.startswith("__") for name in inputs)
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
            return torch.nn.functional.mse_loss(logits[:, 0], inputs["labels"].float())

    args = arguments(tmp_path, gradient_accumulation_steps=3, remove_unused_columns=False)
    assert_plain_training("bert", [trained(Own(model_of("bert"), args, train_dataset=data_for("bert", folder)))])


def test_samples_are_counted_and_not_batches(folder, tmp_path):
    trainer = Trainer(model_of("llama"), arguments(tmp_path), train_dataset=token_data(folder, 8))
    assert trainer.num_examples(trainer.get_train_dataloader()) == COUNT
    metrics = trainer.train().metrics
    assert metrics["train_samples_per_second"] / metrics["train_steps_per_second"] == pytest.approx(COUNT / 4, rel=0.01)


@pytest.mark.parametrize("source", ["short epochs", "stream"])
def test_other_loaders_resume_under_max_steps(folder, tmp_path, source):
    def trainer(**options):
        stream = streamed(f"{folder}/part-{{000..002}}.tar").decode().compose(token_stage(4))
        data = stream if source == "stream" else ws.WebLoader(token_data(folder, 4), steps=3)
        return Trainer(model_of("llama"), arguments(tmp_path, max_steps=10), train_dataset=data, **options)

    first = trained(trainer(callbacks=[StopAt(4)]))["steps"]
    rest = trained(trainer(), resume_from_checkpoint=True)["steps"]
    assert (len(first), len(rest)) == (4, 6)
    if source == "short epochs":
        assert first + rest == trained(trainer())["steps"]


def test_a_stream_is_evaluated_once(folder, tmp_path):
    stream = streamed(f"{folder}/part-{{000..002}}.tar").decode().compose(token_stage(4, remainder="drop"))
    assert Trainer(model_of("llama"), arguments(tmp_path)).predict(stream).keys == all_keys(COUNT)


def test_metrics_batch_by_batch_and_unjoined(folder, tmp_path):
    calls = []

    def by_batch(prediction, compute_result):
        calls.append((len(prediction.predictions), len(prediction.inputs), len(prediction.losses), compute_result))
        return {"calls": len(calls)}

    args = arguments(
        tmp_path, batch_eval_metrics=True, eval_do_concat_batches=False, include_for_metrics=["inputs", "loss"]
    )
    output = Trainer(model_of("bert"), args, compute_metrics=by_batch).predict(data_for("bert", folder))
    assert calls == [(len(each),) * 3 + (each is output.predictions[-1],) for each in output.predictions]
    assert (output.metrics["test_calls"], sorted(output.keys)) == (len(calls), all_keys(COUNT))


def test_other_datasets_go_the_usual_way(folder, tmp_path):
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 5
    ours = script.ShardTrainer(model_of("llama"), arguments(tmp_path), train_dataset=rows, eval_dataset=rows)
    theirs = transformers.Trainer(model_of("llama"), arguments(tmp_path), train_dataset=rows, eval_dataset=rows)
    assert ours.train().training_loss == theirs.train().training_loss
    assert ours.evaluate()["eval_loss"] == theirs.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda folder: ws.IndexedShards(folder).decode(), "compose ws.bucket_batched"),
        (lambda folder: token_data(folder, 2, transform=None, collate=ws.dict_collate), "takes none of the batch's"),
        (lambda folder: streamed(f"{folder}/part-000.tar").compose(token_stage(2)), "set max_steps"),
    ],
)
def test_refusals(folder, tmp_path, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        script.ShardTrainer(model_of("llama"), arguments(tmp_path), train_dataset=data(folder)).train()


def test_a_checkpoint_of_other_data_or_with_no_state_is_refused(folder, tmp_path):
    def trainer(urls=folder, **options):
        return Trainer(model_of("llama"), arguments(tmp_path, **options), train_dataset=token_data(urls, 8))

    trainer(max_steps=2, save_strategy="steps", save_steps=2).train()
    state = tmp_path / "checkpoint-2/loader_state.json"
    assert json.loads(state.read_text())["steps"] == 2
    with pytest.raises(ValueError, match="other data"):
        trainer(f"{folder}/part-000.tar").train(True)
    state.unlink()
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        trainer().train(True)
    assert trainer(ignore_data_skip=True).train(True).global_step == 4


def test_the_private_parts_of_trainer_that_we_use():
    assert "_is_accelerate_prepared" in inspect.getsource(accelerate.Accelerator.prepare_model)
    assert "_internal_call" in inspect.signature(transformers.Trainer.save_model).parameters
    if hasattr(transformers.Trainer, "_run_epoch"):
        parameters = set(inspect.signature(transformers.Trainer._run_epoch).parameters)
        assert {"epoch", "steps_in_epoch", "num_update_steps_per_epoch"} <= parameters
        assert callable(transformers.Trainer._init_training_state)


def test_the_tokens_seen_go_on_after_a_resume(folder, tmp_path):
    def trainer(**options):
        args = arguments(tmp_path, num_train_epochs=2, include_num_input_tokens_seen=True)
        return Trainer(model_of("llama"), args, train_dataset=data_for("llama", folder), **options)

    trainer(callbacks=[StopAt(2)]).train()
    (rest := trainer()).train(True)
    assert rest.state.num_input_tokens_seen == 2 * sum(len(tokens(row)) for row in range(COUNT))
    assert (rest.state.epoch, rest.state.num_train_epochs) == (2, 2)


def test_a_data_collator_is_refused_and_works_as_the_stages_collate(folder, tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(script.tokenizer(), mlm=False)
    with pytest.raises(ValueError, match="give it to the stage as collate="):
        Trainer(model_of("llama"), arguments(tmp_path), collator, token_data(folder, 2))
    stage = ws.batched(4, transform=lambda sample, *_: {"input_ids": sample["npy"].tolist()}, collate=collator)
    model = sharp("llama")
    assert eval_loss(model, folder, stage, tmp_path) == pytest.approx(plain_loss(model, all_keys(COUNT)).item())


def test_an_older_transformers_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.55.4")
    with pytest.raises(ImportError, match=r"transformers 4.56.2 or later, but 4.55.4 is installed"):
        importlib.reload(sys.modules["wds_stages.huggingface"])
