"""Dividing a class whose members earlier answers have confirmed."""

import numpy as np
import pytest

from bfal_core import Answer, Label, Learner, Split, edits, log
from bfal_core.division import find_subgroups
from tests.pools import answer_questions, make_blobs, record_entries

FEATURES, TRUTH = make_blobs(150, 5, 0.5)
COARSE_TRUTH = np.where(TRUTH == 1, 0, TRUTH)
EXAMPLES = [51, 56, 61]  # of class 1


@pytest.fixture(scope="module")
def coarse_log():
    """The log of a learner whose annotator took the classes 0 and 1 to be one."""
    learner = Learner(FEATURES)
    learner.apply({row: Answer(row, 0, True) for row in range(1, 50) if COARSE_TRUTH[row] == 0})
    answer_questions(learner, COARSE_TRUTH, 60)
    record_entries(learner, edits.rename(learner, learner.labels()[0], "grass"))
    assert len(set(learner.labels()[COARSE_TRUTH == 0])) == 1
    return learner.log


@pytest.fixture
def learner(coarse_log):
    return Learner(FEATURES, log=coarse_log)


def divide_class(learner, remaining=()):
    learner.divide(learner.labels()[0], [EXAMPLES], remaining, key="division")


@pytest.mark.parametrize(
    "edit",
    [
        divide_class,
        lambda learner: divide_class(learner, remaining=[50, 55]),
        lambda learner: record_entries(learner, edits.split(learner, EXAMPLES)),
    ],
    ids=["one part", "both parts", "split off"],
)
def test_confirmed_lookalikes_follow_the_examples(learner, edit):
    low_before, _ = learner.estimate()
    was_confirmed = learner.confirmed()
    edit(learner)
    is_confirmed = learner.confirmed()
    assert set(np.flatnonzero(is_confirmed & (COARSE_TRUTH == 0))) <= {*EXAMPLES, 50, 55}
    assert (is_confirmed == was_confirmed)[COARSE_TRUTH != 0].all()
    assert learner.estimate()[0] < low_before
    assert not learner.should_stop
    answer_questions(learner, TRUTH, 25)
    labels = learner.labels()
    assert ((labels == labels[EXAMPLES[0]]) == (TRUTH == 1)).all()
    assert learner.names()[0] == "grass"
    restarted = Learner(FEATURES, log=log.loads(log.dumps(learner.log)))
    assert (restarted.labels() == labels).all()


@pytest.mark.parametrize("answer_count", [0, 25])
def test_undo_restores_the_class_even_after_answers_about_its_parts(learner, answer_count):
    labels_before = learner.labels()
    was_confirmed = learner.confirmed()
    divide_class(learner)
    answer_questions(learner, TRUTH, answer_count)
    learner = Learner(FEATURES, log=log.loads(log.dumps(learner.log)))
    learner.withdraw("division")
    assert (learner.labels() == labels_before).all()
    assert learner.confirmed()[was_confirmed].all()


def test_a_question_beside_a_released_row_is_not_worth_asking(learner):
    question = learner.question_about(int(np.flatnonzero((TRUTH == 0) & ~learner.confirmed())[-1]))
    assert learner.worth_asking(question)
    divide_class(learner, remaining=[50, 55])
    assert not learner.worth_asking(question)


def test_a_no_against_the_class_holds_against_each_part(learner):
    row = int(np.flatnonzero((TRUTH == 1) & ~learner.confirmed())[-1])
    learner.record("no", Answer(row, 0, False))
    divide_class(learner)
    labels = learner.labels()
    assert labels[row] not in (labels[0], labels[EXAMPLES[0]])


def test_imported_labels_are_released_and_are_no_suspects():
    learner = Learner(FEATURES)
    learner.apply({row: Label(row, f"kind {COARSE_TRUTH[row]}", "file") for row in range(150)})
    divide_class(learner, remaining=[50, 55])
    names = np.array(learner.names())
    assert ((names == "kind 0") == (TRUTH == 0)).all()
    assert len(learner.given_labels()) == 150
    assert not learner.suspects()[COARSE_TRUTH == 0].any()


def test_a_split_without_lookalikes_releases_nothing(learner):
    [entry] = edits.split(learner, np.flatnonzero(TRUTH == 1))
    assert type(entry) is Split


def test_a_division_gets_unused_ids_if_another_class_took_one(learner):
    [division] = edits.divide(learner, learner.labels()[0], [[51], [50]])
    record_entries(learner, [*edits.split(learner, [2]), division])
    assert len(set(learner.labels()[[2, 50, 51]])) == 3


def test_subgroups_begin_with_distinctive_rows(learner):
    rows = np.flatnonzero(COARSE_TRUTH == 0)
    subgroups = find_subgroups(learner.points(rows), 2)
    assert sorted(tuple(set(TRUTH[rows[indices]])) for indices in subgroups) == [(0,), (1,)]
    assert find_subgroups(np.ones((9, 4), np.float32), 3) == []


@pytest.mark.parametrize(
    ("parts", "remaining", "cause"),
    [
        ([], [0], "1 to 8 lists"),
        ([[1], []], [], "none of them empty"),
        ([1, 6], [], "list of rows"),
        ([[1]], [1], "in common"),
        ([[2]], [], "must be in class"),
        ([np.flatnonzero(COARSE_TRUTH == 0)], [], "whole class"),
    ],
)
def test_a_bad_division_names_its_cause(learner, parts, remaining, cause):
    with pytest.raises(ValueError, match=cause):
        edits.divide(learner, learner.labels()[0], parts, remaining)
