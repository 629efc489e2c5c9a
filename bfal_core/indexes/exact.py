"""Exact nearest neighbours by a linear scan."""

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from bfal_core.indexes.base import Index


class ExactIndex(Index):
    def find_neighbours(self, point: Float32Array, count: int) -> IndexArray:
        return argsort_top_k(self.points @ point, count)
