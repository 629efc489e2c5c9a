import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize

from bfal_core import Hyperparameters
from bfal_core.hyperparameters import IMAGE_PRIOR
from bfal_core.model.calibrator import (
    CASE_SHAPE,
    LOWER_BOUNDS,
    Calibrator,
    Features,
    compute_log_likelihood,
    compute_option_probabilities,
    compute_score_and_information,
    decode_case,
    encode_case,
)

PRIOR_MEAN = np.array(IMAGE_PRIOR)


def make_cases(seed, count=300):
    """Return random cases, and answers from weights that are far from the prior."""
    rng = np.random.default_rng(seed)
    cases = rng.normal(size=(count, *CASE_SHAPE))
    cases[..., -2] = rng.choice([-1, 0, 0, 0, 0, 1], cases.shape[:2])
    weights = PRIOR_MEAN + rng.normal(size=len(PRIOR_MEAN))
    return cases, rng.random(count) < compute_option_probabilities(weights, cases)[:, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_matches_finite_differences(seed):
    cases, answers = make_cases(seed)
    expected = approx_fprime(PRIOR_MEAN, compute_log_likelihood, 1e-6, cases, answers)
    gradient = compute_score_and_information(PRIOR_MEAN, cases, answers)[0]
    assert gradient == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_the_fit_reaches_what_a_general_optimiser_does(seed):
    cases, answers = make_cases(seed)
    calibrator = Calibrator(IMAGE_PRIOR, Hyperparameters())
    calibrator.fit(cases, answers)

    def compute_loss(weights):
        penalty = (((weights - PRIOR_MEAN) / calibrator.prior_std) ** 2).sum() / 2
        return penalty - compute_log_likelihood(weights, cases, answers)

    bounds = [(lower, None) for lower in LOWER_BOUNDS]
    best = minimize(compute_loss, calibrator.weights, bounds=bounds)
    assert compute_loss(calibrator.weights) < best.fun + 0.5


def test_a_stored_case_gives_the_probability_that_the_model_had():
    rng = np.random.default_rng(0)
    known = {name: rng.normal(size=(1, 40)) for name in ("score", "shared_border")}
    new = {name: rng.normal(size=1) for name in ("intercept", "variance")}
    features = Features(known, new, np.zeros((1, 41)), rng.normal(size=(1, 41)))
    [probabilities] = Calibrator(IMAGE_PRIOR, Hyperparameters()).predict_probabilities(features)
    column = probabilities.argmax()
    case = decode_case(encode_case(features.build_case(0, probabilities, column)))
    restored = compute_option_probabilities(PRIOR_MEAN, case[None])[0, 0]
    assert restored == pytest.approx(probabilities[column], rel=0.02)
