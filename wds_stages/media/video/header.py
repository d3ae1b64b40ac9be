"""A video's size and frame count, from its container."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

from ...core.extras import need
from ...core.problem import unreadable
from ...core.shape import Shape
from ...core.span import Encoded, as_file

_OPTIONS = {
    # Playlists and the like could make FFmpeg open other files and URLs.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf,gif,ivf,nut",
    "protocol_whitelist": "none",
}
# With no decoder allowed, FFmpeg does not decode frames to learn what these containers state anyway.
_HEADERS_ONLY = {**_OPTIONS, "codec_whitelist": "none"}


@contextlib.contextmanager
def open_video(data: Encoded) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    av = need("av", "video")
    stated = data[4:8] == b"ftyp" or data[:4] == b"\x1a\x45\xdf\xa3"
    # Tags need not be UTF-8. PyAV takes such tags by itself from version 19, which has no such argument.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(as_file(data), "r", container_options=_HEADERS_ONLY if stated else _OPTIONS, **lenient)
    except (av.FFmpegError, OSError):
        raise unreadable("video", data[:16]) from None
    with container:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise unreadable("video", data[:16])
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1  # loader workers are the parallelism
        yield container, stream


def shown_packets(container: Any, stream: Any) -> list[Any]:
    """The stream's packets, undecoded, less those that the container's edit list hides."""
    return [packet for packet in container.demux(stream) if packet.size and not packet.is_discard]


def shown_size(stream: Any, height: int, width: int, turned: bool) -> tuple[int, int]:
    """(height, width) with the shape of the pixels and a quarter turn applied."""
    width = max(1, round(width * (stream.sample_aspect_ratio or 1)))
    return (width, height) if turned else (height, width)


def video_shape(data: Encoded) -> Shape:
    with open_video(data) as (container, stream):
        height, width, turned = stream.codec_context.height, stream.codec_context.width, _mp4_turned(data)
        if turned is not None and stream.frames and height:
            entries = getattr(stream, "index_entries", None)
            frames = sum(not entry.is_discard for entry in entries) if entries else stream.frames
        else:
            # Other containers give no count, and PyAV shows their rotation only on a frame.
            packets = shown_packets(container, stream)
            first = next((f for packet in [*packets, None] for f in stream.codec_context.decode(packet)), None)
            if first is None:
                raise unreadable("video", data[:16])
            height, width = first.height, first.width
            turned, frames = first.rotation % 180 == 90, len(packets)
        return Shape(*shown_size(stream, height, width, turned), frames)


def _boxes(data: Encoded, start: int, stop: int, wanted: bytes) -> Iterator[tuple[int, int]]:
    while start + 16 <= stop:
        size, kind, large = struct.unpack(">I4sQ", data[start : start + 16])
        header, size = (16, large) if size == 1 else (8, size or stop - start)
        if size < header:
            return
        if kind == wanted:
            yield start + header, min(stop, start + size)
        start += size


def _mp4_turned(data: Encoded) -> bool | None:
    """Whether the first track with a picture is shown a quarter turned; None if this is no MP4."""
    for movie in _boxes(data, 0, len(data) if data[4:8] == b"ftyp" else 0, b"moov"):
        for track in _boxes(data, *movie, b"trak"):
            for start, stop in _boxes(data, *track, b"tkhd"):
                if stop - start >= 84:
                    along, across, *_, width, _ = struct.unpack(">11i", data[stop - 44 : stop])
                    if width:
                        return bool(across and not along)
    return None
