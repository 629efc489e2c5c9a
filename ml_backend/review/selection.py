"""The counts and the accuracy of the images that pass a filter on their metadata."""

from collections.abc import Sequence
from typing import NamedTuple

from ml_backend.project import Project
from ml_backend.review.classes import ClassOverview, filter_class_overview, get_class_overview


class SelectionSummary(NamedTuple):
    """`confirmed` and `inferred` count images. `accuracy` is None if nothing bounds it."""

    confirmed: int
    inferred: int
    mean_confidence: float
    accuracy: tuple[float, float] | None


def select_images(project: Project, where: Sequence[str]) -> ClassOverview:
    """Return the recent classes, with only the images that pass the conditions `where`."""
    overview = get_class_overview(project, recent=True)
    return filter_class_overview(project, overview, where, recent=True)


def summarize_selection(project: Project, where: Sequence[str]) -> SelectionSummary:
    """Summarize the labelled images that pass the conditions `where`."""
    classes = select_images(project, where)
    summaries = classes.summaries.values()
    size = sum(summary.size for summary in summaries)
    confirmed = sum(summary.confirmed for summary in summaries)
    confidence_sum = sum(summary.confidence * summary.size for summary in summaries)
    accuracy = None
    if size and (estimates := project.get_estimates()):
        is_labelled = classes.snapshot.labels >= 0
        fraction = float((classes.task_counts[is_labelled] > 0).mean())
        accuracy = bound_accuracy(estimates[-1].low, estimates[-1].high, fraction)
    return SelectionSummary(confirmed, size - confirmed, confidence_sum / max(size, 1), accuracy)


def bound_accuracy(low: float, high: float, fraction: float) -> tuple[float, float] | None:
    """Return bounds on the accuracy of any `fraction` of a pool whose own is in [`low`, `high`].

    The pool's estimate comes from random probes of all images, and one camera may have every error.
    Returns None if all of the part could be wrong.
    """
    part_low = 1 - (1 - low) / fraction
    return (part_low, min(high / fraction, 1)) if part_low > 0 else None
