"""The edits of the list of classes and its queues. `revision` is as in `corrections`."""

from collections.abc import Sequence

from bfal_core import Entry, Learner, Move, Rename, RestoreJunk
from ml_backend.formatting import format_count
from ml_backend.project import Project
from ml_backend.review.classes import get_class_overview
from ml_backend.review.corrections import SEPARATE_ACTION, EditRequest
from ml_backend.review.errors import ConflictError
from ml_backend.review.search import get_confident_names
from ml_backend.store import Edit


def accept_confident_names(project: Project) -> tuple[Edit, dict[int, str]]:
    """Name each class that has a confident suggestion. Return the edit and the names by class id.

    Raises:
        ConflictError: if there is no such class.
    """
    suggested = get_confident_names(project, get_class_overview(project, recent=True))
    accepted: dict[int, str] = {}

    def build_entries(learner: Learner) -> list[Entry]:
        # Another request may have named or merged classes in the meantime.
        unnamed_ids = {class_.id for class_ in learner.classes() if not class_.name}
        accepted.update((i, name) for i, name in suggested.items() if i in unnamed_ids)
        if not accepted:
            raise ConflictError("no unnamed class has a confident suggestion")
        return [Rename(class_id, name) for class_id, name in accepted.items()]

    edit = EditRequest(project).commit_edit(
        "rename",
        lambda _: f"Accepted {format_count(len(accepted), 'suggested name')}",
        build_entries,
    )
    return edit, accepted


def separate_classes(
    project: Project, class_id: int, other_id: int, revision: int | None = None
) -> Edit:
    """Record that two classes are different categories, so that no answer joins them."""
    request = EditRequest(project, revision, class_ids=[class_id, other_id])
    if class_id == other_id:
        raise ConflictError(f"`other` must be another class than {class_id}")
    both = request.format_classes([class_id, other_id])

    def build_entries(_: Learner) -> list[Entry]:
        subjects = project.editor.list_subjects(SEPARATE_ACTION)
        if any(set(subject.classes) == {class_id, other_id} for subject in subjects):
            raise ConflictError(f"{both} are marked as different already")
        # A move's target and its sources cannot be joined, even if it has no rows.
        return [Move((), class_id, (other_id,))]

    return request.commit_edit(SEPARATE_ACTION, f"Marked {both} as different", build_entries)


def restore_junk(project: Project, images: Sequence[int], revision: int | None = None) -> Edit:
    """Return junk `images` to the pool, where they get a class and can be asked about again."""
    request = EditRequest(project, revision, images)
    rows = request.resolve_rows(junk=True)
    summary = f"Restored {format_count(len(rows), 'image')} from junk"
    return request.commit_edit("restore", summary, lambda _: [RestoreJunk(tuple(rows))])
