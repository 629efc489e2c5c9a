"""Annotator actions in Label Studio, through its API and in a browser, and general test support."""

import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from ml_backend.errors import BfalError
from ml_backend.local.network import LOOPBACK, check_port_free
from ml_backend.studio.client import StudioError

BFAL_COMMAND = [sys.executable, "-c", "from ml_backend.cli.main import main; main()"]
UV_COMMAND = [sys.executable, "-m", "uv"]
# With their own pins, neither Label Studio nor label-studio-ml runs on bfal's Python.
STOCK_PYTHON = "3.11"
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
# The body of a next-task request from a plain link. After "Label All Tasks" it is {}.
DEFAULT_NEXT_TASK_BODY = {
    "ordering": [],
    "selectedItems": {"all": False, "included": []},
    "filters": {"conjunction": "and", "items": []},
}
# Below the ephemeral range, from which a client socket can take a port before its server binds it.
# The order is unseeded, so that parallel test processes use different ports.
_unused_ports = random.SystemRandom().sample(range(12_000, 32_768), 5000)


def ensure_test_environment(name, *requirements):
    """Return the Python of a cached virtual environment that has `requirements` installed."""
    cache_directory = os.environ.get("BFAL_TEST_ENVIRONMENTS") or user_cache_path("bfal") / "tests"
    directory = Path(cache_directory, name)
    python = directory / "bin" / "python"
    if not (directory / "ready").exists():
        options = ["--no-project", "--clear", "--python", STOCK_PYTHON]
        subprocess.run([*UV_COMMAND, "venv", *options, directory], check=True)
        install = ["pip", "install", "--python", python, *requirements]
        subprocess.run([*UV_COMMAND, *install], check=True)
        (directory / "ready").touch()
    return python


def find_free_port():
    """Return a free port that this process has not returned before."""
    while True:
        with suppress(BfalError):
            return check_port_free(LOOPBACK, _unused_ports.pop(), "")


def wait_until(description, predicate, timeout=120):
    """Poll until predicate() is truthy, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {description}"
        time.sleep(0.1)
    return value


def get_next_task(studio, project, body=DEFAULT_NEXT_TASK_BODY):
    """Return the task that the labeling page would get, or None if the queue is empty."""
    try:
        params = {"id": "next_task", "project": project}
        return studio.post("/api/dm/actions", params=params, json=body)
    except StudioError as error:
        if error.status != 404:
            raise
        return None


def make_choice_result(value, tag="same", on="query"):
    """Return an annotation result with one choice."""
    return [{"from_name": tag, "to_name": on, "type": "choices", "value": {"choices": [value]}}]


def submit_answer(studio, task_id, value):
    return studio.post(
        f"/api/tasks/{task_id}/annotations/", json={"result": make_choice_result(value)}
    )


def launch_chromium(playwright, executable=None, host="127.0.0.1"):
    """Launch a headless Chromium that can resolve only localhost and `host`."""
    flags = [
        f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}, EXCLUDE localhost",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--disable-quic",
        "--disable-sync",
        "--no-proxy-server",
    ]
    executable = executable or shutil.which("chromium")
    return playwright.chromium.launch(executable_path=executable, args=flags)


def log_in(page, url, email, password):
    """Open `url` in Label Studio through its login form."""
    page.goto(url)
    page.fill("input[name=email]", email)
    page.fill("input[name=password]", password)
    page.press("input[name=password]", "Enter")
    page.wait_for_url(lambda current_url: "/user/login" not in current_url)


def sign_up(page, invite_url, email):
    page.goto(invite_url)
    page.fill("input[name=email]", email)
    page.fill("input[name=password]", "a long password")
    page.select_option("select[name=how_find_us]", index=1)
    page.press("input[name=password]", "Enter")
    page.wait_for_url(lambda current_url: "/user/signup" not in current_url)


def wait_for_pair(page):
    """Wait until a pair that was not seen before is on the screen, with all its images drawn."""
    page.wait_for_function(
        """() => {
            const pair = document.querySelector(".bfal:not([data-seen])");
            const frames = [...(pair?.querySelectorAll(".lsf-object") ?? [])];
            const drawn = (frame) => frame.querySelector(".konvajs-content")
                && frame.querySelector("img")?.naturalWidth > 0;
            return frames.length >= 2 && frames.every(drawn) && (pair.dataset.seen = "yes");
        }"""
    )


def get_shown_task_id(page):
    """Return the id of the task on the screen."""
    return int(page.inner_text(".lsf-current-task__task-id").split()[0])
