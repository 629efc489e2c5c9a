"""Choosing the random probes that `model.probes` evaluates."""

from dataclasses import replace

import numpy as np

from bfal_core.arrays import BoolArray
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.model.probes import MAX_UNRELATED_PROBABILITY
from bfal_core.questions.pair import compose_pair
from bfal_core.questions.question import Question

IDLE_PROBE_FRACTION = 0.5  # when other questions have no value
MAX_ROW_DRAWS = 64
MAX_CLASS_DRAWS = 8


class ProbeSampler:
    """Turns a fixed fraction of the questions into probes, of images and of classes in turn."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = model.state
        self._rng = np.random.default_rng([model.state.seed, len(model.state.partition.answers)])
        self._credit = 0.0
        self._is_class_turn = False
        self._has_untested_pairs = True

    @property
    def needs_class_probes(self) -> bool:
        """Whether unrelated classes may still be one category, and more pairs can be tested."""
        is_enabled = self._model.hyperparameters.probe_fraction > 0
        return is_enabled and self._has_untested_pairs and not self._model.merge_rate.is_resolved

    def select_probe(self, idleness: float) -> Question | None:
        """Return a probe if one is due. More are due as `idleness` goes from 0 to 1."""
        fraction = self._model.hyperparameters.probe_fraction
        if not fraction or not self._model.class_ids:
            return None
        self._credit += max(fraction, IDLE_PROBE_FRACTION * idleness)
        if self._credit < 1:
            return None
        self._credit -= 1
        self._is_class_turn = not self._is_class_turn
        question = None
        if (self._is_class_turn or idleness) and not self._model.merge_rate.is_resolved:
            question = self._sample_class_pair()
            self._has_untested_pairs = question is not None
        return replace(question, is_probe=True) if question else self.select_image_probe()

    def select_image_probe(self) -> Question | None:
        """Test a uniformly drawn unchecked row against its likeliest class."""
        model = self._model
        state = self._state
        if not model.hyperparameters.probe_fraction or not model.class_ids:
            return None
        for row in self._rng.integers(len(state.points), size=MAX_ROW_DRAWS).tolist():
            class_id = state.partition.get_class_id(row)
            is_checked = class_id is not None and not state.partition.is_imported(row)
            if is_checked or not state.can_show(row) or state.has_open_question(row):
                continue
            if class_id is None:
                predictions = predict_leave_one_out(model, model.assignments, [row])
                likeliest_id = model.class_ids[predictions.probabilities[0, :-1].argmax()]
                question = compose_pair(state, row, likeliest_id, "image")
            else:
                question = compose_pair(state, row, class_id, "recheck")
            if question:
                return replace(question, is_probe=True)
        return None

    def _sample_class_pair(self) -> Question | None:
        """Test two unrelated classes without votes, each drawn in proportion to its size."""
        model = self._model
        is_untried = np.ones(len(model.class_ids), bool)
        for _ in range(min(MAX_CLASS_DRAWS, len(model.class_ids))):
            column = self._sample_column(is_untried)
            is_untried[column] = False
            row = model.posterior.representative_rows[column]
            if self._state.has_open_question(row):
                continue
            predictions = predict_leave_one_out(model, model.assignments, [row], "class")
            is_eligible = predictions.probabilities[0, :-1] < MAX_UNRELATED_PROBABILITY
            is_eligible &= predictions.features.votes[0, :-1] == 0
            if is_eligible.any():
                class_id = model.class_ids[self._sample_column(is_eligible)]
                if question := compose_pair(self._state, row, class_id, "classes"):
                    return question
        return None

    def _sample_column(self, is_eligible: BoolArray) -> int:
        weights = (self._model.assignments.sizes.astype(np.float64) + 1) * is_eligible
        return int(self._rng.choice(len(weights), p=weights / weights.sum()))
