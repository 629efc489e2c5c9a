"""Read and set parent classes, which group classes without changing any label."""

from collections.abc import Mapping, Sequence

from bfal_core import SetParent
from bfal_core.partition.names import get_name_key
from ml_backend.pool.labels import clean_class_name
from ml_backend.project import Project, Snapshot
from ml_backend.project.parents import load_imported_parents, resolve_parents
from ml_backend.review.classes import ClassOverview
from ml_backend.review.corrections import EditRequest
from ml_backend.review.errors import ConflictError
from ml_backend.store import Edit


def get_class_parents(project: Project, snapshot: Snapshot) -> dict[int, str]:
    """Return the parent name of each class id of `snapshot` that has a parent."""
    return resolve_parents(project.store, snapshot)


def get_parents_by_label(classes: ClassOverview, parents: Mapping[int, str]) -> dict[str, str]:
    """Return `parents` by class label. Among classes of one name, the largest decides."""
    by_size = sorted(classes.summaries.values(), key=lambda summary: summary.size)
    return {summary.label: parents[summary.id] for summary in by_size if summary.id in parents}


def list_parent_names(project: Project, parents: Mapping[int, str]) -> list[str]:
    """Return the sorted names in `parents` and in the project's inputs."""
    return sorted({*parents.values(), *load_imported_parents(project.store).values()})


def set_parent(
    project: Project, class_ids: Sequence[int], name: str, revision: int | None = None
) -> Edit:
    """Put classes in the parent class `name`, or in none if `name` is empty.

    Raises:
        ConflictError: if every class has that parent already.
    """
    request = EditRequest(project, revision, class_ids=class_ids)
    parents = get_class_parents(project, project.get_snapshot(recent=True))
    name = clean_class_name(name)
    other_parents = {i: parent for i, parent in parents.items() if i not in class_ids}
    spellings = {get_name_key(known): known for known in list_parent_names(project, other_parents)}
    name = spellings.get(get_name_key(name), name)
    changed_ids = [i for i in dict.fromkeys(class_ids) if parents.get(i, "") != name]
    if not changed_ids:
        state = f"the parent “{name}” already" if name else "no parent"
        raise ConflictError(f"nothing was changed: these classes have {state}")
    subject = request.format_classes(changed_ids)
    summary = f"Grouped {subject} under “{name}”" if name else f"Removed the parent of {subject}"
    return request.commit_edit(
        "parent", summary, lambda _: [SetParent(class_id, name) for class_id in changed_ids]
    )
