"""Approximate nearest neighbours with annoy, whose recall is verified after each build."""

import logging

import annoy
import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, split_into_chunks
from bfal_core.indexes.base import Index
from bfal_core.indexes.exact import ExactIndex

TREE_COUNT = 12
MIN_RECALL = 0.9  # the fraction of the true neighbours that a search must find
RECALL_QUERY_COUNT = 64
RECALL_NEIGHBOUR_COUNT = 10
MIN_SEARCH_K = 1000  # annoy's search_k: the number of nodes that a search inspects
SCAN_SPEEDUP = 8  # rows that a scan handles in the time that annoy inspects one

logger = logging.getLogger(__name__)


class AnnoyIndex(Index):
    def __init__(self, points: Float32Array, seed: int) -> None:
        super().__init__(points, seed)
        self.search_k = MIN_SEARCH_K
        self._forest = annoy.AnnoyIndex(points.shape[1], "angular")
        self._forest.set_seed(int(np.random.default_rng(seed).integers(1, 2**31)))
        # The last row goes first, so that annoy allocates its memory once.
        for row in reversed(range(len(points))):
            self._forest.add_item(row, points[row].tolist())
        # With more threads, the same seed would not always give the same forest.
        self._forest.build(TREE_COUNT, n_jobs=1)

    def find_neighbours(self, point: Float32Array, count: int) -> IndexArray:
        count = min(count, len(self.points))
        search_k = max(self.search_k, count * TREE_COUNT)
        return np.array(self._forest.get_nns_by_vector(point.tolist(), count, search_k), np.int64)


def build_verified_annoy_index(points: Float32Array, seed: int) -> Index:
    """Build an annoy index with a `search_k` that reaches MIN_RECALL, or else an exact index.

    The exact index is used where that `search_k` would be no faster than a scan. Some builds of
    annoy are broken, and some pools have no structure that its trees could use.
    """
    index = AnnoyIndex(points, seed)
    queries = points[np.random.default_rng(seed).permutation(len(points))[:RECALL_QUERY_COUNT]]
    top_similarities = _compute_top_similarities(points, queries)
    while (recall := _measure_recall(index, queries, top_similarities)) < MIN_RECALL:
        index.search_k *= 2
        if index.search_k > max(len(points) / SCAN_SPEEDUP, 4 * MIN_SEARCH_K):
            logger.warning("annoy finds %.0f%% of the neighbours: using exact search", 100 * recall)
            return ExactIndex(points, seed)
    return index


def _compute_top_similarities(points: Float32Array, queries: Float32Array) -> Float32Array:
    """Return each query's exact similarities to its nearest points and itself, ascending."""
    best: Float32Array = np.empty((len(queries), 0), np.float32)
    for chunk in split_into_chunks(len(points)):
        best = np.hstack([best, queries @ points[chunk].T])
        best = np.sort(best, axis=1)[:, -RECALL_NEIGHBOUR_COUNT - 1 :]
    return best


def _measure_recall(index: Index, queries: Float32Array, top_similarities: Float32Array) -> float:
    """Measure recall by similarity rather than by row, so that duplicates count as hits."""
    query_count, neighbour_count = top_similarities.shape
    if neighbour_count <= 1:
        return 1.0
    hit_count = 0
    for query, best in zip(queries, top_similarities, strict=True):
        rows = np.unique(index.find_neighbours(query, neighbour_count))
        similarities = index.points[rows] @ query
        hit_count += int(np.count_nonzero(similarities >= best[0] - 1e-5))
    # Each query trivially finds itself, which does not count.
    return float((hit_count - query_count) / (query_count * (neighbour_count - 1)))
