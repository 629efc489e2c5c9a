"""What each of the papers' strategies chooses, and their options."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from bfal_core import Answer, Label, Learner, StrategyOptions
from bfal_core.baselines.gbs import compute_split_balance
from bfal_core.baselines.paper import compute_expected_answers
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import compute_accuracy, iter_answered_questions, iter_learning_curve


def make_blobs(classes, count, spread=0.1):
    truth = np.arange(count) % classes
    noise = np.random.default_rng(0).normal(size=(count, classes))
    return np.eye(classes)[truth] + spread * noise, truth


def make_labels(rows, truth):
    return {int(row): Label(int(row), str(truth[row])) for row in rows}


def get_first_queries(features, log, strategy, count=10, **options):
    learner = Learner(features, strategy=strategy, log=log, options=StrategyOptions(**options))
    return [learner.ask().query for _ in range(count)]


OVERLAPPING, OVERLAPPING_TRUTH = make_blobs(4, 400, spread=0.4)
SOME_LABELS = make_labels(range(20), OVERLAPPING_TRUTH)


@pytest.mark.parametrize(
    "strategy", ["bvsb", "entropy", "simple-margin", "maxmin-margin", "ratio-margin", "gbs"]
)
def test_asks_about_the_image_between_two_classes(strategy):
    features, truth = make_blobs(3, 60, spread=0.02)
    features[59] = [0.5, 0.5, 0]
    assert get_first_queries(features, make_labels(range(9), truth), strategy, 1) == [59]


def test_entropy_prefers_many_probable_classes_and_bvsb_a_tie_of_two():
    features, truth = make_blobs(6, 60, spread=0.001)
    features[58], features[59] = [0.5, 0.5, 0, 0, 0, 0], [0.18, 0.16, 0.16, 0.16, 0.16, 0.5 / 10]
    log = make_labels(range(6), truth)
    assert get_first_queries(features, log, "bvsb", 1) == [58]
    assert get_first_queries(features, log, "entropy", 1) == [59]


@pytest.mark.parametrize(("misses", "expected"), [(5, 5), (2, 2), (None, 7)])
def test_samples_come_likeliest_first_until_misses_open_a_class(misses, expected):
    features = np.vstack([np.eye(8)[:7], [0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 2]])
    log, options = make_labels(range(7), range(7)), StrategyOptions(misses=misses)
    learner = Learner(features, strategy="paper", log=log, options=options)
    asked = list(iter_answered_questions(learner, YesNoAnnotator(np.arange(8))))
    assert [question.sample for question in asked] == list(range(expected))
    assert len(learner.classes()) == 8


def test_overlapping_classes_are_asked_about_once_and_merge_on_yes():
    features, _ = make_blobs(3, 30)
    log = dict(enumerate(Answer(a, b, True) for a, b in [(3, 0), (9, 6), (4, 1), (5, 2)]))
    for same, classes in [(True, 3), (False, 4)]:
        learner = Learner(features, strategy="paper", log=log)
        assert len(learner.lookalikes()) == 1
        question = learner.ask()
        assert (question.kind, question.pair) == ("classes", {0, 6})
        learner.tell(question, same)
        assert len(learner.classes()) == classes
        assert learner.ask().kind == "image"


def test_expected_answers_is_an_expectation():
    probabilities = np.array([[0.1, 0.6, 0.3]], np.float32)
    assert compute_expected_answers(probabilities, new_probability=0, misses=5) == pytest.approx(
        1.5
    )
    assert compute_expected_answers(probabilities, new_probability=0, misses=2) == pytest.approx(
        1.4
    )
    assert compute_expected_answers(probabilities, new_probability=0.5, misses=2) == pytest.approx(
        1.7
    )


def test_paper_stops_where_no_query_is_worth_its_answers():
    def make_learner(answer_cost):
        return Learner(OVERLAPPING, 0, "paper", log=SOME_LABELS, answer_cost=answer_cost)

    assert not make_learner(0.01).should_stop
    assert make_learner(1000).should_stop
    assert make_learner(1000).ask().value < -1000


@pytest.mark.parametrize(("costly", "rows"), [("01", range(60, 80)), ("23", range(80, 100))])
def test_the_risk_matrix_draws_questions_to_the_costly_confusion(costly, rows):
    features, truth = make_blobs(4, 100, spread=0.02)
    features[60:80], features[80:] = [0.55, 0.45, 0, 0], [0, 0, 0.55, 0.45]
    costs = {costly[0]: {costly[1]: 50}, costly[1]: {costly[0]: 50}}
    learner = Learner(features, 0, "paper", log=make_labels(range(8), truth), costs=costs)
    assert learner.ask().query in rows


def test_a_class_that_is_costly_to_miss_is_predicted_more_often():
    def count_predicted(costs):
        labels = Learner(OVERLAPPING, 0, "paper", log=SOME_LABELS, costs=costs).labels()
        return np.sum(labels == labels[0])

    assert count_predicted({"0": dict.fromkeys("123", 50)}) > count_predicted({})


def test_a_hypothesis_that_contradicts_a_label_keeps_some_weight():
    predictions = np.array([[1, 1, 1], [-1, -1, 1]], np.float32)
    assert compute_split_balance(predictions, np.array([1], np.float32)) == pytest.approx([0.1, 0])


@pytest.mark.parametrize("kernel", ["rbf", "linear", "polynomial"])
def test_every_kernel_learns(kernel):
    features, truth = make_blobs(4, 100)
    learner = Learner(features, strategy="paper", options=StrategyOptions(kernel))
    assert next(iter_learning_curve(learner, YesNoAnnotator(truth), [60])).accuracy == 1


@pytest.mark.parametrize("strategy", ["paper", "voi"])
def test_a_precomputed_kernel_learns_and_predicts(strategy):
    features, truth = make_blobs(4, 120)
    kernel = 7 * rbf_kernel(features, features[:100], gamma=1)
    learner = Learner(kernel[:100], strategy=strategy, options=StrategyOptions("precomputed"))
    assert next(iter_learning_curve(learner, YesNoAnnotator(truth[:100]), [60])).accuracy == 1
    assert compute_accuracy(learner.predict(kernel[100:]), truth[100:]) == 1


def test_switch_after_switches_to_uncertainty_sampling():
    def get_queries(strategy, **options):
        return get_first_queries(OVERLAPPING, SOME_LABELS, strategy, **options)

    assert get_queries("maxmin-margin", switch_after=21) == get_queries("maxmin-margin")
    assert get_queries("maxmin-margin", switch_after=20) == get_queries("simple-margin")
    assert get_queries("maxmin-margin") != get_queries("simple-margin")
    assert get_queries("paper", switch_after=20) == get_queries("bvsb")


def test_random_share_mixes_in_random_queries():
    def count_overlap(fraction):
        best = get_first_queries(OVERLAPPING, SOME_LABELS, "bvsb", 40)
        mixed = get_first_queries(OVERLAPPING, SOME_LABELS, "bvsb", 40, random_share=fraction)
        return len(set(best) & set(mixed))

    assert count_overlap(1) < 12 < count_overlap(0.5) < 32 < count_overlap(0)


def test_subsample_scores_only_a_few_rows():
    ranking = get_first_queries(OVERLAPPING, SOME_LABELS, "bvsb", 380)
    ranks = [
        ranking.index(row)
        for row in get_first_queries(OVERLAPPING, SOME_LABELS, "bvsb", subsample=10)
    ]
    assert ranks == sorted(ranks)
    assert ranks[-1] > 190


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "gauss"}, "kernel must be one of rbf"),
        ({"subsample": 0}, "subsample must be 1 or more"),
        ({"switch_after": 1.5}, "switch_after must be an integer"),
        ({"random_share": 2}, "random_share must be from 0 to 1"),
        ({"kernel": "precomputed"}, "must be square"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Learner(OVERLAPPING, strategy="paper", options=StrategyOptions(**options))


@pytest.mark.parametrize(
    ("matrix", "message"), [([[1, 0], [1, 1]], "symmetric"), ([[0, 1], [1, 0]], "diagonal")]
)
def test_a_matrix_that_is_no_kernel_is_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        Learner(matrix, strategy="paper", options=StrategyOptions("precomputed"))


def test_voi_refuses_options_that_it_would_ignore():
    with pytest.raises(ValueError, match="not of voi"):
        Learner(OVERLAPPING, options=StrategyOptions(subsample=10))
