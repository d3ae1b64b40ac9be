"""HTTP servers, through requests, which sees to retries, redirects, proxies and quoting."""

from __future__ import annotations

import logging
import os
import re
import ssl
from collections.abc import Callable, Generator, Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
from urllib3.util import Retry

from ...core.limits import limit
from .transport import CONNECTIONS, PIECE_BYTES, GivenUp, LockedOut, Replaced, Status, Transport, Write, pause

_SILENCE_SECONDS = 60
_PASSING = frozenset({408, 425, 429, 499, *range(500, 600)})


class _Patience(Retry):
    def sleep(self, response: Any = None) -> None:
        """Never less than the server asks for, and growing even where that does not."""
        pause(len(self.history), 0 if response is None else max(self.get_retry_after(response) or 0, _reset(response)))


def _reset(response: Any) -> int:
    """The seconds until the quotas that are used up are renewed, from a header such as `RateLimit: "api";r=0;t=55`."""
    quotas = (dict(re.findall(r";\s*(\w+)\s*=\s*(\d+)", q)) for q in response.headers.get("RateLimit", "").split(","))
    return max((int(quota.get("t", 0)) for quota in quotas if quota.get("r") == "0"), default=0)


# urllib3 logs each retry with its URL, signature and all.
logging.getLogger("urllib3.connectionpool").addFilter(
    lambda record: not any(isinstance(argument, _Patience) for argument in record.args or ())
)


class Http(Transport):
    """`options` are those of fsspec's HTTP file system, with its `client_kwargs` merged in."""

    OPTIONS = frozenset(
        {"headers", "auth", "cookies", "params", "proxy", "trust_env", "ssl", "timeout", "encoded", "block_size"}
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._session = session = requests.Session()
        self._adapter = requests.adapters.HTTPAdapter(pool_maxsize=2 * CONNECTIONS)
        session.mount("http://", self._adapter)
        session.mount("https://", self._adapter)
        # Offsets count the stored bytes, so the server must not compress them.
        session.headers.update({**options.get("headers", {}), "Accept-Encoding": "identity"})
        session.cookies.update(options.get("cookies", {}))
        session.trust_env = options.get("trust_env", True)
        if options.get("auth"):
            session.auth = tuple(options["auth"][:2])
        elif "Authorization" in session.headers:
            session.auth = lambda request: request  # or ~/.netrc would replace it
        self._params = options.get("params")
        self._proxies = dict.fromkeys(("http", "https"), str(options["proxy"])) if options.get("proxy") else {}
        self._verify = options.get("ssl") is not False and _authorities()
        timeout = options.get("timeout")
        self._timeout = getattr(timeout, "sock_read", None) or getattr(timeout, "total", timeout) or _SILENCE_SECONDS
        self._settings: dict[tuple[str, str], Mapping[str, Any]] = {}

    def status(self, url: str) -> Status:
        # Not HEAD, which a URL signed for GET refuses, and which does not show whether ranges work.
        with self._get(url, "", Range="bytes=0-0") as answer:
            ranged = answer.status_code == 206 and not _encoded(answer)
            if answer.status_code == 416:
                return Status(0, self._version(answer), False)
            if ranged:
                answer.raw.read()  # so that the connection is kept
            size = answer.headers.get("Content-Range" if ranged else "Content-Length", "").rpartition("/")[2]
            known = size.isdigit() and not _encoded(answer)
            return Status(int(size) if known else None, self._version(answer), ranged and known)

    def read(self, url: str, start: int, stop: int, version: str, write: Write) -> None:
        with self._get(url, version, Range=f"bytes={start}-{stop - 1}") as answer:
            if answer.status_code == 416:
                raise Replaced
            # For a range that is the whole file, a server may answer as if none was asked.
            sent = answer.headers.get("Content-Range", "bytes 0-")
            if not sent.startswith(f"bytes {start}-"):
                raise OSError(f"asked for bytes {start}-{stop - 1} and got {sent}")
            for piece in answer.raw.stream(PIECE_BYTES, decode_content=False):
                write(piece)

    def stream(self, url: str, version: str) -> Generator[bytes, None, None]:
        with self._get(url, version) as answer:
            yield from answer.iter_content(PIECE_BYTES)

    def forget(self) -> None:
        self._settings = {}

    def _settings_for(self, url: str) -> Mapping[str, Any]:
        """Kept for each server, since a search of the environment for proxies costs as much as a request."""
        server, settings = urlsplit(url)[:2], self._settings
        if server not in settings:
            merge = self._session.merge_environment_settings
            settings[server] = merge(url, dict(self._proxies), True, self._verify, None)
        return settings[server]

    def _version(self, answer: requests.Response) -> str:
        return answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")

    def _conditions(self, version: str) -> dict[str, str]:
        """A weak ETag never matches, by RFC 9110; it is only compared with the answer's."""
        if version.endswith(" GMT"):
            return {"If-Unmodified-Since": version}
        return {"If-Match": version} if version.startswith('"') else {}

    def _request(self, url: str, headers: Mapping[str, str]) -> requests.PreparedRequest:
        request = self._session.prepare_request(requests.Request("GET", url, headers, params=self._params))
        if not self._params and (query := urlsplit(url).query):
            # requests turns %7E into ~, and a signature may cover the very characters.
            request.url = f"{str(request.url).partition('?')[0]}?{query}"
        return request

    def _get(self, url: str, version: str, **headers: str) -> requests.Response:
        return self._send(lambda: self._request(url, headers | self._conditions(version)), version)

    def _send(self, prepare: Callable[[], requests.PreparedRequest], version: str) -> requests.Response:
        self._adapter.max_retries = _Patience(
            limit("request_attempts") - 1, status_forcelist=_PASSING, raise_on_status=False
        )
        try:
            request = prepare()
            answer = self._session.send(request, timeout=self._timeout, **self._settings_for(str(request.url)))
        except (requests.exceptions.InvalidURL, requests.TooManyRedirects) as error:
            raise FileNotFoundError(error) from None
        except requests.RequestException as error:
            raise GivenUp(error) from None
        code = answer.status_code
        if code == 412 or (answer.ok and version and self._version(answer) not in ("", version)):
            failure: Exception = Replaced()
        elif answer.ok or code == 416:
            return answer
        else:
            kinds = {
                401: LockedOut,
                407: LockedOut,
                403: PermissionError,
                404: FileNotFoundError,
                410: FileNotFoundError,
            }
            failure = (GivenUp if code in _PASSING else kinds.get(code, PermissionError))(f"{code} {answer.reason}")
        answer.close()
        raise failure


def _encoded(answer: requests.Response) -> bool:
    return answer.headers.get("Content-Encoding", "identity") != "identity"


def _authorities() -> str | bool:
    """The system's certificates, as curl uses, rather than those that come with requests."""
    chosen = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return chosen or ssl.get_default_verify_paths().cafile or True
