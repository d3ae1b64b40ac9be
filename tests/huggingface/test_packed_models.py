"""Real models take packed batches as they are, and treat each sample as if it were alone."""

import numpy as np
import pytest
import torch

import wds_stages as ws
from examples.train_patches import TinyViT
from tests.helpers import encode, smooth

SIDES = [(40, 60), (90, 20), (33, 33), (50, 70), (20, 100)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("flatten", [False, True])
def test_each_packed_sample_gets_the_loss_that_it_gets_alone(flatten, attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {"vocab_size": 50, "use_cache": False, "initializer_range": 0.5, "attn_implementation": attention}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options)).requires_grad_(False)
    rng = np.random.default_rng(0)
    samples = [{"__key__": n, "input_ids": rng.integers(1, 50, length)} for n, length in enumerate([7, 4, 3, 9, 2])]
    stage = ws.pack_batched(16, rows=3, remainder="pad", collate=ws.pack_collate(flatten=flatten))
    (batch,) = stage(samples)
    assert not batch["__real__"].all() and (flatten or (batch["seq_idx"] < 0).any())

    output = model(**{name: value for name, value in batch.items() if name[:2] != "__"})
    losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
    owners, total = batch["seq_idx"][:, 1:], 0
    for number, (key, real) in enumerate(zip(batch["__key__"], batch["__real__"])):
        ids = torch.tensor(samples[key]["input_ids"])[None]
        alone = model(ids, labels=ids).loss * (ids.numel() - 1) * real
        torch.testing.assert_close(losses[owners == number].sum(), alone, rtol=1e-4, atol=1e-4)
        total += alone
    assert not losses[owners < 0].any()
    torch.testing.assert_close(output.loss, total / (7 + 4 + 3 + 9 + 2 - 5), rtol=1e-4, atol=1e-4)


def pictures():
    return [{"__key__": n, "jpg": encode(smooth(*sides, n))} for n, sides in enumerate(SIDES)]


def test_a_packed_picture_gets_the_logits_that_it_gets_alone():
    model, grid = TinyViT().requires_grad_(False), ws.PatchGrid(8, max_patches=20)
    (batch,) = ws.pack_batched(60, rows=2, grid=grid)(pictures())
    alone = [model(next(ws.pack_batched(20, grid=grid)([pictures()[key]]))) for key in batch["__key__"]]
    torch.testing.assert_close(model(batch), torch.cat(alone), rtol=1e-4, atol=1e-4)


def test_timms_naflex_vit_takes_a_batch_and_sees_the_pictures():
    timm = pytest.importorskip("timm")
    model = timm.create_model("naflexvit_base_patch16_gap", depth=1, embed_dim=24, num_heads=2, num_classes=3).eval()
    grid, fit = ws.PatchGrid(16, max_patches=20), ws.fit_image(crop="none", output="tensor")
    (batch,) = ws.pack_batched(20, rows=5, max_samples=1, grid=grid)(pictures())
    with torch.no_grad():
        logits = model(batch | {"patches": batch["patches"] / 255})
        for key, own in zip(batch["__key__"], logits):
            image = fit(pictures()[key], grid.assign(SIDES[key]), np.random.default_rng(0))["image"]
            torch.testing.assert_close(own, model(image[None] / 255)[0], rtol=1e-4, atol=1e-4)
