"""Serve a stopped bfal's data directory to one command, on loopback.

A stopped project and a running one thereby give the same responses.
"""

import logging
import os
import shutil
import socket
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ml_backend.cli.client import ApiClient
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.local.network import LOOPBACK, check_port_free
from ml_backend.project import Backend
from ml_backend.settings import Settings
from ml_backend.sqlite import connect_read_only, get_format, snapshot_database
from ml_backend.store import data_dir
from ml_backend.web.server import serve_in_thread

logger = logging.getLogger(__name__)


@contextmanager
def serve_stopped_directory(
    directory: Path, connection: Json, restart_command: str
) -> Iterator[ApiClient]:
    """Yield a client of a temporary server on the data directory `directory`.

    `connection` is the content of its connection.json. Error messages suggest `restart_command`.
    """
    projects = data_dir.list_stored_projects(directory)
    if not projects:
        raise BfalError(f"{directory} holds no project yet: start bfal with\n  {restart_command}")
    if any(_has_format_1(data_dir.get_database_path(directory, project)) for project in projects):
        raise BfalError(
            f"{directory} has format 1, whose upgrade needs Label Studio. Its answers are kept; "
            f"start bfal once:\n  {restart_command}"
        )
    with ExitStack() as stack:
        document_root = connection.get("document_root")
        if (directory / "studio" / "files").is_dir():  # The stored path is wrong in a copy.
            document_root = directory / "studio" / "files"
        working_directory = stack.enter_context(_open_working_directory(directory))
        stack.enter_context(data_dir.lock_for_command(working_directory))
        studio_url, studio_token = stack.enter_context(_open_studio_address(connection))
        # Not from the environment, whose token and model may be meant for another bfal.
        settings = Settings(
            data_dir=working_directory,
            studio_url=studio_url,
            studio_token=studio_token,
            host=LOOPBACK,
            port=check_port_free(LOOPBACK, 0, ""),
            model=connection.get("model"),
            resolution=connection.get("resolution"),
            document_root=Path(document_root) if document_root else None,
        )
        try:
            backend = stack.enter_context(Backend(settings, offline=True))
        except data_dir.DataDirInUseError:
            raise BfalError(
                f"the bfal in {directory} is starting or stopping: try again in a moment"
            ) from None
        for project in backend.list_projects():
            project.is_temporary_copy = working_directory != directory
            if not project.pool.row_count and project.count_answers():
                raise BfalError(
                    f"the features of project {project.id} are not ready in {directory}. Its "
                    f"answers are kept; start bfal once, with its usual --model:\n"
                    f"  {restart_command}"
                )
        stack.enter_context(serve_in_thread(backend))
        title = connection.get("folder", str(directory))
        yield ApiClient(settings.local_url, backend.settings.api_token, title)


def _has_format_1(database: Path) -> bool:
    with suppress(sqlite3.DatabaseError), closing(connect_read_only(database)) as connection:
        return get_format(connection) == 1
    return False


@contextmanager
def _open_working_directory(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a temporary copy if it is read-only or on a network file system."""
    if os.access(directory, os.W_OK) and not data_dir.find_network_file_system(directory):
        yield directory
        return
    logger.warning("%s is read-only or not on a local disk: using a temporary copy", directory)
    with tempfile.TemporaryDirectory(prefix="bfal-") as temporary:
        copy = Path(temporary)
        try:
            _copy_projects(directory, copy)
        except (OSError, sqlite3.DatabaseError) as error:
            raise BfalError(f"cannot copy {directory} to {copy}: {error}") from None
        yield copy


def _copy_projects(source: Path, target: Path) -> None:
    """Copy the databases and features of a data directory, and link to the options' files."""
    (target / "files").mkdir()
    for path in source.glob("files/*"):
        (target / "files" / path.name).symlink_to(path.resolve())
    databases = [*source.glob(f"projects/*/{data_dir.DATABASE_FILE}"), *source.glob("pools/*/*/*")]
    # Databases first: features are only appended, so a later copy has all rows that they name.
    for path in sorted(databases, key=lambda path: not path.suffix.startswith(".sqlite")):
        if path.is_file() and not path.name.endswith(("-wal", "-shm")):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy_file = snapshot_database if path.suffix.startswith(".sqlite") else shutil.copyfile
            copy_file(path, copy)


@contextmanager
def _open_studio_address(connection: Json) -> Iterator[tuple[str, str]]:
    """Yield the URL and token of Label Studio, which only the export of a team's images needs.

    Without both in the environment, the URL is a port that refuses connections: the stored port of
    a stopped `bfal up` may be another program's by now.
    """
    url = os.environ.get("LABEL_STUDIO_URL", "").rstrip("/")
    token = os.environ.get("LABEL_STUDIO_API_KEY")
    if token and url == connection.get("studio_url"):
        yield url, token
        return
    with socket.socket() as closed_socket:
        closed_socket.bind((LOOPBACK, 0))
        yield f"http://{LOOPBACK}:{closed_socket.getsockname()[1]}", "none"
