"""Synthetic pools for the learner's tests."""

import numpy as np

from bfal_core import Answer, Learner
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import iter_answered_questions


def make_blobs(count, classes, spread, seed=0, dimensions=16):
    """Return features and true classes. `spread` is the noise relative to that of the centres."""
    rng = np.random.default_rng(seed)
    truth = np.arange(count) % classes
    centres = rng.normal(size=(classes, dimensions))
    return centres[truth] + spread * rng.normal(size=(count, dimensions)), truth


def answer_questions(learner, truth, count, error_rate=0.0, in_flight=1, seed=0):
    """Have a simulated annotator answer `count` questions, and return them."""
    questions = iter_answered_questions(learner, YesNoAnnotator(truth, error_rate, seed), in_flight)
    return [question for _, question in zip(range(count), questions, strict=False)]


def record_entries(learner: Learner, entries):
    """Record `entries` under new keys, and return the keys."""
    keys = [object() for _ in entries]
    for key, entry in zip(keys, entries, strict=True):
        learner.record(key, entry)
    return keys


def make_yes_answers(rows):
    """Return a yes answer between each of `rows` and the first."""
    return [Answer(int(row), int(rows[0]), True) for row in rows[1:]]


def solve_gaussian_process(prior, observations, ids):
    """Return a Gaussian process's posterior mean and covariance by a direct solve."""
    rows = list(observations)
    targets = [[each.targets.get(i, 0) for i in ids] for each in observations.values()]
    noise = np.diag([1 / each.precision for each in observations.values()])
    weights = np.linalg.solve(prior[np.ix_(rows, rows)] + noise, prior[rows]).T
    return weights @ targets, prior - weights @ prior[rows]
