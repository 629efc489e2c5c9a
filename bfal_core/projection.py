"""Projection of feature vectors to unit vectors whose dot product measures similarity."""

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import Float32Array, split_into_chunks

MAX_DIMENSIONS = 128
MAX_FIT_ROWS = 20_000
MAX_EXACT_COLUMNS = 1200  # an eigendecomposition of more takes seconds


def normalize_rows(vectors: NDArray[np.floating]) -> Float32Array:
    """Scale each vector along the last axis to unit length. Zero vectors stay zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


class PcaProjection:
    """Centres rows, keeps their leading principal components and scales them to unit length.

    A row of zeros stands for missing features. It stays zero, so it is similar to no other row.

    Args:
        features: (n, d) rows to fit.
        column_scales: (d,) factor applied to each centred column.
    """

    def __init__(self, features: NDArray[np.floating], column_scales: Float32Array) -> None:
        self._zero_is_missing = features.shape[1] > 2 and features.any()
        if self._zero_is_missing:
            features = features[features.any(axis=1)]
        sample = features.astype(np.float64)
        max_magnitude = np.abs(features).max().item() or 1.0  # prevents float32 overflow
        self._centre = sample.mean(axis=0).astype(np.result_type(features.dtype, np.float32))
        sample -= self._centre
        self._column_scales = (column_scales / np.float64(max_magnitude)).astype(self._centre.dtype)
        sample *= self._column_scales
        self._axes = _compute_principal_axes(sample)

    def transform(self, features: NDArray[np.floating]) -> Float32Array:
        """Project (m, d) features to (m, at most MAX_DIMENSIONS) unit vectors."""
        return self.transform_with_errors(features)[0]

    def transform_with_errors(
        self, features: NDArray[np.floating]
    ) -> tuple[Float32Array, Float32Array]:
        """Return the unit vectors, and the (m,) fraction of each row's energy that they lose."""
        points = np.empty((len(features), self._axes.shape[1]), np.float32)
        errors = np.empty(len(features), np.float32)
        for chunk in split_into_chunks(len(features)):
            centred = features[chunk] - self._centre
            centred *= self._column_scales
            centred = centred.astype(np.float32, copy=False)
            if self._zero_is_missing:
                centred[~features[chunk].any(axis=1)] = 0
            projected = centred @ self._axes
            points[chunk] = normalize_rows(projected)
            energy = np.vecdot(centred, centred)
            errors[chunk] = (energy - np.vecdot(projected, projected)) / np.maximum(energy, 1e-24)
        return points, errors


def _compute_principal_axes(centred: NDArray[np.floating]) -> Float32Array:
    """Return the (d, at most MAX_DIMENSIONS) leading right singular vectors of `centred`."""
    if centred.shape[1] <= MAX_EXACT_COLUMNS:
        axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :MAX_DIMENSIONS]
        return np.asarray(axes, np.float32)
    from sklearn.utils.extmath import randomized_svd  # scikit-learn takes a second to import

    _, _, axes = randomized_svd(
        centred.astype(np.float32), MAX_DIMENSIONS, n_oversamples=64, n_iter=2, random_state=0
    )
    return np.asarray(axes.T, np.float32)
