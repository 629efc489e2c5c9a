"""The state of polling Label Studio: how active annotators are, and which changes were read."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from ml_backend.json_objects import Json
from ml_backend.store import MetadataKey, Store
from ml_backend.studio.client import ANNOTATION_FIELDS, StudioClient

# Label Studio saves an annotation before it sends the event, so a poll can see it first.
WEBHOOK_GRACE_SECONDS = 1.5
IDLE_TIMEOUT_SECONDS = 60
MAX_POLL_BACKOFF = 5

# A task gets its `updated_at` up to this long before the change is committed and visible.
MAX_COMMIT_DELAY_SECONDS = 3.0
# A task's data can hold whole images.
FIELDS_WITHOUT_DATA = (*(name for name in ANNOTATION_FIELDS if name != "data"), "ground_truth")


class Activity:
    """When answers, webhook events and page loads last happened. Thread-safe.

    `count_projects` returns how many projects poll the same Label Studio.
    """

    def __init__(self, count_projects: Callable[[], int]) -> None:
        self._count_projects = count_projects
        self._lock = threading.Lock()
        self._started_at = time.monotonic()
        self._last_answer_at = -math.inf
        self._last_event_at = -math.inf
        self._last_page_load_at = -math.inf
        self._first_missed_event_at = math.inf  # since the last event that did arrive
        self.has_webhook = False
        self.page_load_count = 0  # loads of the labeling page since the last answer

    def record_event(self) -> None:
        """Record that a webhook event arrived."""
        with self._lock:
            self._last_answer_at = self._last_event_at = time.monotonic()
            self._first_missed_event_at = math.inf
            self.has_webhook = True
            self.page_load_count = 0

    def record_polled_answer(self) -> None:
        """Record that a poll found an answer that no event had delivered."""
        with self._lock:
            self._last_answer_at = time.monotonic()
            self._first_missed_event_at = min(self._first_missed_event_at, self._last_answer_at)
            self.page_load_count = 0

    def record_page_load(self) -> None:
        with self._lock:
            self._last_page_load_at = time.monotonic()
            self.page_load_count += 1

    @property
    def uses_webhook(self) -> bool:
        """Whether answers arrive without waiting for a poll."""
        seconds_since_miss = time.monotonic() - self._first_missed_event_at
        return self.has_webhook and seconds_since_miss < WEBHOOK_GRACE_SECONDS

    @property
    def is_webhook_reliable(self) -> bool:
        """Whether there is a webhook, and no poll has found an answer since its last event."""
        return self.has_webhook and self._first_missed_event_at == math.inf

    @property
    def seconds_since_answer(self) -> float:
        return time.monotonic() - self._last_answer_at

    @property
    def seconds_since_event(self) -> float:
        return time.monotonic() - self._last_event_at

    @property
    def idle_seconds(self) -> float:
        """The time since the last answer or page load, or else since the start."""
        last_active_at = max(self._last_answer_at, self._last_page_load_at, self._started_at)
        return time.monotonic() - last_active_at

    @property
    def poll_backoff(self) -> float:
        """The factor on poll intervals that keeps many idle projects from loading Label Studio."""
        last_active_at = max(self._last_answer_at, self._last_page_load_at)
        if time.monotonic() - last_active_at < IDLE_TIMEOUT_SECONDS:
            return 1
        return min(max(self._count_projects() / 2, 1), MAX_POLL_BACKOFF)


class TaskCursor:
    """A position on Label Studio's clock, stored in the metadata under `name`.

    `filters` are passed to `StudioClient.iter_tasks`.
    """

    def __init__(
        self, studio: StudioClient, project_id: int, store: Store, name: str, **filters: Any
    ) -> None:
        self._studio = studio
        self._project_id = project_id
        self._store = store
        self._key = MetadataKey[float | None](name, None)
        self._filters = filters
        self._is_reset_requested = False
        self._newest_timestamp = 0.0
        self._newest_seen_at = 0.0  # on the monotonic clock
        self._next_position: float | None = None

    @property
    def since(self) -> str | None:
        """The `updated_at` before which every change has been stored, or None at the start."""
        position = self._store.get_metadata(self._key)
        if position is None:
            return None
        return datetime.fromtimestamp(position, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    def reset(self) -> None:
        """Make the next read yield all tasks. Any thread may call it."""
        self._is_reset_requested = True

    def iter_changed_tasks(self) -> Iterator[Json]:
        """Yield the tasks updated since the cursor. Call `commit_cursor` after storing them."""
        if self._is_reset_requested:
            self._is_reset_requested = False
            self._store.set_metadata(self._key, None)
        started_at = time.monotonic()
        newest = self._newest_timestamp
        for task in self._studio.iter_tasks(
            self._project_id, updated_since=self.since, **self._filters
        ):
            newest = max(newest, datetime.fromisoformat(task["updated_at"]).timestamp())
            yield task
        if not newest:
            self._next_position = self._store.get_metadata(self._key)
            return
        if newest != self._newest_timestamp:
            self._newest_timestamp = newest
            self._newest_seen_at = time.monotonic()
        # Label Studio's clock was at `newest` or later when that timestamp was first seen, which
        # gives a lower bound on its clock at the start of this read.
        read_started_at = newest + (started_at - self._newest_seen_at)
        # Advance only just past `newest`, since the two clocks drift apart while idle.
        self._next_position = min(read_started_at - MAX_COMMIT_DELAY_SECONDS, newest + 0.001)

    def commit_cursor(self) -> None:
        """Store the position that the last complete `iter_changed_tasks` reached."""
        self._store.set_metadata(self._key, self._next_position)
