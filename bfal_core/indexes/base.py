"""The interface of a nearest-neighbour index."""

from abc import ABC, abstractmethod

from bfal_core.arrays import Float32Array, IndexArray


class Index(ABC):
    """Finds rows among `points`, an (n, d) array of unit vectors."""

    def __init__(self, points: Float32Array, seed: int) -> None:
        self.points = points

    @abstractmethod
    def find_neighbours(self, point: Float32Array, count: int) -> IndexArray:
        """Return up to `count` rows near a (d,) `point`, nearest first."""
