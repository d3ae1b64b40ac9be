"""Which sample and field a file in a tar belongs to."""

from __future__ import annotations

from collections.abc import Collection

_LITTER = frozenset({"Thumbs.db", "desktop.ini", "Desktop.ini"})
_NOTES = frozenset({"README", "LICENSE", "LICENCE", "COPYING", "NOTICE"})


def split_name(name: str) -> tuple[str, str] | None:
    """The key (up to the base name's first dot) and the field; None for a file that is no sample's."""
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    if not stem or not field or base in _LITTER:
        return None
    if "__" in name:
        top = name.removeprefix("./").partition("/")[0]
        # A field such as __key__ would overwrite the sample's own.
        if (top[:2] == top[-2:] == "__") or top == "__MACOSX" or field[:2] == field[-2:] == "__":
            return None
    return folder + slash + stem, field.lower()


def is_note(key: str, fields: Collection[str]) -> bool:
    """Whether these files are a README.md or the like, rather than a sample."""
    return key.rpartition("/")[2] in _NOTES and all(f in ("md", "txt", "rst") or f[:2] == "__" for f in fields)


def may_belong(key: str, cut_member: str | None) -> bool:
    """Whether the member at which a shard is cut may be a field of the sample before it."""
    return cut_member is None or (split_name(cut_member) or (key,))[0] == key
