"""The closed-form updates and predictions, against a Gaussian process solved from scratch."""

import numpy as np
import pytest

from bfal_core import Hyperparameters
from bfal_core.log import Metric
from bfal_core.model.inducing import InducingPoints
from bfal_core.model.metric import fit_class_whitening
from bfal_core.model.posterior import UNOBSERVED, Observation, Posterior
from bfal_core.model.prior import Prior
from bfal_core.projection import normalize_rows
from tests.pools import make_blobs, solve_gaussian_process

FEATURES, TRUTH = make_blobs(200, 3, 1.0)
INDUCING = InducingPoints(normalize_rows(FEATURES), np.zeros(200), 0, Hyperparameters())
PRIOR = Prior(INDUCING.points, Hyperparameters()).covariance


@pytest.fixture
def posterior():
    """After observations were set, changed and taken away, singly and in batches."""
    posterior, rng = Posterior(INDUCING, PRIOR.copy(), 0.03), np.random.default_rng(0)
    posterior.set_classes([0, 1, 2])
    for size in [1] * 70 + [50, 5, 20] + [1] * 70:
        observations = {}
        for row in rng.choice(100, size, replace=False).tolist():
            confirmed = Observation(
                {int(TRUTH[row]): 1}, float(posterior.get_full_precision([row])[0])
            )
            kinds = (confirmed, Observation({0: 0.6, 2: 0.3}, 2.0), UNOBSERVED)
            observations[row] = kinds[rng.integers(3)]
        posterior.set_observations(observations)
    return posterior


def test_the_prior_is_a_covariance():
    assert pytest.approx(PRIOR.T, abs=1e-6) == PRIOR
    assert np.linalg.eigvalsh(PRIOR).min() > -1e-4


def test_updates_match_a_direct_solution(posterior):
    mean, covariance = solve_gaussian_process(PRIOR, posterior.observations, range(3))
    assert posterior.mean == pytest.approx(mean, abs=2e-3)
    assert posterior.get_cross_covariance(list(range(200))) == pytest.approx(covariance, abs=2e-3)
    assert posterior.variance == pytest.approx(covariance.diagonal(), abs=2e-3)


@pytest.mark.parametrize("column", range(3))
def test_the_look_ahead_matches_a_direct_solution(posterior, column):
    rows = [150, 151, *list(posterior.observations)[:6]]
    cross, (slopes, offsets) = (
        posterior.get_cross_covariance(rows),
        posterior.compute_update_coefficients(rows),
    )
    for i, row in enumerate(rows):
        predicted = posterior.mean + np.outer(cross[i], offsets[i] + slopes[i] * np.eye(3)[column])
        more = {row: Observation({column: 1}, posterior.get_full_precision([row])[0])}
        mean = solve_gaussian_process(PRIOR, posterior.observations | more, range(3))[0]
        assert predicted == pytest.approx(mean, abs=5e-3)


def test_the_metric_favours_what_tells_classes_apart():
    noise = 4 * np.random.default_rng(0).normal(size=(200, 2))
    points = normalize_rows(np.hstack([make_blobs(200, 3, 0.3, dimensions=4)[0], noise]))

    def compute_contrast(points):
        similarities, same = points @ points.T, TRUTH[:, None] == TRUTH
        return similarities[same].mean() - similarities[~same].mean()

    axes = fit_class_whitening(
        points, Metric(tuple(range(200)), tuple(TRUTH), (1.0,) * 200, 0), 0.15
    )
    assert compute_contrast(normalize_rows(points @ axes)) > 2 * compute_contrast(points)
