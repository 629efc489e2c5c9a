"""The labeling and review pages in Firefox."""

import pytest

from ml_backend.studio import projects
from tests.e2e.conftest import local_studio  # noqa: F401
from tests.e2e.test_pages import SUBMIT, assert_verdicts, build_page
from tests.offline import serve_mislabelled
from tests.slow.firefox import ENTER, run_firefox

IS_NEW_PAGE_DRAWN = """(() => {
    const root = document.querySelector(".bfal:not([data-seen])");
    const frames = [...root.querySelectorAll(".lsf-object")];
    const isDrawn = (frame) => frame.querySelector("canvas")
        && frame.querySelector("img").naturalWidth;
    return root.querySelector(".bfal-tile") && frames.length && frames.every(isDrawn)
        && (root.dataset.seen = "yes");
})()"""
FITS_WINDOW = """[".bfal", ".lsf-main-content", "html"]
    .map((selector) => document.querySelector(selector))
    .every((element) => element.scrollHeight <= element.clientHeight)"""
IS_IDLE = 'document.body.ariaBusy === "false"'


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with run_firefox(tmp_path_factory.mktemp("profile")) as firefox:
        yield firefox


def test_sheets_and_lineups_are_answered_and_corrected(local_studio, firefox):  # noqa: F811
    studio = local_studio.client
    source = studio.create_project(title="Firefox")
    project = projects.ensure_pair_project(studio, source, {"pages": "mixed"})
    studio.import_tasks(project, [build_page("sheet", 3)] * 2 + [build_page("lineup", 6)] * 2)
    firefox.open_url(projects.make_labeling_url(studio.url, project))
    owner = local_studio.owner
    for field, text in (("email", owner.email), ("password", owner.password + ENTER)):
        firefox.click_element(f"input[name={field}]")
        firefox.press_keys(text)

    firefox.wait_for_script(IS_NEW_PAGE_DRAWN)
    assert firefox.evaluate_script(FITS_WINDOW)
    for value in "23":
        firefox.click_element(f'label:has([name="{value}"]) .bfal-tile')
    firefox.click_element(SUBMIT)
    firefox.wait_for_script(IS_NEW_PAGE_DRAWN)
    firefox.press_keys("o" + ENTER)
    firefox.wait_for_text("#bfal-lines", "failed an attention check")
    firefox.wait_for_script(IS_NEW_PAGE_DRAWN)
    firefox.click_element("[data-testid=prev-task]")
    firefox.wait_for_script(IS_NEW_PAGE_DRAWN)
    firefox.evaluate_script("new Promise(requestIdleCallback)")
    firefox.press_keys("q")
    firefox.click_element("[data-testid=next-task]")
    firefox.wait_for_script(f'document.querySelector(".bfal-lineup") && {IS_NEW_PAGE_DRAWN}')
    firefox.press_keys("2")
    firefox.wait_for_script(IS_NEW_PAGE_DRAWN)
    assert_verdicts(studio, project, ["ynn", "yyy", "ny"])


def test_suspects_naming_and_corrections(tmp_path, firefox):
    with serve_mislabelled(tmp_path, {10: "kind 1", 13: "kind 1"}) as api:
        firefox.open_url(f"{api.pages}suspects#token={api.token}")
        firefox.wait_for_script(IS_IDLE)
        firefox.click_element(".suspect [data-key=a]", count=2)
        firefox.wait_for_text("#toast", "Moved 1 image")
        firefox.wait_for_script(IS_IDLE)
        assert len(api.request_json("GET", "edits")) == 1

        class_id = api.get_class_id(3)
        firefox.open_url(f"{api.pages}class?id={class_id}")
        firefox.wait_for_script(IS_IDLE)
        firefox.evaluate_script('document.querySelector(".name").select()')
        firefox.evaluate_script('document.querySelector(".name").focus()')
        firefox.press_keys("boat" + ENTER)
        firefox.wait_for_text("#toast", "Named “boat”")
        firefox.wait_for_script(IS_IDLE)
        firefox.click_element('.tile:has([data-image="9"])')
        firefox.press_keys("j")
        firefox.wait_for_text("#toast", "Marked 1 image as junk")
        labels = api.get_labels()
        assert (labels[3]["class_name"], labels[9]["source"]) == ("boat", "none")
