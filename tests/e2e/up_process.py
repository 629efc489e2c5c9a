"""Run `bfal up` as a subprocess, and access it through its documented interfaces."""

import json
import os
import signal
import socket
import subprocess

import numpy as np
import requests
from sklearn.datasets import load_digits

from ml_backend.studio.client import StudioClient
from tests.e2e.helpers import BFAL_COMMAND, find_free_port, wait_until

DEMO_DIGITS = np.random.default_rng(0).permutation(load_digits().target)


def get_demo_digit(url):
    """Return the true label of a demo image, for the simulated annotator."""
    return DEMO_DIGITS[int(url[-8:-4])]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class UpProcess:
    def __init__(self, data_dir, *arguments, environment=None, program=BFAL_COMMAND):
        self.data_dir = data_dir
        self.port = find_free_port()
        self.studio_port = find_free_port()
        self.log = data_dir.with_suffix(".log")
        self.command = [*program, "up", *arguments, "--data-dir", data_dir, "--no-browser"]
        self.command += ["--port", str(self.port), "--studio-port", str(self.studio_port)]
        self._environment = os.environ | (environment or {})

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGTERM)

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.data_dir.parent,
                stdout=log,
                stderr=log,
                env=self._environment,
            )
        try:
            wait_until("bfal up", self._has_printed_links, timeout=500)
            self.connection = json.loads((self.data_dir / "connection.json").read_text())
            self.pair = self.connection["pair_project"]
            self.studio = StudioClient(
                self.connection["studio_url"], self.connection["studio_token"]
            )
            wait_until("pairs", lambda: self.call_api("status").json()["waiting"], timeout=500)
        except BaseException:
            self.process.kill()
            raise

    def stop(self, signal_number):
        """Signal only bfal, wait until Label Studio has exited too, and return bfal's status."""
        self.process.send_signal(signal_number)
        status = self.process.wait(120)
        wait_until("Label Studio to end", lambda: not is_listening(self.studio_port))
        return status

    def call_api(self, path, method="GET", **body):
        url = f"{self.connection['backend_url']}/api/projects/{self.pair}/{path}"
        headers = {"Authorization": f"Bearer {self.connection['backend_token']}"}
        response = requests.request(method, url, json=body or None, headers=headers, timeout=120)
        response.raise_for_status()
        return response

    def _has_printed_links(self):
        assert self.process.poll() is None, self.log.read_text()
        return "Ctrl-C" in self.log.read_text()
