"""Write-back and task exports against a real Label Studio."""

import subprocess

import pytest

from ml_backend.export import write_back
from ml_backend.studio import predictions, projects
from tests.e2e.helpers import (
    BFAL_COMMAND,
    get_next_task,
    log_in,
    make_choice_result,
    submit_answer,
    wait_until,
)
from tests.e2e.team import SOURCE_TEMPLATE, Team, shorten_poll_intervals
from tests.offline import ApiClient

SPECIAL_NAME = 'gold & <b>"$image"</b>'


@pytest.fixture
def team(local_studio, tmp_path, monkeypatch):
    """Four named classes, of which the template lacks the last."""
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=24)
    team.connect(budget=0)
    with team.serve_in_process() as backend:
        wait_until("the learner", lambda: len(team.project.get_snapshot().labels))
        team.api = api = ApiClient(backend, team.pair)
        for k, name in enumerate(("red", "green", "blue", SPECIAL_NAME)):
            created = api.request_json("POST", "classes", images=team.images[k::4][:2])
            api.request_json("PATCH", f"classes/{created['class_id']}", name=name)
        yield team


def list_source_tasks(team, project=None):
    params = {"project": project or team.source, "fields": "all", "resolve_uri": "false"}
    return team.studio.get("/api/tasks/", params=params)["tasks"]


def get_choices(items):
    return [item["result"][0]["value"]["choices"][0] for item in items]


def get_predicted_choices(team):
    own_predictions = {
        t["id"]: [p for p in t["predictions"] if p["model_version"] == "bfal"]
        for t in list_source_tasks(team)
    }
    return {task: get_choices(stored) for task, stored in own_predictions.items() if stored}


def run_write_back(api, **body):
    api.request_json("POST", "predictions", **{"min_confidence": 0.0} | body)
    return wait_until(
        "the end", lambda: (p := api.request_json("GET", "predictions"))["state"] != "running" and p
    )


def test_write_back_replaces_its_own_and_touches_nothing_else(team, monkeypatch):
    monkeypatch.setattr(write_back, "BULK_BATCH_SIZE", 5)
    monkeypatch.setattr(predictions, "IMPORT_BATCH_SIZE", 3)
    api = team.api
    studio = team.studio
    first, second, third = team.images[:3]
    path = f"/api/projects/{team.source}/"
    studio.post(
        f"/api/tasks/{first}/annotations/",
        json={"result": make_choice_result("red", "colour", "photo")},
    )
    other_prediction = {
        "task": second,
        "result": make_choice_result("blue", "colour", "photo"),
        "model_version": "theirs",
    }
    other_prediction = studio.post("/api/predictions/", json=other_prediction)
    annotations = [
        (a["id"], a["result"], a["updated_at"]) for a in list_source_tasks(team)[0]["annotations"]
    ]
    wait_until("the label", lambda: team.project.store.log.list_labels("choice"))

    def get_expected_choices(*names):
        rows = api.get_labels().items()
        return {task: [row["class_name"]] for task, row in rows if row["class_name"] in names}

    command = [*BFAL_COMMAND, "export", "--to-label-studio", "--url", api.url]
    run = subprocess.run(command, env={"BFAL_API_TOKEN": api.token}, capture_output=True, text=True)
    assert run.returncode == 1 and "--extend-template" in run.stderr and SPECIAL_NAME in run.stderr
    assert get_predicted_choices(team) == get_expected_choices("red", "green", "blue")
    assert studio.get(path)["label_config"] == SOURCE_TEMPLATE
    again = run_write_back(api)
    assert (again["written"], again["unchanged"]) == (0, len(get_predicted_choices(team)))

    api.request_json("PATCH", f"classes/{api.get_class_id(second)}", name="lime")
    before = get_predicted_choices(team)
    assert (
        "lime" in run_write_back(api)["missing_choices"] and get_predicted_choices(team) == before
    )
    api.request_json("POST", "junk", images=[third])
    assert run_write_back(api, extend_template=True)["removed"] == 1
    assert get_predicted_choices(team) == get_expected_choices("red", "lime", "blue", SPECIAL_NAME)
    assert get_choices([studio.get(f"/api/predictions/{other_prediction['id']}/")]) == ["blue"]
    kept = [
        (a["id"], a["result"], a["updated_at"])
        for t in list_source_tasks(team)
        for a in t["annotations"]
    ]
    assert kept == annotations
    tasks = list(studio.iter_tasks(team.source, include=["total_predictions", "predictions"]))
    assert [t["total_predictions"] for t in tasks] == [len(t["predictions"]) for t in tasks]

    studio.update_project(team.source, model_version="theirs")
    assert "shows those of 'theirs'" in run_write_back(api)["note"]


def test_write_back_removes_the_name_of_a_class_that_an_image_has_left(team):
    api = team.api
    run_write_back(api)
    moved = max(task for task, choices in get_predicted_choices(team).items() if choices == ["red"])
    target = next(row for row in api.get_table() if row["class_name"] == SPECIAL_NAME)
    api.request_json("POST", f"classes/{target['class_id']}/images", images=[moved])
    assert run_write_back(api)["removed"] and moved not in get_predicted_choices(team)


def test_write_back_skips_a_task_that_was_just_deleted(team):
    *kept, deleted = (task for task, row in team.api.get_labels().items() if row["class_name"])
    team.studio.delete_tasks(team.source, [deleted])
    assert run_write_back(team.api, extend_template=True)["error"] is None
    assert sorted(get_predicted_choices(team)) == kept


def test_a_large_project_on_a_stock_server_is_written_one_at_a_time(team, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_RECOUNTED_TASKS", 5)
    monkeypatch.setattr(predictions, "IMPORT_BATCH_SIZE", 5)
    monkeypatch.setattr(predictions.PredictionClient, "_has_fast_import", lambda _: False)
    monkeypatch.delattr(predictions.PredictionClient, "_import_predictions")
    assert run_write_back(team.api, source=["confirmed"])["written"] == 6
    team.api.request_json("POST", "junk", images=team.images[:1])
    assert run_write_back(team.api, source=["confirmed"])["removed"] == 1
    assert sorted(get_predicted_choices(team)) == [team.images[k] for k in (1, 2, 4, 5, 6)]


@pytest.mark.parametrize("kind", ["Choices", "Taxonomy"])
def test_aliases_are_read_and_written_and_show_in_the_editor(
    local_studio, tmp_path, monkeypatch, page, kind
):
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=12)
    is_taxonomy = kind == "Taxonomy"
    choices = '<Choice value="Red" alias="c1"/><Choice value="Green" alias="c2"/>'
    choices = f'<Choice value="Plain" alias="p">{choices}</Choice>' if is_taxonomy else choices
    control = f'<{kind} name="colour" toName="photo">{choices}</{kind}>'
    template = f'<View>{control}<Image name="photo" value="$image"/></View>'
    team.studio.update_project(team.source, label_config=template)
    stored = [{kind.lower(): [["p", alias] if is_taxonomy else alias]} for alias in ("c1", "c2")]
    for task, value in zip(team.images, stored, strict=False):
        result = {"from_name": "colour", "to_name": "photo", "type": kind.lower(), "value": value}
        team.studio.post(f"/api/tasks/{task}/annotations/", json={"result": [result]})
    team.connect(budget=0)
    with team.serve_in_process() as backend:
        wait_until(
            "both names",
            lambda: {c.name for c in team.project.get_snapshot().classes} >= {"Red", "Green"},
        )
        api = ApiClient(backend, team.pair)
        created = api.request_json("POST", "classes", images=team.images[2::4][:2])
        api.request_json("PATCH", f"classes/{created['class_id']}", name="Blue")
        api.request_json("POST", "parents", classes=[created["class_id"]], name="Cold")
        parents = [parent["name"] for parent in api.request_json("GET", "parents")]
        assert parents == (["Cold", "Plain"] if is_taxonomy else ["Cold"])
        assert run_write_back(api, extend_template=True)["error"] is None
    extended = team.studio.get_project(team.source)["label_config"]
    assert (extended.count("Red"), extended.count("Blue")) == (1, 1)
    written = {t["id"]: t["predictions"] for t in list_source_tasks(team)}
    assert [written[task][0]["result"][0]["value"] for task in team.images[4:6]] == stored
    blue = [["Cold", "Blue"] if is_taxonomy else "Blue"]
    assert written[team.images[2]][0]["result"][0]["value"] == {kind.lower(): blue}

    team.studio.delete_tasks(team.source, team.images[2:4])
    url = projects.make_labeling_url(local_studio.url, team.source)
    owner = local_studio.owner
    log_in(page, url, owner.email, owner.password)
    selected = page.locator(
        ".lsf-taxonomy" if is_taxonomy else "label:has(input:checked)", has_text="Red"
    )
    selected.wait_for()


def test_a_test_set_can_be_checked_by_people_whatever_the_budget(
    local_studio, tmp_path, monkeypatch
):
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=24)
    team.connect(budget=0)
    with team.serve_in_process() as backend:
        wait_until("the learner", lambda: len(team.project.get_snapshot().labels) == 24)
        api = ApiClient(backend, team.pair)
        held_out = {int(r["task_id"]) for r in api.get_table(split="80/20") if r["split"] == "test"}
        assert api.request_json("POST", "export/checks", split="80/20") == {"images": len(held_out)}

        def answer_and_check_holdout():
            if task := get_next_task(team.studio, team.pair):
                assert task["data"]["query_task"] in held_out
                submit_answer(team.studio, task["id"], team.get_true_answer(task))
            return held_out <= {
                int(r["task_id"]) for r in api.get_table(split="80/20", checked=True)
            }

        wait_until("the checks", answer_and_check_holdout)


def test_write_back_refuses_a_project_above_the_task_limit(team, monkeypatch):
    monkeypatch.setattr(write_back, "MAX_TASKS", len(team.images) - 1)
    reply = team.api.post("predictions", json={})
    assert reply.status_code == 409 and "23 tasks at most" in reply.text
    assert get_predicted_choices(team) == {}


def test_the_tasks_import_into_a_new_project_as_they_are(team, local_studio, page):
    api = team.api
    studio = team.studio
    api.request_json("POST", "junk", images=team.images[-1:])
    api.request_json(
        "POST", "parents", classes=[api.get_class_id(team.images[3])], name=SPECIAL_NAME
    )
    labels = api.get_labels()
    file = api.get("export?format=label-studio").content
    for template in ({}, {"label_config": api.get("export/template").text}):
        project = studio.post("/api/projects/", json={"title": "Imported", **template})["id"]
        studio.post(f"/api/projects/{project}/import", files={"file": ("tasks.json", file)})
        tasks = list_source_tasks(team, project)
        assert len(tasks) == len(labels)
        for task in tasks:
            label = labels[task["data"]["source_task"]]
            name = [label["class_name"] or f"class {label['class_id']}"]
            assert get_choices(task["annotations"]) == name * (label["source"] == "confirmed")
            assert get_choices(task["predictions"]) == name * (label["source"] == "inferred")

    owner = local_studio.owner
    log_in(page, local_studio.url, owner.email, owner.password)
    page.goto(f"{local_studio.url}/projects/{project}/data?task={tasks[3]['id']}")
    selected = page.locator("label:has(input:checked)", has_text="gold").inner_text()
    assert SPECIAL_NAME in selected.replace("\N{WORD JOINER}", "")
