"""The first read of an image: find the item that its file shows, or add one."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ml_backend.embedding.batch import EmbeddedImage, FailedImage, ImageOutcome, ImageRequest
from ml_backend.embedding.encoder import Features
from ml_backend.images.fetch import ImageFetcher
from ml_backend.pool.feature_set import FeatureSet
from ml_backend.pool.image_table import ImageTable
from ml_backend.pool.item_table import ItemTable

# After this many transient failures an image is listed as unreadable. It is still retried.
MAX_SILENT_FAILURES = 3
MAX_RETRY_SECONDS = 3600


def get_retry_delay(failure_count: int) -> float:
    """Return the seconds until an image's next attempt, which double with each failure."""
    return min(2.0 ** min(failure_count - 1, 20), MAX_RETRY_SECONDS)


class Job(NamedTuple):
    """An image to read. `id` is an image id for `Intake`, and a row for `Stage`."""

    id: int
    url: str
    shape: str


class Intake:
    """Hands out the images that are due, and stores the outcomes of reading them.

    The vectors of new items go to `features`. Two vectors of one picture differ by at most
    `tolerance` times their norm.
    """

    batch_size = 32

    def __init__(
        self, table: ImageTable, fetcher: ImageFetcher, features: FeatureSet, tolerance: float = 0
    ) -> None:
        self.table = table
        self.items = ItemTable(table)
        self.features = features
        self._database = table.database
        self._fetcher = fetcher
        self._tolerance = tolerance

    def get_due_jobs(self, limit: int) -> list[Job]:
        query = """SELECT image_id, url, shape FROM images
            WHERE due <= ? ORDER BY due, shuffle_key LIMIT ?"""
        return list(map(Job._make, self._database.execute(query, time.time(), limit)))

    def make_request(self, job: Job) -> ImageRequest:
        """Return a request that skips the model if the file was only moved, copied or tagged."""
        cached = self.items.get_cached_digests(job.url, self._fetcher.get_local_etag(job.url))
        digests = frozenset(filter(None, cached.values()))
        if job.shape:  # A known photo may have new regions.
            digests = frozenset(d for d in digests if self._find_row(job, d) is not None)
        return ImageRequest(job.url, job.shape, digests | self.items.find_fingerprints(digests))

    def get_past_fingerprints(self, url: str) -> set[str]:
        """Return the fingerprints of the pictures that `url` has had."""
        digests = filter(None, self.items.get_cached_digests(url).values())
        return self.items.find_fingerprints(digests)

    def record_outcomes(self, jobs: Sequence[Job], outcomes: Sequence[ImageOutcome]) -> None:
        """Point each job's image at its item, or record its failure, in one transaction."""
        query = """SELECT failures, row FROM images
            WHERE image_id = ? AND url = ? AND shape = ? AND due IS NOT NULL"""
        new_vectors: dict[int, Features] = {}
        with self._database.transaction():
            self.items.add_fingerprints(
                (outcome.digest, outcome.fingerprint)
                for outcome in outcomes
                if isinstance(outcome, EmbeddedImage) and outcome.digest and outcome.fingerprint
            )
            for job, outcome in zip(jobs, outcomes, strict=True):
                # No result if the image was deleted, edited or read by another process meanwhile.
                for failure_count, last_row in self._database.execute(query, *job):
                    if isinstance(outcome, FailedImage):
                        self._record_failure(job, outcome, failure_count + 1)
                    else:
                        self._record_success(job, outcome, last_row, new_vectors)
            self.features.write_rows(new_vectors)

    def _record_success(
        self,
        job: Job,
        outcome: EmbeddedImage,
        last_row: int | None,
        new_vectors: dict[int, Features],
    ) -> None:
        row = self._match_item(job, outcome, last_row, new_vectors)
        if row is None:
            if outcome.vector is None:
                return  # The job stays due, and its next request runs the model.
            row = self.items.add_item(outcome.digest, *job)
            new_vectors[row] = outcome.vector
        width, height = outcome.size or (None, None)
        self._database.execute(
            """UPDATE items SET digest = coalesce(digest, ?),
            browser_ready = coalesce(?, browser_ready), width = coalesce(?, width),
            height = coalesce(?, height) WHERE row = ?""",
            *(outcome.digest, outcome.is_browser_ready, width, height, row),
        )
        self._database.execute(
            """UPDATE images SET state = 'embedded', due = NULL, failures = 0, reason = NULL,
            row = ?, digest = ?, etag = ?, browser_url = ? WHERE image_id = ?""",
            *(row, outcome.digest, outcome.etag, outcome.browser_url, job.id),
        )
        is_local = self._fetcher.get_local_file(job.url)
        self.items.cache_digest(row, job.url, outcome.etag if is_local else "")

    def _find_row(self, job: Job, digest: str | None, last_row: int | None = None) -> int | None:
        if job.shape and digest:
            return self.items.find_row_for_region(digest, job.id, job.shape)
        return self.items.get_row_for_digest(digest, preferred=last_row)

    def _match_item(
        self,
        job: Job,
        outcome: EmbeddedImage,
        last_row: int | None,
        new_vectors: dict[int, Features],
    ) -> int | None:
        """Return the row of the existing item that a file shows, or None if its picture is new."""
        row = self._find_row(job, outcome.digest, last_row)
        vector = outcome.vector
        if vector is None or job.shape:
            return row

        def has_same_vector(row: int, default: bool) -> bool:
            if row not in new_vectors and not self.features.has_row(row):
                return default  # The item has only another model's features.
            stored = new_vectors[row] if row in new_vectors else self.features.read_row(row)
            return bool(np.linalg.norm(stored - vector) <= self._tolerance * np.linalg.norm(vector))

        if row is not None:
            # A user's own features can differ between files that have the same pixels.
            is_same_file = self.items.get_stored_item(row).digest == outcome.digest
            is_match = is_same_file or row == last_row or has_same_vector(row, default=True)
            return row if is_match else None
        # An item whose file was unreachable has features, but no digest to be found by.
        for candidate in {last_row, *self.items.get_cached_digests(job.url)}:
            if candidate is not None:
                item = self.items.get_stored_item(candidate)
                lacks_digest = None in (item.digest, outcome.digest)
                # Without vectors to compare, the URL counts only for the image's own item.
                if (
                    item.url == job.url
                    and lacks_digest
                    and has_same_vector(candidate, default=candidate == last_row)
                ):
                    return candidate
        return None

    def _record_failure(self, job: Job, outcome: FailedImage, failure_count: int) -> None:
        retry_at = time.time() + get_retry_delay(failure_count)
        # An embedded image is due only to be identified, and keeps its item if that fails.
        if self._database.execute(
            """UPDATE images SET due = ?, failures = ?
            WHERE image_id = ? AND state = 'embedded' AND (? OR digest IS NOT NULL) RETURNING 1""",
            *(retry_at, failure_count, job.id, outcome.is_transient),
        ):
            return
        is_silent = outcome.is_transient and failure_count < MAX_SILENT_FAILURES
        due = retry_at if outcome.is_transient else None
        self._database.execute(
            """UPDATE images SET due = ?, failures = ?, reason = ?, etag = ?,
            state = iif(?, state, 'unreadable') WHERE image_id = ?""",
            *(due, failure_count, outcome.reason, outcome.etag, is_silent, job.id),
        )
