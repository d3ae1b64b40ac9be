"""Trains a tiny language model on packed rows, and times that beside padding and length buckets.

torchrun --nproc-per-node 2 examples/train_packed.py [SAMPLES]

The text is the docstrings of some of Python's own modules, and a token is a byte. To fine-tune a real model,
load it with `from_pretrained`, and write your tokens to shards with `wds-stages write`.
"""

import inspect
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import wds_stages as ws
from wds_stages.huggingface import model_inputs

CAPACITY, ROWS = 256, 8


def write(count):
    modules = [module for name, module in sorted(sys.modules.items()) if name in sys.stdlib_module_names]
    members = (member for module in modules for member in vars(module).values() if inspect.isroutine(member))
    texts = list(dict.fromkeys(filter(None, map(inspect.getdoc, members))))[:count]
    tokens = (np.frombuffer(text.encode()[:CAPACITY], np.uint8) for text in texts)
    samples = ({"__key__": f"{number:06d}", "input_ids.npy": ids} for number, ids in enumerate(tokens))
    ws.write_shards(samples, "shards/docstrings-%06d.tar", overwrite=True)


def stages():
    """Each holds at most CAPACITY × ROWS tokens in a batch."""
    pad = ws.dict_collate_and_pad("input_ids", dtype=torch.int64)
    return {
        "packed": ws.pack_batched(CAPACITY, rows=ROWS, collate=ws.pack_collate("input_ids")),
        "length buckets": ws.bucket_batched(ws.LengthBuckets(), budget=CAPACITY * ROWS, collate=pad),
        "padded to the longest": ws.batched(ROWS, collate=pad),
    }


def train(stage, device):
    """One epoch: the loss at each step, and the real tokens a second over all ranks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
    model = torch.nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    shards = ws.IndexedShards("shards/docstrings-*.tar")
    loader, losses = ws.WebLoader(shards.compose(stage)), []
    len(loader)
    start = time.perf_counter()
    for batch in loader:
        inputs = model_inputs(model, batch)
        # Dividing by the targets of all ranks makes each token count the same, wherever it lies.
        targets = (inputs["labels"][:, 1:] != -100).sum()
        dist.all_reduce(targets)
        loss = model(**inputs, num_items_in_batch=targets).loss * dist.get_world_size()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, shards.sizes().length.sum() / (time.perf_counter() - start)


def main():
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if dist.get_rank() == 0:
        write(int(sys.argv[1]) if sys.argv[1:] else 2000)
    dist.barrier()
    for name, stage in stages().items():
        losses, rate = train(stage, device)
        if dist.get_rank() == 0:
            print(f"{name}: {len(losses)} steps, loss {losses[0]:.2f} to {losses[-1]:.2f}, {rate:,.0f} real tokens/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
