"""One-versus-one SVMs."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from bfal_core.arrays import BoolArray, Float32Array, IndexArray, split_into_chunks
from bfal_core.baselines.svm.kernels import Kernel
from bfal_core.baselines.svm.solver import iter_batches, solve_smo

Members = tuple[int, ...]
MAX_CHUNK_ELEMENTS = 2**19  # decision values per chunk


class OneVsOneSvm:
    """An SVM for each pair of the k `classes`, which are tuples of rows of `pool`.

    Pairs that `previous` has trained on the same rows are copied. The l training points are
    stored class by class; `weights[p, j]` is the alpha of point p in the SVM of its own class
    against class j, and `errors[p, j]` is the solver's error there, multiplied by p's sign.
    """

    def __init__(
        self,
        pool: Float32Array,
        classes: Sequence[Members],
        kernel: Kernel,
        previous: Self | None = None,
    ) -> None:
        self.classes = list(classes)
        self.kernel = kernel
        self.sizes = np.array([len(members) for members in classes], np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.rows = np.array([row for members in classes for row in members], np.int64)
        self.points = pool[self.rows]
        self.gram = self.compute_gram_matrix(self.points)
        count = len(classes)
        self.weights: Float32Array = np.zeros((len(self.rows), count), np.float32)
        self.errors: Float32Array = np.ones_like(self.weights)
        self.biases: Float32Array = np.zeros((count, count), np.float32)
        trained = (
            self._copy_unchanged_pairs(previous) if previous else np.zeros((count, count), bool)
        )
        self._train_pairs(*np.nonzero(np.triu(~trained, 1)))

    def compute_gram_matrix(self, points: Float32Array) -> Float32Array:
        """Compute the Gram matrix in float64, so rounding is independent of the point count."""
        precise = points.astype(np.float64)
        return self.kernel(precise, precise).astype(np.float32)  # type: ignore[arg-type]

    def get_class_slice(self, class_index: int) -> slice:
        """Return the slice of `points` that holds a class."""
        return slice(self.starts[class_index], self.starts[class_index] + self.sizes[class_index])

    def get_pair_problems(
        self, first: IndexArray, second: IndexArray
    ) -> tuple[IndexArray, Float32Array, IndexArray]:
        """Return the padded (b, m) point indices, signs and opposing classes of b class pairs."""
        first_sizes = self.sizes[first, None]
        total_sizes = first_sizes + self.sizes[second, None]
        columns = np.arange(total_sizes.max())
        is_first = columns < first_sizes
        is_used = columns < total_sizes
        first_offsets = self.starts[first, None]
        second_offsets = self.starts[second, None] - first_sizes
        points = columns + np.where(is_first, first_offsets, second_offsets)
        signs = np.where(is_first, np.float32(1), np.float32(-1)) * is_used
        return points * is_used, signs, np.where(is_first, second[:, None], first[:, None])

    def compute_decisions(self, points: Float32Array) -> Float32Array:
        """Return the (k, k, m) decision values, positive at [i, j] if i is preferred to j."""
        count = len(self.classes)
        kernel_values = self.kernel(self.points, points)
        weighted_sums = np.empty((count, count, len(points)), np.float32)
        for i, span in enumerate(map(self.get_class_slice, range(count))):
            np.dot(self.weights[span].T, kernel_values[span], out=weighted_sums[i])
        decisions = weighted_sums - weighted_sums.transpose(1, 0, 2)
        decisions += self.biases[:, :, None]
        return decisions

    def iter_decision_chunks(self, points: Float32Array) -> Iterator[Float32Array]:
        size = max(16, MAX_CHUNK_ELEMENTS // max(len(self.classes) ** 2, len(self.rows)))
        return (
            self.compute_decisions(points[chunk]) for chunk in split_into_chunks(len(points), size)
        )

    def compute_margins(self) -> Float32Array:
        """Return the (k, k) margins of the SVMs."""
        half_objectives = np.add.reduceat(self.weights * (1 + self.errors), self.starts)
        return compute_margin(half_objectives + half_objectives.T)

    def _copy_unchanged_pairs(self, previous: Self) -> BoolArray:
        """Copy the SVMs whose two classes are unchanged, and return which those are."""
        index_by_members = {members: i for i, members in enumerate(previous.classes)}
        old_indices = np.array(
            [index_by_members.get(members, -1) for members in self.classes], np.int64
        )
        is_unchanged = old_indices >= 0
        old_kept = old_indices[is_unchanged]
        offsets = previous.starts[old_kept] - self.starts[is_unchanged]
        points = np.flatnonzero(np.repeat(is_unchanged, self.sizes))
        old_points = points + np.repeat(offsets, self.sizes[is_unchanged])
        target = np.ix_(points, np.flatnonzero(is_unchanged))
        source = np.ix_(old_points, old_kept)
        self.weights[target] = previous.weights[source]
        self.errors[target] = previous.errors[source]
        self.biases[np.ix_(is_unchanged, is_unchanged)] = previous.biases[
            np.ix_(old_kept, old_kept)
        ]
        return np.outer(is_unchanged, is_unchanged)

    def _train_pairs(self, firsts: IndexArray, seconds: IndexArray) -> None:
        # No warm start, which would make the result depend on when the model was last read.
        for batch in iter_batches(self.sizes[firsts] + self.sizes[seconds]):
            first, second = firsts[batch], seconds[batch]
            points, signs, opposed = self.get_pair_problems(first, second)
            weights = np.zeros_like(signs)
            errors = signs.copy()
            biases = solve_smo(self.gram, points, signs, weights, errors)
            used = signs != 0
            self.weights[points[used], opposed[used]] = (signs * weights)[used]
            self.errors[points[used], opposed[used]] = (signs * errors)[used]
            self.biases[first, second] = biases
            self.biases[second, first] = -biases


def compute_margin(objective: Float32Array) -> Float32Array:
    """Convert twice an SVM's objective to its margin, which is 1 / |w| if there is no slack."""
    return np.asarray(np.maximum(objective, 1e-12) ** -0.5, np.float32)
