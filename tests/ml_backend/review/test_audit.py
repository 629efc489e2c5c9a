"""The audit's interval, and the score while answers are still coming."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.datasets import load_digits

from bfal_core import Class
from ml_backend.project import Snapshot
from ml_backend.review.accuracy_interval import compute_posterior_interval, compute_sample_size
from ml_backend.review.audit import sample_draws
from ml_backend.review.audit_score import score_draws
from ml_backend.review.classes import ClassOverview
from ml_backend.simulation.data import LabelledPool
from ml_backend.simulation.run import compute_accuracy
from ml_backend.store.audits import Draw, build_repeat_draw
from tests.ml_backend.review.simulated_audits import (
    build_learner_states,
    iter_answered_draws,
    measure_coverage,
    measure_power,
)


def build_draws(*images):
    """Build draws from a letter per question: ? is pending, and "" has no sample."""
    verdicts = {"y": "yes", "n": "no", "u": "unsure", "?": None}
    return [
        Draw(str(image), 1, False, "s" if letter else None, verdict=verdicts.get(letter))
        for image, letters in enumerate(images)
        for letter in letters or [""]
    ]


@pytest.mark.parametrize(("right", "wrong"), [(0, 5), (90, 10), (100, 0), (1, 1)])
def test_unanimous_answers_give_the_clopper_pearson_interval(right, wrong):
    exact = binomtest(right, right + wrong).proportion_ci()
    assert compute_posterior_interval([(9, 0)] * right + [(0, 9)] * wrong) == pytest.approx(
        exact, abs=1e-3
    )


def test_not_sure_widens_the_interval_both_ways():
    exact = binomtest(80, 100).proportion_ci().low, binomtest(90, 100).proportion_ci().high
    assert compute_posterior_interval([(9, 0)] * 80 + [(0, 9)] * 10, unsure=10) == pytest.approx(
        exact, abs=1e-3
    )
    assert score_draws(build_draws("u", "u")).accuracy is None


def test_the_majority_of_answers_decides_an_image():
    result = score_draws(build_draws("y", "nyy", "nn", "nyn", "nu", "n?", ""))
    assert (result.right, result.unasked, result.wrong, result.unsure, result.waiting) == (
        3,
        1,
        2,
        1,
        1,
    )
    assert [draw.image for draw in result.mistakes] == ["2", "3"]


def test_early_results_do_not_bias_a_partial_score():
    assert score_draws(build_draws("", "?", "")).accuracy is None
    assert score_draws(build_draws("nn", "", "u", "?", "", "")).right == 1
    assert score_draws(build_draws(*["y", "n?"] * 20)).accuracy[0] == 0.5


def run_audit(labels, truth, features):
    """Score a complete audit of 200 images, answered without errors."""
    founders = np.unique(labels, return_index=True)
    classes = tuple(
        Class(id=int(class_id), founder=int(row), members=(), name=None)
        for class_id, row in zip(*founders, strict=True)
    )
    snapshot = Snapshot(labels, np.ones(len(labels), "f4"), np.zeros(len(labels), bool), classes)
    random = np.random.default_rng(0)
    draws = sample_draws(ClassOverview(snapshot), features, 200, random, str)
    asked = iter_answered_draws(
        draws, lambda draw: truth[int(draw.image)] == truth[int(draw.sample)], random
    )
    return score_draws(list(asked))


def test_lone_images_of_a_larger_class_are_wrong():
    truth = np.arange(200) % 4
    labels = np.concatenate([truth[:160] + 1, np.arange(5, 45)])
    result = run_audit(labels, truth, np.eye(4)[truth])
    assert (result.measure, result.right, result.duplicated) == ("accuracy", 160, 40)
    assert result.accuracy.low < 0.8 < result.accuracy.high < 0.9


def test_categories_in_unrelated_pure_classes_have_a_low_accuracy():
    piece = np.arange(800) % 40
    truth = piece % 5
    features = np.random.default_rng(0).normal(size=(40, 16))[piece]
    result = run_audit(piece + 1, truth, features)
    assert not result.mistakes
    assert result.accuracy.low <= compute_accuracy(piece + 1, truth) <= result.accuracy.high < 0.8


def test_an_audit_without_class_counts_measures_purity():
    assert score_draws(build_draws("y", "nn")).measure == "purity"


@pytest.mark.parametrize(
    ("letters", "is_repeated"),
    [("n", False), ("y", True), ("yyn", True), ("yyy", False), ("ynn", False), ("yu", False)],
)
def test_a_match_with_a_larger_class_needs_three_yes_answers(letters, is_repeated):
    asked = [draw._replace(rank=1) for draw in build_draws(letters)]
    assert (build_repeat_draw(asked) is not None) == is_repeated


def test_the_interval_covers_the_truth_in_nine_of_ten_simulated_audits():
    features, truth = (array[:500] for array in load_digits(return_X_y=True))
    states = build_learner_states(LabelledPool(features, truth), answers=(1, 10, 25, 80))
    random = np.random.default_rng(0)
    error_rates = {"false_yes": 0.05, "false_no": 0.05}
    result = measure_coverage(states, features, truth, 60, 200, random, **error_rates)
    assert result.covered >= 0.9
    assert result.width < 0.2 and result.min_accuracy < 0.95


def test_an_audit_of_the_planned_size_mostly_shows_a_true_claim():
    random = np.random.default_rng(0)
    for claim, accuracy in ((0.9, 0.96), (0.98, 1.0)):
        size, shown = measure_power(claim, accuracy, 30, random, false_yes=0.05, false_no=0.05)
        assert size < 800 and shown >= 0.7
    assert compute_sample_size(0.95, 0.94, 2000, 1.0) is None
    assert compute_sample_size(0.999, 1.0, 2000, 1.0) is None
