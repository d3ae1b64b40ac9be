"""The video transform."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...core.checks import one_of, positive, whole
from ...core.shape import Shape
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields
from ..image.fit import OUTPUTS, to_pil
from ..image.placement import Cropping
from ..image.planes import copy_planes
from ..kind import Wanted
from ..kinds import IMAGE, kind_of
from .decode import open_frames
from .frames import Pace

# Which of so many possible first frames a window takes.
_STARTS: dict[str, Callable[[int, np.random.Generator], int]] = {
    "center": lambda starts, rng: (starts - 1) // 2,
    "random": lambda starts, rng: int(rng.integers(starts)),
    "start": lambda starts, rng: 0,
}


_BUCKETS_RATE: ContextVar[float | None] = ContextVar("wds_stages_fps", default=None)


@dataclass(frozen=True)
class AtRate:
    """A transform of the user's own, inside which `fit_video` takes frames at the rate of the buckets."""

    transform: Callable[[Any, Shape, np.random.Generator], Any]
    fps: float

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        token = _BUCKETS_RATE.set(self.fps)
        try:
            return self.transform(sample, shape, rng)
        finally:
            _BUCKETS_RATE.reset(token)


@dataclass(frozen=True)
class _FitVideo:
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

    def sizing(self, wanted: Wanted) -> Wanted:
        """Where the batch's shape says how many frames to take, a clip has as many as this pace finds in it."""
        if self.frames is not None:
            return wanted
        return wanted._replace(fps=wanted.fps or self.fps, stride=self.stride if self.stride > 1 else None)

    def at_rate(self, fps: float) -> _FitVideo:
        """For buckets that count frames at this rate."""
        if self.fps not in (None, fps) or self.stride != 1:
            own = f"fps={self.fps}" if self.fps else f"stride={self.stride}"
            raise ValueError(f"the buckets count frames at fps={fps}, but fit_video has {own}; leave that out")
        return replace(self, fps=fps)

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        fields, rate = fields_of(sample), _BUCKETS_RATE.get()
        apart = self.frames and (self.fps or self.stride > 1)  # a second view, with a length and a pace of its own
        fps = self.fps if rate is None or apart else self.at_rate(rate).fps
        name = find_field(fields, self.field, ("video", "image"), "field")
        value, length = fields[name], self.frames or whole("the frames of the batch's shape", shape.length)
        with open_frames(value, image=kind_of(name, value) is IMAGE) as clip:
            pace = Pace.of(clip, fps, self.stride)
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
) -> _FitVideo:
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
    return _FitVideo(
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
