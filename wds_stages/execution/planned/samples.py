"""Makes a planned source's samples one by one, where it has no stage."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...catalog.source import Pipe, Source
from ..items import Skips
from .share_reader import ShareReader
from .worker_steps import NOTHING

_SAMPLES_AT_ONCE, _BYTES_AT_ONCE = 256, 16 << 20


def piped(sample: Any, pipes: Sequence[Pipe]) -> list[Any]:
    """What steps that keep the count make of a sample: itself, or nothing if one drops it."""
    passed: Iterable[Any] = [sample]
    for pipe in pipes:
        passed = pipe(iter(passed))
    return list(passed)


@dataclass
class PlannedSamples:
    source: Source
    skips: Skips
    parts_above = math.inf

    def __call__(self, reader: ShareReader, turns: Sequence[int], first_step: int) -> Iterator[Any]:
        """One sample a step, and no repeats."""
        rows, start, many = np.fromiter(turns, np.int64, len(turns)), 0, 1
        rows, counts = rows[reader.share.real[rows]], self.skips.counts
        used = reader.share.marks.get("used")
        while start < len(rows):
            began, places = time.perf_counter(), rows[start : start + many]
            samples, numbers = reader.read(int(rows[start]), places, _SAMPLES_AT_ONCE)[0], reader.share.indices[places]
            counts.reading += time.perf_counter() - began
            start += many
            self.source.complete(numbers, samples)
            values = samples[0].values() if type(samples[0]) is dict else ()
            size = sum(len(value) for value in values if type(value) is bytes) or _BYTES_AT_ONCE
            many = max(1, min(_SAMPLES_AT_ONCE, 2 * many, _BYTES_AT_ONCE // size))
            notes = self.source.notes(numbers)
            for at, sample in enumerate(samples):
                counts.batches += 1
                if type(sample) is dict:
                    self.skips.failures.succeeded()
                    counts.emitted += 1
                    if notes:
                        length = 0 if used is None else used[places[at]].item()
                        sample = self._noted(sample, int(numbers[at]), {k: v[at] for k, v in notes.items()}, length)
                    yield sample
                else:
                    self.skips.skip(sample)
                    yield NOTHING

    def _noted(self, sample: dict[str, Any], number: int, notes: dict[str, Any], length: float) -> Any:
        """A sample of a mix, after its part's own steps."""
        self.skips.counts.add_part(notes["__source__"], 1, length)
        kept = piped(sample, self.source.pipes(number))
        return NOTHING if not kept else kept[0] | notes if isinstance(kept[0], dict) else kept[0]
