"""TRL's own loss on masked chats, and its settings for masks."""

import os
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import wds_stages as ws
from tests.helpers import ROOT
from tests.huggingface.architectures import alone, chats, next_tokens, packs, text_model, written
from tests.scripts.with_transformers import Trainer, arguments, tokenizer
from wds_stages.huggingface import ShardTrainerMixin

pytestmark = pytest.mark.filterwarnings("ignore")
PRETRAINED = Path(os.environ.get("PRETRAINED", ROOT / ".models")) / "SmolLM2-135M-Instruct"
CHATS = [
    ("What is 2 + 3?", "It is 5."),
    ("Name a red fruit.", "A strawberry is a red fruit."),
    ("Say hello in French, please.", "Bonjour!"),
]


class SFT(ShardTrainerMixin, trl.SFTTrainer):
    pass


def settings(out, **options):
    return arguments(out, trl.SFTConfig, bf16=False, gradient_checkpointing=False, **options)


@pytest.mark.skipif(not PRETRAINED.exists(), reason="needs SmolLM2-135M-Instruct; `make models` fetches it")
def test_a_pretrained_model_gives_the_loss_of_trl_on_the_same_masked_chats(tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    turns = [([{"role": "user", "content": q}], [{"role": "assistant", "content": a}]) for q, a in CHATS]
    rows = datasets.Dataset.from_list([{"prompt": prompt, "completion": answer} for prompt, answer in turns])
    samples = []
    for prompt, answer in turns:
        start = len(words.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
        ids = words.apply_chat_template(prompt + answer, return_dict=False)
        samples.append({"input_ids": ids, "completion_mask": [at >= start for at in range(len(ids))]})
    data = ws.IndexedShards(written(samples, tmp_path / "shards")).compose(ws.pack_batched(100, rows=2))
    ours = Trainer(model, arguments(tmp_path)).evaluate(data)["eval_loss"]
    args = settings(tmp_path, pad_to_multiple_of=None)
    theirs = trl.SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=words).evaluate()
    assert ours == pytest.approx(theirs["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("setting", "mask"), [("completion_only_loss", "completion_mask"), ("assistant_only_loss", "assistant_masks")]
)
def test_a_setting_for_masks_trains_on_the_stored_mask_and_is_refused_without_one(tmp_path, setting, mask):
    def loss(samples, folder):
        data = ws.IndexedShards(written(samples, tmp_path / folder)).compose(packs())
        args = settings(tmp_path, gradient_accumulation_steps=9, **{setting: True})
        return SFT(text_model("LlamaForCausalLM"), args, None, data, processing_class=tokenizer()).train().training_loss

    masked = [{"input_ids": each["input_ids"], mask: each["labels"] != -100} for each in chats()]
    assert loss(masked, "masked") == pytest.approx(
        alone(text_model("LlamaForCausalLM"), chats(), next_tokens), rel=2e-5
    )
    with pytest.raises(ValueError, match=f"{setting}=True, but every token"):
        loss(chats(prompt=0), "plain")


def test_a_completion_mask_that_is_said_to_be_unused_is_refused(tmp_path):
    masked = [{"input_ids": each["input_ids"], "completion_mask": each["labels"] != -100} for each in chats()]
    data = ws.IndexedShards(written(masked, tmp_path / "shards")).compose(packs())
    args = settings(tmp_path, completion_only_loss=False)
    with pytest.raises(ValueError, match="completion_only_loss=False"):
        SFT(text_model("LlamaForCausalLM"), args, None, data, processing_class=tokenizer()).train()
