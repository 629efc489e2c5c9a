"""Uncertainty sampling, and random sampling as its control."""

from scipy.special import entr

from bfal_core.arrays import Float32Array
from bfal_core.baselines.svm_strategy import SvmStrategy


class BestVersusSecondBest(SvmStrategy):
    """Selects the row with the smallest gap between its two highest class probabilities."""

    def score_points(self, points: Float32Array) -> Float32Array:
        return self.compute_uncertainty(points)


class Entropy(SvmStrategy):
    """Selects the row whose class probabilities have the highest entropy."""

    def score_points(self, points: Float32Array) -> Float32Array:
        return self.model.map_predictions(
            points, lambda probabilities, _: entr(probabilities).sum(axis=1)
        )


class Random(BestVersusSecondBest):
    """Selects rows uniformly at random, and by BvSB after `switch_after` labelled rows."""

    def get_random_fraction(self) -> float:
        return super().get_random_fraction() if self.has_switched else 1
