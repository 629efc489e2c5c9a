"""The interface between the learner and a strategy."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from bfal_core.arrays import Float32Array, IndexArray
from bfal_core.log import Advice, Answer, Entry, Expectation, Format
from bfal_core.model.annotators import Rate, Reliability
from bfal_core.model.inducing import InducingPoints
from bfal_core.model.landmarks import Landmarks, build_landmarks
from bfal_core.questions.question import Page, Question, Timing
from bfal_core.state import LearnerState


class Strategy(ABC):
    """A model of the classes, and a policy for choosing questions.

    Its results are a function of `state`. Only `revise_model` and `propose_classes` may write to
    the log.
    """

    def __init__(self, state: LearnerState) -> None:
        self.state = state

    @abstractmethod
    def update(self) -> None:
        """Bring the model up to date after a change of the log or of the removed rows."""

    @abstractmethod
    def revise_model(self, entries: list[Entry], grown: bool = False) -> None:
        """Open and close classes after new `entries`, or for a pool that is new or has `grown`."""

    def propose_classes(self, rows: list[int]) -> None:  # noqa: B027
        """Open a provisional class for each of `rows`, if the strategy supports those."""

    @abstractmethod
    def select_question(self) -> Question | None:
        """Return the best question that is not open yet, or None if none is left."""

    def select_page(self, timing: Timing) -> Page | None:
        """Return the best page. By default it is the best question, as a pair."""
        question = self.select_question()
        return timing.make_pair_page(question) if question else None

    @abstractmethod
    def get_advice(self) -> Advice:
        """Return whether to stop, because no question is worth `state.answer_cost`."""

    def extend_pool(self) -> Strategy:
        """Return the strategy to use after the pool has gained too few rows for a new basis."""
        return type(self)(self.state)

    @abstractmethod
    def classify_points(self, points: Float32Array) -> tuple[IndexArray, Float32Array]:
        """Return the class id of each of (m, d) points, or -1, and the confidence in it."""

    @abstractmethod
    def label_pool(self) -> IndexArray:
        """Return the (n,) class id of each row. Every confirmed member is in its class."""

    @abstractmethod
    def get_confidence(self) -> Float32Array:
        """Return the (n,) probability that each label is correct."""

    def get_fragment_ids(self) -> list[int]:
        """Return the provisional classes that `label_pool` omits as probable duplicates."""
        return []

    def get_membership(self) -> Float32Array:
        """Return the (n,) probability that each row belongs to its class, duplicate or not."""
        return self.get_confidence()

    @abstractmethod
    def get_probabilities(self, rows: list[int]) -> Float32Array:
        """Return the (m, classes) probabilities of `rows`, in the order of the class ids."""

    def estimate_accuracy(
        self, confidence: Float32Array, confirmed_fraction: float
    ) -> tuple[float, float]:
        """Return a 90% interval for the accuracy. By default only confirmed rows are known."""
        return min(confirmed_fraction, float(confidence.mean())), 1.0

    def passes_accuracy_test(self, target: float) -> bool:
        """Return whether random probes, if the strategy has them, show an accuracy of `target`."""
        return True

    def get_predicted_rows(self, class_id: int) -> tuple[IndexArray, float]:
        """Return some of a class's rows, the most confident first, and its size."""
        labels, confidence = self.classify_points(self.state.points)
        rows = np.flatnonzero(labels == class_id)
        return rows[np.argsort(-confidence[rows], kind="stable")], len(rows)

    def predict_answers(self, answers: list[Answer]) -> list[Expectation | None]:
        """Return the model's prediction for each of `answers`, which it has not applied yet."""
        return [None] * len(answers)

    def estimate_reliabilities(self) -> dict[str, Reliability]:
        """Return the error rates of each annotator, if the strategy models them."""
        return {}

    def estimate_format_errors(self) -> dict[Format, Rate]:
        """Return the error rate of each page format, if the strategy models them."""
        return {}

    def estimate_group_error_rate(self) -> float | None:
        """Return the error rate of `state.row_groups`, if the strategy uses them."""
        return None

    def find_lookalikes(self, count: int) -> list[tuple[int, int, float]]:
        """Return the `count` pairs of class ids most likely to be one, with that probability."""
        return []

    def get_landmarks(self, rows: IndexArray) -> Landmarks:
        """Return landmarks in the strategy's metric, by default that of `state.points`."""
        return build_landmarks(self._default_inducing, self._default_inducing.points, rows)

    @cached_property
    def _default_inducing(self) -> InducingPoints:
        state = self.state
        outlier_scores = state.features.get_outlier_scores(slice(None))
        return InducingPoints(state.points, outlier_scores, state.seed, state.hyperparameters)
