"""Trains a small language model on two made-up languages, and draws more from whichever has the higher loss."""

import numpy as np
import torch
import torch.nn.functional as F

import wds_stages as ws

WORDS, ROUNDS, STEPS = 32, 6, 15
rng = np.random.default_rng(0)
torch.manual_seed(0)

# In the easy language each word settles the next. In the hard one, it leaves four choices.
parts = {}
for name, first, choices in (("easy", 0, 1), ("hard", WORDS, 4)):
    texts = (first + np.cumsum(rng.integers(1, choices + 1, rng.integers(8, 64))) % WORDS for _ in range(4000))
    ws.write_shards(({"input_ids.npy": text} for text in texts), f"shards/{name}-%06d.tar")
    parts[name] = ws.IndexedShards(f"shards/{name}-*.tar")

model = torch.nn.Embedding(2 * WORDS, 2 * WORDS)  # the next word's logits
optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
stage = ws.pack_batched(256, rows=4)
weights, state, seen = dict.fromkeys(parts, 1.0), None, []

for _ in range(ROUNDS):
    loader = ws.WebLoader(ws.mix(parts, weights=weights, by="length").compose(stage))
    if state:
        loader.load_state_dict(state)  # each part goes on with the samples that it has not given yet
    sums = torch.zeros(len(parts), 2)  # each part's loss and tokens. On several ranks, all-reduce them
    for _, batch in zip(range(STEPS), loader):
        labels = batch["labels"][:, 1:]
        losses = F.cross_entropy(model(batch["input_ids"][:, :-1]).transpose(1, 2), labels, reduction="none")
        optimizer.zero_grad()
        (losses.sum() / (labels != -100).sum()).backward()
        optimizer.step()
        part = torch.tensor([list(parts).index(name) for name in batch["__source__"]])[batch["seq_idx"][:, 1:]]
        sums.index_add_(0, part.flatten(), torch.stack([losses.detach(), labels != -100], -1).flatten(0, 1))
        seen += zip(batch["__source__"], batch["__key__"])
    shares = {name: part["real_share"] for name, part in loader.stats()["parts"].items()}
    print(", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
    weights, state = dict(zip(parts, (0.1 + sums[:, 0] / sums[:, 1]).tolist())), loader.state_dict()

print(f"{len(seen)} samples, {len(set(seen))} distinct")
