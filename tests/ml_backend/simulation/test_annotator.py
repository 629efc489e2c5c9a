import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bfal_core import Label, Learner
from ml_backend.simulation.annotator import PickClassAnnotator, YesNoAnnotator, find_lookalikes
from ml_backend.simulation.run import (
    compute_accuracy,
    compute_class_accuracies,
    iter_answered_questions,
    iter_learning_curve,
)

TRUTH = np.arange(40) % 4
CENTRES = np.array([[9, 1, 0], [9, -1, 0], [-9, 0, 1], [-9, 0, -1]])
FEATURES = CENTRES[TRUTH] + np.random.default_rng(0).normal(size=(40, 3)) / 20


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([7, 7, 3, 3], 1), ([7, 8, 3, 3], 0.75), ([7, 7, 7, 7], 0.5), ([-1, -1, 3, 3], 0.5)],
    ids=["correct", "split", "merged", "unlabelled"],
)
def test_accuracy_pairs_classes_one_to_one(labels, expected):
    assert compute_accuracy(np.array(labels), np.array([0, 0, 1, 1])) == expected


def test_class_accuracies_show_a_missed_rare_class():
    assert compute_class_accuracies(np.zeros(4, int), np.array([0, 0, 0, 1])).tolist() == [1, 0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_accuracy_ignores_how_classes_are_numbered(pairs):
    labels, truth = np.array(pairs).T
    assert (
        compute_accuracy(50 - 3 * labels, truth)
        == compute_accuracy(labels, truth)
        == compute_accuracy(truth, labels)
    )


def test_errors_occur_at_the_given_rate():
    yes_no = YesNoAnnotator(TRUTH, 0.1)
    pick = PickClassAnnotator(TRUTH, 0.1)
    assert np.mean([yes_no.is_same_class(0, 2) for _ in range(4000)]) == pytest.approx(
        0.1, abs=0.02
    )
    picks = np.bincount([pick.pick_class(0) for _ in range(4000)]) / 4000
    assert picks == pytest.approx([0.9, 0.033, 0.033, 0.033], abs=0.02)


def test_lookalike_errors_do_not_affect_unrelated_classes():
    lookalikes = find_lookalikes(FEATURES, TRUTH)
    assert lookalikes.tolist() == [1, 0, 3, 2]
    always_wrong = YesNoAnnotator(TRUTH, 1, lookalikes=lookalikes)
    assert [always_wrong.is_same_class(0, row) for row in (4, 1, 2, 3)] == [
        False,
        True,
        False,
        False,
    ]
    assert PickClassAnnotator(TRUTH, 1, lookalikes=lookalikes).pick_class(2) == 3


@pytest.mark.parametrize(
    ("kind", "classes", "seconds", "error_rate"),
    [
        (YesNoAnnotator, 50, 1.6, 0.008),
        (YesNoAnnotator, 100, 1.7, 0.0082),
        (PickClassAnnotator, 50, 11.7, 0.127),
        (PickClassAnnotator, 100, 28.8, 0.143),
        (PickClassAnnotator, 200, 57.6, 0.143),
    ],
)
def test_times_and_errors_are_the_user_studys(kind, classes, seconds, error_rate):
    annotator = kind(np.arange(classes), error_rate=None)
    assert (annotator.seconds, annotator.error_rate) == pytest.approx((seconds, error_rate))


def test_questions_stay_in_flight_and_are_answered_oldest_first():
    learner = Learner(FEATURES, strategy="bvsb")
    asked = []
    ask = learner.ask
    learner.ask = lambda: asked.append(ask()) or asked[-1]
    questions = iter_answered_questions(learner, YesNoAnnotator(TRUTH), in_flight=4)
    assert [next(questions), next(questions)] == asked[:2]
    assert len(asked) == 5


@pytest.mark.parametrize("strategy", ["voi", "bvsb"])
def test_picking_labels_each_row_once_and_the_curve_is_constant_at_the_end(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    annotator = PickClassAnnotator(TRUTH)
    start, end, later = iter_learning_curve(learner, annotator, [0, 100, 200])
    assert start.answers == 0
    assert end == later
    assert (end.accuracy, end.classes, end.seconds) == (1, 4, end.answers * annotator.seconds)
    assert end.answers == sum(isinstance(entry, Label) for entry in learner.log.values()) <= 40
