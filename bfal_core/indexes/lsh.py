"""Hashing with p-stable distributions (Datar et al. 2004): floor((a . x + b) / width)."""

import numpy as np

from bfal_core.arrays import Float32Array
from bfal_core.indexes.hashing import DIGITS_PER_KEY, TABLE_COUNT, Digits, HashIndex

SLOT_WIDTH = 3.0  # for a unit vector, a . x has a standard deviation of 1


class LshIndex(HashIndex):
    def __init__(self, points: Float32Array, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._directions = rng.standard_normal(
            (points.shape[1], TABLE_COUNT * DIGITS_PER_KEY), np.float32
        )
        self._offsets = SLOT_WIDTH * rng.random(TABLE_COUNT * DIGITS_PER_KEY, np.float32)
        super().__init__(points, seed)

    def hash_points(self, points: Float32Array) -> Digits:
        # Four slots span twelve standard deviations, so two bits are enough.
        slots = np.floor((points @ self._directions + self._offsets) / SLOT_WIDTH)
        return np.asarray(slots, np.int8) & 3
