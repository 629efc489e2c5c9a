"""The pool as the model sees it: landmarks in the learned metric, and rows relative to them."""

from dataclasses import dataclass

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.model.inducing import InducingPoints, Interpolation


@dataclass(frozen=True)
class Landmarks:
    """l rows of the pool, and m rows as weighted sums of those. Other threads may read it.

    Attributes:
        rows: (l,) the landmarks' rows in the pool.
        points: (l, d) their unit vectors under the current metric.
        neighbours: (l, k) the landmarks that the weights of a cell refer to, itself first.
        interpolation: the cell and the weights of each of the m rows.
    """

    rows: IndexArray
    points: Float32Array
    neighbours: IndexArray
    interpolation: Interpolation


def build_landmarks(inducing: InducingPoints, points: Float32Array, rows: IndexArray) -> Landmarks:
    """Return `inducing` as landmarks at `points`, with the interpolation of the (m,) `rows`."""
    return Landmarks(inducing.rows, points, inducing.neighbours, inducing.get_interpolation(rows))
