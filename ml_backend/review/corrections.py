"""An admin's corrections, each stored as one edit. Images are given as source task ids.

`revision` is that of the snapshot on which a request is based. If it is given, the request fails
with StaleRevisionError when a later edit has changed the same images or classes.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from bfal_core import Divide, Entry, Learner, Rename, SetAside, edits
from ml_backend.errors import DiskFullError
from ml_backend.formatting import format_count
from ml_backend.project import Project
from ml_backend.project.editor import SET_ASIDE, EditSubject, EditSummary
from ml_backend.review.annotators import build_annotator_reports
from ml_backend.review.errors import (
    ConflictError,
    DependentEditsError,
    NotFoundError,
    StaleRevisionError,
    UnknownClassError,
    UnknownImageError,
)
from ml_backend.store import Edit

MAX_LISTED_TRANSITIONS = 3
MAX_LISTED_CLASSES = 4
# Edits of these actions are about whole classes, and relabel no image.
NAMING_ACTIONS = ("rename", "parent")
SEPARATE_ACTION = "separate"


def rename_class(
    project: Project, class_id: int, name: str, revision: int | None = None
) -> Edit | None:
    """Set a class's name, or remove it if `name` is empty. Return None if nothing changes."""
    request = EditRequest(project, revision, class_ids=[class_id])
    old_name = request.assignment.names[class_id]
    name = " ".join(name.split())
    if name == (old_name or ""):
        return None
    old_label = request.format_class(class_id)
    if not name:
        summary = f"Took the name off {old_label}"
    elif old_name:
        summary = f"Renamed {old_label} to “{name}”"
    else:
        summary = f"Named {old_label} “{name}”"
    return request.commit_edit(
        "rename", summary, lambda learner: edits.rename(learner, class_id, name)
    )


def merge_classes(
    project: Project, class_ids: Sequence[int], revision: int | None = None
) -> tuple[Edit, int]:
    """Merge two or more classes. Return the edit and the id of the merged class."""
    request = EditRequest(project, revision, class_ids=class_ids)
    names = [request.assignment.names[class_id] for class_id in class_ids]

    def format_summary(subject: EditSubject) -> str:
        if names[0] and len({(name or "").casefold() for name in names}) == 1:
            if len(names) > 2:
                return f"Merged {len(names):,} classes named “{names[0]}”"
            return f"Merged classes {class_ids[0]} and {class_ids[1]}, both “{names[0]}”"
        merged = request.format_classes(class_ids)
        return f"Merged {merged} as {request.format_class(subject.classes[0])}"

    edit = request.commit_edit(
        "merge", format_summary, lambda learner: edits.merge(learner, *class_ids)
    )
    return edit, project.editor.get_subject(edit).classes[0]


def move_images(
    project: Project, images: Sequence[int], class_id: int, revision: int | None = None
) -> Edit:
    """Move `images` into a class, and confirm those that are in it already."""
    request = EditRequest(project, revision, images, [class_id])
    target = request.format_class(class_id)
    rows = request.resolve_rows()
    moved_count = int((request.assignment.labels[rows] != class_id).sum())
    if moved_count == 0:
        summary = f"Confirmed {format_count(len(rows), 'image')} as {target}"
    else:
        summary = f"Moved {format_count(moved_count, 'image')} to {target}"
        if moved_count < len(rows):
            summary += f", and confirmed {format_count(len(rows) - moved_count, 'image')} there"
    action = "move" if moved_count else "confirm"
    return request.commit_edit(action, summary, lambda learner: edits.move(learner, rows, class_id))


def split_images(
    project: Project, images: Sequence[int], revision: int | None = None, name: str = ""
) -> tuple[Edit, int]:
    """Create a class from `images`, with any `name`. Return the edit and the id of the class."""
    name = " ".join(name.split())
    request = EditRequest(project, revision, images)
    rows = request.resolve_rows()

    unconfirmed_clause = ""

    def build_entries(learner: Learner) -> list[Entry]:
        nonlocal unconfirmed_clause
        entries = edits.split(learner, rows)
        unconfirmed_clause = describe_unconfirmed(learner, *entries)
        return [*entries, Rename(learner.next_class_id, name)] if name else entries

    def format_summary(subject: EditSubject) -> str:
        new_class = f"the class “{name}”" if name else "a new class"
        summary = f"Made {new_class} of {format_count(len(rows), 'image')}"
        if sources := subject.classes[1:]:
            is_one = len(sources) == 1
            source = request.format_class(sources[0]) if is_one else f"{len(sources)} classes"
            summary += f" from {source}"
        return summary + unconfirmed_clause

    edit = request.commit_edit("split", format_summary, build_entries)
    return edit, project.editor.get_subject(edit).classes[0]


def describe_unconfirmed(learner: Learner, entry: Entry) -> str:
    """Return the clause of a summary that counts the images that `entry` will unconfirm."""
    if not isinstance(entry, Divide):
        return ""
    is_unconfirmed = learner.confirmed() & np.isin(learner.labels(), entry.divided_ids)
    is_unconfirmed[list(entry.rows)] = False
    count = int(is_unconfirmed.sum())
    return f" and reopened {format_count(count, 'confirmed image')}" if count else ""


def mark_junk(project: Project, images: Sequence[int], revision: int | None = None) -> Edit:
    """Exclude `images` from all classes and from further questions."""
    request = EditRequest(project, revision, images)
    rows = request.resolve_rows()
    summary = f"Marked {format_count(len(rows), 'image')} as junk"
    return request.commit_edit("junk", summary, lambda learner: edits.junk(learner, rows))


def exclude_annotator(project: Project, annotator_id: int) -> Edit:
    """Ignore an annotator's past and future answers until the returned edit is undone."""
    names = {report.id: report.name for report in build_annotator_reports(project)}
    if annotator_id not in names:
        raise NotFoundError(f"no annotator with the id {annotator_id} has answered")

    def build_entries(_: Learner) -> list[Entry]:
        if annotator_id in project.editor.get_excluded_annotators():
            raise ConflictError(f"the answers of {names[annotator_id]} are set aside already")
        return [SetAside(str(annotator_id))]

    summary = f"Set aside the answers of {names[annotator_id]}"
    return EditRequest(project).commit_edit(SET_ASIDE, summary, build_entries)


def keep_labels(project: Project, edit_id: int) -> Edit:
    """Return the inferred images that an edit relabelled to their earlier classes.

    They stay unconfirmed. An image that a person has labelled since keeps that label.
    """
    request = EditRequest(project)
    earlier_labels = {
        row: class_id
        for item, class_id in project.editor.get_previous_labels(edit_id).items()
        if (row := project.pool.get_row_for_item(item)) is not None
    }
    restored_count = 0

    def build_entries(learner: Learner) -> list[Entry]:
        nonlocal restored_count
        entry = edits.restore_labels(learner, earlier_labels)
        if entry is None:
            raise ConflictError(f"no image that edit {edit_id} relabelled is left to restore")
        restored_count = len(entry.held or ())
        return [entry]

    def format_summary(_: EditSubject) -> str:
        return f"Kept the earlier labels of {format_count(restored_count, 'image')}"

    request.target_rows = list(earlier_labels)
    return request.commit_edit("keep", format_summary, build_entries)


def undo_edit(project: Project, edit_id: int, with_dependents: bool = False) -> Edit:
    """Undo an edit. If later edits depend on it, undo them too or raise DependentEditsError.

    The result's `relabelled` is the number of images whose class the undo changed.
    """

    def check_dependents(dependents: Sequence[Edit]) -> None:
        if dependents and not with_dependents:
            raise DependentEditsError(dependents)

    if not project.editor.get_edit(edit_id).undone:
        labels_before = project.editor.undo_edit(edit_id, check_dependents).labels
        labels_after = project.editor.get_assignment().labels[: len(labels_before)]
        if relabelled_count := int((labels_after != labels_before).sum()):
            # The undo itself is stored, so a full disk must not be reported as its failure.
            with suppress(DiskFullError):
                return project.editor.set_undo_count(edit_id, relabelled_count)
    return project.editor.get_edit(edit_id)


def describe_automatic_merges(project: Project) -> list[str]:
    """Return a sentence for each named class that answers have merged into another."""
    snapshot = project.get_snapshot(recent=True)
    names = {class_.id: class_.name for class_ in snapshot.classes}
    return [
        f"Answers joined “{other_name}” to {format_class(class_id, names.get(class_id))}"
        for class_id, _, other_name in snapshot.joins
    ]


def get_edit_rows(project: Project, edit: Edit) -> list[int]:
    """Return the rows of the images in `edit`, or one row per class for an edit of classes."""
    subject = project.editor.get_subject(edit)
    rows = [row for row in map(project.pool.get_row_for_item, subject.items) if row is not None]
    if edit.action not in (*NAMING_ACTIONS, "merge", SEPARATE_ACTION):
        return rows
    snapshot = project.get_snapshot(recent=True)
    founders = [class_.founder for class_ in snapshot.classes if class_.id in subject.classes]
    return list(dict.fromkeys(row for row in founders + rows[:1] if row < len(snapshot.labels)))


def format_class(class_id: int, name: str | None) -> str:
    """Return the quoted `name`, or "class 12" for an unnamed class with the id 12."""
    return f"“{name}”" if name else f"class {class_id}"


class EditRequest:
    """Validates one edit against the current labels, stores it, and records what else it changed.

    Construction raises StaleRevisionError for a conflict since `revision`, and then
    UnknownClassError for a missing one of `class_ids`. In that order, a merged class is explained
    by the edit that merged it. The revision is checked again on the learner thread.
    """

    def __init__(
        self,
        project: Project,
        revision: int | None = None,
        images: Collection[int] = (),
        class_ids: Collection[int] = (),
    ) -> None:
        self._project = project
        self._revision = revision
        self._images = images
        self._items = set(map(project.pool.get_item_for_task, images))
        self._class_ids = set(class_ids)
        self._check_revision()
        self.assignment = project.editor.get_assignment()
        for class_id in class_ids:
            if class_id not in self.assignment.names:
                raise UnknownClassError(class_id)
        self.target_rows: list[int] = []  # Their change is the edit's purpose, not a side effect.

    def format_class(self, class_id: int) -> str:
        return format_class(class_id, self.assignment.names.get(class_id))

    def format_classes(self, class_ids: Sequence[int]) -> str:
        """List the first MAX_LISTED_CLASSES of `class_ids` in words, and count the others."""
        parts = list(map(self.format_class, class_ids[:MAX_LISTED_CLASSES]))
        if len(class_ids) > len(parts):
            parts.append(f"{len(class_ids) - len(parts):,} more")
        return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))

    def resolve_rows(self, junk: bool = False) -> list[int]:
        """Return the distinct rows of the request's images, which must be junk only if `junk`."""
        pool = self._project.pool
        removed_rows = set(pool.get_removed_rows())
        rows = []
        for image in self._images:
            row = pool.get_row_for_task(image)
            if row is None or row >= len(self.assignment.labels) or row in removed_rows:
                raise UnknownImageError(image)
            if (row in self.assignment.junk) != junk:
                cause = "not junk" if junk else "junk: restore it first"
                raise ConflictError(f"image {image} is {cause}")
            rows.append(row)
        self.target_rows = list(dict.fromkeys(rows))
        return self.target_rows

    def commit_edit(
        self, action: str, summary: EditSummary, build_entries: Callable[[Learner], Sequence[Entry]]
    ) -> Edit:
        """Store the entries that `build_entries` returns on the learner thread."""
        labels_before = self.assignment.labels

        def decide_entries(learner: Learner) -> Sequence[Entry]:
            nonlocal labels_before
            self._check_revision()
            labels_before = learner.labels()[: len(labels_before)].copy()
            try:
                return build_entries(learner)
            except ValueError as error:
                raise ConflictError(str(error).replace("rows", "images")) from None

        edit = self._project.editor.add_edit(decide_entries, action, summary)
        if action not in NAMING_ACTIONS:
            # The edit itself is stored, so a full disk must not be reported as its failure.
            with suppress(DiskFullError):
                return self._record_side_effects(edit, labels_before)
        return edit

    def _record_side_effects(self, edit: Edit, labels_before: NDArray[np.int64]) -> Edit:
        """Store the earlier labels of the other rows that `edit` relabelled, and summarize them."""
        after = self._project.editor.get_assignment()
        labels_after = after.labels[: len(labels_before)]
        is_changed = (labels_after != labels_before) & (labels_before >= 0) & (labels_after >= 0)
        is_changed[[row for row in self.target_rows if row < len(is_changed)]] = False
        if edit.action == "merge":
            is_changed &= ~np.isin(labels_before, list(self._class_ids))
        rows = np.flatnonzero(is_changed).tolist()
        if not rows:
            return edit
        sources = labels_before[rows].tolist()
        transitions = Counter(zip(sources, labels_after[rows].tolist(), strict=True))
        parts = [
            f"{count:,} from {self.format_class(source)} to "
            f"{format_class(target, after.names.get(target))}"
            for (source, target), count in transitions.most_common(MAX_LISTED_TRANSITIONS)
        ]
        if len(transitions) > len(parts):
            parts.append("…")
        summary = (
            f"{edit.summary}, which relabelled {format_count(len(rows), 'other image')} "
            f"({', '.join(parts)})"
        )
        previous_labels = dict(zip(self._project.pool.get_items(rows), sources, strict=True))
        return self._project.editor.set_relabelled(edit.id, summary, previous_labels)

    def _check_revision(self) -> None:
        if self._revision is None:
            return
        later_edits = self._project.editor.list_edits_since(self._revision)
        if conflicts := list(filter(self._is_conflicting, later_edits)):
            raise StaleRevisionError(conflicts)

    def _is_conflicting(self, edit: Edit) -> bool:
        items, class_ids = self._project.editor.get_subject(edit)
        return not (self._items.isdisjoint(items) and self._class_ids.isdisjoint(class_ids))
