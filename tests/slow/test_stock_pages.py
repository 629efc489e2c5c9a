"""Lineups and sheets by template alone, with Submit bound to their keys as the docs say."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from ml_backend.local.studio import STUDIO_VERSION
from ml_backend.studio import projects
from ml_backend.studio.formats import FORMATS
from tests.e2e.helpers import log_in
from tests.e2e.pages import wait_for_page
from tests.e2e.test_pages import SUBMIT, answer_by_keys_and_mouse, build_page
from tests.slow.servers import run_stock_studio


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    manual = (Path(__file__).parents[2] / "docs" / "pages.md").read_text()
    keymap = re.search(r"EDITOR_KEYMAP='(.*)'", manual)[1]
    directory = tmp_path_factory.mktemp("studio")
    with run_stock_studio(STUDIO_VERSION, directory, EDITOR_KEYMAP=keymap) as server:
        yield server


def test_pages_need_no_script(server, page):
    answer_by_keys_and_mouse(server, page, clicks_submit=False)


@pytest.mark.parametrize("format", FORMATS)
def test_template_without_tiles_asks_for_a_reload_and_hides_the_answers(format, server, page):
    source = server.client.create_project(title="Stale template")
    project = projects.ensure_pair_project(server.client, source)
    server.client.import_tasks(project, [build_page(format, 3)])
    url = projects.make_labeling_url(server.url, project)
    log_in(page, url, server.owner.email, server.owner.password)
    page.get_by_text("Reload the page").wait_for()
    expect(page.locator(".bfal-answers")).to_be_hidden()
    expect(page.locator(SUBMIT)).to_be_hidden()

    projects.ensure_pair_project(server.client, source, {"pages": "mixed"})
    page.reload()
    wait_for_page(page)
    expect(page.get_by_text("Reload the page")).to_be_hidden()
    expect(page.locator(SUBMIT)).to_be_visible()
