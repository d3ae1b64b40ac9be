"""The audio transform."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core.checks import whole
from ...core.errors import Problem
from ...core.extras import need
from ...core.factory import Made, factory
from ...core.shape import Shape
from ..fields import FieldSpec, check_spec, fields_of, find_field, with_fields
from ..kinds import AUDIO, kind_of
from ..needs import Decodes, Needs
from .decode import open_recording, read_part
from .recording import SLACK_SECONDS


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
        name = find_field(fields, self.field, _sound_kinds(fields), "field")
        recording = open_recording(fields[name])
        rate, duration = self.sample_rate or recording.rate, recording.count / recording.rate
        start, stop = fields.get("__span__") or (0, 0)
        if isinstance(stop, float):  # a span in whole numbers is of tokens or frames
            if stop > duration + SLACK_SECONDS and start >= duration:
                raise Problem(
                    f"is {round(duration, 3)} s long, but its stated size has a part from {start} s; mend that"
                )
        elif isinstance(shape.length, float):
            if duration > shape.length + SLACK_SECONDS:
                raise longer_than_stated(duration, shape)
            start, stop = 0, shape.length
        else:
            start, stop = 0, duration + 1
        samples = read_part(recording, _sample_at(start, rate), _sample_at(stop, rate), rate, self.mono)
        audio = torch.from_numpy(np.require(samples, requirements=["C", "W"]))
        return with_fields(sample, name, {self.key: audio, "sample_rate": rate})


def _sound_kinds(fields: Mapping[Any, Any]) -> tuple[str, ...]:
    """A video is looked for only where there is no audio."""
    return ("audio",) if any(kind_of(*field) is AUDIO for field in fields.items()) else ("audio", "video")


def _sample_at(seconds: float, rate: int) -> int:
    """Rounds down, so that a budget holds, but for the error of a float."""
    return int(seconds * rate + 1e-4)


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
    (samples,), or (samples, channels) without `mono`. Of a sample that `overlong` cut, only the span is decoded.

        bucket_batched(LengthBuckets(), budget=200, transform=load_audio(sample_rate=16000),
                       collate=dict_collate_and_pad("audio"))
    """
    check_spec("field", field)
    need("soundfile", "audio")
    return LoadAudio(field, None if sample_rate is None else whole("sample_rate", sample_rate), mono, key)
