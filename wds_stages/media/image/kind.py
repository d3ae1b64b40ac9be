"""Pictures, as a kind of media."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from PIL import Image

from ...core.errors import Problem
from ...core.file_slice import FileSlice
from ...core.shape import Shape
from ..arrays import picture_size, shape_of
from ..kind import Kind, Wanted, no_size, starts
from ..video.stills import Animation
from .decode import Picture
from .header import header_of, read_header


class Images(Kind):
    name = "image"
    # Pillow's other endings, less those that more often name something else, such as "rgb", "im" and "pcd".
    rare = (
        *("apng", "avifs", "blp", "dcx", "dds", "dib", "fits", "icns", "ico", "j2c", "j2k", "jpc", "jpf", "jpx", "jxl"),
        *("mpo", "msp", "pcx", "pfm", "pnm", "psd", "qoi", "ras", "sgi", "tga", "xbm", "xpm"),
    )
    endings = (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic", "heif"),
        *("ppm", "pgm", "pbm", "jp2", *rare),
    )
    magic = starts(
        rb"\xff\xd8\xff",
        rb"\x89PNG",
        rb"GIF8[79]a",
        rb"RIFF....WEBP",
        rb"II\*\0|MM\0\*",
        rb"BM....\0\0\0\0",
        rb"....ftyp(avi[fs]|heic|mif1)",
        rb"II\+\0|MM\0\+|\0\0\0\x0cjP  |\xff\x4f\xff\x51|qoif\0|8BPS\0|DDS \x7c",
        rb"\x01\xda[\0\1][\1\2]|\x59\xa6\x6a\x95|Image type: |P[1-6]\n[\d#]",
    )
    measures = ("picture", "any")
    revised = MappingProxyType(dict.fromkeys(("png", "gif", "webp", *rare), 1))

    def holds(self, value: Any) -> bool:
        return isinstance(value, Image.Image)

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if wanted.measures == "length":
            raise Problem(f"has image in {name!r}, which has no length; use other buckets, or correct size=")
        if shape_of(value) is not None:
            return picture_size(value)
        if not isinstance(value, (bytes, FileSlice, Image.Image)):
            raise no_size(name)
        header = header_of(value) if isinstance(value, Image.Image) else read_header(value)
        animation = None if header.plain else Animation.of(value)
        return Shape(*header.shown) if animation is None else animation.shape(wanted.fps)

    def metadata(self, size: Shape) -> dict[str, float]:
        return {"height": size.height, "width": size.width}

    def decode(self, data: bytes) -> Any:
        return Picture(data).source()
