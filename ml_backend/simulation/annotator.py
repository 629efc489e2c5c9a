"""Simulated annotators: they know the true classes, take time, and make mistakes.

Times and error rates come from the user study of Joshi, Porikli and Papanikolopoulos (2012), which
had 50 and 100 classes. For other counts they are interpolated, taking a pick among two classes to
be a yes/no question; above 100 classes the time to pick grows in proportion.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bfal_core import Label, Learner, Question
from bfal_core.arrays import IndexArray
from bfal_core.projection import normalize_rows

STUDY_CLASS_COUNTS = (2, 50, 100)


class SimulatedAnnotator(ABC):
    """Answers a learner's questions from the true classes.

    Args:
        truth: (n,) true classes, numbered from 0.
        error_rate: The probability that an answer is wrong; None for the study's.
        seed: The seed of the errors.
        lookalikes: For each class, the class that it is confused with. None allows any class.
    """

    STUDY_SECONDS: tuple[float, ...]
    STUDY_ERROR_RATES: tuple[float, ...]

    def __init__(
        self,
        truth: IndexArray,
        error_rate: float | None = 0.0,
        seed: int = 0,
        lookalikes: IndexArray | None = None,
    ) -> None:
        self.truth = truth
        self.lookalikes = lookalikes
        self.class_count = int(truth.max()) + 1
        if error_rate is None:
            error_rate = float(
                np.interp(self.class_count, STUDY_CLASS_COUNTS, self.STUDY_ERROR_RATES)
            )
        self.error_rate = error_rate
        # A separate stream, so that errors are independent of the learner's random choices.
        self._rng = np.random.default_rng(seed).spawn(1)[0]

    @property
    def seconds(self) -> float:
        """The time that one answer takes."""
        return float(np.interp(self.class_count, STUDY_CLASS_COUNTS, self.STUDY_SECONDS))

    @abstractmethod
    def answer_question(self, learner: Learner, question: Question) -> bool:
        """Resolve `question` in `learner`, and return whether that cost the annotator an answer."""

    def _draw_error(self, factor: float = 1.0) -> bool:
        return self._rng.random() < factor * self.error_rate


class YesNoAnnotator(SimulatedAnnotator):
    """Answers yes or no. With `lookalikes`, it errs only within a class or between look-alikes."""

    STUDY_SECONDS = (1.6, 1.6, 1.7)
    STUDY_ERROR_RATES = (0.008, 0.008, 0.0082)

    def is_same_class(self, query: int, sample: int, factor: float = 1.0) -> bool:
        """Return the answer for two rows, wrong with `factor` times the error rate."""
        first, second = self.truth[[query, sample]]
        is_same = bool(first == second)
        is_confusable = (
            is_same
            or self.lookalikes is None
            or self.lookalikes[first] == second
            or self.lookalikes[second] == first
        )
        return not is_same if is_confusable and self._draw_error(factor) else is_same

    def answer_question(self, learner: Learner, question: Question) -> bool:
        learner.tell(question, self.is_same_class(question.query, question.sample))
        return True


class PickClassAnnotator(SimulatedAnnotator):
    """Labels each row once with a class. It stores those labels, so it serves one learner only."""

    STUDY_SECONDS = (1.6, 11.7, 28.8)
    STUDY_ERROR_RATES = (0.008, 0.127, 0.143)

    @property
    def seconds(self) -> float:
        return super().seconds * max(1, self.class_count / STUDY_CLASS_COUNTS[-1])

    @cached_property
    def labels(self) -> dict[int, int]:
        """The class that it gave each row so far."""
        return {}

    def pick_class(self, row: int) -> int:
        """Return the class for `row`, which is wrong at the error rate."""
        true_class = int(self.truth[row])
        if self.class_count == 1 or not self._draw_error():
            return true_class
        if self.lookalikes is not None:
            return int(self.lookalikes[true_class])
        return (true_class + int(self._rng.integers(1, self.class_count))) % self.class_count

    def answer_question(self, learner: Learner, question: Question) -> bool:
        for row in (question.query, question.sample):
            if row not in self.labels:
                self.labels[row] = self.pick_class(row)
                learner.record(("label", row), Label(row, str(self.labels[row])))
                learner.give_up(question)
                return True
        learner.tell(question, self.labels[question.query] == self.labels[question.sample])
        return False


ANNOTATORS: dict[str, type[SimulatedAnnotator]] = {
    "yes-no": YesNoAnnotator,
    "pick": PickClassAnnotator,
}


def find_lookalikes(features: NDArray[np.floating], truth: IndexArray) -> IndexArray:
    """Return for each class the other class whose centred mean is nearest by cosine."""
    means = np.array(
        [features[truth == c].mean(axis=0, dtype="f8") for c in range(truth.max() + 1)]
    )
    directions = normalize_rows(means - means.mean(axis=0))
    similarity = directions @ directions.T
    np.fill_diagonal(similarity, -np.inf)
    return np.asarray(similarity.argmax(axis=1))
