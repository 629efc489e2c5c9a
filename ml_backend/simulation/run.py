"""Learning curves of one learner with one simulated annotator, on pairs or on mixed pages."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from bfal_core import Learner, Question
from bfal_core.arrays import BoolArray, IndexArray
from bfal_core.questions.question import Page, Timing
from ml_backend.project.attention_checks import count_attention_checks
from ml_backend.simulation.annotator import SimulatedAnnotator, YesNoAnnotator

# The assumed error rate on a tile, relative to that on a pair.
TILE_ERROR_FACTOR = 2.0


@dataclass(frozen=True)
class CurvePoint:
    answers: int
    seconds: float  # of the annotator's time
    accuracy: float
    classes: int


def iter_answered_questions(
    learner: Learner, annotator: SimulatedAnnotator, in_flight: int = 1
) -> Iterator[Question]:
    """Yield each question after it is answered, oldest first, with up to `in_flight` open."""
    open_questions: deque[Question] = deque()
    while True:
        while len(open_questions) < in_flight and (question := learner.ask()) is not None:
            open_questions.append(question)
        if not open_questions:
            return
        question = open_questions.popleft()
        if annotator.answer_question(learner, question):
            yield question


def iter_learning_curve(
    learner: Learner,
    annotator: SimulatedAnnotator,
    checkpoints: Iterable[int],
    in_flight: int = 1,
    loading_seconds: float = 0.0,
) -> Iterator[CurvePoint]:
    """Yield a point at each answer count in `checkpoints`; the same one once no question is left.

    `loading_seconds` is added to the time of each answer.
    """
    questions = iter_answered_questions(learner, annotator, in_flight)
    answer_count = 0
    for checkpoint in checkpoints:
        answer_count += sum(1 for _ in islice(questions, checkpoint - answer_count))
        seconds = answer_count * (annotator.seconds + loading_seconds)
        yield measure_point(learner, annotator, answer_count, seconds)


def answer_page(page: Page, annotator: YesNoAnnotator, timing: Timing) -> tuple[list[int], float]:
    """Return the indices of the page's questions that get a yes, and the seconds taken."""
    factor = 1 if page.kind == "pair" else TILE_ERROR_FACTOR
    yes = [
        index
        for index, question in enumerate(page.questions)
        if annotator.is_same_class(question.query, question.sample, factor)
    ]
    tile_count = len(page.questions)
    if page.kind == "lineup":  # It is read up to the first match.
        return yes[:1], timing.page + timing.tile * (yes[0] + 1 if yes else tile_count)
    check_count = count_attention_checks(tile_count) if page.kind == "sheet" else 0
    # The first attention check gets a no, and the second a yes.
    yes_count = len(yes) + (check_count > 1)
    no_count = tile_count - len(yes) + (check_count > 0)
    reading_seconds = timing.page + timing.tile * (tile_count + check_count)
    return yes, reading_seconds + timing.click * min(yes_count, no_count)


def iter_page_learning_curve(
    learner: Learner,
    annotator: YesNoAnnotator,
    timing: Timing,
    times: Iterable[float],
    in_flight: int = 1,
) -> Iterator[CurvePoint]:
    """Yield a point with the pages that are finished at each of `times`, in seconds."""
    open_pages: deque[Page] = deque()
    answer_count = 0
    elapsed = 0.0
    next_answer = None  # kept across checkpoints, so that each page's errors are drawn once
    for time in times:
        while True:
            while len(open_pages) < in_flight and (page := learner.ask_page(timing)):
                open_pages.append(page)
            if not open_pages:
                break
            next_answer = next_answer or answer_page(open_pages[0], annotator, timing)
            yes, seconds = next_answer
            if elapsed + seconds > time + 1e-6:
                break
            answer_count += len(learner.tell_page(open_pages.popleft(), yes))
            elapsed += seconds
            next_answer = None
        yield measure_point(learner, annotator, answer_count, time if open_pages else elapsed)


def measure_point(
    learner: Learner, annotator: SimulatedAnnotator, answers: int, seconds: float
) -> CurvePoint:
    """Return the learner's current accuracy and class count, with the given cost."""
    labels = learner.labels()
    class_count = len(np.unique(labels[labels >= 0]))
    return CurvePoint(answers, seconds, compute_accuracy(labels, annotator.truth), class_count)


def get_checkpoints(answers: int, count: int = 30) -> list[int]:
    """Return answer counts from 0 to `answers`, denser at the start, where a curve is steep."""
    return sorted({round(answers * (step / count) ** 2) for step in range(count + 1)})


def compute_correct_mask(labels: IndexArray, truth: IndexArray) -> BoolArray:
    """Return (n,) whether each label is correct, under the best one-to-one matching of classes.

    A class split in two, two classes merged, and a row without a class (-1) all count as errors.
    """
    predicted_ids, predicted_index = np.unique(labels, return_inverse=True)
    true_ids, true_index = np.unique(truth, return_inverse=True)
    contingency = np.zeros((len(predicted_ids), len(true_ids)))
    np.add.at(contingency, (predicted_index, true_index), labels >= 0)
    is_matched = np.zeros(contingency.shape, bool)
    is_matched[linear_sum_assignment(contingency, maximize=True)] = True
    return np.asarray(is_matched[predicted_index, true_index] & (labels >= 0))


def compute_accuracy(labels: IndexArray, truth: IndexArray) -> float:
    """Return the fraction of correct labels, as `compute_correct_mask` defines them."""
    return float(compute_correct_mask(labels, truth).mean())


def compute_class_accuracies(labels: IndexArray, truth: IndexArray) -> NDArray[np.float64]:
    """Return the recall of each true class, in the order of their ids."""
    true_index = np.unique(truth, return_inverse=True)[1]
    correct_counts = np.bincount(true_index, compute_correct_mask(labels, truth))
    return np.asarray(correct_counts / np.bincount(true_index))
