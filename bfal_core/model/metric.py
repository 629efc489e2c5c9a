"""Metric learning: the space in which the kernel measures distances between inducing points."""

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.log import Metric
from bfal_core.model.inducing import InducingPoints
from bfal_core.model.kernel import SCALE_NEIGHBOUR_RANK, find_nearest_neighbours
from bfal_core.projection import PcaProjection, normalize_rows
from bfal_core.state import LearnerState

SMOOTHING_NEIGHBOUR_COUNT = 5


def embed_inducing_points(
    state: LearnerState, inducing: InducingPoints, metric: Metric | None
) -> Float32Array:
    """Return the inducing points as unit vectors under `metric`.

    Without a metric, differences between neighbours are whitened, since neighbours are mostly of
    one class. With one, the feature blocks are weighted, differences within classes are whitened,
    and each point moves towards the mean of its neighbours.
    """
    hyperparameters = state.hyperparameters
    points = inducing.points
    if state.options.kernel == "precomputed":
        return points
    if metric is None or not metric.rows:
        shrinkage = hyperparameters.neighbour_shrinkage
        axes = fit_neighbour_whitening(points, inducing.neighbours, shrinkage)
        return normalize_rows(points @ axes)

    metric_rows = np.array(metric.rows)
    metric_points = state.points[metric_rows]
    if block_weights := state.features.match_block_weights(metric):
        features = state.features.get_rows(inducing.rows)
        projection = PcaProjection(features, state.features.get_scales(block_weights))
        points = projection.transform(features)
        metric_points = projection.transform(state.features.get_rows(metric_rows))
    axes = fit_class_whitening(metric_points, metric, hyperparameters.class_shrinkage)
    points = normalize_rows(points @ axes)
    neighbours = find_nearest_neighbours(points)[0][:, 1 : SMOOTHING_NEIGHBOUR_COUNT + 1]
    neighbour_means = points[neighbours].sum(axis=1) / SMOOTHING_NEIGHBOUR_COUNT
    return normalize_rows(points + hyperparameters.neighbour_smoothing * neighbour_means)


def fit_neighbour_whitening(
    points: Float32Array, neighbours: IndexArray, shrinkage: float
) -> Float32Array:
    """Return the (d, d) matrix that whitens the differences between neighbouring points."""
    differences = points[neighbours[:, 1 : SCALE_NEIGHBOUR_RANK + 1]] - points[:, None]
    differences = differences.reshape(-1, points.shape[1])
    return _compute_whitening(differences.T @ differences, shrinkage)


def fit_class_whitening(points: Float32Array, metric: Metric, shrinkage: float) -> Float32Array:
    """Return the (d, d) matrix that whitens the within-class scatter of `metric.rows`' points."""
    weights = np.array(metric.probabilities, np.float32) + 1e-6
    weights /= weights.sum()
    class_indices = np.unique(metric.classes, return_inverse=True)[1]
    centroids = np.zeros((class_indices.max() + 1, points.shape[1]), np.float32)
    np.add.at(centroids, class_indices, points * weights[:, None])
    centroids /= np.bincount(class_indices, weights)[:, None]
    residuals = points - centroids[class_indices]
    return _compute_whitening((residuals.T * weights) @ residuals, shrinkage)


def _compute_whitening(scatter: Float32Array, shrinkage: float) -> Float32Array:
    """Return V (L + shrinkage * typical eigenvalue)^-1/2, for scatter = V L V^T."""
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    eigenvalues = np.maximum(eigenvalues, 1e-6)
    typical_eigenvalue = eigenvalues @ eigenvalues / eigenvalues.sum()
    whitening = eigenvectors / np.sqrt(eigenvalues + shrinkage * typical_eigenvalue)
    return np.asarray(whitening, np.float32)
