"""Edits made in the browser persist through later answers, undos and a restart."""

from playwright.sync_api import expect

from tests.e2e.test_review_pages import expect_toast, get_tile, name_class, open_page
from tests.offline import serve_offline, serve_patterns


def choose_class(page, key, name):
    page.keyboard.press(key)
    page.locator("#chooser input").fill(name)
    page.keyboard.press("Enter")


def test_names_merges_and_undos_persist(tmp_path, page):
    def get_images_named(name):
        return {image for image, row in api.get_labels().items() if row["class_name"] == name}

    def undo_edit(summary):
        page.goto(f"{api.pages}history")
        with expect_toast(page, f"Undone: {summary}"):
            page.locator(".history li", has_text=summary).get_by_role("button").click()

    expect.set_options(timeout=20_000)
    bikes, planes, boats = (set(range(first, 37, 3)) for first in (1, 2, 3))
    with serve_patterns(tmp_path) as api:
        open_page(page, api, "classes")
        for class_id, name in enumerate(("bike", "plane", "boat"), 1):
            name_class(page, class_id, name)
        page.goto(f"{api.pages}class?id=1&order=typical")
        with expect_toast(page, "as junk"):
            get_tile(page, 1).click()
            page.keyboard.press("j")
        with expect_toast(page, "Moved 1 image to “plane”"):
            get_tile(page, 4).click()
            choose_class(page, "m", "plane")
        with expect_toast(page, "Confirmed 1 image"):
            get_tile(page, 7).click()
            page.keyboard.press("c")
        assert (get_images_named("bike"), api.get_labels()[7]["source"]) == (
            bikes - {1, 4},
            "confirmed",
        )

        page.goto(f"{api.pages}class?id=2&order=typical")
        with expect_toast(page, "Merged"):
            choose_class(page, "g", "boat")
        api.add_answers((5, 6, "no"), (3, 2, "no"))
        assert get_images_named("plane") == planes | boats | {4}
        page.goto(f"{api.pages}class?id=2&order=typical")
        with expect_toast(page, "Moved 1 image to “bike”"):
            get_tile(page, 6).click()
            choose_class(page, "m", "bike")
        undo_edit("Merged")
        undo_edit("Named class 1")
        assert (get_images_named("boat"), get_images_named("bike")) == (boats - {6}, set())
        before = api.get_table()
    with serve_offline(tmp_path / "data", tmp_path / "files") as api:
        assert api.get_table() == before
