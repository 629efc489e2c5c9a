"""The forwarding model, in label-studio-ml's own server."""

import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import requests

import ml_backend.studio
from ml_backend.project.connect import register_backend
from ml_backend.studio import callbacks
from tests.e2e.helpers import (
    ensure_test_environment,
    find_free_port,
    make_choice_result,
    wait_until,
)
from tests.e2e.team import Team, shorten_poll_intervals
from tests.e2e.up_process import is_listening

MODEL_SCRIPT = Path(ml_backend.studio.__path__[0], "forwarding_model.py")


@contextmanager
def run_label_studio_ml(directory, port, team):
    """Run label-studio-ml as its users do: with its own pins, and without bfal."""
    # label-studio-ml imports redis and rq without declaring them.
    python = ensure_test_environment("label-studio-ml", "label-studio-ml==1.0.9", "redis", "rq")
    variables = {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "BFAL_URL": team.settings.local_url,
        "BFAL_WEBHOOK_SECRET": team.secret,
    }
    options = {"cwd": directory, "env": variables}
    init = ["label-studio-ml", "init", "ml", "--script", f"{MODEL_SCRIPT}:BfalModel"]
    subprocess.run(init, check=True, **options)
    start = ["label-studio-ml", "start", "ml", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(start, process_group=0, **options) as process:
        try:
            wait_until("label-studio-ml", lambda: is_listening(port))
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_model_connects_forwards_events_and_predicts(local_studio, tmp_path, monkeypatch):
    shorten_poll_intervals(monkeypatch)
    team = Team(local_studio, tmp_path, images=20)
    port = find_free_port()
    public_url = f"http://127.0.0.1:{port}"
    team.settings = replace(team.settings, public_url=public_url)
    team.connect()
    events = []
    with run_label_studio_ml(tmp_path, port, team), team.serve_in_process() as backend:
        record = team.project.record_event
        monkeypatch.setattr(team.project, "record_event", lambda e: (events.append(e), record(e)))
        assert (
            register_backend(team.studio, backend.settings, team.pair, team.make_params()) is None
        )
        assert callbacks.list_ml_backends(team.studio, team.pair)[0]["state"] == "CO"

        annotation, *_ = team.answer_pairs(4)
        team.studio.delete(f"/api/annotations/{annotation['id']}/")
        wait_until("five events", lambda: len(events) == 5)

        # That server has no authentication, so its callers must not add answers or read labels.
        task = team.wait_for_task()
        event = {"action": "ANNOTATION_CREATED", "project": {"id": team.pair}, "task": task}
        event["annotation"] = annotation | {"task": task["id"], "result": make_choice_result("yes")}
        requests.post(f"{public_url}/webhook", json=event, timeout=60).raise_for_status()
        wait_until("a sixth event", lambda: len(events) == 6)
        assert events == [{"action": "LOOK", "project": {"id": team.pair}}] * 6
        team.assert_answers_equal(3)

        image = team.images[0]
        label = {"result": make_choice_result("red", "colour", "photo")}
        team.studio.post(f"/api/tasks/{image}/annotations/", json=label)
        team.project.refresh_source()
        wait_until("the label", lambda: team.get_class_of(image).name == "red")
        body = {"project": f"{team.source}.1", "tasks": [{"id": image}]}
        assert not requests.post(f"{public_url}/predict", json=body, timeout=60).ok
        response = requests.post(
            f"{public_url}/predict", json=body, auth=("x", team.secret), timeout=60
        )
        assert response.json()["results"][0]["result"][0]["value"] == {"choices": ["red"]}
