"""Audits: annotators check a random sample of labels, as ordinary pairs in the queue.

Each drawn image is compared with its own class, and with the most similar larger classes. Its class
is stored at the draw, and that label is scored, although the learner also learns from the answers.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import Float32Array, argsort_top_k
from bfal_core.projection import normalize_rows
from ml_backend.project import Project
from ml_backend.review.audit_score import MIN_RANK_EXPONENT, compute_rank_probability
from ml_backend.review.classes import ClassOverview, get_class_overview
from ml_backend.review.errors import ConflictError
from ml_backend.store import Audit, Draw
from ml_backend.studio.pairs import MAX_EXAMPLES

DEFAULT_AUDIT_SIZE = 100
MAX_AUDIT_SIZE = 2000
MAX_COMPARED_CLASSES = 3  # larger classes that each drawn image is compared with
MAX_MEAN_ROWS = 256  # that are sampled to find a class's central row
ROWS_PER_CENTROID = 10


def start_audit(project: Project, size: int) -> Audit:
    """Draw up to `size` labelled images and queue their questions. This ends any earlier audit."""
    classes = get_class_overview(project)
    # Unseeded: the learner's seed would draw the same images for every audit.
    random = np.random.default_rng()
    draws = sample_draws(classes, project.pool.get_features(), size, random, project.pool.get_item)
    if not draws:
        raise ConflictError("no image has a class yet, so there is nothing to audit")
    labelled_count = sum(summary.size for summary in classes.summaries.values())
    return project.add_audit(labelled_count, draws)


def get_max_audit_size(classes: ClassOverview) -> int:
    """Return the number of distinct labelled images, up to MAX_AUDIT_SIZE."""
    return min(int((classes.snapshot.labels >= 0).sum()), MAX_AUDIT_SIZE)


def compute_detection_rate(classes: ClassOverview) -> float:
    """Return the probability, as the lower bound assumes it, that a draw finds its duplicate."""
    sizes = sorted((summary.size for summary in classes.summaries.values()), reverse=True)
    if len(sizes) < 2:
        return 1.0
    rates = [
        sum(
            compute_rank_probability(rank, larger_count, MIN_RANK_EXPONENT)
            for rank in range(1, min(larger_count, MAX_COMPARED_CLASSES) + 1)
        )
        for larger_count in range(1, len(sizes))
    ]
    return float(np.average(rates, weights=sizes[1:]))


def sample_draws(
    classes: ClassOverview,
    features: NDArray[np.floating],
    size: int,
    random: np.random.Generator,
    get_item: Callable[[int], str],
) -> list[Draw]:
    """Sample up to `size` labelled rows uniformly, and return the first questions about each.

    A row is paired with its own class, and then with the most similar larger classes. The first
    draw has no sample if the class has no other image. `get_item` maps a row to its item.
    """
    snapshot = classes.snapshot
    labelled_rows = np.flatnonzero(snapshot.labels >= 0)
    if not len(labelled_rows):
        return []
    rows = random.choice(labelled_rows, min(size, len(labelled_rows)), replace=False).tolist()
    ids_by_size = sorted(classes.summaries, key=lambda class_id: -classes.summaries[class_id].size)
    larger_counts = {class_id: count for count, class_id in enumerate(ids_by_size)}
    similarities = _compute_similarities(classes, features, rows, ids_by_size)

    @cache
    def get_references(class_id: int) -> list[int]:
        summary = classes.summaries[class_id]
        has_members = summary.confirmed or summary.imported
        exemplars = classes.get_exemplar_rows(class_id) if has_members else []
        return exemplars or [_find_central_row(classes, features, class_id)]

    def build_draw(row: int, class_id: int, rank: int, larger_count: int) -> Draw:
        others = [other for other in get_references(class_id) if other != row]
        if not others:  # The only exemplar is compared with the most confident other image.
            others = [other for other in classes.get_example_rows(class_id, 2) if other != row]
        items = [get_item(other) for other in others[: MAX_EXAMPLES + 1]]
        return Draw(
            image=get_item(row),
            class_id=class_id,
            confirmed=bool(snapshot.confirmed[row]),
            sample=items[0] if items else None,
            examples=tuple(items[1:]),
            rank=rank,
            larger_class_count=larger_count,
        )

    draws = []
    for row, row_similarities in zip(rows, similarities, strict=True):
        own_id = int(snapshot.labels[row])
        larger_count = larger_counts[own_id]
        nearest = argsort_top_k(row_similarities[:larger_count], MAX_COMPARED_CLASSES).tolist()
        for rank, class_id in enumerate([own_id, *(ids_by_size[index] for index in nearest)]):
            draws.append(build_draw(row, class_id, rank, larger_count))
    return draws


def _find_central_row(classes: ClassOverview, features: NDArray[np.floating], class_id: int) -> int:
    """Return the class's row nearest to its mean, which is likely of its commonest category."""
    rows = classes.get_rows(class_id, "typical")
    rows = rows[:: -(-len(rows) // MAX_MEAN_ROWS)]
    points = features[rows] * classes.snapshot.get_feature_scales(features.shape[1])
    distances = np.linalg.norm(points - points.mean(axis=0), axis=1)
    return int(rows[distances.argmin()])


def _compute_similarities(
    classes: ClassOverview, features: NDArray[np.floating], rows: list[int], class_ids: list[int]
) -> Float32Array:
    """Return the cosines between `rows` and the centroids of `class_ids`, about their mean."""
    examples = (classes.get_example_rows(class_id, ROWS_PER_CENTROID) for class_id in class_ids)
    centroids = np.array([features[each].mean(axis=0, dtype=np.float32) for each in examples])
    centre = centroids.mean(axis=0)
    scales = classes.snapshot.get_feature_scales(features.shape[1])
    points = normalize_rows((features[rows] - centre) * scales)
    directions = normalize_rows((centroids - centre) * scales)
    return np.asarray(points @ directions.T)


def drop_answers_by(annotators: Collection[int], draws: Sequence[Draw]) -> list[Draw]:
    """Remove the draws that `annotators` answered.

    Removing a first question also removes its repeats, which alone would oversample errors.
    """
    first_annotators = {(draw.image, draw.rank): draw.annotator for draw in reversed(draws)}
    return [
        draw
        for draw in draws
        if draw.annotator not in annotators
        and first_annotators[draw.image, draw.rank] not in annotators
    ]


def load_valid_draws(project: Project, audit: Audit) -> list[Draw]:
    """Load an audit's draws, without excluded annotators and unasked junk or deleted images."""
    draws = drop_answers_by(project.editor.get_excluded_annotators(), project.list_draws(audit.id))
    if all(draw.sample is None or draw.task for draw in draws):
        return draws
    excluded_rows = {*project.pool.get_removed_rows(), *project.get_snapshot(recent=True).junk}
    if not excluded_rows:
        return draws
    return [
        draw
        for draw in draws
        if draw.task or excluded_rows.isdisjoint(get_draw_rows(project, draw))
    ]


def get_draw_rows(project: Project, draw: Draw) -> list[int]:
    """Return the rows of the drawn image and of its sample, omitting any that the pool lacks."""
    items = [item for item in (draw.image, draw.sample) if item is not None]
    return [row for row in map(project.pool.get_row_for_item, items) if row is not None]
