"""What random probes measure: the two kinds of error that the model cannot predict.

An *image probe* tests a random row against its predicted class. With p its predicted probability,

    p(correct) = (1 - h) sigmoid(logit(p) + b)

where b is a bias in log odds, and h the fraction of errors that the features cannot show.

A *class probe* tests two classes that the model takes to be unrelated. With p as above,

    p(same) = p + (1 - p) q

where q is the rate at which unrelated classes are one category.

The outcome of a probe is whether its two rows are in one class now, so rechecks correct it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincinv, expit, logit, logsumexp, ndtri, softmax

from bfal_core.arrays import BoolArray, Float64Array
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.log import Answer
from bfal_core.partition import Partition

SIGNIFICANCE = 0.05
MAX_UNRELATED_PROBABILITY = 0.03  # a class question that is predicted below this is a class probe
MAX_PROBES = 300  # of each kind: the latest ones count for the estimates
MIN_PROBABILITY = 0.005  # an outcome can be wrong, however certain the prediction
MERGE_RATE_PRIOR = (0.4, 0.5)  # q ~ Beta(the first, the second * the number of classes)
HIDDEN_ERROR_PRIOR = (0.25, 3.0)  # h ~ Beta
GRID_SIZE = 41
# The accuracy test may start at each of these probes, since earlier ones saw worse labels.
TEST_STARTS = (0, 8, 16, 32, 64, 128, 256, 512)


class MergeRate(NamedTuple):
    """Estimates of q."""

    mean: float  # of the posterior
    likeliest: float  # the mean if the test favours a high rate, and otherwise 0
    upper: float  # the upper confidence limit, or 0 once the test has rejected a high rate

    @property
    def is_resolved(self) -> bool:
        return self.upper == 0


class BiasPosterior(NamedTuple):
    """The joint posterior of b and h on a grid."""

    logit_biases: Float64Array  # (GRID_SIZE,)
    hidden_error_rates: Float64Array  # (GRID_SIZE,)
    weights: Float64Array  # (GRID_SIZE, GRID_SIZE), by b and then h


class Probes:
    """The answered probes, in the order of the log."""

    def __init__(self, partition: Partition, hyperparameters: Hyperparameters) -> None:
        self._partition = partition
        self._hyperparameters = hyperparameters
        self._image_probes: list[tuple[Answer, float]] = []
        self._class_probes: list[tuple[Answer, float]] = []

    def add_answer(self, answer: Answer, weight: float) -> None:
        """Keep `answer` if it is a probe, and its annotator's `weight` is not 0."""
        expected = answer.expected
        if answer.same is None or expected is None or not weight:
            return
        if expected.probe == "image":
            self._image_probes.append((answer, expected.probability))
        elif expected.probe == "classes":
            self._class_probes.append((answer, expected.probability))

    def estimate_merge_rate(self, class_count: int) -> MergeRate:
        """Estimate q, and test q = `unrelated_merge_rate` against q = 0.

        This is Wald's sequential probability ratio test, which is valid under repeated looks.
        """
        predicted, is_same = self._get_outcomes(self._class_probes[-MAX_PROBES:])
        if_high = predicted + (1 - predicted) * self._hyperparameters.unrelated_merge_rate
        ratios = np.where(is_same, if_high / predicted, (1 - if_high) / (1 - predicted))
        log_ratio = np.log(ratios).sum()
        is_rejected = bool(log_ratio < np.log(SIGNIFICANCE))
        surplus = max(is_same.sum() - predicted.sum(), 0)
        refusals = (~is_same).sum()
        alpha = MERGE_RATE_PRIOR[0] + surplus
        beta = MERGE_RATE_PRIOR[1] * max(class_count, 1) + refusals
        mean = float(alpha / (alpha + beta))
        upper = float(betaincinv(surplus + 1, refusals + 1, 1 - SIGNIFICANCE))
        return MergeRate(mean, mean if log_ratio > 0 else 0, 0 if is_rejected else upper)

    def estimate_bias(self) -> BiasPosterior:
        """Return the posterior of b and h, given the image probes."""
        quantiles = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
        # The grid is three times as wide as the prior of b, which is Student's t with 3 degrees.
        z_scores = 3 * ndtri(quantiles)
        bias_log_prior = np.log(np.gradient(z_scores)) - 2 * np.log1p(z_scores**2 / 3)
        biases = self._hyperparameters.logit_bias_std * z_scores
        edges = np.linspace(0, 1, GRID_SIZE + 1) ** 3
        hidden_rates = (edges[1:] + edges[:-1]) / 2
        hidden_log_prior = np.log(np.diff(betainc(*HIDDEN_ERROR_PRIOR, edges)))

        predicted, is_correct = self._get_outcomes(self._image_probes[-MAX_PROBES:])
        shifted = expit(logit(predicted)[:, None] + biases)
        correct = shifted[:, :, None] * (1 - hidden_rates)
        log_likelihood = np.log(np.where(is_correct[:, None, None], correct, 1 - correct))
        log_posterior = log_likelihood.sum(axis=0) + bias_log_prior[:, None] + hidden_log_prior
        return BiasPosterior(biases, hidden_rates, softmax(log_posterior))

    def shows_error_rate_below(self, max_error_rate: float) -> bool:
        """Test whether the image probes reject an error rate of `max_error_rate` or more.

        The statistic is a mean of likelihood ratios against a quarter of that rate. By Ville's
        inequality it ever exceeds 1 / a with probability at most a, however often it is read.
        """
        if not 0 < max_error_rate < 1:
            return max_error_rate >= 1
        is_correct = self._get_outcomes(self._image_probes)[1]
        success_ratio = (1 - max_error_rate / 4) / (1 - max_error_rate)
        log_ratios = np.log(np.where(is_correct, success_ratio, 1 / 4))
        log_statistic = logsumexp([log_ratios[start:].sum() for start in TEST_STARTS])
        return bool(log_statistic - np.log(len(TEST_STARTS)) > -np.log(2 * SIGNIFICANCE))

    def _get_outcomes(self, probes: list[tuple[Answer, float]]) -> tuple[Float64Array, BoolArray]:
        """Return each probe's predicted probability, and whether its rows share a class now."""
        get_cluster = self._partition.clustering.cluster_by_node.get
        predicted = np.array([probability for _, probability in probes])
        is_same = [get_cluster(answer.query) is get_cluster(answer.sample) for answer, _ in probes]
        return np.clip(predicted, MIN_PROBABILITY, 1 - MIN_PROBABILITY), np.array(is_same, bool)
