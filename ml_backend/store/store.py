"""One pair project's database, with its small stored values: typed metadata, and the options."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.sqlite import Database
from ml_backend.store.audits import AuditTable
from ml_backend.store.log import (
    UNREAD_TASK_PREFIX,
    EditTable,
    LogChange,
    LogStore,
    make_label_entry,
)
from ml_backend.store.migrations import MIGRATIONS
from ml_backend.store.pairs import PairStore

# The two copies of a project's options in Label Studio: the ML backend's extra parameters, and the
# last line of the project's description.
OptionsSource = Literal["model", "record"]


@dataclass(frozen=True)
class MetadataKey[T]:
    """The stored name of a JSON value of type T, and the value while none is stored.

    Each key is declared once, in the module that writes it.
    """

    name: str
    default: T


# Identifies the pair project, since another Label Studio may have a project with the same id.
PROJECT_CREATED_AT = MetadataKey[str | None]("created at", None)
# The fractions and ranks of the latest train, validation and test split.
SPLITS = MetadataKey[Json | None]("splits", None)
_PARAMS = MetadataKey[Json | None]("params", None)


class MetadataTable:
    """JSON values by key."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get[T](self, key: MetadataKey[T]) -> T:
        """Return the stored value, or a copy of the key's default."""
        text = self._database.fetch_value("SELECT value FROM meta WHERE key = ?", key.name)
        return cast("T", json.loads(json.dumps(key.default) if text in (None, "null") else text))

    def set[T](self, key: MetadataKey[T], value: T) -> None:
        """Store `value`. An unchanged value causes no write, so it succeeds on a full disk."""
        if self.get(key) != value:
            self._database.execute("REPLACE INTO meta VALUES (?, ?)", key.name, json.dumps(value))


class OptionsTable:
    """The authority on a project's options, in the form that `parse_extra_params` reads.

    Label Studio's copies are inputs: one takes effect when it differs from its last seen value.
    """

    def __init__(self, database: Database, metadata: MetadataTable, log: LogStore) -> None:
        self._database = database
        self._metadata = metadata
        self._log = log

    def get_params(self) -> Json | None:
        """Return the options in effect, or None if none were ever saved."""
        return self._metadata.get(_PARAMS)

    def require_params(self) -> Json:
        """Return the options in effect, which every open project has."""
        if (params := self.get_params()) is None:
            raise BfalError("its options are unknown: run `bfal connect` again")
        return params

    def get_source_project(self) -> int:
        """Return the id of the source project."""
        return int(self.require_params()["source_project"])

    def check_same_items(self, params: Json) -> bool:
        """Return whether `params` select the same items as the saved options.

        Raises:
            BfalError: They do not, and the log has answers, labels or edits.
        """
        saved = self.get_params() or params
        source_project = saved["source_project"]
        is_same_source = source_project == params["source_project"]
        has_regions = bool(saved.get("regions"))
        if is_same_source and has_regions == bool(params.get("regions")):
            return True
        if not self._log.has_human_entries():
            return False
        if not is_same_source:
            raise BfalError(
                f"this project's answers are about source project {source_project}: "
                f"make a new pair project for source project {params['source_project']}"
            )
        raise BfalError(
            f"this project's answers are about {'regions' if has_regions else 'whole images'}: to "
            "change `regions`, use a new pair project, or another --data-dir for `bfal up`"
        )

    def save(self, params: Json, *, check_items: bool = True) -> None:
        """Put `params` into effect. With `check_items`, other items drop the model's entries."""
        with self._database.transaction():
            if check_items and not self.check_same_items(params):
                keys = [key for key, _ in self._log.iter_applied_entries()]
                self._log.save_changes([LogChange(key, None) for key in keys])
            self._metadata.set(_PARAMS, params)

    def get_last_seen(self, source: OptionsSource) -> Json | None:
        """Return the options that a copy in Label Studio held when it was last read or written."""
        return self._metadata.get(_get_last_seen_key(source))

    def set_last_seen(self, source: OptionsSource, params: Json) -> None:
        """Record the options that a copy in Label Studio holds now."""
        self._metadata.set(_get_last_seen_key(source), params)


def _get_last_seen_key(source: OptionsSource) -> MetadataKey[Json | None]:
    return MetadataKey(f"heard from the {source}", None)


# Set while stored item names may be aliases, such as `task:17`, of the pool's own names.
HAS_ITEM_ALIASES = MetadataKey("names images by task", False)


class Store:
    """The tables of the database at `path`, which is created or migrated. Thread-safe."""

    def __init__(self, path: Path) -> None:
        try:
            self._database = Database(path, MIGRATIONS)
        except sqlite3.DatabaseError as error:
            raise BfalError(
                f"cannot read {path} ({error}): restore a backup, "
                "or delete its directory to rebuild the answers from Label Studio"
            ) from None
        metadata = MetadataTable(self._database)
        self.get_metadata = metadata.get
        self.set_metadata = metadata.set
        self.transaction = self._database.transaction
        self.close = self._database.close
        self.log = LogStore(self._database)
        self.pairs = PairStore(self._database)
        self.edits = EditTable(self._database, self.log)
        self.audits = AuditTable(self._database)
        self.options = OptionsTable(self._database, metadata, self.log)

    def resolve_item_aliases(self, resolve: Callable[[str], str]) -> None:
        """Replace each item name in tasks and audits by `resolve(name)`, and clear the flag."""
        with self.transaction():
            self.pairs.rename_items(resolve)
            self.audits.rename_items(resolve)
            self.set_metadata(HAS_ITEM_ALIASES, False)

    def get_class_count_history(self) -> list[tuple[int, int, float]]:
        """Return (answer count, class count, Unix time) for each change of the class count."""
        return self._database.execute("SELECT answers, classes, at FROM history ORDER BY answers")

    def record_class_count(self, class_count: int) -> None:
        """Append `class_count` to the history, unless it equals the latest value."""
        with self.transaction():
            query = "SELECT classes FROM history ORDER BY answers DESC LIMIT 1"
            if class_count == self._database.fetch_value(query):
                return
            answer_count = self.pairs.count_answers()
            # Withdrawn answers lower the count, which invalidates the later points.
            self._database.execute("DELETE FROM history WHERE answers >= ?", answer_count)
            insert = "INSERT INTO history VALUES (?, ?, ?)"
            self._database.execute(insert, answer_count, class_count, time.time())

    def add_fingerprints(self, fingerprints: Iterable[tuple[str, str]]) -> None:
        """Store (file digest, fingerprint) pairs: see `project/fingerprint_sync.py`."""
        self._database.execute_many("REPLACE INTO fingerprints VALUES (?, ?)", fingerprints)

    def iter_fingerprints(self) -> Iterator[tuple[str, str]]:
        return self._database.iter_rows("SELECT digest, fingerprint FROM fingerprints")

    def get_annotated_tasks(self) -> dict[int, str | None]:
        """Return the `created_at` (None if unknown) of each source task that has an annotation."""
        return dict(self._database.iter_rows("SELECT id, created_at FROM annotated_images"))

    def set_choice(
        self, task: int, item: str, name: str | None, created_at: str | None = None
    ) -> None:
        """Record the label `name`, or None, that the annotations of a source task give `item`.

        If the task's `created_at` has changed, its id was reused, and the former label stays.
        """
        with self.transaction():
            query = "SELECT 1 FROM annotated_images WHERE id = ? AND created_at != ?"
            if self._database.fetch_value(query, task, created_at):
                self.delete_choice(task, keep_label=True)
            self._database.execute("REPLACE INTO annotated_images VALUES (?, ?)", task, created_at)
            # An unchanged choice stays with its item, even if the task's file has been replaced.
            stored_names = [label.name for label in self.log.list_labels("choice", task)]
            if name is None or stored_names != [name]:
                entries = [make_label_entry(item, name, "choice")] if name else []
                self.log.replace_entries("choice", task, entries)

    def delete_choice(self, task: int, *, keep_label: bool) -> None:
        """Forget a source task's annotations, and withdraw their label unless `keep_label`."""
        with self.transaction():
            self._database.execute("DELETE FROM annotated_images WHERE id = ?", task)
            labels = self.log.list_labels("choice", task)
            # A label that names only its task would go to the next image with that id.
            if keep_label and not any(
                label.item.startswith(UNREAD_TASK_PREFIX) for label in labels
            ):
                self.log.clear_owner("choice", task)
            self.log.replace_entries("choice", task, [])
