import fcntl

import pytest

from ml_backend.sqlite import Database

MIGRATIONS = ["CREATE TABLE numbers (value)"]


def is_locked(path):
    with path.with_suffix(".lock").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("is_cache", [False, True])
def test_every_commit_and_its_checkpoint_run_under_the_file_lock(tmp_path, is_cache):
    database = Database(tmp_path / "a.sqlite", MIGRATIONS, is_cache=is_cache)
    locked = {}
    database.connection.set_trace_callback(
        lambda sql: locked.setdefault(sql.split()[0], set()).add(is_locked(database.path))
    )
    database.execute("INSERT INTO numbers VALUES (1)")
    database.execute_many("INSERT INTO numbers VALUES (?)", [[2], [3]])
    assert database.fetch_column("SELECT value FROM numbers") == [1, 2, 3]
    assert (locked["COMMIT"], locked["SELECT"]) == ({True}, {False})
    database.close()
