"""A small Llama learns to count from packed sequences, with ShardTrainer:

torchrun --nproc-per-node 2 examples/train_transformers.py [--stop 10 | --resume]
"""

import os

import numpy as np
import torch
import transformers
import webdataset as wds
from flags import parser

import wds_stages as ws
from wds_stages.huggingface import ShardTrainer


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == flags.stop:
            control.should_save = control.should_training_stop = True


def write_shards():
    os.makedirs("shards", exist_ok=True)
    rng = np.random.default_rng(0)
    with wds.ShardWriter("shards/counting-%06d.tar", maxcount=50, verbose=0) as writer:
        for number in range(200):
            writer.write({"__key__": f"{number:06d}", "npy": (number + np.arange(rng.integers(4, 40))) % 32})


def packs(urls):
    return ws.IndexedShards(urls).compose(ws.pack_batched(64, rows=2, collate=ws.pack_collate("npy")))


if __name__ == "__main__":
    flags = parser.parse_args()
    args = transformers.TrainingArguments(
        "checkpoints/transformers",
        num_train_epochs=3,
        gradient_accumulation_steps=2,
        learning_rate=2e-2,
        eval_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    with args.main_process_first():
        if not os.path.exists("shards/counting-000003.tar"):
            write_shards()
    transformers.set_seed(0)
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    trainer = ShardTrainer(
        model=transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, **size)),
        args=args,
        train_dataset=packs("shards/counting-{000000..000002}.tar"),
        eval_dataset=packs("shards/counting-000003.tar"),
        callbacks=[Stop()],
    )
    trainer.train(resume_from_checkpoint=flags.resume)
    trainer.save_model()
    trainer.accelerator.end_training()
