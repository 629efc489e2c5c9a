"""Keep a learner consistent with the pool and the stored log, and store the entries it adds."""

import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from bfal_core import Answer, Entry, Label, Learner, Question, log
from bfal_core.arrays import Float32Array
from bfal_core.questions.question import Kind, Page
from bfal_core.view import REMOVED_ROWS_KEY
from ml_backend.embedding.encoder import Features
from ml_backend.errors import DiskFullError
from ml_backend.json_objects import Json
from ml_backend.pool import Pool
from ml_backend.pool.metadata_table import MetadataTable
from ml_backend.pool.start_model import load_start_model
from ml_backend.project.inherited_rows import (
    START_MODEL_PARENTS,
    build_inherited_entries,
    list_inherited_items,
)
from ml_backend.settings import Options
from ml_backend.store import MetadataKey, Store
from ml_backend.store.log import UNREAD_TASK_PREFIX, LogChange, get_serial_number
from ml_backend.store.store import HAS_ITEM_ALIASES
from ml_backend.studio.pairs import Tile

# The learner's rows and lost items when the log was last saved.
SAVED_ROW_COUNT = MetadataKey[int]("rows", 0)
LOST_ITEMS = MetadataKey[Sequence[str]]("lost items", ())
LEARNER_OPTIONS = ("seed", "strategy", "index", "new_classes", "costs", "answer_cost")
# Entries of these kinds stay valid without some of their items. All others need every item.
_PARTIAL_KINDS = ("metric",)


class RowMap:
    """Translates between the log's items and the learner's rows, the first `count` of the pool.

    A *lost* item has entries but no features, since both its file and its cached features were
    deleted. It gets a placeholder row after the pool's, so that its answers still link others.
    """

    def __init__(self, pool: Pool, count: int) -> None:
        self._pool = pool
        self.count = count
        self.lost_rows: dict[str, int] = {}
        self._row_by_item: dict[str, int] = {}
        self._source_by_row: dict[int, tuple[str, int | None]] = {}

    def get_row(self, item: str) -> int | None:
        """Return the learner's row for `item`, or None if it has none yet."""
        if item in self._row_by_item:
            return self._row_by_item[item]
        if item.startswith(UNREAD_TASK_PREFIX):
            row = self._pool.get_row_for_task(int(item.removeprefix(UNREAD_TASK_PREFIX)))
            return row if row is not None and row < self.count else None
        row = self._pool.get_row_for_item(item)
        if row is None or row >= self.count:
            return None
        self._row_by_item[item] = row
        return row

    def get_item(self, row: int) -> str:
        return self._get_source(row)[0]

    def get_canonical_item(self, item: str) -> str:
        """Return the pool's own name for `item`, which may be an alias."""
        row = self.get_row(item)
        return item if row is None else self.get_item(row)

    def decode_entry(self, stored: Json, *, add_placeholders: bool = False) -> Entry | None:
        """Return a stored entry with rows in place of items.

        Returns None if the entry needs an item that has no row, or compares an item with itself.
        With `add_placeholders`, an item without a row is treated as lost instead.
        """
        can_add = add_placeholders and stored["kind"] not in _PARTIAL_KINDS
        entry = log.from_json(stored, self.get_or_add_row if can_add else self.get_row)
        return None if isinstance(entry, Answer) and entry.query == entry.sample else entry

    def encode_entry(self, key: str, entry: Entry | None) -> LogChange:
        """Return the change that stores `entry` under `key`, or removes `key` for None."""
        if entry is None:
            return LogChange(key, None)
        stored = log.to_json(entry, self.get_item)
        rows = () if stored["kind"] in _PARTIAL_KINDS else log.get_referenced_rows(entry)
        task_ids = (self._get_source(row)[1] for row in rows)
        return LogChange(key, stored, list(filter(None, task_ids)))

    def find_missing_items(self, stored: Json) -> set[str]:
        """Return the items that a stored entry needs and that have no row."""
        items: dict[str, int] = {}
        if stored["kind"] not in _PARTIAL_KINDS:
            log.from_json(stored, lambda item: items.setdefault(item, 0))
        return {item for item in items if self.get_row(item) is None}

    def _get_source(self, row: int) -> tuple[str, int | None]:
        """Return the item of `row`, and a source task that showed it."""
        if row not in self._source_by_row:
            stored = self._pool.get_stored_item(row)
            self._source_by_row[row] = stored.item, stored.task_id
        return self._source_by_row[row]

    def get_or_add_row(self, item: str) -> int:
        """Return the row of `item`, which is treated as lost if it has none."""
        row = self.get_row(item)
        if row is None:
            row = self.count + len(self.lost_rows)
            self._row_by_item[item] = self.lost_rows[item] = row
            self._source_by_row[row] = item, None
        return row


class LearnerSession:
    """A learner built by replaying the log. Only the learner thread may use it.

    Attributes:
        inherited: the rows and the features of the exemplars of `start_from`, or None.
        version: increases whenever the labels may have changed.
        last_serial: the serial number of the last pending entry that was read.
        refit_seconds: the duration of the latest build or `add_new_rows`.
        save_error: why the learner's latest entries are not stored yet, or None.
    """

    def __init__(self, store: Store, pool: Pool, options: Options) -> None:
        started_at = time.monotonic()
        self._store = store
        self._pool = pool
        self._learner_arguments = _get_learner_arguments(options)
        self._pool_identity = pool.identity
        self.version = 0
        self.last_serial = 0
        self.save_error: DiskFullError | None = None
        self._unsaved_changes: dict[Hashable, Entry | None] = {}
        self._saved_row_count = 0
        self._has_blocked_entries = False  # An answer or an edit needs an item that has no row.
        self._pool_state: object = None
        self._same_class_inputs: object = None

        features, feature_blocks = pool.get_features_and_blocks()
        self.rows = RowMap(pool, len(features))
        applied = self._decode_entries(store.log.iter_applied_entries(), add_placeholders=True)
        pending = self._decode_entries(
            store.log.list_pending_entries(), add_placeholders=pool.is_fully_read
        )
        self.inherited: tuple[list[int], Float32Array] | None = None
        inherited = self._inherit_rows(options.start_from, features, is_new_log=not applied)
        # A new project's initial clustering should use its existing labels and answers.
        entries = applied | inherited if applied else inherited | pending
        self._removed_rows = self._find_removed_rows()
        self.learner = Learner(
            features,
            log=entries,
            journal=self._record_change,
            removed=self._removed_rows,
            removed_features=self._build_lost_features(features),
            feature_blocks=feature_blocks,
            **self._learner_arguments,
        )
        if inherited:
            self.learner.propose([])  # opens a class for each cluster that the model lacks
        self._record_replay_changes({} if store.get_metadata(HAS_ITEM_ALIASES) else applied)
        self.apply_log_changes()
        self.refit_seconds = time.monotonic() - started_at

    def is_current(self, options: Options) -> bool:
        """Return False if `options` or a change of the pool require a new session."""
        if self._learner_arguments != _get_learner_arguments(options):
            return False
        if self._pool_identity != self._pool.identity:
            return False
        # An item without a row in the complete pool is lost, and needs a placeholder row.
        has_all_rows = self._pool.is_fully_read and self._pool.row_count == self.rows.count
        return not (self._has_blocked_entries and has_all_rows)

    def apply_log_changes(self) -> None:
        """Apply new and withdrawn entries and the pool's removals, and save the result."""
        pool_state = (self.rows.count, self._pool.is_fully_read and self._pool.revision)
        if pool_state != self._pool_state:
            # Entries that were blocked may have rows now.
            self._pool_state = pool_state
            self.last_serial = 0
            self._has_blocked_entries = False
        with self._store.transaction():
            withdrawn_keys = self._store.log.list_pending_withdrawals()
            pending = self._store.log.list_pending_entries(self.last_serial)
        if pending:
            self.last_serial = get_serial_number(pending[-1][0])
        # After a failed save, the stored log still lists changes that have been applied.
        unsaved = self._unsaved_changes
        withdrawn_keys = [key for key in withdrawn_keys if unsaved.get(key, True) is not None]
        pending = [(key, entry) for key, entry in pending if key not in unsaved]

        entries = self._decode_entries(pending)
        self._request_missing_items([entry for key, entry in pending if key not in entries])
        if withdrawn_keys or entries:
            withdrawals: dict[Hashable, Entry | None] = dict.fromkeys(withdrawn_keys)
            self.learner.apply(withdrawals | self._resolve_label_classes(entries))
            self._unsaved_changes |= withdrawals
            self.version += 1
        removed_rows = self._find_removed_rows()
        if removed_rows != self._removed_rows:
            self.learner.restore(sorted(self._removed_rows - removed_rows))
            self.learner.remove(sorted(removed_rows - self._removed_rows))
            self._removed_rows = removed_rows
            self.version += 1
        self._save_changes()

    def add_new_rows(self) -> None:
        """Add the newly embedded rows to the learner, which must have no placeholder rows."""
        started_at = time.monotonic()
        features = self._pool.get_features(self.rows.count)
        if self._pool_identity != self._pool.identity:
            return  # The features have been replaced, so the next round builds a new session.
        self.learner.add(features)
        self.rows.count += len(features)
        self.version += 1
        self.apply_log_changes()
        self.refit_seconds = time.monotonic() - started_at

    def set_same_class(self, table: MetadataTable | None, column: str | None) -> None:
        """Group the learner's rows by their value in `column` of `table`, if it has one."""
        inputs = None
        if table and column and column in table.columns:
            inputs = (table, column, len(self.learner))
        if inputs != self._same_class_inputs:
            self._same_class_inputs = inputs
            values = inputs[0].get_row_values(inputs[1], self.rows.count) if inputs else []
            self.learner.set_same_class(values + [""] * (len(self.learner) - len(values)))
            self.version += 1

    def can_show(self, item: str) -> bool:
        """Return whether `item` is in the pool and is not junk."""
        row = self.rows.get_row(item)
        return row is not None and row not in self._removed_rows and row not in self.learner.junk

    def to_learner_question(self, question: Tile) -> Question | None:
        """Return `question` in terms of rows, or None unless it has two different rows."""
        query = self.rows.get_row(question.query_item)
        sample = self.rows.get_row(question.sample_item)
        if query is None or sample is None or query == sample:
            return None
        kind = question.kind if question.kind in ("classes", "recheck") else "image"
        return Question(query, sample, cast("Kind", kind))

    def set_open_questions(self, questions: Iterable[Tile]) -> None:
        """Reserve `questions` in the learner, and give up all its other open questions."""
        converted = filter(None, map(self.to_learner_question, questions))
        unreserved = {question.pair: question for question in converted}
        for question in self.learner.open_questions:
            if unreserved.pop(question.pair, None) is None:
                self.learner.give_up(question)
        # A question that was answered after `questions` were listed stays closed.
        for question in filter(self.learner.worth_asking, unreserved.values()):
            self.learner.reserve(question)

    def truncate_page(self, page: Page, count: int) -> Page:
        """Return the first `count` questions of `page` as a page, and give up the rest."""
        for question in page.questions[count:]:
            self.learner.give_up(question)
        questions = page.questions[:count]
        return Page(page.kind if len(questions) > 1 else "pair", questions)

    def _inherit_rows(
        self, directory: Path | None, features: Features, is_new_log: bool
    ) -> dict[Hashable, Entry]:
        """Give rows to the exemplars of a start model. Return their entries if the log has none."""
        model = load_start_model(directory) if directory else None
        exemplars = model.convert_features(self._pool.model, features) if model else None
        if model is None or exemplars is None:
            return {}
        items = list_inherited_items(model)
        is_logged = not self.rows.lost_rows.keys().isdisjoint(items)
        rows = list(map(self.rows.get_or_add_row, items))
        self.inherited = rows, exemplars
        if is_logged:
            return {}
        parents = {class_.name: class_.parent for class_ in model.manifest.classes if class_.parent}
        self._store.set_metadata(START_MODEL_PARENTS, parents)
        return build_inherited_entries(model, rows, keep_ids=is_new_log)

    def _build_lost_features(self, features: Features) -> Features | None:
        """Return the rows that follow the pool's `features`: exemplars, and zeros for the rest."""
        if not self.rows.lost_rows:
            return None
        lost_features = np.zeros((len(self.rows.lost_rows), features.shape[1]), features.dtype)
        if self.inherited:
            rows, exemplars = self.inherited
            lost_features[np.array(rows) - self.rows.count] = exemplars
        return lost_features

    def _decode_entries(
        self, stored: Iterable[tuple[str, Json]], *, add_placeholders: bool = False
    ) -> dict[Hashable, Entry]:
        """Return the entries whose items have rows, by key."""
        entries: dict[Hashable, Entry] = {}
        for key, values in stored:
            # A new label links no other items, so it can wait for its image indefinitely.
            is_new_label = values["kind"] == "label" and values.get("class_id") is None
            can_add = add_placeholders and not is_new_label
            if entry := self.rows.decode_entry(values, add_placeholders=can_add):
                entries[key] = entry
        return entries

    def _request_missing_items(self, blocked: Sequence[Json]) -> None:
        """Prioritize the images that blocked labels need, and flag other blocked entries."""
        task_ids = []
        for entry in blocked:
            if entry["kind"] != "label":
                self._has_blocked_entries |= bool(self.rows.find_missing_items(entry))
            elif entry["row"].startswith(UNREAD_TASK_PREFIX):
                task_ids.append(int(entry["row"].removeprefix(UNREAD_TASK_PREFIX)))
        if task_ids:
            self._pool.prioritize_tasks(task_ids)

    def _resolve_label_classes(self, entries: dict[Hashable, Entry]) -> dict[Hashable, Entry]:
        """Return `entries` with a class id on each label whose name may have changed meaning.

        A name normally means the class that has it now. A label that was stored before the last
        edit, or repeats one after a re-import, means the class that had the name at that time.
        """
        labels = {key: entry for key, entry in entries.items() if isinstance(entry, Label)}
        last_edit_serial = self._store.log.get_last_edit_serial() if labels else 0
        if not last_edit_serial:
            return entries
        class_id_by_name: dict[str, int | None] = {}
        label_by_row: dict[int, Label] = {}
        for entry in self.learner.log.values():
            if isinstance(entry, Label):
                class_id_by_name.setdefault(entry.name, entry.class_id)
                label_by_row[entry.row] = entry
        resolved = dict(entries)
        for key, label in labels.items():
            earlier = label_by_row.get(label.row)
            if earlier == label and label.by != "picker":
                resolved[key] = replace(label, class_id=earlier.class_id)
            elif get_serial_number(str(key)) < last_edit_serial:
                resolved[key] = replace(label, class_id=class_id_by_name.get(label.name))
        return resolved

    def _record_change(self, key: Hashable, entry: Entry | None) -> None:
        """Move `key` to the end of the unsaved changes, as the learner has in its log."""
        self._unsaved_changes.pop(key, None)
        self._unsaved_changes[key] = entry

    def _record_replay_changes(self, stored: dict[Hashable, Entry]) -> None:
        """Mark the replayed log as unsaved from its first difference to `stored` onwards."""
        replayed = dict(self.learner.log)
        replayed.pop(REMOVED_ROWS_KEY, None)
        self._unsaved_changes = dict.fromkeys(stored.keys() - replayed.keys())
        stored_items = iter(stored.items())
        has_diverged = False
        for key, entry in replayed.items():
            stored_key, stored_entry = next(stored_items, (None, entry))
            # `vars` includes the fields that the learner completes, which `==` ignores.
            has_diverged = has_diverged or key != stored_key or vars(stored_entry) != vars(entry)
            if has_diverged:
                self._unsaved_changes[key] = entry

    def _save_changes(self) -> None:
        """Store the unsaved changes. On a full disk, keep them for the next call."""
        if not self._unsaved_changes and self._saved_row_count == self.rows.count:
            return
        store = self._store
        changes = [
            self.rows.encode_entry(str(key), entry) for key, entry in self._unsaved_changes.items()
        ]
        try:
            with store.transaction():
                store.log.save_changes(changes)
                store.set_metadata(SAVED_ROW_COUNT, self.rows.count)
                store.set_metadata(LOST_ITEMS, sorted(self.rows.lost_rows))
                if store.get_metadata(HAS_ITEM_ALIASES):
                    store.resolve_item_aliases(self.rows.get_canonical_item)
        except DiskFullError as error:
            self.save_error = error
        else:
            self._unsaved_changes = {}
            self._saved_row_count = self.rows.count
            self.save_error = None

    def _find_removed_rows(self) -> set[int]:
        """Return the learner's rows that no source task shows, placeholders included."""
        removed_rows = {int(row) for row in self._pool.get_removed_rows() if row < self.rows.count}
        return removed_rows.union(self.rows.lost_rows.values())


def _get_learner_arguments(options: Options) -> dict[str, Any]:
    arguments = {name: getattr(options, name) for name in LEARNER_OPTIONS}
    return arguments | {"options": options.build_strategy_options()}
