"""Fit IMAGE_PRIOR and GROUP_PRIOR in bfal_core/hyperparameters.py, by empirical Bayes.

    python -m benchmarks.fit_priors DATA [POOL...]

A simulated annotator answers on each pool. Each run's calibrator is fitted under the prior, which
then moves to the mean of the fits. Check new weights with `benchmarks.answers_saved`.
"""

import numpy as np

from benchmarks import pools
from bfal_core import Answer, Hyperparameters, Learner
from bfal_core.hyperparameters import GROUP_PRIOR, IMAGE_PRIOR, CalibratorWeights
from bfal_core.model.calibrator import Calibrator, decode_case
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import iter_learning_curve

RUN_SIZES = ((300, 150), (1500, 500), (5000, 1000))  # (rows, answers)
ROUND_COUNT = 8


def collect_answers(features, truth, answer_count):
    """Run a learner, and return the logged answers that have the calibrator's input."""
    learner = Learner(features)
    next(iter_learning_curve(learner, YesNoAnnotator(truth, 0.01), [answer_count], in_flight=2))
    return [entry for entry in learner.log.values() if isinstance(entry, Answer) and entry.expected]


def fit_prior(prior, runs):
    """Return the prior means for `runs`, each a list of answers, starting from `prior`."""
    for _ in range(ROUND_COUNT):
        fits = []
        for answers in filter(None, runs):
            calibrator = Calibrator(prior, Hyperparameters())
            cases = np.array([decode_case(answer.expected.features) for answer in answers])
            calibrator.fit(cases, np.array([answer.same for answer in answers]))
            fits.append(calibrator.weights)
        prior = CalibratorWeights(*np.mean(fits, axis=0, dtype=float).round(2).tolist())
    return prior


def main():
    args = pools.build_parser(__doc__).parse_args()
    runs = [
        collect_answers(pool.features[:row_count], pool.truth[:row_count], answer_count)
        for _, pool in pools.iter_pools(args, pools.TUNED + pools.TUNED_PHOTOS)
        for row_count, answer_count in RUN_SIZES
    ]
    for is_group, prior in ((False, IMAGE_PRIOR), (True, GROUP_PRIOR)):
        selected = [[a for a in run if a.expected.is_group == is_group] for run in runs]
        print(fit_prior(prior, selected))


if __name__ == "__main__":
    main()
