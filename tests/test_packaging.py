"""The wheel is complete and resolves by itself. tests/slow/test_install.py also runs it."""

import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from ml_backend.errors import format_install_command
from tests.e2e.helpers import UV_COMMAND

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([*UV_COMMAND, "build", "--wheel", "--out-dir", directory, ROOT], check=True)
    [path] = directory.glob("*.whl")
    return path


def test_wheel_contains_every_file_of_the_packages(wheel_path):
    expected = {
        path.relative_to(ROOT).as_posix()
        for package in ("bfal_core", "ml_backend", "label_config")
        for path in (ROOT / package).rglob("*")
        if path.is_file() and path.suffix != ".pyc" and not path.name.startswith(".")
    }
    with zipfile.ZipFile(wheel_path) as wheel:
        assert expected - set(wheel.namelist()) == set()


def test_every_extra_resolves_outside_the_checkout(wheel_path):
    extras = ",".join(PYPROJECT["project"]["optional-dependencies"])
    pins = subprocess.check_output(
        [*UV_COMMAND, "pip", "compile", "-"],
        input=f"bfal[{extras}] @ {wheel_path.as_uri()}",
        cwd=wheel_path.parent,
        text=True,
    )
    assert "\nuv==" in pins
    assert "\nlabel-studio==" not in pins
    assert "uv" not in PYPROJECT["tool"]


@pytest.mark.parametrize("extra", ["torch", "dask"])
def test_install_command_names_this_python_and_the_requirements(extra):
    python, *arguments = shlex.split(format_install_command(extra))
    assert python == sys.executable
    requirements = arguments[arguments.index("install") + 1 :]
    assert requirements == sorted(PYPROJECT["project"]["optional-dependencies"][extra])
