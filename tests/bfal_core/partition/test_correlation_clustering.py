import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from bfal_core import Answer, Label
from bfal_core.log import Join, Merge, Open
from bfal_core.partition import Partition

ROWS = 10
PAIRS = st.lists(st.integers(0, ROWS - 1), min_size=2, max_size=2, unique=True)
quick_settings = settings(derandomize=True, deadline=None, max_examples=150)


def build_partition(entries):
    partition = Partition({})
    for key, entry in enumerate(entries):
        partition.apply_entry(key, entry)
    return partition


def compute_clusters(*answers):
    clustering = build_partition(Answer(*answer) for answer in answers).clustering
    return sorted(
        sorted(cluster.nodes)
        for cluster in set(clustering.cluster_by_node.values())
        if len(cluster.nodes) > 1
    )


@quick_settings
@given(st.lists(st.integers(0, 2), min_size=ROWS, max_size=ROWS), st.lists(PAIRS, max_size=30))
def test_true_answers_group_exactly_what_they_connect(truth, pairs):
    links = np.zeros((ROWS, ROWS))
    for a, b in pairs:
        links[a, b] = truth[a] == truth[b]
    components = connected_components(links, directed=False)[1]
    connected = sorted(
        np.flatnonzero(components == component).tolist() for component in set(components)
    )
    clusters = compute_clusters(*((a, b, truth[a] == truth[b]) for a, b in pairs))
    assert clusters == [rows for rows in connected if len(rows) > 1]


@quick_settings
@given(st.lists(st.tuples(PAIRS, st.booleans()), max_size=40))
def test_any_answers_give_groups_that_do_not_overlap_and_are_held_by_yes_votes(answers):
    clustering = build_partition(Answer(*pair, same) for pair, same in answers).clustering
    for row, cluster in clustering.cluster_by_node.items():
        assert {clustering.cluster_by_node[member] for member in cluster.nodes} == {cluster}
        assert sorted(list(clustering.iter_subtrees(row))[-1]) == sorted(cluster.nodes)


def test_two_answers_outvote_one():
    cluster = (1, 0, True), (2, 0, True), (2, 1, True)
    assert compute_clusters(*cluster, (3, 0, False), (3, 1, True), (3, 2, True)) == [[0, 1, 2, 3]]
    assert compute_clusters(*cluster, (3, 0, True), (3, 1, False), (3, 2, False)) == [[0, 1, 2]]


def test_one_no_undoes_a_merge_that_one_yes_made():
    two_classes = (1, 0, True), (2, 0, True), (4, 3, True), (5, 3, True)
    assert compute_clusters(*two_classes, (3, 0, True)) == [[0, 1, 2, 3, 4, 5]]
    assert compute_clusters(*two_classes, (3, 0, True), (3, 1, False)) == [[0, 1, 2], [3, 4, 5]]


def test_answers_never_join_two_exact_labels():
    labels = [Label(0, "cat", class_id=1), Label(1, "dog", class_id=2), Label(2, "cat", class_id=1)]
    partition = build_partition([*labels, Label(3, "dog", class_id=2), Answer(1, 0, True)])
    assert (partition.get_members(1), partition.get_members(2)) == ([0, 2, 1], [3])
    assert (partition.get_name(1), partition.get_name(2)) == ("cat", "dog")


def test_a_join_of_a_class_that_was_merged_away_is_ignored():
    partition = build_partition([Open(1, 0), Open(2, 1), Merge(1, 2, ()), Join(2, 1)])
    assert partition.get_class_ids() == [1]
