"""Draws labelled images of many shapes, so that the examples need no download."""

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"blue": (50, 100, 210), "green": (50, 160, 80), "red": (220, 60, 50)}
RATIOS = [1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9, 9 / 16]


def drawings(count):
    """Yields (label, image): circles of the label's colour, which would show any stretching."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        label, side, ratio = rng.choice(list(COLOURS)), rng.uniform(280, 480), rng.choice(RATIOS) ** 0.5
        size = int(side * ratio * rng.uniform(0.97, 1.03)), int(side / ratio)
        image = Image.new("RGB", size, tuple(rng.integers(205, 240, 3).tolist()))
        for _ in range(7):
            colour = tuple((COLOURS[label] + rng.integers(-35, 35, 3)).tolist())
            ImageDraw.Draw(image).circle((rng.random(2) * size).tolist(), rng.uniform(0.06, 0.2) * side, colour)
        yield str(label), image
