"""The Gaussian process's prior at the inducing points, under one metric."""

from functools import cached_property

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.model.clustering import find_clusters
from bfal_core.model.kernel import (
    build_neighbour_graph,
    build_sparse_rows,
    compute_edge_weights,
    compute_prior_covariance,
    find_nearest_neighbours,
    get_local_scales,
    get_median_scale,
)


class Prior:
    """The neighbours, covariance and clusters of `points`, an (n, d) array of unit vectors.

    Attributes:
        neighbours: (n, k) each point's nearest points, itself first.
        sparsity: (n,) the logarithm of each point's local scale, relative to the median.
        covariance: (n, n) the kernel matrix. `Posterior` takes it over and overwrites it.
        influence: sparse (n, n). `influence @ v` sums v over the points that have each point as a
            close neighbour.
    """

    def __init__(self, points: Float32Array, hyperparameters: Hyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self.neighbours, self._distances = find_nearest_neighbours(points)
        edge_weights = compute_edge_weights(self._distances[:, 1:], hyperparameters.perplexity)
        graph = build_neighbour_graph(self.neighbours[:, 1:], edge_weights)
        scale = get_median_scale(self._distances)
        self.sparsity = np.log(get_local_scales(self._distances) / scale + 0.05)
        self.covariance = compute_prior_covariance(points, graph, scale, hyperparameters)
        closeness = np.take_along_axis(self.covariance, self.neighbours, axis=1) ** 4
        self.influence = build_sparse_rows(self.neighbours, closeness, len(points)).T

    @cached_property
    def clusters(self) -> IndexArray:
        """(n,) the index of each point's cluster."""
        density = self.influence @ np.ones(len(self.neighbours), np.float32)
        return find_clusters(self.neighbours, self._distances, density, self._hyperparameters)
