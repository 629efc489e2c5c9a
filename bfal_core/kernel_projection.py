"""Kernel PCA: embed a precomputed kernel as points whose dot products reproduce it."""

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import Float32Array
from bfal_core.projection import normalize_rows

MAX_ROWS = 10_000  # The eigendecomposition takes O(n^3) time.


class KernelProjection:
    """Fits an (n, n) kernel, normalized to a unit diagonal, without its negative eigenvalues."""

    def __init__(self, kernel: NDArray[np.floating]) -> None:
        row_count, self.dimensions = kernel.shape
        if row_count != self.dimensions or row_count > MAX_ROWS:
            raise ValueError(
                f"a precomputed kernel must be square, with at most {MAX_ROWS:,} rows; "
                f"got shape {kernel.shape}"
            )
        matrix = kernel.astype(np.float64)
        if np.abs(matrix - matrix.T).max() > 1e-3 * np.abs(matrix).max():
            raise ValueError("a precomputed kernel must be symmetric")
        if matrix.diagonal().min() <= 0:
            raise ValueError("a precomputed kernel must have a positive diagonal, unlike distances")
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        kept = np.flatnonzero(eigenvalues > 1e-7 * eigenvalues[-1])[::-1]
        self._axes = eigenvectors[:, kept] / np.sqrt(eigenvalues[kept] * eigenvalues[-1])

    def transform(self, kernel: NDArray[np.floating]) -> Float32Array:
        """Map (m, n) kernel values against the fitted rows to m unit vectors."""
        return normalize_rows(kernel @ self._axes)

    def transform_with_errors(
        self, kernel: NDArray[np.floating]
    ) -> tuple[Float32Array, Float32Array]:
        """Return the unit vectors, and (m,) reconstruction errors, which are 0."""
        return self.transform(kernel), np.zeros(len(kernel), np.float32)
