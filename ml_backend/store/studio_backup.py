"""The part of a backup that holds the private Label Studio of `bfal up`.

A backup is copied to other machines, so it holds nothing that opens the running Label Studio or
bfal. It keeps the accounts with their salted password hashes, so that annotators can sign in again.
"""

import re
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

from ml_backend.atomic_write import sync_path
from ml_backend.errors import BfalError
from ml_backend.images.urls import COPIES_DIRECTORY
from ml_backend.sqlite import connect_read_only, snapshot_database
from ml_backend.store import data_dir

DATABASE_FILE = "label_studio.sqlite3"
# What `bfal up` has imported from the directory of images.
IMPORT_RECORDS = ("imported.json", "boxes.txt")

# `bfal up` sets its owner's token and password, and the webhook's secret, again when it starts.
_REMOVE_CREDENTIALS = """
DELETE FROM django_session;
DELETE FROM token_blacklist_blacklistedtoken;
DELETE FROM token_blacklist_outstandingtoken;
UPDATE authtoken_token SET key = lower(hex(randomblob(20)));
UPDATE organization SET token = lower(hex(randomblob(20)));
UPDATE project SET token = lower(hex(randomblob(20)));
UPDATE htx_user SET password = '!' WHERE id = (SELECT min(id) FROM htx_user);
UPDATE webhook SET headers = (SELECT json_group_object(key, '') FROM json_each(headers));
"""
# Those of ML backends, cloud storages and model providers, in any table.
_CREDENTIAL_COLUMN = re.compile(
    r"basic_auth_pass|aws_.*|.*_credentials|(account|api)_key|auth_token|(task_data_)?password"
)
_COPY_URL = re.compile(rf'\?d=({COPIES_DIRECTORY}/[^"&\\]+)')


def iter_files(studio: Path, pair_projects: list[int], scratch: Path) -> Iterator[tuple[str, Path]]:
    """Yield the files to back up from the directory `studio`, each with its relative path.

    The database is a copy in `scratch`. Nothing is yielded if there is no Label Studio.
    """
    if not (studio / DATABASE_FILE).exists():
        return
    # Before the database: an image that is recorded as imported must have its task.
    yield from ((name, studio / name) for name in IMPORT_RECORDS if (studio / name).exists())
    copy = scratch / DATABASE_FILE
    snapshot_database(studio / DATABASE_FILE, copy)
    with closing(sqlite3.connect(copy, autocommit=True)) as connection:
        _remove_credentials(connection)
        # Waiting pairs show copies of their images, which nothing would create again.
        query = "SELECT data FROM task WHERE project_id = ? AND NOT is_labeled"
        tasks = [
            data for project in pair_projects for (data,) in connection.execute(query, [project])
        ]
    yield DATABASE_FILE, copy
    copies = {unquote(name) for data in tasks for name in _COPY_URL.findall(data)}
    paths = [studio / "files" / name for name in sorted(copies) if ".." not in name.split("/")]
    for path in (*paths, *studio.glob("media/**")):
        if path.is_file():
            yield str(path.relative_to(studio)), path


def _remove_credentials(connection: sqlite3.Connection) -> None:
    connection.executescript(_REMOVE_CREDENTIALS)
    query = """SELECT tables.name, columns.name
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table' AND tables.name != 'htx_user'"""
    for table, column in connection.execute(query).fetchall():
        if _CREDENTIAL_COLUMN.fullmatch(column):
            connection.execute(f"""UPDATE "{table}" SET "{column}" = '' WHERE "{column}" != ''""")
    connection.execute("VACUUM")  # The old values would otherwise remain in free pages.


def restore_studio(extracted: Path, directory: Path) -> None:
    """Move the Label Studio in `extracted` into the data directory `directory`.

    If that has a later state of the same Label Studio, it is kept, for its later answers.
    """
    studio = directory / "studio"
    is_from_up = studio.exists() or (directory / "local.json").exists()
    if data_dir.list_stored_projects(directory) and not is_from_up:
        raise BfalError(f"{directory} belongs to `bfal serve`: choose another --data-dir")
    existing_identity = _read_identity(studio)
    if existing_identity == _read_identity(extracted):
        return
    with data_dir.lock_directory(directory, exclusive=True):
        if studio.exists():
            studio.replace(directory / f"replaced-{time.time_ns()}-studio")
        if existing_identity:  # The cache describes the tasks of that other Label Studio.
            shutil.rmtree(directory / "pools", ignore_errors=True)
        extracted.chmod(0o700)
        extracted.replace(studio)
        sync_path(directory)


def _read_identity(studio: Path) -> list[str]:
    """Return the creation times of the first two projects; empty if they are unreadable."""
    path = studio / DATABASE_FILE
    if path.exists():
        with suppress(sqlite3.DatabaseError), closing(connect_read_only(path)) as connection:
            if connection.execute("PRAGMA quick_check").fetchone() == ("ok",):
                query = "SELECT created_at FROM project ORDER BY id LIMIT 2"
                return [created_at for (created_at,) in connection.execute(query)]
    return []
