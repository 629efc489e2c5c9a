"""The pages' empty and error states, and their chart. tests/e2e/ has them in a browser."""

import errno
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import pytest

from ml_backend.review import corrections
from ml_backend.web.pages import overview
from ml_backend.web.pages.charts import CHART_HEIGHT, CHART_WIDTH, build_step_chart
from tests.e2e.helpers import wait_until
from tests.offline import add_answers, serve_offline, serve_patterns


def test_before_there_are_images(tmp_path):
    with serve_offline(tmp_path) as api:
        for route, text in {
            "": "No answers yet",
            "classes": "No classes yet",
            "audit": "nothing to audit",
            "history": "No edits yet",
            "export": "No image has a class yet",
        }.items():
            page = api.get(api.pages + route)
            assert page.status_code == 200 and text in page.text, route
        assert api.get(api.url).url == api.pages
        assert api.post("audit", json={}).status_code == 409
        assert api.request_json("GET", "classes") == api.get_table() == []
        api.backend._problems[7] = "its <log> is damaged"
        assert "its &lt;log&gt; is damaged" in api.get(api.url).text


def test_a_browser_may_keep_scripts_and_styles_but_no_page(tmp_path):
    with serve_offline(tmp_path) as api:
        page = api.get(api.pages + "classes")
        assert page.headers["Cache-Control"] == "no-store"
        links = re.findall(r'"([^"]+\.(?:css|js))"', page.text)
        assert len(links) > 1
        for url in (urljoin(page.url, link) for link in links):
            assert "immutable" in api.get(url).headers["Cache-Control"]
            assert api.get(re.sub(r"static/\w+", "static/older", url)).status_code == 404


def test_failures_are_pages(tmp_path, monkeypatch):
    with serve_patterns(tmp_path) as api:
        monkeypatch.setattr(overview, "build_annotator_reports", lambda _: 1 / 0)
        for route, status, text in [
            ("class?id=99", 404, "There is no class 99"),
            ("class?id=x", 422, "not valid"),
            ("../9/", 404, "no pair project 9"),
            ("", 500, "Its log has the cause"),
            ("class?id=1&page=99", 200, "Class 1"),
            ("classes?q=zebra", 200, "No class matches"),
        ]:
            page = api.get(api.pages + route)
            assert page.status_code == status and text in page.text, route
        reference = api.get(f"{api.url}/docs").text
        assert "min_confidence" in reference and 'src="http' not in reference


@pytest.mark.parametrize("answers", [1, 5, 6, 99, 100, 101, 12_345])
def test_the_chart_holds_its_points(answers):
    chart = build_step_chart([(x, x // 3) for x in range(answers)], answers)
    (right, max_x) = chart.x_ticks[-1]
    (top, max_y) = chart.y_ticks[-1]
    assert (right, top, chart.y_ticks[0]) == (CHART_WIDTH, 0, (CHART_HEIGHT, 0))
    assert answers <= max_x <= 2 * answers and max_y >= (answers - 1) // 3
    assert len(chart.x_ticks) <= 6 and len(chart.path) < 10_000


def test_the_chooser_offers_the_exact_name_first(tmp_path):
    with serve_patterns(tmp_path, kinds=5) as api:
        for class_id, name in enumerate(["armchair", "windsor chair", "chairs", "Chair"], 2):
            api.request_json("PATCH", f"classes/{class_id}", name=name)
        offered = api.get(f"{api.pages}class-choices?besides=1&q=chair").text
        assert re.findall("<b>(.*?)</b>", offered) == [
            "Chair",
            "chairs",
            "windsor chair",
            "armchair",
        ]
        for query, is_new in (
            ("image=1&q=chai", True),
            ("image=1&q=CHAIRS", False),
            ("q=a", False),
        ):
            assert (
                "New class" in api.get(f"{api.pages}class-choices?besides=1&{query}").text
            ) == is_new


def test_only_an_address_that_names_the_content_may_be_cached(tmp_path):
    with serve_patterns(tmp_path) as api:
        by_task = api.get("images/1/thumbnail")
        item = api.project.pool.get_item_for_task(1)
        by_content = api.get(f"items/{item}/thumbnail")
        assert by_task.content == by_content.content
        assert by_task.headers["Cache-Control"] == "no-store"
        assert "max-age" in by_content.headers["Cache-Control"]
        page = api.get(f"{api.pages}class?id=1&order=typical").text
        assert f"items/{item}/thumbnail" in page and "/images/" not in page


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with serve_patterns(tmp_path) as api:
        monkeypatch.setattr(corrections, "mark_junk", raise_disk_full)
        response = api.post("junk", json={"images": [7]})
        assert response.status_code == 507 and "disk" in response.json()["detail"]


def test_pages_wait_for_edits_but_not_for_answers(tmp_path):
    routes = ("", "classes", "class?id=1", "audit", "history", "export", "suspects")

    def count_confirmed():
        pages = [api.get(api.pages + route, timeout=60).text for route in routes]
        return int(re.search(r"<b>(\d+)</b> confirmed by", pages[0])[1])

    with serve_patterns(tmp_path) as api, ThreadPoolExecutor(1) as caller:
        before = count_confirmed()
        busy = threading.Event()
        release = threading.Event()
        caller.submit(api.project.call_learner, lambda _: (busy.set(), release.wait()))
        try:
            busy.wait()
            add_answers(api.project.store, [(7, 1, "yes")], pool=api.project.pool)
            assert count_confirmed() == before
        finally:
            release.set()
        wait_until("the answer to show", lambda: count_confirmed() == before + 1)
        api.request_json("POST", "classes/1/images", images=[10])
        assert count_confirmed() == before + 2
