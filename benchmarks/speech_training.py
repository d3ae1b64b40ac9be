"""An epoch of a small CTC Transformer on real lengths, against random batches with the same memory peak.

All that a loader can save here is the padding of the random batches, so that is printed too. Where the target is
missed, the epoch runs again with no padding at all, which is the least that any loader could take.
"""

import time

import numpy as np
import torch
from torch import nn

import wds_stages as ws

from .inputs import table
from .measure import show

SAMPLES, RANDOM_BATCH, FRAME_RATE, LONGEST = 480, 8, 100, 30
TARGET = 0.75


class Recogniser(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(80, width, 3, 2, 1), nn.GELU(), nn.Conv1d(width, width, 3, 2, 1))
        layer = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)
        self.body, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(width, 29)

    def forward(self, batch):
        mask = batch["x_mask"][:, ::4]
        hidden = self.body(self.front(batch["x"].transpose(1, 2)).transpose(1, 2), src_key_padding_mask=~mask)
        scores, frames = self.head(hidden).log_softmax(2).transpose(0, 1), mask.sum(1)
        letters = torch.randint(1, 29, (len(mask), mask.shape[1]))
        return nn.functional.ctc_loss(scores, letters, frames, frames // 2, zero_infinity=True)


def training(batches):
    """Takes a step at each `next`, and gives its CPU time and the bytes that it kept for the backward pass."""
    model = Recogniser()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        held, start = {}, time.process_time()

        def keep(tensor, held=held):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield time.process_time() - start, sum(held.values())


def side_by_side(*epochs):
    """Each epoch's time and peak. They advance together, step by step, so that all meet the same noise."""
    turns = sorted((at / len(epoch), which) for which, epoch in enumerate(epochs) for at in range(len(epoch)))
    runs, steps = [training(epoch) for epoch in epochs], [[] for _ in epochs]
    for _, which in turns:
        steps[which].append(next(runs[which]))
    return [(sum(seconds), max(held)) for seconds, held in (zip(*each) for each in steps)]


def run(data, scratch):
    pad, features = ws.dict_collate_and_pad("x"), torch.randn(LONGEST * FRAME_RATE, 80)
    for name in ("librispeech100", "commonvoice_en", "ami"):
        seconds = table(data, f"speech_{name}").length
        frames = np.ceil(seconds[seconds <= LONGEST][:SAMPLES] * FRAME_RATE).astype(int)
        samples = [{"x": features[:count]} for count in frames]
        random = [pad(samples[at : at + RANDOM_BATCH]) for at in range(0, SAMPLES, RANDOM_BATCH)]
        stage = ws.bucket_batched(ws.LengthBuckets(), budget=RANDOM_BATCH * int(frames.max()), collate=pad)
        plan = ws.plan_epoch(ws.Sizes(length=frames), stage)
        ours = [pad([samples[i] for i in plan.batch(step, 0).indices]) for step in range(len(plan))]
        (base_time, base_peak), (our_time, our_peak) = side_by_side(random, ours)
        padding = [1 - frames.sum() / sum(batch["x_mask"].numel() for batch in epoch) for epoch in (random, ours)]
        note = f"memory peak {our_peak / base_peak:.2f}x; padding {padding[1]:.0%} against {padding[0]:.0%}"
        show(f"{name}: time over random batches", our_time / base_time, most=TARGET, note=note)
        if our_time / base_time > TARGET:
            # What no loader can beat: our batches, were each one's frames spread evenly over its samples.
            even = [pad([{"x": features[: round(b["x_length"].float().mean().item())]}] * len(b["x"])) for b in ours]
            (base_time, _), (even_time, _) = side_by_side(random, even)
            show(f"{name}: the same with no padding at all", even_time / base_time)
