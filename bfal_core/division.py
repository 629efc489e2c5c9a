"""Build the entry that divides a class, and propose the subgroups to divide it into."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.log import Divide, Split
from bfal_core.projection import normalize_rows
from bfal_core.validation import check_integer
from bfal_core.view import LearnerView

MAX_PARTS = 9
MAX_CLUSTERED_ROWS = 2000
MIN_SUBGROUP_SIZE = 2
MIN_RESEMBLANCE = 0.5  # nearer to the examples than to the mean of the class


def build_division(
    learner: LearnerView, class_id: int, parts: Iterable[Iterable[int]], remaining: Iterable[int]
) -> Divide:
    """Build the entry that divides a class. `Learner.divide` describes the arguments."""
    class_rows = np.flatnonzero(learner.labels() == check_integer("class_id", class_id))
    if not len(class_rows):
        raise ValueError(f"there is no class {class_id!r}")
    kept_rows, *new_parts = (_check_examples(learner, class_id, p) for p in (remaining, *parts))
    if not 0 < len(new_parts) < MAX_PARTS or not all(new_parts):
        raise ValueError(f"parts must be 1 to {MAX_PARTS - 1} lists of rows, none of them empty")
    rows = [row for part in (kept_rows, *new_parts) for row in part]
    if len(set(rows)) < len(rows):
        raise ValueError("the parts must not have rows in common")
    if not kept_rows and len(rows) == len(class_rows):
        raise ValueError("these rows are a whole class already; leave out those that should stay")
    examples = {int(class_id): kept_rows} | dict(enumerate(new_parts, learner.next_class_id))
    return _build_entry(learner, examples, [int(class_id)], [int(class_id)])


def build_split(learner: LearnerView, rows: Sequence[int], source_ids: list[int]) -> Split:
    """Build the entry that moves `rows` from the classes `source_ids` to a new one.

    It divides each of those classes in which other rows resemble them, since such rows would
    otherwise stay confirmed in the wrong class. A single row is taken to be an exception.
    """
    labels = learner.labels()
    divided_ids = [
        class_id
        for class_id in source_ids
        if len(rows) > 1
        and len(other_rows := np.setdiff1d(np.flatnonzero(labels == class_id), rows))
        and _compute_resemblance(learner, other_rows, rows).max() > MIN_RESEMBLANCE
    ]
    if not divided_ids:
        return Split(tuple(rows), learner.next_class_id, tuple(source_ids))
    return _build_entry(learner, {learner.next_class_id: rows}, source_ids, divided_ids)


def find_subgroups(points: Float32Array, count: int) -> list[IndexArray]:
    """Cluster (m, d) `points` by k-means into at most `count` subgroups, the largest first.

    Returns the indices of each subgroup's points, from the most to the least distinctive.
    """
    from sklearn.cluster import KMeans  # scikit-learn takes a second to import

    points = normalize_rows(points - points.mean(axis=0))
    sample = points[:: 1 + len(points) // MAX_CLUSTERED_ROWS]
    count = min(count, len(np.unique(sample, axis=0)), len(sample) // MIN_SUBGROUP_SIZE)
    if count < 2:
        return []
    distances = KMeans(count, n_init=4, random_state=0).fit(sample).transform(points)
    nearest, second = np.partition(distances, 1, axis=1)[:, :2].T
    order = np.argsort(nearest - second, kind="stable")
    clusters = distances.argmin(axis=1)[order]
    return sorted((order[clusters == cluster] for cluster in range(count)), key=len, reverse=True)


def _build_entry(
    learner: LearnerView,
    examples: Mapping[int, Sequence[int]],
    source_ids: list[int],
    divided_ids: list[int],
) -> Divide:
    """Build the entry that releases `divided_ids`, given the `examples` of each part by id."""
    labels = learner.labels()
    rows = [row for part in examples.values() for row in part]
    labels[rows] = -1
    new_parts = [part for class_id, part in examples.items() if class_id not in source_ids]
    return Divide(
        rows=tuple(rows),
        class_id=learner.next_class_id,
        sources=tuple(source_ids),
        # A class without examples needs one row to be compared with.
        held=tuple(
            (_select_anchor(learner, np.flatnonzero(labels == class_id), new_parts), class_id)
            for class_id in divided_ids
            if not examples.get(class_id)
        ),
        part_ids=tuple(class_id for class_id, part in examples.items() for _ in part),
        divided_ids=tuple(divided_ids),
    )


def _compute_resemblance(
    learner: LearnerView, rows: IndexArray, examples: Sequence[int]
) -> Float32Array:
    """Return the position of `rows` on the axis from their mean, at 0, to `examples`, at 1.

    The examples' position is found by leaving each out, so an unseen one is expected at 1.
    """
    points = learner.points(rows)
    centre = points.mean(axis=0)
    offsets = learner.points(examples) - centre
    total = offsets.sum(axis=0)
    count = len(offsets)
    squared_norm = float(total @ total) / count**2
    own_similarity = float(total @ total - np.square(offsets).sum()) / max(count * (count - 1), 1)
    # Unrelated examples have no similarity to each other, and nothing resembles them.
    scale = own_similarity if own_similarity > squared_norm / count else squared_norm
    return np.asarray((points - centre) @ total / (count * scale + 1e-12))


def _select_anchor(learner: LearnerView, rows: IndexArray, parts: Sequence[Sequence[int]]) -> int:
    """Return the most central of the half of `rows` that least resembles any of `parts`."""
    resemblance = np.max([_compute_resemblance(learner, rows, part) for part in parts], axis=0)
    rows = rows[resemblance <= np.median(resemblance)]
    points = learner.points(rows)
    # A confirmed row is at least known to be of the divided class.
    scores = points @ points.mean(axis=0) + learner.confirmed()[rows]
    return int(rows[scores.argmax()])


def _check_examples(learner: LearnerView, class_id: int, rows: Iterable[int]) -> list[int]:
    if not np.iterable(rows):
        raise ValueError(f"each part must be a list of rows, got {rows!r}")
    examples = list(dict.fromkeys(check_integer("row", row, len(learner)) for row in rows))
    if (learner.labels()[examples] != class_id).any():
        raise ValueError(f"all rows of the parts must be in class {class_id}")
    return examples
