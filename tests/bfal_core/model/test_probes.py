"""The estimate on pools whose classes are not the clusters of their features."""

import numpy as np
import pytest

from bfal_core import Answer, Hyperparameters, Learner, log
from bfal_core.log import Expectation
from bfal_core.model.probes import Probes
from bfal_core.partition import Partition
from ml_backend.simulation.run import compute_accuracy
from tests.pools import answer_questions, make_blobs

FEATURES, CLUSTERS = make_blobs(600, 40, 0.3)


@pytest.mark.parametrize(
    "truth",
    [CLUSTERS % 4, 2 * CLUSTERS + np.random.default_rng(0).integers(2, size=600)],
    ids=["groups of unrelated clusters", "classes within a cluster"],
)
def test_the_lower_end_stays_below_the_accuracy(truth):
    learner = Learner(FEATURES)
    for _ in range(8):
        answer_questions(learner, truth, 25)
        accuracy = compute_accuracy(learner.labels(), truth)
        assert learner.estimate()[0] <= accuracy + 0.03
        assert not learner.has_reached(accuracy + 0.03)
        assert accuracy > 0.9 or not learner.should_stop


def test_a_target_is_reached_on_probes_which_a_restart_keeps():
    learner = Learner(FEATURES)
    assert not learner.has_reached(0.5)
    questions = answer_questions(learner, CLUSTERS, 300)
    assert {q.kind for q in questions if q.is_probe} >= {"image"}
    assert learner.has_reached(0.9)
    resumed = Learner(FEATURES, log=log.loads(log.dumps(learner.log)))
    assert resumed.has_reached(0.9)
    assert resumed.estimate() == pytest.approx(learner.estimate(), abs=0.005)

    without_probes = Learner(FEATURES, hyperparameters=Hyperparameters(probe_fraction=0))
    answer_questions(without_probes, CLUSTERS, 100)
    assert not without_probes.has_reached(0.9)


def test_the_accuracy_test_keeps_its_level_under_repeated_looks():
    def ever_passes(error_rate, seed):
        partition = Partition({})
        probes = Probes(partition, Hyperparameters())
        expectation = Expectation(0.9, False, "", probe="image")
        for row, draw in enumerate(np.random.default_rng(seed).random(200), 1):
            answer = Answer(row, 0, bool(draw > error_rate), expected=expectation)
            partition.apply_entry(row, answer)
            probes.add_answer(answer, 1)
            if row % 10 == 0 and probes.shows_error_rate_below(0.1):
                return True
        return False

    assert sum(ever_passes(0.1, seed) for seed in range(50)) <= 5
    assert all(ever_passes(0.01, seed) for seed in range(10))
