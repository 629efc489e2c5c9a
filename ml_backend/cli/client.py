"""A client of bfal's API. It uses the standard library alone, so that commands start quickly."""

import http.client
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode, urlsplit

from ml_backend.errors import BfalError

CONNECT_TIMEOUT_SECONDS = 3
# After a restart, a read waits for the log to be replayed.
READ_TIMEOUT_SECONDS = 600
CHUNK_BYTES = 2**16


class ApiError(BfalError):
    """A request failed. `status` is the HTTP status, or None without a complete response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ApiClient:
    """A client of the bfal at `url`. Paths are relative to /api/, and `title` is for display."""

    def __init__(self, url: str, token: str, title: str = "") -> None:
        self.url = url.rstrip("/")
        self.token = token.strip()
        self.title = title or url
        self._url_parts = urlsplit(self.url)
        if self._url_parts.scheme not in ("http", "https") or not self._url_parts.hostname:
            raise BfalError(f"bfal's URL must start with http:// or https://, not {url!r}")

    def get(self, path: str, **params: object) -> Any:
        """GET `path` with the query `params`, and return the parsed JSON."""
        return self._request_json("GET", path, params, None)

    def post(self, path: str, body: Mapping[str, object]) -> Any:
        """POST `body` to `path`, and return the parsed JSON."""
        return self._request_json("POST", path, {}, json.dumps(body))

    def iter_bytes(self, path: str, **params: object) -> Iterator[bytes]:
        """GET `path` with the query `params`, and yield the body in chunks."""
        with self.open_response("GET", path, params) as response:
            # Unlike readline(), this raises if the response is truncated.
            while chunk := response.read(CHUNK_BYTES):
                yield chunk

    def _request_json(
        self, method: str, path: str, params: Mapping[str, object], body: str | None
    ) -> Any:
        with self.open_response(method, path, params, body) as response:
            return self._parse_json(response)

    @contextmanager
    def open_response(
        self, method: str, path: str, params: Mapping[str, object], body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request with the JSON `body`. A failure to read the response raises ApiError."""
        is_https = self._url_parts.scheme == "https"
        connection_class = http.client.HTTPSConnection if is_https else http.client.HTTPConnection
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        target = f"{self._url_parts.path}/api/{path}?{urlencode(params, doseq=True)}"
        try:
            connection = connection_class(self._url_parts.netloc, timeout=CONNECT_TIMEOUT_SECONDS)
            try:
                connection.connect()
                connection.sock.settimeout(
                    READ_TIMEOUT_SECONDS if "/" in path else CONNECT_TIMEOUT_SECONDS
                )
                connection.request(method, target, body, headers)
                response = connection.getresponse()
                if response.status >= 300:
                    raise ApiError(str(self._parse_json(response, "detail")), response.status)
                yield response
            finally:
                connection.close()
        except (OSError, EOFError, UnicodeError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise ApiError(f"no complete response from bfal at {self.url} ({reason})") from None

    def _parse_json(self, response: http.client.HTTPResponse, key: str | None = None) -> Any:
        try:
            parsed = json.load(response)
            return parsed[key] if key else parsed
        except ValueError, LookupError, TypeError:
            raise ApiError(
                f"{self.url} returned HTTP {response.status} without bfal's JSON; check --url"
            ) from None
