"""Lost events, deleted tasks, restored databases and crashes lose no answer and repeat none."""

import json
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest
import requests

from ml_backend.project import pair_sync
from ml_backend.review import corrections
from ml_backend.store.store import PROJECT_CREATED_AT
from ml_backend.studio import callbacks
from ml_backend.studio.client import StudioError
from ml_backend.studio.pairs import PairTask, build_pair_data
from tests.e2e.helpers import BFAL_COMMAND, make_choice_result, submit_answer, wait_until
from tests.e2e.proxy import DROP_REPLY, DROP_REQUEST, PASS, Proxy
from tests.e2e.team import Team, get_stored_answers, shorten_poll_intervals


@pytest.fixture
def team(local_studio, proxy, tmp_path, monkeypatch):
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, studio_url=proxy.url)
    team.connect()
    return team


def is_task_import(method, path):
    return method == "POST" and "/import" in path


def stop_polls(proxy):
    proxy.rule = lambda method, path, body: PASS if is_task_import(method, path) else DROP_REQUEST


def post_event(team, body, secret):
    url = f"{team.settings.local_url}/webhook"
    headers = {callbacks.SECRET_HEADER: secret}
    return requests.post(url, data=body, headers=headers, timeout=60).status_code


def assert_no_pair_is_repeated(team):
    task_data = [task["data"] for task in team.list_pair_tasks()]
    pairs = [(data["query_task"], data["sample_task"]) for data in task_data]
    assert len(set(pairs)) == len(pairs)


def copy_database(source_path, target_path):
    """Copy a SQLite database with its backup API, which is safe while Label Studio runs."""
    with (
        closing(sqlite3.connect(source_path)) as source,
        closing(sqlite3.connect(target_path)) as target,
    ):
        source.backup(target)


def wait_for_answer_count(team, count):
    wait_until(f"{count} answers", lambda: team.project.get_status().answers == count)
    log = team.project.call_learner(lambda learner: learner.log)
    assert sum(key.startswith("annotation") for key in log) == count


def wait_for_equal_task_ids(team):
    def has_equal_task_ids():
        studio_ids = {task["id"] for task in team.list_pair_tasks()}
        return team.project.store.pairs.get_task_ids() == studio_ids

    wait_until("equal task ids", has_equal_task_ids)


@pytest.mark.parametrize("by", ["webhook", "polling"])
def test_annotations_edited_deleted_skipped_empty_invalid_and_doubled(team, proxy, by):
    studio = team.studio
    if by == "webhook":
        team.add_webhook()
    with team.serve_in_process():
        edited, deleted, doubled = team.answer_pairs(3)
        team.assert_answers_equal(3)
        if by == "webhook":
            stop_polls(proxy)
        for body in (
            {"was_cancelled": True, "result": []},
            {"result": []},
            {"result": make_choice_result("?")},
        ):
            studio.post(f"/api/tasks/{team.wait_for_task()['id']}/annotations/", json=body)
        studio.patch(
            f"/api/annotations/{edited['id']}/", json={"result": make_choice_result("unsure")}
        )
        submit_answer(studio, doubled["task"], "no")
        studio.delete(f"/api/annotations/{deleted['id']}/")
        team.assert_answers_equal(4)  # edited, doubled twice, and the empty one
        others = team.project.store.pairs.iter_answers(["skipped", "invalid"])
        assert [answer.verdict for answer in others] == ["skipped", "invalid"]
        # The pair that lost its answer is asked again.
        assert team.answer_pairs()[0]["task"] == deleted["task"]
        team.assert_answers_equal(5)


def test_pairs_of_a_deleted_image_leave_the_queue_and_their_answers_are_void(team):
    team.add_webhook()
    with team.serve_in_process():
        team.answer_pairs(2)
        on_screen = team.wait_for_task()
        image = on_screen["data"]["query_task"]
        team.studio.delete(f"/api/tasks/{image}/")
        team.project.refresh_source()
        wait_until("another pair", lambda: team.wait_for_task()["id"] != on_screen["id"])
        submit_answer(team.studio, on_screen["id"], "yes")
        assert [answer.task for answer in team.project.iter_answers(["void"])] == [on_screen["id"]]
        assert team.project.get_status().answers == 2
    shutil.rmtree(team.settings.data_dir)
    team.make_params()
    with team.serve_in_process():
        wait_until("the rebuilt answers", lambda: list(team.project.iter_answers(["void"])))
        team.answer_pairs()
        wait_until("the new answer", lambda: team.project.get_status().answers == 3)


def test_many_deleted_annotations_do_not_refill_the_queue_with_old_pairs(team):
    team.add_webhook()
    with team.serve_in_process():
        team.wait_for_task()
        pairs = (PairTask(str(n), team.images[n], team.images[n + 4]) for n in range(60))
        answer = [{"result": make_choice_result("yes")}]
        tasks = [{"data": build_pair_data(pair, "q", "s"), "annotations": answer} for pair in pairs]
        route = f"/api/projects/{team.pair}/import?return_task_ids=true"
        old = team.studio.post(route, json=tasks)["task_ids"]
        wait_until("the answers", lambda: team.project.get_status().answers == 60)
        team.studio.run_action(team.pair, "delete_tasks_annotations", old)

        def list_open_old_tasks():
            tasks = (task for task in team.list_pair_tasks() if not task["is_labeled"])
            return [task for task in tasks if task["data"]["query"] == "q"]

        wait_until("the old pairs to go", lambda: not list_open_old_tasks())
        team.answer_pairs()
        team.assert_answers_equal(1)

        (edit,) = team.project.editor.list_edits()
        assert "60 annotations" in edit.summary
        corrections.undo_edit(team.project, edit.id)
        wait_for_answer_count(team, 61)


def test_deleted_pair_tasks_keep_their_answers_and_the_queue_is_refilled(team):
    team.add_webhook()
    with team.serve_in_process():
        first, _ = team.answer_pairs(2)
        team.assert_answers_equal(2)
        team.studio.delete_tasks(team.pair, [first["task"]])
        team.studio.delete(f"/api/projects/{team.pair}/tasks/")  # This one sends no event.
        team.answer_pairs()
        wait_for_equal_task_ids(team)
        wait_for_answer_count(team, 3)
        assert team.project.editor.list_edits() == []


def test_an_older_label_studio_database_removes_no_answer(team, local_studio, tmp_path):
    database = local_studio.directory / "label_studio.sqlite3"
    older_database = tmp_path / "older.sqlite3"
    team.add_webhook()
    with team.serve_in_process():
        team.answer_pairs(2)
        copy_database(database, older_database)
        older_task_count = len(team.list_pair_tasks())
        lost = team.answer_pairs(2)
        while len(team.list_pair_tasks()) == older_task_count:
            lost += team.answer_pairs()
        team.assert_answers_equal(2 + len(lost))
        copy_database(older_database, database)
        lost_task_ids = {annotation["task"] for annotation in lost}
        wait_until("an unanswered task", lambda: team.wait_for_task()["id"] not in lost_task_ids)
        assert team.answer_pairs()[0]["id"] == lost[0]["id"]  # Label Studio reuses the id.
        wait_for_answer_count(team, 3 + len(lost))

    # Again while bfal is stopped, and with an answer to a task that has lost its annotation.
    copy_database(older_database, database)
    submit_answer(team.studio, lost[0]["task"], "unsure")
    with team.serve_in_process():
        wait_for_equal_task_ids(team)
        wait_for_answer_count(team, 4 + len(lost))
        assert team.project.editor.list_edits() == []


def test_events_lost_repeated_out_of_order_unknown_and_without_the_secret(team, proxy):
    with Proxy(team.settings.local_url) as webhook_proxy, team.serve_in_process():
        webhook_proxy.down = True
        team.add_webhook(webhook_proxy.url)
        team.wait_for_task()
        stop_polls(proxy)
        edited, deleted = team.answer_pairs(2)
        team.studio.patch(
            f"/api/annotations/{edited['id']}/", json={"result": make_choice_result("unsure")}
        )
        team.studio.delete(f"/api/annotations/{deleted['id']}/")
        events = [body for *_, body in webhook_proxy.seen]
        assert len(events) == 4

        assert {post_event(team, body, wrong) for body in events for wrong in ("", "x")} == {401}
        unknown = json.dumps({"action": "SOMETHING_NEW", "project": {"id": team.pair}})
        for body in (unknown, *events[::-1], *events):
            assert post_event(team, body, team.secret) == 200
        assert get_stored_answers(team.project.store) == team.get_studio_answers()

        team.answer_pairs(2)
        proxy.rule = lambda *_: PASS
        team.assert_answers_equal(3)
        wait_until(
            "bfal to stop counting on events", lambda: not team.project.get_status().by_webhook
        )


def test_start_training_corrects_a_false_event(team, monkeypatch):
    monkeypatch.setattr(pair_sync, "FULL_SYNC_INTERVAL_SECONDS", 600)
    with Proxy(team.settings.local_url) as webhook_proxy, team.serve_in_process():
        team.add_webhook(webhook_proxy.url)
        team.answer_pairs(1)
        event = json.loads(webhook_proxy.seen[0][-1])
        event["annotation"]["id"] += 10**6
        post_event(team, json.dumps(event), team.secret)
        assert team.project.get_status().answers == 2
        start = json.dumps({"action": "START_TRAINING", "project": {"id": team.pair}})
        post_event(team, start, team.secret)
        team.assert_answers_equal(1)


def test_label_studio_down_for_a_while(team, proxy):
    with team.serve_in_process():
        team.answer_pairs(2)
        team.assert_answers_equal(2)
        proxy.down = True
        team.answer_pairs(2)
        problems = wait_until("the problem to show", lambda: team.project.get_status().problems)
        assert "no reply from Label Studio" in problems[0]
    with team.serve_in_process():
        assert team.project.get_status().answers == 2
        assert team.project.get_snapshot().confirmed.shape == (80,)
        proxy.down = False
        team.assert_answers_equal(4)
        wait_until("the problems to clear", lambda: not team.project.get_status().problems)


def test_a_task_import_whose_reply_is_lost_is_not_repeated(team, proxy):
    actions = iter([DROP_REPLY])
    proxy.rule = lambda method, path, body: (
        next(actions, PASS) if is_task_import(method, path) else PASS
    )
    with team.serve_in_process():
        team.answer_pairs(3)
        team.assert_answers_equal(3)
        assert_no_pair_is_repeated(team)


def test_killed_between_creating_a_task_and_recording_it_and_while_answers_come(team, proxy):
    team.add_webhook()
    started = threading.Event()
    killed = threading.Event()

    def kill_on_task_import(method, path, body):
        if is_task_import(method, path) and not killed.is_set():
            started.wait()
            process.kill()
            process.wait()
            killed.set()
        return PASS

    proxy.rule = kill_on_task_import
    with team.serve_in_subprocess() as process:
        started.set()
        wait_until("the kill", killed.is_set)
    team.answer_pairs(2)
    assert team.read_store(lambda store: store.pairs.get_task_ids()) == set()

    with team.serve_in_subprocess():
        team.answer_pairs(4)
        initial_log = wait_until(
            "classes", lambda: team.read_store(lambda store: list(store.log.iter_applied_entries()))
        )
    team.answer_pairs(1)
    with team.serve_in_process():
        team.assert_answers_equal(7)
        assert (
            list(team.project.store.log.iter_applied_entries())[: len(initial_log)] == initial_log
        )
        assert_no_pair_is_repeated(team)


def test_a_lost_data_directory_is_rebuilt_and_a_backup_restored_while_bfal_runs(team, tmp_path):
    def run_bfal(*arguments):
        command = [
            *BFAL_COMMAND,
            *arguments,
            tmp_path / "b.zip",
            "--data-dir",
            team.settings.data_dir,
        ]
        subprocess.run(command, check=True)

    image = team.images[0]
    with team.serve_in_process():
        team.add_webhook()
        wait_until("the project", lambda: team.project)
        url = team.settings.backend_url
        callbacks.ensure_ml_backend(team.studio, team.pair, url, team.secret, team.make_params())
        team.answer_pairs(4)
        named = team.get_class_of(image).id
        corrections.rename_class(team.project, named, "crimson")
        run_bfal("backup")
        team.answer_pairs(2)
        founder = team.project.pool.get_task_id(
            next(c.founder for c in team.project.get_snapshot().classes if c.name)
        )

    shutil.rmtree(team.settings.data_dir)
    team.make_params()  # puts the features file back, as its owner would
    with team.serve_in_process():
        team.assert_answers_equal(6)
        assert team.get_class_of(founder).name is None
        wait_until("the new secret to be in place", lambda: team.project.setup.has_webhook)
        assert callbacks.list_ml_backends(team.studio, team.pair)[0]["state"] == "CO"

        run_bfal("restore")
        team.answer_pairs(1)
        team.assert_answers_equal(7)
        assert (team.get_class_of(founder).id, team.get_class_of(founder).name) == (
            named,
            "crimson",
        )


def try_delete_project(team, project_id):
    # Label Studio fails with a foreign key error if bfal adds a task during the deletion.
    try:
        team.studio.delete(f"/api/projects/{project_id}/")
    except StudioError as error:
        assert "FOREIGN KEY" in str(error)
        return False
    return True


def test_one_broken_project_does_not_stop_the_others(team, local_studio, tmp_path):
    damaged, deleted = (Team(local_studio, tmp_path, images=8) for _ in range(2))
    damaged.connect()
    deleted.connect()
    database = team.settings.data_dir / "projects" / str(damaged.pair) / "log.sqlite3"
    database.parent.mkdir(parents=True)
    database.write_text("not a database, " * 100)
    with team.serve_in_process(damaged.pair, deleted.pair) as deleted.backend:
        deleted.answer_pairs()
        deleted.assert_answers_equal(1)
        wait_until("the project to be deleted", lambda: try_delete_project(team, deleted.pair))
        team.answer_pairs(2)
        team.assert_answers_equal(2)
        assert "restore a backup" in team.backend.get_problems()[damaged.pair]
        wait_until("the problem to show", lambda: deleted.project.get_status().problems)
        assert deleted.project.get_status().answers == 1
        wait_until(
            "predictions to end", lambda: not team.backend.list_projects_for_source(deleted.source)
        )


def test_another_label_studios_project_with_the_same_id_changes_nothing(team):
    with team.serve_in_process():
        answered = team.answer_pairs()[0]
        team.assert_answers_equal(1)
        team.project.store.set_metadata(PROJECT_CREATED_AT, "2020-01-01T00:00:00Z")
    team.studio.delete(f"/api/tasks/{answered['task']}/")
    with team.serve_in_process():
        problems = wait_until("the refusal", lambda: team.project.get_status().problems)
        assert "is not the one that this data directory was made for" in problems[0]
        assert team.project.get_status().answers == 1
