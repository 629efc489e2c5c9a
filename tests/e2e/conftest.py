"""One real Label Studio and one browser, shared by the end-to-end tests.

Each test makes projects of its own. Nothing is cleaned up between tests.
"""

import os
import secrets
import shutil

import pytest
from playwright.sync_api import sync_playwright

from ml_backend.local.studio import LocalStudio, Owner
from tests.e2e.helpers import LAPTOP_VIEWPORT, find_free_port, launch_chromium
from tests.e2e.proxy import Proxy


@pytest.fixture(scope="session")
def local_studio(tmp_path_factory):
    """The server: .url, .owner, .document_root, and .stop() and .start() to restart it."""
    owner = Owner("owner@example.com", secrets.token_urlsafe(), secrets.token_hex(20))
    with LocalStudio(tmp_path_factory.mktemp("studio"), owner, find_free_port()) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="session")
def studio(local_studio):
    """A client with the owner's legacy token."""
    return local_studio.client


@pytest.fixture
def proxy(local_studio):
    """A failure-injecting proxy in front of Label Studio. Give bfal `proxy.url`."""
    with Proxy(local_studio.url) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="session")
def browser(playwright):
    if shutil.which("chromium") is None:
        abort = pytest.fail if os.environ.get("CI") else pytest.skip
        abort("browser tests need `chromium` on PATH")
    return launch_chromium(playwright)


@pytest.fixture
def page(browser):
    """A browser page with a laptop's viewport and no session."""
    with browser.new_context(viewport=LAPTOP_VIEWPORT) as context:
        context.set_default_timeout(60_000)
        yield context.new_page()
