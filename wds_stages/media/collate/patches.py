"""Collates rows of images as patches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...core.checks import whole
from ...core.factory import Made, factory
from ...core.shape import Array
from ..arrays import as_frames
from ..needs import Needs
from . import empty_batch
from .packed import places, samples_of
from .sequences import bad_sample, collate_rest


@dataclass(frozen=True)
class PatchCollate(Made):
    patch: int
    key: str

    needs = Needs(rows=True)

    def __call__(self, rows: Sequence[Sequence[Any]]) -> dict[Any, Any]:
        samples, patch = samples_of(rows, "patch_collate"), self.patch
        pictures = [self._pixels(sample) for sample in samples]
        grids = [(len(picture) // patch, picture.shape[1] // patch) for picture in pictures]
        starts, _, width = places(rows, [down * across for down, across in grids])
        patches = empty_batch((len(rows), width, patch * patch * 3), torch.uint8)
        flat = patches.numpy().reshape(-1, patch, patch, 3)
        coordinates, numbers = np.zeros((len(flat), 2), np.int64), np.full(len(flat), -1)
        for number, (picture, (down, across), start) in enumerate(zip(pictures, grids, starts.tolist())):
            place = slice(start, start + down * across)
            cut = picture.reshape(down, patch, across, patch, 3).swapaxes(1, 2)
            flat[place].reshape(cut.shape)[:] = cut
            coordinates[place], numbers[place] = np.indices((down, across)).reshape(2, -1).T, number
        flat[numbers < 0] = 0
        batch = collate_rest(samples, [self.key])
        batch.pop(self.key, None)
        return batch | {
            "patches": patches,
            "patch_coord": torch.from_numpy(coordinates.reshape(len(rows), width, 2)),
            "patch_valid": torch.from_numpy(numbers.reshape(len(rows), width) >= 0),
            "seq_idx": torch.from_numpy(numbers.reshape(len(rows), width)),
            "spatial_shapes": torch.tensor(grids),
        }

    def _pixels(self, sample: Any) -> Array:
        """Height × width × 3."""
        value = sample.get(self.key)
        if not isinstance(value, (Image.Image, np.ndarray, torch.Tensor)):
            problem = f"has no decoded image under {self.key!r}"
            raise bad_sample(sample, f'{problem}; pass transform=fit_image(crop="none", key={self.key!r})')
        pixels: Array = np.asarray(value.convert("RGB")) if isinstance(value, Image.Image) else as_frames(value)[0]
        height, width, channels = pixels.shape
        if pixels.dtype != np.uint8 or channels != 3:
            problem = f"has an image of {pixels.dtype} with {channels} channel(s)"
            raise bad_sample(sample, f"{problem}; keep it in uint8 RGB, and normalise the patches")
        if height % self.patch or width % self.patch:
            problem = f"is {height}×{width}, which patches of {self.patch} do not divide"
            raise bad_sample(sample, f"{problem}; pass grid=PatchGrid({self.patch}, ...) to the stage")
        return pixels


@factory
def patch_collate(patch: int = 16, *, key: str = "image") -> PatchCollate:
    """A collate for `pack_batched` that cuts the images under `key` into patches, as timm's NaFlex models take them.

    It gives `patches` (rows, capacity, patch·patch·3) in uint8, each patch by row, column and colour;
    `patch_coord` (rows, capacity, 2), a patch's row and column in its image; `patch_valid`; `seq_idx`, a
    patch's sample, counted through the batch, and −1 on padding; and `spatial_shapes` (samples, 2), in patches.

        pack_batched(1024, rows=32, max_samples=1, grid=PatchGrid(16, max_patches=1024), collate=patch_collate(16))
    """
    return PatchCollate(whole("patch", patch), key)
