"""The Gaussian process's posterior at the inducing points, updated in closed form.

Each class has a latent function, observed as 1 at its members and 0 at those of other classes.
All share one kernel, and so one covariance (Rasmussen and Williams 2006, section 2.2):

    mean = K_.o (K_oo + N)^-1 Y        covariance = K - K_.o (K_oo + N)^-1 K_o.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from bfal_core.arrays import Float32Array, Float64Array, IndexArray, split_into_chunks
from bfal_core.model.inducing import InducingPoints

MAX_DEFERRED_UPDATES = 32  # rank-one updates that a stripe of the covariance accumulates
MAX_FLOAT64_POINTS = 1000  # up to here, double precision costs nothing
BATCH_SIZE = 256


class Observation(NamedTuple):
    """A row's target for each class id (0 if absent), and 1 / its noise variance."""

    targets: Mapping[int, float]
    precision: float


UNOBSERVED = Observation({}, 0.0)


class Posterior:
    """Supports adding, changing and removing observations, in any order, at constant cost.

    Attributes:
        columns: the column of each class id.
        representative_rows: each column's longest-standing member.
        mean: (inducing points, classes).
        variance: (inducing points,).
        version: increases whenever the mean changes.
        drift: (inducing points,) bounds the change of the mean since its reader last reset it.
    """

    def __init__(
        self, inducing: InducingPoints, prior_covariance: Float32Array, noise_variance: float
    ) -> None:
        """`prior_covariance` is overwritten."""
        count = len(inducing.rows)
        dtype: Any = np.float64 if count <= MAX_FLOAT64_POINTS else np.float32
        self.inducing = inducing
        self.observations: dict[int, Observation] = {}
        self.columns: dict[int, int] = {}
        self.representative_rows: list[int] = []
        self.mean: Float32Array = np.zeros((count, 0), dtype)
        self.variance = np.ones(count, dtype)
        self.drift = np.zeros(count, np.float32)
        self.version = 0
        self._noise_variance = noise_variance
        # The covariance is _base - _left.T @ _right.
        self._base = prior_covariance.astype(dtype, copy=False)
        self._left, self._right = np.zeros((2, MAX_DEFERRED_UPDATES, count), dtype)
        self._next_slot = 0

    def set_classes(self, class_ids: list[int]) -> IndexArray:
        """Give each class a column. Returns the previous column of each, or -1 for a new class."""
        previous = np.array([self.columns.get(class_id, -1) for class_id in class_ids], np.int64)
        self.mean = reorder_columns(self.mean, previous)
        self.version += 1
        self.columns = {class_id: column for column, class_id in enumerate(class_ids)}
        return previous

    def get_full_precision(self, rows: IndexArray | list[int]) -> Float32Array:
        """Return the (m,) precision that each row has as a confirmed member."""
        return 1 / (self._noise_variance + self.inducing.get_interpolation(rows).residual)

    def interpolate_values(
        self, rows: IndexArray | list[int], values: Float32Array
    ) -> Float32Array:
        """Return (inducing points, j) `values` at the rows: (m, j)."""
        return self.inducing.interpolate_values(self.inducing.get_interpolation(rows), values)

    def get_cross_covariance(self, rows: IndexArray | list[int]) -> Float32Array:
        """Return the (m, inducing points) posterior covariance."""
        covariance = self.interpolate_values(rows, self._base)
        _add_product(covariance, -self.interpolate_values(rows, self._left.T).T, self._right)
        return covariance

    def get_variance(self, rows: IndexArray | list[int], approximate: bool = False) -> Float32Array:
        """Return the (m,) posterior variance, without the interpolation residual.

        With `approximate`, an unobserved row gets the variance of its cell.
        """
        interpolation = self.inducing.get_interpolation(rows)
        variance = self.variance[interpolation.cells]
        indices = np.flatnonzero(interpolation.residual)
        if approximate and len(indices):
            indices = indices[[rows[i] in self.observations for i in indices.tolist()]]
        if len(indices):
            nodes = self.inducing.neighbours[interpolation.cells[indices]]
            weights = interpolation.weights[indices]
            left = (self._left[:, nodes] * weights).sum(axis=2)
            right = (self._right[:, nodes] * weights).sum(axis=2)
            base = self._base[nodes[:, :, None], nodes[:, None]]
            quadratic_form = np.einsum("mi,mi->m", (base @ weights[:, :, None])[..., 0], weights)
            variance[indices] = quadratic_form - (left * right).sum(axis=0)
        return variance

    def average_rows(
        self, rows: list[int], weights: Float32Array
    ) -> tuple[IndexArray, Float32Array]:
        """Express a weighted mean of rows as inducing points and their weights."""
        interpolation = self.inducing.get_interpolation(rows)
        node_weights = interpolation.weights * (weights / weights.sum())[:, None]
        if not interpolation.residual.any():
            return interpolation.cells, node_weights[:, 0]
        neighbours = self.inducing.neighbours[interpolation.cells]
        totals = np.bincount(neighbours.ravel(), node_weights.ravel())
        nodes = np.flatnonzero(totals)
        return nodes, totals[nodes].astype(np.float32)

    def get_weighted_cross_covariance(
        self, nodes: IndexArray, weights: Float32Array
    ) -> Float32Array:
        """Return the (inducing points,) covariance with a weighted sum of inducing points."""
        deferred = self._left[:, nodes] @ weights @ self._right
        return np.asarray(weights @ self._base[nodes] - deferred)

    def compute_update_coefficients(self, rows: list[int]) -> tuple[Float32Array, Float32Array]:
        """Return (m,) a and (m, classes) b, which give the effect of confirming a row.

        If row i were confirmed as class c, mean[j] would change by cov(i, j) * (a[i] e_c + b[i]).
        """
        precision, information = self.get_natural_parameters(rows)
        full_precision = self.get_full_precision(rows)
        added_precision = full_precision - precision
        scale = 1 / (1 + added_precision * self.get_variance(rows))
        offsets = -information - added_precision[:, None] * self.interpolate_values(rows, self.mean)
        return full_precision * scale, offsets * scale[:, None]

    def get_natural_parameters(
        self, rows: IndexArray | list[int]
    ) -> tuple[Float32Array, Float32Array]:
        """Return each row's (m,) precision, and (m, classes) precision times targets."""
        observations = [self.observations.get(row, UNOBSERVED) for row in rows]
        precision, information = self._to_natural_parameters(observations)
        return precision.astype(np.float32), information.astype(np.float32)

    def set_observations(self, observations: Mapping[int, Observation]) -> None:
        """Replace the observations of these rows. UNOBSERVED removes one."""
        current = self.observations
        rows = [row for row, new in observations.items() if new != current.get(row, UNOBSERVED)]
        for chunk in split_into_chunks(len(rows), BATCH_SIZE):
            self._apply_update(rows[chunk], [observations[row] for row in rows[chunk]])
        for row in rows:
            current[row] = observations[row]
            if not current[row].precision:
                del current[row]

    def _to_natural_parameters(
        self, observations: list[Observation]
    ) -> tuple[Float64Array, Float64Array]:
        information = np.zeros((len(observations), len(self.columns)))
        for i, (targets, precision) in enumerate(observations):
            for class_id, target in targets.items():
                if class_id in self.columns:
                    information[i, self.columns[class_id]] = target * precision
        return np.array([observation.precision for observation in observations]), information

    def _apply_update(self, rows: list[int], observations: list[Observation]) -> None:
        """Apply the Woodbury identity for a change of precision P, which may be negative.

        With C = cov(rows, .), M = (I + P cov(rows, rows))^-1 and the change of information h:
        mean += C^T M (h - P mean[rows]), and covariance -= C^T M P C.
        """
        previous = [self.observations.get(row, UNOBSERVED) for row in rows]
        old_precision, old_information = self._to_natural_parameters(previous)
        new_precision, new_information = self._to_natural_parameters(observations)
        added_precision = (new_precision - old_precision)[:, None]
        cross = self.get_cross_covariance(rows)
        block = self.interpolate_values(rows, np.ascontiguousarray(cross.T)).astype(np.float64)
        # Rounding makes the block asymmetric, and each removal would amplify that error.
        inverse = np.linalg.inv(np.eye(len(rows)) + added_precision * (block + block.T) / 2)
        row_means = self.interpolate_values(rows, self.mean)
        steps = inverse @ (new_information - old_information - added_precision * row_means)
        steps = steps.astype(cross.dtype)
        _add_product(self.mean, cross, steps)
        self.version += 1
        self.drift += np.abs(steps).max(axis=1, initial=0) @ np.abs(cross)
        if not added_precision.any():
            return
        gain = (inverse * added_precision.T).astype(cross.dtype) @ cross
        self.variance -= np.einsum("ij,ij->j", cross, gain)
        if len(rows) > MAX_DEFERRED_UPDATES:
            _add_product(self._base, cross, -gain)
        else:
            for left, right in zip(cross, gain, strict=True):
                self._defer_update(left, right)

    def _defer_update(self, left: Float32Array, right: Float32Array) -> None:
        """Store a rank-one update, and flush one stripe, so that no step rewrites the matrix."""
        slot = self._next_slot
        self._next_slot = (slot + 1) % MAX_DEFERRED_UPDATES
        start = slot * len(left) // MAX_DEFERRED_UPDATES
        stripe = slice(start, (slot + 1) * len(left) // MAX_DEFERRED_UPDATES)
        _add_product(self._base[stripe], -self._left[:, stripe], self._right)
        self._left[:, stripe] = 0
        self._left[slot] = left
        self._right[slot] = right


def reorder_columns(table: Float32Array, columns: IndexArray) -> Float32Array:
    """Return `table[:, columns]`, with zeros where a column is -1."""
    width = table.shape[1]
    if not width:
        return np.zeros((len(table), len(columns)), table.dtype)
    if len(columns) >= width and (columns[:width] == np.arange(width)).all():
        return np.pad(table, ((0, 0), (0, len(columns) - width)))
    table = table.take(columns, axis=1)
    table[:, columns < 0] = 0
    return table


def _add_product(matrix: Float32Array, left: Float32Array, right: Float32Array) -> None:
    """Compute matrix += left.T @ right, without a temporary of the matrix's size."""
    if matrix.size:
        gemm = blas.get_blas_funcs("gemm", (matrix,))
        gemm(1, right.T, left.T, beta=1, c=matrix.T, trans_b=True, overwrite_c=True)
