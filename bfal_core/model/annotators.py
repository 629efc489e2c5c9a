"""Each annotator's false positive and false negative rates, and the weight of their answers.

With s the probability that a pair is of one class, given the features and all other answers:

    p(yes) = s (1 - false_no) + (1 - s) false_yes        (Dawid and Skene 1979)

The two rates get a posterior on a grid.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from bfal_core.arrays import BoolArray, Float32Array, Float64Array, split_into_chunks
from bfal_core.log import Answer, Format, Weights
from bfal_core.model.assignments import Assignments
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model

RATE_GRID = expit(np.linspace(-6.5, 4.5, 45))
MAX_ANSWERS = 300  # the latest of each annotator or format
SAMPLE_ERROR_RATE = 0.007  # the probability that the sample itself is in the wrong class
PRIOR_LOGIT_STD = 1.2
PREDICTION_WEIGHT = 0.8  # of the model's own log odds, as evidence against a person
# (minimum evidence relative to the best annotator's, weight)
WEIGHT_STEPS = ((0.7, 1.0), (0.55, 0.5), (-np.inf, 0.0))
WEIGHT_HYSTERESIS = 0.04


class Rate(NamedTuple):
    """A posterior mean with its 90% interval."""

    mean: float
    low: float
    high: float


class Reliability(NamedTuple):
    false_yes: Rate  # among pairs of two classes
    false_no: Rate  # among pairs of one class
    right: float  # the probability that an answer is correct
    weight: float  # the current weight of an answer, from 0 to 1

    @property
    def evidence(self) -> float:
        """The log likelihood ratio of a "yes" or of a "no", whichever is smaller."""
        false_yes = self.false_yes.mean
        false_no = self.false_no.mean
        return float(np.log(min((1 - false_no) / false_yes, (1 - false_yes) / false_no)))

    def is_worse_than(self, other: Reliability) -> bool:
        """Return whether the interval of either rate lies above the mean of `other`."""
        return self.false_yes.low > other.false_yes.mean or self.false_no.low > other.false_no.mean


def estimate_reliabilities(model: Model, assignments: Assignments) -> dict[str, Reliability]:
    """Return the reliability of each named annotator."""
    partition = model.state.partition
    answers_by_annotator = defaultdict[str, list[Answer]](list)
    for answer in partition.answers:
        if answer.by is not None and answer.same is not None:
            answers_by_annotator[answer.by].append(answer)
    reliabilities = {}
    for annotator, answers in answers_by_annotator.items():
        answers = answers[-MAX_ANSWERS:]
        rates = estimate_error_rates(
            _compute_leave_one_out_probabilities(model, assignments, answers),
            np.array([answer.same for answer in answers]),
            model.hyperparameters.answer_error_rate,
        )
        weight = partition.annotator_weights.get(annotator, 1)
        reliabilities[annotator] = Reliability(*rates, weight)
    return reliabilities


def estimate_format_errors(model: Model, assignments: Assignments) -> dict[Format, Rate]:
    """Return the error rate of each page format, among annotators with full weight."""
    partition = model.state.partition
    answers_by_format = defaultdict[Format, list[Answer]](list)
    for answer in partition.answers:
        if answer.same is not None and partition.annotator_weights.get(answer.by, 1) == 1:
            answers_by_format[answer.format].append(answer)
    log_prior = _compute_log_prior(RATE_GRID, RATE_GRID, model.hyperparameters.answer_error_rate)
    rates = {}
    for page_format, answers in answers_by_format.items():
        answers = answers[-MAX_ANSWERS:]
        same = _compute_leave_one_out_probabilities(model, assignments, answers)
        correct = np.where([bool(answer.same) for answer in answers], same, 1 - same)[:, None]
        likelihoods = correct * (1 - RATE_GRID) + (1 - correct) * RATE_GRID
        posterior = softmax(np.nansum(np.log(likelihoods), axis=0) + log_prior)
        rates[page_format] = _summarize_rate(posterior)
    return rates


def estimate_error_rates(
    same_probabilities: Float64Array, answers: BoolArray, prior_rate: float
) -> tuple[Rate, Rate, float]:
    """Return the false yes rate, the false no rate and the probability of a correct answer.

    Args:
        same_probabilities: (m,) that each pair is of one class; NaN if unknown.
        answers: (m,) what the annotator answered.
        prior_rate: the prior's centre for both rates.
    """
    is_known = ~np.isnan(same_probabilities)
    same = same_probabilities[is_known, None, None].astype(np.float32)
    false_no_grid = RATE_GRID.astype(np.float32)
    false_yes_grid = false_no_grid[:, None]
    yes = same * (1 - false_no_grid) + (1 - same) * false_yes_grid
    log_likelihood = np.log(np.where(answers[is_known, None, None], yes, 1 - yes)).sum(axis=0)
    log_prior = _compute_log_prior(false_yes_grid, false_no_grid, prior_rate)
    posterior = softmax(log_likelihood + log_prior)
    false_yes = _summarize_rate(posterior.sum(axis=1))
    false_no = _summarize_rate(posterior.sum(axis=0))
    same_fraction = float(same.mean()) if len(same) else 0.5
    error_rate = (1 - same_fraction) * false_yes.mean + same_fraction * false_no.mean
    return false_yes, false_no, 1 - error_rate


def propose_weights(model: Model) -> Weights | None:
    """Weight each annotator relative to the best one. Returns None if no weight has changed."""
    reliabilities = estimate_reliabilities(model, model.assignments)
    if len(reliabilities) < 2:
        return None
    best = max(reliabilities.values(), key=lambda reliability: reliability.evidence)
    if best.evidence <= 0:
        return None
    weights = {}
    for annotator, reliability in reliabilities.items():
        is_suspect = reliability.weight < 1 or reliability.is_worse_than(best)
        ratio = reliability.evidence / best.evidence if is_suspect else 1
        ratio += WEIGHT_HYSTERESIS * (2 * reliability.weight - 1)
        weights[annotator] = next(weight for minimum, weight in WEIGHT_STEPS if ratio >= minimum)
    entry = Weights(tuple(sorted(item for item in weights.items() if item[1] < 1)))
    return None if entry == (model.state.event_log.get_latest(Weights) or Weights(())) else entry


def _compute_leave_one_out_probabilities(
    model: Model, assignments: Assignments, answers: list[Answer]
) -> Float64Array:
    """Return the probability that each pair is of one class, from everything but its answer."""
    partition = model.state.partition
    probabilities = _predict_from_repeats(model, answers)
    # Where the query can leave its class alone, the current model gives a better prediction.
    movable = [
        (index, column)
        for index, answer in enumerate(answers)
        if (column := model.get_column(answer.sample)) is not None
        if partition.get_class_id(answer.query) is None
        or partition.clustering.is_leaf(answer.query)
    ]
    for chunk in split_into_chunks(len(movable), 256):
        indices, columns = np.transpose(movable[chunk])
        batch = [answers[index] for index in indices]
        queries = [answer.query for answer in batch]
        features = predict_leave_one_out(model, assignments, queries, "row").features
        for votes, answer, column in zip(features.votes, batch, columns, strict=True):
            if answer.query not in partition.pins:
                weight = partition.annotator_weights.get(answer.by, 1)
                votes[column] -= weight if answer.same else -weight
        predicted = model.calibrator.predict_probabilities(features)
        probabilities[indices] = predicted[np.arange(len(batch)), columns]
    return np.asarray(probabilities * (1 - 2 * SAMPLE_ERROR_RATE) + SAMPLE_ERROR_RATE)


def _predict_from_repeats(model: Model, answers: list[Answer]) -> Float64Array:
    """Combine the first logged prediction for each query and class with its other answers."""
    partition = model.state.partition
    answers_by_query = {answer.query: list[Answer]() for answer in answers}
    for answer in partition.answers:
        if answer.query in answers_by_query and answer.same is not None:
            answers_by_query[answer.query].append(answer)
    log_odds = np.full(len(answers), np.nan)
    for index, answer in enumerate(answers):
        class_id = partition.get_class_id(answer.sample)
        net_votes = 0.0
        for other in answers_by_query[answer.query]:
            is_repeat = partition.get_class_id(other.sample) == class_id
            if is_repeat and other.expected and np.isnan(log_odds[index]):
                predicted = np.clip(other.expected.probability, 0.01, 0.99)
                log_odds[index] = PREDICTION_WEIGHT * logit(predicted)
            if other is not answer and (is_repeat or other.same):
                weight = partition.annotator_weights.get(other.by, 1)
                net_votes += weight if is_repeat and other.same else -weight
        log_odds[index] += net_votes * model.calibrator.vote_weight
    return np.asarray(expit(log_odds))


def _compute_log_prior(
    false_yes: Float32Array | Float64Array, false_no: Float32Array | Float64Array, centre: float
) -> Float64Array:
    """Return a bivariate Student's t on the log odds, in which the two rates are correlated."""
    yes = (logit(false_yes) - logit(centre)) / PRIOR_LOGIT_STD
    no = (logit(false_no) - logit(centre)) / PRIOR_LOGIT_STD
    return np.asarray(-3 * np.log1p(((yes + no) ** 2 / 4 + (yes - no) ** 2 / 2) / 4))


def _summarize_rate(posterior: Float64Array) -> Rate:
    low, high = np.interp([0.05, 0.95], posterior.cumsum() - posterior / 2, RATE_GRID)
    return Rate(float(posterior @ RATE_GRID), float(low), float(high))
