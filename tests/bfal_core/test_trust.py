"""What the learner says of itself, of people and of labels."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline

from bfal_core import Label, Learner, SetAside, log
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import compute_accuracy
from tests.pools import answer_questions, make_blobs

FEATURES, TRUTH = make_blobs(600, 8, 1.2)


def test_confidence_does_not_overstate_and_the_estimate_holds_the_truth():
    learner = Learner(FEATURES)
    for answers in (0, 25, 75, 100):
        answer_questions(learner, TRUTH, answers)
        right, (low, high) = compute_accuracy(learner.labels(), TRUTH), learner.estimate()
        assert learner.confidence().mean() < right + 0.05
        assert low <= right <= high
    assert high - low < 0.2


def test_the_estimate_allows_for_wrong_answers_when_every_row_is_confirmed():
    features, truth = make_blobs(60, 3, 0.4)
    learner = Learner(features)
    answer_questions(learner, truth, 100)
    low, high = learner.estimate()
    assert learner.confirmed().all()
    assert 0.9 < low < 59 / 60 < high == 1


def test_poor_annotators_are_found_out_and_can_be_set_aside():
    learner, good, sloppy = (
        Learner(FEATURES),
        YesNoAnnotator(TRUTH, 0.01),
        YesNoAnnotator(TRUTH, 0.3, seed=1),
    )
    for _ in range(100):
        for by, same in {
            "good": good.is_same_class,
            "sloppy": sloppy.is_same_class,
            "no": lambda *_: False,
        }.items():
            question = learner.ask()
            learner.tell(question, same(question.query, question.sample), by=by)
    rated, rates = learner.annotators(), learner.reliabilities()
    assert rated["good"] > 0.93 > max(rated["sloppy"], rated["no"])
    assert rates["no"].false_no.low > 0.7 > 0.2 > rates["no"].false_yes.mean
    assert (rates["good"].weight, rates["no"].weight) == (1, 0)
    before = learner.labels()
    learner.record("aside", SetAside("good"))
    assert learner.confirmed().sum() < 20
    assert len(learner.classes()) <= len(Learner(FEATURES).classes()) + 3
    learner.withdraw("aside")
    assert (learner.labels() == before).all()


def test_a_pair_is_asked_again_until_somebody_who_counts_has_had_it():
    learner = Learner(FEATURES)
    learner.apply({by: SetAside(by) for by in ("ann", "bob")})
    question = learner.ask()
    for by, is_open in (("ann", True), ("bob", True), ("ann", False)):
        learner.tell(question, False, by=by)
        assert learner.worth_asking(question) == is_open


def answer_pages(learner, count, sheet_errors=0.0):
    """Returns the pages."""
    pages, careless = [], YesNoAnnotator(TRUTH, sheet_errors)
    for _ in range(count):
        pages.append(page := learner.ask_page())
        same = (careless if page.kind == "sheet" else YesNoAnnotator(TRUTH)).is_same_class
        yes = [i for i, q in enumerate(page.questions) if same(q.query, q.sample)]
        learner.tell_page(page, yes[:1] if page.kind == "lineup" else yes)
    return pages


def test_a_format_with_many_wrong_answers_is_found_out_and_asked_less():
    careful, careless = Learner(FEATURES), Learner(FEATURES)
    sheets = [
        sum(page.kind == "sheet" for page in answer_pages(learner, 80, errors)[40:])
        for learner, errors in ((careful, 0), (careless, 0.25))
    ]
    rates = careless.format_errors()
    assert rates["sheet"].low > 0.05 > careful.format_errors()["sheet"].high
    assert rates["sheet"].high > 0.25 > 5 * rates["lineup"].mean
    assert sheets[1] < sheets[0] / 2


def test_what_sheets_have_hinted_survives_a_restart():
    learner = Learner(FEATURES)
    answer_pages(learner, 30)
    resumed = Learner(FEATURES, log=log.loads(log.dumps(learner.log)))
    assert (resumed.labels() == learner.labels()).all()
    assert resumed.confidence() == pytest.approx(learner.confidence(), abs=1e-3)


def test_wrong_labels_are_suspected_asked_about_and_mended():
    wrong = np.arange(0, 600, 11)
    given = TRUTH.copy()
    given[wrong] = (given[wrong] + 1) % 8
    learner = Learner(FEATURES, log={row: Label(row, int(name)) for row, name in enumerate(given)})
    assert learner.imported().all()
    assert np.isin(np.argsort(-learner.suspects())[: len(wrong)], wrong).mean() > 0.75
    names = {item.id: item.name for item in learner.classes()}
    better = [int(names[i]) for i in learner.alternatives(wrong)]
    assert (better == TRUTH[wrong]).mean() > 0.75
    answer_questions(learner, TRUTH, 2 * len(wrong))
    assert (np.array(learner.names(), int) == TRUTH).mean() > 0.98


def test_pages_label_a_pool_in_less_time_than_pairs():
    paged, paired, kinds, seconds = Learner(FEATURES), Learner(FEATURES), set(), 0
    while seconds < 300:
        page = paged.ask_page()
        shared = {q.query if page.kind == "lineup" else q.sample for q in page.questions}
        assert len(shared) == 1
        yes = [i for i, q in enumerate(page.questions) if TRUTH[q.query] == TRUTH[q.sample]]
        paged.tell_page(page, yes[:1] if page.kind == "lineup" else yes)
        kinds, seconds = kinds | {page.kind}, seconds + page.seconds
    answer_questions(paired, TRUTH, int(seconds / 2.35))
    assert {"lineup", "sheet"} <= kinds
    assert compute_accuracy(paged.labels(), TRUTH) > compute_accuracy(paired.labels(), TRUTH)


def test_the_classifier_and_the_probabilities_agree_with_the_labels():
    features, truth = make_blobs(200, 4, 0.4)
    learner = Learner(features, log={row: Label(row, f"c{truth[row]}") for row in range(8)})
    assert (make_pipeline(learner.classifier()).predict(features) == learner.names()).all()
    ids = np.array([item.id for item in learner.classes()])
    assert (ids[learner.probabilities(range(200)).argmax(axis=1)] == learner.labels()).all()
    with pytest.raises(ValueError, match="sparse"):
        Learner(sparse.csr_array(features))


def test_imported_labels_that_only_the_features_agree_with_are_probed():
    features, looks = make_blobs(600, 4, 0.3)
    is_hidden_error = np.random.default_rng(0).random(600) < 0.25
    truth = (looks + is_hidden_error) % 4
    learner = Learner(features, log={row: Label(row, f"c{look}") for row, look in enumerate(looks)})
    for _ in range(4):
        assert learner.estimate()[0] <= compute_accuracy(learner.labels(), truth)
        assert not learner.has_reached(0.95)
        answer_questions(learner, truth, 40)
    assert any(answer.expected.probe == "image" for answer in learner.answers)
