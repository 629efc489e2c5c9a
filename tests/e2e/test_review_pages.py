"""The review pages in a real browser."""

import csv
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.e2e.team import COLOURS, Team, shorten_poll_intervals
from tests.offline import ApiClient, add_crowd_answers, serve_mislabelled, serve_patterns

MARKUP = '<img src=x onerror="document.title=1">'
OVERFLOW_SCRIPT = """[...document.querySelectorAll("html, header, main, .card, .naming b")]
    .filter((box) => box.scrollWidth > box.clientWidth)
    .map((box) => box.className || box.tagName)"""


@pytest.fixture(autouse=True)
def assert_no_script_errors(page):
    expect.set_options(timeout=20_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console", lambda message: "Security Policy" in message.text and errors.append(message.text)
    )
    yield
    assert errors == []


@contextmanager
def expect_toast(page, text):
    """Expect the toast to contain `text`, and the page to be idle, after the block."""
    yield
    expect(page.locator("#toast")).to_contain_text(text)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def open_page(page, api, route):
    page.goto(f"{api.pages}{route}#token={api.token}")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    page.wait_for_load_state()
    assert api.token not in page.url


def name_class(page, class_id, name):
    page.wait_for_load_state()  # Unlike a person, `fill` types into a page that is not drawn yet.
    with expect_toast(page, f"Named “{name}”"):
        page.fill(f"[data-class='{class_id}'] .name", name)
        page.keyboard.press("Enter")


def download_csv(page):
    page.get_by_role("link", name="Export").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    lines = Path(download.value.path()).read_text("utf-8-sig").splitlines()
    return {int(row["task_id"]): row for row in csv.DictReader(lines)}


def get_tile(page, image):
    return page.locator(f".tile:has([data-image='{image}'])")


def test_from_answers_to_an_export_that_survives_a_restart(
    local_studio, tmp_path, monkeypatch, page
):
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=48)
    team.connect(budget=12)
    team.add_webhook()
    red, green, blue, gold = (team.images[k::4] for k in range(len(COLOURS)))
    with team.serve_in_process() as backend:
        team.answer_pairs(12)
        team.assert_answers_equal(12)
        api = ApiClient(backend, team.pair)
        open_page(page, api, "")
        expect(page.locator("#answers")).to_have_text("12")
        expect(page.locator(".advice")).to_contain_text("budget of 12 answers")
        expect(page.locator("#annotators")).to_contain_text(local_studio.owner.email)

        # Whatever the learner has found by now, every colour has a class, and red has two.
        groups = (red[:2], red[2:4], green[:2], blue[:2], gold[:2])
        ids = [api.request_json("POST", "classes", images=group)["class_id"] for group in groups]
        page.get_by_role("link", name="Classes").click()
        for class_id, name in zip(ids, ("red", "red", "green", "blue", "=gold"), strict=True):
            name_class(page, class_id, name)
        with expect_toast(page, "both “red”"):
            page.click(f"[data-class='{ids[1]}'] .offer button")
        page.click(f"[data-class='{ids[2]}'] .about a")
        page.get_by_role("button", name="Merge with").click()
        with expect_toast(page, "Merged “green” and “blue”"):
            page.locator("#chooser input").fill("blue")
            page.keyboard.press("Enter")
        assert api.get_class_id(green[0]) == api.get_class_id(blue[0])
        page.goto(f"{api.pages}history")
        with expect_toast(page, "Undone: Merged “green”"):
            page.locator(".history button").first.click()

        page.get_by_role("link", name="Audit").click()
        page.fill("[name=size]", "5")
        page.get_by_role("button", name="Start an audit").click()
        expect(page.locator("#score")).to_contain_text("to go")
        asked = [
            (api.get_task_id(d.image), api.get_task_id(d.sample))
            for d in team.project.list_draws(1)
            if d.sample and d.rank == 0
        ]
        while api.request_json("GET", "audit")["waiting"]:
            answers = team.project.count_answers()
            team.answer_pairs()
            team.assert_answers_equal(answers + 1)
        expect(page.locator("#score h1")).to_contain_text("Measured accuracy")
        right = [image for image, sample in asked if team.truth[image] == team.truth[sample]]
        wrong = len(asked) - len(right) + api.request_json("GET", "audit")["duplicated"]
        verdict = f"with {5 - wrong} right, {wrong} wrong and 0 not sure"
        expect(page.locator("#score")).to_contain_text(verdict)
        before = download_csv(page)

    assert len(before) == 48 and {before[image]["source"] for image in right} == {"confirmed"}
    assert len({before[image]["class_id"] for image in red[:4]}) == 1
    names = [before[group[0]]["class_name"] for group in groups]
    assert names == ["red", "red", "green", "blue", "'=gold"]
    with team.serve_in_process():
        page.goto(f"{api.pages}audit")
        expect(page.locator("#score")).to_contain_text(verdict)
        after = download_csv(page)
        page.get_by_role("link", name="History").click()
        expect(page.locator(".undone")).to_contain_text("Merged “green” and “blue”")
    for image, row in before.items():
        assert row["source"] == after[image]["source"]
        if row["source"] == "confirmed":
            assert after[image] | {"confidence": 0} == row | {"confidence": 0}


def test_keyboard_naming_continues_past_the_first_batch(tmp_path, page):
    with serve_patterns(tmp_path, kinds=36, each=3) as api:
        open_page(page, api, "classes")
        page.evaluate("window.samePage = true")
        names = {}
        for count in range(len(api.request_json("GET", "classes"))):
            field = page.locator(".name:focus:placeholder-shown")
            class_id = int(field.get_attribute("placeholder").split()[-1])
            names[class_id] = f"kind {count}"
            page.keyboard.insert_text(names[class_id])
            page.keyboard.press("Enter")
        expect(page.locator("#tally")).to_contain_text(f"{len(names)} named")
        assert {entry["id"]: entry["name"] for entry in api.request_json("GET", "classes")} == names

        last_id = int(page.locator("article").last.get_attribute("data-class"))
        name_class(page, last_id, names[3])
        expect(page.locator("article").last.get_by_role("button")).to_be_in_viewport(ratio=1)
        name_class(page, 2, names[1].upper())
        expect(page.locator("[data-class='2'] .offer button")).to_be_in_viewport()
        with expect_toast(page, "Merged"):
            page.keyboard.press("Control+Enter")
        expect(page.locator("article:visible")).to_have_count(len(names) - 1)
        with expect_toast(page, "Undone: Merged"):
            page.keyboard.press("Control+z")
        expect(page.locator("article:visible")).to_have_count(len(names))
        assert page.evaluate("window.samePage")


def test_leaving_the_page_loses_no_queued_name(tmp_path, page):
    with serve_patterns(tmp_path) as api:
        open_page(page, api, "classes")
        blocked_requests = []
        page.route("**/classes/1", lambda request: blocked_requests.append(request))
        names = [f"{MARKUP}_{class_id}" for class_id in (1, 2, 3)]
        for class_id, name in enumerate(names, 1):
            page.fill(f"[data-class='{class_id}'] .name", name)
            page.keyboard.press("Enter")
        assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
        page.get_by_role("link", name="Audit").click()
        expect(page.locator("#toast")).to_contain_text("Saving")
        blocked_requests[0].continue_()
        page.wait_for_url("**/audit")
        page.get_by_role("link", name="Classes").click()
        expect(page.locator(".naming b")).to_have_text(names)

        # After the last field, no field has the focus, and A and G are shortcuts.
        name_class(page, 3, "last")
        page.keyboard.type("flagellate")
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        assert page.locator(".select:checked").count() == 0
        assert len(api.request_json("GET", "classes")) == 3


def test_late_scripts_lose_no_click_and_leave_the_cursor_where_it_is(tmp_path, page):
    with serve_patterns(tmp_path) as api:
        open_page(page, api, "")
        page.route("**/page.js", lambda script: (time.sleep(1), script.continue_()))
        page.goto(f"{api.pages}class?id=1", wait_until="commit")
        page.get_by_role("button", name="Merge with").click()
        expect(page.locator("#chooser")).to_be_visible()

        page.goto(f"{api.pages}classes", wait_until="commit")
        (last := page.locator(".name").last).focus()
        page.wait_for_load_state()
        expect(last).to_be_focused()


def test_fixing_a_class_with_markup_in_its_names(tmp_path, page):
    with serve_patterns(tmp_path, names=[f"{MARKUP}.png"]) as api:
        page.goto(f"{api.pages}class?id=1&order=typical")
        for token, outcome in (("wrong", "not this bfal's token"), (api.token, "Examples")):
            page.fill("#token", token)
            page.keyboard.press("Enter")
            expect(page.locator("main")).to_contain_text(outcome)
        name_class(page, 1, MARKUP)
        expect(get_tile(page, 1)).to_have_attribute("title", f"{MARKUP}.png")
        with expect_toast(page, "Marked 1 image as junk"):
            get_tile(page, 7).click()
            page.keyboard.press("j")
        with expect_toast(page, "Moved 1 image to class 3"):
            get_tile(page, 10).press("Space")
            page.keyboard.press("m")
            page.locator("#chooser input").fill("class 3")
            page.keyboard.press("Enter")
        with expect_toast(page, "Made a new class of 2 images"):
            get_tile(page, 13).click()
            get_tile(page, 16).click()
            page.keyboard.press("s")
        shown = page.locator(".tile:not(.gone) img").evaluate_all(
            "l => l.map(i => +i.dataset.image)"
        )
        with expect_toast(page, f"as “{MARKUP}”"):
            page.keyboard.press("c")
        labels = api.get_labels()
        assert {(labels[i]["class_name"], labels[i]["source"]) for i in shown} == {
            (MARKUP, "confirmed")
        }
        assert (labels[7]["source"], labels[10]["class_id"]) == ("none", "3")
        assert labels[13]["class_id"] == labels[16]["class_id"] != "1"

        api.request_json("PATCH", "classes/2", name=MARKUP)
        for route in ("", "classes", "class?id=2", "audit", "history", "export", "../../docs"):
            assert page.goto(api.pages + route).ok
            assert page.locator("img[onerror]").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.goto(f"{api.pages}classes")
        page.wait_for_function(
            "() => [...document.images].every(img => img.naturalWidth || !img.checkVisibility())"
        )

    with expect_toast(page, "bfal does not answer"):
        page.fill("[data-class='3'] .name", "kept")
        page.keyboard.press("Enter")
    expect(page.locator(".name[aria-invalid]")).to_have_value("kept")


def test_images_relabelled_by_a_split_are_not_confirmed_and_can_be_restored(tmp_path, page):
    with serve_patterns(tmp_path) as api:
        api.request_json("POST", "classes/1/merge", other=2)
        open_page(page, api, f"class?id={api.get_class_id(1)}&order=typical")
        with expect_toast(page, "Made a new class"):
            for image in range(8, 32, 3):
                get_tile(page, image).click()
            page.keyboard.press("s")
        expect(get_tile(page, 35)).to_contain_text(f"now class {api.get_class_id(8)}")
        with expect_toast(page, "Confirmed"):
            page.keyboard.press("c")
        assert api.get_class_id(35) == api.get_class_id(8) != api.get_class_id(1)

        page.goto(f"{api.pages}history")
        split = page.locator(".history li", has_text="Made a new class")
        expect(split).to_contain_text("which relabelled")
        with expect_toast(page, "Kept the earlier labels of"):
            split.get_by_role("button", name="Keep their earlier labels").click()
        assert api.get_class_id(35) == api.get_class_id(1) != api.get_class_id(8)


def test_next_class_visits_every_class_while_their_sizes_change(tmp_path, page):
    with serve_patterns(tmp_path, kinds=4, each=6) as api:
        open_page(page, api, "classes")
        page.locator("[data-class='1'] .name").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        visited = []
        for remaining in ("3 to go", "2 to go", "1 to go", "all seen"):
            expect(page.locator("#next")).to_contain_text(remaining)
            visited.append(page.get_attribute(".class-head", "data-class"))
            with expect_toast(page, "as junk"):
                page.locator(".tile").first.click()
                page.keyboard.press("j")
            page.keyboard.press("n")
        assert sorted(visited) == ["1", "2", "3", "4"]

        api.request_json("PATCH", "classes/1", name="Long name of a product " * 8)
        page.set_viewport_size({"width": 360, "height": 740})
        for route in ("", "classes", "class?id=1", "audit", "history", "export", "../../docs"):
            page.goto(api.pages + route)
            assert page.evaluate(OVERFLOW_SCRIPT) == [], route


def test_an_old_tab_reverses_nothing_and_an_undo_names_what_depends_on_it(tmp_path, page):
    with serve_patterns(tmp_path) as api:
        open_page(page, api, "class?id=1")
        api.request_json("POST", "classes/3/images", images=[10])
        with expect_toast(page, "as junk"):  # An edit of its own does not make the tab any newer.
            get_tile(page, 7).click()
            page.keyboard.press("j")
        with expect_toast(page, "Since it was shown: Moved 1 image to class 3"):
            page.keyboard.press("c")
        assert api.get_class_id(10) == 3
        expect(get_tile(page, 10)).to_have_count(0)

        name_class(page, 1, "cat")
        with expect_toast(page, "Made a new class of 1 image"):
            get_tile(page, 13).click()
            page.keyboard.press("s")
        api.request_json("PATCH", f"classes/{api.get_class_id(13)}", name="lynx")
        page.keyboard.press("Control+z")
        expect(page.locator("#dependents")).to_contain_text("“lynx”")
        with expect_toast(page, "Undone: Made a new class of 1 image from “cat”; Named"):
            page.get_by_role("button", name="Undo both").click()
        assert api.get_labels()[13]["class_name"] == "cat"

        api.add_answers((10, 3, "no"), (10, 6, "no"))
        page.get_by_role("link", name="Overview").click()
        page.get_by_role("link", name="See it").click()
        expect(page.locator(".history li")).to_contain_text(["2 answers run against this"])
        api.request_json("PATCH", "classes/2", name="dog")
        api.add_answers(*((dog, cat, "yes") for dog in (2, 5) for cat in (1, 4)))
        page.get_by_role("link", name="History").click()
        expect(page.locator("#joins")).to_contain_text("“cat”")


def test_one_key_decides_a_suspect_label(tmp_path, page):
    with serve_mislabelled(tmp_path, {10: "kind 1", 20: "kind 2"}) as api:
        open_page(page, api, "suspects")
        first, second = (entry["task_id"] for entry in api.request_json("GET", "suspects?limit=2"))
        imported = api.get_labels()
        expect(page.locator(".suspect:focus")).to_contain_text(f"{first}.png")
        with expect_toast(page, "Confirmed 1 image"):
            page.keyboard.press("a")
            page.keyboard.press("k")
        labels = api.get_labels()
        assert labels[first]["class_name"] == f"kind {(first - 1) % 3}"
        assert labels[second]["class_name"] == imported[second]["class_name"]
        with expect_toast(page, "Undone"):
            page.keyboard.press("Control+z")
        expect(page.locator(".suspect:focus")).to_contain_text(f"{second}.png")
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate(OVERFLOW_SCRIPT) == []


def test_a_double_click_decides_one_suspect_and_any_class_can_be_chosen(tmp_path, page):
    with serve_mislabelled(tmp_path, {10: "kind 1", 13: "kind 1", 16: "kind 1"}) as api:
        open_page(page, api, "suspects")
        second = api.request_json("GET", "suspects")[1]["task_id"]
        # In a low window, deciding a row scrolls the next row's button under the pointer.
        page.set_viewport_size({"width": 1366, "height": 400})
        page.locator(".suspect").first.evaluate("(row) => row.scrollIntoView({block: 'center'})")
        with expect_toast(page, "Moved 1 image"):
            page.get_by_role("button", name="Accept").first.dblclick(delay=100)
        assert len(api.request_json("GET", "edits")) == 1
        page.keyboard.press("m")
        with expect_toast(page, "Moved 1 image to “kind 2”"):
            page.locator(".choice", has_text="kind 2").click()
        assert api.get_labels()[second]["class_name"] == "kind 2"
        page.keyboard.press("m")
        with expect_toast(page, "Made the class “lynx” of 1 image"):
            page.locator("#chooser input").fill("lynx")
            page.keyboard.press("Enter")


def test_the_next_key_after_a_double_click_decides_the_next_row(tmp_path, page):
    with serve_mislabelled(tmp_path, {10: "kind 1", 13: "kind 1", 16: "kind 1"}) as api:
        page.set_viewport_size({"width": 1366, "height": 1400})
        open_page(page, api, "suspects")
        with expect_toast(page, "Moved 1 image"):
            page.get_by_role("button", name="Accept").first.dblclick()
        expect(page.locator(".suspect").nth(1)).to_be_focused()


def test_a_poor_annotator_is_flagged_and_excluded(tmp_path, page):
    with serve_patterns(tmp_path, each=20, target=0.99) as api:
        add_crowd_answers(api, naysayer=9)
        open_page(page, api, "")
        expect(page.get_by_text("User 9 gives many wrong answers")).to_be_visible()
        expect(page.locator(".chart .band")).to_be_visible()
        for button, outcome in (("Set aside", "Set aside the"), ("Count again", "Undone")):
            with expect_toast(page, outcome):
                page.locator("[data-annotator='9']").get_by_role("button", name=button).click()
