"""Reads text files as people save them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names."""
    return next((name for mark, name in _MARKS if head.startswith(mark)), None)


def decode_text(data: bytes, path: Path, fallback: str | None = None) -> str:
    """The text, with no byte-order mark and with "\\n" line ends. `fallback` is for what is not Unicode."""
    encodings = [marked] if (marked := marked_encoding(data)) else []
    # UTF-16 with no mark is full of low bytes, which other text hardly has.
    if not encodings and b"\0" in data and 4 * len(re.findall(rb"[\0-\x08]", data)) >= len(data):
        encodings = ["utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", fallback or "utf-8"]:
        try:
            return re.sub(r"\r*\n|\r", "\n", data.decode(encoding)).lstrip("\ufeff")
        except UnicodeDecodeError as error:
            place = error.start
    raise ValueError(
        f"{path} is not UTF-8 or UTF-16 text (at byte {place}); save it as UTF-8, or name its encoding, "
        "as in --encoding cp1252"
    )
