"""Run bfal's commands from a test."""

import json
import os
import subprocess

from typer.testing import CliRunner

from ml_backend.cli.main import build_app
from tests.e2e.helpers import BFAL_COMMAND


def run_bfal(*arguments):
    """Run a command in this process, assert that it succeeds, and return Typer's result."""
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_bfal_without_write_access(directory, *arguments):
    """Run a command in a process to which `directory` is read-only, and return its output."""
    command = [*BFAL_COMMAND, *arguments]
    if os.geteuid() == 0:  # Root ignores permissions until it gives up this capability.
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    try:
        return subprocess.check_output(command)
    finally:
        subprocess.run(["chmod", "-R", "u+w", directory], check=True)


def write_up_connection(home):
    """Add what `bfal up` records, and `serve_patterns` does not, to the connection file."""
    path = home / "data/connection.json"
    settings = {"model": "pixels", "document_root": str(home / "files"), "folder": "/photos"}
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
