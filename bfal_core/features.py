"""The pool's raw features, their blocks of columns, and their projection to points."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.kernel_projection import KernelProjection
from bfal_core.log import Basis, Metric
from bfal_core.projection import MAX_FIT_ROWS, PcaProjection, normalize_rows

Array = NDArray[np.floating]

# The projection and the inducing points are refitted after the pool has grown by these factors.
SMALL_POOL_GROWTH = 1.1
LARGE_POOL_GROWTH = 2.0
MIN_LARGE_POOL_ROWS = 5000
MAD_TO_STD = 1.4826
MIN_ERROR_DEVIATION = 0.02  # with few columns or rows, all reconstruction errors are near 0


class PoolFeatures:
    """Keeps the raw features, so that the projection can be refitted as the pool grows.

    Args:
        features: (n, d) rows, or the (n, n) kernel matrix if `is_kernel`.
        block_widths: the widths of consecutive blocks of columns, which sum to d.
    """

    def __init__(self, features: Array, block_widths: Sequence[int], is_kernel: bool) -> None:
        self.dimensions = features.shape[1]
        self.block_widths = tuple(block_widths)
        self._parts: list[Array] = []
        self._kernel_projection = KernelProjection(features) if is_kernel else None
        self.append(features)

    def append(self, features: Array) -> None:
        # A large array is not copied: it may be most of the memory, or a memory map.
        self._parts.append(features.copy() if len(features) < MAX_FIT_ROWS else features)

    def has_outgrown(self, basis: Basis | None) -> bool:
        """Return whether the pool has grown too much for `basis`, or has other features."""
        if basis is None or basis.count > len(self) or basis.width not in (None, self.dimensions):
            return True
        growth = SMALL_POOL_GROWTH if basis.count < MIN_LARGE_POOL_ROWS else LARGE_POOL_GROWTH
        return len(self) >= basis.count * growth

    @property
    def has_blocks(self) -> bool:
        return len(self.block_widths) > 1

    @property
    def prior_block_weights(self) -> tuple[float, ...]:
        """The weights before any answer, in proportion to the widths."""
        return tuple(width / self.dimensions for width in self.block_widths)

    def match_block_weights(self, metric: Metric | None) -> tuple[float, ...]:
        """Return the block weights of `metric`, or () if it has none for these blocks."""
        return metric.block_weights if metric and metric.block_widths == self.block_widths else ()

    def fit(self, row_count: int) -> Float32Array:
        """Fit the projection to the first `row_count` rows, and return the points of all rows."""
        rows = np.linspace(0, row_count - 1, min(row_count, MAX_FIT_ROWS)).astype(int)
        sample = self.get_rows(rows)
        self._fit_block_statistics(sample)
        self._projection = self._kernel_projection or PcaProjection(sample, self.get_scales())
        points, errors = zip(*map(self._projection.transform_with_errors, self._parts), strict=True)
        self._errors = np.concatenate(errors)
        self._median_error = np.median(self._errors[rows])
        deviation = MAD_TO_STD * np.median(np.abs(self._errors[rows] - self._median_error))
        self._error_deviation = max(float(deviation), MIN_ERROR_DEVIATION)
        return points[0] if len(points) == 1 else np.vstack(points)

    def project_appended(self) -> Float32Array:
        """Return the points of the rows that were last appended, without refitting."""
        points, errors = self._projection.transform_with_errors(self._parts[-1])
        self._errors = np.concatenate([self._errors, errors])
        return points

    def get_outlier_scores(self, rows: IndexArray | list[int] | slice) -> Float32Array:
        """Return the robust z-score of each row's reconstruction error.

        The principal components describe the common classes, so a rare class has high scores.
        """
        return np.asarray((self._errors[rows] - self._median_error) / self._error_deviation)

    def transform(self, features: Array) -> Float32Array:
        """Project (m, d) features to unit vectors, with the prior block weights."""
        return self._projection.transform(features)

    def get_rows(self, rows: IndexArray) -> Array:
        """Return the (m, d) raw features of `rows`."""
        starts = np.cumsum([0, *map(len, self._parts)])
        part_indices = np.searchsorted(starts, rows, side="right") - 1
        dtype = np.result_type(*{part.dtype for part in self._parts})
        features = np.empty((len(rows), self.dimensions), dtype)
        for index in np.unique(part_indices):
            is_in_part = part_indices == index
            features[is_in_part] = self._parts[index][rows[is_in_part] - starts[index]]
        return features

    def get_blocks(self, rows: IndexArray) -> list[Float32Array]:
        """Return, for each block, the (m, width) features of `rows`: centred, of unit length."""
        return list(map(normalize_rows, self._split_columns(self.get_rows(rows) - self._mean)))

    def get_scales(self, block_weights: Sequence[float] = ()) -> Float32Array:
        """Return (d,) column factors after which block variances are proportional to the weights.

        The default is `prior_block_weights`. The largest factor is 1.
        """
        scales = np.sqrt(
            np.array(block_weights or self.prior_block_weights) / self._block_variances
        )
        scales = scales / scales.max() if scales.any() else np.ones_like(scales)
        return np.repeat(scales, self.block_widths).astype(np.float32)

    def _fit_block_statistics(self, sample: Array) -> None:
        if (is_present := sample.any(axis=1)).any():
            sample = sample[is_present]
        self._mean = sample.mean(axis=0, dtype=np.float64)
        blocks = self._split_columns(sample)
        variances = np.array([block.var(axis=0, dtype=np.float64).sum() for block in blocks])
        is_constant = [(block == block[0]).all() for block in blocks]
        self._block_variances = np.where(is_constant, np.inf, variances)

    def _split_columns(self, features: Array) -> list[Array]:
        return np.split(features, np.cumsum(self.block_widths)[:-1], axis=1)

    def __len__(self) -> int:
        return sum(map(len, self._parts))
