"""Trains a tiny Qwen2-VL or LLaVA on packed chats, with FSDP. Some chats have no image, and some have several:

torchrun --nproc-per-node 2 examples/train_vision_language.py [--model llava] [--stop 4 | --resume]
"""

import io
import json

import transformers
from flags import parser
from PIL import Image
from tiny_vision_language import arguments, prepare, stop_after
from transformers.distributed import DistributedConfig
from transformers.trainer_utils import get_last_checkpoint

import wds_stages as ws
from wds_stages.huggingface import ShardTrainer


def read(sample):
    """The prompt and the images. `Image.open` reads only their headers."""
    text = processor.apply_chat_template(json.loads(sample["json"])["messages"])
    return text, [Image.open(io.BytesIO(sample[name])) for name in sorted(sample) if name.endswith(".jpg")]


def lengths(sample):
    text, images = read(sample)
    counts = processor._get_num_multimodal_tokens(image_sizes=[(image.height, image.width) for image in images])
    tokens = len(processor.tokenizer(text).input_ids) - len(images) + sum(counts.num_image_tokens)
    return {"tokens": tokens, "patches": sum(counts.num_image_patches)}


def encode(sample, shape=None, rng=None):
    text, images = read(sample)
    inputs = dict(processor(text=[text], images=images or None, return_tensors="np"))
    inputs |= {name: inputs[name][0] for name in ("input_ids", "attention_mask", "mm_token_type_ids") if name in inputs}
    labels = inputs["input_ids"].copy()
    labels[labels == processor.image_token_id] = -100
    return inputs | {"labels": labels}


def packs(urls):
    size = {"tokens": ws.Count("tokens"), "patches": ws.Count("patches", fields=["pixel_values"])}
    collate = ws.pack_collate(concat=["pixel_values", "image_grid_thw"])
    stage = ws.pack_batched(128, size=size, transform=encode, collate=collate)
    return ws.IndexedShards(urls).compute(lengths, id=type(processor).__name__).compose(stage)


if __name__ == "__main__":
    parser.add_argument("--model", choices=["qwen2vl", "llava"], default="qwen2vl")
    flags = parser.parse_args()
    args = arguments(f"checkpoints/{flags.model}")
    folder, processor = prepare(flags.model, args)  # for a pretrained model, AutoProcessor.from_pretrained(folder)
    folder = get_last_checkpoint(args.output_dir) if flags.resume else folder
    sharding = DistributedConfig(fsdp_size=args.world_size)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, distributed_config=sharding)
    data = packs("shards/chats-*.tar")
    trainer = ShardTrainer(model, args, train_dataset=data, eval_dataset=data, callbacks=[stop_after(flags.stop)])
    trainer.train(resume_from_checkpoint=flags.resume)
    trainer.accelerator.end_training()
