"""Poll the pair project for the changes that no webhook delivered.

A frequent poll reads only the open tasks, so its cost does not grow with the project. A less
frequent full sync reads every changed task, and detects tasks that no longer exist.
"""

import time
from collections.abc import Callable, Iterable
from itertools import batched

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.periodic_thread import PeriodicThread, PollInterval
from ml_backend.project.polling import FIELDS_WITHOUT_DATA, Activity, TaskCursor
from ml_backend.project.queue import LatencyWindow, PageQueue
from ml_backend.project.recording import record_task, unlink_tasks
from ml_backend.store import MetadataKey, Store
from ml_backend.store.store import PROJECT_CREATED_AT
from ml_backend.studio.client import ANNOTATION_FIELDS, StudioClient, StudioError
from ml_backend.studio.projects import check_pair_project

# What is known about the pair project in Label Studio.
IS_DELETED = MetadataKey[bool]("gone", False)
_IS_VALIDATED = MetadataKey[bool]("is a pair project", False)

POLL_INTERVAL_SECONDS = 1.0
WEBHOOK_POLL_INTERVAL_SECONDS = 3.0
LONG_IDLE_SECONDS = 600
LONG_IDLE_BACKOFF = 3
FULL_SYNC_INTERVAL_SECONDS = 10.0
MAX_FULL_SYNC_INTERVAL_SECONDS = 120.0
FULL_SYNC_TIME_FRACTION = 0.02
# A proxy may return 404 while Label Studio is down, so a deleted project is still polled.
DELETED_POLL_INTERVAL_SECONDS = 30.0
_ALL_FIELDS = (*ANNOTATION_FIELDS, "meta", "is_labeled")


class PairProjectSync:
    """Runs the poll and the full sync as steps of `thread`, and calls `on_change` after each."""

    def __init__(
        self,
        thread: PeriodicThread,
        studio: StudioClient,
        project_id: int,
        store: Store,
        queue: PageQueue,
        activity: Activity,
        on_change: Callable[[], None],
    ) -> None:
        self._studio = studio
        self._project_id = project_id
        self._store = store
        self._queue = queue
        self._activity = activity
        self._on_change = on_change
        self._cursor = TaskCursor(
            studio, project_id, store, "pairs read until", include=_ALL_FIELDS, page_size=200
        )
        self._full_sync_interval = PollInterval(
            FULL_SYNC_INTERVAL_SECONDS, FULL_SYNC_TIME_FRACTION, MAX_FULL_SYNC_INTERVAL_SECONDS
        )
        self._is_identified = False
        self._reconciled_reuse_count = 0
        self._poll_latency = LatencyWindow()
        self.is_deleted = store.get_metadata(IS_DELETED)
        self.full_sync = thread.add_step(f"project {project_id}, syncing", self._run_full_sync)
        self.poll = thread.add_step(f"project {project_id}, polling", self._poll_open_tasks)

    @property
    def poll_seconds(self) -> float:
        """The longest time that polling takes to detect an answer."""
        return POLL_INTERVAL_SECONDS + self._poll_latency.max_seconds

    def request_existence_check(self) -> None:
        """Have `is_deleted` updated soon."""
        self._is_identified = False
        self.full_sync.wake_up()

    def request_reread(self) -> None:
        """Have all tasks of the project read again."""
        self._cursor.reset()
        self.full_sync.wake_up()

    def _poll_open_tasks(self) -> float:
        """Record the open tasks that changed. Return the seconds until the next poll."""
        activity = self._activity
        started_at = time.monotonic()
        task_ids = [task.id for task in self._store.pairs.list_open_tasks()]
        are_events_arriving = activity.seconds_since_event < WEBHOOK_POLL_INTERVAL_SECONDS
        if self._is_identified and task_ids and not are_events_arriving:
            tasks = self._studio.iter_tasks(
                self._project_id,
                include=FIELDS_WITHOUT_DATA,
                ids=task_ids,
                updated_since=self._cursor.since,
            )
            self._record_tasks(tasks)
            self._poll_latency.record_duration(started_at)
            self._on_change()
        backoff = activity.poll_backoff
        if activity.idle_seconds > LONG_IDLE_SECONDS:
            backoff = max(backoff, LONG_IDLE_BACKOFF)
        if activity.is_webhook_reliable:
            return backoff * WEBHOOK_POLL_INTERVAL_SECONDS
        return backoff * POLL_INTERVAL_SECONDS

    def _run_full_sync(self) -> float:
        """Record all changed, missing and unknown tasks. Return the seconds until the next sync."""
        started_at = time.monotonic()
        try:
            if not self._is_identified:
                self._identify_project()
            self._record_tasks(self._cursor.iter_changed_tasks())
            self._cursor.commit_cursor()
            self._reconcile_task_ids()
        except StudioError:
            self._is_identified = False  # The project may have been deleted.
            if self.is_deleted:
                return DELETED_POLL_INTERVAL_SECONDS
            raise
        self._queue.mark_synced(started_at)
        self._on_change()
        return self._full_sync_interval.get_delay(started_at, self._activity.poll_backoff)

    def _reconcile_task_ids(self) -> None:
        """Compare all task ids if some may be missing, since a deletion leaves no timestamp."""
        pairs = self._store.pairs
        count, max_id = pairs.get_task_count_and_max_id()
        reuse_count = pairs.reused_task_id_count
        is_count_equal = self._studio.count_tasks(self._project_id, up_to_id=max_id) == count
        # After a restore, new tasks can fill the gap before the counts are compared.
        if is_count_equal and reuse_count == self._reconciled_reuse_count:
            return
        stored_ids = pairs.get_task_ids()
        tasks = self._studio.iter_tasks(self._project_id, include=["is_labeled"])
        is_labeled_by_id = {task["id"]: task["is_labeled"] for task in tasks}
        unlink_tasks(self._store, stored_ids - is_labeled_by_id.keys())
        # A restored database serves tasks again that have since been answered or closed.
        task_ids = [
            task_id
            for task_id, is_labeled in is_labeled_by_id.items()
            if task_id not in stored_ids or not is_labeled
        ]
        self._record_tasks(
            self._studio.iter_tasks(self._project_id, include=_ALL_FIELDS, ids=task_ids)
        )
        # Only after success. An id that a webhook reused meanwhile causes another comparison.
        self._reconciled_reuse_count = reuse_count

    def _identify_project(self) -> None:
        """Check that the project exists, and is not another server's project with the same id."""
        store = self._store
        try:
            project = self._studio.get_project(self._project_id, include=["created_at"])
        except StudioError as error:
            if error.status == 404:
                self.is_deleted = True
                store.set_metadata(IS_DELETED, True)
            raise
        if store.get_metadata(PROJECT_CREATED_AT) not in (None, project["created_at"]):
            raise BfalError(
                f"project {self._project_id} at {self._studio.url} is not the one that this data "
                "directory was made for: check Label Studio's URL, or use a new --data-dir and "
                "restore a backup into that"
            )
        # Nothing is sent to the project before its first full sync, and so before this check.
        if not store.get_metadata(_IS_VALIDATED):
            check_pair_project(self._studio, self._project_id, store.options.get_source_project())
        self._is_identified = True
        self.is_deleted = False
        store.set_metadata(PROJECT_CREATED_AT, project["created_at"])
        store.set_metadata(_IS_VALIDATED, True)
        store.set_metadata(IS_DELETED, False)

    def _record_tasks(self, tasks: Iterable[Json]) -> None:
        """Record lazily fetched `tasks`, in short transactions so that webhooks are not delayed."""
        since_revision = self._store.pairs.get_revision()
        for batch in batched(tasks, 100):
            with self._store.transaction():
                changes = [record_task(self._store, task, since_revision) for task in batch]
            if any(changes):
                self._activity.record_polled_answer()
