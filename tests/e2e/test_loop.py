"""A project in a real Label Studio: set-up, options, labels, edits, audits and predictions."""

import json
import shutil

import pytest

import label_config
from ml_backend.project import pair_setup
from ml_backend.review import corrections
from ml_backend.review.audit import start_audit
from ml_backend.settings import Options
from ml_backend.studio import callbacks, projects
from ml_backend.studio.client import StudioError
from tests.e2e.helpers import get_next_task, make_choice_result, submit_answer, wait_until
from tests.e2e.team import COLOURS, Team, make_image_url, shorten_poll_intervals


@pytest.fixture
def team(local_studio, tmp_path, monkeypatch):
    shorten_poll_intervals(monkeypatch)
    return Team(local_studio, tmp_path)


def label_image(team, image, name, **fields):
    body = {"result": make_choice_result(name, "colour", "photo"), **fields}
    return team.studio.post(f"/api/tasks/{image}/annotations/", json=body)


def get_class_names(team):
    return {class_.name for class_ in team.project.get_snapshot().classes} - {None}


def add_model(team, project, params):
    """Add bfal as a model, as the form in Label Studio's settings does."""
    body = {"project": project, "title": "ours", "url": team.settings.local_url}
    body |= {"auth_method": "BASIC_AUTH", "basic_auth_user": "any", "basic_auth_pass": team.secret}
    return team.studio.post("/api/ml/", json=body | {"extra_params": params})


def test_a_project_set_up_in_label_studios_own_pages(team, caplog):
    body = {"title": "By hand", "label_config": label_config.load_template()}
    team.pair = team.studio.post("/api/projects/", json=body)["id"]
    with team.serve_in_process():
        with pytest.raises(StudioError):
            add_model(team, team.pair, json.dumps(team.make_params() | {"budgt": 3}))
        assert "there is no option 'budgt': try budget" in caplog.text

        model = add_model(team, team.pair, json.dumps(team.make_params(instruction="By colour")))
        assert team.wait_for_task()["data"]["instruction"] == "By colour"
        wait_until("the secret", lambda: team.project.setup.has_webhook)
        (webhook,) = team.studio.get("/api/webhooks/", params={"project": team.pair})
        assert webhook["headers"] == {callbacks.SECRET_HEADER: team.secret}
        project = team.studio.get_project(team.pair)
        assert not projects.diff_fields(project, projects.PROJECT_SETTINGS)
        team.answer_pairs(2)
        team.assert_answers_equal(2)

        changed = team.make_params(seed=5, budget=9)
        body = {key: model[key] for key in ("project", "url", "auth_method", "basic_auth_user")}
        body |= {"basic_auth_pass": team.secret, "extra_params": json.dumps(changed)}
        team.studio.patch(f"/api/ml/{model['id']}", json=body)
        wait_until(
            "the record", lambda: projects.find_pair_projects(team.studio)[team.pair] == changed
        )
        assert team.project.options == Options(features=team.features, seed=5, budget=9)
        team.assert_answers_equal(2)


def test_a_stale_project_listing_does_not_revert_the_options(team):
    def get_recorded_options():
        return projects.find_pair_projects(team.studio)[team.pair]

    team.connect(budget=5)
    old = get_recorded_options()
    with team.serve_in_process() as backend:
        team.wait_for_task()
        add_model(team, team.pair, json.dumps(team.make_params(budget=9)))
        wait_until("the record", lambda: get_recorded_options() != old)
        for _ in range(20):
            backend.apply_options(team.pair, old, "record")
            assert team.project.options.budget == 9
        team.connect(budget=5)
        wait_until(
            "the admin's return to the old options", lambda: team.project.options.budget == 5
        )


def test_a_wrong_model_form_is_refused_and_changes_nothing(team, caplog):
    def get_settings(project):
        return team.studio.get_project(project, include=[*projects.PROJECT_SETTINGS, "description"])

    team.studio.update_project(team.source, maximum_annotations=2)
    body = {"title": "By hand", "label_config": label_config.load_template()}
    team.pair = team.studio.post("/api/projects/", json=body)["id"]
    before = [get_settings(team.source), get_settings(team.pair)]
    with team.serve_in_process(team.source):
        for project, params, reason in (
            (team.source, team.make_params(), "is not a pair project"),
            (team.source, {}, "bfal connect --source-project"),
            (team.pair, {"source_project": team.pair}, "cannot be its own source"),
            (team.pair, {"source_project": 10**6}, "has no project 1000000"),
            (team.pair, team.make_params(label_tag="shape"), "shape"),
        ):
            caplog.clear()
            with pytest.raises(StudioError):
                add_model(team, project, json.dumps(params))
            assert reason in caplog.text
        assert team.backend.list_projects() == []
    assert [get_settings(team.source), get_settings(team.pair)] == before
    assert not (team.settings.data_dir / "projects").exists()


def test_a_line_in_the_description_is_a_complete_set_up(team):
    body = {"title": "By hand", "label_config": label_config.load_template()}
    body["description"] = f"Our own words.\nbfal: {json.dumps(team.make_params())}"
    team.pair = team.studio.post("/api/projects/", json=body)["id"]
    with team.serve_in_process():
        team.answer_pairs(2)
        team.assert_answers_equal(2)
        assert not team.project.get_status().by_webhook
        assert team.studio.get_project(team.pair)["skip_queue"] == "IGNORE_SKIPPED"


def test_options_set_while_bfal_was_stopped_reach_the_model(team, monkeypatch):
    monkeypatch.setattr(pair_setup, "MODEL_DELAY_SECONDS", 0)
    # Listing the models makes Label Studio save them, which would undo a change that is under way.
    ensure = callbacks.ensure_ml_backend
    calls = []
    monkeypatch.setattr(callbacks, "ensure_ml_backend", lambda *a: (ensure(*a), calls.append(a)))

    for budget in (10, 20):
        team.connect(budget=budget)
        team.add_webhook()
        with team.serve_in_process():
            wait_until("the model's options", lambda: calls and calls.pop())
            models = callbacks.list_ml_backends(team.studio, team.pair)
            assert [json.loads(m["extra_params"]) for m in models] == [
                team.make_params(budget=budget)
            ]
            assert team.project.options.budget == budget


def test_abandoned_tasks_are_replaced(team):
    team.connect()
    team.add_webhook()
    with team.serve_in_process():
        team.wait_for_task()
        # With all the others locked, this is the one that Label Studio would serve.
        last = max(team.list_pair_tasks(), key=lambda task: task["id"])
        submit_answer(team.studio, last["id"], team.get_true_answer(last))
        wait_until(
            "fresh pairs", lambda: sum(t["id"] > last["id"] for t in team.list_pair_tasks()) > 3
        )


def test_the_budget_ends_the_queue_and_an_audit_continues(team):
    team.connect(budget=6)
    team.add_webhook()
    with team.serve_in_process():
        team.answer_pairs(6)
        team.assert_answers_equal(6)
        project = team.project
        assert get_next_task(team.studio, team.pair) is None
        assert "budget of 6 answers" in project.get_status().not_asking
        assert project.get_class_count_history()[-1][1] == project.get_status().classes

        before = project.get_snapshot()
        audit = start_audit(project, 5)
        answer_count = 6
        while any(draw.sample and not draw.verdict for draw in project.list_draws(audit.id)):
            team.answer_pairs()
            answer_count += 1
            team.assert_answers_equal(answer_count)
        assert get_next_task(team.studio, team.pair) is None
        draws = project.list_draws(audit.id)
        assert len({draw.image for draw in draws}) == 5
        for draw in draws:
            label = before.labels[project.pool.get_row_for_item(draw.image)]
            assert (draw.class_id == label) == (draw.rank == 0)
            if draw.sample:
                rows = map(project.pool.get_row_for_item, (draw.image, draw.sample))
                colours = {team.truth[project.pool.get_task_id(row)] for row in rows}
                assert draw.verdict == ("yes" if len(colours) == 1 else "no")

        # An audit's answers count against the budget, and their number varies.
        team.connect(budget=answer_count + 10)
        team.wait_for_task()


def test_edits_and_junk_survive_a_restart_and_can_be_undone(team):
    team.connect()
    with team.serve_in_process():
        team.answer_pairs(3)
        team.assert_answers_equal(3)
        project = team.project
        before = project.get_snapshot()
        first = before.classes[0]
        row = int((~before.confirmed).nonzero()[0][-1])
        renamed = corrections.rename_class(project, first.id, "one")
        junked = corrections.mark_junk(project, [project.pool.get_task_id(row)])
        assert (get_class_names(team), project.get_snapshot().labels[row]) == ({"one"}, -1)
        assert before.labels[row] >= 0
    with team.serve_in_process():
        after = team.project.get_snapshot()
        assert (after.junk, after.labels[row]) == ({row}, -1)
        assert [class_.id for class_ in after.classes if class_.name == "one"] == [first.id]
        corrections.undo_edit(team.project, renamed.id)
        corrections.undo_edit(team.project, junked.id)
        assert not get_class_names(team)
        assert team.project.get_snapshot().labels[row] >= 0


def test_choices_are_exact_labels_but_bfals_own_predictions_are_not(team):
    first = [label_image(team, image, team.truth[image]) for image in team.images[:3]]
    team.connect(new_classes=False)
    with team.serve_in_process():
        team.wait_for_task()
        assert get_class_names(team) == set(COLOURS[:3])
        label_image(team, team.images[3], "gold")
        wait_until("a later choice", lambda: get_class_names(team) == set(COLOURS))

        add_model(team, team.source, None)
        selection = {"selectedItems": {"all": False, "included": team.images[4:12]}}
        for action in ("retrieve_tasks_predictions", "predictions_to_annotations"):
            team.studio.post(
                "/api/dm/actions", params={"id": action, "project": team.source}, json=selection
            )
        predictions = team.studio.get("/api/predictions/", params={"project": team.source})
        predicted = {p["task"]: p["result"][0]["value"]["choices"][0] for p in predictions}
        assert predicted == {image: team.truth[image] for image in team.images[4:12]}
        assert all(0 < prediction["score"] <= 1 for prediction in predictions)

        store = team.project.store
        wait_until("the bulk annotations", lambda: len(store.get_annotated_tasks()) == 12)
        assert {label.task for label in store.log.list_labels("choice")} == set(team.images[:4])
        team.studio.delete(f"/api/annotations/{first[0]['id']}/")
        wait_until("a deleted choice", lambda: get_class_names(team) == set(COLOURS[1:]))


def test_labels_from_a_file_and_from_the_picker(team, tmp_path):
    file = tmp_path / "labels.csv"
    file.write_text(f"task_id,label\n{team.images[0]},red\n")
    team.connect(picker=True, labels=file)
    with team.serve_in_process():
        task = team.wait_for_task()
        # The source template's choices join the list once the catalogue has been read.
        offered_names = [choice["value"] for choice in task["data"]["classes"]]
        assert offered_names in (["red"], sorted(COLOURS))
        while team.truth[(query := task["data"]["query_task"])] == "red":
            team.answer_pairs()
            task = team.wait_for_task()
        typed = {"from_name": "typed_class", "to_name": "query", "type": "textarea"}
        result = [typed | {"value": {"text": ["typed"]}}]
        team.studio.post(f"/api/tasks/{task['id']}/annotations/", json={"result": result})
        wait_until("the typed name", lambda: team.get_class_of(query).name == "typed")

        file.write_text(f"task_id,label\n{team.images[0]},scarlet\n")
        wait_until("the saved file", lambda: get_class_names(team) == {"scarlet", "typed"})


def test_a_re_import_keeps_answers_labels_and_names_also_without_the_data_directory(team):
    def get_confirmed_groups():
        classes = team.project.get_snapshot().classes
        get_items = team.project.pool.get_items
        return {frozenset(get_items(class_.members)) for class_ in classes if class_.members}

    team.features = None
    team.settings = team.settings.load(**vars(team.settings) | {"model": "pixels"})
    team.connect()
    with team.serve_in_process():
        team.answer_pairs(8)
        team.assert_answers_equal(8)
        answered = get_confirmed_groups()
        label_image(team, team.images[0], "red")
        wait_until("the label", lambda: get_class_names(team) == {"red"})
        before = get_confirmed_groups()
        data = [task["data"] for task in team.studio.iter_tasks(team.source)]
        new_task_ids = team.studio.import_tasks(team.source, data[::-1])
        team.studio.delete_tasks(team.source, team.images)
        team.project.refresh_source()
        wait_until("the new tasks", lambda: team.project.pool.get_task_id(0) in new_task_ids)
        wait_until("the old ones to go", lambda: not team.project.store.get_annotated_tasks())
        wait_until("all of them", lambda: team.project.get_status().embedded == 80)
        assert (get_confirmed_groups(), get_class_names(team)) == (before, {"red"})
    shutil.rmtree(team.settings.data_dir)
    with team.serve_in_process():
        wait_until("the same groups", lambda: get_confirmed_groups() == answered)


def test_images_are_added_and_removed_without_a_restart(team):
    team.features = None
    team.settings = team.settings.load(**vars(team.settings) | {"model": "pixels"})
    team.connect()
    with team.serve_in_process():
        team.wait_for_task()
        (added,) = team.studio.import_tasks(team.source, [{"image": make_image_url("red", 80)}])
        team.studio.delete(f"/api/tasks/{team.images[-1]}/")
        team.project.refresh_source()
        wait_until("the new image", lambda: len(team.project.get_snapshot().labels) == 81)
        assert team.get_class_of(added) is not None
        wait_until("the deleted image", lambda: team.get_class_of(team.images[-1]) is None)
