"""Compare classes by their mean features: an order by similarity, and the images far from all."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from ml_backend.project import Project
from ml_backend.review.classes import MAX_TINY_CLASS_SIZE, ClassOverview

# A class is represented by the mean of this many of its most typical rows.
MAX_ROWS_PER_CLASS = 32
# In a larger pool, only this many rows of the lowest confidence can be outliers. A random sample
# of the same size gives the usual distances.
MAX_OUTLIER_CANDIDATES = 5000
TUKEY_FENCE_FACTOR = 1.5


class Outlier(NamedTuple):
    row: int
    distance: float  # to the nearest class's mean, relative to the pool's median
    class_id: int
    nearest_id: int | None  # the nearest class other than `class_id`


@lru_cache(maxsize=2)
def compute_class_means(project: Project, classes: ClassOverview, identity: str) -> Float32Array:
    """Return the (classes, d) mean features, in the order of `classes.summaries`.

    `identity` is the pool's. It is a key of the cache, since the pool can switch its features.
    """
    features = project.pool.get_features()
    means = np.empty((len(classes.summaries), features.shape[1]), np.float32)
    for index, class_id in enumerate(classes.summaries):
        rows = classes.get_rows(class_id, "typical")[:MAX_ROWS_PER_CLASS]
        means[index] = features[rows].mean(axis=0)
    return means


@lru_cache(maxsize=1)
def order_by_similarity(project: Project, classes: ClassOverview) -> list[int]:
    """Return all class ids as the leaves of a dendrogram, so that similar classes are adjacent."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import squareform

    class_ids = list(classes.summaries)
    if len(class_ids) < 3:
        return class_ids
    means = compute_class_means(project, classes, project.pool.identity)
    means = means * classes.snapshot.get_feature_scales(means.shape[1])
    distances = squareform(_compute_distances(means, means), checks=False)
    return [class_ids[index] for index in leaves_list(linkage(distances, "ward"))]


@lru_cache(maxsize=1)
def find_outliers(project: Project, classes: ClassOverview) -> list[Outlier]:
    """Return the unchecked images beyond Tukey's fence of distance to any class, farthest first."""
    snapshot = classes.snapshot
    # A tiny class has its own images as its mean, which would hide them.
    is_reference = [summary.size > MAX_TINY_CLASS_SIZE for summary in classes.summaries.values()]
    if not any(is_reference):
        return []
    class_ids = np.array(list(classes.summaries))[is_reference]
    features = project.pool.get_features()
    scales = snapshot.get_feature_scales(features.shape[1])
    means = compute_class_means(project, classes, project.pool.identity)[is_reference] * scales

    is_labelled = classes.get_labelled_mask()
    labelled_rows = np.flatnonzero(is_labelled)
    sample = np.random.default_rng(0).permutation(labelled_rows)[:MAX_OUTLIER_CANDIDATES]
    unchecked_rows = np.flatnonzero(is_labelled & ~snapshot.checked)
    uncertainty = 1 - snapshot.confidence[unchecked_rows]
    uncertain_indices = argsort_top_k(uncertainty, MAX_OUTLIER_CANDIDATES)
    rows: IndexArray = np.union1d(sample, unchecked_rows[uncertain_indices])
    distances = _compute_distances(features[rows] * scales, means)
    min_distances = distances.min(axis=1)
    lower, median, upper = np.quantile(min_distances[np.isin(rows, sample)], [0.25, 0.5, 0.75])
    is_outlier = min_distances > upper + TUKEY_FENCE_FACTOR * (upper - lower)

    outliers = []
    for index in np.flatnonzero(is_outlier & ~snapshot.checked[rows]).tolist():
        row = rows.item(index)
        class_id = snapshot.labels.item(row)
        nearest_columns = argsort_top_k(-distances[index], 2)
        nearest_ids = class_ids[nearest_columns].tolist()
        nearest_id = next((other for other in nearest_ids if other != class_id), None)
        distance = round(float(min_distances[index] / (median or 1)), 4)
        outliers.append(Outlier(row, distance, class_id, nearest_id))
    return sorted(outliers, key=lambda outlier: -outlier.distance)


def _compute_distances(first: Float32Array, second: Float32Array) -> Float32Array:
    """Return the (n, m) Euclidean distances between the rows of (n, d) and (m, d) arrays."""
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))
