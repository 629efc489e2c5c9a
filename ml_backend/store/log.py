"""Store the event log: every answer, label, edit and model entry, in the learner's order.

An entry is the JSON of `bfal_core.log.to_json`, with items in place of rows. Any thread may add or
withdraw a human entry. Only the learner thread sets or clears positions, so the *applied* entries,
which have a position, are always exactly the learner's log.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ml_backend.errors import BfalError
from ml_backend.json_objects import Json
from ml_backend.sqlite import MAX_INTEGER, Database

Origin = Literal["annotation", "choice", "file", "edit"]

# An image that has not been read has no item yet, so its label names its source task.
UNREAD_TASK_PREFIX = "unread:"
_IS_PENDING_ENTRY = "position IS NULL AND NOT withdrawn"
_IS_PENDING_WITHDRAWAL = "position IS NOT NULL AND withdrawn"


class LogChange(NamedTuple):
    """A change of the learner's log. `entry` is None if the learner has dropped `key`."""

    key: str
    entry: Json | None
    tasks: Sequence[int] = ()  # source tasks that showed the entry's items


class StoredLabel(NamedTuple):
    key: str
    task: int | None  # the source task, or None once that was deleted
    item: str
    name: str


def make_answer_entry(
    query: str,
    sample: str,
    same: bool | None,
    annotator: int | None,
    format: str = "pair",
    *,
    is_skipped: bool = False,
) -> Json:
    """Return the serialized `Answer` about the items `query` and `sample`."""
    by = None if annotator is None else str(annotator)
    entry: Json = {"kind": "answer", "query": query, "sample": sample, "same": same, "by": by}
    if format != "pair":
        entry["format"] = format
    if is_skipped:
        entry["skipped"] = True
    return entry


def make_label_entry(item: str, name: str, source: str) -> Json:
    """Return the serialized `Label` that gives `item` the class `name`."""
    return {"kind": "label", "row": item, "name": name, "by": source}


def get_serial_number(key: str) -> int:
    """Return the number in a human entry's key, which increases in the order of storing."""
    return int(key.rpartition(":")[2])


class LogStore:
    """The table `log`. An `owner` is the annotation, source task or edit that made an entry."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self.version = 0  # increased by every added or withdrawn human entry

    def add(self, origin: Origin, owner: int | None, entry: Json) -> str:
        """Append a pending entry, and return its key."""
        select = "SELECT seq FROM sqlite_sequence WHERE name = 'log'"
        insert = "INSERT INTO log (id, key, origin, owner, entry) VALUES (?, ?, ?, ?, ?)"
        with self._db.transaction():
            serial = (self._db.fetch_value(select) or 0) + 1
            key = f"{origin}:{serial}"
            self._db.execute(insert, serial, key, origin, owner, _encode_json(entry))
            self.version += 1
        return key

    def replace_entries(self, origin: Origin, owner: int, entries: Sequence[Json]) -> None:
        """Make `entries` the only ones of `owner`. Unchanged entries keep their positions."""
        select = "SELECT key, entry FROM log WHERE origin = ? AND owner = ? AND NOT withdrawn"
        with self._db.transaction():
            rows = self._db.execute(select, origin, owner)
            unmatched = {key: json.loads(text) for key, text in rows}
            for entry in entries:
                # A subset test, since the learner adds fields to the entries that it applies.
                keys = (key for key, stored in unmatched.items() if entry.items() <= stored.items())
                if unmatched.pop(next(keys, None), None) is None:
                    self.add(origin, owner, entry)
            self.withdraw_entries(unmatched)

    def withdraw_entries(self, keys: Iterable[str]) -> None:
        with self._db.transaction():
            for key in keys:
                self._db.execute("UPDATE log SET withdrawn = 1 WHERE key = ?", key)
                self.version += 1

    def clear_owner(self, origin: Origin, owner: int) -> None:
        """Detach the entries of `owner`, which stay in force, so that its id can be reused."""
        update = "UPDATE log SET owner = NULL WHERE origin = ? AND owner = ?"
        self._db.execute(update, origin, owner)

    def list_labels(self, origin: Origin, task: int | None = None) -> list[StoredLabel]:
        """Return the labels in force from `origin`: all, or those of the source task `task`."""
        select = "SELECT key, owner, entry FROM log WHERE origin = ? AND NOT withdrawn"
        if task is None:
            rows: Iterable[Sequence[Any]] = self._db.iter_rows(select, origin)
        else:
            rows = self._db.execute(f"{select} AND owner = ?", origin, task)
        entries = ((key, owner, json.loads(text)) for key, owner, text in rows)
        return [
            StoredLabel(key, owner, entry["row"], entry["name"]) for key, owner, entry in entries
        ]

    def has_human_entries(self) -> bool:
        return bool(self._db.fetch_value("SELECT 1 FROM log WHERE origin != 'model' LIMIT 1"))

    # For the learner thread.

    def has_applied_entries(self) -> bool:
        return bool(self._db.fetch_value("SELECT 1 FROM log WHERE position IS NOT NULL LIMIT 1"))

    def iter_applied_entries(self) -> Iterator[tuple[str, Json]]:
        """Yield the keys and entries of the learner's log as last saved, in order."""
        select = "SELECT key, entry FROM log WHERE position IS NOT NULL ORDER BY position"
        return ((key, json.loads(text)) for key, text in self._db.iter_rows(select))

    def list_pending_entries(self, after_serial: int = 0) -> list[tuple[str, Json]]:
        """Return the keys and entries that the learner has not applied yet, oldest first."""
        select = f"SELECT key, entry FROM log WHERE {_IS_PENDING_ENTRY} AND id > ? ORDER BY id"
        return [(key, json.loads(text)) for key, text in self._db.execute(select, after_serial)]

    def list_pending_withdrawals(self) -> list[str]:
        """Return the withdrawn keys that the learner still has."""
        select = f"SELECT key FROM log WHERE {_IS_PENDING_WITHDRAWAL} ORDER BY id"
        return self._db.fetch_column(select)

    def count_changes(self, after_serial: int) -> tuple[int, int]:
        """Return the numbers of pending entries and of pending withdrawals."""
        select = f"""SELECT
            (SELECT count(*) FROM log WHERE {_IS_PENDING_ENTRY} AND id > ?),
            (SELECT count(*) FROM log WHERE {_IS_PENDING_WITHDRAWAL})"""
        entry_count, withdrawal_count = self._db.execute(select, after_serial)[0]
        return entry_count, withdrawal_count

    def get_last_edit_serial(self) -> int:
        """Return the serial number of the latest edit's entry, or 0."""
        return int(self._db.fetch_value("SELECT max(id) FROM log WHERE origin = 'edit'") or 0)

    def get_source_tasks(self, key: str) -> list[int]:
        """Return the source tasks that showed an entry's items when it was saved."""
        text = self._db.fetch_value("SELECT tasks FROM log WHERE key = ?", key)
        return list(json.loads(text or "[]"))

    def save_changes(self, changes: Iterable[LogChange]) -> None:
        """Mirror the learner's log: move each key to the end with its entry, or remove it."""
        select = "SELECT coalesce(max(position), 0) FROM log WHERE position IS NOT NULL"
        upsert = """
            INSERT INTO log (key, origin, entry, position, tasks) VALUES (?1, 'model', ?2, ?3, ?4)
            ON CONFLICT (key) DO UPDATE SET entry = ?2, position = ?3, tasks = ?4"""
        with self._db.transaction():
            next_position = self._db.fetch_value(select) + 1
            for position, (key, entry, tasks) in enumerate(changes, next_position):
                if entry is None:
                    self._remove_entry(key)
                else:
                    self._db.execute(
                        upsert, key, _encode_json(entry), position, _encode_json(tasks)
                    )

    def _remove_entry(self, key: str) -> None:
        """Delete an entry. That of an undone edit is only unpositioned, since History shows it."""
        self._db.execute("DELETE FROM log WHERE key = ? AND origin != 'edit'", key)
        self._db.execute("UPDATE log SET position = NULL, withdrawn = 1 WHERE key = ?", key)


def _encode_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


class UnknownEditError(BfalError):
    """No edit has the given id."""


class Edit(NamedTuple):
    id: int
    action: str
    summary: str
    at: float  # Unix time
    undone: bool
    relabelled: int = 0  # the other images that it relabelled; once undone, all that the undo did


class EditTable:
    """Stores edits, and adds or withdraws their log entries in the same transaction."""

    def __init__(self, database: Database, log: LogStore) -> None:
        self._database = database
        self._log = log

    def get_revision(self) -> int:
        """Return a counter that every edit and every undo increments."""
        return int(self._database.fetch_value("SELECT coalesce(max(revision), 0) FROM edits"))

    def add(self, action: str, summary: str, *entries: Json) -> Edit:
        """Store a new edit, with its log `entries`."""
        with self._database.transaction():
            insert = "INSERT INTO edits (action, summary, at, revision) VALUES (?, ?, ?, ?)"
            self._database.execute(insert, action, summary, time.time(), self.get_revision() + 1)
            edit = self.get(self._database.fetch_value("SELECT last_insert_rowid()"))
            for entry in entries:
                self._log.add("edit", edit.id, entry)
        return edit

    def set_summary(self, edit_id: int, summary: str) -> None:
        """Replace the text that the history shows for an edit."""
        self._database.execute("UPDATE edits SET summary = ? WHERE id = ?", summary, edit_id)

    def set_relabelled(
        self, edit_id: int, summary: str, previous_labels: Mapping[str, int]
    ) -> Edit:
        """Record the former class id of each item that an edit relabelled, and a new summary."""
        update = "UPDATE edits SET summary = ?, relabelled = ?, previous_labels = ? WHERE id = ?"
        labels_json = json.dumps(previous_labels)
        self._database.execute(update, summary, len(previous_labels), labels_json, edit_id)
        return self.get(edit_id)

    def set_undo_count(self, edit_id: int, relabelled_count: int) -> Edit:
        """Record the number of images that undoing an edit relabelled."""
        update = "UPDATE edits SET relabelled = ? WHERE id = ?"
        self._database.execute(update, relabelled_count, edit_id)
        return self.get(edit_id)

    def get_previous_labels(self, edit_id: int) -> dict[str, int]:
        """Return the former class id of each item that an edit relabelled."""
        query = "SELECT previous_labels FROM edits WHERE id = ?"
        return dict(json.loads(self._database.fetch_value(query, edit_id) or "{}"))

    def undo_edits(self, edit_ids: Iterable[int]) -> None:
        """Mark edits as undone and withdraw their log entries. This is idempotent."""
        with self._database.transaction():
            update = """UPDATE edits SET undone = 1, relabelled = 0, revision = ?
                WHERE id = ? AND NOT undone"""
            for edit_id in edit_ids:
                self._database.execute(update, self.get_revision() + 1, edit_id)
                self._log.replace_entries("edit", edit_id, [])

    def get(self, edit_id: int) -> Edit:
        """Return the edit with this id, or raise UnknownEditError."""
        is_valid_id = 0 < edit_id <= MAX_INTEGER
        edits = self._select_edits("WHERE id = ?", edit_id) if is_valid_id else []
        if not edits:
            raise UnknownEditError(f"there is no edit {edit_id}")
        return edits[0]

    def list_latest(self, count: int = 100, skip: int = 0) -> list[Edit]:
        """Return `count` edits, newest first and undone ones included, after the first `skip`."""
        return self._select_edits("ORDER BY id DESC LIMIT ? OFFSET ?", count, skip)

    def list_active(self, action: str) -> list[Edit]:
        """Return the edits of one action that are not undone, oldest first."""
        return self._select_edits("WHERE action = ? AND NOT undone ORDER BY id", action)

    def list_changed_since(self, revision: int) -> list[Edit]:
        """Return the edits that were made or undone after `revision`, in that order."""
        revision = min(max(revision, 0), MAX_INTEGER)
        return self._select_edits("WHERE revision > ? ORDER BY revision", revision)

    def get_entries(self, edit_id: int) -> dict[str, Json]:
        """Return an edit's log entries by key, oldest first, even if it is undone."""
        query = "SELECT key, entry FROM log WHERE origin = 'edit' AND owner = ? ORDER BY id"
        return {key: json.loads(text) for key, text in self._database.execute(query, edit_id)}

    def find_by_key(self, key: object) -> Edit | None:
        """Return the edit that owns the log entry `key`, or None."""
        clause = "WHERE id = (SELECT owner FROM log WHERE key = ? AND origin = 'edit')"
        return next(iter(self._select_edits(clause, str(key))), None)

    def _select_edits(self, clause: str, *values: object) -> list[Edit]:
        query = f"SELECT {', '.join(Edit._fields)} FROM edits {clause}"
        edits = map(Edit._make, self._database.execute(query, *values))
        return [edit._replace(undone=bool(edit.undone)) for edit in edits]
