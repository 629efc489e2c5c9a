"""The map's layout, its legend and its route."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.dtypes import StringDType
from sklearn.neighbors import KNeighborsClassifier

from bfal_core import Hyperparameters, Learner
from ml_backend.review import map_layout, pool_map
from ml_backend.review.classes import get_class_overview
from ml_backend.review.map_groups import MAX_LISTED_VALUES, group_by_value
from ml_backend.review.map_layout import LayoutCache, interpolate_positions
from tests.offline import serve_patterns


def make_landmarks(seed=0, strategy="voi"):
    """Return 80 landmarks for 600 rows, in which row i has the class i % 6."""
    random = np.random.default_rng(seed)
    features = np.tile(random.normal(0, 3, (6, 16)), (100, 1)) + random.normal(size=(600, 16))
    hyperparameters = Hyperparameters(max_inducing_points=80)
    learner = Learner(features, strategy=strategy, hyperparameters=hyperparameters)
    return learner.get_landmarks(np.arange(600))


@pytest.mark.parametrize("strategy", ["voi", "random"])
def test_interpolated_rows_lie_among_the_landmarks_of_their_class(strategy):
    landmarks = make_landmarks(strategy=strategy)
    initial = map_layout.project_with_pca(landmarks.points)
    landmark_positions = map_layout.project_with_tsne(landmarks.points, initial)
    positions = interpolate_positions(landmarks, landmark_positions, np.arange(600))
    classifier = KNeighborsClassifier(1).fit(landmark_positions, landmarks.rows % 6)
    assert classifier.score(positions, np.arange(600) % 6) > 0.99
    assert positions[landmarks.rows] == pytest.approx(landmark_positions)
    assert len(np.unique(positions, axis=0)) > 590


def test_layout_is_provisional_at_once_retried_after_a_failure_and_cached(monkeypatch):
    can_finish = threading.Event()
    calls = []

    def call_function(self, function, points, initial):
        calls.append(points)
        can_finish.wait()
        if len(calls) == 1:
            raise MemoryError
        return 1 - initial

    monkeypatch.setattr(map_layout.WorkerProcess, "call_function", call_function)
    cache = LayoutCache()
    landmarks = make_landmarks()
    provisional, is_final = cache.get_positions(landmarks, wait=False)
    assert not is_final
    can_finish.set()
    assert isinstance(cache._layout.final.exception(), MemoryError)
    assert np.array_equal(cache.get_positions(landmarks, wait=True)[0], 1 - provisional)
    assert cache.get_positions(landmarks, wait=False)[1]
    assert len(calls) == 2
    assert cache.get_positions(make_landmarks(seed=1), wait=True)[1]
    assert len(calls) == 3


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.sampled_from(["", "a", "<b>", "é"]) | st.floats().map(str) | st.integers(0, 30).map(str)
    )
)
def test_equal_values_share_a_group_and_missing_ones_are_apart(values):
    grouping = group_by_value(np.array(values, StringDType()))
    assert len(grouping.labels) == len(grouping.colors) <= MAX_LISTED_VALUES + 2
    assert len(set(zip(values, grouping.indices, strict=True))) == len(set(values))
    is_last = grouping.indices == len(grouping.labels) - 1
    assert is_last.tolist() == [not value for value in values]


def test_numbers_are_grouped_into_ascending_ranges():
    grouping = group_by_value(np.array([str(number) for number in range(70)], StringDType()))
    assert (np.diff(grouping.indices) >= 0).all()
    assert grouping.labels[:2] == ["From 0", "From 9"]


def get_group_labels(api, query=""):
    reply = api.request_json("GET", f"map?{query}")
    labels = [reply["groups"][index]["label"] for index in reply["group"]]
    return dict(zip(reply["images"], labels, strict=True))


def test_route_follows_the_labels_the_metadata_and_the_filter(tmp_path):
    with serve_patterns(tmp_path) as api:
        api.request_json("POST", "junk", images=[36])
        labels = api.get_labels()
        assert get_group_labels(api) == {i: f"class {labels[i]['class_id']}" for i in range(1, 36)}
        assert get_group_labels(api, "color_by=confidence")[4] == "Confirmed by a person"
        directories = get_group_labels(api, "column=subdirectory")
        assert directories == {i: labels[i]["subdirectory"] for i in range(1, 36)}
        where = f"where=subdirectory={directories[2]}"
        assert sorted(get_group_labels(api, where)) == list(range(2, 36, 3))
        assert get_group_labels(api, "column=subdirectory&where=subdirectory=") == {}
        assert "no metadata column" in api.get("map?column=missing").json()["detail"]

        classes = get_class_overview(api.project)
        sample = pool_map.compute_map_points(api.project, classes, False, max_points=10)
        assert sample.total == 35
        assert len(sample.rows) in (9, 10)
