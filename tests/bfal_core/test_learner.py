import re
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bfal_core import Hyperparameters, Label, Learner, Question
from bfal_core.arrays import limit_blas_threads
from tests.pools import make_blobs

FEATURES, TRUTH = make_blobs(20, 2, 0.2, dimensions=3)


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ([[0, 1], [np.nan, 2]], "NaN or infinity in row 1"),
        ([[np.inf, 1]], "NaN or infinity in row 0"),
        ([1, 2, 3], r"shape \(3,\)"),
        (np.zeros((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.zeros((0, 3)), "empty"),
        (np.zeros((3, 0)), "empty"),
        ([[1, 2], [3]], "equal length"),
        ([["a", "b"]], "real numbers"),
        (None, "real numbers"),
    ],
)
def test_bad_features_name_their_cause(features, cause):
    with pytest.raises(ValueError, match=cause):
        Learner(features)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"strategy": "best"}, "strategy must be one of voi, paper"),
        ({"index": "faiss"}, "index must be one of auto"),
        ({"seed": -1}, "seed"),
        ({"feature_blocks": [1, 1]}, r"sum to the 3 columns of features, got \[1, 1\]"),
        ({"feature_blocks": [3, 0]}, "positive integers"),
        ({"feature_blocks": 3}, "positive integers"),
        ({"answer_cost": np.nan}, "answer_cost"),
        ({"costs": {"cat": {"dog": -1}}}, r"costs\['cat'\]\['dog'\]"),
        ({"log": {0: Label(20, "cat")}}, "from 0 to 19"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Learner(FEATURES, **arguments)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda learner: learner.tell(Question(0, 1), "yes"), "True, False or None"),
        (lambda learner: learner.tell(Question(0, 0), True), "different rows"),
        (lambda learner: learner.tell(Question(0, 20), True), "from 0 to 19"),
        (lambda learner: learner.tell(None, True), "must be a Question"),
        (lambda learner: learner.predict(np.zeros((1, 4))), "3 dimensions"),
        (lambda learner: learner.add([[0, 0, np.nan]]), "NaN"),
        (lambda learner: learner.remove([0, 20]), "from 0 to 19"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, cause):
    learner = Learner(FEATURES)
    before, log = learner.labels(), learner.log
    with pytest.raises(ValueError, match=cause):
        call(learner)
    assert learner.log == log
    assert (learner.labels() == before).all()


def test_the_callers_features_are_left_alone_and_no_rows_give_no_labels():
    features = FEATURES.copy()
    learner = Learner(features)
    assert learner.predict(features[:0]).shape == (0,)
    assert (features == FEATURES).all()


def test_the_examples_of_the_manual_run():
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert len(scope["learner"].classes()) >= 9
    assert "zero" in {found.name for found in scope["resumed"].classes()}


def test_overlapping_blas_limits_restore_the_thread_count():
    def get_thread_counts():
        return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]

    with threadpool_limits(2, "blas"):
        expected = get_thread_counts()
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in get_thread_counts()
        second.__exit__(None, None, None)
        assert get_thread_counts() == expected


@pytest.mark.parametrize(
    "arguments", [{"perplexity": 0}, {"first_refit": 1.5}, {"merge_value": np.inf}]
)
def test_a_bad_hyperparameter_is_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        Hyperparameters(**arguments)
