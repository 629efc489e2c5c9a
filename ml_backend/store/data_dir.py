"""The data directory: its layout, its lock and its secrets."""

import errno
import fcntl
import json
import logging
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ml_backend.atomic_write import open_atomic
from ml_backend.errors import BfalError, DiskFullError
from ml_backend.json_objects import Json, read_json_object
from ml_backend.settings import CONNECTION_FILE, Settings

logger = logging.getLogger(__name__)

DATABASE_FILE = "log.sqlite3"
RESERVE_BYTES = 2**21
SILENT_WAIT_SECONDS = 2
MAX_WAIT_SECONDS = 1800
# SQLite's write-ahead log needs shared memory and locks that these do not provide reliably.
_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|afs|beegfs|ceph|glusterfs|gpfs|lustre"
    r"|davfs|webdav|gcsfuse|rclone|s3fs|sshfs"
)


class DataDirInUseError(BfalError):
    """Another bfal holds the data directory."""


def get_database_path(data_dir: Path, pair_project: int) -> Path:
    """Return the path of a pair project's database."""
    return data_dir / "projects" / str(pair_project) / DATABASE_FILE


def list_stored_projects(data_dir: Path) -> list[int]:
    """Return the ids of the pair projects that have a database, in ascending order."""
    names = (path.parent.name for path in data_dir.glob(f"projects/*/{DATABASE_FILE}"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_connection(data_dir: Path) -> Json:
    """Return the addresses and tokens of the last server on `data_dir`; empty if none has run."""
    return read_json_object(data_dir / CONNECTION_FILE)


@contextmanager
def publish_connection(data_dir: Path, connection: Json) -> Iterator[None]:
    """Write a running server's addresses and tokens, and make `is_serving` true in the block."""
    path = data_dir / CONNECTION_FILE
    try:
        write_private_json(path, connection)
    except DiskFullError as error:
        # The server keeps running. Commands can still reach it if the old file has its address.
        logger.warning("%s", error)
        if read_connection(data_dir).get("backend_url") != connection["backend_url"]:
            yield
            return
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def find_network_file_system(directory: Path) -> str | None:
    """Return the type of the file system that holds `directory`, if it is a network file system."""
    import psutil

    path = directory.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts at one path, the last hides the others.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    file_system = mount.fstype.removeprefix("fuse.") if mount else ""
    return file_system if _NETWORK_FILE_SYSTEM.fullmatch(file_system) else None


def create_directory(data_dir: Path) -> None:
    """Create `data_dir` if it is missing, and check that it is writable and on a local disk."""
    if file_system := find_network_file_system(data_dir):
        raise BfalError(
            f"{data_dir} is on a network file system ({file_system}), where SQLite can corrupt "
            "its files: give a --data-dir on a local disk, and move any existing data there"
        )
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=data_dir).close()
    except OSError as error:
        raise BfalError(f"cannot use {data_dir} as the data directory: {error.strerror}") from None


@contextmanager
def lock_directory(data_dir: Path, *, exclusive: bool = False) -> Iterator[None]:
    """Keep other processes out of `data_dir`. The lock is reentrant unless `exclusive`.

    It waits for a command that holds `lock_for_command`.

    Raises:
        DataDirInUseError: A server holds the directory.
    """
    lock = FileLock(
        data_dir.resolve() / "bfal.lock", is_singleton=not exclusive, thread_local=False
    )
    with lock_for_command(data_dir):
        try:
            acquired = lock.acquire(blocking=False)
        except Timeout:
            raise DataDirInUseError(
                f"another bfal is using {data_dir}: stop it, or choose another --data-dir"
            ) from None
    with acquired:
        yield


@contextmanager
def lock_for_command(data_dir: Path) -> Iterator[None]:
    """Hold `data_dir` for a short-lived command, so that others wait for it and do not fail."""
    create_directory(data_dir)
    lock = FileLock(data_dir.resolve() / "turn.lock", is_singleton=True)
    try:
        acquired = lock.acquire(timeout=SILENT_WAIT_SECONDS)
    except Timeout:
        logger.warning("Waiting for another bfal command to finish with %s", data_dir)
        try:
            acquired = lock.acquire(timeout=MAX_WAIT_SECONDS)
        except Timeout:
            raise BfalError(f"another bfal command still has {data_dir} open: end it") from None
    with acquired:
        yield


def maintain_disk_reserve(data_dir: Path) -> None:
    """Keep a filler file, and delete it on a full disk, where SQLite needs space even to read."""
    reserve = data_dir / "reserve"
    free_bytes = shutil.disk_usage(data_dir).free
    if free_bytes < RESERVE_BYTES:
        reserve.unlink(missing_ok=True)
    elif free_bytes > 4 * RESERVE_BYTES and not reserve.exists():
        with suppress(OSError):
            reserve.write_bytes(secrets.token_bytes(RESERVE_BYTES))  # zeros might be compressed


def load_secrets(settings: Settings) -> Settings:
    """Return `settings` with the API token and the webhook secret, generated on first use."""
    create_directory(settings.data_dir)
    path = settings.data_dir / "secrets.json"
    with FileLock(settings.data_dir / "secrets.lock"):
        stored = read_json_object(path)
        # Given ones are stored too: `bfal connect` may run in a shell that lacks the variables.
        values = {
            name: getattr(settings, name) or stored.get(name) or secrets.token_urlsafe(32)
            for name in ("api_token", "webhook_secret")
        }
        if values != stored:
            write_private_json(path, values)
    return replace(settings, api_token=values["api_token"], webhook_secret=values["webhook_secret"])


def write_private_json(path: Path, content: object) -> None:
    """Write `content` atomically to a JSON file that only this user can read."""
    try:
        with open_atomic(path, 0o600) as file:
            file.write(json.dumps(content, indent=2).encode())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(path.parent) from None
        raise BfalError(f"cannot write {path}: {error.strerror}") from None
