"""`model_inputs` gives a loop of one's own the loss that the samples have alone."""

import copy
import itertools
import json
import random

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash

import wds_stages as ws
from tests.helpers import Collect, npy, write_samples
from tests.huggingface.architectures import (
    CASES,
    alone,
    chats,
    gradient,
    next_tokens,
    packs,
    padded,
    text_model,
    written,
)
from tests.media.test_media import sound
from tests.scripts.with_transformers import RECENT, Trainer, arguments
from wds_stages.huggingface import model_inputs

pytestmark = pytest.mark.filterwarnings("ignore")
recent = pytest.mark.skipif(not RECENT, reason="it stands in for a private part of transformers 5")


def assert_as_alone(model, batches, samples, reference=None):
    """With the loop of the manual."""
    reference, total, loss = reference or copy.deepcopy(model), sum(map(next_tokens, samples)), 0
    for batch in batches:
        (part := model(**model_inputs(model, batch), num_items_in_batch=torch.tensor(total)).loss).backward()
        loss += part.item()
    assert loss == pytest.approx(alone(reference, samples, next_tokens), rel=2e-5)
    assert (gradient(model) - gradient(reference)).norm() < 1e-4 * gradient(reference).norm()


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    """As flash-attn's: each row by itself. The axes are rows, tokens, heads and channels."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale).transpose(1, 2).contiguous()


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    assert cu_seqlens_q.dtype == torch.int32 and (cu_seqlens_q[-1], max_seqlen_q) == (len(q), cu_seqlens_q.diff().max())
    spans = [slice(*ends) for ends in itertools.pairwise(cu_seqlens_q.tolist())]
    return torch.cat(
        [flash_attn_func(q[None, at], k[None, at], v[None, at], 0, softmax_scale, causal)[0] for at in spans]
    )


@recent
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "LlavaForConditionalGeneration", "Qwen2VLForConditionalGeneration"]
)
def test_flash_attention(name, flatten, monkeypatch):
    """transformers' own code for it runs, down to the two kernels."""
    kernels = flash_attn_func, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    model, samples = CASES[name].model(), CASES[name].samples()
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation_internal = "flash_attention_2"
    batches = list(packs(flatten=flatten)(samples))
    assert ("cu_seq_lens_q" in model_inputs(model, batches[0])) == (name == "LlamaForCausalLM")
    assert_as_alone(model, batches, samples, CASES[name].model())


@recent
def test_a_convolution_is_given_seq_idx(monkeypatch):
    def causal_conv1d_fn(x, weight, bias=None, activation=None, seq_idx=None, **_):
        """As the package causal-conv1d has it."""
        counts = [x.shape[-1]] if seq_idx is None else seq_idx.unique_consecutive(return_counts=True)[1].tolist()
        parts = (torch.nn.functional.pad(part, (weight.shape[1] - 1, 0)) for part in x.split(counts, -1))
        return torch.cat([torch.conv1d(part, weight[:, None], bias, groups=len(weight)) for part in parts], -1)

    model = CASES["Lfm2ForCausalLM"].model()
    monkeypatch.setattr("transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn", causal_conv1d_fn)
    assert_as_alone(model, packs()(chats()), chats())


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_a_model_is_tried_and_not_judged_by_its_signature(kind):
    class Leaky(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, use_cache=None, labels=None):
            return super().forward(input_ids, labels=labels)

    batch, config = next(packs()(chats())), text_model("LlamaForCausalLM").config
    with pytest.raises(ValueError, match=r"Leaky cannot keep packed samples apart.*bucket_batched"):
        model_inputs(Leaky(config).to(kind), batch)
    assert model_inputs(text_model("MixtralForCausalLM").to(kind), batch)["input_ids"].shape == (2, 36)


def test_the_trial_runs_once_and_leaves_no_trace():
    def state():
        tensors = [torch.get_rng_state(), gradient(model), *model.state_dict().values()]
        modes = [module.training for module in model.modules()]
        return [each.tolist() for each in tensors], modes, random.getstate(), np.random.get_state()[1].tolist()

    model, batch, calls = text_model("LlamaForCausalLM", attention_dropout=0.5), next(packs()(chats())), []
    model.register_forward_hook(lambda *_: calls.append((torch.rand(1), random.random(), np.random.rand())))
    model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.backward()
    model.model.layers[0].eval()
    before, given = state(), copy.deepcopy(batch)
    model_inputs(model, batch)
    count = len(calls)
    model_inputs(torch.compile(model), batch)
    assert state() == before and 1 < count == len(calls)
    assert all(torch.equal(batch[name], value) for name, value in given.items() if torch.is_tensor(value))


def stored_forms():
    """Samples as they are stored, and as the model should see them."""
    plain = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in chats()]
    for mask in ("assistant_masks", "completion_mask"):
        yield mask, [{"input_ids": s["input_ids"], mask: s["labels"] != -100} for s in chats()], chats()
    yield "a mix", [*chats(), *({"input_ids": s["input_ids"]} for s in plain)], chats() + plain
    for side in ("right", "left"):
        rows = [{**s, "attention_mask": np.ones(len(s["labels"]), int)} for s in plain]
        padding = [(0, 12 - len(s["labels"]))[:: 1 if side == "right" else -1] for s in plain]
        yield f"padded on the {side}", [{n: np.pad(v, p) for n, v in s.items()} for s, p in zip(rows, padding)], plain
    numbered = [{"input_ids": s["input_ids"], "position_ids": np.arange(len(s["labels"]))} for s in plain]
    pairs = [{n: np.concatenate([s[n] for s in numbered[at : at + 2]]) for n in numbered[0]} for at in range(0, 7, 2)]
    yield "two documents a row", pairs, plain


@pytest.mark.parametrize("stage", [packs(), padded("input_ids"), padded("input_ids", padding_side="left")])
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(("stored", "seen"), [pytest.param(*rest, id=name) for name, *rest in stored_forms()])
def test_what_is_stored_beside_the_tokens_is_honoured(tmp_path, stored, seen, decode, stage):
    shards = ws.IndexedShards(written(stored, tmp_path))
    assert_as_alone(text_model("GPT2LMHeadModel"), (shards.decode() if decode else shards).compose(stage), seen)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(("labels", "options"), [([0, 1, 1], {}), ([0.5, 2, 1], {"num_labels": 1})])
def test_a_label_in_json_reaches_a_classifier_and_not_a_causal_model(tmp_path, decode, labels, options):
    rows = [{"input_ids": s["input_ids"].tolist(), "label": label} for s, label in zip(chats(), labels)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ws.write_shards(tmp_path / "rows.jsonl", f"{tmp_path}/shards/%d.tar")
    shards = ws.IndexedShards(tmp_path / "shards")
    (batch,) = (shards.decode() if decode else shards).compose(padded("input_ids"))
    model = text_model("BertForSequenceClassification", **options)
    samples = [{"input_ids": row["input_ids"], "labels": type(labels[0])(row["label"])} for row in rows]
    assert model(**model_inputs(model, batch)).loss.item() == pytest.approx(
        alone(model, samples, lambda _: 1), rel=1e-5
    )
    assert model_inputs(text_model("LlamaForCausalLM"), batch)["labels"].shape == batch["input_ids"].shape


def test_a_classifier_is_told_which_sample_has_no_label():
    samples = [{"__key__": "a", "input_ids": [3, 4], "label": 1}, {"__key__": "b", "input_ids": [5]}]
    with pytest.raises(ValueError, match="sample b has no label"):
        model_inputs(text_model("BertForSequenceClassification"), next(padded("input_ids")(samples)))


def test_a_model_that_padding_changes_is_refused_and_a_spectrogram_is_padded_with_minus_100():
    case = CASES["Wav2Vec2ForCTC with group norm"]
    with pytest.raises(ValueError, match=r"padding changes the output.*batch_size=1"):
        model_inputs(case.model(), next(case.stage(case.samples())))
    case = CASES["SpeechT5ForTextToSpeech"]
    batch = next(case.stage(case.samples()))
    assert torch.equal((model_inputs(case.model(), batch)["labels"] != -100).all(2), batch["labels_mask"])


def test_a_model_that_tags_tokens_is_not_given_them_as_its_labels():
    with pytest.raises(ValueError, match="would learn to copy"):
        model_inputs(text_model("LlamaForTokenClassification"), next(packs()(chats(prompt=0))))


@pytest.mark.parametrize("decode", [False, True])
def test_images_that_the_collate_did_not_join_are_not_left_out(tmp_path, decode):
    case = CASES["LlavaForConditionalGeneration"]
    shards = ws.IndexedShards(written(case.samples(), tmp_path))
    with pytest.raises(ValueError, match=r"concat=\['pixel_values'\]"):
        model_inputs(case.model(), next(iter((shards.decode() if decode else shards).compose(ws.pack_batched(99)))))


def test_a_batch_of_repeats_alone_has_no_label():
    batch = next(padded("input_ids")(chats()))
    inputs = model_inputs(text_model("LlamaForCausalLM"), batch | {"__real__": torch.zeros(3, dtype=bool)})
    assert len(inputs["input_ids"]) == 1 and (inputs["labels"] == -100).all()


def test_under_the_trainer_long_chats_with_images_go_to_the_handler_and_long_texts_are_cut(tmp_path):
    case, errors = CASES["Qwen2VLForConditionalGeneration"], Collect()
    samples, collate = case.samples(), case.stage.collate
    stage = ws.pack_batched(8, overlong="truncate", collate=collate, handler=errors)
    data = ws.IndexedShards(written(samples, tmp_path / "shards")).compose(stage)
    loss = Trainer(case.model(), arguments(tmp_path)).evaluate(data)["eval_loss"]
    whole = [n for n, each in enumerate(samples) if len(each) > 3 and len(each["labels"]) > 8]
    assert whole and sorted(int(error.key) for error in errors) == whole
    kept = [
        {name: v[:8] if v.ndim == 1 else v for name, v in s.items()} for n, s in enumerate(samples) if n not in whole
    ]
    assert loss == pytest.approx(alone(case.model(), kept, next_tokens), rel=2e-5)


@pytest.mark.parametrize("transcript", [{"labels.npy": npy(np.array([4, 5]))}, {"json": b'{"labels": [4, 5]}'}])
def test_under_the_trainer_a_piece_of_sound_is_not_given_the_whole_transcript(tmp_path, transcript):
    options = {"transform": ws.load_audio(key="input_values"), "collate": ws.dict_collate_and_pad("input_values")}
    stage = ws.bucket_batched(ws.LengthBuckets(), batch_size=2, max_length=0.1, overlong="split", **options)
    data = ws.IndexedShards(write_samples(tmp_path / "shards", [{"wav": sound(0.2), **transcript}])).compose(stage)
    with pytest.raises(ws.SampleError, match=r"labels.* belongs to the whole sample"):
        Trainer(CASES["Wav2Vec2ForCTC"].model(), arguments(tmp_path), train_dataset=data).train()
