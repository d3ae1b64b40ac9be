"""Pictures, as a kind of media."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from PIL import Image

from ...core.problem import Problem
from ...core.shape import Shape
from ...core.span import Span
from ..arrays import picture_size, shape_of
from ..kind import Kind, Wanted, no_size, starts
from .decode import Picture
from .header import header_of, read_header


class Images(Kind):
    name = "image"
    endings = tuple("jpg jpeg jpe jfif png webp gif bmp tif tiff avif heic heif ppm pgm pbm jp2".split())  # noqa: SIM905
    magic = starts(
        rb"\xff\xd8\xff",
        rb"\x89PNG",
        rb"GIF8[79]a",
        rb"RIFF....WEBP",
        rb"II\*\0|MM\0\*",
        rb"BM....\0\0\0\0",
        rb"....ftyp(avi[fs]|heic|mif1)",
    )
    measures = ("picture", "any")
    revised = MappingProxyType({"png": 1, "gif": 1, "webp": 1})

    def holds(self, value: Any) -> bool:
        return isinstance(value, Image.Image)

    def size(self, name: Any, value: Any, wanted: Wanted) -> Shape:
        if wanted.measures == "length":
            raise Problem(f"has image in {name!r}, which has no length; use other buckets, or correct size=")
        if shape_of(value) is not None:
            return picture_size(value)
        if isinstance(value, Image.Image):
            return Shape(*header_of(value).shown)
        if isinstance(value, (bytes, Span)):
            return Shape(*read_header(value).shown)
        raise no_size(name)

    def metadata(self, size: Shape) -> dict[str, float]:
        return {"height": size.height, "width": size.width}

    def decode(self, data: bytes) -> Any:
        return Picture(data).source()
