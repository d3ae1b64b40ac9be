"""Tiny random models of many of transformers' architectures, samples for each, and what those give one at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import wds_stages as ws

IMAGE, VIDEO, START = 90, 91, 92
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 16),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "dim", "d_kv", "head_dim"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "state_size", "mamba_d_state", "rotary_dim"], 4),
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),
}
SIZES.update(vocab_size=96, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
SIZES.update(num_experts_per_tok=2, max_position_embeddings=64, mask_time_prob=0.0)


def config_of(kind, **options):
    """Small, and with no dropout."""
    defaults = kind().to_dict()
    still = {name: 0.0 for name, value in defaults.items() if "drop" in name and isinstance(value, float)}
    return kind(**{name: value for name, value in SIZES.items() if name in defaults} | still | options)


def text_model(name, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(config_of(kind.config_class, **options))


def chats(count=7, prompt=2):
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, 88, length) for length in rng.integers(4, 12, count)]
    return [{"input_ids": ids, "labels": np.where(np.arange(len(ids)) < prompt, -100, ids)} for ids in rows]


def classes():
    return [{"input_ids": each["input_ids"], "labels": np.int64(n % 2)} for n, each in enumerate(chats())]


def tags():
    return [{"input_ids": each["input_ids"], "labels": each["input_ids"] % 2} for each in chats()]


def masked():
    return [each | {"input_ids": np.where(each["input_ids"] % 2, 3, each["input_ids"])} for each in chats()]


def translations():
    return [
        {"input_ids": one["input_ids"], "labels": other["input_ids"][1:]} for one, other in zip(chats(), chats()[::-1])
    ]


def clips(name="input_values", *features, scale=1):
    rng = np.random.default_rng(0)
    return [
        {name: rng.normal(size=(length * scale, *features)).astype(np.float32), "labels": rng.integers(3, 30, labels)}
        for length, labels in [(30, 3), (21, 6), (48, 2), (36, 4), (27, 5)]
    ]


def speech_model(name, **options):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (8, 4), "conv_stride": (4, 2), "feat_extract_norm": "layer"}
    return text_model(
        name, **convolutions | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2} | options
    )


def with_images(image, clip=None):
    """Chats with no image, one or two, and perhaps a clip. `image` gives an image's fields and its tokens' count."""
    rng, samples = np.random.default_rng(0), []
    for sample, makers in zip(chats(), [[image], [], [image, image], [clip or image], [], [image], []]):
        ids, fields = sample["input_ids"][:2].tolist(), {}
        for make in makers:
            own, count = make(rng)
            ids += [START, *[IMAGE if make is image else VIDEO] * count, 5]
            fields = {name: np.concatenate([fields[name], own[name]]) if fields else own[name] for name in own}
        ids = np.array(ids + sample["input_ids"][2:].tolist())
        samples.append({"input_ids": ids, "labels": np.where(ids >= IMAGE, -100, ids), **fields})
    return samples


def square(rng):
    return {"pixel_values": rng.normal(size=(1, 3, 8, 8)).astype(np.float32)}, 4


def typed(samples, name):
    return [each | {name: (each["input_ids"] == IMAGE) + 2 * (each["input_ids"] == VIDEO)} for each in samples]


def qwen_samples(clips=True):
    def patches(rng, frames=1, names=("pixel_values", "image_grid_thw")):
        grid = [frames, *2 * rng.integers(1, 3, 2)]
        values = rng.normal(size=(np.prod(grid), 3 * 2 * 2 * 2)).astype(np.float32)
        return dict(zip(names, (values, np.array([grid])))), np.prod(grid) // 4

    def clip(rng):
        return patches(rng, 2, ("pixel_values_videos", "video_grid_thw"))

    return typed(with_images(patches, clip if clips else None), "mm_token_type_ids")


def vision_model(name, text, vision, **options):
    kind = getattr(transformers, name)
    tower = config_of(getattr(transformers, vision), image_size=8, patch_size=4, projection_dim=32)
    torch.manual_seed(0)
    parts = {"text_config": config_of(getattr(transformers, text)).to_dict(), "vision_config": tower.to_dict()}
    return kind(kind.config_class(**parts, image_token_index=IMAGE, **options))


def qwen_model(name, **vision):
    kind = getattr(transformers, name)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = config_of(kind.config_class.sub_configs["text_config"], rope_scaling=rope).to_dict()
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 2, **vision}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    torch.manual_seed(0)
    return kind(kind.config_class(text_config=text, vision_config=vision, **tokens))


MEDIA = ["pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"]


def packs(**options):
    collate = ws.pack_collate(concat=MEDIA, **options)
    return ws.pack_batched(36, rows=2, collate=collate, remainder="pad")


def padded(*keys, **options):
    return ws.batched(3, collate=ws.dict_collate_and_pad(keys, **options), remainder="pad")


class Case(NamedTuple):
    model: Any  # makes it
    samples: Any  # makes them
    stage: Any
    weight: Any  # of one sample's loss
    refused: bool = False  # it may be


def next_tokens(sample):
    return int((sample["labels"][1:] != -100).sum())


def each_label(sample):
    return int(np.sum(sample["labels"] != -100))


def one(sample):
    return 1


def _cases():
    def case(name, samples=chats, stage=None, weight=next_tokens, refused=False, make=text_model, also="", **options):
        return f"{name}{also}", Case(lambda: make(name, **options), samples, stage or packs(), weight, refused)

    causal = "Llama Mistral Mixtral Qwen2 Qwen3 Qwen3Moe Gemma2 Gemma3 Phi3 Olmo2 GPTNeoX GPTJ OPT Cohere Granite"
    yield from (case(f"{name}ForCausalLM") for name in causal.split())
    yield case("GPT2LMHeadModel")
    yield case("Lfm2ForCausalLM", layer_types=["conv", "full_attention"], refused=True)
    hybrids = {
        "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        "Qwen3_5ForCausalLM": {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4},
        "MambaForCausalLM": {},
        "BloomForCausalLM": {},
        "RwkvForCausalLM": {},
    }
    for name, options in hybrids.items():
        yield case(name, refused=True, **options)
        yield case(name, stage=padded("input_ids", padding_side="left"), also=" padded", **options)
    yield case("RobertaForCausalLM", is_decoder=True, refused=True)
    yield case("BartForCausalLM", stage=padded("input_ids"), weight=each_label)

    yield case("BertForMaskedLM", masked, weight=each_label, refused=True)
    yield case("LlamaForTokenClassification", tags, weight=each_label, classifier_dropout=0.0)
    yield case("DistilBertForTokenClassification", tags, padded("input_ids"), each_label)
    yield case("BertForSequenceClassification", classes, padded("input_ids", padding_side="left"), one)
    yield case("LlamaForSequenceClassification", classes, padded("input_ids"), one, pad_token_id=95)
    yield case("GPT2ForSequenceClassification", classes, padded("input_ids"), one, pad_token_id=None)
    yield case("Qwen2ForSequenceClassification", chats, weight=one, refused=True)

    yield case(
        "T5ForConditionalGeneration", translations, padded("input_ids", "labels"), each_label, decoder_start_token_id=1
    )
    yield case("BartForConditionalGeneration", translations, padded("input_ids"), each_label)
    yield case(
        "MarianMTModel",
        translations,
        padded("input_ids", "labels", padding_side="left"),
        each_label,
        decoder_vocab_size=96,
    )
    yield case("T5ForConditionalGeneration", weight=each_label, refused=True, also=" packed", decoder_start_token_id=1)

    sound = {"samples": lambda: clips(scale=10), "stage": padded("input_values", "labels"), "weight": one}
    yield case("Wav2Vec2ForCTC", **sound, make=speech_model, ctc_loss_reduction="sum")
    yield case("Wav2Vec2ForCTC", **sound, make=speech_model, also=" with group norm", feat_extract_norm="group")
    yield case("HubertForCTC", **sound, make=speech_model, ctc_loss_reduction="mean")
    yield case("WavLMForCTC", **sound, make=speech_model, ctc_loss_reduction="mean")
    yield case(
        "WhisperForConditionalGeneration",
        lambda: [each | {"input_features": each["input_features"][:20].T} for each in clips("input_features", 8)],
        padded("labels"),
        each_label,
        num_mel_bins=8,
        max_source_positions=10,
    )
    yield case(
        "SpeechT5ForTextToSpeech",
        lambda: [{"input_ids": each["labels"], "labels": each["frames"]} for each in clips("frames", 8, scale=2)],
        padded("input_ids", "labels"),
        each_label,
        num_mel_bins=8,
        speech_decoder_postnet_layers=0,  # whose batch norm makes the loss depend on the batch
        use_guided_attention_loss=False,
    )

    def squares():
        return with_images(square)

    yield case(
        "LlavaForConditionalGeneration", squares, make=vision_model, text="LlamaConfig", vision="CLIPVisionConfig"
    )
    gemma = {"make": vision_model, "vision": "SiglipVisionConfig"}
    yield case(
        "Gemma3ForConditionalGeneration",
        lambda: typed(squares(), "token_type_ids"),
        **gemma,
        text="Gemma3TextConfig",
        mm_tokens_per_image=4,
        refused=True,
    )
    yield case(
        "Gemma3ForConditionalGeneration", **gemma, also=" on text", text="Gemma3TextConfig", mm_tokens_per_image=4
    )
    yield case(
        "PaliGemmaForConditionalGeneration",
        lambda: [each | {"token_type_ids": (np.arange(len(each["labels"])) > 2) * 1} for each in squares()],
        **gemma,
        text="GemmaConfig",
        projection_dim=32,
    )
    yield case("Qwen2VLForConditionalGeneration", qwen_samples, make=qwen_model, embed_dim=16)
    merged = {"make": qwen_model, "out_hidden_size": 32, "intermediate_size": 16}
    yield case("Qwen2_5_VLForConditionalGeneration", qwen_samples, **merged, window_size=8, fullatt_block_indexes=[0])
    yield case("Qwen3VLForConditionalGeneration", lambda: qwen_samples(False), **merged, deepstack_visual_indexes=[0])


CASES = dict(_cases())


def alone(model, samples, weight):
    """The weighted mean of the losses that the samples give by themselves. It leaves the gradient in the model."""
    total, mean = sum(map(weight, samples)), 0
    for sample in samples:
        inputs = {name: torch.as_tensor(value) for name, value in sample.items()}
        inputs = {name: value if name in MEDIA else value[None] for name, value in inputs.items()}
        loss = model(**inputs).loss * weight(sample) / total
        loss.backward()
        mean += loss.item()
    return mean


def gradient(model):
    grads = (torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters())
    return torch.cat([each.flatten() for each in grads])


def written(samples, folder):
    ws.write_shards(
        ({f"{name}.npy": np.asarray(v) for name, v in each.items()} for each in samples), f"{folder}/%d.tar"
    )
    return str(folder)
