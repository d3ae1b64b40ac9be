"""How messages name a shard or a sample, without the secrets that a URL may hold."""

from __future__ import annotations

import functools
import re
from typing import Any

_PASSWORD = re.compile(r"(?<=://)[^/?#\s:]*:[^/?#\s]*@|(?:(?<=http://)|(?<=https://))[^/?#\s]*@")
# A query, with all before it in its URL or path. In the other schemes, such as s3://, "?" is part of a name.
_QUERY = re.compile(r"""((?:https?://|(?<!\S)/)[^\s?'"]*)\?([^\s'"]*)""")
_IN_COMMANDS = re.compile(
    r"""((?:authorization|cookie|[\w-]*(?:token|api-?key)):\s*(?:(?:bearer|basic|token)\W)?"""
    r"""|\s(?:-u|--user|--[\w-]*(?:password|token|bearer))[\s=]['"]?(?=[^\s-])"""
    r"""|\b\w*(?:secret|token|password)\w*=['"]?)[^\s'"]+""",
    re.IGNORECASE,
)
_SIGNING = re.compile(
    r"(?<=[?&])(x-(amz|goog|oss)-[\w-]+|[\w-]*(signature|token|secret|password|credential|access_?key|api_?key)[\w-]*"
    r"|sig|hmac|jwt|auth(_key|orization)?|expires?|exp|policy|key-pair-id|googleaccessid|hdnts|s[etpvr]|spr|sk[tesv]"
    r"""|sk[ot]id)=[^&\s'"]*""",
    re.IGNORECASE,
)
# A secret may go by any name, so a parameter is shown only if its value cannot be one.
_HARMLESS = re.compile(r"[\w-]+=(\d{1,6}|true|false|[\w./%-]+\.(tar(\.\w+)?|tgz))")


def unsigned(url: str) -> str:
    """What stays the same in a URL under a fresh signature or password. It tells shards apart, and is never shown."""
    return _SIGNING.sub("", _PASSWORD.sub("", url))


def without_secrets(text: str) -> str:
    """Any text, such as a library's error, less the passwords and queries of the URLs in it."""

    def harmless(found: re.Match[str]) -> str:
        kept = "&".join(filter(_HARMLESS.fullmatch, _SIGNING.sub("", f"?{found[2]}")[1:].split("&")))
        return f"{found[1]}?{kept}" if kept else found[1]

    return _QUERY.sub(harmless, _PASSWORD.sub("", text))


@functools.lru_cache(1024)
def shown(url: str) -> str:
    """A shard's name in messages, in `__url__` and in seeds.

    >>> shown("https://me:secret@example.org/get?part=7&X-Amz-Signature=secret")
    'https://example.org/get?part=7'
    """
    if url.startswith("pipe:"):
        return _IN_COMMANDS.sub(r"\1...", without_secrets(url))
    if url.startswith(("http://", "https://")):  # a whole URL may hold the spaces and quotes that end one in a text
        path, mark, query = _PASSWORD.sub("", url).partition("?")
        return path + without_secrets("/" + mark + re.sub(r"""[\s'"]""", "+", query))[1:]
    return _PASSWORD.sub("", url)


def sample_name(key: Any, url: Any) -> str:
    """Such as "000123 in train-0004.tar", for messages."""
    return str(key) if url is None else f"{key} in {shown(str(url))}"
