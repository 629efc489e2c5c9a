import os
import subprocess
import sys

import pytest

from ml_backend import atomic_write


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_failed_write_leaves_the_target_unchanged(tmp_path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr(atomic_write, "_open_unnamed_file", lambda *_: None)
    target = tmp_path / "file"
    with atomic_write.open_atomic(target, 0o600) as file:
        file.write(b"first")
    with pytest.raises(ZeroDivisionError), atomic_write.open_atomic(target) as file:
        file.write(b"second")
        raise ZeroDivisionError
    assert (list(tmp_path.iterdir()), target.read_bytes()) == ([target], b"first")
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="needs files without a name")
def test_a_killed_writer_leaves_no_file(tmp_path):
    program = """
import os, pathlib, sys
from ml_backend.atomic_write import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as file:
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "file"]).returncode == -9
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("unnamed", [True, False])
def test_the_last_of_two_concurrent_writers_wins(tmp_path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr(atomic_write, "_open_unnamed_file", lambda *_: None)
    target = tmp_path / "file"
    with atomic_write.open_atomic(target) as file:
        file.write(b"the slower one")
        atomic_write.write_atomic(target, b"the quicker one")
    assert (list(tmp_path.iterdir()), target.read_bytes()) == ([target], b"the slower one")


def test_a_write_removes_stale_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic_write, "_open_unnamed_file", lambda *_: None)
    (stale := tmp_path / f".file[1].{'a' * 16}.part").touch()
    os.utime(stale, (0, 0))
    atomic_write.write_atomic(tmp_path / "file[1]", b"whole")
    assert not stale.exists()
