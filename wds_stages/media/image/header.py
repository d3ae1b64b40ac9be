"""An image's size and orientation, without decoding it.

JPEG, PNG and WebP are parsed here: Pillow takes ten times as long for a JPEG, and decodes a whole PNG to
find its EXIF. Pillow reads the other formats' headers.
"""

from __future__ import annotations

import contextlib
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from PIL import Image

from ...core.errors import NOT_THE_SAMPLE, unreadable
from ...core.file_slice import Encoded, as_file
from ...core.limits import limit

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_NO_SEGMENT = frozenset({0x00, 0x01, *range(0xD0, 0xD9), 0xFF})
_JPEG_HEAD = 2048
# Pillow hands these to another program, or what they wrap to any of its readers.
_UNSAFE = ("EPS", "IPTC")
SAME_RATIO, SAME_SIZE = 1, 2


class ImageHeader(NamedTuple):
    """The size as stored, and the EXIF orientation (1 to 8) that turns it into the size as shown."""

    height: int
    width: int
    orientation: int = 1
    plain: str = ""  # "jpeg", "png" or "webp" for one image of 8 bits, which a fast decoder takes

    @property
    def shown(self) -> tuple[int, int]:
        """(height, width) as a viewer shows the image."""
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def likeness(size: tuple[int, ...], other: tuple[int, ...]) -> int:
    """SAME_SIZE, SAME_RATIO or 0. A copy at another scale may have had each side rounded."""
    if size == other:
        return SAME_SIZE
    return SAME_RATIO * (abs(size[0] * other[1] - size[1] * other[0]) < max(sum(size), sum(other)))


def read_header(data: Encoded) -> ImageHeader:
    head = data[:16]
    try:
        if head[:3] == b"\xff\xd8\xff":
            header = _jpeg(data)
        elif head[:8] == PNG_MAGIC and head[12:16] == b"IHDR":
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
    if head[:8] == PNG_MAGIC and isinstance(data, bytes):
        data = without_notes(data)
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
    head = data if isinstance(data, bytes) else data[:_JPEG_HEAD]  # slicing a FileSlice takes longer than all the rest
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
    plain, metadata = bits == 8 and colour in PNG_MODES, {}
    for kind, start, stop in chunks(data):
        if kind == b"eXIf":
            metadata["exif"] = data[start:stop]
        elif kind in PNG_TEXTS:
            metadata = orientation_text(data, kind, start, stop) | metadata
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


_TAG = 0x0112
_XMP = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")
# The text chunks of a PNG that may hold it, in order of preference. ImageMagick and exiftool write the raw ones.
PNG_KEYWORDS = ("exif", "Raw profile type exif", "Raw profile type APP1", "XML:com.adobe.xmp")


def exif_orientation(exif: bytes) -> int | None:
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif[:2] == b"II" else ">"
    with contextlib.suppress(struct.error):
        (table,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, table)
        for entry in range(table + 2, table + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _TAG:
                (value,) = struct.unpack_from(order + {1: "B", 4: "I", 9: "I"}.get(kind, "H"), exif, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    return None


def orientation_in(metadata: Mapping[Any, Any]) -> int:
    """From a PNG's texts by keyword, or a PIL image's `info`, which has the same keys."""
    for keyword in PNG_KEYWORDS:
        text = metadata.get(keyword)
        if isinstance(text, (bytes, str)):
            text = text.encode("latin-1", "replace") if isinstance(text, str) else text
            if found := _stated(keyword, text):
                return found
    return 1


def _stated(keyword: str, text: bytes) -> int | None:
    if keyword.startswith("XML"):
        return int(found[1]) if (found := _XMP.search(text)) else None
    if keyword.startswith("Raw"):  # an empty line, a name, a length, and then the bytes in hexadecimal
        try:
            text = bytes.fromhex(text.split(b"\n", 3)[-1].decode())
        except ValueError:
            return None
    return exif_orientation(text)


PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
# The colour types that the fast decoder takes, by its names for them.
PNG_MODES = {2: "rgb", 6: "rgba"}
PNG_TEXTS = frozenset({b"tEXt", b"zTXt", b"iTXt"})
_LONGEST_KEYWORD = 79


def chunks(data: Encoded) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and where its body starts and stops. A length and the type precede it; a checksum follows."""
    at, end = len(PNG_MAGIC), len(data)
    while at + 8 <= end:
        size, kind = struct.unpack(">I4s", data[at : at + 8])
        yield kind, at + 8, at + 8 + size
        if kind == b"IEND":
            return
        at += size + 12


def orientation_text(data: Encoded, kind: bytes, start: int, stop: int) -> dict[str, bytes]:
    """A text chunk by its keyword, if that is one that may give the orientation. No other text is read."""
    keyword = data[start : min(stop, start + _LONGEST_KEYWORD + 1)].partition(b"\0")[0].decode("latin-1")
    if keyword not in PNG_KEYWORDS:
        return {}
    text, packed = data[start + len(keyword) + 1 : stop], kind == b"zTXt"
    if kind == b"iTXt":  # a flag, a method, a language and a translated keyword come first
        text, packed = text[2:].split(b"\0", 2)[-1], text[:1] == b"\1"
    elif packed:
        text = text[1:]
    try:
        return {keyword: zlib.decompressobj().decompress(text, limit("header_bytes")) if packed else text}
    except zlib.error:
        return {}


def without_notes(data: bytes) -> bytes:
    """The file less its texts and colour profile, which Pillow refuses above 1 MB and does not apply.

    Image generators store a whole workflow as text.
    """
    kept, at = [], 0
    for kind, start, stop in chunks(data):
        if kind in PNG_TEXTS or kind == b"iCCP":
            kept.append(data[at : start - 8])
            at = stop + 4
    return b"".join([*kept, data[at:]]) if kept else data
