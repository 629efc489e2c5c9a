"""The map in a real browser."""

from playwright.sync_api import expect

from ml_backend.review import map_layout
from ml_backend.web.pages import pool_map
from tests.e2e.test_review_pages import (
    MARKUP,
    assert_no_script_errors,  # noqa: F401
    expect_toast,
    open_page,
)
from tests.offline import serve_patterns

MARGIN = 28  # of the canvas, as in map_view.js


def locate_images(page, api):
    """Return the position in the window of each image's point."""
    box = page.locator("#map").bounding_box()
    reply = api.request_json("GET", "map")
    return {
        image: (
            box["x"] + MARGIN + x * (box["width"] - 2 * MARGIN),
            box["y"] + MARGIN + y * (box["height"] - 2 * MARGIN),
        )
        for image, x, y in zip(reply["images"], reply["x"], reply["y"], strict=True)
    }


def draw_lasso(page, points):
    xs, ys = zip(*points, strict=True)
    left, right, top, bottom = min(xs) - 8, max(xs) + 8, min(ys) - 8, max(ys) + 8
    page.keyboard.down("Shift")
    page.mouse.move(left, top)
    page.mouse.down()
    for corner in ((right, top), (right, bottom), (left, bottom)):
        page.mouse.move(*corner)
    page.mouse.up()
    page.keyboard.up("Shift")


def test_selections_by_lasso_and_by_key_take_edits(page, tmp_path, monkeypatch):
    monkeypatch.setattr(map_layout, "MIN_TSNE_POINTS", 3)
    monkeypatch.setattr(pool_map, "IMAGES_PER_PAGE", 5)
    with serve_patterns(tmp_path) as api:
        api.request_json("PATCH", "classes/1", name=MARKUP)
        page.emulate_media(reduced_motion="reduce")
        open_page(page, api, "map")
        legend = page.locator("#legend span")
        selected = page.locator("#selected")
        expect(legend).to_have_text([MARKUP, "class 2", "class 3"])
        positions = locate_images(page, api)
        expect(page.locator("#map-status")).to_have_text("36 images")
        page.mouse.move(*positions[1])
        expect(page.locator("#map-preview")).to_have_text(MARKUP)

        # An edit covers the images that have no tile, and not those that were deselected.
        draw_lasso(page, [positions[image] for image in range(2, 37, 3)])
        expect(selected).to_have_text("12 selected")
        expect(page.locator(".tile")).to_have_count(5)
        spared = int(page.locator(".tile img").first.get_attribute("data-image"))
        page.locator(".tile").first.click()
        with expect_toast(page, "Marked 11 images as junk"):
            page.keyboard.press("j")
        junk = {image for image, row in api.get_labels().items() if row["source"] == "none"}
        assert junk == set(range(2, 37, 3)) - {spared}
        expect(page.locator("#map-status")).to_have_text("25 images")
        with expect_toast(page, "Undone"):
            page.keyboard.press("Control+z")
        expect(page.locator("#map-status")).to_have_text("36 images")

        for key in ("-", "-", "0"):
            page.keyboard.press(key)
        box = page.locator("#map").bounding_box()
        x_steps = round((positions[3][0] - box["x"] - box["width"] / 2) / 30)
        y_steps = round((positions[3][1] - box["y"] - box["height"] / 2) / 30)
        keys = ["ArrowRight"] * x_steps + ["ArrowLeft"] * -x_steps
        keys += ["ArrowDown"] * y_steps + ["ArrowUp"] * -y_steps
        for key in (*keys, "Space"):
            page.keyboard.press(key)
        expect(page.locator(".tile .badge").first).to_have_text("class 3")
        page.keyboard.press("Escape")
        expect(selected).to_be_empty()

        for key in ("Tab", "ArrowDown", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(selected).to_have_text("12 selected")
        page.keyboard.press("m")
        page.get_by_label("Find a class").fill("class 2")
        with expect_toast(page, "Moved 12 images to class 2"):
            page.keyboard.press("Enter")
        expect(legend).to_have_text(["class 2", MARKUP])

        page.select_option("#color-by", label="subdirectory")
        expect(legend).to_have_count(3)
        page.goto(f"{api.pages}map?where=subdirectory={legend.first.text_content()}")
        expect(page.locator("#map-status")).to_have_text("12 images")
