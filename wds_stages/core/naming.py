"""How messages name a shard or a sample."""

from __future__ import annotations

from typing import Any


def shown(url: str) -> str:
    """A URL for messages, without its query, which may hold a signature."""
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def sample_name(key: Any, url: Any) -> str:
    """Such as "000123 in train-0004.tar", for messages."""
    return str(key) if url is None else f"{key} in {shown(str(url))}"
