import csv
import io
import json
import shutil
import signal
import socket
import stat
import subprocess

import numpy as np
import pytest
from PIL import Image

from ml_backend.images.urls import parse_local_path
from ml_backend.local.studio import get_template_database_path
from ml_backend.studio import callbacks, projects
from ml_backend.studio.client import ANNOTATION_FIELDS
from ml_backend.studio.pairs import parse_reply
from tests.e2e.helpers import (
    BFAL_COMMAND,
    find_free_port,
    get_next_task,
    get_shown_task_id,
    log_in,
    submit_answer,
    wait_for_pair,
    wait_until,
)
from tests.e2e.up_process import DEMO_DIGITS, UpProcess, get_demo_digit

PHOTO_PATHS = ["a b/1 + 1 = 2 & 50% #1?.PNG", "a b/ünï 猫.png", *(f"{n}.png" for n in range(22))]
COPY_REQUESTS_SCRIPT = (
    "performance.getEntriesByType('resource').filter((e) => /copies/.test(e.name))"
)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/a b").mkdir(parents=True)
    for number, name in enumerate(PHOTO_PATHS):
        pixels = np.random.default_rng(number).integers(0, 255, (20 + number, 20), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / name, "PNG")
    return tmp_path / "photos"


def read_export(up):
    return list(csv.DictReader(io.StringIO(up.call_api("export").content.decode("utf-8-sig"))))


def get_task_ids_by_path(up):
    tasks = up.studio.iter_tasks(up.connection["source_project"])
    return {
        parse_local_path(task["data"]["image"]).removeprefix("photos/"): task["id"]
        for task in tasks
    }


def test_demo_is_answered_by_keyboard_and_exported(page, tmp_path):
    offline_variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no models")}
    with UpProcess(tmp_path / "data", environment=offline_variables) as up:
        requested_urls = []
        answers = {}
        page.on("request", lambda request: requested_urls.append(request.url))
        login = up.connection["studio_email"], up.connection["studio_password"]
        log_in(page, projects.make_labeling_url(up.studio.url, up.pair), *login)
        for _ in range(20):
            wait_for_pair(page)
            assert page.locator(".bfal input:checked").count() == 0
            task_id = get_shown_task_id(page)
            data = up.studio.get(f"/api/tasks/{task_id}/")["data"]
            query, sample = (get_demo_digit(data[side]) for side in ("query", "sample"))
            answers[task_id] = (data, "yes" if query == sample else "no")
            page.keyboard.press(answers[task_id][1][0])
        wait_until("20 answers", lambda: up.call_api("status").json()["answers"] == 20)

        stored = up.studio.iter_tasks(up.pair, include=ANNOTATION_FIELDS, annotated=True)
        replies = {task["id"]: parse_reply(*task["annotations"]).verdict for task in stored}
        assert replies == {task_id: verdict for task_id, (_, verdict) in answers.items()}
        rows = {int(row["task_id"]): row for row in read_export(up)}
        assert len(rows) == len(DEMO_DIGITS)
        for data, verdict in answers.values():
            query = rows[data["query_task"]]
            sample = rows[data["sample_task"]]
            assert (query["class_id"] == sample["class_id"]) == (verdict == "yes")
            assert verdict == "no" or query["source"] == "confirmed"
        assert all(url.startswith((up.studio.url, "blob:", "data:")) for url in requested_urls)

        # The next pair's images are prefetched, and then loaded from the browser's cache.
        page.reload()
        wait_for_pair(page)
        page.wait_for_function(f"{COPY_REQUESTS_SCRIPT}.some((e) => e.initiatorType === 'fetch')")
        page.evaluate("performance.clearResourceTimings()")
        page.keyboard.press("u")
        wait_for_pair(page)
        editor_requests = (
            f"{COPY_REQUESTS_SCRIPT}.filter((e) => e.initiatorType === 'xmlhttprequest')"
        )
        assert page.evaluate(f"{editor_requests}.some((e) => e.deliveryType === 'cache')")


def test_restart_after_sigkill_applies_file_changes_and_logs_no_secret(photos, tmp_path):
    modification_times = {path: path.stat().st_mtime_ns for path in photos.rglob("*")}
    variables = {
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(get_template_database_path().parents[1]),
    }
    with UpProcess(tmp_path / "data", "~/photos", "--model", "pixels", environment=variables) as up:
        tasks = get_task_ids_by_path(up)
        assert sorted(tasks) == sorted(PHOTO_PATHS)
        assert callbacks.list_ml_backends(up.studio, up.pair)[0]["readable_state"] == "Connected"
        for _ in range(3):
            submit_answer(
                up.studio,
                wait_until("a pair", lambda: get_next_task(up.studio, up.pair))["id"],
                "no",
            )
        assert "another bfal is using" in get_refusal(photos, "--data-dir", up.data_dir)

        secrets = json.loads((up.data_dir / "secrets.json").read_text())
        secrets = [
            *secrets.values(),
            *(up.connection[f"studio_{s}"] for s in ("token", "password")),
        ]
        logs = up.log.read_text() + (up.data_dir / "studio/label-studio.log").read_text()
        assert [secret for secret in secrets if secret in logs] == []
        for name in ("connection.json", "secrets.json", "local.json"):
            assert stat.S_IMODE((up.data_dir / name).stat().st_mode) == 0o600

        up.stop(signal.SIGKILL)
        assert {path: path.stat().st_mtime_ns for path in photos.rglob("*")} == modification_times
        (photos / "a b").rename(photos / "renamed")
        shutil.copyfile(photos / "0.png", photos / "new.png")
        (photos / "1.png").unlink()
        shutil.copytree(up.data_dir / "studio", tmp_path / "older", symlinks=True)
        up.start()

        wait_until("the changes", lambda: "Images since the last start" in up.log.read_text())
        assert "1 new, 2 moved, 1 gone" in up.log.read_text()
        expected_tasks = {name.replace("a b", "renamed"): task for name, task in tasks.items()}
        actual_tasks = get_task_ids_by_path(up)
        del expected_tasks["1.png"], actual_tasks["new.png"]
        assert actual_tasks == expected_tasks
        assert len(list(up.studio.iter_projects())) == 2
        wait_until("the answers", lambda: up.call_api("status").json()["answers"] == 3)
        assert up.stop(signal.SIGINT) == 0
        assert "Traceback" not in up.log.read_text()

        # An older database lacks the tasks of the files that were added or renamed since.
        for suffix in ("", "-wal", "-shm"):
            name = f"label_studio.sqlite3{suffix}"
            (up.data_dir / "studio" / name).unlink(missing_ok=True)
            if (tmp_path / "older" / name).exists():
                shutil.copy(tmp_path / "older" / name, up.data_dir / "studio")
        up.start()
        assert get_task_ids_by_path(up).keys() >= {"new.png", *expected_tasks}

    assert "was made for" in get_refusal(photos / "renamed", "--data-dir", up.data_dir)


def get_refusal(*arguments):
    """Run `bfal up`, assert that it fails, and return its one-line error message."""
    ports = ["--port", str(find_free_port()), "--studio-port", str(find_free_port())]
    command = [*BFAL_COMMAND, "up", "--no-browser", *ports, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def test_invalid_arguments_are_refused_in_one_line(photos, tmp_path, monkeypatch):
    data = ["--data-dir", tmp_path / "data"]
    (tmp_path / "empty").mkdir()
    assert "is not a folder" in get_refusal(tmp_path / "missing", *data)
    assert "there are no images" in get_refusal(tmp_path / "empty", *data)
    assert "never writes to" in get_refusal(photos, "--data-dir", photos / "data")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        for flag in ("--port", "--studio-port"):
            assert f"in use: choose another with {flag}" in get_refusal(photos, *data, flag, port)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no models"))
    assert "cannot download" in get_refusal(photos, *data)
