"""The learner on a large synthetic pool: 384 dimensions, 1,000 well-separated classes.

python -m benchmarks.million --rows 1000000
"""

import argparse
import resource
import time

import numpy as np

from bfal_core import Answer, Learner, edits
from bfal_core.arrays import split_into_chunks
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import compute_accuracy, iter_answered_questions

CLASS_COUNT = 1000
DIMENSIONS = 384
SPREAD = 0.7


def make_pool(rows):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLASS_COUNT, DIMENSIONS), "f4")
    truth = rng.integers(CLASS_COUNT, size=rows)
    features = rng.standard_normal((rows, DIMENSIONS), "f4")
    for part in split_into_chunks(rows):
        features[part] = SPREAD * features[part] + centres[truth[part]]
    return features, truth


def run_timed(action):
    """Return the result of `action()` and its duration in seconds."""
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def measure_scaling(rows):
    features, truth = make_pool(rows + 1000)
    pool = features[:rows]
    later = features[rows:]
    learner, building = run_timed(lambda: Learner(pool))
    questions = iter_answered_questions(learner, YesNoAnnotator(truth))
    print(f"First question: {building + run_timed(questions.__next__)[1]:.1f} s")
    steps = 1000 * np.array([run_timed(questions.__next__)[1] for _ in range(999)])
    print(f"Step: p95 {np.percentile(steps, 95):.1f} ms, longest {steps.max():.0f} ms")
    labels, seconds = run_timed(learner.labels)
    accuracy = compute_accuracy(labels, truth[:rows])
    print(f"Labels: {seconds:.2f} s; accuracy {accuracy:.1%} after 1,000 answers")
    next(questions)
    print(f"Labels again after one answer: {run_timed(learner.labels)[1]:.2f} s")
    print(f"Classes: {len(learner.classes()):,}")
    print(f"Adding 1,000 rows: {run_timed(lambda: (learner.add(later), learner.ask()))[1]:.1f} s")

    # The other 9,000 answers link random rows to their classes, the costliest log to replay.
    founders = {truth[each.founder]: each.founder for each in learner.classes()}
    pairs = ((row, founders.get(truth[row], row)) for row in range(9000))
    log = learner.log | {
        row: Answer(row, founder, True) for row, founder in pairs if row != founder
    }
    learner = questions = None
    log = Learner(features, log=log).log
    learner, resuming = run_timed(lambda: Learner(features, log=log))
    resuming += run_timed(learner.ask)[1]
    print(f"Resuming with 10,000 answers, to the first question: {resuming:.1f} s")
    print(f"Then all labels: {run_timed(learner.labels)[1]:.1f} s")
    first, second = (each.id for each in learner.classes()[:2])
    learner.record("merge", *edits.merge(learner, first, second))
    learner.record("name", *edits.rename(learner, first, "a name"))
    old = learner.log[key := next(k for k, entry in log.items() if isinstance(entry, Answer))]
    for name, change in {
        "Undoing a merge": {"merge": None},
        "Editing an old answer": {key: Answer(old.query, old.sample, not old.same)},
    }.items():
        seconds = run_timed(lambda change=change: (learner.apply(change), learner.ask()))[1]
        labels_seconds = run_timed(learner.labels)[1]
        confidence_seconds = run_timed(learner.confidence)[1]
        later_steps = f"labels {labels_seconds:.2f} s and confidence {confidence_seconds:.2f} s"
        print(f"{name}: {seconds:.2f} s; then {later_steps}")
    pages = []
    for _ in range(40):
        page, seconds = run_timed(learner.ask_page)
        pages.append(1000 * seconds)
        yes = [i for i, q in enumerate(page.questions) if truth[q.query] == truth[q.sample]]
        learner.tell_page(page, yes[:1] if page.kind == "lineup" else yes)
    print(f"Choosing a page: p95 {np.percentile(pages, 95):.0f} ms")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    measure_scaling(parser.parse_args().rows)
