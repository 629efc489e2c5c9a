"""Keep a project's metadata table current with its metadata file and its pool.

The file names images by path, but a record belongs to the picture that the path had when the
record was first read. These bindings are stored, so that values follow a renamed file.
"""

import base64
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import IndexArray, split_into_chunks
from ml_backend.errors import BfalError, DiskFullError
from ml_backend.formatting import format_count
from ml_backend.periodic_thread import PollInterval
from ml_backend.pool import Pool
from ml_backend.pool.image_table import ImageDetails
from ml_backend.pool.metadata_file import MetadataFile, read_metadata_file
from ml_backend.pool.metadata_table import MetadataTable, build_metadata_table, check_column
from ml_backend.pool.name_index import ImageNameIndex
from ml_backend.settings import Options
from ml_backend.store import MetadataKey, Store

logger = logging.getLogger(__name__)

# Base64 of three 64-bit hashes for each record: its image name, its values and its picture.
_BINDINGS = MetadataKey[str]("metadata bindings", "")
# Stored, so that the status of a stopped project has it too.
_UNMATCHED_WARNING = MetadataKey[str | None]("unmatched metadata rows", None)
POLL_INTERVAL_SECONDS = 3.0
MAX_SHOWN_CHARACTERS = 60
MAX_DUTY_CYCLE = 0.02

HashArray = NDArray[np.uint64]


class MetadataReader:
    """Builds the table on demand, and refreshes it in the pool's source sync. Thread-safe."""

    def __init__(self, store: Store, pool: Pool, get_options: Callable[[], Options]) -> None:
        self._store = store
        self._pool = pool
        self._get_options = get_options
        self._lock = threading.Lock()
        self._table: MetadataTable | None = None
        self._version: object = None
        self._poll_interval = PollInterval(POLL_INTERVAL_SECONDS, MAX_DUTY_CYCLE, max_seconds=600)
        self.step = pool.source_sync.add_step("reading metadata", self._refresh_table)

    def get_table(self, recent: bool = False) -> MetadataTable:
        """Return the current table, or with `recent` the last one that was built.

        Raises:
            BfalError: if the metadata file is missing, malformed or ambiguous.
        """
        if recent and self._table:
            return self._table
        with self._lock:
            path = self._get_options().metadata
            pool = self._pool
            version = (path and _get_file_version(path), pool.revision, pool.listing_revision)
            if self._table is None or version != self._version:
                self._table = self._build_table(path)
                self._version = version
            return self._table

    def get_latest_table(self, build: bool = False) -> MetadataTable | None:
        """Return the last table that was built, or None. With `build`, try to build a current one.

        It never raises, since `step` reports the problems.
        """
        if build:
            with suppress(BfalError):
                self.get_table()
        return self._table

    def get_warning(self) -> str | None:
        """Return the warning about the file's rows that name no image, or None."""
        has_file = self._get_options().metadata is not None
        return self._store.get_metadata(_UNMATCHED_WARNING) if has_file else None

    def describe_image(self, image_id: int) -> str:
        """Return an image's values in the columns that annotators see, as in "plot: P03"."""
        columns = self._get_options().list_shown_columns()
        table = self.get_latest_table() if columns else None
        values = table.get_values(table.get_index(image_id)) if table else {}
        texts = (
            f"{c}: {value[:MAX_SHOWN_CHARACTERS]}" for c in columns if (value := values.get(c))
        )
        return " · ".join(texts)

    def _refresh_table(self) -> float:
        """Bind new records to their pictures, and return the seconds until the next call."""
        started_at = time.monotonic()
        options = self._get_options()
        columns = list(filter(None, [options.same_class, *options.list_shown_columns()]))
        if self._pool.is_listed and (self._table or options.metadata or columns):
            table = self.get_table()
            for column in columns if len(table.image_ids) else ():
                check_column(column, table.columns)
        return self._poll_interval.get_delay(started_at)

    def _build_table(self, path: Path | None) -> MetadataTable:
        images = self._pool.list_image_details()
        file = read_metadata_file(path) if path else None
        record_indices = self._assign_records(file, images) if file else np.zeros(0, np.int64)
        is_local_pool = self._pool.photo_directory is not None
        return build_metadata_table(images, is_local_pool, file, record_indices)

    def _assign_records(self, file: MetadataFile, images: Sequence[ImageDetails]) -> IndexArray:
        """Return the index in `file` of each image's record, or -1, and store the bindings."""
        listed = ((image.id, image.url, None) for image in images)
        name_index = ImageNameIndex(listed, self._pool.photo_directory)
        named_urls = [
            name_index.urls.get(image_id or 0) for image_id in file.match_images(name_index)
        ]
        picture_by_url = {image.url: int(image.digest[:16], 16) for image in images if image.digest}
        pictures = set(picture_by_url.values())
        keys = hash_texts(file.image_names)
        chunks = (file.cells[chunk].tolist() for chunk in split_into_chunks(len(file.cells)))
        checksums = hash_texts(map("\0".join, chain.from_iterable(chunks)))
        encoded = self._store.get_metadata(_BINDINGS)
        stored = np.frombuffer(base64.b64decode(encoded), "<u8").reshape(-1, 3)
        stored_pictures, is_unchanged = _look_up_bindings(stored, keys, checksums)

        bound_pictures = stored_pictures.tolist()
        record_by_url: dict[str, int] = {}
        record_by_picture: dict[int, int] = {}
        unmatched = []
        for index, url in enumerate(named_urls):
            bound_picture = bound_pictures[index]
            named_picture = picture_by_url.get(url or "")
            has_moved = bound_picture in pictures and bound_picture != named_picture
            # An edited record refers to the current file of its name, if there is one.
            if has_moved and (url is None or is_unchanged[index]):
                record_by_picture[bound_picture] = index
            elif url is not None:
                record_by_url[url] = index
                # A renamed file may be the one that has yet to be read.
                if named_picture and (not bound_picture or self._pool.is_fully_read):
                    bound_pictures[index] = named_picture
            else:
                unmatched.append(index)
        bindings = np.stack([keys, checksums, np.array(bound_pictures, np.uint64)], axis=1)
        # Absent records keep their bindings, since the file may have been read while it was saved.
        is_absent = ~np.isin(stored[:, 0], keys)
        self._save_bindings(np.concatenate([bindings, stored[is_absent]]))
        self._report_unmatched(file, unmatched)
        indices = [
            record_by_url.get(
                image.url, record_by_picture.get(picture_by_url.get(image.url, 0), -1)
            )
            for image in images
        ]
        return np.array(indices, np.int64)

    def _save_bindings(self, bindings: HashArray) -> None:
        encoded = base64.b64encode(bindings.astype("<u8").tobytes()).decode()
        with suppress(DiskFullError):  # Exports must work on a full disk.
            self._store.set_metadata(_BINDINGS, encoded)

    def _report_unmatched(self, file: MetadataFile, indices: list[int]) -> None:
        """Store and log a warning about the records at `indices`, which name no image."""
        warning = None
        if indices:
            name = file.image_names[indices[0]][:200]
            warning = (
                f"{file.path} has {format_count(len(indices), 'row')} for no image of the project, "
                f"first {name!r} on line {file.lines[indices[0]]}"
            )
            if warning != self.get_warning():
                logger.warning("%s", warning)
        with suppress(DiskFullError):
            self._store.set_metadata(_UNMATCHED_WARNING, warning)


def _look_up_bindings(
    bindings: HashArray, keys: HashArray, checksums: HashArray
) -> tuple[HashArray, list[bool]]:
    """Return each record's picture in the (k, 3) `bindings` or 0, and whether it is unchanged."""
    _, indices, stored_indices = np.intersect1d(keys, bindings[:, 0], return_indices=True)
    matches = np.zeros((len(keys), 3), np.uint64)
    matches[indices] = bindings[stored_indices]
    is_unchanged: list[bool] = (matches[:, 1] == checksums).tolist()
    return matches[:, 2], is_unchanged


def hash_texts(texts: Iterable[str]) -> HashArray:
    """Return a 64-bit hash of each of `texts`. They are stored, so they must never change."""
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8) for text in texts)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")


def _get_file_version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError as error:
        raise BfalError(f"cannot read the metadata in {path}: {error.strerror}") from None
    return path, status.st_mtime_ns, status.st_size
