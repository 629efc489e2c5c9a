"""Upgrade a cache of format 1 to format 2, in one step before the pool opens.

Format 1 identified an image by its task and stored no digests, so every file is read once. A
feature row is bound to a file only on evidence: the file has its former size and modification
time, or has not changed since its task was created, or gives the same features again. A row
without a file becomes the item `task:ID`.
"""

import hashlib
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml_backend.errors import BfalError
from ml_backend.images.fetch import ImageFetcher, ImageFile
from ml_backend.pool.listing import find_image_field, get_image_url
from ml_backend.pool.migrations import MIGRATIONS
from ml_backend.sqlite import Database, get_format
from ml_backend.studio.client import StudioClient

logger = logging.getLogger(__name__)

Vector = NDArray[np.float32]

FETCH_THREADS = 8
# After this many failed downloads in a row, only local files are tried.
MAX_CONSECUTIVE_FAILURES = 256
MAX_CANDIDATES_PER_URL = 16


class FormerRow(NamedTuple):
    """What format 1 embedded for one task. `url` is None if the features were out of date."""

    task_id: int
    row: int
    stamp: str  # "SIZE-MTIME" of a local file, otherwise empty
    created_at: str
    url: str | None


def is_upgrade_pending(directory: Path) -> bool:
    """Return whether the cache in `directory` has format-1 rows that await their files."""
    path = directory / "pool.sqlite"
    if not path.exists():
        return False
    # The pool reports a corrupt file when it opens it.
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as connection:
        if (stored_format := get_format(connection)) == 2:
            query = "SELECT 1 FROM meta WHERE key = 'upgrading' AND value"
            return bool(connection.execute(query).fetchall())
        return stored_format == 1
    return False


def upgrade_format1_cache(
    directory: Path,
    studio: StudioClient,
    fetcher: ImageFetcher,
    image_field: str | None,
    encode: Callable[[bytes], Vector] | None,
    tolerance: float,
) -> None:
    """Bind each feature row in `directory` to the digest of its file, if the cache has format 1.

    Args:
        directory: The directory of `pool.sqlite` and `features.f32`.
        studio: Lists the source project's current URLs, among which are the files that moved.
        fetcher: Reads the source project's files.
        image_field: The project's option of that name.
        encode: Returns the features of a file. None for features that the user supplied.
        tolerance: The maximum distance of two vectors of one image, relative to their norm.
    """
    if not is_upgrade_pending(directory):
        return
    logger.warning("Upgrading %s from format 1, which reads every image once", directory)
    with closing(Database(directory / "pool.sqlite", MIGRATIONS[:2], is_cache=True)) as database:
        urls = dict.fromkeys(database.fetch_column("SELECT url FROM images ORDER BY task_id"))
        with suppress(BfalError):  # With Label Studio down, the stored URLs have to do.
            field = find_image_field(studio, fetcher.source_project, image_field)
            for task in studio.iter_tasks(fetcher.source_project):
                urls[get_image_url(task["data"], field)] = None
        with database.transaction():
            if not database.fetch_value("SELECT value FROM meta WHERE key = 'upgrading'"):
                return
            binder = RowBinder(database, directory / "features.f32", encode, tolerance)
            unreachable_urls = []
            for url, original in _iter_files(urls, studio, fetcher):
                if original:
                    binder.bind_file(url, original)
                else:
                    unreachable_urls.append(url)
            binder.name_unbound_rows(unreachable_urls)


def _iter_files(
    urls: Iterable[str], studio: StudioClient, fetcher: ImageFetcher
) -> Iterator[tuple[str, ImageFile | None]]:
    """Yield each URL with its file, or with None if that cannot be fetched."""
    failure_count = 0

    def try_fetch(url: str) -> ImageFile | None:
        nonlocal failure_count
        is_remote = not fetcher.get_local_file(url)
        if is_remote and failure_count >= MAX_CONSECUTIVE_FAILURES:
            return None
        try:
            headers = studio.get_auth_headers() if fetcher.requires_token(url) else {}
            original = fetcher.fetch_file(url, headers)
        except BfalError:
            failure_count += is_remote
            return None
        failure_count = 0
        return original

    with ThreadPoolExecutor(FETCH_THREADS) as executor:
        for batch in batched(urls, FETCH_THREADS):
            yield from zip(batch, executor.map(try_fetch, batch), strict=True)


class RowBinder:
    """Matches files with the rows of the table `former`, in the schema of format 2."""

    def __init__(
        self,
        database: Database,
        features_path: Path,
        encode: Callable[[bytes], Vector] | None,
        tolerance: float,
    ) -> None:
        self._database = database
        self._encode = encode
        self._tolerance = tolerance
        width = database.fetch_value("SELECT value FROM meta WHERE key = 'width'")
        values = np.memmap(features_path, "<f4", "r")
        self._features = values[: len(values) // width * width].reshape(-1, width)
        self._tasks_by_vector_hash = defaultdict[int, list[int]](list)
        for task_id, row in database.execute("SELECT task_id, row FROM former"):
            self._tasks_by_vector_hash[hash(self._features[row].tobytes())].append(task_id)

    def bind_file(self, url: str, original: ImageFile) -> None:
        """Give the file's digest to the row that holds its features, if there is one."""
        digest = hashlib.sha256(original.data).hexdigest()[:32]
        is_local = "/" in original.etag and original.etag[0].isdigit()
        stamp = original.etag.partition("/")[0] if is_local else ""
        row = self._database.fetch_value("SELECT row FROM items WHERE digest = ?", digest)
        matches = self._find_matches(url, original, stamp, row)
        if row is None and not matches:
            return
        row = matches[0].row if row is None else row
        execute = self._database.execute
        # Format 1 gave a second row to a file that was imported again.
        for match in matches:
            if (match.url, match.stamp) == (matches[0].url, matches[0].stamp):
                execute(
                    "UPDATE former SET row = ?, settled = 1 WHERE task_id = ?", row, match.task_id
                )
        execute("UPDATE items SET digest = ? WHERE row = ?", digest, row)
        execute(
            """UPDATE images SET state = 'embedded', due = NULL, row = ?1, stamp = ?2,
                browser_url = ?3
            WHERE task_id IN (SELECT task_id FROM former WHERE url = ?4) AND url = ?4""",
            *(row, original.etag, original.browser_url, url),
        )
        for key in filter(None, (url, stamp, stamp and f"{stamp.partition('-')[0]} bytes")):
            self._record_lookup_key(key, row)

    def name_unbound_rows(self, unreachable_urls: Iterable[str]) -> None:
        """Name the rows that have no file, and end the upgrade."""
        execute = self._database.execute
        # These tasks keep their rows and labels, and stay due for the pool to read.
        self._database.execute_many(
            """UPDATE images SET state = 'embedded', row = former.row FROM former
            WHERE former.url = ? AND former.task_id = images.task_id AND images.url = former.url
                AND NOT settled""",
            ((url,) for url in unreachable_urls),
        )
        execute(
            """UPDATE items SET name = (SELECT iif(settled, 'twin:', 'task:') || task_id
                FROM former WHERE former.task_id = items.task_id)
            WHERE digest IS NULL AND name IS NULL"""
        )
        execute("UPDATE meta SET value = 0 WHERE key = 'upgrading'")
        # Browsers may have cached the former picture under its URL.
        for url, row in execute("SELECT url, row FROM former WHERE url IS NOT NULL"):
            self._record_lookup_key(url, row)

    def _find_matches(
        self, url: str, original: ImageFile, stamp: str, row: int | None
    ) -> list[FormerRow]:
        """Return the unbound rows with the file's features, nearest first."""
        is_stamp_unique = bool(stamp) and self._is_unique(stamp)
        candidates = self._select_unbound("stamp = ?", stamp) if is_stamp_unique else []
        candidates += self._select_unbound("url = ?", url)
        for candidate in candidates if row is None else ():
            if is_stamp_unique and candidate.stamp == stamp:
                row = candidate.row
                break
            created_at = datetime.fromisoformat(candidate.created_at).timestamp()
            is_unchanged = original.modified_at <= created_at and candidate.stamp in (stamp, "")
            if is_unchanged or self._encode is None:
                row = candidate.row
                break
        if row is not None:
            vector = self._features[row]
        elif self._encode is None:
            return []
        else:
            try:
                vector = self._encode(original.data)
            except BfalError:
                return []
            for task_id in self._tasks_by_vector_hash.get(hash(vector.tobytes()), ()):
                candidates += self._select_unbound("task_id = ?", task_id)
        size = stamp.partition("-")[0]
        distances = {
            candidate: float(np.linalg.norm(self._features[candidate.row] - vector))
            for candidate in candidates
            if not (size and candidate.stamp) or candidate.stamp.startswith(f"{size}-")
        }
        max_distance = self._tolerance * np.linalg.norm(vector)
        matches = (candidate for candidate in distances if distances[candidate] <= max_distance)
        return sorted(matches, key=distances.__getitem__)

    def _select_unbound(self, condition: str, value: object) -> list[FormerRow]:
        query = f"""SELECT {", ".join(FormerRow._fields)} FROM former
            WHERE NOT settled AND {condition} ORDER BY deleted LIMIT {MAX_CANDIDATES_PER_URL}"""
        return list(map(FormerRow._make, self._database.execute(query, value)))

    def _is_unique(self, stamp: str) -> bool:
        """Return whether exactly one file had this size and modification time."""
        query = f"SELECT url FROM former WHERE stamp = ? LIMIT {MAX_CANDIDATES_PER_URL}"
        urls = set(self._database.fetch_column(query, stamp))
        return len(urls) == 1 and None not in urls

    def _record_lookup_key(self, key: str, row: int) -> None:
        """Record that a URL or a stamp has led to `row`, so that the pool embeds no file twice."""
        key_hash = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
        self._database.execute("INSERT OR IGNORE INTO sightings VALUES (?, ?)", key_hash, row)
