"""The precision and the confusions of each class, against the truth and through the API."""

import re
from types import SimpleNamespace

import numpy as np

from benchmarks.class_quality import score_intervals
from bfal_core import Answer, Learner
from bfal_core.log import Expectation
from ml_backend.project import Snapshot
from ml_backend.project.question_scheduler import TO_CHECK
from ml_backend.review.class_quality import (
    Confusion,
    RandomCheck,
    count_confusions,
    estimate_precisions,
)
from tests.offline import serve_patterns
from tests.pools import answer_questions, make_blobs


def test_intervals_cover_the_true_precision():
    features, truth = make_blobs(300, 10, 1.1)
    learner = Learner(features)
    is_covered = []
    for _ in range(4):
        answer_questions(learner, truth, 30, error_rate=0.01)
        scores = score_intervals(learner, truth, {}, min_class_size=1)
        is_covered += [is_inside for is_inside, _ in scores.values()]
    assert np.mean(is_covered) >= 0.85


def test_random_checks_correct_an_overconfident_class_and_narrow_only_its_interval():
    snapshot = SimpleNamespace(
        labels=np.repeat([1, 2], 500), membership=np.full(1000, 0.9), checked=np.zeros(1000, bool)
    )
    checks = [RandomCheck(1, 0.9, index % 2 == 0) for index in range(60)]
    posteriors = estimate_precisions(snapshot, checks).values()
    checked, unchecked = (posterior.compute_interval() for posterior in posteriors)
    assert 0.35 < checked.low < 0.5 < checked.high < 0.65
    assert unchecked.high - unchecked.low > 0.5


def test_an_interval_of_a_small_checked_class_claims_no_certainty():
    labels = np.repeat([1, 2, 3], [1, 2, 15])
    snapshot = SimpleNamespace(
        labels=labels, membership=np.full(18, 0.999), checked=np.ones(18, bool)
    )
    intervals = [each.compute_interval() for each in estimate_precisions(snapshot, []).values()]
    assert [(each.low, each.high) for each in intervals] == [(1, 1), (0.75, 1), (0.9667, 1)]


def test_the_pages_agree_on_an_interval_and_offer_only_possible_checks(tmp_path):
    with serve_patterns(tmp_path, each=10) as api:
        quality = api.request_json("GET", "quality")[0]
        summary = api.request_json("GET", f"classes/{quality['class_id']}")
        class_page = api.get(f"{api.pages}class?id={summary['id']}").text
        assert f"Ask about {summary['size'] - summary['confirmed']} random images" in class_page
        low, high = re.search(r"</b> \((\d+)% to (\d+)%\)", class_page).groups()
        assert f"({low}–{high}%)" in api.get(f"{api.pages}classes").text  # noqa: RUF001


def test_a_confusion_needs_two_images_that_annotators_put_in_another_class():
    predicted = Expectation(0.7, False, "", options=((1, 0.7), (2, 0.3)))
    snapshot = Snapshot(
        labels=np.array([1, 2, 2, 2, 3]),
        confirmed=np.array([True, True, True, False, True]),
        answers=[Answer(row, 0, False, expected=predicted) for row in (1, 2, 2, 3, 4)],
    )
    assert count_confusions(snapshot) == {1: [Confusion(2, 2)]}


def test_requested_checks_are_queued_once_and_narrow_the_interval(tmp_path):
    with serve_patterns(tmp_path, each=30) as api:
        before = api.request_json("GET", "quality")[0]
        assert (before["class_id"], before["checks"]) == (1, 0)
        api.project.request_checks([other_item := api.project.pool.get_item_for_task(8)])
        for _ in range(2):
            assert api.request_json("POST", "classes/1/checks", count=12)["pending_checks"] == 12
        *items, last_item = api.project.store.get_metadata(TO_CHECK)
        assert (len(items), last_item) == (12, other_item)
        api.add_answers(*((api.get_task_id(item), 1, "yes") for item in items))
        after = api.request_json("GET", "quality")[0]
        assert (after["checks"], after["pending_checks"]) == (12, 0)
        assert after["low"] > before["low"]
        assert api.post("classes/99/checks", json={}).status_code == 404
        api.request_json("POST", "classes/1/images", images=list(range(1, 90, 3)))
        assert "no unchecked image" in api.post("classes/1/checks", json={}).json()["detail"]
