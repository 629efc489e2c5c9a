"""Edits persist: sequences through the API, each checked again after a restart.

Task t is of kind (t - 1) % 3. Class k begins with the tasks k and k + 3 confirmed.
"""

import shutil
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from bfal_core import edits
from ml_backend.project.recording import record_task
from ml_backend.review import corrections
from tests.e2e.helpers import wait_until
from tests.offline import add_answers, fill_pool, serve_offline, serve_patterns


class Admin:
    def __init__(self, directory, stack):
        self.directory = directory
        self._stack = stack
        self.api = stack.enter_context(serve_patterns(directory))

    def restart_server(self, while_stopped=lambda: None):
        self._stack.close()
        while_stopped()
        self.api = self._stack.enter_context(
            serve_offline(self.directory / "data", self.directory / "files")
        )

    def get_state(self):
        return self.api.get_table(), self.api.request_json("GET", "status")["should_stop"]

    def get_label(self, image):
        row = self.api.get_labels()[image]
        return int(row["class_id"]), row["class_name"], row["source"]

    def find_named(self, name):
        return {image for image, row in self.api.get_labels().items() if row["class_name"] == name}

    def rename_class(self, class_id, name):
        self.api.request_json("PATCH", f"classes/{class_id}", name=name)
        return self.api.request_json("GET", "edits")[0]

    def merge_classes(self, class_id, other):
        return self.api.request_json("POST", f"classes/{class_id}/merge", other=other)

    def move_images(self, images, class_id):
        return self.api.request_json("POST", f"classes/{class_id}/images", images=images)

    def split_images(self, images):
        return self.api.request_json("POST", "classes", images=images)

    def undo_edit(self, edit):
        return self.api.post(f"edits/{edit['id']}/undo")

    def set_choice(self, task, name):
        project = self.api.project
        project.store.set_choice(task, project.pool.get_item_for_task(task), name)


def get_images_of_kind(number):
    return set(range(number, 37, 3))


@pytest.fixture
def admin(tmp_path):
    with ExitStack() as stack:
        yield (admin := Admin(tmp_path, stack))
        before = admin.get_state()
        admin.restart_server()
        assert admin.get_state() == before


def test_larger_class_keeps_its_name_and_the_join_is_reported(admin):
    admin.api.add_answers((7, 10, "yes"), (7, 1, "no"))
    small_class_id = admin.get_label(7)[0]
    admin.api.add_answers(*((image, 1, "yes") for image in (13, 16, 19, 22, 25, 28)))
    admin.rename_class(1, "schooner")
    admin.rename_class(small_class_id, "misc")
    admin.api.add_answers((10, 4, "yes"), (7, 13, "yes"))
    assert admin.find_named("schooner") == get_images_of_kind(1)
    assert corrections.describe_automatic_merges(admin.api.project) == [
        "Answers joined “misc” to “schooner”"
    ]


def test_a_merge_holds_all_of_both_classes_against_earlier_and_later_answers(admin):
    admin.api.add_answers((5, 4, "no"), (8, 1, "no"))
    merge = admin.merge_classes(1, 2)
    admin.api.add_answers((2, 4, "no"), (5, 1, "no"))
    assert {
        admin.get_label(image)[0] for image in get_images_of_kind(1) | get_images_of_kind(2)
    } == {merge["class_id"]}
    assert admin.api.project.editor.count_disputes() == {merge["id"]: 2}


def test_a_split_stays_apart_from_a_class_that_an_answer_opens_just_before(admin, monkeypatch):
    def split_after_answers(learner, rows, split=edits.split):
        # This runs on the learner thread, so it must not wait for a snapshot.
        project = admin.api.project
        add_answers(project.store, [(8, 11, "yes"), (8, 2, "no")], pool=project.pool)
        return split(learner, rows)

    monkeypatch.setattr(edits, "split", split_after_answers)
    split = admin.split_images([7, 10])
    assert (
        admin.get_label(7)[0]
        == admin.get_label(10)[0]
        == split["class_id"]
        != admin.get_label(8)[0]
    )
    admin.rename_class(split["class_id"], "kitten")
    assert admin.undo_edit(split).status_code == 409


def test_a_class_outlives_its_images(admin):
    admin.rename_class(1, "motorbike")
    admin.api.request_json("POST", "junk", images=[1])
    admin.move_images([4], 2)
    assert (
        admin.find_named("motorbike") == get_images_of_kind(1) - {1, 4}
        and admin.get_label(7)[0] == 1
    )
    for task in (3, 9):
        admin.set_choice(task, "lamp")
    assert admin.find_named("lamp") == get_images_of_kind(3)
    admin.api.project.store.delete_choice(3, keep_label=False)
    assert admin.find_named("lamp") == get_images_of_kind(3) and admin.get_label(9)[0] == 3


def test_an_undo_undoes_its_own_edit_whatever_came_later(admin):
    before = admin.get_state()
    merge = admin.merge_classes(1, 2)
    move = admin.move_images([5], 3)
    admin.restart_server()
    assert admin.undo_edit(merge).ok
    assert [admin.get_label(image)[0] for image in (1, 2, 5, 8)] == [1, 2, 3, 2]
    rename = admin.rename_class(1, "cat")
    split = admin.split_images([7])
    assert admin.undo_edit(rename).ok and not admin.find_named("cat")
    assert admin.undo_edit(move).ok and admin.undo_edit(split).ok
    assert admin.get_state() == before


def test_an_undo_says_what_depends_on_it_and_can_take_both_back(admin):
    before = admin.get_state()
    split = admin.split_images([7, 10])
    admin.rename_class(split["class_id"], "kitten")
    refused = admin.undo_edit(split)
    assert refused.status_code == 409 and "“kitten”" in refused.json()["detail"]
    assert admin.find_named("kitten") >= {7, 10}
    corrections.undo_edit(admin.api.project, split["id"], with_dependents=True)
    assert [edit["undone"] for edit in admin.api.request_json("GET", "edits")] == [True, True]
    assert admin.get_state() == before


def test_an_edited_annotation_among_conflicting_votes(admin):
    admin.api.add_answers((7, 1, "no"), (7, 2, "yes"), (7, 3, "yes"))
    admin.get_state()
    project = admin.api.project
    first = next(answer for answer in project.iter_answers() if answer.query == 7)
    result = [{"from_name": "same", "value": {"choices": ["yes"]}}]
    pairs = project.store.pairs
    (stored,) = pairs.list_annotations(pairs.get_task(first.task).key)
    edited = {
        "id": first.annotation,
        "result": result,
        "created_at": datetime.fromtimestamp(stored.annotation.created_at, UTC).isoformat(),
        "updated_at": "2100-01-01T00:00:00Z",
    }
    record_task(project.store, {"id": first.task, "annotations": [edited]}, 0)
    assert [answer.verdict for answer in project.iter_answers() if answer.query == 7] == ["yes"] * 3
    assert admin.get_label(7)[2] == "confirmed"


def test_a_name_means_the_class_that_has_it_now(admin):
    admin.set_choice(2, "cat")
    admin.rename_class(admin.get_label(2)[0], "dog")
    admin.api.add_answers((7, 2, "no"), name="cat")
    assert admin.find_named("dog") == get_images_of_kind(2) and admin.get_label(7)[1] == "cat"
    admin.set_choice(8, "dog")
    assert admin.get_label(8) == (2, "dog", "confirmed")
    admin.api.add_answers((7, 3, "no"), name="lynx")
    assert admin.get_label(7)[1] == "lynx"


def test_an_edit_counts_the_other_labels_that_it_changed_and_they_can_be_kept(admin):
    merged_id = admin.merge_classes(1, 2)["class_id"]
    admin.rename_class(merged_id, "cat")
    selected = list(range(8, 32, 3))
    split = admin.split_images(selected)
    relabelled = get_images_of_kind(2) - admin.find_named("cat") - set(selected)
    assert split["relabelled"] == len(relabelled) > 1
    transition = f"({len(relabelled)} from “cat” to class {split['class_id']})"
    assert split["summary"].endswith(f"relabelled {len(relabelled)} other images {transition}")
    admin.restart_server()
    assert admin.api.request_json("GET", "edits")[0]["summary"] == split["summary"]
    assert "Keep their earlier labels</button>\n" in admin.api.get(admin.api.pages + "history").text

    keep = admin.api.request_json("POST", f"edits/{split['id']}/keep-labels")
    assert keep["summary"] == f"Kept the earlier labels of {len(relabelled)} images"
    for image in relabelled:
        assert admin.get_label(image) == (merged_id, "cat", "inferred")
    assert {admin.get_label(image)[0] for image in selected} == {split["class_id"]}
    assert admin.api.post(f"edits/{split['id']}/keep-labels").status_code == 409
    assert admin.api.post("edits/99/keep-labels").status_code == 404


def test_a_move_counts_moved_and_confirmed_images_separately(admin):
    edit = admin.move_images([7, 10, 8], 1)
    assert edit["action"] == "move"
    assert edit["summary"].startswith("Moved 1 image to class 1, and confirmed 2 images there")


def test_a_merge_confirms_no_inferred_image(admin):
    admin.api.request_json("POST", "junk", images=[2, 5])  # all confirmed images of class 2
    sources = {image: row["source"] for image, row in admin.api.get_labels().items()}
    merged_id = admin.merge_classes(1, 2)["class_id"]
    assert {image: row["source"] for image, row in admin.api.get_labels().items()} == sources
    assert admin.get_label(8) == (merged_id, "", "inferred")


def test_undoing_a_name_keeps_the_id_of_a_joined_class(admin):
    rename = admin.rename_class(3, "cat")
    admin.api.add_answers((3, 1, "yes"), (6, 4, "yes"))
    assert admin.get_label(1)[:2] == (3, "cat")
    assert admin.undo_edit(rename).ok
    assert admin.get_label(1)[:2] == (3, "")


def test_a_single_image_is_confirmed_too(admin):
    admin.move_images([7], 1)
    new_id = admin.split_images([8])["class_id"]
    assert (admin.get_label(7), admin.get_label(8)) == (
        (1, "", "confirmed"),
        (new_id, "", "confirmed"),
    )


def test_an_edit_from_an_old_page_is_refused_with_what_changed(admin):
    def confirm_images(images, class_id):
        body = {"images": images, "revision": revision}
        return admin.api.post(f"classes/{class_id}/images", json=body)

    revision = int(admin.api.get("classes").headers["X-Bfal-Revision"])
    move = admin.move_images([7], 2)
    admin.restart_server()
    refused = confirm_images([7, 10], 1)
    assert refused.status_code == 409 and "Moved 1 image to class 2" in refused.json()["detail"]
    assert admin.get_label(7)[0] == 2 and confirm_images([9], 3).ok
    revision = int(admin.api.get("classes").headers["X-Bfal-Revision"])
    admin.undo_edit(move)
    assert "(undone)" in confirm_images([7], 2).json()["detail"]


def test_renumbered_files_keep_their_labels(admin):
    admin.rename_class(1, "cat")
    admin.move_images([8], 1)
    photos = admin.directory / "files" / "photos"
    first = photos / "kind 1" / "8.png"
    second = photos / "kind 2" / "9.png"

    def swap_files():
        contents = first.read_bytes(), second.read_bytes()
        second.write_bytes(contents[0]), first.write_bytes(contents[1])

    admin.restart_server(swap_files)
    wait_until("the swap", lambda: admin.api.get_labels()[9]["class_name"] == "cat")
    wait_until("the other file", lambda: admin.api.get_labels()[8]["class_id"])
    assert (admin.get_label(9), admin.get_label(8)) == (
        (1, "cat", "confirmed"),
        (3, "", "inferred"),
    )


def test_features_that_are_made_anew_without_a_founder_lose_no_id_name_or_answer(admin):
    admin.rename_class(1, "cat")
    admin.api.add_answers((7, 1, "yes"), (10, 1, "yes"))
    admin.move_images([13, 14], 1)
    pool = admin.api.project.pool
    # In another order, and without the image that all answers of the class are about.
    rows = [pool.get_row_for_task(task) for task in range(36, 1, -1)]
    urls = [pool.get_url(row) for row in rows]
    vectors = pool.get_features()[rows].copy()

    def get_confirmed_labels():
        table = admin.api.get_table()
        return {
            r["image"]: (r["class_id"], r["class_name"])
            for r in table
            if r["source"] == "confirmed"
        }

    def embed_again():
        shutil.rmtree(admin.directory / "data" / "pools")
        fill_pool(
            admin.directory / "data",
            urls,
            lambda task: vectors[task - 1],
            admin.directory / "files",
        )

    before = {image: label for image, label in get_confirmed_labels().items() if image in urls}
    admin.restart_server(embed_again)
    assert get_confirmed_labels() == before and len(before) == 9
    assert admin.api.get(admin.api.pages + "classes").ok


def test_on_a_full_disk_edits_are_refused_and_exports_go_on(admin):
    admin.get_state()
    admin.api.add_answers((7, 1, "yes"))
    database = admin.api.project.store._database
    database.execute(f"PRAGMA max_page_count = {database.fetch_value('PRAGMA page_count')}")
    while (
        response := admin.api.post(
            "classes/1/images", json={"images": sorted(get_images_of_kind(1))}
        )
    ).ok:
        pass
    assert response.status_code == 507 and "is full" in response.json()["detail"]
    assert admin.get_label(7)[2] == "confirmed"
    database.execute("PRAGMA max_page_count = 1000000")
    admin.rename_class(1, "cat")
