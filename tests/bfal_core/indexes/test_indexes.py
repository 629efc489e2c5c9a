import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from bfal_core import INDEXES, indexes
from bfal_core.indexes.annoy import AnnoyIndex
from bfal_core.indexes.exact import ExactIndex
from bfal_core.indexes.hyperplane import HyperplaneIndex
from bfal_core.indexes.lsh import SLOT_WIDTH, LshIndex
from bfal_core.projection import normalize_rows


def make_clusters(count=4000, dimensions=24):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(100, dimensions))
    return normalize_rows(
        centres[np.arange(count) % 100] + 0.4 * rng.normal(size=(count, dimensions))
    )


def make_pair(angle):
    return np.array([[1, 0, 0], [np.cos(angle), np.sin(angle), 0]], np.float32)


@pytest.mark.parametrize("name", INDEXES)
def test_finds_most_true_neighbours_and_the_same_ones_for_a_seed(name):
    points = make_clusters()
    index, rebuilt, exact = (
        INDEXES[name](points, 3),
        INDEXES[name](points, 3),
        ExactIndex(points, 0),
    )
    hit_count = 0
    for point in points[:50]:
        rows = index.find_neighbours(point, 10)
        assert rows.tolist() == rebuilt.find_neighbours(point, 10).tolist()
        hit_count += len(set(rows) & set(exact.find_neighbours(point, 10)))
    assert hit_count >= 0.9 * 500


@pytest.mark.parametrize("name", INDEXES)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    rows=st.integers(1, 80),
    dimensions=st.integers(1, 5),
    distinct=st.integers(0, 80),
    count=st.integers(0, 100),
    seed=st.integers(0, 2**40),
)
def test_returns_distinct_rows_closest_first(name, rows, dimensions, distinct, count, seed):
    rng = np.random.default_rng(seed)
    choices = np.vstack(
        [np.zeros((1, dimensions), "f4"), normalize_rows(rng.normal(size=(80, dimensions)))]
    )
    points = choices[rng.integers(min(distinct, 1), distinct + 1, rows)]
    neighbours = INDEXES[name](points, seed).find_neighbours(points[0], count)
    assert neighbours.dtype == np.int64
    assert len(set(neighbours)) == len(neighbours) == min(count, rows)
    assert (np.diff(points[neighbours] @ points[0]) <= 1e-5).all()


def test_auto_scans_only_small_pools(monkeypatch):
    monkeypatch.setattr(indexes, "MAX_EXACT_ROWS", 1000)
    assert isinstance(INDEXES["auto"](make_clusters(1000), 0), ExactIndex)
    assert isinstance(INDEXES["auto"](make_clusters(1001), 0), AnnoyIndex)


def test_an_annoy_that_returns_one_neighbour_falls_back_to_a_scan(monkeypatch, caplog):
    find_neighbours = AnnoyIndex.find_neighbours
    monkeypatch.setattr(
        AnnoyIndex, "find_neighbours", lambda self, point, count: find_neighbours(self, point, 1)
    )
    assert isinstance(INDEXES["annoy"](make_clusters(500), 0), ExactIndex)
    assert "using exact search" in caplog.text


def test_annoy_raises_search_k_where_its_recall_is_low():
    points = normalize_rows(np.random.default_rng(0).normal(size=(8000, 24)))
    index = INDEXES["annoy"](points, 0)
    assert index.search_k > AnnoyIndex(points, 0).search_k


@pytest.mark.parametrize("degrees", [0, 20, 45, 70, 90, 120, 160, 180])
def test_hyperplane_collision_rate(degrees):
    angle = np.radians(degrees)
    pair = make_pair(angle)
    hashers = [HyperplaneIndex(pair, seed) for seed in range(40)]
    rate = np.mean([h.hash_planes(pair[:1]) == h.hash_points(pair[1:]) for h in hashers])
    assert rate == pytest.approx(1 / 4 - (angle - np.pi / 2) ** 2 / np.pi**2, abs=0.01)


@pytest.mark.parametrize("degrees", [10, 45, 90, 180])
def test_p_stable_collision_rate(degrees):
    pair = make_pair(np.radians(degrees))
    hashes = np.hstack([LshIndex(pair, seed).hash_points(pair) for seed in range(40)])
    r = SLOT_WIDTH / np.linalg.norm(pair[0] - pair[1])
    expected = 1 - 2 * norm.cdf(-r) - 2 / (np.sqrt(2 * np.pi) * r) * (1 - np.exp(-(r**2) / 2))
    assert np.mean(hashes[0] == hashes[1]) == pytest.approx(expected, abs=0.015)


def test_rows_that_collide_with_a_plane_lie_closer_to_it_than_others():
    points = normalize_rows(np.random.default_rng(0).normal(size=(20_000, 6)))
    index, normal = HyperplaneIndex(points, 0), points[0]
    distances = np.abs(points @ normal)
    colliding = index.find_collisions(index.hash_planes(normal[None]), 1)
    standard_error = distances.std() / np.sqrt(len(colliding))  # of a random set of this size
    assert distances[colliding].mean() < distances.mean() - 3 * standard_error
    assert distances[index.find_near_plane(normal, 10)].max() < np.quantile(distances, 0.02)
