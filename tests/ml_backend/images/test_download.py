"""The address guard is tested with a fake resolver and adapter, which open no connection."""

import gzip
import io
import time
from urllib.parse import urlsplit

import pytest
import requests
import urllib3
from requests.adapters import BaseAdapter

from ml_backend.errors import ImageError
from ml_backend.images.download import Downloader, PinnedAdapter
from tests.images import run_file_server

STUDIO = "https://studio.test/team"
AUTH = {"Authorization": "Token secret"}
PUBLIC = "192.0.2.1"


class FakeNetwork(BaseAdapter):
    """Redirects the first request to each of `hops` in turn, then answers with a picture."""

    def __init__(self, *hops, headers=None, **addresses):
        self.hops = list(hops)
        self.headers = headers
        self.addresses = addresses
        self.sent = []

    def resolve_host(self, host):
        return self.addresses.get(host.removesuffix(".test"), [PUBLIC])

    def send(self, request, **_):
        self.sent.append(request.copy())
        reply = requests.Response()
        reply.raw = urllib3.HTTPResponse(io.BytesIO(b"picture"), preload_content=False)
        reply.status_code = 302 if self.hops else 200
        reply.headers.update({"Location": self.hops.pop(0)} if self.hops else self.headers or {})
        return reply

    def get(self, url):
        return Downloader(STUDIO, self, self.resolve_host).get(url, AUTH)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize(
    "address",
    ["169.254.7.7", "fe80::1", "::ffff:169.254.7.7", "64:ff9b::a9fe:707", "fd00:ec2::254"],
)
@pytest.mark.parametrize("start", [None, "https://cdn.test/a.jpg", f"{STUDIO}/data/upload/1/a.jpg"])
def test_link_local_addresses_are_refused_also_after_a_redirect(address, start):
    network = FakeNetwork("http://inside.test/", inside=[PUBLIC, address])
    with pytest.raises(ImageError, match="link-local") as raised:
        network.get(start or "http://inside.test/")
    assert not raised.value.is_transient
    assert len(network.sent) == (1 if start else 0)


def test_the_connection_goes_to_the_address_that_was_checked():
    network = FakeNetwork()
    network.get("https://cdn.test:8443/a.jpg?x=1")
    (request,) = network.sent
    assert request.url == f"https://{PUBLIC}:8443/a.jpg?x=1"
    host, tls = PinnedAdapter().build_connection_pool_key_attributes(request, True)
    assert host["host"] == PUBLIC
    assert tls["server_hostname"] == tls["assert_hostname"] == "cdn.test"


@pytest.mark.parametrize(
    "other",
    [
        "https://bucket.test/a",
        "http://studio.test/a",
        "https://studio.test:8443/a",
        "https://studio.test.other.test/a",
        "https://studio.test@other.test/a",
        "https://other.test\\@studio.test/a",
    ],
)
def test_the_token_stays_at_label_studios_origin(other):
    network = FakeNetwork("/team/moved", other, f"{STUDIO}/back")
    network.get(f"{STUDIO}/data/upload/1/a.jpg")
    assert ["Authorization" in sent.headers for sent in network.sent] == [True, True, False, False]
    assert urlsplit(network.sent[1].url).hostname == "studio.test"


@pytest.mark.parametrize(
    ("url", "allowed", "is_accessible"),
    [
        (f"{STUDIO}/data/upload/1/a.jpg", None, True),
        ("https://cdn.test/a.jpg", "*", True),
        ("https://cdn.test/a.jpg", "https://studio.test", True),
        ("https://cdn.test/a.jpg", "https://shop.test", False),
        ("https://cdn.test/a.jpg", None, False),
        ("http://cdn.test/a.jpg", "*", False),
    ],
)
def test_browser_access_follows_cors_and_mixed_content_rules(url, allowed, is_accessible):
    network = FakeNetwork(headers={"Access-Control-Allow-Origin": allowed} if allowed else None)
    assert network.get(url).is_browser_accessible == is_accessible


@pytest.mark.parametrize(
    ("hops", "reason"),
    [(["/again"] * 9, "more than 5"), (["file:///a.jpg"], "http"), (["http://["], "not valid")],
)
def test_bad_redirects(hops, reason):
    with pytest.raises(ImageError, match=reason):
        FakeNetwork(*hops).get("https://cdn.test/a.jpg")


def send_slowly(handler):
    handler.send_response(200)
    handler.end_headers()
    while True:
        handler.wfile.write(b"x")
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("reply", "timeout", "reason", "is_transient"),
    [
        (bytes(20_000), 60, "larger than the limit", False),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**6))), 60, "larger", False),
        (send_slowly, 0.2, "took more than", True),
        ((200, {"Content-Length": 500}, b"cut short"), 60, "no reply", True),
        ((503, {}, b""), 60, "status 503", True),
        ((404, {}, b""), 60, "status 404", False),
    ],
    ids=range(6),
)
def test_limits_and_failures(reply, timeout, reason, is_transient):
    downloader = Downloader(STUDIO, PinnedAdapter(), max_bytes=10_000, timeout=timeout)
    with run_file_server() as server, pytest.raises(ImageError, match=reason) as raised:
        server.files["/a"] = reply
        downloader.get(f"{server.url}/a?signature=hidden", {})
    assert raised.value.is_transient == is_transient
    assert "hidden" not in str(raised.value)
