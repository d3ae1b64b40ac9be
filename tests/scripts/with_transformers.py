"""Jobs for ShardTrainer, on two ranks or in the tests' own process."""

import collections
import contextlib
import logging
from functools import partial

import huggingface_hub.constants
import numpy as np
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments

import wds_stages as ws
from tests.helpers import real_keys
from tests.huggingface.architectures import CASES, padded, written
from tests.training.tokens import VOCABULARY, run_jobs, token_data, token_stage, tokens
from wds_stages.huggingface import ShardTrainer, ShardTrainerMixin

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer that is made
transformers.logging.set_verbosity(logging.ERROR)
transformers.logging.disable_progress_bar()
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
RATE = 0.1
RECENT = not transformers.__version__.startswith("4.")
PAD = ws.dict_collate_and_pad(["input_ids", "attention_mask"])


def model_of(kind, dropout=0.0):
    """Llama divides by `num_items_in_batch`, GPT-2 does and Trainer miscounts its labels, and BERT ignores it."""
    torch.manual_seed(0)
    if kind == "llama":
        config = transformers.LlamaConfig(**SMALL, intermediate_size=8, attention_dropout=dropout, use_cache=False)
        return transformers.LlamaForCausalLM(config)
    if kind == "gpt2":
        config = transformers.GPT2Config(**SMALL, n_positions=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        return transformers.GPT2LMHeadModel(config)
    config = transformers.BertConfig(
        **SMALL, intermediate_size=8, hidden_dropout_prob=0, attention_probs_dropout_prob=0, num_labels=1
    )
    return transformers.BertForSequenceClassification(config)


def scored(sample, shape, rng):
    return {"input_ids": sample["npy"].astype(np.int32), "label": np.float32(sample["npy"][0] / 10)}


def data_for(kind, folder, **options):
    if kind == "bert":
        options |= {"transform": scored, "collate": ws.dict_collate_and_pad("input_ids")}
    return token_data(folder, **{"budget": 40, "remainder": "pad"} | options)


def tokens_only(sample, shape, rng):
    """As a tokenizer leaves them: a mask, and no labels."""
    return {"input_ids": sample["npy"].astype(np.uint16), "attention_mask": np.ones(len(sample["npy"]), int)}


def mixed(folder):
    parts = {"twice": f"{folder}/part-000.tar", "once": f"{folder}/part-{{001..002}}.tar"}
    return ws.mix({name: ws.IndexedShards(urls) for name, urls in parts.items()}, repeats={"twice": 2})


def batched():
    return ws.batched(4, transform=tokens_only, collate=PAD, remainder="pad")


def packed(**options):
    return ws.pack_batched(20, rows=2, transform=tokens_only, collate=ws.pack_collate(**options), remainder="pad")


# Each is a model, a source and a stage.
STAGES = {
    "batched": ("llama", ws.IndexedShards, batched),
    "labels padded with 0": (
        "gpt2",
        mixed,
        partial(token_stage, budget=40, collate=ws.dict_collate_and_pad(["input_ids", "labels"])),
    ),
    "packs": ("gpt2", ws.IndexedShards, packed),
    "flattened packs": ("llama", ws.IndexedShards, partial(packed, flatten=True)),
    "packs of a mix": ("llama", mixed, packed),
}


def arguments(out, kind=TrainingArguments, **options):
    """Plain gradient descent, so that a step shows its gradient."""
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    return kind(str(out), **plain | quiet | {"num_train_epochs": 1} | options)


class Noting:
    """`steps` gets each optimizer step's real keys, and `repeats` the count of the others."""

    repeats = 0

    def get_batch_samples(self, *args):
        batches, count = super().get_batch_samples(*args)
        vars(self).setdefault("steps", []).append(real_keys(batches))
        self.repeats += sum(int((~batch["__real__"]).sum()) for batch in batches)
        return batches, count

    def log(self, logs, *args):
        with contextlib.redirect_stdout(None):
            super().log(logs, *args)


class Trainer(Noting, ShardTrainer):
    pass


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def weights(model):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole]).tolist()


def trained(trainer, **options):
    output = trainer.train(**options)
    steps = getattr(trainer, "steps", [])
    return {"steps": steps, "weights": weights(trainer.model), "repeats": trainer.repeats, "loss": output.training_loss}


def gradients(folder, out):
    args = partial(arguments, out, gradient_accumulation_steps=2)
    kinds = ("llama", "gpt2", "bert")
    return {kind: trained(Trainer(model_of(kind), args(), train_dataset=data_for(kind, folder))) for kind in kinds}


def resumable(folder, out, **options):
    args = arguments(
        out, num_train_epochs=2, gradient_accumulation_steps=2, lr_scheduler_type="linear", optim="adamw_torch"
    )
    return Trainer(model_of("llama", 0.5), args, train_dataset=token_data(folder, 2), **options)


def resumed(folder, out):
    """With dropout, so that the model's generator matters."""
    whole = trained(resumable(folder, out / "whole"))
    trained(resumable(folder, out / "end", callbacks=[StopAt(len(whole["steps"]) // 2)]))
    first = trained(resumable(folder, out / "middle", callbacks=[StopAt(2)]))
    torch.distributed.barrier()
    rest = [trained(resumable(folder, out), resume_from_checkpoint=str(*(out / each).glob("*"))) for each in PLACES]
    return [whole, first, *rest]


PLACES = ("middle", "end")


def measures(prediction):
    right = prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]
    tokens = int((prediction.label_ids[:, 1:] != -100).sum())
    return {"rows": len(right), "tokens": tokens, "right": int((right & (prediction.label_ids[:, 1:] != -100)).sum())}


def evaluated(folder, out):
    best = {"compute_metrics": measures, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    sets = {"all": data_for("gpt2", folder), "part": data_for("gpt2", f"{folder}/part-000.tar")}
    metrics = Trainer(model_of("gpt2"), arguments(out), eval_dataset=sets, **best).evaluate()
    output = Trainer(model_of("bert"), arguments(out)).predict(data_for("bert", folder))
    return [metrics, output.keys, output.predictions.tolist(), output.label_ids.tolist(), output.metrics["test_loss"]]


def tensor_parallel(folder, out):
    class Shared(Trainer):
        def get_tp_size(self):
            return 2

    trainer = Shared(model_of("llama"), arguments(out), train_dataset=data_for("llama", folder))
    return trained(trainer) | {"keys": trainer.predict(data_for("llama", folder)).keys}


def fully_sharded(model, out):
    from transformers.distributed import DistributedConfig

    model.save_pretrained(out)
    torch.distributed.barrier()
    return type(model).from_pretrained(out, distributed_config=DistributedConfig(fsdp_size=2))


def sharded(folder, out):
    sets = {"padded": data_for("llama", folder), "packed": ws.IndexedShards(folder).decode().compose(packed())}
    args = arguments(out, gradient_accumulation_steps=2)
    return {
        name: trained(Trainer(fully_sharded(model_of("llama"), out / name), args, train_dataset=data))
        for name, data in sets.items()
    }


def shards_of(case, out):
    if torch.distributed.get_rank() == 0:
        written(case.samples(), out)
    torch.distributed.barrier()
    return ws.IndexedShards(out)


def sharded_hybrid(folder, out):
    """Some of its trial packs fail halfway through the model."""
    case, args = CASES["JambaForCausalLM"], arguments(out, gradient_accumulation_steps=99)
    model, shards = fully_sharded(case.model(), out / "model"), shards_of(case, out / "shards")
    try:
        refusal = str(Trainer(model, args, train_dataset=shards.compose(case.stage)).train())
    except ValueError as error:
        refusal = str(error)
    return refusal, Trainer(model, args, train_dataset=shards.compose(padded("input_ids"))).train().training_loss


ON_RANKS = ["Wav2Vec2ForCTC", "HubertForCTC", "Wav2Vec2ForCTC with group norm", "LlavaForConditionalGeneration"]


def architectures(folder, out):
    results, args = {}, arguments(out, gradient_accumulation_steps=99, ddp_find_unused_parameters=True)
    for number, name in enumerate(ON_RANKS):
        data = shards_of(CASES[name], out / str(number)).compose(CASES[name].stage)
        trainer = Trainer(CASES[name].model(), args, train_dataset=data)
        results[name] = {"eval_loss": trainer.evaluate(data)["eval_loss"]} | trained(trainer)
    return results


def pair_tokens(sample, *_):
    ids = sample["npy"].tolist()
    return {"prompt_ids": ids[:2], "chosen_ids": [*ids[2:], 1], "rejected_ids": [*ids[:0:-1], 1]}


def pair(row):
    """The same as text. TRL adds the end token."""
    parts = pair_tokens({"npy": tokens(row)})
    return {
        name.removesuffix("_ids"): "".join(f"{n} " for n in ids[: 2 if "prompt" in name else -1])
        for name, ids in parts.items()
    }


def preference_trainer(kind, out, **options):
    import trl

    reference = model_of("llama")
    torch.nn.init.normal_(reference.lm_head.weight, std=3)
    args = arguments(out, trl.DPOConfig, bf16=False, gradient_checkpointing=False, **options)
    return lambda data: kind(model_of("llama"), reference, args, None, data, data, tokenizer())


def preferences(folder, out):
    import trl
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    class DPO(Noting, ShardTrainerMixin, trl.DPOTrainer):
        pass

    options = {"transform": pair_tokens, "collate": DataCollatorForPreference(0), "size": ws.Count("npy", fields=[])}
    stage = ws.bucket_batched(ws.LengthBuckets([5, 8, 12]), budget=40, remainder="pad", **options)
    trainer = preference_trainer(DPO, out, gradient_accumulation_steps=99)(
        ws.IndexedShards(folder).decode().compose(stage)
    )
    return {"eval_loss": trainer.evaluate()["eval_loss"]} | trained(trainer)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {name: transformers.AddedToken(token, single_word=True) for name, token in (("pad", "0"), ("eos", "1"))}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=ends["pad"], eos_token=ends["eos"])


def over_each_stage(folder, make):
    """Evaluation comes first, after which accelerate would not wrap the model in DDP."""
    results = {}
    for name, (kind, source, stage) in STAGES.items():
        data = source(folder).decode().compose(stage())
        trainer = make(model_of(kind), train_dataset=data)
        before = {"eval_loss": trainer.evaluate(data)["eval_loss"], "keys": trainer.predict(data).keys}
        results[name] = trained(trainer) | before | {"tokens": trainer.state.num_input_tokens_seen}
    return results


def stages(folder, out):
    """With a cache, transformers would let the samples of a pack attend to one another."""
    args = arguments(out, gradient_accumulation_steps=2, include_num_input_tokens_seen=True)
    args.use_cache = True
    return over_each_stage(folder, partial(Trainer, args=args))


def with_trl(folder, out):
    import trl

    class SFT(Noting, ShardTrainerMixin, trl.SFTTrainer):
        pass

    args = arguments(out, trl.SFTConfig, gradient_accumulation_steps=2, bf16=False, gradient_checkpointing=False)
    return over_each_stage(folder, partial(SFT, args=args, processing_class=tokenizer()))


def second_split(folder, out):
    """For each way to the batches, whether it is refused."""
    trainer = transformers.Trainer(model_of("llama"), arguments(out, remove_unused_columns=False))
    accelerator, data = trainer.accelerator, token_data(folder, 2)

    def first(batches):
        return {"input_ids": batches[0]["input_ids"][:, :3]}

    def stock(dataset, dispatch=True):
        args = arguments(out, remove_unused_columns=False, accelerator_config={"dispatch_batches": dispatch})
        return transformers.Trainer(model_of("llama"), args, first, dataset).get_train_dataloader()

    def sampled(**place):
        sampler = ws.PlannedBatchSampler(16, ws.batched(2), **place)
        return DataLoader(collections.defaultdict(int), batch_sampler=sampler)

    ways = {
        "Trainer": stock(data),
        "Trainer, not dispatched": stock(data, False),
        "Trainer over a WebLoader": stock(ws.WebLoader(data)),
        "prepared": accelerator.prepare(DataLoader(data, collate_fn=first)),
        "prepared sampler": prepare_data_loader(sampled(), even_batches=False),
        "sampler for one rank": prepare_data_loader(sampled(rank=0, world_size=1), even_batches=False),
        "sampler": sampled(),
        "WebLoader": accelerator.prepare(ws.WebLoader(data)),
    }
    refused = []
    for name, loader in ways.items():
        try:
            list(loader)
        except ValueError as error:
            refused += [name] * ("ShardTrainer" in str(error))
    return refused


if __name__ == "__main__":
    jobs = [gradients, resumed, evaluated, stages, architectures, second_split, tensor_parallel]
    if not RECENT:  # it loads an optimizer onto "cpu:0", which torch does not know, and cannot load a model sharded
        torch.serialization.register_package(1, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    run_jobs([*jobs, with_trl, preferences, *[sharded, sharded_hybrid] * RECENT])
