"""A browser, an API client and a simulated annotator for a running `bfal up`."""

import posixpath
from contextlib import contextmanager
from types import SimpleNamespace

from playwright.sync_api import sync_playwright

from ml_backend.images.urls import parse_local_path
from tests.e2e.helpers import (
    LAPTOP_VIEWPORT,
    get_next_task,
    launch_chromium,
    log_in,
    wait_until,
)
from tests.e2e.pages import build_result, get_true_choices
from tests.offline import ApiClient

LONG_TIMEOUT_SECONDS = 1800


@contextmanager
def open_browser(up):
    """Yield a Chromium page that is signed in to the Label Studio of `up`."""
    with sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page(viewport=LAPTOP_VIEWPORT)
        page.set_default_timeout(1000 * LONG_TIMEOUT_SECONDS)
        log_in(page, up.studio.url, up.connection["studio_email"], up.connection["studio_password"])
        yield page


def get_true_classes(up):
    """Return each source task's class, which is the directory of its image."""
    rows = RemoteApi(up).get_table()
    return {int(row["task_id"]): posixpath.dirname(parse_local_path(row["image"])) for row in rows}


def answer_by_api(up, truth):
    """Answer the next page correctly, and return its data."""
    task = wait_until("a page", lambda: get_next_task(up.studio, up.pair))
    body = {"result": build_result(*get_true_choices(task["data"], truth))}
    up.studio.post(f"/api/tasks/{task['id']}/annotations/", json=body)
    return task["data"]


def is_embedded(up):
    status = up.call_api("status").json()
    return 0 < status["images"] == status["embedded"] + status["unreadable"]


class RemoteApi(ApiClient):
    """The tests' API client, for a bfal in another process."""

    def __init__(self, up):
        url = up.connection["backend_url"]
        token = up.connection["backend_token"]
        backend = SimpleNamespace(
            settings=SimpleNamespace(local_url=url, api_token=token), get_project=int
        )
        super().__init__(backend, up.pair)
