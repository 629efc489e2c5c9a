"""Score the exported kind of model on held-out images, by class, without storing a split."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from bfal_core.arrays import IndexArray
from ml_backend.export.splits import TRAIN, SplitSpec, get_splits, get_stored_split
from ml_backend.export.training import fit_classifier
from ml_backend.project import Project
from ml_backend.review.classes import ClassOverview

TEMPORARY_SPLIT = SplitSpec((0.8, 0.0, 0.2))
# A temporary split covers this many rows, since searching more for near duplicates takes minutes.
MAX_TEMPORARY_ROWS = 20_000
MAX_SCORED_ROWS = 10_000


@dataclass
class Tally:
    """Counts of held-out rows and of correct predictions, in all and among the checked rows."""

    count: int = 0
    correct_count: int = 0
    checked_count: int = 0
    checked_correct_count: int = 0
    errors: Counter[int] = field(default_factory=Counter)  # by the predicted class id

    def add_prediction(self, prediction: int, label: int, is_checked: bool) -> None:
        is_correct = prediction == label
        if not is_correct:
            self.errors[prediction] += 1
        self.count += 1
        self.correct_count += is_correct
        self.checked_count += is_checked
        self.checked_correct_count += is_correct and is_checked


@dataclass(frozen=True)
class HoldoutResult:
    stored_split: SplitSpec | None  # None if the split was temporary
    training_count: int
    overall: Tally
    by_class: dict[int, Tally]  # by the id of the rows' own class


def score_holdout(project: Project, classes: ClassOverview) -> HoldoutResult | None:
    """Train on the train split, and score the validation and test rows that are in `classes`.

    The split is the project's latest, or else a temporary one. Nothing is stored. Returns None
    if there is no row to train on or none to score.
    """
    from bfal_core.classifier import select_training_rows  # slow to import

    snapshot = classes.snapshot
    features = project.pool.get_features()
    stored_split = get_stored_split(project)
    labels = snapshot.labels.copy()
    labels[len(features) :] = -1
    if stored_split is None:
        labels[_shuffle_rows(np.flatnonzero(labels >= 0))[MAX_TEMPORARY_ROWS:]] = -1
    if not (labels >= 0).any():
        return None
    spec = stored_split or TEMPORARY_SPLIT
    splits = get_splits(project, replace(snapshot, labels=labels), spec, save=False)
    training_rows = select_training_rows(np.where(splits == TRAIN, labels, -1), snapshot.confirmed)
    is_scored = (splits > TRAIN) & (labels >= 0) & (classes.task_counts > 0)
    rows = np.sort(_shuffle_rows(np.flatnonzero(is_scored))[:MAX_SCORED_ROWS])
    if not (len(training_rows) and len(rows)):
        return None
    scales = snapshot.get_feature_scales(features.shape[1])
    classifier = fit_classifier(features[training_rows], labels[training_rows], scales)
    predictions = classifier.predict(features[rows]).tolist()
    overall = Tally()
    by_class = defaultdict[int, Tally](Tally)
    for row, prediction in zip(rows.tolist(), predictions, strict=True):
        for tally in (overall, by_class[labels.item(row)]):
            tally.add_prediction(prediction, labels.item(row), snapshot.checked.item(row))
    return HoldoutResult(stored_split, len(training_rows), overall, dict(by_class))


def _shuffle_rows(rows: IndexArray) -> IndexArray:
    return np.random.default_rng(0).permutation(rows)
