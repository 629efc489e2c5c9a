"""An authenticated, thread-safe connection to Label Studio through label-studio-sdk.

Only HTTP 429 and an expired access token are retried. A POST that timed out may have taken effect,
and only the caller can tell.
"""

import json
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import httpx

from ml_backend.errors import BfalError
from ml_backend.http_config import create_ssl_context, describe_error, get_proxy

if TYPE_CHECKING:
    from label_studio_sdk.base_client import LabelStudioBase as Sdk

CONNECT_TIMEOUT_SECONDS = 5
READ_TIMEOUT_SECONDS = 120
# How long one request is retried while the server responds with HTTP 429.
RATE_LIMIT_TIMEOUT_SECONDS = 30.0
INITIAL_RETRY_DELAY_SECONDS = 0.5
# Label Studio accepts an access token for 300 s, and a worker process needs some of that time.
ACCESS_TOKEN_MAX_AGE_SECONDS = 240
MAX_ERROR_DETAIL_LENGTH = 400
_URL_PATTERN = re.compile(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^?#\s]*)?", re.IGNORECASE)

# httpx would log every poll.
logging.getLogger("httpx").setLevel(logging.WARNING)


class StudioError(BfalError):
    """A request failed. `status` is the HTTP status code, or None if there was no response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class StudioSession:
    """A session with the Label Studio at `url`, which may have a sub-path.

    `token` is a personal access token or a legacy token.
    """

    def __init__(self, url: str, token: str) -> None:
        if not _URL_PATTERN.fullmatch(url.strip()):
            raise BfalError(f"Label Studio's URL must look like http://host:8080, got {url!r}")
        self.url = url.strip().rstrip("/")
        self._token = token.strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise BfalError("Label Studio's token must be non-empty printable ASCII: copy it again")
        self._http = _HttpClient(self.url)
        self._sdk: Sdk | None = None
        self._sdk_created_at = 0.0
        self._lock = threading.Lock()

    def call_sdk[T](self, request: Callable[[Sdk], T]) -> T:
        """Return `request(sdk)` for an authenticated SDK client. Raises StudioError on failure."""
        try:
            return request(self._get_sdk())
        except StudioError as error:
            is_personal_token = self._token.count(".") == 2
            if error.status != 401 or not is_personal_token:
                raise
        # The access token expired early. A rejected request had no effect, so it can be repeated.
        return request(self._get_sdk(renew=True))

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Send a request to `path` with httpx's `options`, and return its JSON body or None."""
        url = f"{self.url}/{path.lstrip('/')}"
        response = self.call_sdk(
            lambda sdk: self._http.request(method, url, headers=_get_auth_headers(sdk), **options)
        )
        return response.json() if response.content else None

    def get(self, path: str, **options: Any) -> Any:
        return self.request("GET", path, **options)

    def post(self, path: str, **options: Any) -> Any:
        return self.request("POST", path, **options)

    def patch(self, path: str, **options: Any) -> Any:
        return self.request("PATCH", path, **options)

    def delete(self, path: str, **options: Any) -> Any:
        return self.request("DELETE", path, **options)

    def get_auth_headers(self) -> dict[str, str]:
        """Return a short-lived Authorization header. Send it to Label Studio's origin only."""
        return self.call_sdk(_get_auth_headers)

    def _get_sdk(self, *, renew: bool = False) -> Sdk:
        """Return the SDK client. A new one requests a new access token on its first call."""
        # The subclass `LabelStudio` adds only conveniences, which take 2 s to import.
        from label_studio_sdk.base_client import LabelStudioBase
        from label_studio_sdk.core.api_error import ApiError

        with self._lock:
            age = time.monotonic() - self._sdk_created_at
            if renew or self._sdk is None or age > ACCESS_TOKEN_MAX_AGE_SECONDS:
                try:
                    self._sdk = LabelStudioBase(
                        base_url=f"{self.url}/",  # without the slash, a sub-path is lost
                        api_key=self._token,
                        httpx_client=self._http,
                        max_retries=0,
                    )
                except ApiError as error:
                    raise _make_token_error(error.body) from None
                self._sdk_created_at = time.monotonic()
            return self._sdk


class _HttpClient(httpx.Client):
    """The SDK's HTTP client. It retries HTTP 429, and raises StudioError for any other failure."""

    def __init__(self, url: str) -> None:
        super().__init__(
            verify=create_ssl_context(),
            proxy=get_proxy(url),
            trust_env=False,
            timeout=httpx.Timeout(READ_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS),
            # A redirect would turn a POST into a GET, whose response would look like success.
            follow_redirects=False,
        )
        self._url = url

    def build_request(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Request:
        # httpx encodes JSON as UTF-8, which fails on the lone surrogates of undecodable names.
        body = options.pop("json", None)
        if body is not None:
            options["content"] = json.dumps(body).encode()
            options["headers"] = httpx.Headers(options.get("headers"))
            options["headers"]["Content-Type"] = "application/json"
        # The SDK passes one number, which would also become the connect timeout.
        timeout = options.get("timeout")
        if isinstance(timeout, int | float):
            connect_timeout = min(timeout, CONNECT_TIMEOUT_SECONDS)
            options["timeout"] = httpx.Timeout(timeout, connect=connect_timeout)
        return super().build_request(method, url, **options)

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        timeout = min(RATE_LIMIT_TIMEOUT_SECONDS, request.extensions["timeout"]["read"])
        deadline = time.monotonic() + timeout
        backoff = INITIAL_RETRY_DELAY_SECONDS
        while True:
            try:
                response = super().send(request, **options)
            except httpx.HTTPError as error:
                raise StudioError(
                    f"no reply from Label Studio at {self._url} ({describe_error(error)})"
                ) from error
            retry_after = response.headers.get("Retry-After", "")
            delay = backoff
            if retry_after.isdecimal():
                delay = max(float(retry_after), INITIAL_RETRY_DELAY_SECONDS)
            if response.status_code != 429 or time.monotonic() + delay > deadline:
                self._raise_for_status(response)
                return response
            time.sleep(delay)
            backoff *= 2

    def _raise_for_status(self, response: httpx.Response) -> None:
        """Raise StudioError unless `response` is a success with a JSON or empty body."""
        status = response.status_code
        route = f"{response.request.method} {response.url.path}"
        if response.is_success and "json" in response.headers.get("Content-Type", ""):
            return
        if response.has_redirect_location:
            location = response.headers["Location"].partition("?")[0]
            message = f"{route} was redirected to {location}: check Label Studio's URL"
            raise StudioError(message, status)
        if status == 429:
            raise StudioError(f"Label Studio limits requests: {route} returned HTTP 429", status)
        try:
            body = response.json() if response.content else None
        except ValueError:
            raise StudioError(
                f"{route} at {self._url} returned HTTP {status} with a non-JSON body: "
                "is that Label Studio's URL, and is it running?",
                status,
            ) from None
        if status == 401:
            raise _make_token_error(body)
        if not response.is_success:
            detail = _format_error_detail(body)
            raise StudioError(f"Label Studio refused {route} ({status}): {detail}", status)


def _get_auth_headers(sdk: Sdk) -> dict[str, str]:
    return {"Authorization": sdk._client_wrapper.get_headers()["Authorization"]}


def _make_token_error(body: object) -> StudioError:
    return StudioError(
        f"Label Studio refused the token ({_format_error_detail(body)}): copy a personal access "
        "token from its Account & Settings page into LABEL_STUDIO_API_KEY",
        401,
    )


def _format_error_detail(body: object) -> str:
    """Return the cause in the JSON body of an error response, on one line."""
    if isinstance(body, dict):
        body = body.get("validation_errors") or body.get("detail") or body
    return " ".join(str(body).split())[:MAX_ERROR_DETAIL_LENGTH]
