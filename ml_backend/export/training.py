"""Training a classifier on a project's current labels, and scoring it on the held-out splits."""

import hashlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array, IndexArray
from ml_backend.export.splits import (
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    SplitSpec,
    get_splits,
    get_stored_split,
)
from ml_backend.formatting import format_class_label
from ml_backend.pool.model_files import EncoderRecord, HoldoutScore
from ml_backend.project import Project, Snapshot
from ml_backend.review.errors import ConflictError
from ml_backend.review.parents import get_class_parents

# scikit-learn takes a second to import, which a starting server should not wait for.
if TYPE_CHECKING:
    from bfal_core.classifier import Classifier
    from ml_backend.export.model import ImageClassifier

MAX_SCORED_ROWS = 5000
MIN_PRESENT_CLASS_SIZE = 5  # An absent class may still be predicted for a few images.

# A snapshot lives until the labels change, and its cached classifier with it.
_cache: WeakKeyDictionary[Snapshot, tuple[object, ImageClassifier]] = WeakKeyDictionary()
_training_lock = threading.Lock()
# The latest result of `fit_classifier`, with the hash of its arguments.
_latest_fit: tuple[bytes, Classifier] | None = None


def get_classifier(
    project: Project, spec: SplitSpec | None = None, where: Sequence[str] = ()
) -> ImageClassifier:
    """Return a classifier of the current labels that has seen no validation or test image.

    Args:
        spec: the split to use and store. By default, the project's latest, if it has one.
        where: conditions on the metadata of the images to train on and to score.
    """
    snapshot = project.get_snapshot()
    with _training_lock:
        while True:
            spec = spec or get_stored_split(project)
            metadata = project.metadata.get_table() if where or (spec and spec.column) else None
            parents = get_class_parents(project, snapshot)
            # The pool may switch to its second model's features meanwhile, which repeats the loop.
            inputs = (project.pool.identity, spec, metadata, tuple(where), parents)
            key = (inputs, get_stored_split(project))
            if snapshot in _cache and _cache[snapshot][0] == key:
                return _cache[snapshot][1]
            classifier = _train_classifier(project, snapshot, spec, where)
            _cache[snapshot] = (inputs, get_stored_split(project)), classifier


def fit_classifier(features: Float32Array, labels: IndexArray, scales: Float32Array) -> Classifier:
    """Return `Classifier().fit(features, labels, scales)`, which is reused for equal arguments.

    A report and a model of the same labels thereby need only one fit.
    """
    from bfal_core.classifier import Classifier

    global _latest_fit
    digest = hashlib.sha256()
    for array in (features, labels, scales):
        digest.update(np.ascontiguousarray(array).data)
    latest_fit = _latest_fit
    if latest_fit is None or latest_fit[0] != digest.digest():
        latest_fit = _latest_fit = digest.digest(), Classifier().fit(features, labels, scales)
    return latest_fit[1]


def _train_classifier(
    project: Project, snapshot: Snapshot, spec: SplitSpec | None, where: Sequence[str]
) -> ImageClassifier:
    from bfal_core.classifier import select_training_rows
    from ml_backend.export.model import ImageClassifier

    embedding_model = project.pool.model
    features = project.pool.get_features()
    labels = snapshot.labels[: len(features)]
    if where:
        is_selected = project.metadata.get_table().match_rows(where, len(labels))
        labels = np.where(is_selected, labels, -1)
    if not (labels >= 0).any():
        raise ConflictError(
            "no matching image has a class" if where else "there are no classes yet"
        )
    splits = np.full(len(labels), TRAIN)
    if spec:
        splits[:] = get_splits(project, snapshot, spec)[: len(labels)]
    training_labels = np.where(splits == TRAIN, labels, -1)
    rows = select_training_rows(training_labels, snapshot.confirmed[: len(labels)])
    if not len(rows):
        raise ConflictError("the train split has no images: give it a larger fraction")
    training_features = features[rows]
    training_labels = labels[rows]
    names = {class_.id: class_.name for class_ in snapshot.classes}
    parents = get_class_parents(project, snapshot)
    inherited = None if where else snapshot.inherited
    if inherited and inherited.features.shape[1] == features.shape[1]:
        is_used = _select_inherited_rows(inherited.class_ids, labels, has_split=spec is not None)
        training_features = np.vstack([training_features, inherited.features[is_used]])
        training_labels = np.append(training_labels, np.array(inherited.class_ids)[is_used])
        names = {**inherited.names, **names}
    scales = snapshot.get_feature_scales(features.shape[1])
    classifier = fit_classifier(training_features, training_labels, scales)
    scores = {}
    for split in (VALIDATION, TEST):
        if len(rows := np.flatnonzero((splits == split) & (labels >= 0))):
            scores[SPLIT_NAMES[split]] = _score_rows(classifier, features, snapshot, rows)
    class_labels = {i: format_class_label(i, name) for i, name in names.items()}
    encoder = EncoderRecord.from_model(embedding_model) if embedding_model else None
    return ImageClassifier(classifier, class_labels, encoder, scores, parents)


def _select_inherited_rows(class_ids: list[int], labels: IndexArray, has_split: bool) -> BoolArray:
    """Return which of the start model's exemplars, of `class_ids`, the next model is trained on.

    They may be of held-out images or groups, and nothing records which. So under a split they only
    keep the classes that the pool's `labels` lack.
    """
    if not has_split:
        return np.ones(len(class_ids), bool)
    sizes = np.bincount(labels[labels >= 0], minlength=max(class_ids, default=0) + 1)
    return np.asarray(sizes.take(class_ids) < MIN_PRESENT_CLASS_SIZE)


def _score_rows(
    classifier: Classifier, features: Float32Array, snapshot: Snapshot, rows: IndexArray
) -> HoldoutScore:
    """Compare the most probable class with the project's label, on a sample of `rows`."""
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MAX_SCORED_ROWS])
    is_correct = classifier.predict(features[rows]) == snapshot.labels[rows]
    is_checked_correct = is_correct[snapshot.checked[rows]]
    return HoldoutScore(
        images=len(rows),
        accuracy=round(is_correct.mean(), 4),
        checked_images=len(is_checked_correct),
        checked_accuracy=round(is_checked_correct.mean(), 4) if len(is_checked_correct) else None,
    )
