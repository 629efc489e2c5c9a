"""The alternative that bfal is compared with is computed right, and charged what the docs say."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from benchmarks.picker import SimulatedPicker
from benchmarks.preannotation import RIDGE, Preannotations, compute_kernels, run_clustering
from benchmarks.specialist import get_time_to_reach
from ml_backend.simulation.data import LabelledPool


def test_refitting_after_each_check_is_kernel_ridge_regression():
    rng = np.random.default_rng(0)
    kernel = compute_kernels(rng.normal(size=(60, 5)))[1]
    prior = rng.dirichlet(np.ones(4), 60)
    model = Preannotations(prior, kernel)
    picked = rng.integers(4, size=20)
    for row, class_number in enumerate(picked):
        model.record_label(row, class_number)
    ridge = KernelRidge(RIDGE, kernel="precomputed")
    ridge.fit(kernel[:20, :20], np.eye(4)[picked] - prior[:20])
    direct = (prior + ridge.predict(kernel[:, :20])).argmax(axis=1)
    assert model.get_labels().tolist() == [*picked, *direct[20:]]


@pytest.mark.parametrize(("suggested", "seconds"), [([2, 0], 2.35), ([0, 2], 2.95), ([0], 7.35)])
def test_pick_duration(suggested, seconds):
    picker = SimulatedPicker(np.arange(3), seed=0)
    assert picker.pick_class(2, suggested) == 2
    assert picker.seconds == pytest.approx(seconds)


def test_clusters_count_only_once_all_are_named():
    truth = np.arange(60) % 2
    features = np.eye(2)[truth] + np.random.default_rng(0).normal(0, 0.01, (60, 2))
    # One cluster for each class: two pages, two typed names and one suggestion that does not fit.
    naming_seconds = 2 * (1.75 + 5) + 0.6
    times = [naming_seconds - 0.1, naming_seconds + 0.1]
    assert run_clustering(LabelledPool(features, truth), 0, times)[1] == [0, 1]


@pytest.mark.parametrize(("target", "expected"), [(0.1, 0), (0.7, 25), (0.95, np.inf)])
def test_a_target_is_reached_once_the_curve_stays_above_it(target, expected):
    curve = np.array([0.2, 0.8, 0.5, 0.9])
    assert get_time_to_reach(target, curve, [0, 10, 20, 30]) == pytest.approx(expected)
