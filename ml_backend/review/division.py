"""Divide a class by examples of its parts, and propose subgroups to use as those examples."""

from collections.abc import Sequence
from typing import NamedTuple

from bfal_core import Entry, Learner, edits
from bfal_core.division import find_subgroups
from ml_backend.project import Project
from ml_backend.review.classes import ClassOverview
from ml_backend.review.corrections import EditRequest, describe_unconfirmed
from ml_backend.store import Edit

DEFAULT_SUBGROUP_COUNT = 4
EXAMPLES_PER_SUBGROUP = 10


class Subgroup(NamedTuple):
    size: int
    example_rows: list[int]  # the most distinctive first


def divide_class(
    project: Project,
    class_id: int,
    parts: Sequence[Sequence[int]],
    remaining: Sequence[int],
    revision: int | None = None,
) -> tuple[Edit, list[int]]:
    """Divide a class as `Learner.divide` does, given task ids. Return the edit and the new ids."""
    images = [image for part in (remaining, *parts) for image in part]
    request = EditRequest(project, revision, images, [class_id])
    request.resolve_rows()
    summary = f"Divided {request.format_class(class_id)} into {len(parts) + 1} classes"

    def get_rows(part: Sequence[int]) -> list[int]:
        return [row for row in map(project.pool.get_row_for_task, part) if row is not None]

    def build_entries(learner: Learner) -> list[Entry]:
        nonlocal summary
        entries = edits.divide(learner, class_id, map(get_rows, parts), get_rows(remaining))
        summary += describe_unconfirmed(learner, *entries)
        return entries

    edit = request.commit_edit("divide", lambda _: summary, build_entries)
    return edit, [id_ for id_ in project.editor.get_subject(edit).classes if id_ != class_id]


def propose_subgroups(
    project: Project, classes: ClassOverview, class_id: int, count: int
) -> list[Subgroup]:
    """Return up to `count` subgroups of similar images in a class, the largest first."""
    rows = classes.get_rows(class_id, "typical")
    rows.sort()  # so that the proposal does not change with the confidences
    points = project.call_learner(lambda learner: learner.points(rows))
    groups = (rows[indices] for indices in find_subgroups(points, count))
    return [
        Subgroup(int(classes.task_counts[group].sum()), group[:EXAMPLES_PER_SUBGROUP].tolist())
        for group in groups
    ]
