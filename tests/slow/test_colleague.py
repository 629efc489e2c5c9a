"""A colleague joins `bfal up --host 0.0.0.0` from another network namespace.

The server has a namespace of its own too, so nothing listens on this machine's interfaces.
"""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

from ml_backend.local.studio import ensure_environment
from tests.e2e.helpers import (
    BFAL_COMMAND,
    LAPTOP_VIEWPORT,
    launch_chromium,
    sign_up,
    wait_for_pair,
    wait_until,
)

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and `ip`"
)

ADDRESSES = {"server": "198.51.100.1", "colleague": "198.51.100.2"}
ANSWER_COUNT = 5


@pytest.fixture
def namespaces():
    """Two network namespaces joined by a veth pair, as {role: command prefix that enters it}."""

    def run_ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    names = {role: f"bfal-{role}-{os.getpid()}" for role in ADDRESSES}
    with ExitStack() as stack:
        for name in names.values():
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns delete {name}")
        peer = f"peer name eth0 netns {names['colleague']}"
        run_ip(f"-n {names['server']} link add eth0 type veth {peer}")
        for role, name in names.items():
            run_ip(f"-n {name} address add {ADDRESSES[role]}/24 dev eth0")
            run_ip(f"-n {name} link set eth0 up")
            run_ip(f"-n {name} link set lo up")
        yield {role: ["ip", "netns", "exec", name] for role, name in names.items()}


@contextmanager
def run_on_terminal(command):
    """Run `bfal up` on a pseudo-terminal, and yield its output once it has printed its links."""
    reader, writer = pty.openpty()
    output = bytearray()

    def read_output():
        with suppress(OSError):  # raised when the process closes the terminal
            while chunk := os.read(reader, 4096):
                output.extend(chunk)

    with subprocess.Popen(command, stdout=writer, stderr=writer) as process:
        os.close(writer)
        threading.Thread(target=read_output, daemon=True).start()
        try:
            wait_until("the links", lambda: b"Ctrl-C" in output or process.poll() is not None, 500)
            assert process.poll() is None, output.decode()
            yield output.decode(errors="replace")
        finally:
            process.terminate()
    os.close(reader)


def test_colleague_signs_up_and_answers_without_review_access(namespaces, playwright, tmp_path):
    ensure_environment()  # the namespaces have no route to a package index
    bfal = [*namespaces["server"], *BFAL_COMMAND]
    data_dir = ["--data-dir", tmp_path / "data"]
    launcher = tmp_path / "chromium"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(namespaces["colleague"])} chromium "$@"\n')
    launcher.chmod(0o755)

    def count_answers():
        status = subprocess.check_output([*bfal, "status", "--json", *data_dir])
        return json.loads(status)["answers"]

    with (
        run_on_terminal([*bfal, "up", "--host", "0.0.0.0", "--no-browser", *data_dir]) as output,
        launch_chromium(playwright, launcher, ADDRESSES["server"]) as browser,
    ):
        [invite_url] = re.findall(r"http://\S+/user/signup/\?token=\w+", output)
        assert invite_url.startswith(f"http://{ADDRESSES['server']}:8080/")
        page = browser.new_page(viewport=LAPTOP_VIEWPORT)
        page.set_default_timeout(120_000)
        sign_up(page, invite_url, "colleague@example.com")
        for _ in range(ANSWER_COUNT):
            wait_for_pair(page)
            page.keyboard.press("n")
        wait_until("the answers", lambda: count_answers() == ANSWER_COUNT)

        state = page.evaluate("fetch('/api/bfal/state').then((response) => response.json())")
        assert "review_token" not in state
        api_url = f"http://{ADDRESSES['server']}:{state['review_port']}/api/projects"
        assert page.goto(api_url).status == 401
