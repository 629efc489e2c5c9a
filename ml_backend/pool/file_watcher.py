"""Detect files that change, disappear or return, without reading those that do not."""

import time
from collections.abc import Callable

from ml_backend.errors import ImageError
from ml_backend.images import urls
from ml_backend.images.download import NotModifiedError
from ml_backend.images.fetch import ImageFetcher, ImageFile, get_size_and_mtime
from ml_backend.pool.image_table import DUE_LAST, ImageTable

# Of one core, for scanning local files.
MAX_CPU_FRACTION = 0.02
MIN_INTERVAL_SECONDS = 2.0
MAX_INTERVAL_SECONDS = 60
SCAN_PAGE_SIZE = 2000
REMOTE_PAGE_SIZE = 100
# After a change on a server, this many more remote files are checked without a delay.
BURST_SIZE = 200
# From this number and fraction on, missing files mean an outage of their storage, not deletions.
MIN_OUTAGE_FILES = 5
MIN_OUTAGE_FRACTION = 0.5


class FileWatcher:
    """Marks the images in `table` whose local or remote files have changed.

    `fetch_file` takes a URL and a known ETag, as `ImageFetcher.fetch_file` does.
    """

    def __init__(
        self, table: ImageTable, fetcher: ImageFetcher, fetch_file: Callable[[str, str], ImageFile]
    ) -> None:
        self.has_scanned_disk = False
        self._table = table
        self._database = table.database
        self._fetcher = fetcher
        self._fetch_file = fetch_file
        self._disk_problem: str | None = None
        self._server_problem: str | None = None
        self._remaining_burst = 0
        self._unreadable_cursor = 0
        self._next_scan_at = 0.0

    @property
    def problem(self) -> str | None:
        return self._disk_problem or self._server_problem

    def run_step(self, raise_if_stopped: Callable[[], None]) -> float:
        """Scan the disk if that is due, and check remote files. Return the seconds to wait."""
        if time.monotonic() >= self._next_scan_at:
            self.scan_disk(raise_if_stopped)
        started_at = time.monotonic()
        self._check_next_remote_files()
        if self._remaining_burst:
            self._remaining_burst -= 1
            return 0
        self._update_server_problem()
        interval = (time.monotonic() - started_at) / MAX_CPU_FRACTION
        return min(max(interval, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)

    def scan_disk(self, raise_if_stopped: Callable[[], None] = lambda: None) -> None:
        """Compare every local file's ETag with the one that it had when it was read."""
        started_at = time.thread_time()
        query = """SELECT image_id, url, etag, state = 'embedded' FROM images
            WHERE image_id > ? AND state IN ('embedded', 'unreadable') ORDER BY image_id LIMIT ?"""
        last_id = 0
        present_count = 0
        missing_urls: dict[int, str] = {}
        has_local_files = self._fetcher.document_root is not None
        while has_local_files and (page := self._database.execute(query, last_id, SCAN_PAGE_SIZE)):
            raise_if_stopped()
            last_id = page[-1][0]
            changed_ids = []
            for image_id, url, stored_etag, is_embedded in page:
                etag = self._fetcher.get_local_etag(url)
                present_count += bool(etag)
                if etag == stored_etag or not self._fetcher.get_local_file(url):
                    continue
                if not etag:
                    missing_urls[image_id] = url
                elif is_embedded and get_size_and_mtime(etag) == get_size_and_mtime(stored_etag):
                    self.check_file(image_id, url, stored_etag)
                else:
                    changed_ids.append(image_id)
            self._table.mark_changed(changed_ids)
        self._record_missing_files(missing_urls, present_count)
        self.has_scanned_disk = True
        self._next_scan_at = time.monotonic() + (time.thread_time() - started_at) / MAX_CPU_FRACTION

    def check_file(self, image_id: int, url: str, etag: str) -> bool:
        """Return False, and have the image read again, if its file differs from the one read."""
        query = "SELECT digest FROM images WHERE image_id = ?"
        digest = self._database.fetch_value(query, image_id)
        if digest is None and not etag:
            # The file has never been reachable, and keeps its item until it is.
            if self._has_changed(url, etag):
                self._retry_unreachable_images()
            return True
        try:
            file = self._fetch_file(url, etag)
        except NotModifiedError:
            return True
        except ImageError as error:
            if error.is_transient and (self._disk_problem or not self._fetcher.get_local_file(url)):
                return True
        else:
            if file.digest == digest or file.etag == etag:
                statement = "UPDATE images SET etag = ? WHERE image_id = ? AND etag = ?"
                self._database.execute(statement, file.etag, image_id, etag)
                return True
        self.record_change(image_id)
        return False

    def record_change(self, image_id: int) -> None:
        """Have an image read again, and check the others soon: files seldom change alone."""
        self._table.mark_changed([image_id])
        self._remaining_burst = BURST_SIZE
        self._next_scan_at = 0.0

    def _record_missing_files(self, missing_urls: dict[int, str], present_count: int) -> None:
        missing_count = len(missing_urls)
        is_majority = missing_count > MIN_OUTAGE_FRACTION * (missing_count + present_count)
        if is_majority and (missing_count >= MIN_OUTAGE_FILES or not present_count):
            example = self._fetcher.get_local_file(next(iter(missing_urls.values())))
            self._disk_problem = (
                f"{missing_count:,} images are missing, such as {example!r}: is a drive unmounted?"
            )
        else:
            self._disk_problem = None
            self._table.mark_changed(missing_urls)

    def _check_next_remote_files(self) -> None:
        """Check one embedded and one unreadable remote file, each in round-robin order."""
        cursor = self._database.get_metadata("checked") or 0
        image_id, url, etag = self._find_next_remote_file("embedded", cursor)
        if url is not None:
            self.check_file(image_id, url, etag)
        if image_id != cursor:
            self._database.set_metadata("checked", image_id)

        image_id, url, etag = self._find_next_remote_file("unreadable", self._unreadable_cursor)
        self._unreadable_cursor = image_id
        if url is not None and self._has_changed(url, etag):
            self._table.mark_changed([image_id])
            if not etag:
                self._retry_unreachable_images()

    def _find_next_remote_file(self, state: str, after_id: int) -> tuple[int, str | None, str]:
        """Return (image id, URL, ETag), or (the next cursor, None, "") if a page has none."""
        query = f"""SELECT image_id, url, etag FROM images
            WHERE image_id > ? AND state = '{state}' ORDER BY image_id LIMIT {REMOTE_PAGE_SIZE}"""
        page = self._database.execute(query, after_id) or self._database.execute(query, 0)
        for image_id, url, etag in page:
            if not self._fetcher.get_local_file(url) and not (etag and urls.is_immutable(url)):
                return image_id, url, etag
        return (page[-1][0] if len(page) == REMOTE_PAGE_SIZE else 0), None, ""

    def _retry_unreachable_images(self) -> None:
        self._database.execute(
            "UPDATE images SET due = ? WHERE state IN ('embedded', 'unreadable') AND etag = ''",
            DUE_LAST,
        )

    def _has_changed(self, url: str, etag: str) -> bool:
        try:
            return self._fetch_file(url, etag).etag != etag
        except NotModifiedError, ImageError:
            return False

    def _update_server_problem(self) -> None:
        counts = self._table.get_counts()
        min_count = max(MIN_OUTAGE_FILES, MIN_OUTAGE_FRACTION * counts.images)
        problem = None
        if counts.unreadable >= min_count:
            query = "SELECT count(*), reason FROM images WHERE state = 'unreadable' AND etag = ''"
            ((count, reason),) = self._database.execute(query)
            if count >= min_count:
                problem = f"{count:,} images are unreachable ({reason}); bfal keeps trying"
        self._server_problem = problem
