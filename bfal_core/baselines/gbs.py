"""Generalized binary search: the image that splits the weight of the hypotheses most evenly.

A hypothesis tells an image's two likeliest classes apart. One that contradicts a label is not
eliminated but loses weight (Nowak 2009), so that a wrong answer cannot empty the version space.
"""

import numpy as np

from bfal_core.arrays import Float32Array
from bfal_core.baselines.svm_strategy import SvmStrategy

HYPOTHESIS_COUNT = 256
LABEL_ERROR_RATE = 0.1  # the probability of a wrong label that the weights allow for
LABEL_VARIANCE = 0.1  # the observation noise of the Gaussian process


class GeneralizedBinarySearch(SvmStrategy):
    is_expensive = True

    def score_points(self, points: Float32Array) -> Float32Array:
        svm = self.model.svm
        rng = self.make_rng()
        pairs = np.sort(self.model.predict_top_two(points), axis=1)
        scores = np.empty(len(points), np.float32)
        for pair in np.unique(pairs, axis=0):
            mask = (pairs == pair).all(axis=1)
            (rows,), (signs,), _ = svm.get_pair_problems(pair[:1], pair[1:])
            stacked = np.vstack([svm.points[rows], points[mask]])
            gram = svm.compute_gram_matrix(stacked)
            scores[mask] = compute_split_balance(sample_hypotheses(gram, signs, rng), signs)
        return scores


def sample_hypotheses(
    gram: Float32Array, signs: Float32Array, rng: np.random.Generator
) -> Float32Array:
    """Sample (HYPOTHESIS_COUNT, m) signs for m points, of which the first have labels `signs`.

    A draw from the prior would rarely fit many labels, so these are draws from the posterior of a
    Gaussian process with the (m, m) covariance `gram`, by Matheron's rule.
    """
    count = len(signs)
    covariance = gram.astype(np.float64)
    factor = np.linalg.cholesky(covariance + 1e-3 * np.eye(len(covariance)))
    prior_draws = rng.standard_normal((HYPOTHESIS_COUNT, len(covariance))) @ factor.T
    noise = np.sqrt(LABEL_VARIANCE) * rng.standard_normal((HYPOTHESIS_COUNT, count))
    residuals = signs - prior_draws[:, :count] - noise
    label_covariance = covariance[:count, :count] + LABEL_VARIANCE * np.eye(count)
    gain = np.linalg.solve(label_covariance, covariance[:count])
    return np.asarray(np.sign(prior_draws + residuals @ gain), np.float32)


def compute_split_balance(predictions: Float32Array, signs: Float32Array) -> Float32Array:
    """Return, for each unlabelled point, the weight fraction of its minority prediction."""
    error_counts = (predictions[:, : len(signs)] != signs).sum(axis=1)
    weights = (LABEL_ERROR_RATE / (1 - LABEL_ERROR_RATE)) ** (error_counts - error_counts.min())
    imbalance = np.abs(weights @ predictions[:, len(signs) :]) / weights.sum()
    return np.asarray((1 - imbalance) / 2, np.float32)
