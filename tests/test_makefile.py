import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def run_make(directory, *arguments):
    for name in ("Makefile", ".python-version"):
        shutil.copy(Path(__file__).parents[1] / name, directory)
    (directory / "pyproject.toml").touch()
    environment = os.environ | {"MAKEFLAGS": ""}  # not those of the make that runs the tests
    return subprocess.run(
        ["make", *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )


def write_fake_python(version, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    override = f"import sys; sys.version_info = {version}; "
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{override}$2"\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("version", [(3, 13, 9), (3, 15, 0)])
def test_another_python_is_refused_before_anything_is_made(tmp_path, version):
    result = run_make(tmp_path, "run", f"PYTHON={write_fake_python(version, tmp_path / 'other')}")
    assert result.returncode and "make run PYTHON=/path/to/python3.14" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_an_environment_made_with_another_python_is_not_kept(tmp_path):
    write_fake_python((3, 11, 7), tmp_path / ".venv/bin/python")
    result = run_make(tmp_path, "test", f"PYTHON={sys.executable}")
    assert result.returncode and "rm -r .venv" in result.stderr
    write_fake_python((3, 14, 5), tmp_path / ".venv/bin/python")
    assert run_make(tmp_path, "check-python", "PYTHON=missing").returncode == 0
