"""What the default strategy promises beyond the contract of all strategies."""

import numpy as np
import pytest

from bfal_core import Answer, Hyperparameters, Label, Learner
from bfal_core.log import Open
from ml_backend.simulation.run import (
    compute_accuracy,
    compute_class_accuracies,
    compute_correct_mask,
)
from tests.pools import answer_questions, make_blobs, make_yes_answers, record_entries


def test_obvious_classes_cost_no_answer():
    features, truth = make_blobs(900, 30, 0.3)
    assert compute_accuracy(Learner(features).labels(), truth) >= 0.95


@pytest.mark.parametrize(("shared", "answers"), [(5, 60), (0, 100)], ids=["alike", "unlike"])
def test_a_class_with_two_looks_is_merged(shared, answers):
    features, looks = make_blobs(600, 10, 0.3)
    learner = Learner(features + shared * np.eye(16)[looks // 2])
    answer_questions(learner, looks // 2, answers)
    assert compute_accuracy(learner.labels(), looks // 2) >= 0.99


def test_two_large_pieces_among_many_small_classes_are_asked_about():
    features, truth = make_blobs(720, 72, 0.6)
    truth[truth < 12] = 0
    features[truth == 0] = 0.7 * make_blobs(120, 2, 0.3, seed=1)[0] + 5 * np.eye(16)[0]
    learner = Learner(features)
    answer_questions(learner, truth, 160)
    assert len(set(learner.labels()[truth == 0])) == 1


def test_bursts_of_near_copies_are_not_taken_for_classes():
    features, truth = make_blobs(200, 4, 0.7)
    rows = np.arange(2400) % 200
    learner = Learner(np.random.default_rng(0).normal(features[rows], 0.03))
    answer_questions(learner, truth[rows], 40)
    assert compute_accuracy(learner.labels(), truth[rows]) >= 0.95


def test_rare_classes_are_found():
    features, truth = make_blobs(3000, 10, 0.4)
    kept = np.arange(3000) < np.where(truth < 3, 3000, 40)  # 300 rows each, or 4
    learner = Learner(features[kept])
    answer_questions(learner, truth[kept], 100)
    assert compute_class_accuracies(learner.labels(), truth[kept]).mean() >= 0.95


def test_needs_fewer_answers_than_random_queries():
    features, truth = make_blobs(600, 12, 1.0)
    ours, random = Learner(features), Learner(features, strategy="random")
    answer_questions(ours, truth, 100), answer_questions(random, truth, 200)
    assert compute_accuracy(ours.labels(), truth) > compute_accuracy(random.labels(), truth)


def test_a_wrong_merge_is_checked_with_another_pair_and_undone():
    features, truth = make_blobs(400, 4, 0.4)
    learner = Learner(features)
    for true in range(4):
        record_entries(learner, make_yes_answers(np.flatnonzero(truth == true)[:4]))
    learner.record("wrong", Answer(1, 0, True))
    assert learner.labels()[0] == learner.labels()[1]
    assert "recheck" in [question.kind for question in answer_questions(learner, truth, 25)]
    assert compute_accuracy(learner.labels(), truth) >= 0.99


def test_a_wrong_no_does_not_keep_a_class_split():
    features, truth = make_blobs(400, 4, 0.4)
    learner, rows = Learner(features), np.flatnonzero(truth == 0)
    record_entries(
        learner,
        [*make_yes_answers(rows[:3]), *make_yes_answers(rows[3:6]), Answer(4 * 3, 0, False)],
    )
    answer_questions(learner, truth, 25)
    assert compute_accuracy(learner.labels(), truth) >= 0.99


def test_yeses_between_two_halves_outweigh_wrong_noes():
    features, truth = make_blobs(600, 3, 0.5)
    rows = np.flatnonzero(truth == 0)
    rows = rows[np.argsort(features[rows, 0])].tolist()
    halves, noes = (rows[:4], rows[:-5:-1]), [Answer(rows[i], rows[~i], False) for i in range(3)]
    learner = Learner(
        features,
        log=dict(enumerate([*make_yes_answers(halves[0]), *make_yes_answers(halves[1]), *noes])),
    )

    def get_probability():
        ids = set(learner.labels()[[rows[0], rows[-1]]])
        return sum(probability for *pair, probability in learner.lookalikes() if set(pair) == ids)

    assert get_probability() < 0.01
    record_entries(
        learner, [Answer(row, halves[i % 2][1], True) for i, row in enumerate(rows[80:120])]
    )
    assert get_probability() > 0.9


def test_no_class_is_closed_unasked_until_answers_have_merged_one():
    features, truth = make_blobs(
        140, 20, 0.15
    )  # so small that each class has others for neighbours
    learner = Learner(features)
    assert compute_accuracy(learner.labels(), truth) == 1
    record_entries(learner, [Answer(row, row + 22, False) for row in range(100, 112)])
    assert compute_accuracy(learner.labels(), truth) == 1


def test_a_founder_stays_when_it_is_the_query_of_a_yes():
    learner = Learner(make_blobs(200, 4, 0.4)[0])
    founder, newcomer = learner.classes()[0].founder, min({*range(9)} - {*learner.provisional()})
    learner.record("yes", Answer(founder, newcomer, True))
    assert learner.classes()[0].members == (founder, newcomer)


@pytest.mark.parametrize("error_rate", [0.02, 0.1])
def test_wrong_answers_heal(error_rate):
    features, truth = make_blobs(800, 8, 0.7)
    learner = Learner(features)
    answer_questions(learner, truth, 400, error_rate, in_flight=4)
    assert compute_accuracy(learner.labels(), truth) >= 0.96
    assert len(learner.classes()) <= 10


@pytest.mark.parametrize("seed", range(4))
def test_labels_bear_out_every_true_answer(seed):
    features, truth = make_blobs(300, 10, 1.3, seed)
    learner, asked = Learner(features, seed), []
    for _ in range(6):
        asked += answer_questions(learner, truth, 10, in_flight=8)
        labels = learner.labels()
        for q in asked:
            assert (labels[q.query] == labels[q.sample]) == (truth[q.query] == truth[q.sample])


def test_only_a_recheck_asks_about_rows_that_are_tied_already():
    features, truth = make_blobs(300, 6, 0.8)
    learner = Learner(features)
    for _ in range(150):
        question = learner.ask()
        is_tied = any(question.pair <= set(item.members) for item in learner.classes())
        assert not is_tied or question.kind == "recheck"
        learner.tell(question, truth[question.query] == truth[question.sample])


def test_costs_steer_the_questions():
    features, truth = make_blobs(900, 6, 1.3)
    log = {row: Label(row, str(truth[row])) for row in range(18)}

    def about_class_0(costs):
        learner = Learner(features, log=log, costs=costs, new_classes=False)
        questions = answer_questions(learner, truth, 100)
        return sum(truth[question.query] == 0 for question in questions if not question.is_probe)

    assert about_class_0({"0": dict.fromkeys("12345", 30)}) > 1.5 * about_class_0({})


def test_confidence_is_calibrated():
    features, truth = make_blobs(1000, 8, 1.2)
    learner = Learner(features)
    answer_questions(learner, truth, 200)
    confidence, right = learner.confidence(), compute_correct_mask(learner.labels(), truth)
    gaps = np.bincount(
        np.minimum(confidence * 10, 9).astype(int), confidence - right
    )  # in ten bands
    assert np.abs(gaps).sum() / len(truth) < 0.08


def test_advises_to_stop_only_once_little_is_left_to_gain():
    features, truth = make_blobs(1000, 8, 1.2)
    learner = Learner(features)
    assert not learner.should_stop
    for _ in range(14):
        answer_questions(learner, truth, 50)
        if learner.should_stop:
            break
    assert learner.should_stop
    assert compute_accuracy(learner.labels(), truth) >= 0.94
    assert learner.ask() is not None


@pytest.mark.parametrize("index", ["exact", "annoy"])
def test_a_pool_larger_than_its_inducing_points_is_learned_grown_and_resumed(monkeypatch, index):
    options = {"index": index, "hyperparameters": Hyperparameters(max_inducing_points=300)}
    monkeypatch.setattr("bfal_core.model.model.MAX_INDEXED_ROWS", 1000)
    monkeypatch.setattr("bfal_core.features.MAX_FIT_ROWS", 1000)
    features, truth = make_blobs(4000, 20, 0.6)
    learner = Learner(features[:3000], **options)
    answer_questions(learner, truth, 100)
    learner.add(features[3000:])
    assert max(question.query for question in answer_questions(learner, truth, 100)) >= 3000
    assert compute_accuracy(learner.labels(), truth) >= 0.97
    assert (learner.predict(features) == learner.labels()).mean() >= 0.98
    resumed = Learner(features, log=learner.log, **options)
    assert (resumed.labels() == learner.labels()).mean() >= 0.999


def test_probable_duplicates_of_one_row_are_asked_about_but_label_no_row():
    features, truth = make_blobs(500, 25, 1.7)
    hyperparameters = Hyperparameters(min_class_odds=3)
    learner = Learner(features, hyperparameters=hyperparameters)
    answer_questions(learner, truth, 100)
    fragment_ids = learner.fragments()
    labels = learner.labels()
    assert fragment_ids
    assert not np.isin(labels, fragment_ids).any()
    assert not np.isin(learner.predict(features), fragment_ids).any()
    assert not np.isin(learner.alternatives(range(500)), fragment_ids).any()
    assert {pair[0] for pair in learner.lookalikes(200)}.isdisjoint(fragment_ids)
    assert all(not class_.members for class_ in learner.classes() if class_.id in fragment_ids)
    assert all(labels[a.query] != labels[a.sample] for a in learner.answers if not a.same)
    resumed = Learner(features, log=learner.log, hyperparameters=hyperparameters)
    assert resumed.fragments() == fragment_ids


def test_an_outlier_is_never_a_fragment():
    features, _ = make_blobs(600, 5, 0.5, dimensions=200)
    features[:, 130:] = 0
    features[0] = 0.1 * features[0] + 3 * np.eye(200)[199]  # outside the principal components
    learner = Learner(features, hyperparameters=Hyperparameters(min_class_odds=1e9))
    learner.propose([0, 3])
    samples = [row for row in learner.founders().values() if row not in (0, 3)]
    record_entries(learner, [Answer(0, samples[0], False), Answer(3, samples[0], False)])
    fragment_rows = {learner.founders()[class_id] for class_id in learner.fragments()}
    assert 3 in fragment_rows and 0 not in fragment_rows


@pytest.mark.parametrize("row_count", [300, 900])
def test_a_duplicate_that_has_collected_false_noes_is_merged(row_count):
    features, truth = make_blobs(row_count, 3, 0.3)
    learner = Learner(features)
    sample = next(row for row in learner.founders().values() if truth[row] == 0)
    founder, *rows = [row for row in range(0, row_count, 3) if row != sample]
    learner.apply({row: Answer(row, sample, True) for row in rows[4:]})
    learner.record("refusal", Answer(founder, sample, False))
    for row in rows[:4]:
        learner.record(("no", row), Answer(row, sample, False))
        learner.record(("yes", row), Answer(row, founder, True))
    assert learner.labels()[founder] != learner.labels()[sample]
    answer_questions(learner, truth, 20)
    assert learner.labels()[founder] == learner.labels()[sample]


def test_false_noes_do_not_split_a_class_that_one_answer_has_joined():
    features, truth = make_blobs(300, 3, 0.3)
    sample, joined_sample, *rows = np.flatnonzero(truth == 0).tolist()
    log = [
        Open(1, sample),
        Open(2, joined_sample),
        *(Answer(row, joined_sample, True) for row in rows[:30]),
        Answer(joined_sample, sample, True),
        *(Answer(row, sample, True) for row in rows[30:60]),
    ]
    learner = Learner(features, log=dict(enumerate(log)))
    answer_questions(learner, truth, 20)
    for row in [row for row in rows if not learner.confirmed()[row]][:6]:
        learner.record(("false no", row), Answer(row, sample, False))
        for _ in range(4):
            answer_questions(learner, truth, 1)
            assert learner.labels()[sample] == learner.labels()[joined_sample]
    answer_questions(learner, truth, 20)
    assert compute_accuracy(learner.labels(), truth) == 1
