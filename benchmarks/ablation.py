"""Measure what each rule of the default strategy earns, by switching it off on paired seeds.

    OMP_NUM_THREADS=1 python -m benchmarks.ablation FILE.npz...

The files are those of `benchmarks.specialist`. Each seed draws other rows. The score of a run is
its accuracy, averaged along the learning curve, with a simulated annotator who has two questions
open. A cell is the mean change in points without the rule, with a 95% interval over the seeds.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks import pools
from benchmarks.specialist import OPEN_PAGES, read_pool
from bfal_core import Hyperparameters, Learner
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import iter_learning_curve

ERROR_RATE = 0.008
ABLATIONS = {
    "The graph kernel": {"graph_kernel_weight": 0},
    "Whitening by neighbours": {"neighbour_shrinkage": 1e6},
    "The learned metric": {"first_refit": 10**9},
    "Fitting the calibrator": {"weight_prior_std": 1e-6, "intercept_prior_std": 1e-6},
    "The weight on new classes": {"min_discovery_rate": 1e-6},
    "The discount on merges": {"merge_discount": 1},
    "Soft evidence of duplicates": {"duplicate_evidence_weight": 0},
    "Probes": {"probe_fraction": 0},
}


def measure_scores(args, changes):
    """Return the (pools, seeds) scores in percent, with these hyperparameters changed."""
    checkpoints = np.linspace(0, args.answers, 11).astype(int)[2:]
    hyperparameters = Hyperparameters(**changes)
    scores = np.empty((len(args.files), args.seeds))
    for pool_scores, pool in zip(scores, map(read_pool, args.files), strict=True):
        for seed in range(args.seeds):
            rows = np.random.default_rng(seed).permutation(len(pool.truth))[: args.rows]
            learner = Learner(
                pool.features[rows],
                seed,
                feature_blocks=pool.feature_blocks,
                hyperparameters=hyperparameters,
            )
            annotator = YesNoAnnotator(pool.truth[rows], ERROR_RATE, seed)
            curve = iter_learning_curve(learner, annotator, checkpoints, OPEN_PAGES)
            pool_scores[seed] = 100 * np.mean([point.accuracy for point in curve])
    return scores


def format_difference(differences):
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{differences.mean():+.1f} ± {margin:.1f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--answers", type=int, default=160)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    pools.print_headings("Without", *(f"`{path.stem}`" for path in args.files), "Mean")
    with ProcessPoolExecutor(args.jobs) as executor:
        results = executor.map(partial(measure_scores, args), [{}, *ABLATIONS.values()])
        baseline = next(results)
        for name, scores in zip(ABLATIONS, results, strict=True):
            differences = scores - baseline
            cells = map(format_difference, (*differences, differences.mean(axis=0)))
            pools.print_row(name, *cells)


if __name__ == "__main__":
    main()
