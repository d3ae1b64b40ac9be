"""Draws batches, one row each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from ..core.shape import describe
from ..media.image.transform import to_pil

_MARGIN, _CAPTION, _GAP = 10, 22, 4


def contact_sheet(
    batches: Iterable[Mapping[str, Any]], *, key: str = "image", width: int = 1400, row_height: int = 150
) -> Image.Image:
    """An image of a stage's batches at one scale, each under its shape. Repeats are faded.

    contact_sheet(itertools.islice(loader, 6)).save("batches.png")
    """
    batches = list(batches)
    if not batches:
        raise ValueError("there are no batches to draw")
    scale = min(1, row_height / max(batch["__shape__"].height for batch in batches))
    sizes = [[max(1, round(side * scale)) for side in batch["__shape__"].hw] for batch in batches]
    widest = max(len(batch[key]) * (wide + _GAP) for batch, (_, wide) in zip(batches, sizes))
    width = min(width, max(320, widest + 2 * _MARGIN))
    sheet = Image.new("RGB", (width, sum(high + _CAPTION + _MARGIN for high, _ in sizes) + _MARGIN), "white")
    draw, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(14), _MARGIN
    for batch, (high, wide) in zip(batches, sizes):
        count, room = len(batch[key]), max(1, (width - 2 * _MARGIN) // (wide + _GAP))
        shown = f", {room} shown" if room < count else ""
        draw.text((_MARGIN, top), f"{describe(batch['__shape__'])}, batch of {count}{shown}", "black", font)
        for at in range(min(count, room)):
            picture = _middle(batch[key][at]).resize((wide, high), Image.Resampling.LANCZOS)
            if not batch["__real__"][at]:
                picture = Image.blend(picture, Image.new("RGB", picture.size, "white"), 0.7)
            sheet.paste(picture, (_MARGIN + at * (wide + _GAP), top + _CAPTION))
        top += high + _CAPTION + _MARGIN
    return sheet


def _middle(value: Any) -> Image.Image:
    """An image, or the middle frame of a clip."""
    if isinstance(value, list):
        value = value[len(value) // 2]
    if isinstance(value, Image.Image):
        return value
    return to_pil(value[:, value.shape[1] // 2] if value.ndim == 4 else value)
