"""The templates in a browser, and the local Label Studio's one-key answers. No backend runs."""

import itertools

from PIL import Image
from playwright.sync_api import expect

from ml_backend.images.urls import build_local_url
from ml_backend.studio import projects
from ml_backend.studio.client import ANNOTATION_FIELDS
from ml_backend.studio.pairs import PairTask, Reply, build_pair_data, parse_reply
from tests.e2e.helpers import (
    LAPTOP_VIEWPORT,
    get_next_task,
    get_shown_task_id,
    log_in,
    sign_up,
    wait_for_pair,
    wait_until,
)

MARKUP = '<b id="markup">$query</b>'
expect.set_options(timeout=60_000)


class LabelingSession:
    """A new pair project with three test images, and the owner's browser `page`."""

    def __init__(self, local_studio, page, picker):
        self.studio = local_studio.client
        self.page = page
        self._owner = local_studio.owner
        source = self.studio.post("/api/projects/", json={"title": "Shapes"})["id"]
        self.project = projects.ensure_pair_project(self.studio, source, picker=picker)
        directory = local_studio.document_root / f"shapes-{source}"
        directory.mkdir()
        for name, size in {"tall": (300, 3000), "wide": (3000, 300), "tiny": (20, 20)}.items():
            Image.new("RGB", size, "teal").save(directory / f"{name}.png")
        self.studio.post(
            "/api/storages/localfiles/", json={"project": source, "path": str(directory)}
        )
        self.urls = [
            build_local_url(f"{directory.name}/{name}.png") for name in ("tall", "wide", "tiny")
        ]
        self._ids = itertools.count()

    def add_pair(self, kind="image", urls=None, **fields):
        data = build_pair_data(
            PairTask(str(next(self._ids)), 1, 2, kind), *(urls or self.urls[:2]), **fields
        )
        return self.studio.import_tasks(self.project, [data])[0]

    def open(self):
        url = projects.make_labeling_url(self.studio.url, self.project)
        log_in(self.page, url, self._owner.email, self._owner.password)
        wait_for_pair(self.page)

    def assert_replies(self, *expected):
        def get_replies():
            tasks = self.studio.iter_tasks(self.project, include=ANNOTATION_FIELDS)
            return [parse_reply(annotation) for task in tasks for annotation in task["annotations"]]

        wait_until(f"the replies {expected}", lambda: get_replies() == list(expected))

    def assert_nothing_scrolls(self):
        overflow = "(view) => view.scrollHeight - view.clientHeight"
        for view in (".lsf-main-view", ".lsf-main-content", ".bfal", "html"):
            assert self.page.eval_on_selector(view, overflow) == 0
        answers = self.page.locator(".bfal-answers").bounding_box()
        bar = self.page.locator(".lsf-bottombar").bounding_box()
        assert answers["y"] + answers["height"] <= bar["y"]


def test_a_pair_fits_the_window_and_is_answered_by_one_key_or_click(local_studio, page):
    labeling = LabelingSession(local_studio, page, picker=False)
    labeling.add_pair(example_urls=labeling.urls, instruction=f"{MARKUP} " + "Breeds differ. " * 25)
    labeling.add_pair("classes", sample_name=MARKUP)
    labeling.open()

    labeling.assert_nothing_scrolls()
    assert page.locator(".bfal img").count() == 5
    assert MARKUP in page.inner_text(".bfal")
    assert "This image" in page.inner_text(".bfal")
    page.keyboard.press("u")
    wait_for_pair(page)

    labeling.assert_nothing_scrolls()
    assert "Yes merges two groups" in page.inner_text(".bfal")
    assert f"Class: {MARKUP}" in page.inner_text(".bfal")
    page.get_by_text("Yes[y]").click()
    paused = {"state": "paused", "headline": "Paused", "next_step": f"Raise {MARKUP}."}
    review_link = {"review_port": 9, "review_token": "secret"}
    local_studio.publish_state({"pair_project": labeling.project, **review_link, **paused})
    expect(page.locator("#bfal-end")).to_contain_text(f"PausedRaise {MARKUP}.")
    review = f"http://127.0.0.1:9/projects/{labeling.project}/#token=secret"
    expect(page.get_by_role("link", name="review page")).to_have_attribute("href", review)
    expect(page.get_by_text("No More Tasks")).to_be_hidden()

    # The last answer is corrected, and the page goes on to pairs that came meanwhile.
    page.get_by_text("Go to Previous Task").click()
    wait_for_pair(page)
    labeling.add_pair()
    page.get_by_role("button", name="Go on to new pairs").click()
    wait_for_pair(page)
    page.keyboard.press("u")

    # It leaves an empty queue by itself.
    page.locator("#bfal-end").wait_for()
    labeling.add_pair()
    labeling.add_pair()
    wait_for_pair(page)
    page.keyboard.down("n")
    wait_for_pair(page)
    page.keyboard.down("n")  # held down, so it must not answer a second pair
    page.keyboard.up("n")
    labeling.assert_replies(*map(Reply, ["unsure", "yes", "unsure", "no"]))

    page.get_by_test_id("prev-task").click()
    wait_for_pair(page)
    page.evaluate("new Promise(requestIdleCallback)")
    expect(page.get_by_label("skip-task")).to_be_hidden()
    page.keyboard.press("Control+Space")
    page.keyboard.press("n")  # the stored answer, which must not block the next key
    expect(page.locator("#bfal-lines")).to_contain_text("already saved")
    page.keyboard.press("y")
    labeling.assert_replies(*map(Reply, ["unsure", "yes", "unsure", "yes"]))


def test_a_class_can_be_picked_or_typed(local_studio, page):
    labeling = LabelingSession(local_studio, page, picker=True)
    for _ in range(3):
        labeling.add_pair(class_names=["cat", MARKUP])
    labeling.open()
    labeling.assert_nothing_scrolls()
    expect(page.locator(".bfal-side").first.locator("[name=typed_class]")).to_be_visible()

    page.click(".bfal-naming .ant-select")
    page.get_by_test_id("taxonomy-search").fill("query")
    page.get_by_text("query</b>").last.click()
    expect(page.locator(".htx-taxonomy-dropdown")).to_be_hidden()
    page.keyboard.press("n")
    wait_for_pair(page)

    page.click("[name=typed_class]")
    page.keyboard.type("young gnu")
    page.keyboard.press("Escape")
    page.keyboard.press("y")
    wait_for_pair(page)
    page.click(".bfal-naming .ant-select")
    expect(page.locator(".htx-taxonomy-dropdown")).to_contain_text("young gnu")
    page.get_by_test_id("taxonomy-search").press("Escape")
    expect(page.locator(".htx-taxonomy-dropdown")).to_be_hidden()
    page.keyboard.press("1")  # Label Studio gives spare keys to choices, but not to this picker
    page.keyboard.press("n")
    labeling.assert_replies(Reply("no", MARKUP), Reply("yes", "young gnu"), Reply("no"))


def test_no_failure_stores_a_blind_answer_or_leaves_the_page_stuck(local_studio, page):
    labeling = LabelingSession(local_studio, page, picker=False)
    deleted = labeling.add_pair()
    broken = [labeling.urls[0], labeling.urls[1].replace("wide", "gone")]
    labeling.add_pair(urls=broken)
    closed = labeling.add_pair(urls=broken)
    labeling.add_pair()
    labeling.add_pair()
    labeling.open()
    labeling.studio.run_action(labeling.project, "delete_tasks", [deleted])
    page.keyboard.press("y")
    expect(page.locator("#bfal-lines")).to_contain_text("had withdrawn that pair")

    expect(page.locator("#bfal-lines")).to_contain_text("An image did not load")
    expect(page.locator(".bfal-failed")).to_be_visible()
    expect(page.locator(".bfal-answers")).to_be_hidden()
    for key in ("y", "n", "u", "Control+Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Skip it").click()
    wait_until("the next pair", lambda: get_shown_task_id(page) == closed)
    labeling.studio.patch(f"/api/tasks/{closed}/", json={"is_labeled": True})
    wait_for_pair(page)

    page.route("**/api/**", lambda route: route.abort())
    page.keyboard.press("n")
    expect(page.locator("#bfal-lines")).to_contain_text("bfal is not running")
    page.unroute("**/api/**")
    wait_for_pair(page)
    page.context.clear_cookies()
    page.keyboard.press("y")
    expect(page.locator("#bfal-lines")).to_contain_text("You are signed out")
    labeling.assert_replies(Reply("skipped"), Reply("no"))


def test_the_later_answer_from_a_second_tab_replaces_the_first(local_studio, page):
    labeling = LabelingSession(local_studio, page, picker=False)
    labeling.add_pair()
    labeling.open()
    second_tab = page.context.new_page()
    second_tab.route("**/api/tasks/*/", lambda route: route.fulfill(json={}))  # no polling
    second_tab.goto(page.url)
    wait_for_pair(second_tab)
    page.keyboard.press("y")
    labeling.assert_replies(Reply("yes"))
    second_tab.keyboard.press("n")
    expect(second_tab.locator("#bfal-lines")).to_contain_text("Your new answer replaced it")
    labeling.assert_replies(Reply("no"))


def test_an_invited_colleague_lands_on_a_pair_of_their_own(local_studio, browser, page):
    labeling = LabelingSession(local_studio, page, picker=False)
    tasks = [labeling.add_pair() for _ in range(2)]
    local_studio.publish_state({"pair_project": labeling.project, "review_token": "secret"})
    with browser.new_context(viewport=LAPTOP_VIEWPORT) as context:
        context.set_default_timeout(60_000)
        colleague = context.new_page()
        invite = labeling.studio.url + labeling.studio.get("/api/invite")["invite_url"]
        sign_up(colleague, invite, f"colleague{labeling.project}@example.com")
        wait_for_pair(colleague)
        labeling.open()
        state_url = f"{labeling.studio.url}/api/bfal/state"
        assert "review_token" not in colleague.request.get(state_url).json()
        assert page.request.get(state_url).json()["review_token"] == "secret"
        assert [get_shown_task_id(colleague), get_shown_task_id(page)] == tasks
    assert get_next_task(labeling.studio, labeling.project)["id"] == tasks[1]
