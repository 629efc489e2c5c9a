"""The three margin strategies of Tong and Koller, on each row's two most probable classes."""

import numpy as np

from bfal_core.arrays import Float32Array, argsort_top_k
from bfal_core.baselines.svm.lookahead import compute_lookahead_margins
from bfal_core.baselines.svm_strategy import SvmStrategy


class SimpleMargin(SvmStrategy):
    """Selects the row nearest to the decision boundary."""

    def score_points(self, points: Float32Array) -> Float32Array:
        return self.compute_uncertainty(points)

    def compute_uncertainty(self, points: Float32Array) -> Float32Array:
        """Return the (m,) negated distances of (m, d) `points` from their decision boundaries."""
        margins = self.model.svm.compute_margins()

        def compute_scores(probabilities: Float32Array, decisions: Float32Array) -> Float32Array:
            best, second = argsort_top_k(probabilities, 2).T
            outputs = decisions[best, second, np.arange(len(best))]
            return np.asarray(-np.abs(outputs) * margins[best, second])

        return self.model.map_predictions(points, compute_scores)


class MaxMinMargin(SimpleMargin):
    """Selects the row that leaves the widest margin under the worse of its two labels.

    The margin measures the version space, so a wide one for either label means an even split.
    """

    is_expensive = True

    def score_points(self, points: Float32Array) -> Float32Array:
        top_two = self.model.predict_top_two(points)
        margins = compute_lookahead_margins(self.model.svm, points, top_two)
        return np.asarray(margins.min(axis=1))


class RatioMargin(SimpleMargin):
    """Selects the row whose two labels leave margins with the ratio closest to 1."""

    is_expensive = True

    def score_points(self, points: Float32Array) -> Float32Array:
        top_two = self.model.predict_top_two(points)
        margins = compute_lookahead_margins(self.model.svm, points, top_two)
        return np.asarray(margins.min(axis=1) / margins.max(axis=1))
