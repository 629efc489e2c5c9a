"""The rows that get a look-ahead at each step. Their number does not grow with the pool."""

import heapq

import numpy as np

from bfal_core.acquisition.value import OUTCOME_COUNT, Acquisition, look_ahead
from bfal_core.arrays import Float32Array, argsort_top_k
from bfal_core.model.inducing import MIN_OUTLIER_SCORE
from bfal_core.model.label_noise import compute_error_probabilities
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.questions.lineup import MAX_LINEUP_TILES

# Compute budgets: more candidates give slightly better questions, in more time.
RANKED_COUNT = 6  # for each of the rankings
RANDOM_COUNT = 3  # for each of the other sources
PAGE_DRAW_COUNT = 5
PAGE_CANDIDATE_COUNT = 64
SCREENED_ROW_COUNT = 128
NEWEST_CLASS_COUNT = 6
WEIGHT_REFRESH_INTERVAL = 4  # answers
MAX_CACHED_VALUES = 256
MAX_RANKED_LABELS = 10_000
MAX_RECENT_ANSWERS = 600


class Candidates:
    """Samples candidate rows, and caches their values.

    Attributes:
        values: the value of each row when it was last evaluated.
        mass: (inducing points,) the rows in each cell that are in the pool.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = model.state
        self._rng = np.random.default_rng(model.state.seed)
        self._suspect_queue: list[int] = []
        self._new_class_weight = 1.0
        self._weight_version: tuple[int, list[int]] | None = None
        self.values: dict[int, float] = {}
        self.update_mass()

    def update_mass(self) -> None:
        """Recount the rows, after some were removed or restored."""
        self.mass = self._model.inducing.compute_mass(~self._state.removed)

    def can_ask(self, row: int) -> bool:
        """Return whether `row` can be a candidate. For a representative, a member can be shown."""
        is_free = self._state.can_show(row) and row not in self._state.partition.pins
        return is_free or self._model.is_representative(row)

    def evaluate_for_pair(self, recent_rows: list[int]) -> Acquisition | None:
        """Evaluate a new sample, and the `recent_rows` of the latest answers, queries first."""
        if not self._model.class_ids:
            return None
        rows = [*recent_rows, *self._get_best_rows(RANKED_COUNT), *self._sample_rows()]
        if recent_rows:
            rows += self._sample_neighbours(recent_rows[0])
        return self.evaluate_rows(rows)

    def evaluate_for_page(self) -> Acquisition | None:
        """Evaluate a larger sample, with enough outcomes for a lineup."""
        if not self._model.class_ids:
            return None
        rows = self._get_best_rows(PAGE_DRAW_COUNT * RANKED_COUNT)
        for _ in range(PAGE_DRAW_COUNT):
            rows += self._sample_rows()
        return self.evaluate_rows(rows + self._list_refused_rows(), MAX_LINEUP_TILES)

    def evaluate_rows(
        self, rows: list[int], outcome_count: int = OUTCOME_COUNT
    ) -> Acquisition | None:
        """Look ahead from those of `rows` that can be asked about. Returns None if none can."""
        rows = [row for row in dict.fromkeys(rows) if self.can_ask(row)]
        if not rows:
            return None
        new_class_weight = self._get_new_class_weight()
        acquisition = look_ahead(self._model, rows, self.mass, outcome_count, new_class_weight)
        self.values.update(zip(rows, acquisition.values.tolist(), strict=True))
        if len(self.values) > 2 * MAX_CACHED_VALUES:
            self.values = {row: self.values[row] for row in self._get_best_rows(MAX_CACHED_VALUES)}
        return acquisition

    def sample_for_class(self, column: int) -> list[int]:
        """Sample inducing points whose membership in the class in `column` is uncertain."""
        model = self._model
        probability = model.assignments.probabilities[:, column]
        uncertainty = probability * (1 - probability)
        density = model.prior.influence @ (uncertainty * model.posterior.variance) + 0.1
        return self._sample_top(uncertainty * np.sqrt(density), 0.5, PAGE_CANDIDATE_COUNT)

    def _get_new_class_weight(self) -> float:
        """Return a weight in [0, 1], which is low if the newest classes look like duplicates.

        Where classes overlap, most "no" answers open a duplicate, and that corrects no label.
        """
        model = self._model
        rows = model.posterior.representative_rows[-NEWEST_CLASS_COUNT:]
        version = (len(self._state.partition.answers) // WEIGHT_REFRESH_INTERVAL, rows)
        if version != self._weight_version:
            self._weight_version = version
            predictions = predict_leave_one_out(model, model.assignments, rows, "class")
            separate = float(predictions.probabilities[:, -1].mean())
            self._new_class_weight = min(1, separate / model.hyperparameters.min_discovery_rate)
        return self._new_class_weight

    def _get_best_rows(self, count: int) -> list[int]:
        return heapq.nlargest(count, self.values, key=self.values.__getitem__)

    def _sample_rows(self) -> list[int]:
        model = self._model
        representatives = model.posterior.representative_rows
        random_cells = self._rng.integers(len(self.mass), size=RANDOM_COUNT)
        large_classes = model.assignments.best_columns[random_cells]  # in proportion to size
        return [
            *self._sample_uncertain_points(),
            *self._sample_interpolated_rows(),
            *self._pop_suspects(),
            *(representatives[column] for column in large_classes),
            *self._sample_with_replacement(representatives),
            *self._sample_with_replacement(list(model.posterior.observations)),
            *self._rng.integers(len(self._state.points), size=RANDOM_COUNT).tolist(),
        ]

    def _sample_with_replacement(self, rows: list[int]) -> list[int]:
        indices = self._rng.integers(len(rows), size=RANDOM_COUNT).tolist() if rows else []
        return [rows[index] for index in indices]

    def _sample_top(self, scores: Float32Array, noise_power: float, count: int) -> list[int]:
        """Return the unobserved inducing points with the highest score * uniform^noise_power."""
        model = self._model
        is_unobserved = model.posterior.variance > model.hyperparameters.noise_variance
        noise = self._rng.random(len(scores), np.float32) ** noise_power
        best = argsort_top_k(scores * noise * is_unobserved, count)
        return list(model.inducing.rows[best].tolist())

    def _sample_uncertain_points(self) -> list[int]:
        """Sample by the uncertainty around a point, by its margin, and among the outliers."""
        model = self._model
        assignments = model.assignments
        uncertainty = 1 - assignments.best_probability
        margin = assignments.second_probability
        density = model.prior.influence @ (uncertainty * model.posterior.variance)
        mean_costs = np.ones_like(uncertainty)
        if (costs := self._state.build_cost_matrix(model.class_ids)) is not None:
            risk = (assignments.probabilities * costs.T[assignments.best_columns]).sum(axis=1)
            mean_costs = risk / (uncertainty + 1e-6)
        weighted_density = (margin + 0.1 * uncertainty) * density
        rows = [
            *self._sample_top(mean_costs * weighted_density, 0.5, RANKED_COUNT),
            *self._sample_top(mean_costs * margin, 0.2, RANKED_COUNT),
        ]
        is_outlier = (
            self._state.features.get_outlier_scores(model.inducing.rows) > MIN_OUTLIER_SCORE
        )
        if is_outlier.any():
            rows += self._sample_top(assignments.new_probability * is_outlier, 0.5, RANDOM_COUNT)
        return rows

    def _sample_interpolated_rows(self) -> list[int]:
        """Screen random rows of a large pool for small margins, and for outliers."""
        model = self._model
        points = self._state.points
        if not self._is_large_pool:
            return []
        rows = self._rng.integers(len(points), size=SCREENED_ROW_COUNT)
        interpolation = model.inducing.get_interpolation(rows)
        margin = model.assignments.classify_points(points[rows], interpolation)[2]
        margin[[row in model.posterior.observations for row in rows.tolist()]] = 0
        outlier = rows[(interpolation.residual * (interpolation.residual < 1)).argmax()]
        return [*rows[argsort_top_k(margin, RANKED_COUNT)].tolist(), int(outlier)]

    def _sample_neighbours(self, row: int) -> list[int]:
        """Sample near `row`, where a rare class has members that are no inducing points."""
        if not self._is_large_pool:
            return []
        return self._model.find_neighbours(row, 1 + RANDOM_COUNT)

    @property
    def _is_large_pool(self) -> bool:
        return len(self._model.inducing.rows) <= 0.9 * len(self._state.points)

    def _list_refused_rows(self) -> list[int]:
        """Return the most valuable recent queries that got a "no", and have no class yet."""
        partition = self._state.partition
        recent_answers = reversed(partition.answers[-MAX_RECENT_ANSWERS:])
        queries = dict.fromkeys(answer.query for answer in recent_answers)
        rows = [row for row in queries if partition.get_class_id(row) is None]
        rows.sort(key=lambda row: -self.values.get(row, np.inf))
        return rows[:PAGE_CANDIDATE_COUNT]

    def _pop_suspects(self) -> list[int]:
        """Return the next few imported labels, in the order of their probability of error."""
        model = self._model
        partition = self._state.partition
        if not self._suspect_queue and partition.labels:
            rows = self._rng.permutation(list(partition.labels))[:MAX_RANKED_LABELS].tolist()
            rows = list(filter(partition.is_imported, rows))
            errors = compute_error_probabilities(model, model.assignments, rows)
            self._suspect_queue = [rows[i] for i in argsort_top_k(errors, 1 + len(rows) // 5)[::-1]]
        count = min(RANKED_COUNT, len(self._suspect_queue))
        return [self._suspect_queue.pop() for _ in range(count)]
