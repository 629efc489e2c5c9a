"""A softmax over the known classes and "a new class", fitted to the answers so far.

With features phi of a known class, features psi of a new one, and n the net votes:

    p(class c) ~ exp(w . phi_c + v n_c)        p(new) ~ exp(u . psi)
    p(yes | asked about c) = e + (1 - 2 e) p(class c),  where e = 1 / (1 + exp(v))

A *case* holds the features of one question, as they were before its answer. The weights are the
maximum a posteriori for the cases, under a normal prior.
"""

import base64
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bfal_core.arrays import BoolArray, Float32Array, Float64Array, argsort_top_k
from bfal_core.hyperparameters import CalibratorWeights, Hyperparameters

FEATURE_NAMES = CalibratorWeights._fields
VOTE = FEATURE_NAMES.index("vote")
# The bounds keep similarity and answers from ever counting against a class.
_LOWER_BOUND_BY_NAME = {"score": 0, "log_score": 0.3, "centroid_similarity": 0, "vote": 1}
LOWER_BOUNDS = np.array([_LOWER_BOUND_BY_NAME.get(name, -np.inf) for name in FEATURE_NAMES])
WEAK_PRIOR_FEATURES = ("score", "intercept", "outlier_score", "vote")
SCORE_SCALE = 20  # the log score is linear below 1 / SCORE_SCALE, and logarithmic above
CASE_OPTION_COUNT = 8  # options that a case keeps; one more row stands for all the others
CASE_SHAPE = (CASE_OPTION_COUNT + 1, len(FEATURE_NAMES) + 1)
MAX_CASES = 600  # the latest, to which the weights are fitted
MAX_REFIT_INTERVAL = 32
MAX_ITERATIONS = 20
MAX_STEP_HALVINGS = 8
TOLERANCE = 0.02


def compute_log_score(scores: Float32Array) -> Float32Array:
    """Return a signed logarithm of the Gaussian process's mean."""
    return np.arcsinh(scores * SCORE_SCALE)


@dataclass
class Features:
    """The calibrator's input for m rows or groups. The options are the classes, then "new".

    `known` and `new` are keyed by the fields of `CalibratorWeights`. A missing feature is 0.
    """

    known: dict[str, Float32Array]  # each (m, classes)
    new: dict[str, Float32Array]  # each (m,)
    votes: Float32Array  # (m, classes + 1) net votes; -inf rules an option out
    offsets: Float32Array | None = None  # (m, classes + 1) added to the logits

    def select_rows(self, rows: BoolArray) -> Features:
        return Features(
            {name: values[rows] for name, values in self.known.items()},
            {name: values[rows] for name, values in self.new.items()},
            self.votes[rows],
            None if self.offsets is None else self.offsets[rows],
        )

    def build_table(self, index: int) -> Float32Array:
        """Return the (classes + 1, features + 1) table of one row. Its last column is an offset."""
        votes = self.votes[index]
        is_allowed = np.isfinite(votes)
        table = np.zeros((len(votes), len(FEATURE_NAMES) + 1), np.float32)
        for name, values in self.known.items():
            table[:-1, FEATURE_NAMES.index(name)] = values[index]
        for name, values in self.new.items():
            table[-1, FEATURE_NAMES.index(name)] = values[index]
        table[is_allowed, VOTE] = votes[is_allowed]
        table[~is_allowed, -1] = -np.inf
        if self.offsets is not None:
            table[:, -1] += self.offsets[index]
        return table

    def build_case(self, index: int, probabilities: Float32Array, column: int) -> Float32Array:
        """Reduce one row's table to CASE_SHAPE, with the class that is asked about first."""
        table = self.build_table(index)
        priorities = probabilities + 0.01 * (self.votes[index] != 0)
        priorities[-1] = 2
        priorities[column] = 3
        kept = argsort_top_k(priorities, CASE_OPTION_COUNT)
        case = np.zeros(CASE_SHAPE, np.float32)
        case[:, -1] = -np.inf
        case[: len(kept)] = table[kept]
        is_other = np.isfinite(self.votes[index])
        is_other[kept] = False
        if is_other.any():
            # log sum exp(logit) = the expected logit + the entropy
            weights = probabilities[is_other] + 1e-12
            weights /= weights.sum()
            case[-1] = weights @ table[is_other]
            case[-1, -1] -= weights @ np.log(weights)
        return case


def encode_case(case: Float32Array) -> str:
    """Serialize a case as base64 of float16."""
    return base64.b64encode(case.astype("<f2").tobytes()).decode()


def decode_case(text: str) -> Float32Array | None:
    """Deserialize a case. Returns None if it was stored with another set of features."""
    values = np.frombuffer(base64.b64decode(text), "<f2")
    if len(values) != np.prod(CASE_SHAPE):
        return None
    return values.reshape(CASE_SHAPE).astype(np.float32)


class Calibrator:
    """Maps `Features` to probabilities. `weights` is in the order of FEATURE_NAMES."""

    def __init__(self, prior: CalibratorWeights, hyperparameters: Hyperparameters) -> None:
        std_by_name = dict.fromkeys(WEAK_PRIOR_FEATURES, hyperparameters.intercept_prior_std)
        # If this weight drifts up, classes open without end.
        std_by_name["evidence_count"] = hyperparameters.weight_prior_std / 4
        default_std = hyperparameters.weight_prior_std
        self.prior_mean = np.array(prior, float)
        self.prior_std = np.array([std_by_name.get(name, default_std) for name in FEATURE_NAMES])
        self.weights = self.prior_mean.astype(np.float32)
        self.clear_cases()

    def clear_cases(self) -> None:
        self._cases: list[Float32Array] = []
        self._answers: list[bool] = []
        self._fitted_count = -1

    def add_case(self, case: Float32Array, answer: bool) -> None:
        self._cases.append(case)
        self._answers.append(answer)

    def refit_if_due(self) -> None:
        """Refit at fixed counts of cases, so that the weights are a function of the log."""
        total = len(self._cases)
        doublings = (total // MAX_REFIT_INTERVAL).bit_length()
        count = total - total % min(1 << doublings, MAX_REFIT_INTERVAL)
        if count != self._fitted_count:
            self._fitted_count = count
            window = slice(max(count - MAX_CASES, 0), count)
            self.fit(np.array(self._cases[window]), np.array(self._answers[window]))

    @property
    def vote_weight(self) -> float:
        """v, the log odds that an answer is correct."""
        return float(self.weights[VOTE])

    @property
    def error_rate(self) -> float:
        """e, the probability that an answer is wrong."""
        return float(expit(-self.vote_weight))

    def predict_probabilities(self, features: Features) -> Float32Array:
        """Return (m, classes + 1) probabilities. A row without an allowed option is all zeros."""
        logits = features.votes * self.weights[VOTE]
        for name, values in features.known.items():
            logits[:, :-1] += self.weights[FEATURE_NAMES.index(name)] * values
        for name, values in features.new.items():
            logits[:, -1] += self.weights[FEATURE_NAMES.index(name)] * values
        if features.offsets is not None:
            logits += features.offsets
        logits -= logits.max(axis=1, keepdims=True, initial=-1e9)
        odds = np.exp(logits, out=logits)
        odds /= np.maximum(odds.sum(axis=1, keepdims=True), 1)
        return np.asarray(odds)

    def compute_score_logit(self, scores: Float32Array) -> Float32Array:
        """Return the term of a class's logit that depends on the Gaussian process's mean."""
        weights = CalibratorWeights(*self.weights)
        return weights.score * scores + weights.log_score * compute_log_score(scores)

    def fit(self, cases: Float32Array, answers: BoolArray) -> None:
        """Fit the weights to (m, *CASE_SHAPE) cases and their (m,) answers, by Fisher scoring.

        It always starts from the prior, so the result does not depend on earlier fits.
        """
        weights = self.prior_mean
        table = cases.astype(np.float64)

        def compute_log_posterior(candidate: Float64Array) -> float:
            z_scores = (candidate - self.prior_mean) / self.prior_std
            log_prior = -float(z_scores @ z_scores) / 2
            return compute_log_likelihood(candidate, table, answers) + log_prior

        for _ in range(MAX_ITERATIONS if len(cases) else 0):
            gradient, information = compute_score_and_information(weights, table, answers)
            gradient -= (weights - self.prior_mean) / self.prior_std**2
            information += np.diag(self.prior_std**-2)
            is_free = (weights > LOWER_BOUNDS + 1e-6) | (gradient > 0)
            free_information = information[np.ix_(is_free, is_free)]
            step = np.zeros(len(weights))
            step[is_free] = np.linalg.solve(free_information, gradient[is_free])
            current = compute_log_posterior(weights)
            # Backtracking: after a surprising answer, full steps would oscillate.
            for halvings in range(MAX_STEP_HALVINGS):
                candidate = np.maximum(weights + step / 2**halvings, LOWER_BOUNDS)
                if (improvement := compute_log_posterior(candidate) - current) > 0:
                    weights = candidate
                    break
            if improvement < TOLERANCE:
                break
        self.weights = weights.astype(np.float32)


def compute_option_probabilities(weights: Float64Array, cases: Float64Array) -> Float64Array:
    """Return the (m, options) softmax for (m, options, features + 1) cases."""
    logits = cases[..., :-1] @ weights + cases[..., -1]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def compute_log_likelihood(weights: Float64Array, cases: Float64Array, answers: BoolArray) -> float:
    """Return the log probability of the (m,) `answers`."""
    match = compute_option_probabilities(weights, cases)[:, 0]
    error = expit(-weights[VOTE])
    return float(np.log(error + (1 - 2 * error) * np.where(answers, match, 1 - match)).sum())


def compute_score_and_information(
    weights: Float64Array, cases: Float64Array, answers: BoolArray
) -> tuple[Float64Array, Float64Array]:
    """Return the gradient of the log likelihood, and the Fisher information."""
    features = cases[..., :-1]
    probabilities = compute_option_probabilities(weights, cases)
    match = probabilities[:, 0]
    error = expit(-weights[VOTE])
    yes = error + (1 - 2 * error) * match
    jacobian = features[:, 0] - (probabilities[:, None] @ features)[:, 0]  # of p(yes)
    jacobian *= ((1 - 2 * error) * match)[:, None]
    jacobian[:, VOTE] -= error * (1 - error) * (1 - 2 * match)
    scaled = jacobian.T / (yes * (1 - yes))
    return scaled @ (answers - yes), scaled @ jacobian
