"""Sound that FFmpeg reads: AAC, the tracks of MP4 and WebM, and files whose header gives no true length."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.errors import Problem, unreadable
from ...core.file_slice import Encoded
from ...core.shape import Array
from ..container import open_stream, packets_of, pyav
from ..mp4 import Index
from .recording import RUN_SECONDS, WARM_UP_SECONDS, Recording, check_decoded, cut_short, runs

# The codecs whose packets each give their own samples at once, and a decoder that does so. FFmpeg's own for Opus
# holds some back.
_DECODERS = {"aac": "aac", "mp3": "mp3float", "opus": "libopus", "flac": "flac", "alac": "alac", "ac3": "ac3"}
# So many packets at each end may be trimmed, beside those that are dropped whole.
_ENDS = 4
_TAG = re.compile(rb"ID3[\2-\4]|TAG")


class Track(Recording):
    """Where all packets last equally long, only the ends are decoded to count the samples, and a read starts near
    its part. Any other track is decoded whole."""

    def __init__(self, data: Encoded, in_runs: bool = True) -> None:
        self._av, self._head, self._in_runs = pyav("audio"), data[:16], in_runs
        self._file = contextlib.ExitStack()  # it stays open for as long as this object lives
        if (stream := self._file.enter_context(open_stream(data, "audio"))) is None:
            raise Problem("has a video with no sound; remove it")
        self._codec, self.origin = stream.codec_context, float((stream.start_time or 0) * stream.time_base)
        self._whole: Array | None = None
        if not (self._list_packets(stream, len(data)) and self._count_by_packets()):
            self._whole = self._joined(self._frames(self._codec, 0, self._total, flush=True))
            self.count = len(self._whole)

    def _list_packets(self, stream: Any, size: int) -> bool:
        """Whether those between the ends last equally long. Of an MP4 where they do, only the first ones are read."""
        packets, self._held = packets_of(stream), []
        for packet in packets:
            self._held.append(packet)
            if not packet.is_discard:
                break
        self._opening = len(self._held) - 1 + 4 * _ENDS
        self._held += itertools.islice(packets, 4 * _ENDS)
        self._index = index = Index.of(stream, size)
        if index is not None:
            self._total = next((at + 1 for at in reversed(range(len(index))) if not index.entries[at].is_discard), 0)
            between = self._total - _ENDS - self._opening
            if between > 0 and index.has_times(self._opening - 1, np.arange(between + 2) * self._held[-2].duration):
                return True
        self._held, self._index = [*self._held, *packets], None
        while self._held and self._held[-1].is_discard:
            self._held.pop()
        self._total = len(self._held)
        between_ends = self._held[self._opening - 1 : -_ENDS]
        return len(between_ends) > 1 and len({packet.duration for packet in between_ends}) == 1

    def _packets(self, first: int, last: int) -> list[Any]:
        rest = max(first, len(self._held))
        return self._held[first:last] + (self._index.read(rest, last) if self._index and rest < last else [])

    def _count_by_packets(self) -> bool:
        if self._codec.codec.canonical_name not in _DECODERS:
            return False
        frames = list(self._frames(self._decoder(), 0, self._opening))
        if len(frames) < 2 or frames[-1].samples != frames[-2].samples:
            return False
        self.rate, self._size = frames[-1].sample_rate, frames[-1].samples
        self._opening_samples = sum(frame.samples for frame in frames)
        closing = self._total - _ENDS
        self.count = self._before(closing) + sum(f.samples for f in self._run(closing, self._total, 2 * _ENDS))
        return True

    def _before(self, packet: int) -> int:
        """The samples that come before a packet, which is the first or lies after the opening ones."""
        return packet and self._opening_samples + (packet - self._opening) * self._size

    def read(self, start: int, stop: int) -> Array:
        if self._whole is not None:
            return self._whole if stop - start == self.count else self._whole[start:stop].copy()
        check_decoded((stop - start) * self._codec.channels)
        touched, total, rate = self._runs(start, stop), self._total, self.rate
        last = touched[-1][1]
        samples = self._joined(frame for each in touched for frame in self._run(*each, self._warm_up))
        skipped = self._before(touched[0][0])
        reached = skipped + len(samples)
        as_counted = reached == self._before(last) if last <= total - _ENDS else reached >= stop
        if self.rate != rate or not as_counted or (last == total and reached != self.count):
            raise cut_short(self.count / rate)
        return samples if len(samples) == stop - start else samples[start - skipped : stop - skipped].copy()

    def byte_range(self, start: int, stop: int) -> range | None:
        if self._index is None or self._whole is not None:
            return None
        touched = self._runs(start, stop)
        return self._index.byte_range(max(0, touched[0][0] - self._warm_up), touched[-1][1])

    @property
    def _warm_up(self) -> int:
        return int(max(_ENDS, WARM_UP_SECONDS * self.rate // self._size))

    def _runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The packets that each decoder is given for a part."""
        # The packets that hold the part's first and last samples
        first, last = (self._opening + (at - self._opening_samples) // self._size for at in (start, stop - 1))
        last = self._total if stop == self.count else min(self._total, max(self._opening, last + 1))
        first = min(max(0, first), last - 1)
        if not self._in_runs:
            return [(0 if first < self._opening else min(first, self._total - _ENDS), last)]
        return list(runs(first, last, self._total, max(2 * self._opening, RUN_SECONDS * self.rate // self._size)))

    def _decoder(self) -> Any:
        name = _DECODERS[self._codec.codec.canonical_name]
        decoder = self._av.CodecContext.create(name, "r")
        decoder.extradata, decoder.sample_rate = self._codec.extradata, self._codec.sample_rate
        decoder.layout, decoder.thread_count = self._codec.layout, 1
        decoder.options = {"request_sample_fmt": "flt"} if name == "libopus" else {}
        return decoder

    def _run(self, first: int, last: int, warm_up: int) -> Iterator[Any]:
        decoder = self._decoder()
        for packet in self._packets(max(0, first - warm_up), first):
            self._try(decoder, packet)
        return self._frames(decoder, first, last)

    def _try(self, decoder: Any, packet: Any) -> list[Any] | None:
        try:
            return list(decoder.decode(packet))
        except self._av.FFmpegError:
            return None

    def _frames(self, decoder: Any, first: int, last: int, *, flush: bool = False) -> Iterator[Any]:
        for at, packet in enumerate(self._packets(first, last), first):
            frames = self._try(decoder, packet)
            if frames is None and at < self._total - 1:  # the last is often cut off, or is a tag
                frames = [self._silence(decoder, packet)]
            yield from frames or ()
        if flush:
            yield from self._try(decoder, None) or ()

    def _silence(self, decoder: Any, packet: Any) -> Any:
        """Where MP3s were joined, a tag spoils the frame after it, and players go on. Anything else is damage."""
        if decoder.codec.canonical_name != "mp3" or not decoder.sample_rate or not _TAG.search(bytes(packet)):
            raise unreadable("audio file", self._head)
        zeros = np.zeros((decoder.channels, 1152 if decoder.sample_rate >= 32000 else 576), np.float32)
        frame = self._av.AudioFrame.from_ndarray(zeros, "fltp", decoder.layout)
        frame.sample_rate = decoder.sample_rate
        return frame

    def _joined(self, frames: Iterator[Any]) -> Array:
        queue = self._av.AudioFifo()
        for number, frame in enumerate(frames):
            frame.pts = None
            try:
                queue.write(frame)
            except ValueError:
                raise Problem("has audio whose rate or channels change on the way; encode it again") from None
            if not number % 256:
                check_decoded(queue.samples * frame.layout.nb_channels)
        if (frame := queue.read()) is None:
            raise unreadable("audio file", self._head)
        self.rate = frame.sample_rate
        array: Array = frame.to_ndarray()
        array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
        if array.dtype.kind == "f":
            return array.astype(np.float32, copy=False)
        half = np.float32(2 ** (8 * array.itemsize - 1))
        return (array.astype(np.float32) - (half if array.dtype.kind == "u" else 0)) / half
