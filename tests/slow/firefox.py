"""A minimal WebDriver BiDi client for the system's Firefox, which Playwright cannot drive."""

import itertools
import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from websockets.sync.client import connect

from tests.e2e.helpers import LAPTOP_VIEWPORT, wait_until

ENTER = "\ue006"
# Every host name resolves to loopback, so neither Firefox nor a page contacts another machine.
PREFERENCES = {"network.dns.forceResolve": "127.0.0.1", "network.proxy.type": 0}


class Firefox:
    """One tab. Elements are given by CSS selectors."""

    def __init__(self, connection):
        self._connection = connection
        self._command_ids = itertools.count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.create", type="tab")["context"]
        self._send_command(
            "browsingContext.setViewport", context=self._context, viewport=LAPTOP_VIEWPORT
        )

    def open_url(self, url):
        self._send_command(
            "browsingContext.navigate", context=self._context, url=url, wait="interactive"
        )

    def evaluate_script(self, expression):
        """Return the primitive value of `expression`, or None if it throws."""
        target = {"context": self._context}
        result = self._send_command(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        return result.get("result", {}).get("value")

    def wait_for_script(self, expression):
        """Wait until `expression` is truthy, even across a navigation, and return its value."""

        def evaluate_condition():
            try:
                return self.evaluate_script(expression)
            except RuntimeError:
                return None

        return wait_until(expression, evaluate_condition)

    def wait_for_text(self, selector, text):
        element = f"document.querySelector({json.dumps(selector)})"
        self.wait_for_script(f"{element}.innerText.includes({json.dumps(text)})")

    def press_keys(self, keys):
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self._perform_actions("key", actions)

    def click_element(self, selector, count=1):
        """Click the centre of the first match `count` times."""
        element = f"document.querySelector({json.dumps(selector)})"
        box = json.loads(self.wait_for_script(f"JSON.stringify({element}.getBoundingClientRect())"))
        x = round(box["x"] + box["width"] / 2)
        y = round(box["y"] + box["height"] / 2)
        click = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform_actions("pointer", [{"type": "pointerMove", "x": x, "y": y}, *click * count])

    def _perform_actions(self, source, actions):
        sources = [{"type": source, "id": source, "actions": actions}]
        self._send_command("input.performActions", context=self._context, actions=sources)

    def _send_command(self, method, **params):
        command = {"id": next(self._command_ids), "method": method, "params": params}
        self._connection.send(json.dumps(command))
        response = json.loads(self._connection.recv(timeout=120))
        if response["type"] == "error":
            raise RuntimeError(f"{method} failed: {response['message']}")
        return response["result"]


@contextmanager
def run_firefox(profile_directory):
    """Start a headless Firefox with a new profile, and yield a `Firefox`."""
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if executable is None:
        pytest.skip("needs `firefox-esr` or `firefox` on PATH")
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in PREFERENCES.items())
    (profile_directory / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--no-remote", "--remote-debugging-port=0"]
    address_file = profile_directory / "WebDriverBiDiServer.json"
    with subprocess.Popen([*command, "--profile", profile_directory]) as process:
        try:
            wait_until("Firefox", lambda: address_file.exists() and address_file.stat().st_size)
            port = json.loads(address_file.read_text())["ws_port"]
            url = f"ws://127.0.0.1:{port}/session"
            with connect(url, proxy=None, ping_interval=None, max_size=None) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()
