"""A thread-safe SQLite database with numbered migrations, for the log and the pool's cache."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ml_backend.atomic_write import sync_path
from ml_backend.errors import BfalError, DiskFullError

# An SQL script, optionally with functions that run after it in the same transaction.
Migration = str | tuple[str, *tuple[Callable[[sqlite3.Connection], None], ...]]

BUSY_TIMEOUT_SECONDS = 300
MAX_INTEGER = 2**63 - 1


class Database:
    """One SQLite file in WAL mode, created or migrated on construction.

    Args:
        path: The database file.
        migrations: All migrations, oldest first. The file's format is the number applied so far.
        is_cache: If False, all threads share one connection, and a commit survives a power loss.
            If True, each thread has its own connection, so reads never wait for a write, and a
            power loss may undo the latest commits.

    Raises:
        BfalError: The file has a newer format.
        sqlite3.DatabaseError: The file is corrupt.
    """

    def __init__(
        self, path: Path, migrations: Sequence[Migration], *, is_cache: bool = False
    ) -> None:
        self.path = path
        self._is_cache = is_cache
        self._thread_state = threading.local()
        self._connection_lock = nullcontext() if is_cache else threading.RLock()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            self._lock_file(),
            self._translate_disk_full(),
            closing(self._open_connection()) as connection,
        ):
            apply_migrations(connection, path, migrations)
        self._shared_connection = None if is_cache else self._open_connection()

    @property
    def connection(self) -> sqlite3.Connection:
        """The connection that the calling thread uses."""
        if self._shared_connection:
            return self._shared_connection
        if not hasattr(self._thread_state, "connection"):
            self._thread_state.connection = self._open_connection()
        connection: sqlite3.Connection = self._thread_state.connection
        return connection

    @contextmanager
    def transaction(self, *, deferred: bool = False) -> Iterator[sqlite3.Connection]:
        """Run the block atomically. A nested transaction joins the outer one.

        A `deferred` transaction blocks no other writer, and may write only to temporary tables.
        """
        with self._connection_lock, self._translate_disk_full():
            connection = self.connection
            if connection.in_transaction:
                yield connection
                return
            with nullcontext() if deferred else self._lock_file(), connection:
                connection.execute("BEGIN DEFERRED" if deferred else "BEGIN IMMEDIATE")
                yield connection

    def execute(self, sql: str, *values: object) -> list[Any]:
        """Run one statement with `values` as its parameters, and return all result rows."""
        # No context manager of this class on the usual path: each costs as much as a statement.
        with self._connection_lock:
            connection = self.connection
            if connection.in_transaction or sql.lstrip().startswith("SELECT"):
                try:
                    return connection.execute(sql, values).fetchall()
                except sqlite3.OperationalError:
                    with self._translate_disk_full():
                        raise
            with self.transaction():
                return connection.execute(sql, values).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one statement for each of `rows`, in one transaction."""
        with self.transaction() as connection:
            connection.executemany(sql, rows)

    def fetch_value(self, sql: str, *values: object) -> Any:
        """Return the first column of the first result row, or None if there is no row."""
        rows = self.execute(sql, *values)
        return rows[0][0] if rows else None

    def fetch_column(self, sql: str, *values: object) -> list[Any]:
        """Return the first column of all result rows."""
        return [row[0] for row in self.execute(sql, *values)]

    def iter_rows(self, sql: str, *values: object) -> Iterator[Any]:
        """Yield the rows of one committed state, on a separate connection that blocks no writer."""
        with closing(self._open_connection()) as connection:
            yield from connection.execute(sql, values)

    def close(self) -> None:
        """Close the calling thread's connection, which is the only one unless `is_cache`."""
        with self._connection_lock:
            self.connection.close()

    def _open_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute(f"PRAGMA synchronous = {'NORMAL' if self._is_cache else 'FULL'}")
            # Without it, macOS leaves a commit in the drive's cache.
            connection.execute(f"PRAGMA fullfsync = {not self._is_cache}")
        except sqlite3.DatabaseError:
            connection.close()
            raise
        return connection

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        """Exclude every other writer, in any thread or process, until the block ends.

        SQLite before 3.51.3 can corrupt a database if one connection writes while another runs a
        checkpoint (the WAL-reset bug). Its own write lock does not cover the checkpoint that
        follows a commit, and this one does.
        """
        with self.path.with_suffix(".lock").open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _translate_disk_full(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
                raise DiskFullError(self.path.parent) from None
            raise


def get_format(connection: sqlite3.Connection) -> int:
    """Return the number of migrations that the database has had."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def apply_migrations(
    connection: sqlite3.Connection, path: Path, migrations: Sequence[Migration]
) -> None:
    """Apply the pending `migrations` to the database at `path`, each in one transaction.

    An existing database of format N is first copied to `STEM.format-N.SUFFIX`.
    """
    stored_format = get_format(connection)
    if stored_format > len(migrations):
        raise BfalError(
            f"{path} has format {stored_format}, but this bfal reads formats up to "
            f"{len(migrations)}: upgrade bfal"
        )
    connection.execute("PRAGMA journal_mode = WAL")
    if 0 < stored_format < len(migrations):
        _copy_database(connection, path.with_suffix(f".format-{stored_format}{path.suffix}"))
    for number, migration in enumerate(migrations[stored_format:], stored_format + 1):
        script, *steps = (migration,) if isinstance(migration, str) else migration
        with connection:
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}")
            for step in steps:
                step(connection)


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Open an existing database for reading, even in a directory that is not writable."""
    if os.access(path.parent, os.W_OK):
        mode = "mode=rw"  # so that the connection removes the WAL files that it creates
    elif path.with_name(f"{path.name}-wal").exists():
        mode = "mode=ro"
    else:  # No connection is open, and SQLite could not create the WAL files.
        mode = "immutable=1"
    return sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)


def snapshot_database(source: Path, target: Path) -> None:
    """Copy one consistent state of the database file `source`, which may be in use, to `target`."""
    with closing(connect_read_only(source)) as connection:
        _copy_database(connection, target)


def _copy_database(connection: sqlite3.Connection, target: Path) -> None:
    """Write one consistent state of the database to `target`, which appears atomically."""
    temporary_path = target.with_name(f".{target.name}.part")
    temporary_path.unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(temporary_path)) as copy:
            connection.backup(copy)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_path(target.parent)
