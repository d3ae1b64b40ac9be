"""Chooses the reader for a field's sound, and reads a part of it at any rate."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...core.errors import Problem
from ...core.extras import need
from ...core.file_slice import FileSlice
from ...core.shape import Array
from ..arrays import as_array, is_npy
from .flac import Flac
from .recording import Recording
from .sndfile import Sndfile
from .track import Track
from .wav import Wav

# soxr's filter reaches less far than this to each side, in samples at the lower of the two rates.
_FILTER_REACH = 512


class _Decoded(Recording):
    def __init__(self, samples: Any, rate: Any) -> None:
        array = np.atleast_2d(as_array(samples))
        self._samples = array.T if array.shape[0] <= array.shape[1] else array
        self.rate, self.count = int(rate), len(self._samples)

    def read(self, start: int, stop: int) -> Array:
        return self._samples[start:stop].astype(np.float32, copy=False)


def open_recording(value: Any, *, in_runs: bool = True) -> Recording:
    """Of encoded sound, or of the (channels × samples, rate) pair that webdataset decodes to.

    Without `in_runs`, a part of a track costs less, but may not join exactly with the next. See `runs`.
    """
    if isinstance(value, (bytes, FileSlice)) and not is_npy(value):
        return Wav.parse(value) or Flac.parse(value) or Sndfile.parse(value) or Track(value, in_runs)
    if isinstance(value, (tuple, list)) and len(value) == 2 and hasattr(value[0], "ndim"):
        return _Decoded(*value)
    raise Problem("has audio with no sample rate; keep the encoded bytes, or give a (samples, rate) pair")


def audio_duration(value: Any) -> float:
    recording = open_recording(value)
    return recording.count / recording.rate


def read_part(recording: Recording, start: int, stop: int, rate: int, mono: bool) -> Array:
    """Samples `start` to `stop` of the whole, once that is mixed and resampled to `rate`. It may end before `stop`."""
    if rate == recording.rate:
        return _read(recording, start, stop, mono)
    first, last = stored_part(recording, start, stop, rate)
    resampled: Array = need("soxr", "audio").resample(_read(recording, first, last, mono), recording.rate, rate)
    skipped = first * rate // recording.rate
    return resampled[start - skipped : stop - skipped]


def stored_part(recording: Recording, start: int, stop: int, rate: int) -> tuple[int, int]:
    """The stored samples that give those from `start` to `stop` at another rate."""
    if rate == recording.rate:
        return start, stop
    # The two grids of samples meet every `theirs` stored samples, so a part that starts there is not shifted.
    common = math.gcd(rate, recording.rate)
    ours, theirs = rate // common, recording.rate // common
    reach = math.ceil(_FILTER_REACH / min(ours, theirs))
    return max(0, start // ours - reach) * theirs, (stop // ours + 1 + reach) * theirs


def sample_at(seconds: float, rate: int) -> int:
    """Rounds down, so that a budget holds, but for the error of a float."""
    return int(seconds * rate + 1e-4)


def _read(recording: Recording, start: int, stop: int, mono: bool) -> Array:
    stop = min(stop, recording.count)
    if start >= stop:
        raise Problem("has audio with no samples; replace or remove it")
    samples = recording.read(start, stop)
    if not mono:
        return samples
    # Channel by channel: a matrix product would round differently with the length and alignment of the part.
    first, *others = samples.T
    mixed: Array = sum(others, first) / np.float32(1 + len(others)) if others else first
    return mixed
