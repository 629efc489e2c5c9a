"""What every strategy promises, through the learner's public methods."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bfal_core import INDEXES, STRATEGIES, Answer, Label, Learner, Question, edits
from ml_backend.simulation.run import compute_accuracy

CLASSES = 4


def blobs(count=120, seed=0):
    truth = np.arange(count) % CLASSES
    return 6 * np.eye(8)[truth] + np.random.default_rng(seed).normal(size=(count, 8)) / 2, truth


FEATURES, TRUTH = blobs()


@pytest.fixture(params=STRATEGIES, scope="module")
def strategy(request):
    return request.param


def answer(learner, count, truth=TRUTH):
    """Answer rightly until `count` answers are given or nothing is left. Returns the questions."""
    asked = []
    while len(asked) < count and (question := learner.ask()) is not None:
        learner.tell(question, truth[question.query] == truth[question.sample])
        asked.append(question)
    return asked


def confirmed_classes(learner):
    return {found.id: set(found.members) for found in learner.classes() if found.members}


def rebuild(learner, strategy):
    return Learner(FEATURES, strategy=strategy, log=learner.log)


def rows_in(questions):
    return {row for q in questions for row in (q.query, q.sample, *q.examples)}


@pytest.mark.parametrize("index", INDEXES)
def test_sorts_an_easy_pool_with_every_index(strategy, index):
    learner = Learner(FEATURES, strategy=strategy, index=index)
    answer(learner, 60)
    labels, confidence = learner.labels(), learner.confidence()
    assert compute_accuracy(labels, TRUTH) >= 0.98
    assert ((confidence >= 0) & (confidence <= 1)).all()
    assert set(labels) == {found.id for found in learner.classes()}
    new, new_truth = blobs(20, seed=1)
    assert (learner.predict(new) == labels[new_truth]).all()


def test_open_questions_differ_and_are_answered_in_any_order(strategy):
    learner, rng = Learner(FEATURES, strategy=strategy), np.random.default_rng(0)
    waiting, pairs = [], set()
    for step in range(80):
        while len(waiting) < 5 and (question := learner.ask()) is not None:
            assert question.query != question.sample
            assert question.pair not in pairs
            pairs.add(question.pair)
            waiting.append(question)
        assert len(waiting) == 5 or step > 40
        if waiting:
            question = waiting.pop(rng.integers(len(waiting)))
            learner.tell(question, TRUTH[question.query] == TRUTH[question.sample])
    assert compute_accuracy(learner.labels(), TRUTH) >= 0.98


def test_a_reserved_question_is_not_asked_and_one_given_up_still_counts(strategy):
    question = Learner(FEATURES, strategy=strategy).ask()
    learner = Learner(FEATURES, strategy=strategy)
    learner.reserve(Question(question.query, question.sample))
    assert learner.ask().pair != question.pair
    learner.give_up(question)
    learner.tell(question, True)
    assert learner.labels()[question.query] == learner.labels()[question.sample]
    assert learner.confirmed()[question.query]


def test_not_sure_confirms_nothing_and_runs_out(strategy):
    learner, pairs = Learner(FEATURES[:12], strategy=strategy), set()
    while (question := learner.ask()) is not None:
        assert question.pair not in pairs
        pairs.add(question.pair)
        learner.tell(question, None)
    assert 0 < len(pairs) <= 2 * 12
    assert not learner.confirmed().any()


def test_an_unclear_image_does_not_block_the_others(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    unclear, shown = learner.ask(), 0
    learner.give_up(unclear)
    for _ in range(80):
        if (question := learner.ask()) is None:
            break
        shown += (is_unclear := unclear.sample in question.pair)
        learner.tell(question, None if is_unclear else len(set(TRUTH[list(question.pair)])) == 1)
    assert shown <= 4
    others = np.arange(len(TRUTH)) != unclear.sample
    assert compute_accuracy(learner.labels()[others], TRUTH[others]) >= 0.95


def test_a_withdrawn_answer_leaves_nothing_behind(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    answer(learner, 40)
    before, labels = confirmed_classes(learner), learner.labels()
    loose = np.flatnonzero(~learner.confirmed())
    query, sample = loose[0], loose[TRUTH[loose] != TRUTH[loose[0]]][0]
    key = learner.tell(Question(query, sample), True)
    assert learner.labels()[query] == learner.labels()[sample]
    learner.withdraw(key)
    assert confirmed_classes(learner) == before
    assert (learner.labels() == labels).all()
    assert (rebuild(learner, strategy).labels() == labels).all()


def test_a_rebuild_from_the_log_keeps_classes_and_ids_and_goes_on(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    asked = answer(learner, 30)
    classes = confirmed_classes(learner)
    rebuilt = rebuild(learner, strategy)
    assert confirmed_classes(rebuilt) == classes
    assert {q.pair for q in answer(rebuilt, 30)}.isdisjoint(q.pair for q in asked)
    assert compute_accuracy(rebuilt.labels(), TRUTH) >= 0.98


def test_takes_over_the_log_of_another_strategy(strategy):
    first = Learner(FEATURES, strategy="bvsb" if strategy == "voi" else "voi")
    answer(first, 25)
    classes = confirmed_classes(first)
    second = Learner(FEATURES, strategy=strategy, log=first.log)
    assert confirmed_classes(second) == classes
    answer(second, 50)
    assert compute_accuracy(second.labels(), TRUTH) >= 0.98


def test_added_rows_are_labelled_and_their_new_class_is_found(strategy):
    order = np.argsort(TRUTH == 3, kind="stable")
    features, truth = FEATURES[order], TRUTH[order]
    learner = Learner(features[:30], strategy=strategy)
    answer(learner, 20, truth)
    late = learner.ask()
    learner.add(features[30:])
    learner.tell(late, truth[late.query] == truth[late.sample])
    assert (learner.labels() >= 0).all()
    answer(learner, 300, truth)
    assert compute_accuracy(learner.labels(), truth) >= 0.98


def test_removed_rows_are_never_shown_and_can_come_back(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    answer(learner, 20)
    gone = {*range(40), *(found.founder for found in learner.classes())}
    learner.remove(gone)
    asked = answer(learner, 50)
    assert asked
    assert gone.isdisjoint(rows_in(asked))
    assert set(np.flatnonzero(learner.labels() < 0)) == gone
    learner.restore(gone)
    assert (learner.labels() >= 0).all()


def test_with_every_row_removed_nothing_is_asked(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    answer(learner, 10)
    learner.remove(range(len(FEATURES)))
    assert learner.ask() is None
    assert (learner.labels() == -1).all()


def test_exact_labels_name_classes_and_are_not_asked_about(strategy):
    log = {row: Label(row, f"class {TRUTH[row]}") for row in range(8)}
    learner = Learner(FEATURES, strategy=strategy, log=log)
    names = {found.id: found.name for found in learner.classes()}
    assert [names[i] for i in learner.labels()] == [f"class {true}" for true in TRUTH]
    assert all(max(question.pair) >= 8 for question in answer(learner, 15))


def test_without_new_classes_only_the_labelled_ones_exist(strategy):
    learner = Learner(FEATURES[:40], strategy=strategy, new_classes=False)
    assert learner.ask() is None
    assert (learner.labels() == -1).all()
    for row in range(3):
        learner.record(row, Label(row, f"class {row}"))
    assert answer(learner, 60)
    assert sorted(found.name for found in learner.classes()) == ["class 0", "class 1", "class 2"]
    known = TRUTH[:40] < 3
    assert compute_accuracy(learner.labels()[known], TRUTH[:40][known]) == 1


def test_a_split_and_a_merge_by_an_admin_hold(strategy):
    learner = Learner(FEATURES, strategy=strategy)
    answer(learner, 40)
    for i, entry in enumerate(edits.split(learner, [100, 104])):
        learner.record(("split", i), entry)
    labels = learner.labels()
    assert labels[100] == labels[104]
    assert set(confirmed_classes(learner)[labels[100]]) == {100, 104}
    for i, entry in enumerate(edits.merge(learner, labels[1], labels[2])):
        learner.record(("merge", i), entry)
    assert learner.labels()[1] == learner.labels()[2]


def test_the_same_seed_and_answers_give_the_same_questions(strategy):
    first, second = (Learner(FEATURES, 7, strategy) for _ in range(2))
    for _ in range(30):
        assert answer(first, 1) == answer(second, 1)
        # Looking changes nothing.
        second.labels(), second.should_stop, second.lookalikes()


@pytest.mark.parametrize(
    ("features", "truth"),
    [
        ([[1.0, 2.0]], [0]),
        ([[0, 1], [1, 0]], [0, 0]),
        ([[0, 1], [1, 0]], [0, 1]),
        (np.zeros((6, 3)), [0, 0, 0, 0, 0, 0]),
        (np.ones((6, 3)), [0, 1, 0, 1, 0, 1]),
        ([[0], [0.1], [5], [5.1], [9], [9.1]], [0, 0, 1, 1, 2, 2]),
        (np.eye(5, 300) * 1e30, [0, 1, 2, 3, 4]),
        (FEATURES[:16], TRUTH[:16]),
    ],
    ids=["one", "two alike", "two apart", "zeros", "copies", "one column", "all apart", "blobs"],
)
def test_small_and_degenerate_pools_end_with_none_and_the_truth(strategy, features, truth):
    learner, truth = Learner(features, strategy=strategy), np.array(truth)
    asked = answer(learner, 1000, truth)
    assert len(asked) == len({question.pair for question in asked}) < 1000
    assert learner.ask() is None
    assert learner.should_stop
    assert compute_accuracy(learner.labels(), truth) == 1
    assert np.isfinite(learner.confidence()).all()


def test_with_nothing_left_the_advice_is_to_stop_however_cheap_an_answer_is():
    learner = Learner(FEATURES[:16], answer_cost=0)
    answer(learner, 1000)
    assert (learner.should_stop, learner.advice.reason) == (True, "nothing is left to ask")


ROWS = st.integers(0, 11)
STEPS = st.tuples(
    st.sampled_from(["ask", "ask", "tell", "tell", "answer", "label", "withdraw", "remove"]),
    ROWS,
    ROWS,
    st.sampled_from([True, False, None]),
)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_any_sequence_of_events_leaves_a_sound_state(strategy, steps):
    learner, waiting, gone = Learner(FEATURES[:12], strategy=strategy), [], set()
    for key, (step, row, other, same) in enumerate(steps):
        if step == "ask" and (question := learner.ask()) is not None:
            assert gone.isdisjoint(rows_in([question]))
            answers = [entry for entry in learner.log.values() if isinstance(entry, Answer)]
            assert all(question.pair != {a.query, a.sample} for a in answers)
            waiting.append(question)
        elif step == "tell" and waiting:
            learner.tell(waiting.pop(row % len(waiting)), same, key)
        elif step == "answer" and row != other:
            learner.record(key, Answer(row, other, same))
        elif step == "label":
            learner.record(key, Label(row, str(other % 3)))
        elif step == "withdraw":
            learner.withdraw(row)
        elif step == "remove":
            learner.remove([row])
            gone.add(row)
        labels = learner.labels()
        assert set(labels) <= {-1, *(found.id for found in learner.classes())}
        for class_id, members in confirmed_classes(learner).items():
            assert set(labels[list(members)]) == {class_id}
