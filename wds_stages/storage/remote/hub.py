"""The Hugging Face Hub, whose files are read from their download addresses, with no listing."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

import requests
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from .http import Http
from .transport import Status


class Hub(Http):
    def __init__(self, system: Any) -> None:
        super().__init__({"headers": build_hf_headers(token=system.token)})
        self._system = system

    def status(self, url: str) -> Status:
        status = super().status(url)
        # A mirror may send no ids, which are then in the folder's listing.
        return status if status.version else status._replace(version=self._system.info(url).get("blob_id", ""))

    def forget(self) -> None:
        super().forget()
        self._system.invalidate_cache()

    def _version(self, answer: requests.Response) -> str:
        """The blob's id, as in the Hub's own cache: a large file's SHA-256, which the redirect tells, else git's."""
        linked = (each.headers.get("X-Linked-Etag") for each in (*answer.history, answer))
        return (next(filter(None, linked), None) or answer.headers.get("ETag", "")).removeprefix("W/").strip('"')

    def _conditions(self, version: str) -> dict[str, str]:
        return {}  # the store behind the redirect has ETags of its own

    def _request(self, url: str, headers: Any) -> requests.PreparedRequest:
        place, endpoint = self._system.resolve_path(url), self._system.endpoint
        if url.startswith("hf://buckets/"):
            address = f"{endpoint}/buckets/{place.bucket_id}/resolve/{quote(place.path)}"
        else:
            address = hf_hub_url(
                place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=place.revision, endpoint=endpoint
            )
        return super()._request(address, headers)
