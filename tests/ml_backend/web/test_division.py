"""Dividing a class through the API."""

from ml_backend.store.backup import restore_backup, write_backup
from tests.offline import serve_offline, serve_patterns

KIND_1, KIND_2 = set(range(1, 37, 3)), set(range(2, 37, 3))


def get_class_images(api, class_id):
    return {task for task, row in api.get_labels().items() if row["class_id"] == str(class_id)}


def test_a_division_by_proposed_subgroups_survives_a_restore_and_is_undone(tmp_path):
    with serve_patterns(tmp_path) as api:
        class_id = api.request_json("POST", "classes/1/merge", other=2)["class_id"]
        api.request_json("PATCH", f"classes/{class_id}", name="<b>grass</b>")
        api.request_json("POST", f"classes/{class_id}/images", images=sorted(KIND_1 | KIND_2))
        subgroups = api.request_json("GET", f"classes/{class_id}/subgroups?count=2")
        examples = [group["images"][:3] for group in subgroups]
        remaining, part = sorted(examples, key=lambda images: images[0] in KIND_2)
        assert [group["size"] for group in subgroups] == [12, 12]
        assert "&lt;b&gt;grass" in api.get(f"{api.pages}divide?id={class_id}").text

        body = {"parts": [part], "remaining": remaining}
        edit = api.request_json("POST", f"classes/{class_id}/divide", **body)
        assert "into 2 classes and reopened 18 confirmed images" in edit["summary"]
        assert api.post(f"classes/{class_id}/divide", json=body).status_code == 409
        [new_id] = edit["class_ids"]
        other = min(KIND_2 - set(part))
        api.add_answers((other, remaining[0], "no"), (other, part[0], "yes"))
        write_backup(tmp_path / "data", tmp_path / "backup.zip")
        api.request_json("POST", f"edits/{edit['id']}/undo")

    restore_backup(tmp_path / "backup.zip", tmp_path / "data")
    with serve_offline(tmp_path / "data", tmp_path / "files") as api:
        assert get_class_images(api, class_id) == KIND_1
        assert get_class_images(api, new_id) == KIND_2
        assert api.request_json("GET", f"classes/{new_id}")["confirmed"] == 4
        api.request_json("POST", f"edits/{edit['id']}/undo")
        restored = api.request_json("GET", f"classes/{class_id}")
        assert restored["name"] == "<b>grass</b>"
        assert restored["size"] == restored["confirmed"] == 24
        assert api.request_json("GET", "edits")[1]["answers_against"] == 0


def test_a_bad_division_changes_nothing(tmp_path):
    with serve_patterns(tmp_path) as api:
        for class_id, parts, status, cause in [
            (1, [], 422, "parts"),
            (1, [[2]], 409, "must be in class 1"),
            (1, [[4], [4]], 409, "images in common"),
            (1, [[999]], 404, "999"),
            (99, [[4]], 404, "99"),
        ]:
            reply = api.post(f"classes/{class_id}/divide", json={"parts": parts})
            assert (reply.status_code, cause in reply.json()["detail"]) == (status, True)
        assert api.request_json("GET", "edits") == []
