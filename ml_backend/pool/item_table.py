"""The items: each picture that a task has ever shown, under a name and a row that never change.

An item's name is the digest of the first file that had its picture. A region's name adds `#` and
its first position. An item that has features but whose file was never read is named after its
task, as in `task:17`. Files with the same fingerprint have the same picture, so the digest of any
of them finds the item.
"""

import hashlib
import json
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml_backend.images.fetch import get_size_and_mtime
from ml_backend.images.shapes import MIN_SAME_OBJECT_IOU, Shape, compute_iou
from ml_backend.pool.image_table import ImageTable

# For one key of the digest cache. Files from one archive can all have the same size and time.
MAX_CACHED_DIGESTS = 8
# In a query on `items`: the first live image that shows the item, or else the last that did.
IMAGE_OF_ITEM = """coalesce(
    (SELECT min(image_id) FROM images WHERE images.row = items.row AND state = 'embedded'),
    items.image_id)"""
# The files that have the picture of the file `?1`, as `other`.
_SAME_PICTURE = """fingerprints AS this
    JOIN fingerprints AS other ON this.digest = ?1 AND other.fingerprint = this.fingerprint"""
_SAME_PICTURE_ITEMS = f"{_SAME_PICTURE} JOIN items ON items.digest = other.digest"
_TASK_NAME = re.compile(r"task:(-?\d{1,18})")


class StoredItem(NamedTuple):
    """An item with a live image that shows it, or if not `is_live` with the last that did."""

    row: int
    item: str
    digest: str | None  # of the first file with this picture
    is_browser_ready: bool | None
    is_live: bool
    task_id: int  # the image id
    url: str
    shape: str  # "" for a whole photo
    file_digest: str | None  # of the file at `url`
    etag: str
    browser_url: str | None


class FileFingerprint(NamedTuple):
    id: int
    digest: str
    fingerprint: str
    is_item_name: bool  # whether a log may call an item by this digest


class ItemTable:
    """The table `items`, with the tables that lead from a file to its item."""

    def __init__(self, table: ImageTable) -> None:
        self._table = table
        self._database = table.database

    def get_count(self) -> int:
        return int(self._database.fetch_value("SELECT coalesce(max(row) + 1, 0) FROM items"))

    def get_name(self, row: int) -> str:
        query = "SELECT coalesce(name, digest) FROM items WHERE row = ?"
        if (name := self._database.fetch_value(query, int(row))) is None:
            raise IndexError(f"the pool has no row {row}")
        return str(name)

    def get_names(self, rows: Iterable[int]) -> list[str]:
        """Return `get_name` of each of `rows`, with one query."""
        query = """SELECT value, coalesce(name, digest)
            FROM json_each(?) LEFT JOIN items ON row = value ORDER BY key"""
        records = self._database.execute(query, json.dumps(list(map(int, rows))))
        return [name or self.get_name(row) for row, name in records]  # raises for a missing row

    def get_row(self, name: str) -> int | None:
        """Return the row of the item that a log calls `name`, or None if the pool lacks it."""
        digest, separator, frame_key = name.partition("#")
        if separator:
            return self._find_region_row(digest, frame_key)
        if not name.startswith(("task:", "twin:")):
            return self.get_row_for_digest(name)
        query = """SELECT row FROM aliases WHERE name = ?1
            UNION ALL SELECT row FROM items WHERE name = ?1"""
        row: int | None = self._database.fetch_value(query, name)
        if row is None and (match := _TASK_NAME.fullmatch(name)):
            # The name is from a cache that was lost, so only the task is known.
            return self._table.get_row(int(match[1]))
        return row

    def get_row_for_digest(self, digest: str | None, preferred: int | None = None) -> int | None:
        """Return the row of the item with the picture of the file `digest`, if there is one.

        Format 2 had an item for each file, so a picture can have several. Then the file's own item
        comes first, and the row `preferred` second.
        """
        query = f"""SELECT row, 1 FROM items WHERE digest = ?1
            UNION ALL SELECT row, 0 FROM {_SAME_PICTURE_ITEMS}"""
        matches = self._database.execute(query, digest)
        ranks = ((not is_own, row != preferred, row) for row, is_own in matches)
        return int(min(ranks)[-1]) if matches else None

    def find_row_for_region(self, digest: str, image_id: int, shape: str) -> int | None:
        """Return the row of the object that `shape` marks on the file `digest`, if there is one."""
        # Two regions of one task are two objects, however much they overlap.
        query = """SELECT row FROM images INDEXED BY images_regions
            WHERE task_id = (SELECT task_id FROM images WHERE image_id = ?1)
            AND shape != '' AND state = 'embedded' AND image_id != ?1"""
        taken_rows = set(self._database.fetch_column(query, image_id))
        return self._find_region_row(digest, Shape.parse(shape).frame_key, taken_rows)

    def _find_region_row(
        self, digest: str, frame_key: str, taken_rows: Container[int] = ()
    ) -> int | None:
        query = "SELECT row FROM items WHERE name = ?"
        exact_row: int | None = self._database.fetch_value(query, f"{digest}#{frame_key}")
        if exact_row is not None:
            return exact_row
        query = f"""SELECT name, row FROM items WHERE digest = ?1
            UNION SELECT name, row FROM {_SAME_PICTURE_ITEMS}"""
        overlaps = (
            (compute_iou(frame_key, name.partition("#")[2]), row)
            for name, row in self._database.execute(query, digest)
            if name and row not in taken_rows
        )
        iou, row = max(overlaps, default=(0, 0))
        return row if iou >= MIN_SAME_OBJECT_IOU else None

    def has_digest(self, image_id: int) -> bool:
        """Return whether the item that an image showed last has a digest."""
        query = "SELECT items.digest FROM images JOIN items USING (row) WHERE images.image_id = ?"
        return self._database.fetch_value(query, image_id) is not None

    def get_stored_item(self, row: int) -> StoredItem:
        query = f"""SELECT items.row, coalesce(name, items.digest), items.digest, browser_ready,
                live_count > 0, coalesce(images.image_id, items.image_id),
                coalesce(images.url, items.url), coalesce(images.shape, items.shape),
                iif(live_count, images.digest, items.digest), coalesce(etag, ''), browser_url
            FROM items LEFT JOIN images ON live_count AND images.image_id = {IMAGE_OF_ITEM}
            WHERE items.row = ?"""
        if not (records := self._database.execute(query, int(row))):
            raise IndexError(f"the pool has no row {row}")
        return StoredItem(*records[0])

    def get_image_ids(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return `StoredItem.task_id` for each row in `range(start, stop)`."""
        return self._read_ids(IMAGE_OF_ITEM, start, stop)

    def get_source_task_ids(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the id of the source task for each row in `range(start, stop)`."""
        task_id = f"(SELECT task_id FROM images AS shown WHERE shown.image_id = {IMAGE_OF_ITEM})"
        return self._read_ids(f"coalesce({task_id}, items.image_id)", start, stop)

    def _read_ids(self, expression: str, start: int, stop: int) -> NDArray[np.int64]:
        query = f"SELECT {expression} FROM items WHERE row >= ? AND row < ? ORDER BY row"
        records = self._database.iter_rows(query, int(start), int(stop))
        return np.fromiter((value for (value,) in records), np.int64)

    def get_live_tasks(self, row: int) -> list[tuple[int, str | None]]:
        """Return (image id, URL for browsers) of each live image that shows `row`."""
        query = """SELECT image_id, browser_url FROM images
            WHERE row = ? AND state = 'embedded' ORDER BY image_id"""
        return self._database.execute(query, int(row))

    def get_duplicate_counts(self) -> dict[int, int]:
        query = "SELECT row, live_count FROM items WHERE live_count > 1"
        return dict(self._database.execute(query))

    def get_removed_rows(self) -> list[int]:
        query = "SELECT row FROM items INDEXED BY items_removed WHERE live_count = 0 ORDER BY row"
        return self._database.fetch_column(query)

    def add_item(self, digest: str | None, image_id: int, url: str, shape: str) -> int:
        """Add an item for an image whose file has `digest` (None if unread). Return its row."""
        row = self.get_count()
        name = None
        if digest is None:
            name = f"task:{image_id}"
            if self.get_row(name) is not None:
                name += f":{_hash_key(url):x}:{row}"
        else:
            digest = self._get_naming_digest(digest, is_region=bool(shape))
            name = f"{digest}#{Shape.parse(shape).frame_key}" if shape else None
        statement = """INSERT INTO items (row, digest, name, image_id, url, shape)
            VALUES (?, ?, ?, ?, ?, ?)"""
        self._database.execute(statement, row, digest, name, image_id, url, shape)
        return row

    def _get_naming_digest(self, digest: str, is_region: bool) -> str:
        """Return the first known digest of a file's picture, which is the one that logs have."""
        query = f"SELECT other.digest, min(other.id) FROM {_SAME_PICTURE}"
        first_digest: str = self._database.fetch_value(query, digest) or digest
        if first_digest == digest or is_region or self.get_row_for_digest(first_digest) is None:
            return first_digest
        return digest

    def add_fingerprints(self, fingerprints: Iterable[tuple[str, str]]) -> None:
        """Store (file digest, fingerprint) pairs."""
        statement = "INSERT OR IGNORE INTO fingerprints (digest, fingerprint) VALUES (?, ?)"
        self._database.execute_many(statement, fingerprints)

    def get_fingerprints(self, after_id: int, limit: int) -> list[FileFingerprint]:
        """Return up to `limit` fingerprints with a serial id above `after_id`, in that order."""
        query = """SELECT id, digest, fingerprint,
                id = (SELECT min(id) FROM fingerprints WHERE fingerprint = this.fingerprint)
                OR EXISTS (SELECT 1 FROM items WHERE digest = this.digest)
            FROM fingerprints AS this WHERE id > ? ORDER BY id LIMIT ?"""
        return list(map(FileFingerprint._make, self._database.execute(query, after_id, limit)))

    def cache_digest(self, row: int, url: str, etag: str) -> None:
        """Record that the file at `url`, with the local `etag` (or ""), had the item `row`."""
        for key in _get_cache_keys(url, etag):
            self._database.execute("INSERT OR IGNORE INTO digest_cache VALUES (?, ?)", key, row)

    def get_cached_digests(self, url: str, etag: str = "") -> dict[int, str | None]:
        """Return, by row, the digests of the items seen at `url` or in a file of the same size."""
        query = """SELECT row, digest FROM digest_cache JOIN items USING (row)
            WHERE key = ? ORDER BY row DESC LIMIT ?"""
        digests: dict[int, str | None] = {}
        for key in _get_cache_keys(url, etag):
            digests.update(self._database.execute(query, key, MAX_CACHED_DIGESTS))
        return digests

    def find_fingerprints(self, digests: Iterable[str]) -> set[str]:
        """Return the stored fingerprints of the files with `digests`."""
        query = "SELECT fingerprint FROM json_each(?) JOIN fingerprints ON digest = value"
        return set(self._database.fetch_column(query, json.dumps(list(digests))))


def _get_cache_keys(url: str, etag: str) -> list[int]:
    # A renamed file keeps its size and time, and a copy only its size.
    size = etag and f"{etag.partition('-')[0]} bytes"
    return [_hash_key(text) for text in (url, get_size_and_mtime(etag), size) if text]


def _hash_key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
