"""Suggestions, search and edits of many classes in a real browser."""

from playwright.sync_api import expect

from tests.catalogues import write_catalogue
from tests.e2e.helpers import wait_until
from tests.e2e.test_review_pages import (
    MARKUP,
    assert_no_script_errors,  # noqa: F401
    expect_toast,
    open_page,
)
from tests.offline import serve_patterns


def test_one_key_accepts_a_suggestion_and_search_results_can_be_moved(page, tmp_path):
    file = write_catalogue(tmp_path, {"<b>Zero": 0, "One": 1})
    with serve_patterns(tmp_path, classes=file) as api:
        wait_until("the catalogue", api.project.namer.get_embedded_catalogue)
        open_page(page, api, "classes")
        for name in ("<b>Zero", "One"):
            with expect_toast(page, f"Named “{name}”"):
                page.keyboard.press("ArrowRight")
        expect(page.locator(".suggestions button")).to_have_count(0)
        assert [summary["name"] for summary in api.request_json("GET", "classes")] == [
            "<b>Zero",
            "One",
            None,
        ]

        page.goto(f"{api.pages}class?id=3")
        page.click(".tile:has([data-image='9'])")
        page.keyboard.press("f")
        expect(page.locator("h1")).to_have_text("Like image 9")
        page.wait_for_load_state()
        page.click(".tile >> nth=0")
        page.keyboard.press("m")
        page.fill("#chooser input", "One")
        with expect_toast(page, "Moved 1 image"):
            page.keyboard.press("Enter")
        assert api.get_class_id(9) == 2


def test_many_classes_are_named_grouped_and_merged_by_keyboard(page, tmp_path):
    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    def hold_key(key):
        for _ in range(3):
            page.keyboard.down(key)
        page.keyboard.up(key)

    file = write_catalogue(tmp_path, {"Zero": 0, "One": 1})
    with serve_patterns(tmp_path, kinds=5, each=4, classes=file) as api:
        wait_until("the catalogue", api.project.namer.get_embedded_catalogue)
        open_page(page, api, "classes")
        with expect_toast(page, "Accepted 2 suggested names"):
            page.get_by_role("button", name="Accept 2 confident names").dblclick()
        with expect_toast(page, "Undone: Accepted"):
            press_keys("Control+z")
        with expect_toast(page, "Accepted 2 suggested names"):
            press_keys("Shift+ArrowRight")
        expect(page.locator("[data-class='3'] .name")).to_be_focused()

        press_keys("Escape", "Space", "ArrowRight", "Space", "p")
        with expect_toast(page, f"Grouped class 3 and class 4 under “{MARKUP}”"):
            page.fill("#parent input", MARKUP)
            press_keys("Enter")
        expect(page.locator(".parent")).to_have_text([MARKUP] * 2)
        with expect_toast(page, "Merged class 3, class 4 and class 5"):
            press_keys("Space", "ArrowLeft", "Space", "ArrowRight", "ArrowRight", "Space")
            hold_key("g")
        expect(page.locator("#tally")).to_have_text("3 classes, 2 named")
        with expect_toast(page, "The undo relabelled 8 images"):
            press_keys("Control+z")

        for class_id, name in ((3, "Zero"), (4, "One")):
            api.request_json("PATCH", f"classes/{class_id}", name=name)
        api.request_json("POST", "junk", images=[20])
        page.goto(f"{api.pages}duplicates")
        with expect_toast(page, "Merged classes 2 and 4"):
            hold_key("n")
            press_keys("y")
        page.get_by_role("link", name="Junk").click()
        with expect_toast(page, "Restored 1 image"):
            page.locator(".tile").press("Space")
            hold_key("r")
        expect(page.locator("main")).to_contain_text("No junk")
        actions = [
            edit["action"] for edit in api.request_json("GET", "edits") if not edit["undone"]
        ]
        assert actions[:4] == ["restore", "merge", "separate", "junk"]
