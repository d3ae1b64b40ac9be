"""The video transform."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.checks import one_of, positive, whole
from ...core.errors import Problem, SetupError
from ...core.factory import Made, factory
from ...core.shape import Array, Shape, Span, as_shape
from ..arrays import as_array, shape_of
from ..audio.transform import LoadAudio
from ..fields import FieldSpec, check_spec, fields_of, find_field, stands_for, with_fields
from ..image.header import ImageHeader
from ..image.placement import Cropping, Placement
from ..image.resize import Fill, copy_planes
from ..image.together import Companion, companions_and_fill
from ..image.transform import OUTPUTS, to_pil
from ..kind import Numbered, bad_span
from ..kinds import IMAGE, kind_of
from ..needs import FRAME_COUNT, SPAN_IN_FRAMES, Decodes, FrameCount, Needs
from .frames import FrameRate, Frames, frames_within
from .kind import open_frames
from .stills import Stills

WINDOWS = ("center", "random", "start", "uniform")


class _Taken(NamedTuple):
    """The frames of one window."""

    slots: Array  # the number of each, with the repeats that fill a short clip
    own: int  # how many are not such repeats
    covered: range  # the frames that they stand for, those in between included
    seconds: float | None  # how long they last, if they were taken at a rate
    total: int  # the clip's frames
    skipped: int  # the frames that the stage had cut off the start of the clip
    span: range | None  # if the sample's span is in frames

    @property
    def distinct(self) -> list[int]:
        return sorted(set(self.slots.tolist()))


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
    fill: Fill
    shape: Shape | None
    together: tuple[Companion, ...]
    audio: LoadAudio | None

    @property
    def needs(self) -> Needs:
        together = tuple(each.spec for each in self.together)
        if self.frames is not None:  # the batch's shape gives only the sides
            return Needs(decodes=(Decodes("image", self.field, self.key, together),))
        return Needs(decodes=(Decodes("frames", self.field, self.key, together, fps=self.fps, stride=self.stride),))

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
        name = find_field(fields, self.field, ("video", "image"), "field", [each.spec for each in self.together])
        with _opened(fields, name) as clip:
            length = self.frames or self._length(fields, name, clip, shape)
            taken = self._choose(clip, fields, name, length, rng)
            frames, shape = clip.frames(taken.distinct), self.shape or shape
            main, size = clip.header(first := next(frames)), clip.shown(first)
            place = self.cropping.place(*size, shape, rng)
            render = clip.renderer(first, place, self.fill, main.orientation)
            new = {self.key: self._video(map(render, itertools.chain([first], frames)), taken.slots)}
            played = clip.between(taken.covered.start, taken.covered.stop)
        if played and taken.seconds:
            played = Span(played.start, min(played.stop, played.start + taken.seconds))
        new[f"{self.key}_length"] = taken.own
        new[f"{self.key}_indices"] = torch.from_numpy(taken.slots + taken.skipped)
        new[f"{self.key}_window"] = played
        used = [find_field(fields, each.spec, (), "together") for each in self.together]
        for companion, other in zip(self.together, used):
            fitted = self._companion(companion, fields, other, taken, main, place)
            new[other.pattern if isinstance(other, Numbered) else other] = fitted
        if self.audio:
            if played is None or not isinstance(sample, Mapping):
                raise Problem("is a tuple, or has frames with no rate, so audio= cannot give its window's sound")
            seconds = taken.seconds or played.stop - played.start
            other, sound = self.audio.with_video(fields, name, clip.origin, played, seconds)
            used, new = [*used, other], new | sound
        return with_fields(sample, name, new | self.cropping.notes(*size, place), used)

    def _length(self, fields: Mapping[Any, Any], name: Any, clip: Frames, shape: Shape) -> int:
        """The frames that the batch's shape asks for."""
        if self.shape and shape == Shape() and clip.count > 1 and not (FRAME_COUNT.get() or "__span__" in fields):
            raise SetupError("this stage's batches have no length; pass frames= to fit_video, beside shape=")
        if isinstance(name, Numbered) and self.field is None and shape.hw == (1, 1):
            # Beside an array or sound, lengths are by default those of the array or the sound.
            measured = find_field(fields, None, ("audio", "video"), "field", [each.spec for each in self.together])
            if measured != name:
                raise SetupError(f"the stage may have measured {measured!r}, not the frames; pass fit_video({name!r})")
        return whole("the frames of the batch's shape", shape.length)

    def _choose(
        self, clip: Frames, fields: Mapping[Any, Any], name: Any, length: int, rng: np.random.Generator
    ) -> _Taken:
        own, span = FrameCount(self._rate(length), self.stride), fields.get("__span__")
        pace, end, skipped = FrameRate.of(clip, *own), clip.count, 0
        counts = range(*span) if span and all(isinstance(edge, Integral) for edge in span) else None
        if counts is not None and not SPAN_IN_FRAMES.get():
            span = counts = None
        if counts is not None and _is_cut(fields, name, clip, counts):
            skipped = counts.start
        elif span and clip.count > 1:  # a still is the same in every span
            counted = FRAME_COUNT.get() or (FrameCount(None, 1) if self.frames else own)
            inside = _inside(clip, Span(*span), counted if counts is not None else None)
            if counts is not None and counted == own:  # so the pieces of a clip join to the whole
                pace = FrameRate.through(inside)
            else:
                pace = pace.part(slice(inside[0], end := int(inside[-1]) + 1))
        numbers = self._window(pace, length, rng)
        slots = np.resize(numbers, length) if self.short == "loop" else numbers.take(range(length), mode="clip")
        seconds = len(numbers) / own.fps if own.fps and self.window != "uniform" else None
        covered = range(numbers[0], end if seconds else min(end, numbers[-1] + self.stride))
        return _Taken(slots, len(numbers), covered, seconds, clip.count, skipped, counts)

    def _window(self, pace: FrameRate, length: int, rng: np.random.Generator) -> Array:
        """The numbers of `length` frames, or of all that a short clip has."""
        if self.window == "uniform":
            last = pace.most - 1
            steps = np.linspace(0, last, min(length, last + 1)).round() if length > 1 else np.array([last // 2])
            return pace.taken(steps)
        starts = pace.starts(length)
        start = int(rng.integers(starts)) if self.window == "random" else (starts - 1) // 2 * (self.window == "center")
        return pace.taken(np.arange(length), start)

    def _video(self, pictures: Iterator[torch.Tensor], slots: Array) -> Any:
        """3 × frames × height × width, or a list of images, from one picture for each distinct number."""
        first = next(pictures)
        video = torch.empty((3, len(slots), *first.shape[1:]), dtype=torch.uint8)
        for number, picture in zip(sorted(set(slots.tolist())), itertools.chain([first], pictures)):
            for slot in np.flatnonzero(slots == number):
                copy_planes(video.numpy()[:, slot], picture.numpy())
        return [to_pil(frame) for frame in video.unbind(1)] if self.output == "pil" else video

    def _companion(
        self,
        companion: Companion,
        fields: Mapping[Any, Any],
        name: Any,
        taken: _Taken,
        main: ImageHeader,
        place: Placement,
    ) -> Any:
        with _companion_frames(fields, name, taken) as clip:
            slots = _matching(fields, name, clip, taken)
            numbers, order = np.unique(slots, return_inverse=True)
            if companion.method == "image":
                frames = clip.frames(numbers.tolist())
                orientation = companion.orientation(clip.header(first := next(frames)), main)
                render = clip.renderer(first, place, companion.fill, orientation)
                return self._video(map(render, itertools.chain([first], frames)), slots)
            each = []
            for value, orientation in clip.values(numbers.tolist()):
                values = companion.values(value, main)
                values = values._replace(orientation=max(orientation, values.orientation))
                fitted = companion.fitted(values, main, place)
                each.append(companion.as_pil(fitted, values) if self.output == "pil" else fitted)
        frames_in_order = [each[at] for at in order]
        return torch.stack(frames_in_order, -3) if isinstance(each[0], torch.Tensor) else frames_in_order


def _opened(fields: Mapping[Any, Any], name: Any) -> contextlib.AbstractContextManager[Frames]:
    value = [fields[each] for each in stands_for(name)] if isinstance(name, Numbered) else fields[name]
    return open_frames(value, image=kind_of(name, value) is IMAGE)


def _inside(clip: Frames, span: Span, counted: FrameCount | None) -> Array:
    """The numbers of the frames in a span: of seconds, or of frames that were `counted` at a pace."""
    if counted is None:
        if problem := bad_span(span, float((seconds := clip.seconds())[-1]), math.inf):
            raise problem
        return FrameRate.of(clip, None, 1).part(frames_within(seconds, span)).numbers
    pace = FrameRate.of(clip, *counted)
    if not 0 <= span.start < min(span.stop, pace.most):
        raise Problem(f"has {pace.most} frames, but a span from frame {span.start} to {span.stop}; correct its size")
    return pace.taken(np.arange(span.start, min(span.stop, pace.most)))


def _is_cut(fields: Mapping[Any, Any], name: Any, clip: Frames, span: range) -> bool:
    """Whether the stage has cut these frames to the span already, as it does with arrays and lists."""
    value = fields[name]
    held = not isinstance(name, Numbered) and (isinstance(value, list) or shape_of(value) is not None)
    return held and clip.count == len(span)


def _companion_frames(fields: Mapping[Any, Any], name: Any, taken: _Taken) -> contextlib.AbstractContextManager[Frames]:
    """An array has its frames first, or second if that alone is their number. Its channels are told later."""
    if isinstance(name, Numbered) or len(shape := shape_of(fields[name]) or ()) < 3:
        return _opened(fields, name)
    second = len(shape) == 4 and shape[1] == taken.total and shape[0] not in (taken.total, len(taken.span or ()))
    return contextlib.nullcontext(Stills(list(as_array(fields[name]).swapaxes(0, int(second)))))


def _matching(fields: Mapping[Any, Any], name: Any, other: Frames, taken: _Taken) -> Array:
    """The numbers of a companion's frames that go with those taken. One still goes with all of them."""
    if other.count == 1:
        return np.zeros_like(taken.slots)
    slots: Array = taken.slots + taken.skipped
    span = taken.span
    if span and _is_cut(fields, name, other, span) and span.start <= slots.min() and slots.max() < span.stop:
        return slots - span.start
    if other.count == taken.total + taken.skipped or (span and taken.total == len(span) and other.count >= span.stop):
        return slots
    raise Problem(f"has {other.count} frames in {name!r}, but {taken.total} in its clip; store one for each")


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
    fill: Fill | Mapping[FieldSpec, Fill] = 0,
    crop_pct: float = 1.0,
    shape: Shape | tuple[int, int] | None = None,
    together: Mapping[FieldSpec, str] | None = None,
    together_as: str | None = None,
    audio: LoadAudio | None = None,
) -> FitVideo:
    """A transform that decodes a window of a clip to the batch's shape: uint8 that collates to (N, 3, T, H, W).

    It takes encoded video, an animated GIF, WebP or PNG, fields named "000.jpg", "001.jpg" and so on, a list of
    frames, an array or a still image. Of a sample with a `__span__` it takes only that. It adds `<key>_length`
    (the clip's own frames), `<key>_indices` (each frame's number) and `<key>_window` (start and stop, in seconds).
    The arguments not listed are those of `fit_image`, with one crop a clip.

    Args:
        field: in a pattern such as "frame_*.png", the star stands for a frame's number.
        output: "pil" gives a list of frames.
        frames: T, in place of the length of the batch's shape. `batched` needs it, and `shape`.
        window: "center", "random" or "start"; or "uniform", which spreads the frames from the first to the last.
        stride, fps: frames are so many apart, or at this rate. The stage counts a clip's frames at that pace.
        short: a clip with too few frames repeats its last ("pad") or starts again ("loop").
        together: fields that take the same frames too: videos, arrays, numbered frames or one still.
        audio: a `load_audio(...)`, which then gives the window's sound, from the video or from an audio field.

        fit_video(window="random", stride=4, crop="random_resized", flip=True)
    """
    check_spec("field", field)
    if fps is not None and stride != 1:
        raise ValueError("pass stride or fps, not both")
    if audio is not None and not isinstance(audio, LoadAudio):
        raise TypeError(f"audio must be a load_audio(...), as in audio=load_audio(sample_rate=16000), not {audio!r}")
    own = None if shape is None else as_shape("shape", shape)
    if own and own.length != 1:
        if frames not in (None, own.length):
            raise ValueError(f"shape has {own.length} frames, but frames={frames}; pass one of them")
        frames = whole("the length of shape", own.length)
    companions, colour = companions_and_fill(together, together_as, fill, crop, (key, field))
    return FitVideo(
        field,
        key,
        one_of("output", output, OUTPUTS),
        Cropping(crop, bool(flip), scale, ratio, crop_pct, as_timm=shape is not None),
        None if frames is None else whole("frames", frames),
        one_of("window", window, WINDOWS),
        whole("stride", stride),
        None if fps is None else positive("fps", fps),
        one_of("short", short, ("pad", "loop")),
        colour,
        own,
        companions,
        audio,
    )
