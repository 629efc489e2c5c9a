"""Lineups and sheets in a real Label Studio."""

import re

from playwright.sync_api import expect

from ml_backend.project.recording import parse_page_reply
from ml_backend.studio import projects
from ml_backend.studio.client import ANNOTATION_FIELDS
from ml_backend.studio.formats import FORMATS, sheet
from ml_backend.studio.formats.tiles import TileImage
from ml_backend.studio.pair_template import add_tile_pages
from ml_backend.studio.pairs import (
    TILE_VERSION,
    PairTask,
    Tile,
    build_page_data,
    build_pair_data,
    parse_pair_task,
)
from tests.e2e.helpers import log_in, wait_until
from tests.e2e.pages import build_result, get_true_choices, wait_for_page
from tests.e2e.team import Team, make_image_url, shorten_poll_intervals

SUBMIT = "button[name=submit]"
MARKUP = '<b id="markup">$query</b>'
ODD_URL = """/a b');color:red;x:url('"><b id="markup">"""


def build_page(format, question_count, version=TILE_VERSION):
    """Build a task's data. A sheet begins with a negative and a positive attention check."""
    checks = ([False, True] if format == "sheet" else []) + [None] * question_count
    tiles = [Tile(1, 2, "image", "a", "b", expected, version) for expected in checks]
    red, *examples = (make_image_url("red", 4000 + index) for index in range(4))
    pair = PairTask("id", 1, 2, "image", "a", "b")
    data = build_pair_data(
        pair, red, red, example_urls=examples, instruction=MARKUP, sample_name=MARKUP
    )
    blue = make_image_url("blue", 0)
    images = [TileImage(blue, ODD_URL, MARKUP, expected) for expected in checks]
    data |= FORMATS[format].build_task_data(data, images)
    if version == 1:
        data["examples"][sheet.OPTIONS_INDEX].remove(sheet.INVERT_OPTION)
    return data | build_page_data(format, tiles, {"a": red}) | {"progress": "Question 7"}


def open_pages(server, page, tasks, pages="mixed"):
    """Open a new project with `tasks` and the option `pages` in the browser, and return its id."""
    source = server.client.create_project(title="Tiles")
    project = projects.ensure_pair_project(server.client, source, {"pages": pages})
    server.client.import_tasks(project, tasks)
    url = projects.make_labeling_url(server.client.url, project)
    log_in(page, url, server.owner.email, server.owner.password)
    wait_for_page(page)
    return project


def assert_verdicts(studio, project, expected):
    """Wait until the project's annotations have these letters for their questions."""

    def get_verdicts():
        return [
            parse_page_reply(annotation, parse_pair_task(task["data"])).verdicts
            for task in studio.iter_tasks(project, include=ANNOTATION_FIELDS)
            for annotation in task["annotations"]
        ]

    wait_until("all annotations", lambda: len(get_verdicts()) == len(expected))
    assert get_verdicts() == expected


def assert_layout(page, min_tile_size):
    """Check that all tiles fit, are smaller than the reference image, and can be enlarged."""
    assert page.eval_on_selector(".bfal", "(v) => v.scrollHeight - v.clientHeight") == 0
    bottom_bar = page.locator(".lsf-bottombar").bounding_box()
    reference = page.locator(".bfal-large:visible .konvajs-content").bounding_box()
    tiles = page.locator(".bfal-tile")
    for box in (tile.bounding_box() for tile in tiles.all()):
        assert min_tile_size <= min(box["width"], box["height"]) < reference["height"]
        assert box["y"] + box["height"] < bottom_bar["y"]
    assert page.locator("#markup").count() == 0
    enlarged = page.locator(".bfal-enlarged").first
    expect(enlarged).to_be_hidden()
    tiles.first.get_by_label("Enlarge").click()  # which marks nothing
    assert enlarged.bounding_box()["height"] > 500
    assert enlarged.evaluate("(e) => e.style.length") == 1
    page.mouse.move(0, 0)


def get_generated_text(page, selector, pseudo_element):
    script = "(element, pseudo) => getComputedStyle(element, pseudo).content"
    return page.eval_on_selector(selector, script, pseudo_element)


def answer_by_keys_and_mouse(server, page, *, clicks_submit):
    """Answer sheets and lineups on a server where Y, N, U and the digits submit.

    With `clicks_submit`, as in `bfal up`, a click on a choice submits too.
    """
    sheets = [build_page("sheet", 16)] * 3 + [build_page("sheet", 3, version=1)]
    project = open_pages(server, page, sheets + [build_page("lineup", 6)] * 4)
    tiles = page.locator(".bfal-tile")

    def click_choice(target):
        target.click()
        if not clicks_submit:
            page.click(SUBMIT)

    assert_layout(page, min_tile_size=150)
    expect(page.locator(".bfal-footer")).to_have_text("Question 7")
    expect(page.get_by_role("radio")).to_have_count(2)
    expect(page.get_by_role("radio").first).to_have_accessible_name(re.compile("^None match"))
    assert "None match" in get_generated_text(page, SUBMIT, "::after")
    for target in (tiles.nth(1), tiles.nth(2), page.locator(".bfal-doubt").nth(17)):
        target.click()
    page.click(SUBMIT)
    wait_for_page(page)
    for key in ("o", "q", "i", "Shift+e", "y"):
        page.keyboard.press(key)
    wait_for_page(page)
    tiles.nth(0).click()  # the negative attention check
    page.hover(SUBMIT)
    assert "fails an attention check" in get_generated_text(page, ".bfal-marks", "::after")
    page.click(SUBMIT)
    wait_for_page(page)
    for index in (0, 2):
        tiles.nth(index).click()
    click_choice(page.locator("label:has([name=No])"))
    wait_for_page(page)
    assert_layout(page, min_tile_size=200)
    expect(tiles.first).to_contain_text(MARKUP)
    for key in ("3", "Shift+Digit2", "n"):
        page.keyboard.press(key)
        wait_for_page(page)
    click_choice(tiles.nth(5))

    sheet_verdicts = ["y" + "n" * 14 + "u", "uyyn" + "y" * 12, "u" * 16, "nyy"]
    assert_verdicts(server.client, project, [*sheet_verdicts, "nny", "nunnnn", "nnnnnn", "nnnnny"])
    # The template editor would show this check's errors instead of its preview.
    template = server.client.get_project(project)["label_config"]
    server.client.post(f"/api/projects/{project}/validate/", json={"label_config": template})


def test_pages_fit_escape_text_and_accept_keys_and_clicks(local_studio, page):
    answer_by_keys_and_mouse(local_studio, page, clicks_submit=True)


def test_an_open_tab_loads_the_template_after_a_switch_to_mixed_pages(local_studio, page):
    studio = local_studio.client
    urls = [make_image_url(colour, 0) for colour in ("red", "blue")]
    pair = build_pair_data(PairTask("pair", 1, 2, "image"), *urls)
    project = open_pages(local_studio, page, [pair], pages="pairs")
    template = studio.get(f"/api/projects/{project}/")["label_config"]
    studio.patch(f"/api/projects/{project}/", json={"label_config": add_tile_pages(template)})
    studio.import_tasks(project, [build_page("lineup", 3)])
    page.evaluate("DM.fetchProject()")  # as the data manager does periodically
    page.keyboard.press("n")
    expect(page.locator(".bfal-tile")).to_have_count(3, timeout=60_000)


def test_a_failed_sheet_is_reported_and_its_correction_is_saved_on_leaving(local_studio, page):
    project = open_pages(local_studio, page, [build_page("sheet", 3)] * 2)
    page.keyboard.press("e")
    page.keyboard.press("Enter")
    expect(page.locator("#bfal-lines")).to_contain_text("failed an attention check")
    wait_for_page(page)
    page.get_by_test_id("prev-task").click()
    wait_for_page(page)
    page.evaluate("new Promise(requestIdleCallback)")
    page.keyboard.press("w")
    page.get_by_test_id("next-task").click()
    expect(page.get_by_test_id("bottombar-submit-button")).to_be_visible()
    assert_verdicts(local_studio.client, project, ["ynn"])


def test_a_project_switches_to_pages_and_back_and_keeps_its_answers(
    local_studio, tmp_path, monkeypatch
):
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=200, noise=0.45)
    team.connect()
    team.add_webhook()

    def answer_next_task():
        task = team.wait_for_task()
        body = {"result": build_result(*get_true_choices(task["data"], team.truth))}
        return task["data"], team.studio.post(f"/api/tasks/{task['id']}/annotations/", json=body)

    with team.serve_in_process():
        team.answer_pairs(2)
        team.connect(pages="mixed")
        answered = []
        while not (answered and "tiles" in answered[-1][0]):
            answered.append(answer_next_task())
            assert len(answered) < 150
        team.connect(picker=False)
        wait_until("pairs", lambda: team.project.options.pages == "pairs")
        pairs = team.project.store.pairs
        wait_until(
            "no pages",
            lambda: (
                not pairs.get_unsynced_withdrawals()
                and not any(t.page.tiles for t in pairs.list_open_tasks())
            ),
        )
        last = answered[-1][1]["id"]
        before = list(team.project.iter_answers())
        assert len({one.annotation for one in before}) == len(answered) + 2
        assert team.project.get_status().problems == ()

        team.studio.delete(f"/api/annotations/{last}/")
        kept = [one for one in before if one.annotation != last]
        wait_until("the withdrawal", lambda: list(team.project.iter_answers()) == kept)
