"""Label Studio's API, images and the model hub share one TLS and proxy configuration."""

import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from ml_backend.embedding import hub
from ml_backend.errors import BfalError
from ml_backend.http_config import CA_FILE_VARIABLES, create_ssl_context
from ml_backend.images.download import Downloader, PinnedAdapter
from ml_backend.studio.client import StudioClient


class _FileHandler(BaseHTTPRequestHandler):
    """Responds to every path like the hub does for a file whose content is `{}`."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.send_header("ETag", "etag")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@contextmanager
def run_server(authority=None):
    """Serve on loopback, over TLS if a certificate `authority` is given."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _FileHandler) as server:
        server.paths = []
        server.url = f"{'https' if authority else 'http'}://127.0.0.1:{server.server_port}"
        if authority:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(params=["studio", "image", "hub"])
def fetch(request, tmp_path, monkeypatch):
    """A function that makes one of the three clients download from a base URL."""
    for variable in (*CA_FILE_VARIABLES, "http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)

    def fetch_from_hub(url):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
        monkeypatch.setattr("huggingface_hub.file_download.hf_hub_url", lambda *_, **__: f"{url}/f")
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        hub.configure_hub_client.cache_clear()
        return hub.download_file("tiny/model", "config.json").read_text()

    yield {
        "studio": lambda url: str(StudioClient(url, "token").get("/health/")),
        "image": lambda url: Downloader(url, PinnedAdapter()).get(f"{url}/a.png", {}).data.decode(),
        "hub": fetch_from_hub,
    }[request.param]
    hub.configure_hub_client.cache_clear()


@pytest.mark.parametrize("variable", CA_FILE_VARIABLES)
def test_private_ca_is_trusted_from_any_variable(fetch, variable, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    with run_server(authority) as server:
        assert fetch(server.url) == "{}"


def test_unknown_ca_is_refused_with_the_fix(fetch):
    with run_server(trustme.CA()) as server, pytest.raises(BfalError, match="SSL_CERT_FILE"):
        fetch(server.url)


def test_proxy_is_used_for_a_remote_host(fetch, monkeypatch):
    with run_server() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert fetch("http://remote.test") == "{}"
    assert proxy.paths[0].startswith("http://remote.test/")


def test_proxy_is_bypassed_for_loopback(fetch, monkeypatch):
    with run_server() as proxy, run_server() as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert fetch(server.url) == "{}"
    assert proxy.paths == []


@pytest.mark.parametrize(("name", "message"), [("missing", "SSL_CERT_FILE"), ("text", "PEM")])
def test_invalid_ca_file_is_named(name, message, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("not a certificate")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    with pytest.raises(BfalError, match=message):
        create_ssl_context()
