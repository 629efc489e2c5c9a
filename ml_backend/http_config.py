"""The TLS and proxy configuration of every HTTP client: Label Studio, images and the model hub."""

import ipaddress
import os
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import certifi

from ml_backend.errors import BfalError

# HTTP libraries disagree on which of these they read, so bfal reads all of them for every client.
CA_FILE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def list_ca_files() -> list[Path]:
    """Return the PEM files to trust: certifi's, the system's, and those of CA_FILE_VARIABLES."""
    paths = [Path(certifi.where())]
    system_file = Path(ssl.get_default_verify_paths().openssl_cafile)
    if system_file.is_file():
        paths.append(system_file)
    for variable in CA_FILE_VARIABLES:
        if value := os.environ.get(variable):
            if not Path(value).is_file():
                raise BfalError(f"{variable} must name a file of PEM certificates, got {value!r}")
            paths.append(Path(value))
    return list(dict.fromkeys(path.resolve() for path in paths))


def create_ssl_context() -> ssl.SSLContext:
    """Create a client context that trusts `list_ca_files()` and OpenSSL's SSL_CERT_DIR.

    Each client needs a context of its own, because urllib3 modifies the one that it is given.
    """
    directory = ssl.get_default_verify_paths().capath
    first, *others = list_ca_files()
    context = ssl.create_default_context(cafile=first, capath=directory)
    for path in others:
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise BfalError(f"cannot load PEM certificates from {path}: {error}") from None
    return context


def is_loopback(url: str) -> bool:
    """Return whether the host of `url` is localhost or a loopback address."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_proxy(url: str) -> str | None:
    """Return the proxy for `url` from HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, or None.

    A loopback URL never has one: the proxy could not reach it, and must not see its token.
    """
    from requests import utils

    if is_loopback(url):
        return None
    proxy = utils.select_proxy(url, utils.get_environ_proxies(url))
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy or None


def describe_error(error: Exception) -> str:
    """Return a short cause of a failed request. The error's own text may contain a signed URL."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its TLS certificate is not valid or not trusted; set SSL_CERT_FILE for a private CA"
    return type(error).__name__
