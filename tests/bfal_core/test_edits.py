import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bfal_core import Learner, edits
from tests.pools import answer_questions, make_blobs, record_entries

FEATURES, TRUTH = make_blobs(48, 4, 0.2)
SOME_ROWS = st.lists(st.integers(0, 47), min_size=1, max_size=3, unique=True)
quick_settings = settings(derandomize=True, deadline=None, max_examples=60)


def build_learner(answers=20, seed=0):
    learner = Learner(FEATURES, seed)
    answer_questions(learner, TRUTH, answers, in_flight=1 + seed)
    return learner


def get_members(learner):
    return {class_.id: set(class_.members) for class_ in learner.classes()}


@quick_settings
@given(st.integers(0, 30), st.integers(0, 9), st.lists(SOME_ROWS, min_size=1, max_size=4))
def test_a_split_makes_a_new_class_of_just_those_rows(answers, seed, splits):
    learner = build_learner(answers, seed)
    for rows in splits:
        before = learner.labels()
        if set(np.flatnonzero(before == before[rows[0]])) == set(rows):
            continue
        record_entries(learner, edits.split(learner, rows))
        [class_id] = set(learner.labels()[rows])
        assert get_members(learner)[class_id] <= set(rows)


@quick_settings
@given(st.integers(0, 30), SOME_ROWS, st.integers(0, 47))
def test_a_move_takes_just_those_rows_and_can_be_undone(answers, rows, neighbour):
    learner = build_learner(answers)
    before, was_confirmed = learner.labels(), learner.confirmed()
    keys = record_entries(learner, edits.move(learner, rows, before[neighbour]))
    after = learner.labels()
    assert set(after[rows]) == {before[neighbour]}
    staying = np.setdiff1d(np.flatnonzero(was_confirmed), rows)
    assert (
        (after[staying, None] == after[staying]) == (before[staying, None] == before[staying])
    ).all()
    for key in keys:
        learner.withdraw(key)
    assert (learner.confirmed() == was_confirmed).all()
    assert (learner.labels() == before)[was_confirmed].all()


def test_a_split_makes_its_own_class_if_another_took_its_id_meanwhile():
    learner = build_learner()
    first, second = (edits.split(learner, rows) for rows in ([8, 12], [9, 13]))
    record_entries(learner, first + second)
    labels = learner.labels()
    assert labels[8] == labels[12] != labels[9] == labels[13]
    assert (Learner(FEATURES, log=learner.log).labels() == labels).all()


def test_a_merge_outweighs_no_answers_and_keeps_the_named_class():
    learner = build_learner(40)
    first, second = learner.labels()[:2]
    record_entries(learner, edits.rename(learner, second, "pear"))
    record_entries(learner, edits.merge(learner, first, second))
    assert set(learner.labels()[TRUTH < 2]) == {second}
    assert {class_.id: class_.name for class_ in learner.classes()}[second] == "pear"


def test_a_name_stays_with_the_class_when_its_founder_is_moved_out():
    learner = build_learner(40)
    pear, other = learner.classes()[:2]
    record_entries(learner, edits.rename(learner, pear.id, "pear"))
    record_entries(learner, edits.move(learner, [pear.founder], other.id))
    names = {class_.id: class_.name for class_ in learner.classes()}
    assert names[learner.labels()[pear.members[-1]]] == "pear"
    assert names[other.id] is None


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda learner: edits.rename(learner, 999, "pear"), "no class 999"),
        (lambda learner: edits.merge(learner, 1, 1), "two classes"),
        (lambda learner: edits.split(learner, []), "empty"),
        (lambda learner: edits.split(learner, np.flatnonzero(TRUTH == 0)), "whole class"),
        (lambda learner: edits.move(learner, [48], 1), "from 0 to 47"),
    ],
)
def test_a_bad_edit_names_its_cause(edit, cause):
    with pytest.raises(ValueError, match=cause):
        edit(build_learner())
