"""Audits that simulated annotators answer, and how often their intervals cover the truth."""

from typing import NamedTuple

import numpy as np

from ml_backend.project import Snapshot
from ml_backend.review import audit
from ml_backend.review.accuracy_interval import compute_sample_size
from ml_backend.review.audit_score import score_draws
from ml_backend.review.classes import ClassOverview
from ml_backend.simulation.run import compute_accuracy
from ml_backend.store.audits import Draw, build_repeat_draw


class Coverage(NamedTuple):
    covered: float
    width: float
    min_accuracy: float


def build_learner_states(pool, answers):
    """Return the class overview after each of the answer counts `answers`."""
    learner = pool.create_learner()
    truth = pool.truth
    states = []
    for count in range(1, max(answers) + 1):
        question = learner.ask()
        learner.tell(question, bool(truth[question.query] == truth[question.sample]))
        if count in answers:
            arrays = (learner.labels(), learner.confidence(), learner.confirmed())
            states.append(ClassOverview(Snapshot(*arrays, tuple(learner.classes()))))
    return states


def iter_answered_draws(draws, is_same, random, false_yes=0.0, false_no=0.0):
    """Yield `draws` and their repeats, answered with the given error rates."""

    def answer_draw(draw):
        if is_same(draw):
            return draw._replace(verdict="no" if random.random() < false_no else "yes")
        return draw._replace(verdict="yes" if random.random() < false_yes else "no")

    for draw in draws:
        asked = [answer_draw(draw) if draw.sample else draw]
        while repeat := build_repeat_draw(asked):
            asked.append(answer_draw(repeat))
        yield from asked


def measure_coverage(states, features, truth, runs, size, random, **error_rates):
    """Simulate `runs` audits of `size` images, taking the class overviews `states` in turn."""

    def is_same(draw):
        return truth[int(draw.image)] == truth[int(draw.sample)]

    results = []
    for run in range(runs):
        classes = states[run % len(states)]
        accuracy = compute_accuracy(classes.snapshot.labels, truth)
        draws = audit.sample_draws(classes, features, size, random, str)
        asked = list(iter_answered_draws(draws, is_same, random, **error_rates))
        _, low, high = score_draws(asked).accuracy
        is_covered = low <= accuracy <= high
        results.append((is_covered, high - low, accuracy))
    covered, widths, accuracies = np.transpose(results)
    return Coverage(covered.mean(), widths.mean(), accuracies.min())


def measure_power(claim, true_accuracy, runs, random, **error_rates):
    """Return an audit's planned size, and how often its lower bound reaches `claim`.

    Each image is compared with all of three larger classes, none of which duplicates its own.
    """
    size = compute_sample_size(claim, true_accuracy, audit.MAX_AUDIT_SIZE, 1.0)
    draws = [
        Draw(str(image), rank, False, "sample", rank=rank, larger_class_count=3)
        for image in range(size)
        for rank in range(4)
    ]
    success_count = 0
    for _ in range(runs):
        is_correct = random.random(size) < true_accuracy

        def is_same(draw, is_correct=is_correct):
            return draw.rank == 0 and is_correct[int(draw.image)]

        asked = list(iter_answered_draws(draws, is_same, random, **error_rates))
        success_count += score_draws(asked).accuracy.low >= claim
    return size, success_count / runs
