"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
from typing import Any

# The extras that hold several packages. wds-stages is on no index, so pip cannot be asked for an extra by name.
PACKAGES = {
    "audio": "av soundfile soxr",
    "huggingface": "accelerate transformers",
    "hub": "aiohttp fsspec huggingface_hub requests s3fs urllib3",
    "images": "kornia-rs webp",
    "remote": "aiohttp fsspec requests s3fs urllib3",
    "tables": "duckdb pyarrow",
}


def need(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, from the '{extra}' extra of wds-stages ({error}); "
            f"run: pip install {PACKAGES.get(extra, module.partition('.')[0])}"
        ) from error
