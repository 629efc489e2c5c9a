"""The two-bit hash that finds points near a hyperplane (Jain, Vijayanarasimhan, Grauman 2010).

A point x hashes to [sign(u . x), sign(v . x)] and a normal w to [sign(u . w), sign(-v . w)].
At an angle t they collide with probability 1/4 - (t - pi/2)^2 / pi^2, highest at a right angle.
"""

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k
from bfal_core.indexes.hashing import DIGITS_PER_KEY, TABLE_COUNT, Digits, HashIndex


class HyperplaneIndex(HashIndex):
    """Between two points the same bits hash the angle, which `find_neighbours` uses."""

    def __init__(self, points: Float32Array, seed: int) -> None:
        shape = (2, points.shape[1], TABLE_COUNT * DIGITS_PER_KEY)
        self._u, self._v = np.random.default_rng(seed).standard_normal(shape, np.float32)
        super().__init__(points, seed)

    def hash_points(self, points: Float32Array) -> Digits:
        return np.asarray(2 * (points @ self._u > 0).astype(np.int8) + (points @ self._v > 0))

    def hash_planes(self, normals: Float32Array) -> Digits:
        return self.hash_points(normals) ^ 1

    def find_near_plane(self, normal: Float32Array, count: int) -> IndexArray:
        """Return up to `count` rows near the plane with a (d,) `normal`, nearest first."""
        rows = self.find_collisions(self.hash_planes(normal[None]), count)
        return rows[argsort_top_k(-np.abs(self.points[rows] @ normal), count)]
