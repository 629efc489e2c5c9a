"""Match images and classes with the names of a catalogue."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from bfal_core.projection import normalize_rows
from ml_backend.embedding.encoder import Features

# The cosine above which a name matches, and the log odds per unit of cosine. Meaningless codes and
# names of other things stay below.
MIN_TEXT_SIMILARITY = 0.105
TEXT_SCALE = 100
MIN_PHOTO_SIMILARITY = 0.4
PHOTO_SCALE = 20
NO_EVIDENCE_SCORE = -20
# An unmatched class is offered a name only within these log odds of the best class for it.
MAX_SCORE_GAP = 1
MAX_SUGGESTIONS = 3
SINKHORN_ITERATIONS = 30
MAX_NAME_PENALTY = 5


class NamePrototypes(NamedTuple):
    """The features of a catalogue under one model."""

    name_count: int
    texts: Features  # (names, t) for the last t columns of the features; t = 0 without them
    photos: Features  # (photos, d)
    photo_name_indices: NDArray[np.int64]  # (photos,)


def compute_name_scores(
    features: Features, prototypes: NamePrototypes, center: Features
) -> Features:
    """Return (n, names) log odds that each of the (n, d) `features` has each name.

    A name matches where its score is positive. `center` is the (d,) mean of the pool.
    """
    features = np.asarray(features, np.float32)
    shape = (len(features), prototypes.name_count)
    text_scores = np.full(shape, NO_EVIDENCE_SCORE, np.float32)
    photo_scores = np.full(shape, NO_EVIDENCE_SCORE, np.float32)
    if text_width := prototypes.texts.shape[1]:
        cosines = normalize_rows(features[:, -text_width:]) @ prototypes.texts.T
        text_scores = TEXT_SCALE * (cosines - MIN_TEXT_SIMILARITY)
    if len(prototypes.photos):
        cosines = normalize_rows(prototypes.photos - center) @ normalize_rows(features - center).T
        scores_by_photo = PHOTO_SCALE * (cosines - MIN_PHOTO_SIMILARITY)
        np.maximum.at(photo_scores.T, prototypes.photo_name_indices, scores_by_photo)
    # Either match is enough, so a code with a good photo matches. Two matches add up.
    weaker_scores = np.minimum(text_scores, photo_scores)
    return np.asarray(np.maximum(text_scores, photo_scores) + np.maximum(weaker_scores, 0))


def suggest_names(
    scores: Features,
    sizes: NDArray[np.int64],
    is_named: NDArray[np.bool_],
    used_names: Collection[int],
) -> list[list[int]]:
    """Return for each class the indices of the names that match it, the best first.

    Similar classes often prefer the same name, so a class's first suggestion is its name in the
    best one-to-one assignment.

    Args:
        scores: (classes, names) from `compute_name_scores`.
        sizes: (classes,) numbers of images.
        is_named: (classes,) mask of the classes that get no suggestion.
        used_names: The indices of the names that the assignment leaves out.
    """
    gains = np.maximum(scores, 0) * sizes[:, None] ** 0.25
    gains[is_named] = 0
    gains[:, list(used_names)] = 0
    pairs = zip(*linear_sum_assignment(gains, maximize=True), strict=True)
    assigned_names = {index: int(name) for index, name in pairs if gains[index, name] > 0}
    # An unassigned class is a duplicate of another, or one that the catalogue lacks.
    min_scores = np.maximum(scores.max(axis=0) - MAX_SCORE_GAP, 0)
    suggestions = []
    for index, class_scores in enumerate(scores):
        names = [] if is_named[index] else np.argsort(-class_scores)[:MAX_SUGGESTIONS].tolist()
        if index in assigned_names:
            names = [assigned_names[index], *(name for name in names if class_scores[name] > 0)]
        else:
            names = [name for name in names if class_scores[name] > min_scores[name]]
        suggestions.append(list(dict.fromkeys(names))[:MAX_SUGGESTIONS])
    return suggestions


def select_representative_rows(
    features: Features, scores: Features, is_confirmed: NDArray[np.bool_]
) -> list[int]:
    """Return the medoid row of each name that several rows match, unless one is confirmed.

    `features` is (n, d), `scores` is (n, names), and `is_confirmed` is (n,).
    """
    rows = np.flatnonzero(scores.max(axis=1) > 0)
    names = np.flatnonzero(scores.max(axis=0) > 0)
    if not len(rows):
        return []
    # A generic name would take the rows of similar ones, so as in Sinkhorn's algorithm, each name
    # is penalized until it has no more than an equal number of rows. Column 0 is "no name".
    log_odds = np.pad(scores[np.ix_(rows, names)], ((0, 0), (1, 0)))
    rows_per_name = len(rows) / len(names)
    penalties = np.zeros(log_odds.shape[1], np.float32)
    for _ in range(SINKHORN_ITERATIONS):
        counts = softmax(log_odds - penalties, axis=1).sum(axis=0) + 1e-9
        penalties[1:] = np.clip(penalties + np.log(counts / rows_per_name), 0, MAX_NAME_PENALTY)[1:]
    best_columns = (log_odds - penalties).argmax(axis=1)
    medoids = []
    for column in np.setdiff1d(best_columns, [0, *best_columns[is_confirmed[rows]]]):
        members = rows[best_columns == column]
        if len(members) > 1:
            vectors = normalize_rows(features[members])
            medoids.append(int(members[(vectors @ vectors.mean(axis=0)).argmax()]))
    return medoids
