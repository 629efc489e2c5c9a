"""Backups: a zip file from which the projects can be restored, given their images.

    project-ID.sqlite3   each pair project's database
    files/NAME/...       the file of an option, with the files that it refers to
    studio/...           the Label Studio of `bfal up`, without credentials
    manifest.json        the main file of each option, and the settings that chose the model

Both directions work while bfal runs.
"""

import json
import os
import re
import shutil
import sqlite3
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ml_backend.atomic_write import open_atomic, sync_path
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json, parse_json_object
from ml_backend.settings import Settings
from ml_backend.sqlite import Database, snapshot_database
from ml_backend.store import MetadataKey, Store, data_dir, studio_backup
from ml_backend.store.migrations import MIGRATIONS
from ml_backend.store.store import PROJECT_CREATED_AT, SPLITS

STAGED_DATABASE_FILE = "restore.sqlite3"
MANIFEST_FILE = "manifest.json"
SWAP_TIMEOUT_SECONDS = 60
_PROJECT_FILE = re.compile(r"project-([0-9]{1,18})\.sqlite3")

# Added to the ids of former annotators, so that a new user with the same id is another person.
ANNOTATOR_ID_OFFSET = 1_000_000
# The options that describe the source project, and so are taken from the receiving project.
_SOURCE_OPTIONS = ("source_project", "image_field", "label_tag")

_DETACH = """
UPDATE draws SET task = NULL WHERE NOT EXISTS (SELECT 1 FROM active_annotations AS a
    WHERE a.task = draws.task);
UPDATE tasks SET is_linked = 0, open = 0;
UPDATE annotations SET is_linked = 0, annotator = annotator + :offset;
UPDATE log SET entry = json_set(entry, '$.by', (json_extract(entry, '$.by') + :offset) || '')
    WHERE json_extract(entry, '$.kind') IN ('answer', 'setaside');
UPDATE log SET entry = json_set(entry, '$.weights', json((
        SELECT json_group_array(json_array(
            (json_extract(value, '$[0]') + :offset) || '', json_extract(value, '$[1]')))
        FROM json_each(entry, '$.weights'))))
    WHERE json_extract(entry, '$.kind') = 'weights';
UPDATE meta SET value = (SELECT json_group_object((name.key + :offset) || '', name.value)
        FROM json_each(meta.value) AS name)
    WHERE key = 'annotators';

-- A label that still waits for its image names that by task id.
DELETE FROM log WHERE position IS NULL AND json_extract(entry, '$.row') LIKE 'unread:%';
-- The new source project lacks the annotations that gave these labels, and must not withdraw them.
UPDATE log SET origin = 'backup', owner = NULL WHERE origin = 'choice';
DELETE FROM annotated_images;
DELETE FROM meta WHERE key IN ('gone', 'is a pair project', 'the template shows pages',
    'pairs read until', 'choices until', 'choices tag', 'labels file');
"""


class RestoredBackup(NamedTuple):
    projects: list[int]
    has_studio: bool  # whether it is a backup of `bfal up`
    settings: Json  # `folder`, `model` and `resolution` of the server that it came from


def write_backup(directory: Path, target: Path) -> list[int]:
    """Back up the data directory `directory` to the new file `target`. Return the projects' ids."""
    projects = data_dir.list_stored_projects(directory)
    if not projects:
        raise BfalError(f"there is no project in {directory}: give bfal's --data-dir")
    if target.exists():
        raise BfalError(f"{target} exists already: choose another name")
    try:
        with (
            # Beside the target, since the data directory's disk may be full or read-only.
            tempfile.TemporaryDirectory(prefix=".bfal-", dir=target.parent) as scratch,
            open_atomic(target, 0o600) as file,
            # On these databases, the default level takes five times as long for the same size.
            zipfile.ZipFile(
                file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
            ) as archive,
        ):
            for name, path in _iter_members(directory, projects, Path(scratch)):
                archive.write(path, name)
    except OSError as error:
        raise BfalError(f"cannot write {target}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise BfalError(f"cannot back up {directory}: {error}") from None
    return projects


def _iter_members(
    directory: Path, projects: list[int], scratch: Path
) -> Iterator[tuple[str, Path]]:
    """Yield each member's name in the archive, and the file with its content."""
    connection = data_dir.read_connection(directory)
    manifest: Json = {name: connection.get(name) for name in ("folder", "model", "resolution")}
    if manifest["folder"] and Path(manifest["folder"]).is_relative_to(directory):
        manifest["folder"] = None  # The demo generates its own images.
    manifest["files"] = {}
    options: set[tuple[str, str]] = set()
    for project in projects:
        copy = scratch / f"project-{project}.sqlite3"
        snapshot_database(data_dir.get_database_path(directory, project), copy)
        yield copy.name, copy
        with closing(Store(copy)) as store:
            params = store.options.get_params() or {}
        options |= {(name, value) for name, value in params.items() if isinstance(value, str)}

    for link in sorted(directory.glob("files/*")):
        option = next((name for name, value in options if value == link.name), None)
        if (option or link.suffix == ".model") and link.exists():
            paths = _list_option_files(option, link.resolve())
            root = os.path.commonpath([path.parent for path in (link.resolve(), *paths)])
            manifest["files"][link.name] = str(link.resolve().relative_to(root))
            yield from ((f"files/{link.name}/{path.relative_to(root)}", path) for path in paths)

    # After the logs, so that Label Studio's state is never older than theirs.
    for name, path in studio_backup.iter_files(directory / "studio", projects, scratch):
        yield f"studio/{name}", path
    (scratch / MANIFEST_FILE).write_text(json.dumps(manifest))
    yield MANIFEST_FILE, scratch / MANIFEST_FILE


def _list_option_files(option: str | None, path: Path) -> set[Path]:
    """Return the files that bfal reads for an option whose value is `path`."""
    paths = {path, *path.rglob("*")}
    if option == "features" and path.suffix.lower() == ".npy":
        paths.add(path.with_suffix(".txt"))
    if option == "classes":
        from ml_backend.pool.class_catalogue import read_catalogue  # which imports numpy

        with suppress(BfalError):  # A malformed catalogue must not prevent a backup.
            paths.update(photo for entry in read_catalogue(path) for photo in entry.photos)
    return {Path(os.path.normpath(path)) for path in paths if path.is_file()}


def restore_backup(
    source: Path, directory: Path, project: int | None = None, into_project: int | None = None
) -> RestoredBackup:
    """Replace the projects in the data directory `directory` by those of the backup `source`.

    Files of options and a Label Studio are restored only where they are missing. A project whose id
    belongs to another pair project by now is transferred to that. An invalid backup has no effect.

    Args:
        project: Restore only this project of the backup.
        into_project: Transfer the one restored project to this pair project of `directory`.
    """
    data_dir.create_directory(directory)
    with _open_scratch_directory(directory) as scratch:
        databases, manifest = _extract_backup(source, scratch)
        databases = _select_databases(databases, project, into_project)
        has_studio = (scratch / "studio").is_dir() and into_project is None
        if has_studio:
            if directory == Settings.data_dir.resolve():
                raise BfalError(f"{source} is a backup of `bfal up`: give a --data-dir for it")
            studio_backup.restore_studio(scratch / "studio", directory)
        else:
            for project_id, database in databases.items():
                _transfer_if_needed(database, directory, project_id, into_project is not None)
        for name, main_file in manifest.pop("files").items():
            _restore_option_files(scratch / "files" / name, main_file, directory)
        for project_id, database in databases.items():
            live = data_dir.get_database_path(directory, project_id)
            staged = live.with_name(STAGED_DATABASE_FILE)
            staged.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            database.replace(staged)
            sync_path(staged.parent)
    _wait_until_activated(directory)
    return RestoredBackup(sorted(databases), has_studio, manifest)


def _select_databases(
    databases: dict[int, Path], project: int | None, into_project: int | None
) -> dict[int, Path]:
    """Return the databases to restore, by the id that each project will have."""
    ids = ", ".join(map(str, sorted(databases)))
    if project is not None:
        if project not in databases:
            raise BfalError(f"the backup has no pair project {project}, only {ids}")
        databases = {project: databases[project]}
    if into_project is None:
        return databases
    if len(databases) > 1:
        raise BfalError(f"the backup has the pair projects {ids}: choose one with --project")
    return {into_project: next(iter(databases.values()))}


def _transfer_if_needed(restored: Path, directory: Path, project: int, is_required: bool) -> None:
    """Attach the database `restored` to the live `project`, if that is another pair project."""
    live = data_dir.get_database_path(directory, project)
    created_at = _read_metadata(live, PROJECT_CREATED_AT)
    if created_at is None and is_required:
        raise BfalError(
            f"{directory} has no pair project {project} yet: create it with `bfal up` or "
            "`bfal connect`, and wait until it asks its first question"
        )
    if created_at not in (None, _read_metadata(restored, PROJECT_CREATED_AT)):
        with closing(Store(live)) as receiver:
            transfer_project(restored, receiver)
            # The receiver's split was made without the backup's, whose test images are in use.
            if _read_metadata(restored, SPLITS):
                receiver.set_metadata(SPLITS, None)


def _read_metadata[T](database: Path, key: MetadataKey[T]) -> T:
    """Return a value of `database`, or the key's default if that is missing or corrupt."""
    if database.exists():
        with suppress(BfalError, sqlite3.DatabaseError), closing(Store(database)) as store:
            return store.get_metadata(key)
    return key.default


def _extract_backup(source: Path, scratch: Path) -> tuple[dict[int, Path], Json]:
    """Unpack and validate a backup. Return the migrated databases by project, and the manifest."""
    databases = {}
    manifest: Json = {"files": {}}
    try:
        with zipfile.ZipFile(source) as archive:
            for match in filter(None, map(_PROJECT_FILE.fullmatch, archive.namelist())):
                databases[int(match[1])] = scratch / match[0]
            if not databases:
                raise BfalError("it was not made by `bfal backup`")
            archive.extractall(scratch)
        for path in databases.values():
            if not path.stat().st_size:  # SQLite would open it as a new database.
                raise BfalError(f"{path.name} is empty")
            path.chmod(0o600)
            Store(path).close()
        if (scratch / MANIFEST_FILE).exists():  # Backups of formats 1 and 2 have none.
            manifest |= parse_json_object((scratch / MANIFEST_FILE).read_bytes(), MANIFEST_FILE)
        extracted = {path.name: path for path in scratch.glob("files/*")}
        for name, main_file in manifest["files"].items():
            root = extracted.get(name)
            if root is None or root / main_file not in root.rglob("*"):
                raise BfalError(f"it lacks the file {name}")
    except (OSError, zipfile.BadZipFile, zlib.error, BfalError) as error:
        raise BfalError(f"cannot restore {source}: {error}") from None
    for path in scratch.rglob("*"):
        sync_path(path)
    return databases, manifest


def _restore_option_files(extracted: Path, main_file: str, directory: Path) -> None:
    """Point the link `files/NAME` at the backup's copy, unless the original file still exists."""
    link = directory / "files" / extracted.name
    if link.exists():
        return
    # Label Studio's users can name any file in files/, but none whose name starts with a dot.
    relative_path = Path(".restored", extracted.name)
    shutil.rmtree(link.parent / relative_path, ignore_errors=True)
    (link.parent / relative_path).parent.mkdir(parents=True, exist_ok=True)
    extracted.replace(link.parent / relative_path)
    link.unlink(missing_ok=True)
    link.symlink_to(relative_path / main_file)


def _wait_until_activated(directory: Path) -> None:
    """Activate the staged databases, or wait until the running bfal has done so."""
    deadline = time.monotonic() + SWAP_TIMEOUT_SECONDS
    while list_staged_projects(directory):
        try:
            with data_dir.lock_directory(directory, exclusive=True):
                for project in list_staged_projects(directory):
                    activate_staged_database(directory, project)
        except data_dir.DataDirInUseError:
            if time.monotonic() > deadline:
                raise BfalError("the running bfal has not loaded the backup: restart it") from None
            time.sleep(0.1)


def list_staged_projects(directory: Path) -> list[int]:
    """Return the projects whose restored database awaits `activate_staged_database`."""
    return [int(path.parent.name) for path in directory.glob(f"projects/*/{STAGED_DATABASE_FILE}")]


def activate_staged_database(directory: Path, project: int) -> None:
    """Replace a closed project's database by the staged one, and keep the old one beside it."""
    live = data_dir.get_database_path(directory, project)
    staged = live.with_name(STAGED_DATABASE_FILE)
    # The later assignment is kept, since an exported test image must never reach training.
    if splits := _read_metadata(live, SPLITS):
        with closing(Store(staged)) as store:
            store.set_metadata(SPLITS, splits)
    replaced_name = f"replaced-{time.time_ns()}.sqlite3"
    for suffix in ("", "-wal", "-shm"):
        if (path := live.with_name(live.name + suffix)).exists():
            path.replace(live.with_name(replaced_name + suffix))
    staged.replace(live)
    sync_path(live.parent)


def remove_scratch_directory(directory: Path) -> None:
    """Remove the temporary files of a restore that was killed."""
    if (directory / "scratch").exists():
        with suppress(Timeout, OSError), _open_scratch_directory(directory, timeout=0):
            pass


@contextmanager
def _open_scratch_directory(directory: Path, timeout: float = -1) -> Iterator[Path]:
    scratch = directory / "scratch"
    with FileLock(directory / "scratch.lock", timeout):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def transfer_project(restored_path: Path, receiver: Store) -> None:
    """Change the database at `restored_path` so that it can replace that of `receiver`.

    Answers, labels and edits refer to images by content, so they stay valid. What refers to the
    former Label Studio by id does not: its tasks, its users and the cursors of its polls.

    Raises:
        BfalError: The database names images by task id, which means nothing in another project.
    """
    with closing(Database(restored_path, MIGRATIONS)) as database:
        if database.fetch_value("""SELECT 1 FROM log WHERE entry LIKE '%"task:%' LIMIT 1"""):
            raise BfalError(
                "this backup identifies images by their tasks, as format 1 did: restore it with "
                "the Label Studio that it came from, start bfal, and make a new backup"
            )
        database.connection.executescript(_DETACH.replace(":offset", str(ANNOTATOR_ID_OFFSET)))
    receiver_params = receiver.options.require_params()
    with closing(Store(restored_path)) as store:
        params = store.options.get_params() or receiver_params
        params = {name: value for name, value in params.items() if name not in _SOURCE_OPTIONS}
        params |= {name: receiver_params[name] for name in _SOURCE_OPTIONS & receiver_params.keys()}
        store.options.save(params, check_items=False)
        for source in ("model", "record"):
            last_seen = receiver.options.get_last_seen(source) or receiver_params
            store.options.set_last_seen(source, last_seen)
        store.set_metadata(PROJECT_CREATED_AT, receiver.get_metadata(PROJECT_CREATED_AT))
