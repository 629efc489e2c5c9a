"""The value of a question: the expected reduction in label errors, per answer."""

from dataclasses import dataclass

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array, IndexArray, argsort_top_k
from bfal_core.model.accuracy import compute_unrelated_probabilities
from bfal_core.model.group_evidence import get_group_evidence
from bfal_core.model.leave_one_out import Predictions, predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.partition import Partition
from bfal_core.questions.question import Kind

OUTCOME_COUNT = 4  # the likeliest classes, for which the look-ahead is computed


@dataclass(frozen=True)
class Acquisition:
    """The look-ahead for m candidate rows, each with k classes to try and the outcome "new"."""

    predictions: Predictions
    cross_covariance: Float32Array  # (m, inducing points)
    outcomes: IndexArray  # (m, k + 1) the columns in the order of asking, then "new"
    gains: Float32Array  # (m, k + 1) the reduction in errors if the outcome is true
    probabilities: Float32Array  # (m, k + 1) that it is true
    values: Float32Array  # (m,) per answer
    min_recheck_value: float

    @property
    def rows(self) -> list[int]:
        return self.predictions.rows

    def get_kind(self, index: int, partition: Partition) -> Kind:
        if self.predictions.is_class[index]:
            return "classes"
        return "recheck" if partition.is_confirmed(self.rows[index]) else "image"

    def has_vote(self, index: int, column: int) -> bool:
        return bool(abs(self.predictions.features.votes[index, column]) > 1e-3)

    def is_worth_asking(self, index: int, column: int, kind: Kind) -> bool:
        """Return False for a forbidden class, and for a repeated question of negligible value."""
        if self.predictions.features.votes[index, column] == -np.inf:
            return False
        is_repeat = kind == "recheck" or self.has_vote(index, column)
        return not is_repeat or self.values[index] >= self.min_recheck_value


def look_ahead(
    model: Model,
    rows: list[int],
    mass: Float32Array,
    outcome_count: int = OUTCOME_COUNT,
    new_class_weight: float = 1,
) -> Acquisition:
    """Value a question about each of `rows`.

    `mass` is the row count at each inducing point. `new_class_weight` scales the labels that a new
    class would correct.
    """
    predictions = predict_leave_one_out(model, model.assignments, rows)
    covariance = model.posterior.get_cross_covariance(rows)
    costs = model.state.build_cost_matrix(model.class_ids)
    if costs is not None:
        costs = np.pad(costs, ((0, 1), (0, 0)), constant_values=1)
    likeliest = argsort_top_k(predictions.probabilities[:, :-1], outcome_count)
    outcomes = np.column_stack([likeliest, np.full(len(rows), len(model.class_ids))])
    probabilities = np.take_along_axis(predictions.probabilities, outcomes, axis=1)
    gains = compute_image_gains(model, predictions, covariance, outcomes, mass, costs)
    gains[:, -1] *= new_class_weight
    # An outlier may be of a rare class, which counts as much as any other in the macro recall.
    class_value = model.hyperparameters.macro_recall_weight * mass.sum() / len(model.class_ids)
    gains[:, -1] += class_value * predictions.features.new["outlier_score"]
    if evidence := get_group_evidence(model, model.assignments):
        evidence.adjust_gains(rows, gains)

    if len(indices := np.flatnonzero(predictions.is_class)):
        merges = _rank_merges(model, predictions, indices, likeliest.shape[1], costs)
        outcomes[indices, :-1], probabilities[indices, :-1], gains[indices, :-1] = merges
        gains[indices, -1] = 0
    values = compute_value_per_answer(probabilities, gains, predictions.is_class)

    for index, column in enumerate(predictions.member_columns):
        if column is None or predictions.is_class[index]:
            continue
        if predictions.is_group[index]:
            gains[index] = _compute_subtree_gains(model, predictions, index, outcomes[index], costs)
        # One "no" from its own class frees a member, wherever it belongs.
        weights = probabilities[index] * (outcomes[index] != column) + 1e-9
        error_probability = 1 - predictions.probabilities[index, column]
        values[index] = error_probability * (gains[index] @ weights) / weights.sum()
    min_recheck_value = model.hyperparameters.min_recheck_value
    return Acquisition(
        predictions, covariance, outcomes, gains, probabilities, values, min_recheck_value
    )


def compute_image_gains(
    model: Model,
    predictions: Predictions,
    covariance: Float32Array,
    outcomes: IndexArray,
    mass: Float32Array,
    costs: Float32Array | None,
) -> Float32Array:
    """Return (m, k + 1) g_ic = sum_j mass_j max(p'_jc - p'_j,label(j), 0).

    p' are the probabilities at inducing point j once row i is confirmed as class c. Only the terms
    of c and of j's current label are recomputed, at the points whose mean changes noticeably.
    """
    hyperparameters = model.hyperparameters
    assignments = model.assignments
    mean = model.posterior.mean
    to_logit = model.calibrator.compute_score_logit
    slopes, offsets = model.posterior.compute_update_coefficients(predictions.rows)

    # The pairs (candidate i, inducing point j) that matter. Outcomes are the first axis below,
    # since numpy is slow along a short last axis.
    thresholds = np.where(predictions.is_group, np.inf, hyperparameters.min_score_change / slopes)
    uncertainty = np.maximum(1 - assignments.best_probability, hyperparameters.min_uncertainty)
    is_affected = covariance * uncertainty > thresholds.astype(np.float32)[:, None]
    i, j = np.divmod(np.flatnonzero(is_affected), len(uncertainty))
    pair_covariance = covariance[i, j]

    # The outcome's class c, before and after.
    columns = outcomes[:, :-1].T[:, i]
    flat_indices = j * mean.shape[1] + columns
    scores, outcome_odds = np.zeros((2, outcomes.shape[1], len(i)), np.float32)
    scores[:-1] = mean.take(flat_indices)
    outcome_odds[:-1] = assignments.probabilities.take(flat_indices)
    steps = np.repeat(slopes[None], outcomes.shape[1], axis=0)
    steps[:-1] += np.take_along_axis(offsets, outcomes[:, :-1], axis=1).T

    # The current label of j, before and after.
    labels = assignments.best_columns[j]
    label_odds = assignments.best_probability[j]
    label_scores = mean[j, labels]
    label_logits = to_logit(label_scores)
    other_odds = np.maximum(1 - label_odds - outcome_odds, 0)
    outcome_odds[-1] = label_odds * np.exp(-label_logits)  # a new class: the label's other features
    outcome_odds *= np.exp(to_logit(scores + pair_covariance * steps[:, i]) - to_logit(scores))
    new_label_scores = label_scores + pair_covariance * offsets[i, labels]
    label_odds *= np.exp(to_logit(new_label_scores) - label_logits)

    total_odds = other_odds + outcome_odds + label_odds + 1e-9
    pair_gains = np.maximum(outcome_odds - label_odds, 0) / total_odds * mass[j]
    pair_gains[:-1] *= columns != labels

    # At the least, the row's own label is corrected. With a few more answers, a new class gains
    # each point that covaries closely with its first member, with the probability of its new mean.
    own_labels = _get_current_columns(model, predictions)[:, None]
    min_gains = (outcomes != own_labels).astype(np.float32)
    new_means = pair_covariance * slopes[i]
    is_close = new_means > hyperparameters.min_score_change / hyperparameters.min_uncertainty
    min_gains[:, -1] = np.bincount(i, mass[j] * new_means * is_close, len(outcomes)).clip(min=1)
    if costs is not None:
        pair_gains *= costs[outcomes.T[:, i], labels]
        min_gains *= costs[outcomes, own_labels]
    totals = np.transpose([np.bincount(i, values, len(outcomes)) for values in pair_gains])
    return np.asarray(np.maximum(min_gains, totals), np.float32)


def _get_current_columns(model: Model, predictions: Predictions) -> IndexArray:
    """Return each row's label, which is never a class that refused it, however likely that is."""
    cells = model.inducing.get_interpolation(predictions.rows).cells
    is_refused = predictions.features.votes[:, :-1] < 0
    columns = np.where(is_refused, -1, model.assignments.probabilities[cells]).argmax(axis=1)
    for index, column in enumerate(predictions.member_columns):
        if column is not None:
            columns[index] = column
    return np.asarray(columns)


def _rank_merges(
    model: Model,
    predictions: Predictions,
    indices: IndexArray,
    count: int,
    costs: Float32Array | None,
) -> tuple[IndexArray, Float32Array, Float32Array]:
    """Return the `count` best columns to merge each class with, their probabilities and gains.

    A merge corrects the correctly assigned rows of the smaller class, and saves a name.
    """
    assignments = model.assignments
    columns = np.array([predictions.member_columns[index] for index in indices])
    sizes = predictions.group_sizes[indices, None]
    correct_mass = assignments.best_probability * model.inducing.mass
    correct_sizes = np.bincount(assignments.best_columns, correct_mass, len(model.class_ids))
    purity = correct_sizes[columns, None] / np.maximum(sizes, 1)
    merged_sizes = purity * np.minimum(sizes, assignments.sizes)
    gains = merged_sizes + model.hyperparameters.merge_value
    if costs is not None:
        gains *= costs[:-1, columns].T

    similar = predictions.probabilities[indices, :-1]
    vote_log_odds = model.calibrator.vote_weight * predictions.features.votes[indices, :-1]
    unrelated = compute_unrelated_probabilities(model.merge_rate.mean, vote_log_odds)
    probabilities = similar + (1 - similar) * unrelated
    # Questions about images also reveal duplicates that look alike, so those merges can wait.
    gains *= 1 - (1 - model.hyperparameters.merge_discount) * similar / (probabilities + 1e-12)
    # A false "yes" mislabels the smaller class until rechecks part the two. That counts half.
    expected_gains = probabilities * gains
    false_merge_costs = np.minimum(merged_sizes / 2, model.hyperparameters.max_false_merge_cost)
    expected_losses = model.calibrator.error_rate * false_merge_costs
    gains *= expected_gains**2 / (expected_gains**2 + expected_losses**2 + 1e-12)
    best = argsort_top_k(probabilities * gains, count)
    probabilities = np.take_along_axis(probabilities, best, axis=1)
    probabilities /= np.maximum(probabilities.sum(axis=1, keepdims=True), 1)
    return best, probabilities, np.take_along_axis(gains, best, axis=1)


def _compute_subtree_gains(
    model: Model,
    predictions: Predictions,
    index: int,
    outcomes: IndexArray,
    costs: Float32Array | None,
) -> Float32Array:
    """Return the labels that moving a subtree of members out of its class would correct."""
    column = predictions.member_columns[index]
    assert column is not None
    size = float(predictions.group_sizes[index])
    smaller_side = min(size, float(model.assignments.sizes[column]) - size)
    gain = max(float(len(predictions.groups[index])), smaller_side)
    gains: Float32Array = np.where(outcomes == column, 0, gain).astype(np.float32)
    if costs is not None:
        outcome_costs: Float32Array = costs[outcomes, column]
        gains *= outcome_costs
    return gains


def compute_expected_answers(probabilities: Float32Array) -> Float32Array:
    """Return (..., k) the answers needed to try up to 1, 2, ... k classes, stopping at a "yes"."""
    return np.asarray((1 - probabilities.cumsum(axis=-1) + probabilities).cumsum(axis=-1))


def compute_value_per_answer(
    probabilities: Float32Array, gains: Float32Array, is_class: BoolArray
) -> Float32Array:
    """Return (m,) the best ratio of expected gain to expected answers, over where to stop."""
    answers = compute_expected_answers(probabilities[:, :-1])
    cumulative_gain = compute_cumulative_gain(probabilities, gains, is_class)
    return np.asarray((cumulative_gain / answers).max(axis=1))


def compute_cumulative_gain(
    probabilities: Float32Array, gains: Float32Array, is_class: BoolArray
) -> Float32Array:
    """Return (m, k) the expected gain of trying the first 1, 2, ... k outcomes in turn.

    After the last "no", the likelier of the next class and a new class is taken without asking.
    That does not hold where `is_class` is set, since only a "yes" merges two classes.
    """
    expected_gains = probabilities * gains
    known = probabilities[:, :-1]
    next_probability, next_gain = np.zeros((2, *known.shape), np.float32)
    next_probability[:, :-1] = probabilities[:, 1:-1]
    next_gain[:, :-1] = expected_gains[:, 1:-1]
    new_probability = probabilities[:, -1:]
    fallback_gain = np.where(new_probability > next_probability, expected_gains[:, -1:], next_gain)
    remaining = np.maximum(1 - known.cumsum(axis=1), 1e-6)
    fallback_gain *= np.minimum(np.maximum(new_probability, next_probability) / remaining, 1)
    fallback_gain[is_class] = 0
    return np.asarray(expected_gains[:, :-1].cumsum(axis=1) + fallback_gain)


def compute_value_for_class(acquisition: Acquisition, column: int) -> Float32Array:
    """Return (m,) the value of asking about `column`; 0 unless it is a row's first or second."""
    outcomes = acquisition.outcomes
    values = acquisition.values * (outcomes[:, 0] == column)
    if outcomes.shape[1] > 2:
        order = [1, 0, *range(2, outcomes.shape[1])]
        swapped_gain = compute_cumulative_gain(
            acquisition.probabilities[:, order],
            acquisition.gains[:, order],
            acquisition.predictions.is_class,
        )
        second_values = np.minimum(swapped_gain[:, 0], acquisition.values)
        values += second_values * (outcomes[:, 1] == column)
    return np.asarray(values, np.float32)


def compute_footprints(model: Model, rows: list[int], covariance: Float32Array) -> Float32Array:
    """Return (m, inducing points) how far an answer about each row would move the mean.

    Changes below `footprint_threshold` are dropped, and the rest weighted by the uncertain mass.
    """
    hyperparameters = model.hyperparameters
    cells = model.inducing.get_interpolation(rows).cells
    variance = model.posterior.variance[cells] + hyperparameters.noise_variance
    changes = np.maximum(covariance / variance[:, None] - hyperparameters.footprint_threshold, 0)
    error_probability = 1 - model.assignments.best_probability
    uncertainty = np.maximum(error_probability, hyperparameters.min_uncertainty)
    return np.asarray(changes * np.sqrt(uncertainty * model.inducing.mass), np.float32)


def compute_overlap(footprints: Float32Array, others: Float32Array) -> Float32Array:
    """Return (m, n) the fraction of each of `others` that each of `footprints` covers."""
    squared_norms = np.square(others).sum(axis=1) + 1e-6
    return np.asarray(np.minimum(footprints @ others.T / squared_norms, 1))
