"""Neighbour indexes, by name."""

from collections.abc import Callable

from bfal_core.arrays import Float32Array
from bfal_core.indexes.annoy import build_verified_annoy_index
from bfal_core.indexes.base import Index
from bfal_core.indexes.exact import ExactIndex
from bfal_core.indexes.hyperplane import HyperplaneIndex
from bfal_core.indexes.lsh import LshIndex

MAX_EXACT_ROWS = 30_000  # A scan of this many rows takes under a millisecond, and needs no build


def build_auto_index(points: Float32Array, seed: int) -> Index:
    """Build an exact index for at most MAX_EXACT_ROWS points, and an annoy index for more."""
    if len(points) <= MAX_EXACT_ROWS:
        return ExactIndex(points, seed)
    return build_verified_annoy_index(points, seed)


INDEXES: dict[str, Callable[[Float32Array, int], Index]] = {
    "auto": build_auto_index,
    "exact": ExactIndex,
    "annoy": build_verified_annoy_index,
    "lsh": LshIndex,
    "hyperplane": HyperplaneIndex,
}
