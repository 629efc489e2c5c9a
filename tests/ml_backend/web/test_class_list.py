"""Many classes through the API: bulk edits, orders, tiny classes, queues and junk."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from bfal_core.recorder import Recorder
from ml_backend.project import snapshot
from ml_backend.review.classes import ClassOverview, get_class_overview
from ml_backend.review.search import find_confident_matches
from tests.catalogues import write_catalogue
from tests.e2e.helpers import wait_until
from tests.offline import fill_log, fill_pool, serve_offline, serve_patterns

# Classes 1 and 3 are close, as are 2 and 4. Class 5 has one image, and task 62 is like no class.
CLASS_CENTRES = np.array([[9, 0, 3, 0], [0, 9, 0, 3], [9, 0, -3, 0], [0, 9, 0, -3]])
CLASS_SIZES = {1: 20, 2: 16, 3: 14, 4: 10}
TINY_CLASS_TASK = 61
OUTLIER_TASK = 62


@pytest.fixture
def api(tmp_path):
    other_tasks = Counter(CLASS_SIZES) - Counter(CLASS_SIZES.keys())
    class_ids = np.array([*CLASS_SIZES, *other_tasks.elements()])
    features = np.random.default_rng(0).normal(0, 0.3, (OUTLIER_TASK, 16)).astype(np.float32)
    features[: len(class_ids), :4] += CLASS_CENTRES[class_ids - 1]
    features[TINY_CLASS_TASK - 1, 4] = 9
    features[OUTLIER_TASK - 1, [0, 2, 5]] = (9, 3, 15)
    urls = (f"/data/local-files/?d=photos/{row}.jpg" for row in range(len(features)))
    fill_pool(tmp_path, urls, lambda task: features[task - 1])
    founders = {class_id: class_id for class_id in CLASS_SIZES} | {5: TINY_CLASS_TASK}
    fill_log(tmp_path, founders, [(TINY_CLASS_TASK, task, "no") for task in CLASS_SIZES])
    with serve_offline(tmp_path) as api:
        yield api


def list_field(api, field, route="classes"):
    return [entry[field] for entry in api.request_json("GET", route)]


def list_visible_tabs(api):
    navigation = re.search(r"<nav>(.*?)</nav>", api.get(api.pages).text, re.DOTALL)[1]
    return re.findall(r"(?<!hidden)>(\w+)</a>", navigation)


def record_model_updates(monkeypatch):
    """Return a list that gains the entries of each update of the model."""
    updates = []
    revise_model = Recorder.revise_model

    def record_update(self, entries, *arguments):
        updates.append(entries)
        revise_model(self, entries, *arguments)

    monkeypatch.setattr(Recorder, "revise_model", record_update)
    return updates


def test_classes_are_ordered_and_tiny_classes_are_folded(api):
    assert list_field(api, "id", "classes?sort=size") == [1, 2, 3, 4, 5]
    assert list_field(api, "id", "classes?sort=smallest") == [5, 4, 3, 2, 1]
    ordered_ids = list_field(api, "id", "classes?sort=similarity")
    assert [abs(ordered_ids.index(i) - ordered_ids.index(i + 2)) for i in (1, 2)] == [1, 1]

    assert list_field(api, "tiny") == [False, False, False, False, True]
    page = api.get(f"{api.pages}classes?sort=precision").text
    assert "4 classes, 0 named" in page and "1 tiny class with 1 image" in page
    assert 'data-class="5"' not in page
    assert "4 still to name" in api.get(api.pages).text
    api.request_json("PATCH", "classes/5", name="rare")
    api.request_json("POST", "classes", images=[OUTLIER_TASK])
    assert not any(list_field(api, "tiny"))


def test_report_has_a_gallery_of_tiny_classes_and_no_precision_for_one_image(api):
    report = api.get("export/report").text
    assert "4 without a name, besides 1 tiny class" in report
    assert "1 image in 1 unnamed class" in report and 'id="class-5"' not in report
    api.request_json("PATCH", "classes/5", name="rare")
    report = api.get("export/report").text
    assert "Tiny classes" not in report and "1 edit on the review pages" in report
    assert "<small>one image</small>" in report.partition('id="class-5"')[2]


def test_a_probably_wrong_image_is_not_typical_once_the_others_are_confirmed(api):
    overview = get_class_overview(api.project)
    uncertain_row, *other_rows = overview.get_rows(1, "doubtful")
    api.request_json(
        "POST",
        "classes/1/images",
        images=[api.project.pool.get_task_id(int(row)) for row in other_rows],
    )
    overview = get_class_overview(api.project)
    confidence = overview.snapshot.confidence.copy()
    confidence[uncertain_row] = 0.4
    overview = ClassOverview(replace(overview.snapshot, confidence=confidence))
    rows = overview.get_rows(1, "typical").tolist()
    assert rows.index(uncertain_row) > max(map(rows.index, other_rows))


def test_merged_namesakes_are_summarized_by_their_count(api):
    for class_id in (1, 2, 3):
        api.request_json("PATCH", f"classes/{class_id}", name="cat")
    merge = api.request_json("POST", "classes/1/merge", other=[2, 3])
    assert merge["summary"].startswith("Merged 3 classes named “cat”")


def test_merging_several_classes_is_one_edit_and_its_undo_is_counted(api, monkeypatch):
    api.request_json("PATCH", "classes/4", name="cat")
    before = api.get_labels()
    updates = record_model_updates(monkeypatch)
    merge = api.request_json("POST", "classes/1/merge", other=[3, 4, 3])
    assert merge["summary"] == "Merged class 1, class 3 and “cat” as “cat”"
    assert list_field(api, "id") == [2, 4, 5] and list(map(len, updates)) == [2]
    assert api.post("classes/1/merge", json={"other": [3, 4]}).status_code == 404
    assert api.post("classes/2/merge", json={"other": [2]}).status_code == 409

    moved_count = sum(row["class_id"] in ("1", "3") for row in before.values())
    for _ in range(2):
        assert api.request_json("POST", f"edits/{merge['id']}/undo")["relabelled"] == moved_count
    assert api.get_labels() == before
    assert f"Undone, which relabelled {moved_count} images" in api.get(f"{api.pages}history").text


def test_duplicates_leave_their_queue_when_marked_as_different(api):
    for class_id in (1, 3):
        api.request_json("PATCH", f"classes/{class_id}", name="cat")
    assert api.request_json("GET", "duplicates")[0] == {"classes": [1, 3], "chance": None}
    class_ids = list_field(api, "id"), list_field(api, "size")
    edit = api.request_json("POST", "classes/3/separate", other=1)
    assert [1, 3] not in list_field(api, "classes", "duplicates")
    assert (list_field(api, "id"), list_field(api, "size")) == class_ids
    assert api.post("classes/1/separate", json={"other": 3}).status_code == 409
    api.request_json("POST", f"edits/{edit['id']}/undo")
    assert [1, 3] in list_field(api, "classes", "duplicates")


def test_duplicates_are_paged_and_filtered(tmp_path):
    def list_shown_ids(query):
        return re.findall(r'href="class\?id=(\d+)', api.get(f"{api.pages}duplicates?{query}").text)

    with serve_patterns(tmp_path, each=4) as api:
        for class_id in (1, 2, 3):
            api.request_json("PATCH", f"classes/{class_id}", name="cat")
        assert [list_shown_ids(f"page={page}") for page in (1, 2)] == [["1", "2"], ["1", "3"]]
        assert list_shown_ids("where=subdirectory=kind 0&where=subdirectory=kind 2") == ["1", "3"]


def test_decided_duplicates_make_room_for_those_beyond_the_limit(api, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_LOOKALIKES", 1)
    api.request_json("POST", "classes/1/separate", other=2)
    [(first, second, _)] = api.project.get_snapshot().lookalikes
    api.request_json("POST", f"classes/{first}/separate", other=second)
    [pair] = api.project.get_snapshot().lookalikes
    assert set(pair[:2]) not in ({1, 2}, {first, second})


@pytest.mark.parametrize("images", [[10], [10, 11, 12]], ids=["split", "division"])
def test_a_new_class_gets_its_name_in_the_same_edit(api, images):
    edit = api.request_json("POST", "classes", images=images, name=" big  cat")
    assert api.request_json("GET", f"classes/{edit['class_id']}")["name"] == "big cat"
    assert {api.get_labels()[image]["class_name"] for image in images} == {"big cat"}
    api.request_json("POST", f"edits/{edit['id']}/undo")
    assert not any(list_field(api, "name"))


def test_an_outlier_becomes_junk_and_returns(api):
    assert set(list_field(api, "task_id", "outliers")[:2]) == {OUTLIER_TASK, TINY_CLASS_TASK}
    assert "History" not in list_visible_tabs(api)
    api.request_json("POST", "junk", images=[OUTLIER_TASK, 10])
    assert OUTLIER_TASK not in list_field(api, "task_id", "outliers")
    assert sorted(list_field(api, "task_id", "junk")) == [10, OUTLIER_TASK]
    assert {"History", "Names", "Suspects"} & set(list_visible_tabs(api)) == {"History"}

    edit = api.request_json("POST", "junk/restore", images=[10])
    assert list_field(api, "task_id", "junk") == [OUTLIER_TASK] and api.get_class_id(10) == 1
    assert api.post("junk/restore", json={"images": [10]}).status_code == 409
    assert api.request_json("POST", f"edits/{edit['id']}/undo")["relabelled"] == 1
    assert api.get_labels()[10]["unlabelled_reason"] == "junk"


def test_exports_tell_junk_from_unreadable(tmp_path):
    with serve_patterns(tmp_path, each=4) as api:
        assert "unlabelled_reason" not in api.get_table()[0]
        api.request_json("POST", "junk", images=[7])
    (tmp_path / "files" / "photos" / "kind 1" / "8.png").write_bytes(b"not an image")
    with serve_offline(tmp_path / "data", tmp_path / "files") as api:
        wait_until("the damaged file to be read", api.project.pool.get_unreadable_images)
        labels = api.get_labels()
        reasons = ["junk", "unreadable", ""]
        assert [labels[task]["unlabelled_reason"] for task in (7, 8, 9)] == reasons
        tasks = api.request_json("GET", "export?format=label-studio")
        assert [task["data"].get("unlabelled_reason", "") for task in tasks[6:9]] == reasons


def test_confident_names_are_accepted_as_one_edit(tmp_path, monkeypatch):
    file = write_catalogue(tmp_path, {"Zero": 0, "One": 1, "Two": 2, "Nine": 9})
    with serve_patterns(tmp_path, kinds=4, classes=file) as api:
        wait_until("the catalogue", api.project.namer.get_embedded_catalogue)
        api.request_json("PATCH", "classes/3", name="mine")
        api.project.get_snapshot()
        updates = record_model_updates(monkeypatch)
        edit = api.request_json("POST", "catalogue/accept")
        assert (edit["summary"], edit["names"]) == (
            "Accepted 2 suggested names",
            {"1": "Zero", "2": "One"},
        )
        assert list_field(api, "name") == ["Zero", "One", "mine", None]
        assert [len(entries) for entries in updates if entries] == [2]
        assert api.post("catalogue/accept").status_code == 409
        api.request_json("POST", f"edits/{edit['id']}/undo")
        assert list_field(api, "name") == [None, None, "mine", None]


def test_a_name_is_confident_only_if_it_is_clear_and_no_larger_class_fits_better():
    scores = np.array([[5, 0, 0], [4, 0, 0], [9, 0, 0], [0, 3, 3], [-1, -9, -9]], np.float32)
    is_confident = find_confident_matches(scores, np.array([9, 9, 1, 9, 9]))
    assert np.argwhere(is_confident).tolist() == [[0, 0]]
