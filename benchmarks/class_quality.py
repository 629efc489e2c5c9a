"""How often a class's interval holds its true precision, and how well a division recovers a class.

    OMP_NUM_THREADS=1 python -m benchmarks.class_quality FILE.npz... [--divide PART REST]

The files are as for `benchmarks.specialist`, and annotators are simulated. With --divide, the true
classes with these two indices count as one until a few examples of PART divide them.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.specialist import read_pool
from bfal_core import Learner, edits
from ml_backend.project import Snapshot
from ml_backend.review.class_quality import (
    DEFAULT_CHECK_COUNT,
    estimate_precisions,
    iter_random_checks,
)
from tests.pools import answer_questions, record_entries

ERROR_RATE = 0.008
ANSWERS_PER_IMAGE = (0, 0.05, 0.15, 0.3)
MIN_CLASS_SIZE = 5
CHECKED_CLASS_COUNT = 5
ANSWERS_BEFORE_DIVISION = 300
ANSWERS_AFTER_DIVISION = 40
EXAMPLE_COUNT = 6
SEED_COUNT = 3


def score_intervals(learner, truth, drawn_rows, min_class_size=MIN_CLASS_SIZE):
    """Return, by class id, whether the interval holds the true precision, and its width."""
    labels = learner.labels()
    snapshot = Snapshot(
        labels=labels,
        confirmed=learner.confirmed(),
        membership=learner.membership(),
        answers=learner.answers,
    )
    posteriors = estimate_precisions(snapshot, list(iter_random_checks(snapshot, drawn_rows, ())))
    scores = {}
    for class_ in learner.classes():
        if len(true_classes := truth[labels == class_.id]) >= min_class_size:
            category = np.bincount(truth[list(class_.members or [class_.founder])]).argmax()
            precision = round((true_classes == category).mean(), 4)
            _, low, high = posteriors[class_.id].compute_interval()
            scores[class_.id] = (low <= precision <= high, high - low)
    return scores


def check_classes(learner, truth, class_ids, rng):
    """Answer one pair about each of a few random unconfirmed rows of `class_ids`."""
    answer_counts = Counter(answer.query for answer in learner.answers)
    unconfirmed_labels = np.where(learner.confirmed(), -1, learner.labels())
    shuffled = (rng.permutation(np.flatnonzero(unconfirmed_labels == i)) for i in class_ids)
    rows = [row for each in shuffled for row in each[:DEFAULT_CHECK_COUNT].tolist()]
    for question in filter(None, map(learner.question_about, rows)):
        is_same = truth[question.query] == truth[question.sample]
        learner.tell(question, is_same != (rng.random() < ERROR_RATE))
    return {row: answer_counts[row] for row in rows}


def format_scores(scores):
    is_covered, widths = np.transpose(list(scores))
    return f"{is_covered.sum():.0f}/{len(widths)}, {100 * widths.mean():.0f} points wide"


def print_coverage(name, pool):
    learner = Learner(pool.features, feature_blocks=pool.feature_blocks)
    for seed, rate in enumerate(ANSWERS_PER_IMAGE):
        count = round(rate * len(learner)) - len(learner.answers)
        answer_questions(learner, pool.truth, count, ERROR_RATE, seed=seed)
        scores = score_intervals(learner, pool.truth, {})
        print(f"{name}, {rate} answers an image: {format_scores(scores.values())}", flush=True)
    largest_ids = [i for i, _ in Counter(learner.labels()).most_common(CHECKED_CLASS_COUNT)]
    drawn_rows = check_classes(learner, pool.truth, largest_ids, np.random.default_rng(0))
    checked = score_intervals(learner, pool.truth, drawn_rows)
    for title, each in (("before", scores), ("after", checked)):
        largest = (each[class_id] for class_id in largest_ids if class_id in each)
        print(f"{name}, largest classes {title} checks: {format_scores(largest)}")


def print_divisions(pool, part, rest):
    truth = pool.truth
    coarse = Learner(pool.features, feature_blocks=pool.feature_blocks)
    coarse_truth = np.where(truth == part, rest, truth)
    answer_questions(coarse, coarse_truth, ANSWERS_BEFORE_DIVISION, ERROR_RATE)
    class_id = Counter(coarse.labels()[truth == rest]).most_common(1)[0][0]
    part_rows = np.flatnonzero((coarse.labels() == class_id) & (truth == part))
    for seed in range(SEED_COUNT):
        learner = Learner(pool.features, feature_blocks=pool.feature_blocks, log=coarse.log)
        examples = np.random.default_rng(seed).choice(part_rows, EXAMPLE_COUNT, replace=False)
        [entry] = edits.split(learner, examples)
        record_entries(learner, [entry])
        answer_questions(learner, truth, ANSWERS_AFTER_DIVISION, ERROR_RATE, seed=seed)
        is_new = learner.labels() == entry.class_id
        print(
            f"{type(entry).__name__}: {is_new[part_rows].sum()} of {len(part_rows)} followed, "
            f"and {(is_new & (truth != part)).sum()} wrongly"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--divide", nargs=2, type=int, metavar=("PART", "REST"))
    arguments = parser.parse_args()
    for path in arguments.files:
        if arguments.divide:
            print_divisions(read_pool(path), *arguments.divide)
        else:
            print_coverage(path.stem, read_pool(path))


if __name__ == "__main__":
    main()
