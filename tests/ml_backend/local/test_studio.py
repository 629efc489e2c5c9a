"""Installation of Label Studio's environment with the real uv, and a tiny wheel in its place."""

import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ml_backend.errors import BfalError
from ml_backend.local import studio
from ml_backend.local.studio import ensure_environment, get_environment_directory
from tests.e2e.helpers import find_free_port


@pytest.fixture(autouse=True)
def unreachable_index(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{find_free_port()}/simple")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def tiny_requirement(tmp_path, monkeypatch):
    path = tmp_path / "tiny-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    monkeypatch.setattr(studio, "REQUIREMENTS", (str(path),))


def assert_installed(python):
    subprocess.run([python, "-c", "import tiny"], check=True)
    assert list(get_environment_directory().parent.glob("*.partial-*")) == []


def test_concurrent_first_starts_install_once(tiny_requirement):
    lines = []
    with ThreadPoolExecutor(3) as executor:
        [python] = set(executor.map(ensure_environment, [lines.append] * 3))
    assert_installed(python)
    assert sum(line.startswith("Installed 1 package") for line in lines) == 1
    assert ensure_environment(pytest.fail) == python


def test_interrupted_installation_is_not_used(tiny_requirement):
    def raise_interrupt(line):
        if line.startswith("Resolved"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_environment(raise_interrupt)
    directory = get_environment_directory()
    assert not directory.exists()
    # SIGKILL also leaves the staging directory behind.
    directory.with_name(f"{directory.name}.partial-killed").mkdir()
    assert_installed(ensure_environment())


def test_environment_is_rebuilt_after_its_interpreter_is_removed(tiny_requirement, tmp_path):
    python = ensure_environment()
    python.unlink()
    python.symlink_to(tmp_path / "uninstalled")
    assert_installed(ensure_environment())


def test_error_without_network_names_the_cause_and_the_fix():
    with pytest.raises(BfalError, match=r"(?s)network.*UV_DEFAULT_INDEX.*127\.0\.0\.1"):
        ensure_environment()
    assert not get_environment_directory().exists()


def test_error_for_an_unusable_cache_directory(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(BfalError, match="XDG_CACHE_HOME"):
        ensure_environment()
