"""Inducing points: a bounded subset of the rows, from which all others are interpolated."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array, IndexArray, argsort_top_k, split_into_chunks
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.model.kernel import (
    build_sparse_rows,
    compute_squared_distances,
    find_nearest_neighbours,
    get_median_scale,
    rbf_kernel,
)

MAX_MASS_SAMPLE = 50_000  # rows from which the size of each cell is estimated
CANDIDATES_PER_POINT = 8
FARTHEST_POINT_ROUNDS = 10
MIN_BURST_COUNT = 100
MIN_OUTLIER_SCORE = 3.0


@dataclass(frozen=True)
class Interpolation:
    """m points, each as a weighted sum of inducing points."""

    cells: IndexArray  # (m,) the nearest inducing point
    weights: Float32Array  # (m, k) on that point's neighbours, itself first
    residual: Float32Array  # (m,) unexplained variance: 0 at an inducing point, 1 if missing

    def __getitem__(self, rows: IndexArray | list[int] | slice) -> Interpolation:
        return Interpolation(self.cells[rows], self.weights[rows], self.residual[rows])


class InducingPoints:
    """Inducing points among the first rows of `pool`, which have `outlier_scores`.

    In a small pool, nearly all rows are inducing points.

    Attributes:
        rows: (n,) their rows in the pool.
        points: (n, d) their unit vectors.
        neighbours: (n, k) the nearest inducing points of each, itself first.
        mass: (n,) the number of rows in each one's cell.
    """

    def __init__(
        self,
        pool: Float32Array,
        outlier_scores: Float32Array,
        seed: int,
        hyperparameters: Hyperparameters,
    ) -> None:
        self._hyperparameters = hyperparameters
        row_count = len(outlier_scores)
        rng = np.random.default_rng(seed)
        self.rows = _select_rows(pool[:row_count], outlier_scores, rng, hyperparameters)
        self.neighbours, distances = find_nearest_neighbours(pool[self.rows])
        if (is_duplicate := self._find_duplicates(distances, row_count)).any():
            self.rows = self.rows[~is_duplicate]
            self.neighbours, distances = find_nearest_neighbours(pool[self.rows])
        self.points = pool[self.rows]
        self._scale = get_median_scale(distances)
        self.pool = pool[:0]
        self._cache = self._allocate_interpolation(0)
        self.extend_pool(pool)

    def extend_pool(self, pool: Float32Array) -> None:
        """Replace the pool by a longer one. A row is interpolated when it is first needed."""
        previous = self._cache
        self._cache = self._allocate_interpolation(len(pool))
        self._store_interpolation(np.arange(len(self.pool)), previous)
        self.pool = pool
        identity = Interpolation(
            cells=np.arange(len(self.rows)),
            weights=np.eye(1, self.neighbours.shape[1], dtype=np.float32),
            residual=np.zeros(len(self.rows), np.float32),
        )
        self._store_interpolation(self.rows, identity)
        other_rows = np.delete(np.arange(len(pool)), self.rows)
        self._mass_sample = other_rows[:: 1 + len(other_rows) // MAX_MASS_SAMPLE]
        self._sample_weight = len(other_rows) / max(len(self._mass_sample), 1)
        self.mass = self.compute_mass(np.ones(len(pool), bool))

    def compute_mass(self, mask: BoolArray) -> Float32Array:
        """Estimate how many of the rows in `mask` lie in each inducing point's cell."""
        sample = self.get_interpolation(self._mass_sample[mask[self._mass_sample]])
        counts = np.bincount(sample.cells, sample.residual < 1, len(self.rows))
        return np.asarray(mask[self.rows] + self._sample_weight * counts, np.float32)

    def get_interpolation(self, rows: IndexArray | list[int] | slice) -> Interpolation:
        """Return the interpolation of rows of the pool. A slice must start at row 0."""
        if (is_new := self._cache.cells[rows] < 0).any():
            new_rows = np.flatnonzero(is_new) if isinstance(rows, slice) else np.array(rows)[is_new]
            for chunk in split_into_chunks(len(new_rows), 250_000):
                interpolation = self.interpolate_points(self.pool[new_rows[chunk]])
                self._store_interpolation(new_rows[chunk], interpolation)
        return self._cache[rows]

    def interpolate_points(self, points: Float32Array) -> Interpolation:
        """Krige (m, d) points from their cell's neighbours: w = (K + nugget I)^-1 k."""
        result = self._allocate_interpolation(len(points))
        for chunk in split_into_chunks(len(points), 256):
            result.cells[chunk] = (points[chunk] @ self.points.T).argmax(axis=1)
        for cell, indices in group_by_cell(result.cells):
            neighbour_points = self.points[self.neighbours[cell]]
            distances = compute_squared_distances(points[indices], neighbour_points)
            covariance = rbf_kernel(distances, self._scale)
            weights = covariance @ self._inverse_kernels[cell]
            result.weights[indices] = weights
            result.residual[indices] = np.clip(1 - (weights * covariance).sum(axis=1), 1e-3, 0.999)
        is_missing = ~points.any(axis=1)
        result.weights[is_missing] = 0
        result.residual[is_missing] = 1
        return result

    def interpolate_values(
        self, interpolation: Interpolation, values: Float32Array
    ) -> Float32Array:
        """Return the (m, j) interpolation of (inducing points, j) `values`."""
        cells = interpolation.cells
        if len(cells) > 64 and interpolation.residual.any():
            weights = interpolation.weights
            matrix = build_sparse_rows(self.neighbours[cells], weights, len(self.rows))
            return np.asarray(matrix @ values)
        result: Float32Array = values[cells]
        indices: list[int] = np.flatnonzero(interpolation.residual).tolist()
        for index in indices:
            nodes: IndexArray = self.neighbours[int(cells[index])]
            row_weights: Float32Array = interpolation.weights[index]
            node_values: Float32Array = values[nodes]
            result[index] = row_weights @ node_values
        return result

    @cached_property
    def _inverse_kernels(self) -> Float32Array:
        points = self.points[self.neighbours]
        kernels = rbf_kernel(compute_squared_distances(points, points), self._scale)
        nugget = self._hyperparameters.kriging_nugget * np.eye(kernels.shape[1])
        return np.asarray(np.linalg.inv(kernels + nugget), np.float32)

    def _find_duplicates(self, distances: Float32Array, row_count: int) -> BoolArray:
        """Mark copies of earlier points, and near copies too if the pool consists of bursts.

        In such a pool every burst would otherwise look like a class. A thin sample of a large pool
        separates the bursts by itself.
        """
        hyperparameters = self._hyperparameters
        is_earlier = self.neighbours < np.arange(len(self.neighbours))[:, None]
        is_close = distances < hyperparameters.near_duplicate_ratio * distances[:, -1:]
        is_near_copy = (is_earlier & is_close).any(axis=1)
        has_bursts = (
            row_count <= 4 * hyperparameters.max_inducing_points
            and is_near_copy.mean() > hyperparameters.min_burst_fraction
            and (~is_near_copy).sum() >= MIN_BURST_COUNT
        )
        is_copy = (is_earlier & (distances < 1e-6)).any(axis=1)
        return np.asarray(is_near_copy if has_bursts else is_copy)

    def _allocate_interpolation(self, count: int) -> Interpolation:
        weights = np.empty((count, self.neighbours.shape[1]), np.float32)
        return Interpolation(np.full(count, -1), weights, np.empty(count, np.float32))

    def _store_interpolation(self, rows: IndexArray, interpolation: Interpolation) -> None:
        self._cache.cells[rows] = interpolation.cells
        self._cache.weights[rows] = interpolation.weights
        self._cache.residual[rows] = interpolation.residual


def group_by_cell(cells: IndexArray) -> list[tuple[int, IndexArray]]:
    """Return each distinct value of `cells` with the indices at which it occurs."""
    order = np.argsort(cells.astype(np.int16), kind="stable")  # 16 bits select a radix sort
    counts = np.bincount(cells)
    distinct = np.flatnonzero(counts)
    groups = np.split(order, counts[distinct].cumsum()[:-1])
    return list(zip(distinct.tolist(), groups, strict=False))


def _select_rows(
    points: Float32Array,
    outlier_scores: Float32Array,
    rng: np.random.Generator,
    hyperparameters: Hyperparameters,
) -> IndexArray:
    """Sample rows uniformly, and add two kinds of outlier, since rare classes are among those.

    They are the rows with the highest `outlier_scores`, and the rows farthest from those chosen.
    """
    max_count = hyperparameters.max_inducing_points
    rows = rng.choice(len(points), min(len(points), CANDIDATES_PER_POINT * max_count), False)
    rows = rows[points[rows].any(axis=1)]
    if len(rows) <= max_count:
        return np.sort(rows) if len(rows) else np.zeros(1, np.int64)
    batch_size = int(max_count * hyperparameters.outlier_fraction) // FARTHEST_POINT_ROUNDS
    outliers = argsort_top_k(outlier_scores, batch_size * FARTHEST_POINT_ROUNDS // 2)
    outliers = outliers[outlier_scores[outliers] > MIN_OUTLIER_SCORE]
    rows = np.concatenate([outliers, rows[~np.isin(rows, outliers)]])
    batch_size -= len(outliers) // FARTHEST_POINT_ROUNDS
    candidates = points[rows]
    batches: list[IndexArray] = [np.arange(max_count - FARTHEST_POINT_ROUNDS * batch_size)]
    max_similarity = np.full(len(rows), -1, np.float32)
    for _ in range(FARTHEST_POINT_ROUNDS if batch_size else 0):
        newest = candidates[batches[-1]].T
        for chunk in split_into_chunks(len(rows), 256):
            similarity = (candidates[chunk] @ newest).max(axis=1)
            max_similarity[chunk] = np.maximum(max_similarity[chunk], similarity)
        max_similarity[batches[-1]] = np.inf
        jitter = 0.05 * rng.random(len(rows))  # spreads one batch over several distant regions
        batches.append(argsort_top_k(jitter - max_similarity, batch_size))
    return np.sort(rows[np.concatenate(batches)])
