"""An image's size and orientation, without decoding it.

JPEG, PNG and WebP are parsed here: Pillow takes ten times as long for a JPEG, and decodes a whole PNG to
find its EXIF. Pillow reads the other formats' headers.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from PIL import Image

from ...core.problem import NOT_THE_SAMPLE, unreadable
from ...core.span import Encoded, as_file

_ORIENTATION = 0x0112
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LONE_MARKERS = frozenset({0x00, 0x01, *range(0xD0, 0xD9)})
_PNG = b"\x89PNG\r\n\x1a\n"


class ImageHeader(NamedTuple):
    """The size as stored, and the EXIF orientation (1 to 8) that turns it into the size as shown."""

    height: int
    width: int
    orientation: int = 1
    plain_jpeg: bool = False  # 8-bit grey or colour, which the fast decoder takes

    @property
    def shown(self) -> tuple[int, int]:
        """(height, width) as a viewer shows the image."""
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def read_header(data: Encoded) -> ImageHeader:
    head = data[:16]
    try:
        if head[:3] == b"\xff\xd8\xff":
            header = _jpeg(data)
        elif head[:8] == _PNG and head[12:16] == b"IHDR":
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
    exif = image.info.get("exif")
    return ImageHeader(image.height, image.width, exif_orientation(exif) if isinstance(exif, bytes) else 1)


def open_image(data: Encoded) -> Image.Image:
    """`Image.open`, less its own pixel limit (ours applies) and the formats that run another program."""
    head = data[:16]
    for register in (Image.preinit, Image.init):
        register()
        for name in Image.ID:
            factory, accepts = Image.OPEN[name]
            try:
                if name != "EPS" and accepts is not None and accepts(head) is True:
                    return factory(as_file(data), "")
            except NOT_THE_SAMPLE:
                raise
            except Exception:  # Pillow's plugins raise many kinds on damaged files
                continue
    raise unreadable("image", head)


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block. Viewers show an image with damaged EXIF as it is stored."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif[:2] == b"II" else ">"
    try:
        (table,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, table)
        for entry in range(table + 2, table + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + {1: "B", 4: "I", 9: "I"}.get(kind, "H"), exif, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def _jpeg(data: Encoded) -> ImageHeader | None:
    at, orientation, frame = 2, None, None
    while True:
        fill, marker, size = struct.unpack(">BBH", data[at : at + 4])
        if fill != 0xFF or marker == 0xFF or marker in _LONE_MARKERS:
            at += 1  # decoders pass over stray bytes between segments
            continue
        if marker in (0xDA, 0xD9):
            return frame and frame._replace(orientation=orientation or 1)
        if marker in _FRAME_MARKERS and frame is None:
            bits, height, width, channels = struct.unpack(">BHHB", data[at + 4 : at + 10])
            frame = ImageHeader(height, width, 1, marker <= 0xC2 and bits == 8 and channels in (1, 3))
        elif marker == 0xE1 and orientation is None and data[at + 4 : at + 10] == b"Exif\0\0":
            orientation = exif_orientation(data[at + 10 : at + 2 + size])
        at += 2 + size


def _png(data: Encoded) -> ImageHeader:
    width, height = struct.unpack(">II", data[16:24])
    at = 8
    while at + 8 <= len(data):
        size, kind = struct.unpack(">I4s", data[at : at + 8])
        if kind == b"eXIf":
            return ImageHeader(height, width, exif_orientation(data[at + 8 : at + 8 + size]))
        if kind == b"IEND":
            break
        at += size + 12
    return ImageHeader(height, width)


def _webp(data: Encoded) -> ImageHeader | None:
    kind, body = data[12:16], data[20:30]
    if kind == b"VP8 ":
        width, height = struct.unpack("<HH", body[6:10])
        return ImageHeader(height & 0x3FFF, width & 0x3FFF)
    if kind == b"VP8L":
        (bits,) = struct.unpack("<I", body[1:5])
        return ImageHeader((bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1)
    if kind != b"VP8X" or len(body) < 10:
        return None
    width, height = (int.from_bytes(body[i : i + 3], "little") + 1 for i in (4, 7))
    at = 12
    while body[0] & 0x08 and at + 8 <= len(data):
        kind, size = struct.unpack("<4sI", data[at : at + 8])
        if kind == b"EXIF":
            return ImageHeader(height, width, exif_orientation(data[at + 8 : at + 8 + size]))
        at += 8 + size + size % 2
    return ImageHeader(height, width)
