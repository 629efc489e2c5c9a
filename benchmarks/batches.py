"""The answers that `same_class` and `start_from` save, with a simulated annotator of pairs.

    python -m benchmarks.batches FEATURES.npz... [--seeds N]

Each file is what `bfal embed DIRECTORY --output` wrote for a directory with a subdirectory for each
class. A track is ten random images of one class, and a tenth of the tracks are mixed at random. The
two batches are the halves of the pool, and the first has its true labels. A cell gives the answers
after which the mean accuracy stays at that level. The last column is the mean accuracy over time.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import pools
from benchmarks.specialist import read_pool
from bfal_core.classifier import Classifier
from ml_backend.pool.model_files import Manifest, NamedClass
from ml_backend.pool.start_model import build_start_model
from ml_backend.project.inherited_rows import build_inherited_entries
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.data import LabelledPool
from ml_backend.simulation.run import compute_accuracy, iter_answered_questions

TRACK_LENGTH = 10
LEVELS = (0.85, 0.9, 0.95)
STEP = 10  # answers
MAX_ANSWERS = 400
ERROR_RATE = 0.008


def select_rows(pool, rows):
    return LabelledPool(pool.features[rows], pool.truth[rows], pool.feature_blocks)


def make_tracks(truth, rng):
    """Return the track of each row, for a pool in random order."""
    ranks = np.zeros(len(truth), int)
    for class_index in np.unique(truth):
        ranks[truth == class_index] = range((truth == class_index).sum())
    tracks = np.unique(truth * len(truth) + ranks // TRACK_LENGTH, return_inverse=True)[1]
    is_mixed = np.isin(tracks, rng.permutation(tracks.max() + 1)[: tracks.max() // 10])
    tracks[is_mixed] = rng.permutation(tracks[is_mixed])
    return tracks


def start_learner(batch, previous, seed):
    """Return a learner of `batch` that starts from a model of `previous`, as a project does."""
    classifier = Classifier().fit(previous.features, previous.truth + 1)
    classes = [NamedClass(id=i, name=f"kind {i}") for i in classifier.classes_]
    model = build_start_model(
        Manifest(encoder=None, classes=classes, weights_sha256=""), classifier
    )
    rows = list(range(len(batch.truth), len(batch.truth) + len(model.features)))
    log = build_inherited_entries(model, rows, keep_ids=True)
    learner = batch.create_learner(seed, log=log, removed_features=model.features)
    learner.propose([])
    return learner


def measure_curve(learner, truth, seed):
    """Return the accuracy after 0, STEP, 2 * STEP, ... answers, which ends once it is 99%."""
    questions = iter_answered_questions(learner, YesNoAnnotator(truth, ERROR_RATE, seed), 2)
    curve = []
    for _ in range(MAX_ANSWERS // STEP + 1):
        if curve and curve[-1] < 0.99:
            for _ in range(STEP):
                next(questions, None)
        curve.append(compute_accuracy(learner.labels()[: len(truth)], truth))
    return curve


def run_seed(pool, seed):
    """Return the curve of each condition, by name."""
    pool = pools.shuffle_pool(pool, seed)
    rng = np.random.default_rng([seed, 1])
    row_count = len(pool.truth)
    previous = select_rows(pool, slice(row_count // 2))
    batch = select_rows(pool, slice(row_count // 2, None))
    random_groups = rng.permutation(row_count) // TRACK_LENGTH
    runs = {
        "Whole pool": (pool.create_learner(seed), pool),
        "With tracks": (pool.create_learner(seed, same_class=make_tracks(pool.truth, rng)), pool),
        "With a random column": (pool.create_learner(seed, same_class=random_groups), pool),
        "Second batch": (batch.create_learner(seed), batch),
        "With the first's model": (start_learner(batch, previous, seed), batch),
    }
    return {
        name: measure_curve(learner, data.truth, seed) for name, (learner, data) in runs.items()
    }


def count_answers(curve, level):
    """Return the answers from which `curve` stays at `level` or above, as text."""
    count = STEP * (np.flatnonzero(np.append(0, curve) < level)[-1])
    return f"over {MAX_ANSWERS}" if count > MAX_ANSWERS else str(count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    pools.print_headings("Pool", "Run", *(f"{level:.0%}" for level in LEVELS), "Mean")
    for path in args.files:
        results = [run_seed(read_pool(path), seed) for seed in range(args.seeds)]
        for name in results[0]:
            curve = np.mean([result[name] for result in results], axis=0)
            counts = (count_answers(curve, level) for level in LEVELS)
            pools.print_row(path.stem, name, *counts, f"{curve.mean():.1%}")


if __name__ == "__main__":
    main()
