"""The bucketing stage that users write today, which is the baseline."""

import math

import numpy as np
import torch
from PIL import Image


def nearest(shapes, height, width):
    return min(shapes, key=lambda shape: abs(math.log(shape[0] * width / (shape[1] * height))))


def cover(shape, height, width):
    """The size to scale to, and the top and left of the centre crop."""
    scale = max(shape[0] / height, shape[1] / width)
    high, wide = round(height * scale), round(width * scale)
    return high, wide, (high - shape[0]) // 2, (wide - shape[1]) // 2


def fit(image, shape):
    high, wide, top, left = cover(shape, image.height, image.width)
    image = image.resize((wide, high), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image.crop((left, top, left + shape[1], top + shape[0])))).permute(2, 0, 1)


def grouped(pictures, batch_size):
    """Stacks (3, H, W) tensors of one shape."""
    waiting = {}
    for picture in pictures:
        waiting.setdefault(picture.shape, []).append(picture)
        if len(waiting[picture.shape]) == batch_size:
            yield {"image": torch.stack(waiting.pop(picture.shape))}
    for rest in waiting.values():
        yield {"image": torch.stack(rest)}


def bucketed(samples, shapes, batch_size, field="jpg"):
    images = (sample[field] for sample in samples)
    return grouped((fit(image, nearest(shapes, image.height, image.width)) for image in images), batch_size)
