"""The API, on three kinds of twelve images. Task t is of kind (t - 1) % 3."""

import io
import json

import pytest
from PIL import Image

from tests.offline import add_answers, make_pattern_image, serve_patterns


@pytest.fixture
def api(tmp_path):
    with serve_patterns(tmp_path) as api:
        yield api


def test_status_classes_and_export_agree(api):
    classes = api.request_json("GET", "classes")
    status = api.request_json("GET", "status")
    rows = api.get_table()
    assert (status["images"], status["embedded"], status["answers"]) == (36, 36, 5)
    assert (status["classes"], status["confirmed"], status["audit"]) == (len(classes), 6, None)
    label_columns = ["task_id", "image", "class_id", "class_name", "confidence", "source"]
    assert list(rows[0]) == [*label_columns, "subdirectory", "date_added"]
    assert [row["source"] for row in rows] == ["confirmed"] * 6 + ["inferred"] * 30
    for summary in classes:
        members = {m["task_id"] for m in api.request_json("GET", f"classes/{summary['id']}/images")}
        assert members == {int(r["task_id"]) for r in rows if r["class_id"] == str(summary["id"])}
        assert len(members) == summary["size"] and len({task % 3 for task in members}) == 1
    lines = [json.loads(line) for line in api.get("export?format=jsonl").text.splitlines()]
    assert [{k: "" if v is None else str(v) for k, v in line.items()} for line in lines] == rows
    assert api.get_table(paths=True)[0]["image"] == "kind 0/1.png"
    confidences = [
        m["confidence"] for m in api.request_json("GET", "classes/1/images?order=doubtful")
    ]
    assert confidences == sorted(confidences) and len(confidences) > 1


def test_filters(api):
    api.request_json("POST", "junk", images=[36])
    rows = api.get_table()
    assert (rows[-1]["class_id"], rows[-1]["source"]) == ("", "none")
    assert api.get_table(source=["confirmed", "none"]) == rows[:6] + rows[-1:]
    threshold = sorted(float(row["confidence"]) for row in rows[6:-1])[15]
    expected = rows[:6] + [row for row in rows[6:-1] if float(row["confidence"]) >= threshold]
    assert api.get_table(min_confidence=threshold) == expected


def test_an_export_uses_one_snapshot(api):
    before = api.get("export").content
    with api.get("export", stream=True) as response:
        api.request_json("PATCH", "classes/1", name="late")
        assert response.content == before
    assert api.get_labels()[1]["class_name"] == "late"


def test_names_merge_and_undo(api):
    before = api.get_labels()
    assert api.request_json("PATCH", "classes/1", name="  Red   apple ")["name"] == "Red apple"
    assert api.request_json("PATCH", "classes/1", name="Red apple")["edit"] is None
    assert api.request_json("PATCH", "classes/2", name="red APPLE")["namesakes"] == [1]
    api.request_json("POST", "audit", size=5)
    assert {"classes": [1, 2], "chance": None} in api.request_json("GET", "audit")["duplicates"]
    merged = api.request_json("POST", "classes/1/merge", other=2)
    assert api.get_class_id(1) == api.get_class_id(2) == merged["class_id"]
    assert api.get(f"classes/{3 - merged['class_id']}").status_code == 404
    for edit in api.request_json("GET", "edits"):
        assert api.request_json("POST", f"edits/{edit['id']}/undo")["undone"]
    after = api.get_labels()
    assert [after[task] | {"confidence": 0} for task in range(1, 7)] == [
        before[task] | {"confidence": 0} for task in range(1, 7)
    ]


def test_corrections_outweigh_a_later_answer(api):
    new = api.request_json("POST", "classes", images=[7, 10])["class_id"]
    assert api.request_json("POST", "classes/2/images", images=[4])["action"] == "move"
    assert api.request_json("POST", "classes/3/images", images=[9, 12])["action"] == "confirm"
    add_answers(api.project.store, [(4, 2, "no"), (9, 3, "no"), (7, 1, "yes")])
    labels = api.get_labels()
    assert [int(labels[task]["class_id"]) for task in (4, 9, 12, 7, 10)] == [2, 3, 3, new, new]
    assert {labels[task]["source"] for task in (4, 9, 12, 7, 10)} == {"confirmed"}
    assert new not in (1, 2, 3)


def test_a_class_of_junk_is_gone_until_the_undo(api):
    edit = api.request_json("POST", "junk", images=list(range(1, 37, 3)))
    assert 1 not in [summary["id"] for summary in api.request_json("GET", "classes")]
    assert api.post("classes/2/images", json={"images": [1]}).status_code == 409
    api.request_json("POST", f"edits/{edit['id']}/undo")
    assert api.get_class_id(1) == 1


def test_an_audit_scores_the_labels_from_before_its_answers(api):
    def answer_open_draws():
        draws = api.project.store.audits.get_unasked_draws()
        pairs = [(api.get_task_id(draw.image), api.get_task_id(draw.sample)) for draw in draws]
        assert api.request_json("GET", "audit")["waiting"] == len({query for query, _ in pairs})
        api.add_answers(*((q, s, "no" if (q - s) % 3 else "yes") for q, s in pairs))
        return pairs

    api.request_json("POST", "classes/1/images", images=[35])  # a wrong label
    audit = api.request_json("POST", "audit", size=100)
    assert (audit["images"], audit["accuracy"], audit["measure"]) == (36, None, "accuracy")
    draws = [draw for draw in api.project.list_draws(1) if draw.rank == 0]
    own_pairs = [(api.get_task_id(draw.image), api.get_task_id(draw.sample)) for draw in draws]
    wrong_images = {query for query, sample in own_pairs if (query - sample) % 3}
    assert (35, 1) in answer_open_draws()
    api.request_json("POST", "classes/2/images", images=[35])
    repeats = answer_open_draws()
    assert {query for query, _ in repeats} >= wrong_images and (35, 1) not in repeats
    while answer_open_draws():
        pass
    score = api.request_json("GET", "status")["audit"]
    wrong = len(wrong_images) + score["duplicated"]
    assert (score["right"], score["wrong"], score["waiting"]) == (36 - wrong, wrong, 0)
    assert score["low"] < score["accuracy"] < score["high"] < 1
    assert score["accuracy"] == pytest.approx(1 - wrong / 36)
    # A plan offers no more draws than the pool has images.
    assert api.request_json("GET", "audit/plan?claim=0.8")["draws"] <= 36
    assert api.request_json("GET", "audit/plan?claim=0.95")["draws"] is None


def test_an_audit_does_not_wait_for_junk(api):
    waiting = api.request_json("POST", "audit", size=100)["waiting"]
    draws = api.project.list_draws(1)
    no_sample = {draw.image for draw in draws} - {draw.sample for draw in draws}
    api.request_json("POST", "junk", images=[api.get_task_id(min(no_sample))])
    assert api.request_json("GET", "audit")["waiting"] == waiting - 1


def test_raw_answers_and_annotators(api):
    api.request_json("POST", "classes/1/images", images=[7])
    add_answers(api.project.store, [(7, 1, "no"), (10, 1, "yes"), (8, 2, "unsure")], annotator=9)
    last = api.get_table("answers")[-1]
    assert (last["query_task_id"], last["sample_task_id"], last["answer"]) == ("8", "2", "unsure")
    assert (last["annotator_id"], last["seconds"]) == ("9", "1.5")
    counts = [(a["name"], a["answers"], a["unsure"]) for a in api.request_json("GET", "annotators")]
    assert counts == [("User 1", 5, 0), ("User 9", 3, 1)]


def test_images_and_classifying(api, tmp_path):
    original = tmp_path / "files/photos/kind 0/1.png"
    assert api.get("images/1/original").content == original.read_bytes()
    for route in ("images/1/thumbnail", "images/1/thumbnail?large=true"):
        assert Image.open(io.BytesIO(api.get(route).content)).format == "JPEG"
    original.unlink()
    assert api.get("images/1/original").status_code == 502
    api.request_json("PATCH", "classes/2", name="second")
    make_pattern_image(1, seed=999).save(new := io.BytesIO(), "PNG")
    prediction = api.post("classify", files={"file": new.getvalue()}).json()
    assert (prediction["class_id"], prediction["class_name"]) == (2, "second")
    make_pattern_image(7, seed=1).save(unknown := io.BytesIO(), "PNG")
    assert api.post("classify", files={"file": unknown.getvalue()}).json()["class_id"] is None
    assert api.post("classify", files={"file": b"text"}).status_code == 415


def test_bad_requests_get_one_line_and_change_nothing(api):
    huge = 10**30
    for status, method, route, body in [
        (404, "GET", "../9/status", None),
        (404, "GET", f"classes/{huge}", None),
        (404, "GET", f"images/{huge}/thumbnail", None),
        (404, "POST", f"edits/{huge}/undo", None),
        (404, "POST", "junk", {"images": [1, huge]}),
        (404, "GET", "audit", None),
        (409, "POST", "classes/1/merge", {"other": 1}),
        (422, "GET", "export?format=xlsx", None),
        (422, "GET", "export?min_confidence=nan", None),
        (422, "POST", "junk", {"images": []}),
        (422, "POST", "audit", {"sise": 5}),
        (422, "PATCH", "classes/1", {"name": "two\nlines"}),
        (422, "PATCH", "classes/1", {"name": "\ud800"}),
        (413, "PATCH", "classes/1", {"name": "x" * 2**20}),
        (502, "POST", "predictions", {}),
    ]:
        response = api.request(method, route, json=body)
        assert (response.status_code, type(response.json()["detail"])) == (status, str), route
    assert api.request_json("GET", "edits") == []
