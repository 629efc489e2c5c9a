"""The class probabilities at each inducing point, and each class's size and centroid.

Sizes and centroids are summed from the probabilities and feed back into them, as in expectation
maximization. The sums are soft, so that rounding cannot flip one state into another.
"""

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray, argsort_top_k, split_into_chunks
from bfal_core.model.calibrator import Calibrator, Features, compute_log_score
from bfal_core.model.inducing import MIN_OUTLIER_SCORE, Interpolation
from bfal_core.model.posterior import Posterior, reorder_columns
from bfal_core.model.prior import Prior
from bfal_core.projection import normalize_rows
from bfal_core.state import LearnerState

EM_ITERATIONS = 2
SCORED_CLASS_COUNT = 4  # an interpolated row is scored for the likeliest classes of its cell
SIZE_PSEUDOCOUNT = 5
REFERENCE_EVIDENCE_COUNT = 20
REFERENCE_CLASS_COUNT = 30
# `update_stale_points` refreshes points whose mean moved by MAX_DRIFT / uncertainty, and a rotating
# subset of the rest: 1 / MIN_REFRESH_PERIOD of them, or fewer if there are many classes.
MAX_DRIFT = 0.015
MIN_REFRESH_PERIOD = 32
MAX_CHUNK_ELEMENTS = 50_000
CLASSIFY_CHUNK_SIZE = 512  # rows whose gathered centroids fit in the CPU cache


class Assignments:
    """A new instance is a function of the posterior. `update_stale_points` tracks it cheaply.

    Attributes:
        probabilities: (inducing points, classes).
        best_columns: (inducing points,) the likeliest class.
        best_probability, second_probability, new_probability: (inducing points,) of the two
            likeliest classes, and of a class that is not found yet.
        sizes: (classes,) the expected number of rows.
        log_sizes: (classes,) their logarithm, relative to the mean size.
        class_means: (classes, d) the mean of each class's points.
    """

    def __init__(
        self, state: LearnerState, prior: Prior, posterior: Posterior, calibrator: Calibrator
    ) -> None:
        self._state = state
        self._prior = prior
        self._posterior = posterior
        self._calibrator = calibrator
        self._inducing = posterior.inducing
        point_count, class_count = posterior.mean.shape
        self.probabilities: Float32Array = np.zeros((point_count, class_count), np.float32)
        self.best_columns: IndexArray = np.zeros(point_count, np.int64)
        self.best_probability: Float32Array = np.zeros(point_count, np.float32)
        self.second_probability: Float32Array = np.zeros(point_count, np.float32)
        self.new_probability: Float32Array = np.zeros(point_count, np.float32)
        self._update_count = 0
        self._responsibilities = _sharpen_rows(np.maximum(posterior.mean, 1e-4) ** 2)
        weighted = self._responsibilities * self._inducing.mass[:, None]
        self.sizes: Float32Array = weighted.sum(axis=0)
        self._point_sums: Float32Array = weighted.T @ self._inducing.points
        self._update_centroids()
        for _ in range(EM_ITERATIONS if class_count else 0):
            self._assign_points(np.arange(point_count))

    def reorder_classes(self, previous_columns: IndexArray) -> None:
        """Adopt the posterior's new columns, given each one's previous column or -1."""
        is_kept = previous_columns >= 0
        new_columns = np.full(len(self.sizes) + 1, -1)
        new_columns[previous_columns[is_kept]] = np.flatnonzero(is_kept)
        self.probabilities = reorder_columns(self.probabilities, previous_columns)
        self._responsibilities = reorder_columns(self._responsibilities, previous_columns)
        self._point_sums = reorder_columns(self._point_sums.T, previous_columns).T
        self.sizes = reorder_columns(self.sizes[None], previous_columns)[0]
        self.best_columns = new_columns[self.best_columns]
        is_orphaned = self.best_columns < 0
        self._posterior.drift[is_orphaned] = np.inf
        self.best_columns[is_orphaned] = 0
        self._update_centroids()

    def update_stale_points(self) -> None:
        """Recompute the inducing points whose mean has moved, and a few others in rotation."""
        self._update_count += 1
        period = max(MIN_REFRESH_PERIOD, self.probabilities.size // MAX_CHUNK_ELEMENTS)
        drift = self._posterior.drift
        drift[self._update_count % period :: period] = np.inf
        stale = np.flatnonzero(drift * (1.05 - self.best_probability) >= MAX_DRIFT)
        drift[stale] = 0
        if self._posterior.columns and len(stale):
            self._assign_points(stale)

    def compute_features(
        self,
        rows: IndexArray | list[int],
        points: Float32Array,
        scores: Float32Array,
        variance: Float32Array,
    ) -> Features:
        """Return the features of m rows without votes, from their posterior mean and variance."""
        similarities = points @ self._centroids.T
        return self._build_features(rows, scores, variance, similarities, self.log_sizes)

    def compute_log_size(self, sizes: Float32Array) -> Float32Array:
        """Return the logarithm of `sizes` relative to the mean class size."""
        mean_size = self.sizes.mean() + SIZE_PSEUDOCOUNT
        return np.asarray(np.log((sizes + SIZE_PSEUDOCOUNT) / mean_size), np.float32)

    def classify_points(
        self, points: Float32Array, interpolation: Interpolation
    ) -> tuple[IndexArray, Float32Array, Float32Array]:
        """Return the likeliest column of (m, d) points, and their two highest probabilities."""
        cells = interpolation.cells
        columns = self.best_columns[cells]
        best = self.best_probability[cells]
        second = self.second_probability[cells]
        interpolated = np.flatnonzero(interpolation.residual)
        if not len(interpolated):
            return columns, best, second
        used_cells, cell_indices = np.unique(cells[interpolated], return_inverse=True)
        candidates = argsort_top_k(self.probabilities[used_cells], SCORED_CLASS_COUNT)
        neighbours = self._inducing.neighbours[used_cells]
        means = self._posterior.mean[neighbours[:, None], candidates[:, :, None]]
        # The classes that are not scored keep the probability that they have at the inducing point.
        scored_mass = np.take_along_axis(self.probabilities[used_cells], candidates, 1).sum(axis=1)
        scored_mass += self.new_probability[used_cells]
        for chunk in split_into_chunks(len(interpolated), CLASSIFY_CHUNK_SIZE):
            rows = interpolated[chunk]
            indices = cell_indices[chunk]
            row_candidates = candidates[indices]
            variance = self._posterior.variance[cells[rows]] + interpolation.residual[rows]
            features = self._build_features(
                self._inducing.rows[cells[rows]],
                np.matvec(means[indices], interpolation.weights[rows]),
                np.minimum(variance, 1),
                np.matvec(self._centroids[row_candidates], points[rows]),
                self.log_sizes[row_candidates],
            )
            probabilities = self._calibrator.predict_probabilities(features)[:, :-1]
            probabilities *= scored_mass[indices, None]
            choices, best[rows], second[rows] = _pop_two_best(probabilities)
            columns[rows] = candidates[indices, choices]
        best[interpolation.residual == 1] /= len(self.sizes)  # rows whose features are missing
        return columns, best, second

    def _assign_points(self, nodes: IndexArray) -> None:
        posterior = self._posterior
        for chunk in split_into_chunks(len(nodes), 1 + MAX_CHUNK_ELEMENTS // len(self.sizes)):
            batch = nodes[chunk]
            points = self._inducing.points[batch]
            rows = self._inducing.rows[batch]
            features = self.compute_features(
                rows, points, posterior.mean[batch], posterior.variance[batch]
            )
            probabilities = self._calibrator.predict_probabilities(features)
            self.probabilities[batch] = probabilities[:, :-1]
            self.new_probability[batch] = probabilities[:, -1]
            columns, best, second = _pop_two_best(probabilities[:, :-1])
            self.best_columns[batch] = columns
            self.best_probability[batch] = best
            self.second_probability[batch] = second
        responsibilities = _sharpen_rows(self.probabilities[nodes])
        change = responsibilities - self._responsibilities[nodes]
        change *= self._inducing.mass[nodes, None]
        self._responsibilities[nodes] = responsibilities
        self.sizes = np.maximum(self.sizes + change.sum(axis=0), 0)
        self._point_sums += change.T @ self._inducing.points[nodes]
        self._update_centroids()

    def _build_features(
        self,
        rows: IndexArray | list[int],
        scores: Float32Array,
        variance: Float32Array,
        similarities: Float32Array,
        log_sizes: Float32Array,
    ) -> Features:
        row_count, column_count = scores.shape
        # 1 - the squared distance to the centroid, in units of the within-class variance
        slope = 2 / self._within_class_variance
        known = {
            "score": scores,
            "log_score": compute_log_score(scores),
            "centroid_similarity": similarities * slope + (1 - slope),
            "class_size": np.broadcast_to(log_sizes, scores.shape),
        }
        evidence = np.log1p(self._state.evidence_count / REFERENCE_EVIDENCE_COUNT)
        classes = np.log(len(self.sizes) / REFERENCE_CLASS_COUNT)
        cells = self._inducing.get_interpolation(rows).cells
        outlier_scores = self._state.features.get_outlier_scores(rows) - MIN_OUTLIER_SCORE
        new = {
            "intercept": np.ones(row_count, np.float32),
            "variance": variance - 0.5,
            "outlier_score": outlier_scores.clip(0, 1),
            "sparsity": self._prior.sparsity[cells],
            "evidence_count": np.full(row_count, evidence, np.float32),
            "class_count": np.full(row_count, classes, np.float32),
        }
        votes = np.zeros((row_count, column_count + 1), np.float32)
        votes[:, -1] = 0 if self._state.new_classes else -np.inf
        return Features(known, new, votes)

    def _update_centroids(self) -> None:
        if not self._posterior.columns:
            return
        self.log_sizes = self.compute_log_size(self.sizes)
        # The representative row counts once more, so that a class without mass has a centroid.
        sums = self._point_sums + self._state.points[self._posterior.representative_rows]
        self._centroids = normalize_rows(sums)
        self.class_means = sums / (self.sizes[:, None] + 1)
        total_similarity = float((self._point_sums * self._centroids).sum())
        mean_similarity = total_similarity / max(float(self.sizes.sum()), 1)
        self._within_class_variance = max(2 - 2 * mean_similarity, 0.05)


def _sharpen_rows(probabilities: Float32Array) -> Float32Array:
    """Square each row's values and normalize them."""
    squares = np.square(probabilities + 1e-8)
    squares /= squares.sum(axis=1, keepdims=True)
    return np.asarray(squares)


def _pop_two_best(probabilities: Float32Array) -> tuple[IndexArray, Float32Array, Float32Array]:
    """Return each row's argmax, maximum and second largest value. Overwrites the maximum."""
    rows = np.arange(len(probabilities))
    columns = probabilities.argmax(axis=1)
    best = probabilities[rows, columns]
    probabilities[rows, columns] = 0
    return columns, best, probabilities.max(axis=1)
