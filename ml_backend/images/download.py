"""Download images within limits on size and time.

Label Studio's token is sent only to its own origin, and link-local addresses are refused.
"""

import ipaddress
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property
from string import punctuation
from tempfile import SpooledTemporaryFile
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from ml_backend.errors import FileTooLargeError, ImageError
from ml_backend.http_config import create_ssl_context, describe_error, get_proxy
from ml_backend.images import urls

MAX_FILE_BYTES = 100_000_000
# Beyond this a download is spooled to disk, so that many stalled ones take little memory.
MAX_BUFFERED_BYTES = 4_000_000
DOWNLOAD_TIMEOUT = 60.0
MAX_REDIRECTS = 5
READ_TIMEOUT = 20.0

# Cloud providers serve credentials on link-local addresses, and two of them on these.
_METADATA_ADDRESSES = {
    ipaddress.ip_address("fd00:ec2::254"),
    ipaddress.ip_address("100.100.100.200"),
}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_TRANSIENT_STATUS_CODES = {401, 408, 424, 425, 429}


@dataclass(frozen=True)
class Download:
    data: bytes
    # Whether a browser on Label Studio's pages may load it from the same URL.
    is_browser_accessible: bool
    # The server's ETag, Last-Modified and Content-Length. Empty if it sends no validator.
    etag: str = ""
    modified_at: float | None = None


class NotModifiedError(Exception):
    """The file's etag equals `known_etag`, so it was not read."""


def resolve_host(host: str) -> list[str]:
    """Return the IP addresses of `host`, without duplicates."""
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in records))


class PinnedAdapter(HTTPAdapter):
    """Connects to the address in the URL, and checks TLS against the name in the Host header."""

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        return create_ssl_context()

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        host, options = super().build_connection_pool_key_attributes(request, verify, cert)
        if host["scheme"] != "https":
            return host, options
        tls_options: dict[str, Any] = {"ssl_context": self._ssl_context}
        if "Host" in request.headers:
            name = urlsplit(f"//{request.headers['Host']}").hostname
            tls_options |= {"server_hostname": name, "assert_hostname": name}
        return host, {**options, **tls_options}


@dataclass(frozen=True)
class Downloader:
    """A thread-safe HTTP client. Tests replace `adapter` and `resolve_host` to stay offline."""

    studio_url: str
    adapter: BaseAdapter
    resolve_host: Callable[[str], list[str]] = resolve_host
    max_bytes: int = MAX_FILE_BYTES
    timeout: float = DOWNLOAD_TIMEOUT

    def get(self, url: str, auth: Mapping[str, str], known_etag: str = "") -> Download:
        """Download `url`, following redirects. `auth` is sent only to Label Studio's origin.

        Raises NotModifiedError if the file's etag is `known_etag`, and ImageError on failure.
        """
        deadline = time.monotonic() + self.timeout
        is_accessible = True
        has_left_studio = False
        try:
            for _ in range(MAX_REDIRECTS + 1):
                if not urls.is_web(url):
                    raise ImageError("the server redirects to something other than http(s)")
                # Check the URL as it will be sent, since parsers disagree on malformed ones.
                request = requests.Request("GET", url).prepare()
                url = str(request.url)
                is_studio = urls.get_origin(url) == urls.get_origin(self.studio_url)
                has_left_studio |= not is_studio
                request.headers["User-Agent"] = "bfal"
                request.headers.update({"Origin": self._page_origin} if has_left_studio else auth)
                with self._send(request, is_studio) as response:
                    is_accessible &= is_studio or self._allows_browsers(url, response)
                    if not response.is_redirect:
                        etag = _get_etag(response)
                        if known_etag and etag == known_etag and response.ok:
                            raise NotModifiedError
                        data = self._read_body(response, deadline)
                        return Download(data, is_accessible, etag, _get_modified_time(response))
                    # Headers are decoded as Latin-1, but servers put raw UTF-8 in this one.
                    location = quote(response.headers["Location"], punctuation, "latin-1")
                    url = urljoin(url, location)
        except ValueError:
            raise ImageError("the URL is not valid") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            # The error's own text may hold a signed URL.
            host = urlsplit(url).hostname
            raise ImageError(
                f"no reply from {host} ({describe_error(error)})", is_transient=True
            ) from None
        raise ImageError(f"the server redirects more than {MAX_REDIRECTS} times")

    @property
    def _page_origin(self) -> str:
        """The origin that a browser sends from Label Studio's pages."""
        return urljoin(self.studio_url, "/").rstrip("/")

    def _allows_browsers(self, url: str, response: requests.Response) -> bool:
        """Return whether CORS and mixed-content rules let Label Studio's pages load `url`."""
        mixed_content = self.studio_url.startswith("https:") and url.startswith("http:")
        allowed = response.headers.get("Access-Control-Allow-Origin") in ("*", self._page_origin)
        return allowed and not mixed_content and urlsplit(url).username is None

    def _send(self, request: requests.PreparedRequest, is_studio: bool) -> requests.Response:
        """Send `request`. Unless it is for Label Studio, check the host's addresses first."""
        parts = urlsplit(str(request.url))
        host = parts.hostname or ""
        proxy = get_proxy(parts.geturl())
        proxies = {parts.scheme: proxy} if proxy else {}
        options: dict[str, Any] = {"stream": True, "timeout": READ_TIMEOUT, "proxies": proxies}
        if is_studio:
            return self.adapter.send(request, **options)
        try:
            addresses = self.resolve_host(host)
        except socket.gaierror:
            if not proxy:
                raise
            addresses = []  # Behind a proxy, only the proxy may be able to resolve names.
        if any(map(_is_forbidden, addresses)):
            raise ImageError(f"{host} is a link-local or metadata address, which bfal refuses")
        if proxy:
            return self.adapter.send(request, **options)
        # Connect to the address that was checked: a second look-up could give another.
        request.headers["Host"] = parts.netloc.rpartition("@")[2]
        failure: OSError = socket.gaierror()
        for address in addresses:
            literal = f"[{address}]" if ":" in address else address
            netloc = f"{literal}:{parts.port}" if parts.port else literal
            request.url = parts._replace(netloc=netloc).geturl()
            try:
                return self.adapter.send(request, **options)
            except requests.ConnectionError as error:
                failure = error
        raise failure

    def _read_body(self, response: requests.Response, deadline: float) -> bytes:
        """Read the body of `response`, within `max_bytes` and the monotonic time `deadline`."""
        status = response.status_code
        if status != 200:
            is_transient = status >= 500 or status in _TRANSIENT_STATUS_CODES
            raise ImageError(f"the server answered with status {status}", is_transient)
        content_length = response.headers.get("Content-Length", "")
        if content_length.isdecimal() and int(content_length) > self.max_bytes:
            raise FileTooLargeError(self.max_bytes)
        with SpooledTemporaryFile(MAX_BUFFERED_BYTES) as data:
            # read1 returns what has arrived, so a slow server cannot exceed the deadline.
            while chunk := response.raw.read1(1 << 18, decode_content=True):
                data.write(chunk)
                if data.tell() > self.max_bytes:
                    raise FileTooLargeError(self.max_bytes)
                if time.monotonic() > deadline:
                    raise ImageError(
                        f"the download took more than {self.timeout:g} s", is_transient=True
                    )
            data.seek(0)
            return data.read()


def _get_etag(response: requests.Response) -> str:
    parts = [response.headers.get(name, "") for name in ("ETag", "Last-Modified")]
    return " ".join([*parts, response.headers.get("Content-Length", "")]) if any(parts) else ""


def _get_modified_time(response: requests.Response) -> float | None:
    try:
        # The header leaves out the fraction of a second.
        return parsedate_to_datetime(response.headers["Last-Modified"]).timestamp() + 1
    except KeyError, ValueError, OverflowError:
        return None


def _is_forbidden(text: str) -> bool:
    """Return whether the IP address `text` is link-local or a cloud metadata address."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = ipaddress.IPv4Address(address.packed[-4:])
    return address.is_link_local or address in _METADATA_ADDRESSES
