"""Synchronize the image table with the source project, at one small request while it is idle."""

import json
import re
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from filelock import FileLock

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json, replace_surrogates
from ml_backend.pool.image_table import ImageTable, SourceTask
from ml_backend.sqlite import MAX_INTEGER
from ml_backend.studio import templates
from ml_backend.studio.client import StudioClient

MAX_IMAGES = 5_000_000
# Asking whether anything changed may take this fraction of Label Studio's time.
MAX_POLL_TIME_FRACTION = 0.02
MIN_POLL_SECONDS = 3.0
MAX_POLL_SECONDS = 60.0
PAGE_SIZE = 2000
# A range of fewer tasks is listed rather than bisected again.
MAX_LISTED_RANGE = 250
# A longer data field is a document or an inline file, and not metadata.
MAX_FIELD_LENGTH = 1000
# Where Label Studio puts an upload that came before the project's template.
_UNNAMED_FIELD = "$undefined$"


def find_image_field(studio: StudioClient, project: int, requested: str | None = None) -> str:
    """Return the data field that holds a task's image: `requested`, or the template's only one."""
    if requested:
        return requested.removeprefix("$")
    tags = templates.parse_elements(studio.get_label_config(project))
    images = [tag for tag in tags if tag.tag.lower() == "image"]
    values = {tag.get("value", "") for tag in images}
    fields = sorted(value[1:] for value in values if re.fullmatch(r"\$[\w.\[\]-]+", value))
    if len(fields) == 1:
        return fields[0]
    if fields:
        raise BfalError(
            f"project {project} shows several images ({', '.join(fields)}): "
            "name one with the option image_field"
        )
    first = next(studio.iter_tasks(project, page_size=1), None)
    if first and len(first["data"]) == 1 and not images:
        return str(*first["data"])
    raise BfalError(
        f"the template of project {project} shows no single image: "
        "name the data field that holds it with the option image_field"
    )


def get_image_url(data: Json, field: str) -> str:
    """Return the URL in a task's data, or "". `field` may be nested, as in `photos[0]`."""
    value: Any = data.get(field, data.get(_UNNAMED_FIELD))
    if value is None:
        value = data
        try:
            for key in re.findall(r"[^.\[\]]+", field):
                value = value[int(key) if isinstance(value, list) else key]
        except LookupError, TypeError, ValueError:
            return ""
    return replace_surrogates(value.strip()) if isinstance(value, str) else ""


def encode_task_fields(data: Json, image_field: str) -> str:
    """Return a task's other texts, numbers and booleans as a JSON object of strings, or ""."""
    fields = {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in data.items()
        if name not in (image_field, _UNNAMED_FIELD) and isinstance(value, str | int | float)
    }
    fields = {name: text for name, text in fields.items() if len(text) <= MAX_FIELD_LENGTH}
    return json.dumps(fields) if fields else ""


class TaskSource(NamedTuple):
    """Where a pool's tasks come from. `raise_if_stopped` is called often during a listing."""

    studio: StudioClient
    project: int
    image_field: str | None
    raise_if_stopped: Callable[[], None]


class TaskListing:
    """Copies the source project's tasks into `table`."""

    def __init__(self, table: ImageTable, source: TaskSource) -> None:
        self.poll_interval = MIN_POLL_SECONDS
        self.rollback_count = 0
        self._table = table
        self._studio = source.studio
        self._project = source.project
        self._requested_field = source.image_field
        self._raise_if_stopped = source.raise_if_stopped
        self._field = ""

    def sync_tasks(self) -> bool:
        """Apply added, edited and deleted tasks. Return whether there may have been any."""
        # Another process on this table must not write an older listing over a newer one.
        with FileLock(self._table.directory / "listing.lock"):
            return self._sync_tasks()

    def _sync_tasks(self) -> bool:
        database = self._table.database
        if not self._field:
            self._field = find_image_field(self._studio, self._project, self._requested_field)
        # Read before the listing, so that the next call finds whatever changes meanwhile.
        started_at = time.monotonic()
        task_count, latest_update = self._studio.get_last_change(self._project)
        interval = (time.monotonic() - started_at) / MAX_POLL_TIME_FRACTION
        self.poll_interval = min(max(interval, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        if task_count > MAX_IMAGES:
            raise BfalError(
                f"project {self._project} has {task_count:,} tasks, and the limit is {MAX_IMAGES:,}"
            )
        is_same_field = database.get_metadata("field") == self._field
        cursor = database.get_metadata("updated_at") if is_same_field else None
        if latest_update == cursor and task_count == self._table.get_counts().images:
            return False
        if latest_update != cursor:
            self._list_changes(cursor, latest_update)
        self._reconcile_range(0, MAX_INTEGER, 0, self._studio.count_tasks(self._project))
        return True

    def _list_changes(self, cursor: str | None, latest_update: str) -> None:
        """Store the tasks updated since `cursor`, and move the cursor to `latest_update`.

        A restored Label Studio database changes tasks without a new `updated_at`. To detect that,
        each cursor has a sentinel: a task that was updated at or after it. If the sentinel is not
        among the changes, then it was rolled back or deleted, and all tasks are listed.
        """
        database = self._table.database
        latest_tasks = self._studio.iter_tasks(
            self._project, include=["created_at"], updated_since=latest_update, page_size=1
        )
        latest_task = next(latest_tasks, None)
        sentinel = database.get_metadata("sentinel")
        has_sentinel = False

        def iter_changes() -> Iterator[SourceTask]:
            nonlocal has_sentinel
            for task in self._iter_tasks(updated_since=cursor, page_size=PAGE_SIZE):
                has_sentinel |= not sentinel or sentinel == f"{task.id} {task.created_at}"
                yield task

        self._table.upsert_tasks(iter_changes())
        if cursor and not has_sentinel:
            self._table.upsert_tasks(self._iter_tasks(page_size=PAGE_SIZE))
            self.rollback_count += 1
        with database.transaction():
            sentinel = f"{latest_task['id']} {latest_task['created_at']}" if latest_task else ""
            database.set_metadata("sentinel", sentinel)
            database.set_metadata("updated_at", latest_update)
            database.set_metadata("field", self._field)

    def _reconcile_range(self, after_id: int, last_id: int, offset: int, task_count: int) -> None:
        """Find deleted tasks, which leave no trace, by bisecting each range whose count differs.

        Label Studio has `offset` tasks up to `after_id`, and `task_count` more up to `last_id`.
        """
        self._raise_if_stopped()
        if task_count == self._table.count_between(after_id, last_id):
            return
        stored_ids = self._table.get_ids_between(after_id, last_id)
        if min(task_count, len(stored_ids)) > MAX_LISTED_RANGE:
            middle_id = stored_ids[len(stored_ids) // 2]
            lower_count = max(
                self._studio.count_tasks(self._project, up_to_id=middle_id) - offset, 0
            )
            upper_count = max(task_count - lower_count, 0)
            self._reconcile_range(after_id, middle_id, offset, lower_count)
            self._reconcile_range(middle_id, last_id, offset + lower_count, upper_count)
            return
        later_tasks = self._iter_tasks(after_id=after_id, page_size=min(task_count + 1, PAGE_SIZE))
        tasks = list(takewhile(lambda task: task.id <= last_id, later_tasks))
        self._table.upsert_tasks(tasks)
        self._table.delete_images(set(stored_ids) - {task.id for task in tasks})

    def _iter_tasks(self, **filters: Any) -> Iterator[SourceTask]:
        include = ("data", "created_at")
        for task in self._studio.iter_tasks(self._project, include=include, **filters):
            self._raise_if_stopped()
            url = get_image_url(task["data"], self._field)
            fields = encode_task_fields(task["data"], self._field)
            yield SourceTask(task["id"], url, task["created_at"], fields=fields)
