"""Names, merges and undos in the sequences that people really go through."""

import numpy as np
import pytest

from bfal_core import Answer, Label, Learner, Name, Question, edits, log
from ml_backend.simulation.run import compute_accuracy
from tests.pools import answer_questions, make_blobs, make_yes_answers, record_entries

FEATURES, TRUTH = make_blobs(200, 4, 0.3)


@pytest.fixture
def learner():
    learner = Learner(FEATURES)
    answer_questions(learner, TRUTH, 20)
    return learner


def get_named_rows(learner, name):
    return {row for row, row_name in enumerate(learner.names()) if row_name == name}


def get_true_rows(true_class):
    return set(np.flatnonzero(true_class == TRUTH))


def test_classes_that_are_named_while_the_pool_grows_keep_their_names():
    features, truth = make_blobs(1300, 20, 0.8)
    learner = Learner(features[:300])
    for class_ in learner.classes():
        record_entries(learner, edits.rename(learner, class_.id, f"name {class_.id}"))
    names = {class_.id: class_.name for class_ in learner.classes()}
    for size in (600, 1200, 1300):
        learner.add(features[len(learner) : size])
        assert names.items() <= {class_.id: class_.name for class_ in learner.classes()}.items()
    assert compute_accuracy(learner.labels(), truth) > 0.8


def test_a_pool_that_arrives_in_batches_starts_as_accurately():
    features, truth = make_blobs(400, 40, 0.5)
    learner = Learner(features[:20])
    for start in range(20, 400, 20):
        learner.add(features[start : start + 20])
    assert (
        compute_accuracy(learner.labels(), truth)
        >= compute_accuracy(Learner(features).labels(), truth) - 0.02
    )
    assert compute_accuracy(learner.labels(), truth) >= 0.85


@pytest.mark.parametrize("unsure", [4, 54])
def test_questions_continue_after_initial_unsure_answers(unsure):
    features, truth = make_blobs(300, 6, 1.0)
    learner = Learner(features)
    record_entries(learner, edits.rename(learner, learner.classes()[0].id, "first"))
    for _ in range(unsure):
        learner.tell(learner.ask(), None)
    assert len(answer_questions(Learner(features, log=learner.log), truth, 30)) == 30


def test_the_larger_of_two_joined_classes_keeps_its_name_until_they_split(learner):
    first = learner.labels()[0]
    unconfirmed = [int(r) for r in sorted(get_true_rows(0)) if not learner.confirmed()[r]][-2:]
    record_entries(
        learner,
        [
            *make_yes_answers(unconfirmed),
            Name(unconfirmed[0], "misc"),
            Name(learner.founders()[first], "cat"),
        ],
    )
    key = learner.tell(Question(learner.founders()[first], unconfirmed[0]), True)
    assert get_named_rows(learner, "cat") == get_true_rows(0)
    assert [joined.other_name for joined in learner.joins()] == ["misc"]
    learner.tell(Question(1, 5), True)
    learner.withdraw(key)
    assert get_named_rows(learner, "misc") >= set(unconfirmed)


def test_a_name_means_the_class_that_has_it_now(learner):
    record_entries(learner, [Label(0, "cat"), Label(4, "cat")])
    record_entries(learner, edits.rename(learner, learner.labels()[0], "dog"))
    record_entries(learner, [Label(1, "cat"), Label(8, "dog")])
    answer_questions(learner, TRUTH, 10)
    assert (get_named_rows(learner, "dog"), get_named_rows(learner, "cat")) == (
        get_true_rows(0),
        get_true_rows(1),
    )


def test_spellings_of_a_name_are_one_class(learner):
    record_entries(learner, [Name(0, "cup"), Label(4, "Cup", "picker")])
    assert set(learner.names()) - {None} == {"cup"}
    assert learner.labels()[4] == learner.labels()[0]


@pytest.mark.parametrize("first_entry", [Label(0, "cat", "choice"), Name(0, "cat")])
def test_an_imported_choice_follows_its_renamed_class(learner, first_entry):
    record_entries(learner, [first_entry])
    record_entries(learner, edits.rename(learner, learner.labels()[0], "feline"))
    record_entries(learner, [Label(4, "cat", "choice")])
    assert set(learner.names()) - {None} == {"feline"}
    assert learner.labels()[4] == learner.labels()[0]


def test_a_second_name_for_an_image_replaces_the_first(learner):
    keys = record_entries(
        learner, [Label(0, "cat"), Label(1, "dog"), Label(5, "cat"), Label(5, "dog")]
    )
    assert learner.names()[5] == "dog"
    learner.withdraw(keys[-1])
    assert learner.names()[5] == "cat"


def test_no_run_of_answers_overrides_a_decision(learner):
    [key] = record_entries(learner, edits.move(learner, [0], target := learner.labels()[1]))
    record_entries(learner, [Answer(0, row, False) for row in learner.classes()[0].members if row])
    record_entries(learner, [Answer(0, learner.founders()[target], False)] * 3)
    assert (learner.labels()[0], learner.confirmed()[0]) == (target, True)
    assert learner.disputes()[key] >= 3


def test_dependents_lists_the_decisions_that_need_an_entry(learner):
    [split] = record_entries(learner, edits.split(learner, [100, 104]))
    [other] = record_entries(learner, edits.rename(learner, learner.labels()[1], "dog"))
    [name] = record_entries(learner, edits.rename(learner, learner.labels()[100], "kitten"))
    assert (edits.dependents(learner, split), edits.dependents(learner, other)) == ([name], [])


def test_rows_of_zeros_do_not_lower_the_accuracy_of_other_rows():
    features, truth = make_blobs(1000, 10, 0.9)
    features += 3
    damaged = np.where(np.arange(1000)[:, None] < 20, 0, features)
    intact, with_zeros = Learner(features), Learner(damaged)
    answer_questions(intact, truth, 100)
    answer_questions(with_zeros, truth, 100)
    assert (
        compute_accuracy(with_zeros.labels(), truth)
        >= compute_accuracy(intact.labels(), truth) - 0.035
    )


def test_hundreds_of_tiny_classes_are_found_at_once_or_steadily():
    features, truth = make_blobs(750, 300, 0.45, dimensions=64)
    assert compute_accuracy(Learner(features).labels(), truth) >= 0.98
    features, truth = make_blobs(750, 300, 0.75, dimensions=64)
    before = compute_accuracy((learner := Learner(features)).labels(), truth)
    answer_questions(learner, truth, 200)
    assert compute_accuracy(learner.labels(), truth) >= before + 0.1
    assert not learner.should_stop


def test_a_log_survives_a_json_round_trip(learner):
    record_entries(learner, [Label(0, 7), *edits.merge(learner, *learner.labels()[1:3])])
    learner.remove([9])
    restored = Learner(FEATURES, log=log.loads(log.dumps(learner.log)))
    assert (restored.classes(), restored.names()[0]) == (learner.classes(), "7")
    assert restored.confidence() == pytest.approx(learner.confidence(), abs=1e-4)
    with pytest.raises(ValueError, match="format 99"):
        log.loads('{"format": 99}')


def test_a_name_stays_with_an_image_that_only_a_no_keeps_in_the_class():
    labels = {row: Label(row, "dog") for row in range(0, 20, 4)} | {20: Label(20, "cat")}
    learner = Learner(FEATURES[:40], log=labels, new_classes=False)
    record_entries(learner, [Answer(24, 0, False), Answer(20, 4, True)])
    assert learner.names()[24] == "cat"
