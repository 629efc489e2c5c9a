"""Value of information as in Joshi, Porikli and Papanikolopoulos (2012), section 3.

A query's value is its expected reduction in risk, minus the cost of its expected answers.
"""

from functools import cached_property

import numpy as np

from bfal_core.arrays import Float32Array, argsort_top_k
from bfal_core.baselines.svm.lookahead import retrain_with_candidates
from bfal_core.baselines.svm.probabilities import compute_pairwise_odds, couple_odds
from bfal_core.baselines.svm.representatives import select_representatives
from bfal_core.baselines.svm_strategy import SvmStrategy

ROWS_PER_REPRESENTATIVE = 100
MIN_REPRESENTATIVES = 15
MAX_REPRESENTATIVES = 100


class Paper(SvmStrategy):
    is_expensive = True

    def score_points(self, points: Float32Array) -> Float32Array:
        probabilities = self.model.predict_probabilities(points)
        misses = (self.state.new_classes and self.state.options.misses) or probabilities.shape[1]
        answers = compute_expected_answers(probabilities, self.new_class_probability, misses)
        return (
            self._compute_risk_reduction(points, probabilities) - self.state.answer_cost * answers
        )

    def should_stop(self) -> bool:
        """Return whether every query has a negative value of information."""
        if len(self.training_set.classes) < 2 or self.has_switched:
            return super().should_stop()
        return self.select_follow_up() is None and all(value < 0 for _, value in self.get_ranking())

    @cached_property
    def _representatives(self) -> tuple[Float32Array, Float32Array]:
        points = self.state.points
        count = len(points) // ROWS_PER_REPRESENTATIVE
        count = min(max(count, MIN_REPRESENTATIVES), MAX_REPRESENTATIVES)
        return select_representatives(points, count, self.kernel, self.state.seed)

    def _compute_risk_reduction(
        self, points: Float32Array, probabilities: Float32Array
    ) -> Float32Array:
        """Return the (m,) expected risk reductions, over each point's two most probable classes."""
        svm = self.model.svm
        slope = self.model.slope
        representatives, _ = self._representatives
        count = len(svm.classes)
        top_classes = argsort_top_k(probabilities, 2)
        others = np.array([np.delete(np.arange(count), i) for i in range(count)])[top_classes]
        outputs = retrain_with_candidates(svm, points, top_classes, others, representatives)[1]
        odds = compute_pairwise_odds(svm.compute_decisions(representatives), slope)
        risks = np.empty(top_classes.shape, np.float32)
        for class_index in np.unique(top_classes):
            # Only this class's row and column of the odds change.
            mask = top_classes == class_index
            is_other = np.arange(count) != class_index
            summed_odds = np.empty((mask.sum(), count, len(representatives)), np.float32)
            unchanged = (is_other.astype(np.float32) @ odds)[is_other]
            summed_odds[:, is_other] = unchanged + compute_pairwise_odds(-outputs[mask], slope)
            summed_odds[:, class_index] = 1 + compute_pairwise_odds(outputs[mask], slope).sum(
                axis=1
            )
            risks[mask] = self._compute_risk(couple_odds(summed_odds.swapaxes(1, 2)))
        weights = np.take_along_axis(probabilities, top_classes, axis=1)
        expected_risk = (weights * risks).sum(axis=1) / weights.sum(axis=1)
        row_count = len(self.state.points) - np.count_nonzero(self.state.removed)
        current_risk = self._compute_risk(couple_odds(odds.sum(axis=1).T))
        return np.asarray(row_count * (current_risk - expected_risk))

    def _compute_risk(self, probabilities: Float32Array) -> Float32Array:
        """Compute the risk of equation 2 from the representatives' (..., p, k) probabilities."""
        costs = self.state.build_cost_matrix(self.training_set.ids)
        expected_costs = 1 - probabilities if costs is None else probabilities @ costs
        return np.asarray((probabilities * expected_costs).sum(axis=-1) @ self._representatives[1])


def compute_expected_answers(
    probabilities: Float32Array, new_probability: float, misses: int
) -> Float32Array:
    """Return the (m,) expected numbers of answers until a match, or until `misses` noes.

    This replaces the paper's equation 6, which is not an expectation.
    """
    answer_counts = np.minimum(np.arange(1, probabilities.shape[1] + 1), misses)
    if_known = np.sort(probabilities, axis=1)[:, ::-1] @ answer_counts
    return np.asarray(
        (1 - new_probability) * if_known + new_probability * answer_counts[-1], np.float32
    )
