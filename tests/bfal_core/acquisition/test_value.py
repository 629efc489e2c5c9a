"""The closed forms behind a question's value, against direct computation."""

import numpy as np
import pytest
from scipy.special import softmax

from bfal_core import Hyperparameters, Label, Learner
from bfal_core.acquisition.value import (
    compute_cumulative_gain,
    compute_value_per_answer,
    look_ahead,
)
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.metric import embed_inducing_points
from bfal_core.model.posterior import Observation
from bfal_core.model.prior import Prior
from tests.pools import make_blobs, solve_gaussian_process

HYPERPARAMETERS = Hyperparameters(min_score_change=1e-9)


@pytest.fixture(scope="module")
def model():
    features, truth = make_blobs(120, 2, 1.6, dimensions=8)
    log = {row: Label(row, str(truth[row])) for row in range(10)}
    learner = Learner(features, log=log, new_classes=False, hyperparameters=HYPERPARAMETERS)
    return learner._strategy.model


@pytest.fixture(scope="module")
def prior(model):
    points = embed_inducing_points(model.state, model.inducing, model.metric)
    return Prior(points, HYPERPARAMETERS).covariance


def test_the_gain_is_the_drop_in_risk_after_solving_again(model, prior):
    posterior = model.posterior
    assignments = model.assignments
    labels = assignments.best_columns
    to_logit = model.calibrator.compute_score_logit
    rows = np.argsort(assignments.best_probability)[:8].tolist()
    acquisition = look_ahead(model, rows, model.inducing.mass)
    for index, row in enumerate(rows):
        for outcome, column in enumerate(acquisition.outcomes[index, :-1]):
            added = Observation({model.class_ids[column]: 1}, 1 / HYPERPARAMETERS.noise_variance)
            observations = posterior.observations | {row: added}
            mean = solve_gaussian_process(prior, observations, model.class_ids)[0]
            logits = np.log(assignments.probabilities) + to_logit(mean) - to_logit(posterior.mean)
            after = softmax(logits, axis=1)
            drops = after.max(axis=1) - after[np.arange(len(mean)), labels]
            expected = max(drops[after.argmax(axis=1) == column].sum(), column != labels[row])
            assert acquisition.gains[index, outcome] == pytest.approx(expected, rel=0.01, abs=0.01)
    assert acquisition.gains[:, :-1].max() > 1


def test_leaving_one_out_matches_solving_without_it(model, prior):
    observations = model.posterior.observations
    for row in list(observations)[2:]:
        features = predict_leave_one_out(model, model.assignments, [row], "row").features
        others = {other: value for other, value in observations.items() if other != row}
        expected = solve_gaussian_process(prior, others, model.class_ids)[0][row]
        assert features.known["score"][0] == pytest.approx(expected, abs=1e-3)


def test_the_value_is_the_best_ratio_of_gain_to_answers():
    probabilities = np.array([[0.5, 0.3, 0.15, 0.05]], "f4")
    gains = np.array([[0, 4, 20, 0]], "f4")
    # After one "no" the runner-up is taken, which is correct 0.3 / 0.5 of the time; and so on.
    one = 0.3 * 4 * 0.6 / 1
    two = (0.3 * 4 + 0.15 * 20 * 0.75) / 1.5
    three = (0.3 * 4 + 0.15 * 20) / 1.7
    value = compute_value_per_answer(probabilities, gains, is_class=np.array([False]))
    assert value == pytest.approx(max(one, two, three))


def test_a_merge_counts_only_if_it_is_asked_about():
    probabilities = np.array([[0.01, 0.99, 0]], "f4")
    gains = np.array([[0, 100, 0]], "f4")
    is_class = np.array([True])
    assert compute_cumulative_gain(probabilities, gains, is_class)[0] == pytest.approx([0, 99])
    assert compute_cumulative_gain(probabilities, gains, ~is_class)[0] == pytest.approx([99, 99])
