"""One-versus-one SVMs with calibrated class probabilities."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from bfal_core.baselines.svm.kernels import Kernel
from bfal_core.baselines.svm.one_vs_one import Members, OneVsOneSvm
from bfal_core.baselines.svm.probabilities import compute_class_probabilities, fit_slope

MAX_TRAINING_ROWS = 3000  # Their Gram matrix is held in memory.
REFIT_GROWTH_FACTOR = 1.3  # The sigmoid is refitted when the labelled rows grow by this factor.


class CalibratedSvm:
    """Trained on `classes`, which are tuples of rows. `order` lists those rows, oldest first.

    `previous` is only a cache, and does not affect the result.
    """

    def __init__(
        self,
        pool: Float32Array,
        classes: Sequence[Members],
        order: Sequence[int],
        kernel: Kernel,
        previous: Self | None,
    ) -> None:
        self.trained_for = classes, order
        self.svm: OneVsOneSvm = OneVsOneSvm(
            pool, _limit_class_sizes(classes), kernel, previous.svm if previous else None
        )
        refit_count = int(np.log(len(order)) / np.log(REFIT_GROWTH_FACTOR))
        calibration_rows = set(order[: int(REFIT_GROWTH_FACTOR**refit_count)])
        subsets = (tuple(row for row in members if row in calibration_rows) for members in classes)
        self._fitted_on: list[Members] = _limit_class_sizes([rows for rows in subsets if rows])
        self.slope: float = (
            previous.slope
            if previous and previous._fitted_on == self._fitted_on
            else fit_slope(pool, self._fitted_on, kernel)
        )

    def map_predictions(
        self, points: Float32Array, summarize: Callable[[Float32Array, Float32Array], Float32Array]
    ) -> Float32Array:
        """Apply `summarize` to (m, k) probabilities and (k, k, m) decisions, chunk by chunk."""
        chunks = self.svm.iter_decision_chunks(points)
        return np.concatenate(
            [summarize(compute_class_probabilities(chunk, self.slope), chunk) for chunk in chunks]
        )

    def predict_probabilities(self, points: Float32Array) -> Float32Array:
        """Return the (m, k) class probabilities of (m, d) `points`."""
        return self.map_predictions(points, lambda probabilities, _: probabilities)

    def predict_top_two(self, points: Float32Array) -> IndexArray:
        """Return the (m, 2) indices of each point's two most probable classes."""
        return argsort_top_k(self.predict_probabilities(points), 2)


def _limit_class_sizes(classes: Sequence[Members]) -> list[Members]:
    """Trim the largest classes to their first and newest rows, to about MAX_TRAINING_ROWS."""
    sizes = np.sort([len(members) for members in classes])
    max_sizes = (MAX_TRAINING_ROWS - (sizes.cumsum() - sizes)) // np.arange(len(sizes), 0, -1)
    limit = max(1, int(max_sizes.max()))
    return [members[:1] + members[max(1, len(members) - limit + 1) :] for members in classes]
