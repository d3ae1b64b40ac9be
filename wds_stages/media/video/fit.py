"""The video transform."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.checks import one_of, positive, whole
from ...core.problem import Problem
from ...core.shape import Array, Shape
from ..arrays import as_frames, is_npy
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields
from ..image.decode import Picture
from ..image.fit import OUTPUTS, to_pil
from ..image.placement import Cropping
from ..image.resize import render
from ..kinds import IMAGE, kind_of
from .decode import Clip, Renderer
from .header import open_video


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

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        fields = fields_of(sample)
        name = find_field(fields, self.field, ("video", "image"), "field")
        value, length = fields[name], self.frames or whole("the frames of the batch's shape", shape.length)
        if isinstance(value, bytes) and kind_of(name, value) is not IMAGE and not is_npy(value):
            with open_video(value) as opened:
                clip = Clip(*opened)
                numbers = self._choose(clip.count, clip.seconds() if self.fps else None, length, rng)
                decoded = clip.frames(sorted(set(numbers)))
                first = next(decoded)
                place = self.cropping.place(*(size := clip.shown(first)), shape, rng)
                pictures = map(Renderer(place, self.fill), itertools.chain([first], decoded))
                video = self._assemble(pictures, numbers, length, shape)
        else:
            stills = _stills(value)
            if self.fps and len(stills) > 1:
                raise Problem("has decoded frames, which have no rate; pass stride= rather than fps=")
            numbers = self._choose(len(stills), None, length, rng)
            chosen = [Picture(stills[number]) for number in sorted(set(numbers))]
            place = self.cropping.place(*(size := chosen[0].header.shown), shape, rng)
            video = self._assemble(
                (render(p.rgb(place), place, fill=self.fill) for p in chosen), numbers, length, shape
            )
        result = [to_pil(frame) for frame in video.unbind(1)] if self.output == "pil" else video
        new = {self.key: result, f"{self.key}_length": len(numbers)}
        return with_fields(sample, name, new | self.cropping.notes(*size, place))

    def _choose(self, count: int, seconds: Array | None, length: int, rng: np.random.Generator) -> list[int]:
        """The frames to take: `length` of them, or all that a short clip has at this pace."""
        if seconds is None or self.fps is None:
            times, pace = np.arange(count), self.stride
            edges = times + 0.5
        else:
            times, pace = seconds, 1 / self.fps  # type: ignore[assignment]
            edges = times + np.diff(times, append=2 * times[-1] - times[-min(2, count)] + 1e-9) / 2
        starts = max(1, int(times.searchsorted(edges[-1] - (length - 1) * pace)))
        start = int(rng.integers(starts)) if self.window == "random" else (starts - 1) // 2
        numbers = edges.searchsorted(times[start] + np.arange(length) * pace)
        return [int(number) for number in numbers if number < count]

    def _assemble(self, pictures: Iterator[torch.Tensor], numbers: list[int], length: int, shape: Shape) -> Any:
        """3 × length × height × width, from one picture for each distinct number."""
        slots = np.resize(numbers, length) if self.short == "loop" else np.array(numbers + numbers[-1:] * length)
        video = torch.empty((3, length, *shape.hw), dtype=torch.uint8)
        for number, picture in zip(sorted(set(numbers)), pictures):
            for slot in np.flatnonzero(slots[:length] == number):
                np.copyto(video.numpy()[:, slot], picture.numpy())
        return video


def _stills(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple) and getattr(value[0], "ndim", 0) == 4:
        value = value[0]  # webdataset's (frames, audio, info)
    if isinstance(value, (list, tuple)):
        return value
    return list(as_frames(value)) if hasattr(value, "shape") or is_npy(value) else [value]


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

    It takes encoded video, a list of frames, an array or a still image; `output="pil"` gives a list of
    frames. T is the shape's length, or `frames`. The `window` is "center" or "random", with frames `stride`
    apart or at the rate `fps`. A `short` clip repeats its last frame ("pad") or starts again ("loop"), and
    `<key>_length` counts its own frames. The other arguments are those of `fit_image`, one crop a clip.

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
        one_of("window", window, ("center", "random")),
        whole("stride", stride),
        None if fps is None else positive("fps", fps),
        one_of("short", short, ("pad", "loop")),
        whole("fill", fill, 0),
    )
