"""The pool's SQLite file, and its table of images: the URL, state and item of each.

Unlike the answer log it is a cache that `bfal embed` may write to while the server runs, and
reading it must not wait for a listing of a million tasks to be written.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ml_backend.errors import BfalError
from ml_backend.pool.migrations import MIGRATIONS
from ml_backend.sqlite import MAX_INTEGER, Database

# (image id, URL, row or None)
ListedImage = tuple[int, str, int | None]
# Values of the column `due` that sort before and after the 0 of a new image.
DUE_FIRST = -1
DUE_LAST = 1

# Label Studio gives the ids of the last deleted tasks to new ones, hence `created_at`.
_UPSERT = """INSERT INTO images
        (image_id, url, created_at, shape, task_id, shuffle_key, task_fields)
    SELECT * FROM listed WHERE true
    ON CONFLICT (image_id) DO UPDATE SET url = excluded.url, created_at = excluded.created_at,
        shape = excluded.shape, due = 0, failures = 0, state = 'waiting'
    WHERE (url, created_at, shape) != (excluded.url, excluded.created_at, excluded.shape)
        OR state = 'deleted'"""
# Apart from `_UPSERT`, since other data fields are no reason to read an image again.
_UPDATE_FIELDS = """UPDATE images SET task_fields = listed.fields FROM listed
    WHERE images.image_id = listed.id AND task_fields != listed.fields"""


class CacheDatabase(Database):
    """The pool's database at `path`, with its table of metadata."""

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path, MIGRATIONS, is_cache=True)
        except sqlite3.DatabaseError as error:
            raise make_corruption_error(path, str(error)) from None

    def get_metadata(self, key: str) -> Any:
        return self.fetch_value("SELECT value FROM meta WHERE key = ?", key)

    def set_metadata(self, key: str, value: str | int) -> None:
        self.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", key, value)


def make_corruption_error(path: Path, reason: str) -> BfalError:
    return BfalError(
        f"{path} is damaged ({reason}): delete {path.parent} to embed again, which loses no answer"
    )


class SourceTask(NamedTuple):
    """A task's photo, or with a `shape` one region of it.

    `id` is the image id: the task's id for a whole photo, and a number of its own for a region,
    whose task is `region_task_id`. `fields` is the result of `encode_task_fields`.
    """

    id: int
    url: str
    created_at: str
    shape: str = ""
    region_task_id: int | None = None
    fields: str = ""


class ImageDetails(NamedTuple):
    """The stored values from which an image's metadata is derived."""

    id: int
    url: str
    row: int  # -1 without features
    digest: str | None  # of the first file with its photo's picture
    created_at: str
    task_fields: str
    track_id: str


class ImageCounts(NamedTuple):
    images: int
    embedded: int
    unreadable: int

    @property
    def waiting(self) -> int:
        return self.images - self.embedded - self.unreadable

    @property
    def is_fully_read(self) -> bool:
        return self.images > 0 and not self.waiting


class UnreadableImage(NamedTuple):
    task_id: int
    url: str
    reason: str


class ImageTable:
    """The table `images` of the cache in `directory`. Safe across threads and processes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.database = CacheDatabase(directory / "pool.sqlite")

    def get_counts(self) -> ImageCounts:
        tally = dict(self.database.execute("SELECT state, images FROM tally"))
        return ImageCounts(sum(tally.values()), tally["embedded"], tally["unreadable"])

    def get_row(self, image_id: int) -> int | None:
        """Return the row of an image that is embedded, or was when it was deleted."""
        if abs(image_id) > MAX_INTEGER:
            return None
        query = "SELECT row FROM images WHERE image_id = ? AND state IN ('embedded', 'deleted')"
        row: int | None = self.database.fetch_value(query, int(image_id))
        return row

    def get_image(self, image_id: int) -> SourceTask | None:
        """Return an image as it was last listed, also if it has been deleted since."""
        if abs(image_id) > MAX_INTEGER:
            return None
        query = """SELECT image_id, url, created_at, shape, iif(shape = '', NULL, task_id),
                task_fields
            FROM images WHERE image_id = ?"""
        return next(map(SourceTask._make, self.database.execute(query, int(image_id))), None)

    def iter_images(self) -> Iterator[ListedImage]:
        """Yield the images that are not deleted, by id, from one consistent state."""
        return self.database.iter_rows(
            """SELECT image_id, url, CASE state WHEN 'embedded' THEN row END
            FROM images WHERE state != 'deleted' ORDER BY image_id"""
        )

    def list_details(self) -> list[ImageDetails]:
        """Return the details of the images that `iter_images` yields."""
        query = """SELECT images.image_id, images.url, coalesce(items.row, -1), items.digest,
                created_at, task_fields,
                coalesce(CAST(json_extract(result, '$.meta.track_id') AS TEXT), '')
            FROM images LEFT JOIN items ON items.row = images.row AND state = 'embedded'
            LEFT JOIN regions ON image = images.image_id
            WHERE state != 'deleted' ORDER BY images.image_id"""
        return list(map(ImageDetails._make, self.database.iter_rows(query)))

    def get_digests(self) -> dict[str, str]:
        """Return the item's digest for the URL of each file that has been read."""
        query = """SELECT images.url, items.digest FROM images JOIN items USING (row)
            WHERE state = 'embedded' AND items.digest IS NOT NULL"""
        return dict(self.database.iter_rows(query))

    def get_unreadable_images(self, limit: int | None) -> list[UnreadableImage]:
        query = """SELECT image_id, url, reason FROM images
            WHERE state = 'unreadable' ORDER BY image_id LIMIT ?"""
        records = self.database.execute(query, -1 if limit is None else limit)
        return list(map(UnreadableImage._make, records))

    def count_between(self, after_id: int, last_id: int) -> int:
        """Count the images with `after_id < id <= last_id` that are not deleted."""
        query = """SELECT count(*) FROM images
            WHERE image_id > ? AND image_id <= ? AND state != 'deleted'"""
        return int(self.database.fetch_value(query, after_id, last_id))

    def get_ids_between(self, after_id: int, last_id: int) -> list[int]:
        """Return, in order, the ids that `count_between` counts."""
        query = """SELECT image_id FROM images
            WHERE image_id > ? AND image_id <= ? AND state != 'deleted' ORDER BY image_id"""
        return self.database.fetch_column(query, after_id, last_id)

    def upsert_tasks(self, tasks: Iterable[SourceTask]) -> None:
        """Add or update `tasks` in one transaction. Those that have changed are read again."""
        database = self.database
        # `tasks` may be a slow listing, so it goes to a temporary table that blocks no writer.
        with database.transaction(deferred=True):
            database.execute("DROP TABLE IF EXISTS listed")
            database.execute(
                "CREATE TEMP TABLE listed (id, url, created_at, shape, task_id, key, fields)"
            )
            statement = "INSERT INTO listed VALUES (?, ?, ?, ?, ?, ?, ?)"
            database.execute_many(statement, map(_to_record, tasks))
        with database.transaction():
            database.execute(_UPSERT)
            database.execute(_UPDATE_FIELDS)
            database.execute("UPDATE meta SET value = value + 1 WHERE key = 'listing_revision'")
            database.execute("DROP TABLE listed")

    def delete_images(self, image_ids: Iterable[int]) -> None:
        self._update_images("state = 'deleted', due = NULL", image_ids)

    def mark_changed(self, image_ids: Iterable[int]) -> None:
        """Take images whose files have changed out of the pool, until they are read again."""
        self._update_images("state = 'waiting', due = 0, failures = 0", image_ids)

    def prioritize_images(self, image_ids: Iterable[int]) -> None:
        self._update_images(f"due = iif(due = 0, {DUE_FIRST}, due)", image_ids)

    def retry_unreadable_images(self) -> None:
        self.database.execute(f"UPDATE images SET due = {DUE_LAST} WHERE state = 'unreadable'")

    def _update_images(self, assignments: str, image_ids: Iterable[int]) -> None:
        statement = f"UPDATE images SET {assignments} WHERE image_id = ? AND state != 'deleted'"
        if parameters := [(int(image_id),) for image_id in image_ids]:
            with self.database.transaction():
                self.database.execute_many(statement, parameters)


def _to_record(task: SourceTask) -> tuple[object, ...]:
    task_id = task.id if task.region_task_id is None else task.region_task_id
    # Tasks are often sorted by class, and labeling starts on the first few hundred embedded.
    shuffle_key = int.from_bytes(hashlib.blake2b(b"%d" % task_id, digest_size=6).digest())
    return task.id, task.url, task.created_at, task.shape, task_id, shuffle_key, task.fields
