"""Synchronize the log's labels with the source project's choices, a file and directory names.

A label belongs to the item that its task showed when it was read. It outlives that task, so a
class survives the deletion of its images, and an image that is imported again regains its label.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from functools import partial
from itertools import batched
from typing import NamedTuple

from bfal_core.partition.names import UNNAMED_PREFIX
from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.periodic_thread import PollInterval
from ml_backend.pool import Pool
from ml_backend.pool.labels import get_directory_labels, match_labels, parse_label_file
from ml_backend.pool.name_index import ImageNameIndex
from ml_backend.pool.regions import RegionListing
from ml_backend.project.parents import LABEL_FILE_PARENTS, TEMPLATE_PARENTS
from ml_backend.project.polling import FIELDS_WITHOUT_DATA, Activity, TaskCursor
from ml_backend.settings import Options
from ml_backend.store import MetadataKey, Store
from ml_backend.store.log import UNREAD_TASK_PREFIX, make_label_entry
from ml_backend.studio.class_tags import (
    NO_TAG,
    ClassTag,
    RegionTags,
    fetch_region_tags,
    find_class_tag,
    get_consensus_label,
)
from ml_backend.studio.client import StudioClient

logger = logging.getLogger(__name__)

_CURSOR = MetadataKey[float | None]("choices until", None)
_TAG_SIGNATURE = MetadataKey[str | None]("choices tag", None)
_FILE_VERSION = MetadataKey[str | None]("labels file", None)

POLL_INTERVAL_SECONDS = 15.0
MAX_DUTY_CYCLE = 0.01
# Short transactions, since a webhook waits for the one in progress.
BATCH_SIZE = 200
PAGE_SIZE = 1000

# Labels that say only that something is there.
GENERIC_LABELS = frozenset(
    {"object", "item", "thing", "product", "box", "region", "unknown", "unlabelled", "unlabeled"}
)
# A placeholder has to remain one after a write-back has added the class names to the template.
_PLACEHOLDERS = MetadataKey[list[str] | None]("placeholder labels", None)


class LabelReader:
    """Polls the imported labels in the pool's source sync, and then calls `on_change`."""

    def __init__(
        self,
        studio: StudioClient,
        source_project: int,
        store: Store,
        pool: Pool,
        get_options: Callable[[], Options],
        activity: Activity,
        on_change: Callable[[], None],
    ) -> None:
        self._studio = studio
        self._project = source_project
        self._store = store
        self._pool = pool
        self._get_options = get_options
        self._activity = activity
        self._on_change = on_change
        self._cursor = TaskCursor(
            studio,
            self._project,
            store,
            _CURSOR.name,
            include=FIELDS_WITHOUT_DATA,
            annotated=True,
        )
        self._poll_interval = PollInterval(POLL_INTERVAL_SECONDS, MAX_DUTY_CYCLE, max_seconds=300)
        self._file_signature: object = None
        self._rollback_count = 0
        self.choices: tuple[str, ...] = ()  # the names in the source project's template
        self.has_polled = False  # questions wait for the first poll
        self.warning: str | None = None  # about rows of the file that name no image
        self.step = pool.source_sync.add_step(
            f"source project {source_project}, reading labels", self._poll_labels
        )

    def _poll_labels(self) -> float:
        """Read all sources once, and return the seconds until the next poll."""
        # A file may name images that came while bfal was stopped.
        needs_listing = self._get_options().labels and not self._pool.is_listed
        if needs_listing or not self._pool.get_counts().images:
            return 0.2
        started = time.monotonic()
        try:
            try:
                self._read_files()
            finally:
                self._read_choices()
        finally:
            self.has_polled = True
            self._on_change()
        return self._poll_interval.get_delay(started, self._activity.poll_backoff)

    def _get_item_or_placeholder(self, task: int) -> str:
        return self._pool.get_item_for_task(task) or f"{UNREAD_TASK_PREFIX}{task}"

    def _read_choices(self) -> None:
        """Store the choices of source tasks that changed since the last poll."""
        store = self._store
        options = self._get_options()
        tag_name = NO_TAG if self._pool.regions else options.label_tag
        tag = find_class_tag(self._studio, self._project, tag_name, options.image_field)
        if not self._pool.regions:
            self.choices = tuple(tag.choices or ()) if tag else ()
            store.set_metadata(TEMPLATE_PARENTS, tag.parents if tag else {})
        signature = tag.signature if tag else None
        if store.get_metadata(_TAG_SIGNATURE) != signature:
            store.set_metadata(_CURSOR, None)
            store.set_metadata(_TAG_SIGNATURE, signature)
        if tag is None or signature is None:
            self._withdraw_entries(label.key for label in store.log.list_labels("choice"))
            self._drop_choices(store.get_annotated_tasks().keys(), kept_ids=())
            return
        last_poll = self._cursor.since
        self._store_choices(self._cursor.iter_changed_tasks(), tag)
        # The cursor finds neither a deletion nor the tasks of a restored Label Studio database.
        stored = store.get_annotated_tasks()
        annotated_count = self._studio.count_tasks(self._project, annotated=True)
        if annotated_count != len(stored) or self._rollback_count != self._pool.rollback_count:
            self._reconcile_choices(stored, tag, last_poll)
            self._rollback_count = self._pool.rollback_count
        self._cursor.commit_cursor()

    def _store_choices(self, tasks: Iterable[Json], tag: ClassTag) -> None:
        for page in batched(tasks, PAGE_SIZE):
            # An id may have been reused since the pool's last listing.
            self._pool.sync_tasks()
            for batch in batched(page, BATCH_SIZE):
                items = [self._get_item_or_placeholder(task["id"]) for task in batch]
                with self._store.transaction():
                    for task, item in zip(batch, items, strict=True):
                        name = get_consensus_label(task, tag)
                        self._store.set_choice(task["id"], item, name, task["created_at"])

    def _reconcile_choices(
        self, stored: dict[int, str | None], tag: ClassTag, last_poll: str | None
    ) -> None:
        """Make `stored`, the `created_at` of annotated tasks by id, equal to Label Studio's.

        A label is withdrawn only if its annotation was deleted, which updates the task. It stays if
        the task was deleted or replaced, or lost the annotation with no update since `last_poll`.
        """
        iter_tasks = partial(self._studio.iter_tasks, self._project)
        current_ids = {
            task["id"] for task in iter_tasks(include=(), annotated=True, page_size=5000)
        }
        dropped_ids = stored.keys() - current_ids
        edited_tasks = iter_tasks(
            include=["created_at"], ids=list(dropped_ids), updated_since=last_poll
        )
        edited_ids = {
            task["id"] for task in edited_tasks if stored[task["id"]] in (task["created_at"], None)
        }
        self._drop_choices(dropped_ids, kept_ids=dropped_ids - edited_ids)
        new_ids = list(current_ids - stored.keys())
        self._store_choices(iter_tasks(include=FIELDS_WITHOUT_DATA, ids=new_ids), tag)

    def _drop_choices(self, task_ids: Iterable[int], kept_ids: Container[int]) -> None:
        """Remove the choices of `task_ids`. Those in `kept_ids` keep their labels."""
        for batch in batched(sorted(task_ids), BATCH_SIZE):
            with self._store.transaction():
                for task_id in batch:
                    self._store.delete_choice(task_id, keep_label=task_id in kept_ids)

    def _read_files(self) -> None:
        """Reconcile the labels of the file, directories and regions, if any input has changed."""
        options = self._get_options()
        pool = self._pool
        try:
            file_version = (
                options.labels and f"{options.labels} {options.labels.stat().st_mtime_ns}"
            )
        except OSError as error:
            raise BfalError(
                f"cannot read the labels in {options.labels}: {error.strerror}"
            ) from None
        pool_version = (pool.get_counts().images, pool.is_fully_read and pool.revision)
        tags = pool.regions and fetch_region_tags(
            self._studio, self._project, options.label_tag, options.image_field
        )
        regions_version = pool.regions and (pool.regions.revision, tags, options.placeholder_labels)
        signature = (file_version, options.folder_labels, pool_version, regions_version)
        if signature == self._file_signature:
            return
        labels: dict[int, tuple[str, str]] = {}
        if options.folder_labels:
            names = get_directory_labels(pool.iter_images(), pool.photo_directory)
            labels |= {task: (name, "folder") for task, name in names.items()}
        self.warning = None
        file_parents = {}
        if options.labels:
            label_file = parse_label_file(options.labels)
            file_parents = label_file.parents
            name_index = ImageNameIndex(pool.iter_images(), pool.photo_directory)
            names = match_labels(options.labels, label_file, name_index, self._set_warning)
            labels |= {task: (name, "file") for task, name in names.items()}
        self._store.set_metadata(LABEL_FILE_PARENTS, file_parents)
        if pool.regions and tags:
            self._store.set_metadata(TEMPLATE_PARENTS, tags.parents)
            names, self.choices = read_region_labels(
                pool.regions, tags, self._store, options.placeholder_labels
            )
            labels |= {image: (name, "choice") for image, name in names.items()}
        if file_version or options.folder_labels or pool.regions:
            file_is_new = file_version != self._store.get_metadata(_FILE_VERSION)
            self._reconcile_labels(labels, file_is_new)
        else:
            self._withdraw_entries(label.key for label in self._store.log.list_labels("file"))
        self._store.set_metadata(_FILE_VERSION, file_version)
        self._file_signature = signature

    def _set_warning(self, message: str) -> None:
        logger.warning("source project %d: %s", self._project, message)
        self.warning = message

    def _reconcile_labels(self, labels: dict[int, tuple[str, str]], file_is_new: bool) -> None:
        """Make the log match `labels`, (name, source) by task id. Unchanged entries stay."""
        row_by_task = {task: row for task, _, row in self._pool.iter_images()}
        live_rows = set(row_by_task.values())
        # Of identical files with different labels, the first counts.
        name_by_row = {row_by_task.get(t): labels[t][0] for t in sorted(labels, reverse=True)}
        stale_keys = []
        labelled_tasks: set[int | None] = set()
        labelled_rows: set[int | None] = set()
        for key, task, item, name in self._store.log.list_labels("file"):
            is_unread = item.startswith(UNREAD_TASK_PREFIX)
            row = row_by_task.get(task or 0) if is_unread else self._pool.get_row_for_item(item)
            current_name, source = labels.get(task or 0, (None, None))
            if current_name == name and (row is None or (source == "file" and not file_is_new)):
                # An unchanged file still refers to its images' names from before any renumbering.
                labelled_tasks.add(task)
                labelled_rows.add(row)
            elif row is not None and name_by_row.get(row) == name and row not in labelled_rows:
                labelled_rows.add(row)
            elif is_unread or (row is not None and row in live_rows):
                stale_keys.append(key)
        self._withdraw_entries(stale_keys)
        new_entries = []
        for task in sorted(labels.keys() - labelled_tasks):
            row = row_by_task.get(task)
            if row is None or row not in labelled_rows:
                labelled_rows.add(row)
                new_entries.append(
                    (task, make_label_entry(self._get_item_or_placeholder(task), *labels[task]))
                )
        for batch in batched(new_entries, BATCH_SIZE):
            with self._store.transaction():
                for task, entry in batch:
                    self._store.log.add("file", task, entry)

    def _withdraw_entries(self, keys: Iterable[str]) -> None:
        for batch in batched(keys, BATCH_SIZE):
            self._store.log.withdraw_entries(batch)


class RegionLabels(NamedTuple):
    names: dict[int, str]  # by image id
    choices: tuple[str, ...]  # the class names that the template offers


def read_region_labels(
    regions: RegionListing, tags: RegionTags, store: Store, placeholder_labels: str | None
) -> RegionLabels:
    """Return each region's majority label, ignoring placeholders and ties.

    `placeholder_labels` is the comma-separated option, which replaces the detected placeholders.
    """
    votes = {}
    for image_id, control, human_labels in regions.iter_human_labels():
        names = (tags.read_class_name(control, labels) for labels in human_labels)
        if image_votes := list(filter(None, names)):
            votes[image_id] = image_votes
    placeholders: Iterable[str] = _update_placeholders(store, tags, votes.values())
    if placeholder_labels is not None:
        placeholders = placeholder_labels.split(",")
    ignored = GENERIC_LABELS | {name.strip().casefold() for name in placeholders}

    majorities = {}
    for image_id, image_votes in votes.items():
        counts = Counter(name for name in image_votes if name.casefold() not in ignored)
        ranked = counts.most_common(2)
        if ranked and (len(ranked) == 1 or ranked[0][1] > ranked[1][1]):
            majorities[image_id] = ranked[0][0]
    choices = tuple(
        name
        for name in tags.names
        if name.casefold() not in ignored and not name.startswith(UNNAMED_PREFIX)
    )
    return RegionLabels(majorities, choices)


def _update_placeholders(store: Store, tags: RegionTags, votes: Collection[list[str]]) -> list[str]:
    """Return and store the labels that are, or once were, the template's only choice."""
    stored = store.get_metadata(_PLACEHOLDERS)
    placeholders = set(_find_unimported_labels(store, votes) if stored is None else stored)
    if len(tags.names) == 1:
        placeholders.update(tags.names)
    if sorted(placeholders) != stored:
        store.set_metadata(_PLACEHOLDERS, sorted(placeholders))
    return sorted(placeholders)


def _find_unimported_labels(store: Store, votes: Collection[list[str]]) -> set[str]:
    """Return the labels that most regions have, but that a log with answers has never imported.

    Format 2 did not store its placeholders. Importing one now would merge all classes under it.
    """
    if not store.log.has_human_entries():
        return set()
    counts = Counter(name for image_votes in votes for name in set(image_votes))
    imported = {label.name for label in store.log.list_labels("file")}
    return {name for name, count in counts.items() if 2 * count > len(votes)} - imported
