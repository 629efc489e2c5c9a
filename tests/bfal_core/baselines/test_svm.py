"""The fast maths of the papers' strategies against direct solutions."""

import numpy as np
import pytest
from sklearn.svm import SVC

from bfal_core.baselines.linkage import find_overlapping_classes
from bfal_core.baselines.svm import model as model_module
from bfal_core.baselines.svm import solver
from bfal_core.baselines.svm.kernels import KERNELS, rbf_kernel
from bfal_core.baselines.svm.lookahead import retrain_with_candidates
from bfal_core.baselines.svm.model import CalibratedSvm
from bfal_core.baselines.svm.one_vs_one import OneVsOneSvm
from bfal_core.baselines.svm.probabilities import compute_class_probabilities, fit_slope
from bfal_core.baselines.svm.representatives import select_representatives
from bfal_core.projection import normalize_rows


def make_pool(spread, classes=4, count=200):
    truth = np.arange(count) % classes
    noise = np.random.default_rng(0).normal(size=(count, 12))
    return normalize_rows(np.eye(12)[truth] + spread * noise), truth


def get_first_members(truth, sizes):
    return [tuple(np.flatnonzero(truth == c)[:size].tolist()) for c, size in enumerate(sizes)]


POINTS, TRUTH = make_pool(0.5)
CLASSES = get_first_members(TRUTH, [1, 5, 20, 30])


@pytest.mark.parametrize("kernel", ["rbf", "linear", "polynomial"])
def test_outputs_match_libsvm(kernel, monkeypatch):
    monkeypatch.setattr(solver, "TOLERANCE", 1e-3)
    svm = OneVsOneSvm(POINTS, CLASSES, KERNELS[kernel])
    svc = SVC(C=solver.PENALTY, kernel=KERNELS[kernel], decision_function_shape="ovo")
    expected = svc.fit(svm.points, TRUTH[svm.rows]).decision_function(POINTS)
    outputs = svm.compute_decisions(POINTS)[np.triu_indices(4, 1)].T
    assert outputs == pytest.approx(expected, abs=0.02)


def test_the_margin_between_two_points_is_half_their_distance():
    margins = OneVsOneSvm(POINTS, [(0,), (1,)], KERNELS["linear"]).compute_margins()
    assert margins[0, 1] == pytest.approx(np.linalg.norm(POINTS[0] - POINTS[1]) / 2, rel=1e-4)


def test_copying_unchanged_pairs_equals_retraining():
    changed = [CLASSES[3], (*CLASSES[1], 197), (199,), CLASSES[2]]
    updated = OneVsOneSvm(POINTS, changed, rbf_kernel, OneVsOneSvm(POINTS, CLASSES, rbf_kernel))
    fresh = OneVsOneSvm(POINTS, changed, rbf_kernel)
    assert updated.compute_decisions(POINTS) == pytest.approx(
        fresh.compute_decisions(POINTS), abs=0.03
    )


def test_the_look_ahead_equals_retraining():
    labels, opponents = np.array([[2], [0]]), np.array([[[0, 1, 3]], [[1, 2, 3]]])
    svm = OneVsOneSvm(POINTS, CLASSES, rbf_kernel)
    margins, outputs = retrain_with_candidates(svm, POINTS[[150, 151]], labels, opponents, POINTS)
    for i, (row, label) in enumerate([(150, 2), (151, 0)]):
        extended = [(*members, row) if c == label else members for c, members in enumerate(CLASSES)]
        direct = OneVsOneSvm(POINTS, extended, rbf_kernel)
        assert outputs[i, 0] == pytest.approx(
            direct.compute_decisions(POINTS)[label, opponents[i, 0]], abs=0.05
        )
        assert margins[i, 0] == pytest.approx(
            direct.compute_margins()[label, opponents[i, 0]], rel=0.01
        )


def test_coupling_recovers_the_probabilities_of_consistent_pairs():
    probabilities = np.array([0.6, 0.3, 0.1], np.float32)
    decisions = np.log(probabilities[:, None] / probabilities)[:, :, None] / 2
    assert compute_class_probabilities(decisions, slope=2)[0] == pytest.approx(
        probabilities, rel=1e-5
    )


def test_the_sigmoid_is_flatter_where_classes_overlap():
    classes = get_first_members(TRUTH, [20] * 4)
    assert (
        fit_slope(make_pool(1.5)[0], classes, rbf_kernel)
        < 2
        < fit_slope(make_pool(0.2)[0], classes, rbf_kernel)
    )


def test_probabilities_are_as_accurate_as_votes_with_two_labels_per_class():
    points, truth = make_pool(0.25, classes=12, count=600)
    model = CalibratedSvm(
        points, get_first_members(truth, [2] * 12), list(range(24)), rbf_kernel, None
    )
    votes = (model.svm.compute_decisions(points) > 0).sum(axis=1).argmax(axis=0)
    accuracy = np.mean(model.predict_probabilities(points).argmax(axis=1) == truth)
    assert accuracy >= np.mean(votes == truth) - 0.01 > 0.6


def test_beyond_the_limit_large_classes_keep_their_first_and_newest_rows(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_TRAINING_ROWS", 26)
    trained = CalibratedSvm(POINTS, CLASSES, sorted(sum(CLASSES, ())), rbf_kernel, None).svm.classes
    assert trained == [*CLASSES[:2], *(members[:1] + members[-9:] for members in CLASSES[2:])]


def test_representatives_weigh_each_class_by_its_size():
    points, truth = make_pool(0.05)
    chosen, fractions = select_representatives(points, 20, rbf_kernel, seed=0)
    assert np.bincount(chosen.argmax(axis=1), fractions) == pytest.approx(np.bincount(truth) / 200)


def test_linkage_finds_the_halves_of_a_class_whatever_their_size():
    points, truth = make_pool(0.1)
    first, second = get_first_members(truth, [30, 30])
    overlaps = find_overlapping_classes(
        OneVsOneSvm(points, [first[:12], second, first[12:]], rbf_kernel)
    )
    assert [pair[:2] for pair in overlaps] == [(0, 2)]
