"""Dividing a class, requesting checks and setting options, by keyboard in a real browser."""

from playwright.sync_api import expect

from tests.e2e.test_review_pages import (
    MARKUP,
    assert_no_script_errors,  # noqa: F401 (an autouse fixture)
    expect_toast,
    get_tile,
    open_page,
)
from tests.offline import serve_patterns


def test_an_admin_divides_a_class_checks_a_part_and_sets_options(tmp_path, page):
    with serve_patterns(tmp_path) as api:
        class_id = api.request_json("POST", "classes/1/merge", other=2)["class_id"]
        api.request_json("PATCH", f"classes/{class_id}", name=MARKUP)
        open_page(page, api, f"class?id={class_id}&order=typical")
        get_tile(page, 8).click()
        page.keyboard.press("d")
        expect(page.locator("h1")).to_have_text(f"Divide {MARKUP}")
        expect(page.locator("[data-part='2'] img")).to_have_count(1)
        page.keyboard.press("t")
        expect(page.locator(".subgroup")).to_have_count(0)
        get_tile(page, 1).focus()
        for key in ("Space", "1"):
            page.keyboard.press(key)
        expect(get_tile(page, 1)).to_contain_text("part 1")
        with expect_toast(page, "into 2 classes and reopened 3 confirmed images"):
            page.get_by_role("button", name="Divide").dblclick()
        expect(page.locator(".quality")).to_contain_text("Estimated precision")
        assert api.get_class_id(2) == api.get_class_id(8) != api.get_class_id(1) == class_id
        with expect_toast(page, "in the queue"):
            page.keyboard.press("q")
        expect(page.locator(".quality")).to_contain_text("11 in the queue")

        page.goto(api.pages)
        with expect_toast(page, "Set the target to 97.5%"):
            page.fill("#target", "97.5")
            page.keyboard.press("Enter")
        with expect_toast(page, "lineups and sheets"):
            page.get_by_label("Mixed pages").press("Space")
        assert api.request_json("GET", "options") == {"pages": "mixed", "target": 0.975}
        with expect_toast(page, "Undone: Divided"):
            page.keyboard.press("Control+z")
        assert api.get_class_id(8) == class_id
