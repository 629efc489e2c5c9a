"""Groups of rows that show nearly the same picture: resized, recompressed or slightly cropped."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bfal_core.arrays import Float32Array, IndexArray, split_into_chunks

# The largest squared distance of near duplicates, as a fraction of its mean within a class.
MAX_RELATIVE_DISTANCE = 0.25
NEIGHBOUR_COUNT = 8
# A larger pool is projected to PROJECTED_WIDTH dimensions.
MAX_UNPROJECTED_ROWS = 2048
PROJECTED_WIDTH = 128
# A larger pool is searched in the leaves of random projection trees. One matrix product for each
# leaf is several times as fast as an annoy query for each row, and misses fewer neighbours.
MAX_EXACT_ROWS = 30_000
EXACT_CHUNK_SIZE = 256
MAX_LEAF_SIZE = 1024
TREE_COUNT = 6
# The factor by which each round lowers the threshold within groups that are too wide.
THRESHOLD_DECAY = 0.8
MAX_SAMPLED_PAIRS = 50_000


def find_near_duplicate_groups(
    features: Float32Array, labels: IndexArray, included: NDArray[np.bool_]
) -> IndexArray:
    """Group near duplicates by single linkage, and cut up groups that are chains of them.

    Args:
        features: (n, d).
        labels: (n,) class ids, or -1. They only set the scale of distances.
        included: (n,) the rows to search. Each other row is a group of its own.

    Returns:
        (n,) a group id for each row.
    """
    groups = np.arange(len(labels))
    rows = np.flatnonzero(included)
    if len(rows) < 2:
        return groups
    points = _project_features(features, rows)
    max_distance = MAX_RELATIVE_DISTANCE * _estimate_class_distance(points, labels[rows])
    edges, distances = _find_edges(points, max_distance)
    threshold = max_distance
    while True:
        components = find_components(edges, len(rows))
        # Points that are all within D of each other are within D / sqrt(2) of a centre (Jung).
        is_chain = _compute_squared_radii(points, components) > max_distance / 2
        in_chain = is_chain[components[edges[0]]] & (distances > 0)
        if not in_chain.any():
            break
        threshold = THRESHOLD_DECAY * min(threshold, float(distances[in_chain].max()))
        is_kept = ~in_chain | (distances <= threshold)
        edges = edges[:, is_kept]
        distances = distances[is_kept]
    groups[rows] = len(labels) + components
    return groups


def find_components(edges: IndexArray, node_count: int) -> IndexArray:
    """Return the connected component of each node, for undirected `edges` of shape (2, m)."""
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _project_features(features: Float32Array, rows: IndexArray) -> Float32Array:
    """Return `features[rows]`, centred, and randomly projected if there are many."""
    width = features.shape[1]
    if len(rows) <= MAX_UNPROJECTED_ROWS or width <= PROJECTED_WIDTH:
        points = np.array(features[rows], np.float32)
    else:
        axes = np.random.default_rng(0).standard_normal((width, PROJECTED_WIDTH), np.float32)
        points = np.vstack([features[rows[part]] @ axes for part in split_into_chunks(len(rows))])
    points -= points.mean(axis=0, dtype=np.float64)
    return points


def _estimate_class_distance(points: Float32Array, labels: IndexArray) -> float:
    """Estimate the mean squared distance between two points of one class."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))[:MAX_SAMPLED_PAIRS]
    order = order[np.argsort(labels[order], kind="stable")]
    differences = np.diff(points[order], axis=0)[np.diff(labels[order]) == 0]
    return float((differences**2).sum(axis=1).mean()) if len(differences) else 0.0


def _find_edges(points: Float32Array, max_distance: float) -> tuple[IndexArray, Float32Array]:
    """Return (2, m) edges to each point's nearest points, and their (m,) squared distances."""
    rows = np.arange(len(points))
    if len(points) <= MAX_EXACT_ROWS:
        parts = split_into_chunks(len(rows), EXACT_CHUNK_SIZE)
        return _search_blocks(points, [(rows[part], rows) for part in parts], max_distance)
    random = np.random.default_rng(0)
    edges = np.zeros((2, 0), np.int64)
    distances = np.zeros(0, np.float32)
    for _ in range(TREE_COUNT):
        blocks = [(leaf, leaf) for leaf in _iter_leaves(points, rows, random)]
        new_edges, new_distances = _search_blocks(points, blocks, max_distance)
        edges = np.hstack([edges, new_edges])
        # The trees find mostly the same edges, which would multiply the memory.
        _, unique_indices = np.unique(edges[0] * len(rows) + edges[1], return_index=True)
        edges = edges[:, unique_indices]
        distances = np.append(distances, new_distances)[unique_indices]
    return edges, distances


def _iter_leaves(
    points: Float32Array, rows: IndexArray, random: np.random.Generator
) -> Iterator[IndexArray]:
    """Yield the leaves of a random projection tree over `rows`."""
    if len(rows) <= MAX_LEAF_SIZE:
        yield rows
        return
    first, second = points[random.choice(rows, 2, replace=False)]
    parts = split_into_chunks(len(rows))
    projections = np.concatenate([points[rows[part]] @ (first - second) for part in parts])
    order = np.argpartition(projections, len(rows) // 2)
    for half in np.split(rows[order], [len(rows) // 2]):
        yield from _iter_leaves(points, half, random)


def _search_blocks(
    points: Float32Array, blocks: list[tuple[IndexArray, IndexArray]], max_distance: float
) -> tuple[IndexArray, Float32Array]:
    """Do the work of `_find_edges`, comparing each block's source rows with its target rows."""
    squared_norms = np.vecdot(points, points)
    edges = []
    edge_distances = []
    for sources, targets in blocks:
        distances = (-2 * points[sources]) @ points[targets].T
        distances += squared_norms[targets]
        distances += squared_norms[sources, None]
        is_edge = distances <= max_distance
        dense_rows = np.flatnonzero(is_edge.sum(axis=1, dtype=np.int32) > NEIGHBOUR_COUNT)
        if len(dense_rows):
            order = np.argpartition(distances[dense_rows], NEIGHBOUR_COUNT)
            is_edge[dense_rows] = False
            is_edge[dense_rows[:, None], order[:, :NEIGHBOUR_COUNT]] = True
        source_indices, target_indices = np.divmod(np.flatnonzero(is_edge), len(targets))
        edges.append(np.stack([sources[source_indices], targets[target_indices]]))
        edge_distances.append(distances[source_indices, target_indices])
    return np.hstack(edges), np.concatenate(edge_distances)


def _compute_squared_radii(points: Float32Array, components: IndexArray) -> NDArray[np.float64]:
    """Return each component's largest squared distance from a member to its centroid."""
    sizes = np.bincount(components)
    rows = np.flatnonzero(sizes[components] > 1)
    _, compact = np.unique(components[rows], return_inverse=True)
    weights = (1 / sizes[components[rows]]).astype(np.float32)
    shape = (compact.max(initial=0) + 1, len(points))
    centroids = coo_array((weights, (compact, rows)), shape=shape).tocsr() @ points
    radii = np.zeros(len(sizes))
    for part in split_into_chunks(len(rows)):
        offsets = points[rows[part]] - centroids[compact[part]]
        np.maximum.at(radii, components[rows[part]], (offsets**2).sum(axis=1))
    return radii
