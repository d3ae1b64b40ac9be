"""The audio transform."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.checks import whole
from ...core.errors import MissingField, Problem
from ...core.extras import need
from ...core.factory import Made, factory
from ...core.shape import Array, Shape, Span
from ..fields import FieldSpec, check_spec, fields_of, find_field, sample_fields, with_fields
from ..kind import Numbered
from ..kinds import AUDIO, kind_of
from ..needs import Decodes, Needs
from .decode import open_recording, read_part, sample_at
from .recording import SLACK_SECONDS

# Sound that was taken out of a video may end this many seconds before its image.
_MAY_END_EARLY = 0.5


@dataclass(frozen=True)
class LoadAudio(Made):
    field: FieldSpec | None
    sample_rate: int | None
    mono: bool
    key: str

    @property
    def needs(self) -> Needs:
        return Needs(decodes=(Decodes("sound", self.field, self.key, sample_rate=self.sample_rate),), rng=False)

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator | None = None) -> Any:
        fields = fields_of(sample)
        name = self._field(fields)
        recording = open_recording(fields[name])
        rate, duration = self.sample_rate or recording.rate, recording.count / recording.rate
        start, stop = fields.get("__span__") or (0, 0)
        if isinstance(stop, float):  # a span in whole numbers is of tokens or frames
            if stop > duration + SLACK_SECONDS and start >= duration:
                raise Problem(
                    f"is {round(duration, 3)} s long, but its stated size has a part from {start} s; fix that"
                )
        elif isinstance(shape.length, float):
            if duration > shape.length + SLACK_SECONDS:
                raise longer_than_stated(duration, shape)
            start, stop = 0, shape.length
        else:
            start, stop = 0, duration + 1
        samples = read_part(recording, sample_at(start, rate), sample_at(stop, rate), rate, self.mono)
        return with_fields(sample, name, self._fields(samples, rate))

    def with_video(
        self, fields: Mapping[Any, Any], video: Any, origin: float, window: Span, seconds: float
    ) -> tuple[Any, dict[str, Any]]:
        """The field that holds the sound of a window of the field `video`, and the new fields.

        The window counts from the first frame, which the file shows at `origin`. The result lasts for `seconds`, and
        is silent after the window, and where the video's own track has no sound.
        """
        name = self._field(fields, video)
        recording = open_recording(fields[name], in_runs=False)
        rate, duration = self.sample_rate or recording.rate, recording.count / recording.rate
        if name != video and window.stop > duration + _MAY_END_EARLY:
            raise Problem(
                f"has {round(duration, 3)} s of sound in {name!r}, which is shorter than its video; replace it"
            )
        first = round((window.start + (origin - recording.origin if name == video else 0)) * rate)
        start = min(max(0, first), max(0, sample_at(duration, rate) - 1))
        stop = first + round(min(seconds, window.stop - window.start + 1e-9) * rate)
        heard = read_part(recording, start, max(stop, start + 1), rate, self.mono)
        samples = np.zeros((round(seconds * rate), *heard.shape[1:]), np.float32)
        if first <= start < stop:
            samples[start - first : start - first + len(heard)] = heard
        return name, self._fields(samples, rate)

    def _field(self, fields: Mapping[Any, Any], video: Any = None) -> Any:
        """A video is looked for only where there is no audio."""
        if self.field is not None or any(kind_of(name, fields[name]) is AUDIO for name in sample_fields(fields)):
            return find_field(fields, self.field, ("audio",), "field")
        name = find_field(fields, video and str(video), ("audio", "video"), "field")
        if isinstance(video or name, Numbered):
            raise MissingField("has frames but no audio field; name one with field=")
        return name

    def _fields(self, samples: Array, rate: int) -> dict[str, Any]:
        return {self.key: torch.from_numpy(np.require(samples, requirements=["C", "W"])), "sample_rate": rate}


def longer_than_stated(length: float, shape: Shape) -> Problem:
    return Problem(
        f"is {round(length, 3)} long, but its stated size put it in a batch of at most {round(shape.length, 3)}; "
        "correct its metadata, or leave size=None to measure the media"
    )


@factory
def load_audio(
    field: FieldSpec | None = None, *, sample_rate: int | None = None, mono: bool = True, key: str = "audio"
) -> LoadAudio:
    """A transform that decodes sound to a float32 tensor, and adds `sample_rate`.

    It reads WAV, FLAC, MP3, Ogg, Opus, M4A and the sound of a video. The tensor replaces the encoded field. It is
    (samples,), or (samples, channels) without `mono`. Of a sample with a `__span__`, only that is decoded.

        bucket_batched(LengthBuckets(), budget=200, transform=load_audio(sample_rate=16000),
                       collate=dict_collate_and_pad("audio"))
    """
    check_spec("field", field)
    need("soundfile", "audio")
    return LoadAudio(field, None if sample_rate is None else whole("sample_rate", sample_rate), mono, key)
