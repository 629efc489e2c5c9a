"""Make, list and undo an admin's edits. Each is decided on the learner thread."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bfal_core import Entry, Learner, edits, log
from ml_backend.json_objects import Json
from ml_backend.project.learner_thread import LearnerThread
from ml_backend.project.recording import restore_annotations
from ml_backend.project.session import LearnerSession
from ml_backend.project.snapshot import ClassAssignment, build_assignment
from ml_backend.store import Edit, Store

SET_ASIDE = "set aside"


class EditSubject(NamedTuple):
    """The items and class ids in an edit. The class that it renames, keeps or fills is first."""

    items: list[str]
    classes: list[int]


EditSummary = str | Callable[[EditSubject], str]


class Editor:
    """Stores and undoes one project's edits. Thread-safe.

    The methods that use the learner wait for it, and raise NotReady on a timeout.
    """

    def __init__(self, store: Store, learner: LearnerThread) -> None:
        self._store = store
        self._edits = store.edits
        self._learner = learner

    def list_edits(self, count: int = 100, skip: int = 0) -> list[Edit]:
        """Return up to `count` edits after the first `skip`, newest first, undone ones included."""
        return self._edits.list_latest(count, skip)

    def list_edits_since(self, revision: int) -> list[Edit]:
        """Return the edits that were made or undone after `revision`."""
        return self._edits.list_changed_since(revision)

    def get_revision(self) -> int:
        return self._edits.get_revision()

    def get_assignment(self) -> ClassAssignment:
        """Return the class of every image after all earlier answers and edits."""
        return self._learner.call_function(build_assignment)

    def get_subject(self, edit: Edit) -> EditSubject:
        return _parse_subject(self._edits.get_entries(edit.id).values())

    def list_subjects(self, action: str) -> list[EditSubject]:
        """Return the subject of each edit of `action` that is not undone, oldest first."""
        return list(map(self.get_subject, self._edits.list_active(action)))

    def set_relabelled(self, edit_id: int, summary: str, previous_labels: dict[str, int]) -> Edit:
        """Store the earlier class id of each other item that an edit relabelled."""
        return self._edits.set_relabelled(edit_id, summary, previous_labels)

    def set_undo_count(self, edit_id: int, relabelled_count: int) -> Edit:
        """Store the number of images that undoing an edit relabelled."""
        return self._edits.set_undo_count(edit_id, relabelled_count)

    def get_previous_labels(self, edit_id: int) -> dict[str, int]:
        """Return what `set_relabelled` stored, or nothing if the edit has been undone."""
        return {} if self._edits.get(edit_id).undone else self._edits.get_previous_labels(edit_id)

    def get_excluded_annotators(self) -> dict[int, int]:
        """Return the id of the excluding edit for each annotator whose answers do not count."""
        edit_id_by_annotator = {}
        for edit in self._edits.list_active(SET_ASIDE):
            [entry] = self._edits.get_entries(edit.id).values()
            edit_id_by_annotator[int(entry["by"])] = edit.id
        return edit_id_by_annotator

    def count_disputes(self) -> dict[int, int]:
        """Return, by edit id, the number of later answers that contradict the edit."""
        disputes = self._learner.get_snapshot(recent=True).disputes
        matches = ((self._edits.find_by_key(key), count) for key, count in disputes.items())
        return {edit.id: count for edit, count in matches if edit and count}

    def add_edit(
        self, decide: Callable[[Learner], Sequence[Entry]], action: str, summary: EditSummary
    ) -> Edit:
        """Store the log entries that `decide` returns for the current learner as one edit."""

        def store_edit(session: LearnerSession) -> Edit:
            get_item = session.rows.get_item
            entries = [log.to_json(entry, get_item) for entry in decide(session.learner)]
            text = summary if isinstance(summary, str) else summary(_parse_subject(entries))
            return self._edits.add(action, text, *entries)

        return self._learner.call_function(store_edit)

    def get_edit(self, edit_id: int) -> Edit:
        """Return the edit with this id, or raise UnknownEditError."""
        return self._edits.get(edit_id)

    def undo_edit(
        self, edit_id: int, check_dependents: Callable[[list[Edit]], None]
    ) -> ClassAssignment:
        """Undo an edit and the later ones that depend on it, unless `check_dependents` raises.

        Returns the assignment from just before the undo.
        """

        def undo_with_dependents(session: LearnerSession) -> ClassAssignment:
            dependents = self._find_dependents(session.learner, edit_id)
            check_dependents(dependents)
            before = build_assignment(session)
            with self._store.transaction():
                self._edits.undo_edits([edit_id, *(edit.id for edit in dependents)])
                restore_annotations(self._store, edit_id)
            return before

        return self._learner.call_function(undo_with_dependents)

    def _find_dependents(self, learner: Learner, edit_id: int) -> list[Edit]:
        """Return the later edits that depend on an edit, directly or not, oldest first."""
        dependents: dict[int, Edit] = {}
        pending_ids = [edit_id]
        while pending_ids:
            keys = edits.dependents(learner, *self._edits.get_entries(pending_ids.pop()))
            for edit in filter(None, map(self._edits.find_by_key, keys)):
                if edit.id not in dependents:
                    dependents[edit.id] = edit
                    pending_ids.append(edit.id)
        return sorted(dependents.values())


def _parse_subject(entries: Iterable[Json]) -> EditSubject:
    items = []
    class_ids = []
    for entry in entries:
        items += entry.get("rows", [])
        class_ids += [entry[name] for name in ("class_id", "other_id") if name in entry]
        class_ids += [*entry.get("sources", []), *entry.get("classes", [])]
    return EditSubject(items, list(dict.fromkeys(class_ids)))
