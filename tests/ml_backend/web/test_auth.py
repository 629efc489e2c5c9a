"""Credentials, requests from other sites, and limits."""

import http.client
import itertools
import re
from contextlib import ExitStack, closing

import pytest
import requests

from ml_backend.web import api as api_routes
from ml_backend.web import auth, downloads, pages
from ml_backend.web.api import exports
from tests.e2e.helpers import wait_until
from tests.offline import serve_offline, serve_patterns


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with serve_patterns(tmp_path_factory.mktemp("guard")) as api:
        yield api


@pytest.fixture
def visitor():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def sign_in(visitor, api):
    return visitor.post(f"{api.url}/session", headers=api.headers)


def test_every_route_needs_the_token(api, visitor):
    routes = [r for router in (*api_routes.routers, *pages.routers) for r in router.routes]
    secret = api.backend.settings.webhook_secret
    attempts = [{}, {"Authorization": f"Bearer {secret}"}, {"Authorization": "Bearer é"}]
    assert len(routes) > 30
    for route in routes:
        url = api.url + re.sub(r"\{\w+\}", "2", route.path)
        for headers in attempts:
            response = visitor.request(*route.methods, url, headers=headers, data="{")
            assert response.status_code == 401, url
            assert 'data-secret=""' in response.text or "detail" in response.json()


def test_the_cookie_reads_but_changes_nothing_without_the_page(api, visitor):
    cookie = sign_in(visitor, api).headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and api.token not in cookie
    page = visitor.get(api.pages)
    assert page.ok and api.token not in page.text
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    thumbnail = visitor.get(f"{api.base}images/1/thumbnail")
    assert thumbnail.ok and thumbnail.headers["Cross-Origin-Resource-Policy"] == "same-origin"

    def rename_class(headers):
        return visitor.patch(f"{api.base}classes/1", json={"name": "a"}, headers=headers)

    assert (
        rename_class({}).status_code == rename_class({auth.PAGE_HEADER: "guess"}).status_code == 403
    )
    assert api.request_json("GET", "edits") == []
    from_page = {auth.PAGE_HEADER: re.search('data-secret="(.+?)"', page.text)[1]}
    assert rename_class(from_page).ok
    assert visitor.post(f"{api.url}/session", headers=from_page).status_code == 401
    visitor.delete(f"{api.url}/session", headers=from_page)
    assert visitor.get(api.pages).status_code == 401


def test_a_cookie_expires_and_cannot_be_extended(api, visitor, monkeypatch):
    ((name, value),) = sign_in(visitor, api).cookies.items()
    visitor.cookies.clear()
    for forged in (f"9{value}", "x.y", ""):
        assert visitor.get(api.pages, cookies={name: forged}).status_code == 401
    monkeypatch.setattr(auth, "SESSION_SECONDS", -1)
    expired = sign_in(visitor, api).headers["Set-Cookie"].partition(";")[0]
    assert visitor.get(api.pages, headers={"Cookie": expired}).status_code == 401


def test_signing_out_ends_every_copy_of_the_cookie_and_no_other(tmp_path, visitor):
    with serve_offline(tmp_path) as api:
        other, copy = (sign_in(visitor, api).cookies.get_dict() for _ in range(2))
        secret = re.search('data-secret="(.+?)"', visitor.get(api.pages).text)[1]
        assert visitor.delete(f"{api.url}/session", headers={auth.PAGE_HEADER: secret}).ok
        assert visitor.get(f"{api.base}export", cookies=copy).status_code == 401
    with serve_offline(tmp_path) as api:
        assert visitor.get(f"{api.base}export", cookies=copy).status_code == 401
        assert visitor.get(f"{api.base}export", cookies=other).ok


def test_a_link_that_fails_leads_to_a_page(api, visitor):
    browsing = {"Accept": "text/html,*/*"}
    for url in (f"{api.base}export", f"{api.pages}clases"):
        page = visitor.get(url, headers=browsing)
        assert page.status_code == 401 and "Sign in" in page.text and 'secret=""' in page.text
    page = api.get(f"{api.pages}clases", headers=browsing)
    assert page.status_code == 404 and "no page at this address" in page.text
    assert api.get(f"{api.pages}clases").json() == {"detail": "Not Found"}


def test_a_wrong_model_password_is_logged_without_its_value(api, visitor, caplog):
    auth._log_rejected_call.cache_clear()
    assert visitor.post(f"{api.url}/setup", auth=("bfal", "hunter2")).status_code == 401
    assert "webhook_secret" in caplog.text and "hunter2" not in caplog.text


def test_unread_downloads_are_cut_off_for_waiting_ones(api, monkeypatch):
    active = set()
    concurrency = []

    def write_forever(columns, records):
        active.add(name := object())
        concurrency.append(len(active))
        try:
            yield from itertools.repeat(bytes(2**20))
        finally:
            active.remove(name)

    monkeypatch.setitem(exports.TABLE_WRITERS, "jsonl", write_forever)
    monkeypatch.setattr(downloads, "STALL_TIMEOUT_SECONDS", 0.05)
    path = f"{api.base}export?format=jsonl".removeprefix(api.url)
    with ExitStack() as stack:
        for _ in range(4 * downloads.MAX_CONCURRENT_DOWNLOADS):
            client = http.client.HTTPConnection(api.url.removeprefix("http://"), timeout=60)
            stack.enter_context(closing(client))
            client.request("GET", path, headers=api.headers)
        assert len(api.get_table()) == 36
        wait_until(
            "all downloads to start",
            lambda: len(concurrency) == 4 * downloads.MAX_CONCURRENT_DOWNLOADS,
            timeout=20,
        )
        assert max(concurrency) == downloads.MAX_CONCURRENT_DOWNLOADS
    wait_until("all generators to close", lambda: not active, timeout=20)


def test_an_oversized_upload_is_refused_with_or_without_its_length(api):
    assert api.post("classify", files={"file": bytes(auth.MAX_UPLOAD_BYTES)}).status_code == 413
    chunks = (b" " * 2**16 for _ in range(20))
    assert api.post("junk", data=chunks).status_code == 413
