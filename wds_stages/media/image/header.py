"""An image's size and orientation, without decoding it.

JPEG, PNG and WebP are parsed here: Pillow takes ten times as long for a JPEG, and decodes a whole PNG to
find its EXIF. Pillow reads the other formats' headers.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from ...core.problem import NOT_THE_SAMPLE, unreadable
from ...core.span import Encoded, as_file
from . import png
from .orientation import exif_orientation, orientation_in

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NO_SEGMENT = frozenset({0x00, 0x01, *range(0xD0, 0xD9), 0xFF})
_JPEG_HEAD = 2048
# Pillow hands these to another program, or what they wrap to any of its readers.
_UNSAFE = ("EPS", "IPTC")


class ImageHeader(NamedTuple):
    """The size as stored, and the EXIF orientation (1 to 8) that turns it into the size as shown."""

    height: int
    width: int
    orientation: int = 1
    plain: str = ""  # "jpeg", "png" or "webp" for one picture of 8 bits, which a fast decoder takes

    @property
    def shown(self) -> tuple[int, int]:
        """(height, width) as a viewer shows the image."""
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def read_header(data: Encoded) -> ImageHeader:
    head = data[:16]
    try:
        if head[:3] == b"\xff\xd8\xff":
            header = _jpeg(data)
        elif head[:8] == png.MAGIC and head[12:16] == b"IHDR":
            header = _png(data)
        elif head[:4] == b"RIFF" and head[8:12] == b"WEBP":
            header = _webp(data)
        else:
            header = header_of(open_image(data))
    except (struct.error, IndexError):
        header = None
    if header is None or not (0 < header.height < 2**31 and 0 < header.width < 2**31):
        raise unreadable("image", head)
    return header


def header_of(image: Image.Image) -> ImageHeader:
    """The same for a PIL image, whose EXIF survives decoding and conversion."""
    return ImageHeader(image.height, image.width, orientation_in(image.info))


def open_image(data: Encoded) -> Image.Image:
    """`Image.open`, less its own pixel limit (ours applies) and the formats that run another program."""
    head = data[:16]
    if head[:8] == png.MAGIC and isinstance(data, bytes):
        data = png.without_notes(data)
    for name in _formats(head):
        try:
            return Image.OPEN[name][0](as_file(data), "")
        except NOT_THE_SAMPLE:
            raise
        except Exception:  # Pillow's plugins raise many kinds on damaged files
            continue
    raise unreadable("image", head)


def _formats(head: bytes) -> Iterator[str]:
    """Pillow's formats that may start so: the common ones, the others, and last those with no magic, as TGA."""
    for register in (Image.preinit, Image.init):
        register()
        for name, (_, accepts) in list(Image.OPEN.items()):
            with contextlib.suppress(struct.error, IndexError):
                # Text in place of True says that Pillow was built without the format.
                if name not in _UNSAFE and accepts is not None and accepts(head) is True:
                    yield name
    yield from (name for name, (_, accepts) in Image.OPEN.items() if name not in _UNSAFE and accepts is None)


def _jpeg(data: Encoded) -> ImageHeader | None:
    at, orientation, frame = 2, None, None
    head = data if isinstance(data, bytes) else data[:_JPEG_HEAD]  # slicing a Span takes longer than all the rest
    while True:
        fill, marker, high, low = head[at : at + 4] if at + 4 <= len(head) else struct.unpack("4B", data[at : at + 4])
        if fill != 0xFF or marker in _NO_SEGMENT:
            at += 1  # decoders pass over stray bytes between segments
            continue
        if marker in _FRAME_MARKERS:
            frame = frame or (marker, *struct.unpack(">BHHB", data[at + 4 : at + 10]))
        elif marker == 0xE1:
            if orientation is None and data[at + 4 : at + 10] == b"Exif\0\0":
                orientation = exif_orientation(data[at + 10 : at + 2 + 256 * high + low]) or 1
        elif marker in (0xDA, 0xD9):
            break
        at += 2 + 256 * high + low
    if frame is None:
        return None
    marker, bits, height, width, channels = frame
    plain = marker <= 0xC2 and bits == 8 and channels in (1, 3)
    return ImageHeader(height, width, orientation or 1, "jpeg" if plain else "")


def _png(data: Encoded) -> ImageHeader:
    width, height, bits, colour = struct.unpack(">IIBB", data[16:26])
    plain, metadata = bits == 8 and colour in png.MODES, {}
    for kind, start, stop in png.chunks(data):
        if kind == b"eXIf":
            metadata["exif"] = data[start:stop]
        elif kind in png.TEXTS:
            metadata = png.orientation_text(data, kind, start, stop) | metadata
        elif kind in (b"tRNS", b"acTL"):  # a transparent colour, or an animation
            plain = False
    return ImageHeader(height, width, orientation_in(metadata), "png" if plain else "")


def _webp(data: Encoded) -> ImageHeader | None:
    kind, body = data[12:16], data[20:30]
    if kind == b"VP8 ":
        width, height = struct.unpack("<HH", body[6:10])
        return ImageHeader(height & 0x3FFF, width & 0x3FFF, 1, "webp")
    if kind == b"VP8L":
        (bits,) = struct.unpack("<I", body[1:5])
        return ImageHeader((bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1, 1, "" if bits >> 28 & 1 else "webp")
    if kind != b"VP8X" or len(body) < 10:
        return None
    width, height = (int.from_bytes(body[i : i + 3], "little") + 1 for i in (4, 7))
    at, plain = 12, "" if body[0] & 0x12 else "webp"  # the flags of transparency and of animation
    while body[0] & 0x08 and at + 8 <= len(data):
        kind, size = struct.unpack("<4sI", data[at : at + 8])
        if kind == b"EXIF":
            return ImageHeader(height, width, exif_orientation(data[at + 8 : at + 8 + size]) or 1, plain)
        at += 8 + size + size % 2
    return ImageHeader(height, width, 1, plain)
