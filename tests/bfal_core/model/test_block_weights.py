import numpy as np
import pytest
from scipy.optimize import approx_fprime

from bfal_core import Learner, log
from bfal_core.model.block_weights import compute_leave_one_out_loss
from bfal_core.model.kernel import compute_squared_distances
from bfal_core.projection import normalize_rows
from ml_backend.simulation.run import compute_accuracy
from tests.pools import answer_questions, make_blobs

INFORMATIVE, TRUTH = make_blobs(300, 6, 0.9)
DISTRACTING = make_blobs(300, 7, 0.9, seed=1)[0]
FEATURES = np.hstack([100 * DISTRACTING, INFORMATIVE])


def test_the_gradient_matches_finite_differences():
    blocks = [normalize_rows(block[:40]) for block in (INFORMATIVE, DISTRACTING)]
    distances = np.array([compute_squared_distances(block, block) for block in blocks], float)
    arguments = distances, np.append(TRUTH[:39], 6), 0.03
    parameters = np.array([-0.5, -1.0, 1.5])
    expected = approx_fprime(parameters, lambda x: compute_leave_one_out_loss(x, *arguments)[0])
    assert compute_leave_one_out_loss(parameters, *arguments)[1] == pytest.approx(expected, 1e-3)


def test_answers_weight_the_informative_block_and_a_restart_agrees():
    learner = Learner(FEATURES, feature_blocks=[16, 16])
    assert learner.block_weights() == [0.5, 0.5]
    answer_questions(learner, TRUTH, 220)
    assert learner.block_weights()[1] > 0.8
    assert learner.feature_scales()[0] < 0.005 * learner.feature_scales()[-1]
    assert compute_accuracy(learner.labels(), TRUTH) > 0.9

    stored = log.loads(log.dumps(learner.log))
    resumed = Learner(FEATURES, feature_blocks=[16, 16], log=stored)
    assert resumed.block_weights() == learner.block_weights()
    assert (resumed.labels() == learner.labels()).all()
    with_other_blocks = Learner(FEATURES, feature_blocks=[16, 8, 8], log=stored)
    assert with_other_blocks.block_weights()[0] < 0.2


def test_a_constant_block_is_ignored():
    features = np.hstack([np.full((300, 4), 0.1), INFORMATIVE]).astype(np.float16)
    learner = Learner(features, feature_blocks=[4, 16])
    answer_questions(learner, TRUTH, 60)
    assert compute_accuracy(learner.labels(), TRUTH) > 0.9
