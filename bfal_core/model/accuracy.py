"""The confidence in each label, and an interval for the accuracy of all.

A label is correct if the row belongs to its class, and the class is the largest one of its
category. `probes` measures the bias of the first probability. The second is, for class a:

    s_a = p_a,new / (p_a,new + weight / t_a^2 * sum_b p_ab) * prod_b (1 - r_ab)

where b runs over the larger classes, p_ab is the calibrator's probability that a duplicates b, and
r_ab is the probability that two unrelated classes are one, given their votes. t_a counts the
class's members and the classes that refused it: the calibrator overrates a class with few of these.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from bfal_core.arrays import BoolArray, Float32Array, Float64Array, IndexArray, split_into_chunks
from bfal_core.model.assignments import Assignments
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.model.probes import BiasPosterior

DRAW_COUNT = 1000
MAX_SAMPLED_ROWS = 20_000
TAIL_PROBABILITY = 0.03  # less than 0.05, to allow for errors of the model itself
MAX_RESOLVED_ACCURACY = 0.98  # an upper end beyond this is reported as 1
SIZE_SHARPNESS = 4  # "larger" is soft, so that rounding cannot flip it


class ClassPairs(NamedTuple):
    """What is known about each of m classes being one with each class."""

    probabilities: Float32Array  # (m, classes + 1); the last column is for "with none"
    vote_log_odds: Float32Array  # (m, classes); -inf where a merge is forbidden
    is_larger: Float32Array  # (m, classes) from 0 to 1: the column's class is the larger
    member_counts: IndexArray  # (m,)

    @property
    def duplicate_probabilities(self) -> Float32Array:
        """(m,) the probability of being one with a larger class."""
        return np.asarray((self.probabilities[:, :-1] * self.is_larger).sum(axis=1))


class RowProbabilities(NamedTuple):
    """The probability that each of n rows belongs to its class."""

    columns: IndexArray
    probabilities: Float32Array
    is_inferred: BoolArray  # the row is no member, so its probability has the model's bias

    def select_rows(self, rows: BoolArray | slice) -> RowProbabilities:
        return RowProbabilities(
            self.columns[rows], self.probabilities[rows], self.is_inferred[rows]
        )


def compare_classes(model: Model, assignments: Assignments, columns: list[int]) -> ClassPairs:
    """Predict, for the class in each of `columns`, which other one it duplicates."""
    rows = [model.posterior.representative_rows[column] for column in columns]
    probabilities = np.empty((len(rows), len(model.class_ids) + 1), np.float32)
    votes = np.empty_like(probabilities)
    member_counts = np.empty(len(rows), np.int64)
    for chunk in split_into_chunks(len(rows), 256):
        predictions = predict_leave_one_out(model, assignments, rows[chunk], "class")
        probabilities[chunk] = predictions.probabilities
        votes[chunk] = predictions.features.votes
        member_counts[chunk] = list(map(len, predictions.groups))
    log_sizes = np.log1p(assignments.sizes, dtype=np.float32)
    is_larger = expit(SIZE_SHARPNESS * (log_sizes - log_sizes[columns, None]))
    vote_log_odds = model.calibrator.vote_weight * votes[:, :-1]
    return ClassPairs(probabilities, vote_log_odds, is_larger, member_counts)


def compute_unrelated_probabilities(merge_rate: float, vote_log_odds: Float32Array) -> Float32Array:
    """Return r = sigmoid(logit(q) + v n), for the rate q at which unrelated classes are one."""
    return np.asarray(expit(float(logit(merge_rate)) + vote_log_odds))


def compute_survival(pairs: ClassPairs, weight: float, merge_rate: float) -> Float64Array:
    """Return the (classes,) probability s that no larger class is of the same category."""
    separate = pairs.probabilities[:, -1] + 1e-12
    refusal_counts = (pairs.vote_log_odds < 0).sum(axis=1) - 1  # its own column is -inf
    duplicate = weight / (pairs.member_counts + refusal_counts) ** 2 * pairs.duplicate_probabilities
    survival = np.asarray(separate / (separate + duplicate), np.float64)
    if merge_rate:
        unrelated = compute_unrelated_probabilities(merge_rate, pairs.vote_log_odds)
        survival *= (1 - unrelated * pairs.is_larger).prod(axis=1, dtype=np.float64)
    return survival


def correct_bias(probabilities: Float32Array, bias: BiasPosterior) -> Float32Array:
    """Return (1 - h) sigmoid(logit(p) + min(b, 0)) at the posterior medians of b and h.

    A few lucky probes give a positive b, which would overstate the confidence.
    """
    logit_bias = min(_compute_median(bias.logit_biases, bias.weights.sum(axis=1)), 0)
    hidden_error_rate = _compute_median(bias.hidden_error_rates, bias.weights.sum(axis=0))
    return np.asarray((1 - hidden_error_rate) * _shift_log_odds(probabilities, logit_bias))


def compute_interval(
    rows: RowProbabilities, bias: BiasPosterior, survival: Float64Array
) -> tuple[float, float]:
    """Return the accuracy's interval, from draws of b, h, the duplicate classes and the rows.

    The lower end uses each class's `survival`. The upper end assumes no duplicates and no hidden
    errors, since those that earlier probes found may have been corrected.
    """
    row_count = len(rows.columns)
    class_count = len(survival)
    stride = 1 + row_count // MAX_SAMPLED_ROWS
    columns, probabilities, is_inferred = rows.select_rows(slice(None, None, stride))
    # The fraction of the pool that belongs to each class: among members, and for each b.
    member_mass = np.bincount(columns, probabilities * ~is_inferred, class_count) / len(columns)
    inferred_mass = np.array(
        [
            np.bincount(columns, _shift_log_odds(probabilities, b) * is_inferred, class_count)
            for b in bias.logit_biases
        ]
    ) / len(columns)

    rng = np.random.default_rng(0)
    draws = rng.choice(bias.weights.size, DRAW_COUNT, p=bias.weights.ravel())
    bias_indices, hidden_indices = np.unravel_index(draws, bias.weights.shape)
    visible_fractions = 1 - bias.hidden_error_rates[hidden_indices, None]
    mass = member_mass + visible_fractions * inferred_mass[bias_indices]
    survives = rng.random(mass.shape) < survival
    optimistic_mass = member_mass + inferred_mass[bias_indices]
    expected = np.clip([(mass * survives).sum(axis=1), optimistic_mass.sum(axis=1)], 0, 1)
    pessimistic, optimistic = rng.binomial(row_count, expected) / row_count
    low = float(np.quantile(pessimistic, TAIL_PROBABILITY))
    high = float(np.quantile(optimistic, 1 - TAIL_PROBABILITY))
    return low, 1.0 if high > MAX_RESOLVED_ACCURACY else high


def _shift_log_odds(probabilities: Float32Array, shift: float) -> Float32Array:
    scaled = probabilities * np.float32(np.exp(shift))
    return np.asarray(scaled / (scaled + np.maximum(1 - probabilities, 0)))


def _compute_median(values: Float64Array, weights: Float64Array) -> float:
    return float(np.interp(0.5, weights.cumsum() - weights / 2, values))
