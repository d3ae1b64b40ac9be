"""Real samples a second from tar shards through a small model's training step, beside the stock recipe (CPU time).

Loading and training share one thread, so the figure counts both.
"""

import io
from functools import partial

import numpy as np
import soundfile
import torch
import webdataset as wds
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import wds_stages as ws
from examples.model import SmallCNN

from . import by_hand, inputs
from .measure import race, show
from .speech_training import FRAME_RATE, Recogniser

BATCH, RATE, CAPACITY, VOCABULARY = 8, 16_000, 1024, 256


class LanguageModel(nn.Module):
    """One layer. Packed samples attend each on its own, as they do in FlashAttention's kernel for varying lengths."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.project = nn.Linear(width, 3 * width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, input_ids, labels, lengths):
        """The rows are cut into `lengths`."""
        hidden = self.embed(input_ids)
        parts = (part[:, None].chunk(3, -1) for part in self.project(hidden).split(lengths, 1))
        hidden = (
            hidden + torch.cat([functional.scaled_dot_product_attention(*p, is_causal=True) for p in parts], 2)[:, 0]
        )
        scores = self.head(hidden + self.mix(hidden))
        return functional.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def epoch(model, loss_of, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def compare(name, count, model, stock, ours):
    """Each recipe is its loss and its batches. Repeats and padding take time, and are not counted."""
    theirs, mine = race(partial(epoch, model, *stock), partial(epoch, model, *ours), rounds=3)
    note = f"{count / mine:,.0f} samples a second, and {count / theirs:,.0f}"
    show(f"{name}: our rate over the stock recipe", theirs / mine, least=1, note=note)


def stock_samples(urls):
    return wds.WebDataset(urls, shardshuffle=False).shuffle(100, seed=0)


def photos(data, folder):
    """Both give the same buckets, so the model's work is the same."""
    files, buckets = inputs.photos(data), inputs.buckets_of(256)
    urls = inputs.write(folder, ({"jpg": file} for file in files), 100)
    bucketed = partial(by_hand.bucketed, shapes=[shape.hw for shape in buckets.shapes], batch_size=BATCH)
    stage = ws.bucket_batched(buckets, batch_size=BATCH, transform=ws.fit_image(output="tensor"))

    def loss(model, batch):
        return functional.cross_entropy(model(batch["image"]), torch.arange(len(batch["image"])))

    stock, ours = stock_samples(urls).decode("pil").compose(bucketed), ws.IndexedShards(urls).compose(stage)
    compare("photos to 256²", len(files), SmallCNN(), (loss, stock), (loss, ours))


def speech(data, folder, table):
    """FLAC in batches of 8, or under a budget that their longest can reach."""
    seconds = inputs.table(data, f"speech_{table}").length
    seconds = np.maximum(seconds[seconds <= 30][:160], 0.1)
    urls = inputs.write(folder, ({"flac": file} for file in inputs.speech(data, seconds, "FLAC")), 100)
    pad, window = ws.dict_collate_and_pad("audio"), torch.hann_window(400)
    stage = ws.bucket_batched(ws.LengthBuckets(), budget=BATCH * seconds.max(), transform=ws.load_audio(), collate=pad)

    def decode(sample):
        return {"audio": torch.from_numpy(soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")[0])}

    def collate(samples):
        waves = [sample["audio"] for sample in samples]
        return {"audio": pad_sequence(waves, batch_first=True), "audio_length": torch.tensor([*map(len, waves)])}

    def loss(model, batch):
        spectrum = torch.stft(batch["audio"], 400, RATE // FRAME_RATE, window=window, return_complex=True)
        features = spectrum[:, :80].abs().log1p().transpose(1, 2)
        mask = torch.arange(features.shape[1]) <= batch["audio_length"][:, None] // (RATE // FRAME_RATE)
        return model({"x": features, "x_mask": mask})

    stock = stock_samples(urls).map(decode).batched(BATCH, collation_fn=collate)
    compare(
        f"speech, {table}", len(seconds), Recogniser(), (loss, stock), (loss, ws.IndexedShards(urls).compose(stage))
    )


def text(data, folder):
    """Batches of 8 padded to their longest, or packed into the 8 rows that those can fill."""
    rng, lengths = np.random.default_rng(0), np.minimum(inputs.table(data, "text_dolly").length[:400], CAPACITY)
    urls = inputs.write(folder, ({"npy": rng.integers(VOCABULARY, size=int(n))} for n in lengths), 100)
    stage = ws.pack_batched(CAPACITY, rows=BATCH, collate=ws.pack_collate("npy", flatten=True))

    def padded_loss(model, samples):
        labels = pad_sequence([torch.from_numpy(s["npy"]) for s in samples], batch_first=True, padding_value=-100)
        return model(labels.clamp(min=0), labels, labels.shape[1])

    def packed_loss(model, batch):
        return model(batch["input_ids"], batch["labels"], batch["cu_seq_lens_q"].diff().tolist())

    stock = stock_samples(urls).decode().batched(BATCH, collation_fn=list)
    ours = ws.IndexedShards(urls).compose(stage)
    compare("packed text, dolly", len(lengths), LanguageModel(), (padded_loss, stock), (packed_loss, ours))


def run(data, scratch):
    photos(data, scratch / "photos")
    for table in ("librispeech100", "commonvoice_en"):
        speech(data, scratch / table, table)
    text(data, scratch / "text")
