"""The hash tables that both kinds of locality-sensitive hashing share."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k, split_into_chunks
from bfal_core.indexes.base import Index

TABLE_COUNT = 24
DIGITS_PER_KEY = 24  # two-bit hashes in a key
MIN_BUCKET_SIZE = 32  # the minimum number of rows taken from each table

Digits = NDArray[np.integer]


class HashIndex(Index):
    """Hash tables sorted by key, so that adjacent rows share the longest key prefixes.

    A search takes a fixed number of adjacent rows from each table. Its time is bounded and its
    result is never empty, at any density, with no key length to tune.
    """

    def __init__(self, points: Float32Array, seed: int) -> None:
        super().__init__(points, seed)
        self._keys = np.empty((TABLE_COUNT, len(points)), np.int64)
        for chunk in split_into_chunks(len(points)):
            self._keys[:, chunk] = _pack_keys(self.hash_points(points[chunk])).T
        self._rows = np.empty(self._keys.shape, np.int32)
        for keys, rows in zip(self._keys, self._rows, strict=True):
            rows[:] = keys.argsort(kind="stable")
            keys[:] = keys[rows]

    @abstractmethod
    def hash_points(self, points: Float32Array) -> Digits:
        """Hash (m, d) points to (m, TABLE_COUNT * DIGITS_PER_KEY) digits from 0 to 3."""

    def find_neighbours(self, point: Float32Array, count: int) -> IndexArray:
        rows = self.find_collisions(self.hash_points(point[None]), count)
        return rows[argsort_top_k(self.points[rows] @ point, count)]

    def find_collisions(self, digits: Digits, count: int) -> IndexArray:
        """Return at least `count` rows, or all, whose hashes best match `digits`."""
        row_count = len(self.points)
        bucket_size = min(max(MIN_BUCKET_SIZE, count), row_count)
        table_offsets = row_count * np.arange(TABLE_COUNT)
        positions = self._keys.ravel().searchsorted(_pack_keys(digits)[0]) - table_offsets
        starts = (positions - bucket_size // 2).clip(0, row_count - bucket_size)
        rows = np.take_along_axis(self._rows, starts[:, None] + np.arange(bucket_size), axis=1)
        return np.unique(rows).astype(np.int64)


def _pack_keys(digits: Digits) -> IndexArray:
    """Return (m, TABLE_COUNT) keys, prefixed by table number so that one search serves all."""
    keys = digits.reshape(-1, TABLE_COUNT, DIGITS_PER_KEY) @ 4 ** np.arange(DIGITS_PER_KEY)[::-1]
    return np.asarray(keys + 4**DIGITS_PER_KEY * np.arange(TABLE_COUNT))
