"""The prior covariance: a weighted sum of an RBF kernel and a graph kernel."""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bfal_core.arrays import (
    Float32Array,
    Float64Array,
    IndexArray,
    argsort_top_k,
    split_into_chunks,
)
from bfal_core.hyperparameters import Hyperparameters

NEIGHBOUR_COUNT = 32
SCALE_NEIGHBOUR_RANK = 10  # the neighbour whose distance sets the length scale


def compute_squared_distances(points: Float32Array, others: Float32Array) -> Float32Array:
    """Return the (..., m, n) squared distances between two sets of unit vectors."""
    distances: Float32Array = points @ np.swapaxes(others, -1, -2)
    distances *= -2
    distances += 2
    return np.maximum(distances, 0, out=distances)


def find_nearest_neighbours(points: Float32Array) -> tuple[IndexArray, Float32Array]:
    """Return each point's (n, k) nearest neighbours, itself first, and their squared distances."""
    neighbours = []
    distances = []
    for chunk in split_into_chunks(len(points), 256):
        similarities = points[chunk] @ points.T
        np.fill_diagonal(similarities[:, chunk], 2)
        nearest = argsort_top_k(similarities, NEIGHBOUR_COUNT)
        neighbours.append(nearest)
        distances.append(np.maximum(2 - 2 * np.take_along_axis(similarities, nearest, axis=1), 0))
    return np.vstack(neighbours), np.vstack(distances)


def get_local_scales(distances: Float32Array) -> Float32Array:
    """Return each point's squared distance to its neighbour of rank SCALE_NEIGHBOUR_RANK."""
    return distances[:, min(SCALE_NEIGHBOUR_RANK, distances.shape[1] - 1)]


def get_median_scale(distances: Float32Array) -> float:
    """Return s, the median of the local scales."""
    return max(float(np.median(get_local_scales(distances))), 1e-3)


def rbf_kernel(squared_distances: Float32Array, scale: float) -> Float32Array:
    """Return exp(-d^2 / sqrt(2 s)), whose width lies between `scale` and the pool's diameter."""
    return np.asarray(np.exp(squared_distances * np.float32(-1 / np.sqrt(2 * scale))))


def compute_prior_covariance(
    points: Float32Array, graph: sparse.csr_array, scale: float, hyperparameters: Hyperparameters
) -> Float32Array:
    """Return the (n, n) matrix K = a K_graph + (1 - a) K_rbf, with a = `graph_kernel_weight`."""
    covariance = compute_graph_kernel(graph, hyperparameters.laplacian_regularization)
    rbf_weight = 1 - hyperparameters.graph_kernel_weight
    for chunk in split_into_chunks(len(points), 64):
        rbf = rbf_kernel(compute_squared_distances(points[chunk], points), scale)
        covariance[chunk] += rbf_weight * (rbf - covariance[chunk])
    np.fill_diagonal(covariance, 1)
    return covariance


def compute_graph_kernel(graph: sparse.csr_array, regularization: float) -> Float32Array:
    """Return (L + regularization * I)^-2 with a unit diagonal. L is the normalized Laplacian."""
    count = graph.shape[0]
    if count == 1:
        return np.ones((1, 1), np.float32)
    inverse_root_degrees = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    adjacency = inverse_root_degrees @ graph @ inverse_root_degrees
    laplacian = sparse.eye_array(count) * (1 + regularization) - adjacency
    precision = (laplacian @ laplacian).astype(np.float32).toarray(order="F")
    # A constant far below rounding keeps the factor free of subnormal numbers, which are slow.
    precision += np.float32(1e-14)
    cholesky_factor, _ = lapack.spotrf(precision, overwrite_a=True)
    kernel = lapack.spotri(cholesky_factor, overwrite_c=True)[0].T
    inverse_std = np.diag(kernel) ** -0.5
    kernel *= inverse_std
    kernel *= inverse_std[:, None]
    for chunk in split_into_chunks(count, 128):  # LAPACK fills one triangle
        kernel[: chunk.start, chunk] = kernel[chunk, : chunk.start].T
        kernel[chunk, chunk] += np.tril(kernel[chunk, chunk], -1).T
    return np.asarray(kernel)


def build_sparse_rows(
    columns: IndexArray, values: Float32Array | Float64Array, column_count: int
) -> sparse.csr_array:
    """Return the sparse matrix whose row i has the (m, k) `values[i]` at `columns[i]`."""
    row_count, row_length = columns.shape
    row_starts = np.arange(row_count + 1) * row_length
    shape = (row_count, column_count)
    return sparse.csr_array((values.ravel(), columns.ravel(), row_starts), shape)


def build_neighbour_graph(
    neighbours: IndexArray, weights: Float32Array | Float64Array
) -> sparse.csr_array:
    """Return the symmetric adjacency matrix for (n, k) neighbours and their edge weights."""
    directed = build_sparse_rows(neighbours, weights, len(neighbours))
    return directed + directed.T


def compute_edge_weights(distances: Float32Array, perplexity: float) -> Float32Array:
    """Return (n, k) weights exp(-beta d^2) that sum to 1 in each row.

    As in t-SNE, bisection finds the beta that gives each row the requested perplexity.
    """
    excess = distances - distances[:, :1]
    log_beta = np.zeros((len(distances), 1), np.float32)
    for step in 6 * 0.5 ** np.arange(14, dtype=np.float32):
        weights = np.exp(-np.minimum(excess * np.exp(log_beta), 20))
        weights /= weights.sum(axis=1, keepdims=True)
        entropy = -(weights * np.log(weights)).sum(axis=1, keepdims=True)
        log_beta += np.where(entropy > np.log(perplexity), step, -step)
    return np.asarray(weights)
