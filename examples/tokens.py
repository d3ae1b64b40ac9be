"""Writes token sequences to shards, and loads them in batches of at most 4,096 tokens."""

import os

import numpy as np
import webdataset as wds

import wds_stages as ws

os.makedirs("shards", exist_ok=True)
rng = np.random.default_rng(0)
with wds.ShardWriter("shards/tokens-%06d.tar", maxcount=5000, verbose=0) as writer:
    for number, length in enumerate(rng.lognormal(4.5, 0.7, 20_000).clip(4, 1024).astype(int)):
        writer.write({"__key__": f"{number:06d}", "npy": rng.integers(1, 50_000, length, dtype=np.int32)})

stage = ws.bucket_batched(
    ws.LengthBuckets(pad_multiple=8), budget=4096, collate=ws.dict_collate_and_pad("tokens", pad_multiple=8)
)
batches = list(ws.WebLoader(ws.IndexedShards("shards/tokens-*.tar").rename(tokens="npy").compose(stage)))
padding = 1 - sum(batch["tokens_mask"].sum() for batch in batches) / sum(batch["tokens"].numel() for batch in batches)
print(f"{len(batches)} batches, the first of shape {tuple(batches[0]['tokens'].shape)}; {padding:.1%} padding")
