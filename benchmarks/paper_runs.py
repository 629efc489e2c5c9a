"""One simulated run for papers.py: its pool and its metrics."""

import time
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benchmarks.cache import load_or_compute
from bfal_core import Label, Learner, StrategyOptions
from ml_backend.simulation.annotator import ANNOTATORS
from ml_backend.simulation.data import read_features
from ml_backend.simulation.run import (
    compute_accuracy,
    compute_class_accuracies,
    get_checkpoints,
    iter_answered_questions,
)

# The pool's size, the test set's size and the kernel: the paper's Table 2, as far as it goes.
SETUPS = {
    "usps": (5000, 2000, "rbf"),
    "pendigits": (5000, 2000, "linear"),
    "letter": (5000, 2000, "rbf"),
    "scene13": (2859, 1000, "linear"),
    "caltech101": (1515, 1515, "linear"),
    "cifar10": (48_000, 2000, "rbf"),
}
PER_CALTECH_CLASS = 15


@dataclass(frozen=True)
class Run:
    data: str
    strategy: str
    feedback: str
    answers: int
    start: int = 0  # random rows with an exact label
    error_rate: float = 0.0
    index: str = "exact"
    misses: int | None = 5
    classes: int | None = None  # only so many of Caltech-101's
    imbalanced: bool = False
    until_all_met: bool = False


def split_pool(run, truth, seed):
    """Return the rows of the pool and of the test set. `truth` is in random order."""
    size, test_size, _ = SETUPS[run.data]
    rank = np.zeros(len(truth), int)  # each row's index within its class
    for true_class in np.unique(truth):
        rank[truth == true_class] = np.arange(np.sum(truth == true_class))
    if run.data == "caltech101":
        chosen = np.isin(truth, np.random.default_rng(seed).permutation(101)[: run.classes])
        pool, test = (chosen & (rank // PER_CALTECH_CLASS == half) for half in (0, 1))
        return np.random.default_rng(seed).permutation(np.flatnonzero(pool)), np.flatnonzero(test)
    rows = np.arange(len(truth))
    if run.imbalanced:  # from 19% of the pool down to 1%
        pool = np.flatnonzero((rank < 760 - 80 * truth) & (rows < len(rows) - test_size))
        return np.random.default_rng(seed).permutation(pool), rows[-test_size:]
    return rows[:size], rows[-test_size:]


def measure_run(run, directory, seed):
    data = read_features(directory / f"{run.data}.npz", seed=seed)
    pool, test = split_pool(run, data.truth, seed)
    truth = np.unique(data.truth[pool], return_inverse=True)[1]
    options = (
        None if run.strategy == "voi" else StrategyOptions(SETUPS[run.data][2], misses=run.misses)
    )
    learner = Learner(
        data.features[pool], seed, run.strategy, run.index, options=options, answer_cost=1
    )
    annotator = ANNOTATORS[run.feedback](truth, run.error_rate, seed)
    for row in range(run.start):
        learner.record(("label", row), Label(row, str(truth[row])))
    questions = iter_answered_questions(learner, annotator)
    checkpoints = set(get_checkpoints(run.answers, 20))
    curve = []
    discovered = []
    queries = []
    choice_seconds = []
    training_seconds = []
    for answer_count in range(run.answers + 1):
        if answer_count:
            started = time.process_time()
            question = next(questions, None)
            choice_seconds.append(time.process_time() - started)
            queries += [question.query] if question else []
        started = time.process_time()
        learner.predict(data.features[:1])  # has the model trained, apart from the choice
        training_seconds.append(time.process_time() - started)
        if answer_count % 10 == 0:
            rows = [row for each in learner.classes() for row in (each.founder, *each.members)]
            discovered.append(len(set(truth[rows])))
        done = answer_count == run.answers or (
            run.until_all_met and discovered[-1] == annotator.class_count
        )
        if done or (answer_count in checkpoints and not run.until_all_met):
            predictions = learner.predict(data.features[test])
            accuracy = compute_accuracy(predictions, data.truth[test])
            curve.append(
                [answer_count, answer_count * annotator.seconds, accuracy, len(learner.classes())]
            )
        if done:
            break
    queries = list(dict.fromkeys(queries))
    return {
        "curve": curve,
        "met": discovered,  # true classes with a member in some class, every 10 answers
        "picks": np.bincount(truth[queries], minlength=annotator.class_count).tolist(),
        "by_class": compute_class_accuracies(predictions, data.truth[test]).tolist(),
        "choice_seconds": np.median(choice_seconds),
        "step_seconds": np.median(np.add(choice_seconds, training_seconds[1:])),
    }


@cache
def get_results(data, directory, seeds, run):
    """Return a run's result for each seed. The papers' strategies are cached in `directory`."""
    if run.strategy == "voi":
        return [measure_run(run, data, seed) for seed in range(seeds)]
    return [
        load_or_compute(directory, (run, seed), partial(measure_run, run, data, seed))
        for seed in range(seeds)
    ]
