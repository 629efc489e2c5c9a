import numpy as np

from bfal_core.projection import normalize_rows
from ml_backend.embedding import search
from ml_backend.embedding.name_matching import (
    MIN_TEXT_SIMILARITY,
    NamePrototypes,
    compute_name_scores,
    select_representative_rows,
    suggest_names,
)


def suggest_for_scores(scores, sizes=None, named=(), used_names=()):
    indices = np.arange(len(scores))
    return suggest_names(
        np.float32(scores), np.array(sizes or indices**0), np.isin(indices, named), used_names
    )


def test_similar_classes_get_a_name_each_and_an_unlisted_class_none():
    assert suggest_for_scores([[9, 2, -1], [6, 5, -1], [-1, -2, -3]]) == [[0, 1], [1, 0], []]


def test_a_name_in_use_comes_second_and_a_larger_class_has_priority():
    assert suggest_for_scores([[6, 5], [7, 1]], named=[1], used_names=[0]) == [[1, 0], []]
    assert [best[0] for best in suggest_for_scores([[6, 1], [7, 1]], sizes=[40, 1])] == [0, 1]


def test_a_duplicate_of_a_named_class_gets_its_name_and_a_merely_similar_class_does_not():
    assert suggest_for_scores([[7], [6.5], [4]], named=[0], used_names=[0]) == [[], [0], []]


def test_a_code_fits_by_its_photo_and_a_word_by_its_text():
    features = np.float32([[1, 0, 1, 0, 0], [0, 1, 0, 1, 0]])
    texts = normalize_rows(np.float32([[2 * MIN_TEXT_SIMILARITY, 0, 1], [0, 0, 1], [0, 0, 1]]))
    prototypes = NamePrototypes(3, texts, features[1:], np.array([1]))
    matches = compute_name_scores(features, prototypes, features.mean(axis=0)) > 0
    assert matches.tolist() == [[True, False, False], [False, True, False]]


def test_each_name_that_fits_gets_one_row_unless_one_is_confirmed():
    kinds = np.arange(30) % 3
    features = np.float32(np.eye(3)[kinds] + np.random.default_rng(0).normal(0, 0.1, (30, 3)))
    # The second kind likes the first one's name best, and no name fits the third.
    scores = np.float32([[8, 2, -5], [6, 5, -5], [-1, -1, -1]])[kinds]
    none_confirmed = np.zeros(30, bool)
    assert kinds[select_representative_rows(features, scores, none_confirmed)].tolist() == [0, 1]
    assert kinds[select_representative_rows(features, scores, np.arange(30) == 0)].tolist() == [1]
    assert select_representative_rows(features, np.minimum(scores, 0), none_confirmed) == []


def test_a_large_pool_is_searched_through_a_projection_that_grows_with_it(monkeypatch):
    random = np.random.default_rng(0)
    features = np.float32(random.normal(size=(3000, 40)) * 0.85 ** np.arange(40)[::-1] + 3)
    features[:, -10:] = 10 * normalize_rows(features[:, -10:])
    text = np.float32(random.normal(size=10))
    allowed = random.random(3000) < 0.9

    def search_rows(index, rows):
        some = features[:rows], allowed[:rows]
        searches = (
            index.search_by_text(some[0], text, some[1], 20),
            index.search_by_example(some[0], features[5], some[1], 20),
        )
        return [[row for row, _ in hits] for hits in searches]

    sizes = (1500, 3000)
    monkeypatch.setattr(search, "MAX_EXACT_ROWS", 1000)
    index = search.SearchIndex(features[:1500])
    monkeypatch.setattr(search, "MAX_EXACT_ROWS", 3000)
    exact = [search_rows(index, rows) for rows in sizes]
    for name, value in {
        "MAX_EXACT_ROWS": 1000,
        "PROJECTION_WIDTH": 16,
        "CANDIDATE_COUNT": 100,
        "CHUNK_SIZE": 700,
    }.items():
        monkeypatch.setattr(search, name, value)
    assert [search_rows(index, rows) for rows in sizes] == exact
    assert (
        exact[1][0] == np.argsort(-np.where(allowed, features[:, -10:] @ text, -99))[:20].tolist()
    )
    assert allowed[exact[1][1]].all()


def test_search_by_example_applies_the_feature_scales():
    features = np.float32([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    index = search.SearchIndex(features)
    for scales, expected in (([1, 0.1], [0, 1]), ([0.1, 1], [0, 2])):
        hits = index.search_by_example(features, features[0], np.ones(4, bool), 2, np.array(scales))
        assert [row for row, _ in hits] == expected
