"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
import re
from typing import Any

# The extras that hold several packages. wds-stages is on no index, so pip cannot be asked for an extra by name.
PACKAGES = {
    "audio": "av soundfile soxr miniaudio",
    "huggingface": "accelerate transformers",
    "hub": "aiohttp fsspec huggingface_hub requests s3fs urllib3",
    "images": "kornia-rs webp",
    "remote": "aiohttp fsspec requests s3fs urllib3",
    "tables": "duckdb pyarrow",
}


def need(module: str, extra: str, at_least: str | None = None) -> Any:
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, from the '{extra}' extra of wds-stages ({error}); "
            f"run: pip install {PACKAGES.get(extra, module.partition('.')[0])}"
        ) from error
    if at_least and _release(found.__version__) < _release(at_least):
        raise ImportError(
            f"this needs {module} {at_least} or later, but {found.__version__} is installed; "
            f"run: pip install '{module}>={at_least}'"
        )
    return found


def _release(version: str) -> list[int]:
    """The first three numbers.

    >>> _release("5.3.0.dev0") > _release("4.56.2")
    True
    """
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
