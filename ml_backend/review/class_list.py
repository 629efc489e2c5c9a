"""Order the list of classes, and find the tiny classes and the likely duplicates."""

from collections.abc import Callable
from typing import Any, Literal

from ml_backend.project import Project, Snapshot
from ml_backend.review.class_quality import get_class_qualities
from ml_backend.review.class_similarity import order_by_similarity
from ml_backend.review.classes import MAX_TINY_CLASS_SIZE, ClassOverview, ClassSummary
from ml_backend.review.corrections import SEPARATE_ACTION
from ml_backend.review.parents import get_class_parents

ClassOrder = Literal["size", "smallest", "similarity", "precision", "doubt", "name", "parent"]

MIN_DUPLICATE_PROBABILITY = 0.05


def sort_classes(project: Project, classes: ClassOverview, order: ClassOrder) -> list[ClassSummary]:
    """Return the summaries of `classes` in `order`. Ties go to the lower id."""
    return sorted(classes.summaries.values(), key=_make_sort_key(project, classes, order))


def find_tiny_class_ids(project: Project, classes: ClassOverview) -> set[int]:
    """Return the ids of the very small classes that no admin has named, grouped or created.

    The learner keeps many such classes on a hard pool, until answers place their images. If all
    classes are that small, the result is empty.
    """
    summaries = classes.summaries.values()
    small_ids = {summary.id for summary in summaries if summary.size <= MAX_TINY_CLASS_SIZE}
    if len(small_ids) in (0, len(summaries)):
        return set()
    chosen_ids = {class_.id for class_ in classes.snapshot.classes if class_.name or class_.parent}
    for subject in project.editor.list_subjects("split"):
        chosen_ids.update(subject.classes[:1])
    for subject in project.editor.list_subjects("divide"):
        chosen_ids.update(subject.classes)
    return small_ids - chosen_ids


def find_duplicate_classes(
    project: Project, classes: ClassOverview
) -> list[tuple[int, int, float | None]]:
    """Return (class id, class id, probability) for pairs that may be one category, likeliest first.

    Pairs with the same name come first, and have None as their probability. Pairs that an admin
    has marked as different are left out.
    """
    summaries = classes.summaries
    pairs: dict[tuple[int, int], float | None] = {
        (other_id, summary.id): None
        for summary in summaries.values()
        for other_id in summary.namesakes[:1]
        if other_id < summary.id and other_id in summaries
    }
    for first, second, probability in classes.snapshot.lookalikes:
        if probability >= MIN_DUPLICATE_PROBABILITY and {first, second} <= summaries.keys():
            pairs.setdefault((min(first, second), max(first, second)), float(probability))
    subjects = project.editor.list_subjects(SEPARATE_ACTION)
    separated = {tuple(sorted(subject.classes)) for subject in subjects}
    return [(*pair, probability) for pair, probability in pairs.items() if pair not in separated]


def list_junk_rows(project: Project, snapshot: Snapshot) -> list[int]:
    """Return the sorted junk rows that a source task still shows."""
    return sorted(
        snapshot.junk.difference(project.pool.get_removed_rows() if snapshot.junk else ())
    )


def _make_sort_key(
    project: Project, classes: ClassOverview, order: ClassOrder
) -> Callable[[ClassSummary], Any]:
    match order:
        case "size":
            return lambda summary: -summary.size
        case "smallest":
            return lambda summary: summary.size
        case "doubt":
            return lambda summary: summary.confidence
        case "name":
            return lambda summary: _get_text_key(summary.name)
        case "parent":
            parents = get_class_parents(project, classes.snapshot)
            return lambda summary: (_get_text_key(parents.get(summary.id)), -summary.size)
        case "precision":
            qualities = get_class_qualities(project, classes.snapshot)
            return lambda summary: qualities[summary.id].precision.estimate
        case "similarity":
            ordered_ids = order_by_similarity(project, classes)
            ranks = {class_id: rank for rank, class_id in enumerate(ordered_ids)}
            return lambda summary: ranks[summary.id]


def _get_text_key(text: str | None) -> tuple[bool, str]:
    """Return a key that sorts without regard to case, and puts None last."""
    return not text, (text or "").casefold()
