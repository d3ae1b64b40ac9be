"""The video transform."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.checks import one_of, positive, whole
from ...core.errors import SetupError
from ...core.factory import Made, factory
from ...core.shape import Shape
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields
from ..image.placement import Cropping
from ..image.resize import copy_planes
from ..image.transform import OUTPUTS, to_pil
from ..kinds import IMAGE, kind_of
from ..needs import FRAME_COUNT, Decodes, Needs
from .frames import FrameRate
from .kind import open_frames

# Which of so many possible first frames a window takes.
_STARTS: dict[str, Callable[[int, np.random.Generator], int]] = {
    "center": lambda starts, rng: (starts - 1) // 2,
    "random": lambda starts, rng: int(rng.integers(starts)),
    "start": lambda starts, rng: 0,
}


@dataclass(frozen=True)
class FitVideo(Made):
    field: FieldSpec | None
    key: str
    output: str
    cropping: Cropping
    frames: int | None
    window: str
    stride: int
    fps: float | None
    short: str
    fill: int

    @property
    def needs(self) -> Needs:
        if self.frames is not None:  # the batch's shape gives only the sides
            return Needs(decodes=(Decodes("image", self.field, self.key),))
        return Needs(decodes=(Decodes("frames", self.field, self.key, fps=self.fps, stride=self.stride),))

    def _rate(self, length: int) -> float | None:
        """The rate to take frames at. Any other than the stage counted with would run out of them."""
        counted, own = FRAME_COUNT.get(), (self.fps, self.stride)
        if counted is None or (self.frames and own != (None, 1)):
            return self.fps
        if self.frames or own == counted or (own, counted.stride) == ((None, 1), 1):
            return counted.fps
        if length == 1:
            return self.fps
        pace = f"fps={self.fps}" if self.fps else f"stride={self.stride}"
        raise SetupError(
            f"fit_video has {pace}, but the stage counted frames at another pace"
            + (f" (fps={counted.fps})" if counted.fps else "")
            + ", so clips would be filled with copies. A stage cannot see into your own function: pass "
            "transform=ws.chain(ws.fit_video(...), your_function), or give fps= to the buckets alone"
        )

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        fields = fields_of(sample)
        name = find_field(fields, self.field, ("video", "image"), "field")
        value, length = fields[name], self.frames or whole("the frames of the batch's shape", shape.length)
        with open_frames(value, image=kind_of(name, value) is IMAGE) as clip:
            pace = FrameRate.of(clip, self._rate(length), self.stride)
            numbers = pace.window(_STARTS[self.window](pace.starts(length), rng), length)
            frames = clip.frames(sorted(set(numbers)))
            first = next(frames)
            place = self.cropping.place(*(size := clip.shown(first)), shape, rng)
            pictures = map(clip.renderer(first, place, self.fill), itertools.chain([first], frames))
            video = self._assemble(pictures, numbers, length, shape)
        result = [to_pil(frame) for frame in video.unbind(1)] if self.output == "pil" else video
        new = {self.key: result, f"{self.key}_length": len(numbers)}
        return with_fields(sample, name, new | self.cropping.notes(*size, place))

    def _assemble(self, pictures: Iterator[torch.Tensor], numbers: list[int], length: int, shape: Shape) -> Any:
        """3 × length × height × width, from one picture for each distinct number."""
        slots = np.resize(numbers, length) if self.short == "loop" else np.array(numbers + numbers[-1:] * length)
        video = torch.empty((3, length, *shape.hw), dtype=torch.uint8)
        for number, picture in zip(sorted(set(numbers)), pictures):
            for slot in np.flatnonzero(slots[:length] == number):
                copy_planes(video.numpy()[:, slot], picture.numpy())
        return video


@factory
def fit_video(
    field: FieldSpec | None = None,
    *,
    key: str = "video",
    output: str = "tensor",
    frames: int | None = None,
    window: str = "center",
    stride: int = 1,
    fps: float | None = None,
    short: str = "pad",
    crop: str = "center",
    flip: bool = False,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    fill: int = 0,
) -> FitVideo:
    """A transform that decodes a window of a clip to the batch's shape: uint8 that collates to (N, 3, T, H, W).

    It takes encoded video, an animated GIF, WebP or PNG, a list of frames, an array or a still image;
    `output="pil"` gives a list of frames. T is the shape's length, or `frames`. The `window` is "center",
    "random" or "start", with frames `stride` apart or at the rate `fps`; the stage counts a clip's frames at
    that pace. A `short` clip repeats its last frame ("pad") or starts again ("loop"), and `<key>_length` counts
    its own frames. The other arguments are those of `fit_image`, one crop a clip.

        fit_video(window="random", stride=4, crop="random_resized", flip=True)
    """
    check_spec("field", field)
    if fps is not None and stride != 1:
        raise ValueError("pass stride or fps, not both")
    return FitVideo(
        field,
        key,
        one_of("output", output, OUTPUTS),
        Cropping(crop, bool(flip), scale, ratio),
        None if frames is None else whole("frames", frames),
        one_of("window", window, _STARTS),
        whole("stride", stride),
        None if fps is None else positive("fps", fps),
        one_of("short", short, ("pad", "loop")),
        whole("fill", fill, 0),
    )
