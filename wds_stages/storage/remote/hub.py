"""The Hugging Face Hub, whose files are read from their download addresses, with no listing."""

from __future__ import annotations

import contextlib
import threading
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import requests
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from .http import Http
from .transport import LockedOut, Status


class _Resolved(NamedTuple):
    version: str
    request: requests.PreparedRequest  # the last of the redirects
    pinned: bool  # whether it names the blob itself, in a store with ETags of its own


class Hub(Http):
    def __init__(self, system: Any) -> None:
        super().__init__({"headers": build_hf_headers(token=system.token)})
        self._system = system
        self._resolved: dict[str, _Resolved] = {}
        self._resolving: dict[str, threading.Lock] = {}

    def status(self, url: str) -> Status:
        status = super().status(url)
        # A mirror may send no ids, which are then in the folder's listing.
        return status if status.version else status._replace(version=self._system.info(url).get("blob_id", ""))

    def forget(self) -> None:
        super().forget()
        self._system.invalidate_cache()

    def _get(self, url: str, version: str, **headers: str) -> requests.Response:
        """The Hub rations its `/resolve/` requests. The address that one leads to serves any range until it expires."""
        if (known := self._resolved.get(url)) and version and version == known.version:
            with contextlib.suppress(PermissionError, FileNotFoundError, LockedOut):  # it has expired
                return self._send(partial(_again, known.request, headers), "" if known.pinned else version)
        with self._resolving.setdefault(url, threading.Lock()):
            if not version or self._resolved.get(url) is known:
                answer = super()._get(url, version, **headers)
                pinned = any("X-Linked-Etag" in each.headers for each in answer.history)
                self._resolved[url] = _Resolved(self._version(answer) or version, answer.request, pinned)
                return answer
        return self._get(url, version, **headers)  # another thread has just resolved it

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


def _again(request: requests.PreparedRequest, headers: dict[str, str]) -> requests.PreparedRequest:
    """For another range. The redirect has already taken our token off a request to another server."""
    request = request.copy()
    request.headers.pop("Range", None)
    request.headers.update(headers)
    return request
