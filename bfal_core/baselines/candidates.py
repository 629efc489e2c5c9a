"""Select the rows to score for the next query: all, a random subset, or an index's results."""

from collections.abc import Callable, Collection

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from bfal_core.baselines.svm.one_vs_one import OneVsOneSvm
from bfal_core.indexes.exact import ExactIndex
from bfal_core.indexes.hyperplane import HyperplaneIndex
from bfal_core.state import LearnerState

SEARCH_COUNT = 8  # index searches per query
ROWS_PER_SEARCH = 25
RANDOM_ROW_COUNT = 50  # extra random rows, which find classes far from all labelled rows


def sample_rows(
    state: LearnerState, excluded: Collection[int], count: int, rng: np.random.Generator
) -> IndexArray:
    """Return up to `count` rows that are neither in `excluded` nor removed, in random order."""
    row_count = len(state.points)
    drawn = rng.choice(row_count, min(row_count, 2 * count + 16), replace=False)
    rows = _filter_available(state, drawn, excluded)
    if len(rows) < count:
        rows = _filter_available(state, rng.permutation(row_count), excluded)
    return rows[:count]


def select_candidates(
    state: LearnerState,
    svm: OneVsOneSvm,
    compute_uncertainty: Callable[[Float32Array], Float32Array],
    excluded: Collection[int],
    rng: np.random.Generator,
) -> IndexArray:
    """Return the rows to score, without `excluded`, by the method that the options set."""
    if state.options.subsample:
        return sample_rows(state, excluded, state.options.subsample, rng)
    index = state.index
    if isinstance(index, ExactIndex):
        return _filter_available(state, np.arange(len(state.points)), excluded)
    if isinstance(index, HyperplaneIndex):
        results = [
            index.find_near_plane(normal, ROWS_PER_SEARCH)
            for normal in _sample_plane_normals(svm, rng)
        ]
    else:
        # Uncertainty is smooth, so the neighbours of uncertain labelled images are uncertain too.
        seeds = svm.points[argsort_top_k(compute_uncertainty(svm.points), SEARCH_COUNT)]
        results = [index.find_neighbours(seed, ROWS_PER_SEARCH) for seed in seeds]
    random_rows = sample_rows(state, excluded, RANDOM_ROW_COUNT, rng)
    return np.union1d(_filter_available(state, np.concatenate(results), excluded), random_rows)


def _sample_plane_normals(svm: OneVsOneSvm, rng: np.random.Generator) -> Float32Array:
    """Return the normals of planes between random classes and their nearest other classes.

    A kernel SVM has no hyperplane in the input space, and the hash handles only planes through 0.
    So the boundary is approximated by the plane that bisects the weighted means of each side's
    support vectors.
    """
    margins = svm.compute_margins()
    normals = []
    for first in rng.permutation(len(margins))[:SEARCH_COUNT].tolist():
        second = int(margins[first].argmin())
        first_mean, second_mean = (
            svm.weights[svm.get_class_slice(a), b] @ svm.points[svm.get_class_slice(a)]
            for a, b in ((first, second), (second, first))
        )
        normals.append(
            first_mean * np.linalg.norm(second_mean) - second_mean * np.linalg.norm(first_mean)
        )
    return np.array(normals, np.float32)


def _filter_available(
    state: LearnerState, rows: IndexArray, excluded: Collection[int]
) -> IndexArray:
    return rows[~state.removed[rows] & ~np.isin(rows, list(excluded))]
