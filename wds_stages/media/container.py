"""Opens encoded media with FFmpeg, which may read nothing else."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from ..core.errors import unreadable
from ..core.extras import need
from ..core.file_slice import Encoded, as_file

_OPTIONS = {
    # Playlists and the like could make FFmpeg open other files and URLs.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf,gif,ivf,nut,mp3,aac,flac,wav,w64,aiff,caf,amr",
    "protocol_whitelist": "none",
}
# With no decoder allowed, FFmpeg does not decode frames to learn what these containers state anyway.
_HEADERS_ONLY = {**_OPTIONS, "codec_whitelist": "none"}
_NAMES = {"audio": "audio file", "video": "video"}
_OLDEST = (17, 1)


@functools.cache
def pyav(extra: str) -> Any:
    """The module `av`, for the "audio" or the "video" extra."""
    av = need("av", extra)
    if _version(av) < _OLDEST:
        least = "{}.{}".format(*_OLDEST)
        raise ImportError(
            f"wds-stages needs av {least} or later, but found {av.__version__}; run: pip install 'av>={least}'"
        )
    return av


def _version(av: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", av.__version__)[:2]))


@contextlib.contextmanager
def open_stream(data: Encoded, kind: str) -> Iterator[Any]:
    """The first stream of a kind, "audio" or "video", or None if there is none. The others are not read."""
    av = pyav(kind)
    stated = data[4:8] == b"ftyp" or data[:4] == b"\x1a\x45\xdf\xa3"
    # Tags need not be UTF-8. PyAV takes such tags by itself from version 19, which has no such argument.
    lenient = {"metadata_errors": "ignore"} if _version(av) < (19,) else {}
    try:
        container = av.open(as_file(data), "r", container_options=_HEADERS_ONLY if stated else _OPTIONS, **lenient)
    except (av.FFmpegError, OSError):
        raise unreadable(_NAMES[kind], data[:16]) from None
    with container:
        cover_art = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams if s.type == kind and not s.disposition & cover_art), None)
        if not container.streams or (stream is not None and stream.codec_context is None):
            raise unreadable(_NAMES[kind], data[:16])
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        if stream is not None:
            stream.codec_context.thread_count = 1  # loader workers are the parallelism
        yield stream


def packets_of(stream: Any) -> Iterator[Any]:
    """The stream's packets from where the container stands, undecoded."""
    return (packet for packet in stream.container.demux(stream) if packet.size)
