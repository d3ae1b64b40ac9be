"""Makes what train_vision_language.py trains: a tiny model with its processor, and shards of chats about drawings."""

import io
from pathlib import Path

import numpy as np
import torch
import transformers
from drawings import drawings
from tokenizers import Tokenizer, models, pre_tokenizers

import wds_stages as ws

SPECIAL = ["<pad>", "<unknown>", "<|vision_start|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def chats(count=90):
    rng, images = np.random.default_rng(0), drawings(3 * count)
    for _ in range(count):
        shown = [next(images) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
        question = [{"type": "image"}] * len(shown) + [{"type": "text", "text": "what is here" if shown else "count"}]
        answer = " and ".join(label for label, _ in shown) or " ".join(map(str, range(rng.integers(3, 30))))
        messages = [("user", question), ("assistant", [{"type": "text", "text": answer}])]
        sample = {"json": {"messages": [{"role": role, "content": content} for role, content in messages]}}
        for number, (_, image) in enumerate(shown):
            image.save(file := io.BytesIO(), "JPEG")
            sample[f"image{number}.jpg"] = file.getvalue()
        yield sample


def tokenizer():
    labels = sorted({label for label, _ in drawings(60)})
    words = [*SPECIAL, "user", "assistant", "what", "is", "here", "count", "and", *labels, *map(str, range(30))]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")


class WithoutVideo(transformers.Qwen2VLProcessor):
    """Its video processor would need torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.video_token = SPECIAL[3:]
        self.image_token_id, self.video_token_id = 3, 4
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen2vl(words, text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    tokens = {"vision_start_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    config = transformers.Qwen2VLConfig(text_config=text | {"rope_scaling": rope}, vision_config=vision, **tokens)
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 28 * 28, "longest_edge": 24 * 28 * 28})
    return config, WithoutVideo(images, words, TEMPLATE)


def llava(words, text):
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=8, projection_dim=32, **TEXT)
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**text), vision_config=vision, image_token_index=3, vision_feature_layer=-1
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    return config, transformers.LlavaProcessor(images, words, 8, "default", TEMPLATE, SPECIAL[3], 1)


def parts(name):
    """The model's config and its processor."""
    words = tokenizer()
    text = {**TEXT, "num_key_value_heads": 2, "vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 0}
    return {"qwen2vl": qwen2vl, "llava": llava}[name](words, text)


def prepare(name, args):
    """Gives the model's folder and its processor."""
    config, processor = parts(name)
    with args.main_process_first():
        if not Path(folder := f"models/{name}").exists():
            transformers.set_seed(0)
            transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
            ws.write_shards(chats(), "shards/chats-%06d.tar", max_count=15, overwrite=True)
    return folder, processor


def arguments(folder):
    options = {"num_train_epochs": 2, "learning_rate": 1e-2, "eval_strategy": "epoch", "eval_on_start": True}
    options["save_only_model"] = True  # transformers cannot save the optimizer of a model that it shards on loading
    return transformers.TrainingArguments(folder, use_cpu=not torch.cuda.is_available(), disable_tqdm=True, **options)


def stop_after(steps):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == steps:
                control.should_save = control.should_training_stop = True

    return Stop()
