"""Clusters before any answer: density peaks of the neighbour graph, merged by modularity."""

import numpy as np
from scipy import sparse

from bfal_core.arrays import BoolArray, Float32Array, IndexArray
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.model.kernel import build_neighbour_graph, compute_edge_weights

# The modularity's resolution is BASE_RESOLUTION + SMALL_POOL_RESOLUTION / points.
BASE_RESOLUTION = 0.25
SMALL_POOL_RESOLUTION = 300
MAX_COMPONENT_VOLUME = 0.8  # as a fraction of the graph's


def find_clusters(
    neighbours: IndexArray,
    distances: Float32Array,
    density: Float32Array,
    hyperparameters: Hyperparameters,
) -> IndexArray:
    """Return the (n,) cluster index of each point.

    Args:
        neighbours: (n, k) nearest points, each point itself first.
        distances: (n, k) squared distances to them.
        density: (n,) a density estimate at each point.
    """
    neighbours = neighbours[:, 1:]
    distances = distances[:, 1:]
    if not neighbours.size:
        return np.zeros(len(neighbours), np.int64)
    # Edges beyond a jump in distance hardly count, so a few isolated points form a cluster.
    is_jump = distances[:, 1:] > hyperparameters.cluster_gap_ratio * distances[:, :-1]
    is_beyond_gap = np.zeros(neighbours.shape, bool)
    is_beyond_gap[:, 1:] = np.logical_or.accumulate(is_jump, axis=1)
    weights = compute_edge_weights(distances, hyperparameters.perplexity)
    graph = build_neighbour_graph(neighbours, weights * np.where(is_beyond_gap, 0.01, 1))

    basins = _find_density_basins(neighbours[:, :2], is_beyond_gap[:, :2], density)
    resolution = BASE_RESOLUTION + SMALL_POOL_RESOLUTION / len(neighbours)
    fine = _merge_clusters(graph, basins, hyperparameters.min_modularity_gain, resolution)

    # Modularity splits a large class of a small pool. Pieces of an isolated component are rejoined.
    coarse = _merge_clusters(graph, fine, hyperparameters.min_component_cut, resolution=0)
    cuts = _compute_cuts(graph, coarse)
    volumes = cuts.sum(axis=1)
    is_isolated = cuts.diagonal() > (1 - hyperparameters.max_conductance) * volumes
    is_isolated &= volumes < MAX_COMPONENT_VOLUME * volumes.sum()
    clusters = np.where(is_isolated[coarse], -1 - coarse, fine)
    return np.asarray(np.unique(clusters, return_inverse=True)[1])


def _compute_cuts(graph: sparse.csr_array, clusters: IndexArray) -> sparse.coo_array:
    """Return the total edge weight between each two clusters."""
    membership = sparse.csr_array((np.ones(len(clusters)), (np.arange(len(clusters)), clusters)))
    return (membership.T @ graph @ membership).tocoo()


def _merge_clusters(
    graph: sparse.csr_array, clusters: IndexArray, min_gain: float, resolution: float
) -> IndexArray:
    """Merge pairs while cut / smaller volume - resolution * larger volume / total > `min_gain`."""
    while True:
        count = clusters.max() + 1
        cuts = _compute_cuts(graph, clusters)
        volumes = np.bincount(cuts.row, cuts.data, count)
        smaller, larger = np.sort([volumes[cuts.row], volumes[cuts.col]], axis=0)
        gains = cuts.data / smaller - resolution * larger / max(volumes.sum(), 1e-9)
        gains *= cuts.row < cuts.col
        merge_count = min((gains > min_gain).sum(), 1 + count // 10)
        if not merge_count:
            return clusters
        best = np.argsort(-gains, kind="stable")[:merge_count]
        targets = np.arange(count)
        merged = set[int]()
        for pair in zip(cuts.row[best].tolist(), cuts.col[best].tolist(), strict=True):
            if merged.isdisjoint(pair):
                merged.update(pair)
                targets[pair[1]] = pair[0]
        clusters = np.unique(targets[clusters], return_inverse=True)[1]


def _find_density_basins(
    neighbours: IndexArray, is_excluded: BoolArray, density: Float32Array
) -> IndexArray:
    """Link each point to its nearest denser neighbour, and return the index of its tree."""
    rank = density.argsort(kind="stable").argsort()
    is_denser = (rank[neighbours] > rank[:, None]) & ~is_excluded
    children = np.flatnonzero(is_denser.any(axis=1))
    parents = np.arange(len(rank))
    parents[children] = neighbours[children, is_denser[children].argmax(axis=1)]
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return np.asarray(np.unique(parents, return_inverse=True)[1])
