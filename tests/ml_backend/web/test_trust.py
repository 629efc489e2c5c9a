"""The estimate and its target, the annotators, and suspect labels, through the API."""

import shutil

import pytest

from ml_backend.project.estimates import Estimate, compute_forecast
from tests.e2e.helpers import wait_until
from tests.offline import add_crowd_answers, serve_mislabelled, serve_offline, serve_patterns


def test_the_estimate_has_a_history_that_outlives_a_restart(tmp_path):
    with serve_patterns(tmp_path) as api:
        for image in range(7, 31):
            api.add_answers((image, (image - 1) % 3 + 1, "yes"))
            estimate = api.request_json("GET", "status")["estimate"]
        history = api.request_json("GET", "estimates")
    assert history[-1] == estimate | {"answers": 29} and len(history) > 4
    assert history[0]["low"] < estimate["low"] < estimate["high"] <= 1
    with serve_offline(tmp_path / "data", tmp_path / "files") as api:
        assert api.request_json("GET", "status")["estimate"] == estimate
        assert api.request_json("GET", "estimates") == history


def test_a_target_decides_the_advice_with_hysteresis(tmp_path, monkeypatch):
    def get_advice(low, passes_test=True):
        monkeypatch.setattr("bfal_core.Learner.has_reached", lambda *_: passes_test)
        monkeypatch.setattr("bfal_core.Learner.estimate", lambda _: (low, 1.0))
        api.request_json("PATCH", "classes/1", name=f"at {low}")
        should_stop = api.request_json("GET", "status")["should_stop"]
        return should_stop, api.project._learner.questions.resume_reason

    with serve_patterns(tmp_path, target=0.98, answer_cost=1000) as api:
        assert get_advice(0.979) == get_advice(0.99, passes_test=False) == (False, None)
        assert get_advice(0.981) == get_advice(0.978) == (True, None)
        assert get_advice(0.97) == (False, "later answers or edits showed errors")


def test_the_forecast_covers_a_power_law_and_is_none_for_a_flat_curve_or_far_target():
    def build_history(errors):
        return [Estimate(answers, 1 - errors(answers), 1) for answers in range(20, 401, 10)]

    forecast = compute_forecast(build_history(lambda answers: 16 / answers), None, 3.0)
    assert forecast.target == 0.98 and forecast.answers == pytest.approx(
        (400 / 3, 400 * 3), rel=0.1
    )
    assert forecast.minutes == pytest.approx([count / 20 for count in forecast.answers], abs=1)
    assert compute_forecast(build_history(lambda answers: 16 / answers), 0.999, 3.0) is None
    assert compute_forecast(build_history(lambda _: 0.3), 0.9, 3.0) is None


def test_an_annotator_who_always_says_no_is_flagged_and_can_be_excluded(tmp_path):
    with serve_patterns(tmp_path, each=20) as api:
        before = add_crowd_answers(api, naysayer=9)
        reports = {entry["id"]: entry for entry in api.request_json("GET", "annotators")}
        assert [user for user, entry in reports.items() if entry["poor"]] == [9]
        assert reports[9]["false_no"]["low"] > reports[2]["false_no"]["high"]
        assert reports[9]["agreement"] < reports[2]["agreement"]

        labels_before_exclusion = api.get_labels()
        edit = api.request_json("POST", "annotators/9/set-aside")
        assert {image: row["class_id"] for image, row in api.get_labels().items()} == before
        assert {entry["set_aside"] for entry in api.request_json("GET", "annotators")} == {
            edit["id"],
            None,
        }
        assert api.post("annotators/9/set-aside").status_code == 409
        assert api.post("annotators/77/set-aside").status_code == 404
        assert "Set aside the answers of User 9" in api.get(f"{api.pages}history").text
        api.request_json("POST", f"edits/{edit['id']}/undo")
        assert api.get_labels() == labels_before_exclusion


def test_an_audit_does_not_count_answers_that_are_set_aside(tmp_path):
    with serve_patterns(tmp_path) as api:
        api.request_json("POST", "audit", size=20)
        draws = api.project.store.audits.get_unasked_draws()
        images = list(dict.fromkeys(draw.image for draw in draws))
        for draw in draws:
            pair = (api.get_task_id(draw.image), api.get_task_id(draw.sample))
            if draw.image in images[:15]:
                api.add_answers((*pair, "no" if draw.rank else "yes"))
            else:
                api.add_answers((*pair, "no"), annotator=9)
        api.request_json("POST", "annotators/9/set-aside")
        score = api.request_json("GET", "audit")
        assert (score["right"], score["wrong"], score["waiting"]) == (15, 0, 0)


def test_wrong_imported_labels_come_first_with_the_better_class(tmp_path):
    with serve_mislabelled(tmp_path, {10: "kind 1", 20: "kind 2"}) as api:
        suspects = {
            entry["task_id"]: entry for entry in api.request_json("GET", "suspects?limit=2")
        }
        names = {
            i: (entry["imported_as"], entry["better_class_name"]) for i, entry in suspects.items()
        }
        assert names == {10: ("kind 1", "kind 0"), 20: ("kind 2", "kind 1")}
        typical = api.request_json("GET", f"classes/{suspects[10]['class_id']}/images?limit=10")
        assert 10 not in [entry["task_id"] for entry in typical]

        api.request_json("POST", f"classes/{suspects[10]['better_class_id']}/images", images=[10])
        api.request_json("POST", f"classes/{suspects[20]['class_id']}/images", images=[20])
        assert not suspects.keys() & {
            entry["task_id"] for entry in api.request_json("GET", "suspects")
        }
        assert [api.get_labels()[image]["class_name"] for image in (10, 20)] == ["kind 0", "kind 2"]

        api.request_json("PATCH", f"classes/{api.get_class_id(1)}", name="renamed")
        rows = api.get_labels()
        exported = [(rows[i]["checked"], rows[i]["imported_as"]) for i in (10, 20, 30)]
        assert exported == [("True", "kind 1"), ("True", "kind 2"), ("False", "kind 2")]
        unchecked = sum(row["checked"] == "False" for row in rows.values())
        assert api.request_json("GET", "status")["imported"] == unchecked
        assert [row["task_id"] for row in api.get_table(changed=True)] == ["10"]
        assert "<b>1</b> whose imported label" in api.get(f"{api.pages}export").text


def test_a_test_set_of_imported_labels_is_asked_about(tmp_path):
    with serve_mislabelled(tmp_path, {}) as api:
        rows = api.get_table(split="50/50")
        unchecked = {r["task_id"] for r in rows if (r["split"], r["checked"]) == ("test", "False")}
        assert (
            api.request_json("POST", "export/checks", split="50/50")["images"]
            == len(unchecked)
            > 20
        )
        learner = api.project._learner
        asked = learner.call_function(
            lambda session: list(learner.questions.iter_check_pages(session))
        )
        assert {str(pending.page.query) for pending in asked} == unchecked
        api.add_answers(*((pending.page.query, pending.page.sample, "yes") for pending in asked))
        assert len(api.get_table(split="50/50", checked=True)) == len(rows)


def test_a_check_is_repeated_after_an_invalid_page_and_not_counted_after_not_sure(tmp_path):
    with serve_mislabelled(tmp_path, {}) as api:
        rows = api.get_table(split="50/50")
        test_ids = [int(row["task_id"]) for row in rows if row["split"] == "test"]
        sample = next(int(row["task_id"]) for row in rows if row["split"] == "train")
        api.add_answers((test_ids[0], sample, "unsure"), (test_ids[1], sample, "maybe"))
        skipped_id = test_ids.pop()
        api.add_answers((skipped_id, sample, "maybe"), (skipped_id, test_ids[2], "maybe"))
        queued_count = api.request_json("POST", "export/checks", split="50/50")["images"]
        learner = api.project._learner
        pages = learner.call_function(
            lambda session: list(learner.questions.iter_check_pages(session))
        )
        assert {pending.page.query for pending in pages} == set(test_ids[1:])
        assert queued_count == len(pages)


def test_identical_files_are_each_counted_as_in_the_export(tmp_path):
    with serve_patterns(tmp_path):
        photos = tmp_path / "files" / "photos" / "kind 0"
    for copy in (7, 10):
        shutil.copyfile(photos / "1.png", photos / f"{copy}.png")
    with serve_offline(tmp_path / "data", tmp_path / "files") as api:
        wait_until("the copies", lambda: [*api.project.pool.get_duplicate_counts().values()] == [3])
        confirmed = sum(row["source"] == "confirmed" for row in api.get_table())
        classes = api.request_json("GET", "classes")
        assert [summary["size"] for summary in classes] == [12, 12, 12]
        assert sum(summary["confirmed"] for summary in classes) == confirmed == 8
        assert api.request_json("GET", "status")["confirmed"] == confirmed
        assert "<b>0</b> without a class" in api.get(api.pages).text
