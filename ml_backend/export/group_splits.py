"""Splits that keep each value of a metadata column, such as a plot, in one split.

Like an item in `splits.py`, each value has a stored rank, which never moves towards training.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bfal_core.arrays import IndexArray
from ml_backend.pool.metadata_table import MetadataTable

# Ranks in [0, 1), or NaN for an item or value that has none.
RankArray = NDArray[np.float64]


class ValueGroups(NamedTuple):
    """Groups of n rows, connected by a common value or photo. Group ids are below `count`.

    Attributes:
        values: the k distinct, non-empty values of the column.
        row_groups, value_groups: (n,) and (k,) group ids.
    """

    values: list[str]
    row_groups: IndexArray
    value_groups: IndexArray
    group_count: int


def find_value_groups(table: MetadataTable, column: str, photos: IndexArray) -> ValueGroups:
    """Group the rows by their value in `column` and by `photos`, their (n,) source task ids."""
    from ml_backend.export.near_duplicates import find_components

    row_count = len(photos)
    cells = table.get_column(column)
    is_included = (table.rows >= 0) & (table.rows < row_count) & (cells != "")
    included_values: list[str] = cells[is_included].tolist()
    # The graph's nodes are the rows, followed by the values.
    nodes = {value: node for node, value in enumerate(dict.fromkeys(included_values), row_count)}
    value_nodes = np.array([nodes[value] for value in included_values], np.int64)
    valued_rows = table.rows[is_included]
    _, first_rows, photo_indices = np.unique(photos, return_index=True, return_inverse=True)
    photo_nodes = first_rows[photo_indices]
    sources = np.concatenate([valued_rows, np.arange(row_count)])
    targets = np.concatenate([value_nodes, photo_nodes])
    node_count = row_count + len(nodes)
    components = find_components(np.stack([sources, targets]), node_count)
    return ValueGroups(list(nodes), components[:row_count], components[row_count:], node_count)


def get_min_ranks(ranks: RankArray, groups: IndexArray, group_count: int) -> RankArray:
    """Return the lowest of `ranks` in each group, or NaN for a group without a ranked member."""
    min_ranks = np.full(group_count, np.nan)
    np.fmin.at(min_ranks, groups, ranks)
    return min_ranks


def balance_groups(
    groups: IndexArray, labels: IndexArray, splits: NDArray[np.int8], targets: dict[int, float]
) -> dict[int, list[int]]:
    """Greedily give each group without a split to the split in which its classes are most lacking.

    Args:
        groups, labels, splits: (n,) for the labelled rows, with a negative split for a new row.
        targets: the expected fraction of each split, in the order in which empty ones are filled.

    Returns:
        The ids of the new groups, by split.
    """
    class_sizes = Counter(labels.tolist())
    counts = Counter(zip(splits.tolist(), labels.tolist(), strict=True))
    used_splits = {split for split, _ in counts}
    pending = defaultdict[int, Counter[int]](Counter)
    is_new = splits < 0
    for group, label in zip(groups[is_new].tolist(), labels[is_new].tolist(), strict=True):
        pending[group][label] += 1

    def get_deficit(split: int, class_counts: Counter[int]) -> float:
        return sum(
            count
            / class_sizes[label]
            * (targets[split] - counts[split, label] / class_sizes[label])
            for label, count in class_counts.items()
        )

    groups_by_split = defaultdict[int, list[int]](list)
    # Large groups go first, so that small ones can correct the imbalance.
    order = sorted(pending, key=lambda group: -pending[group].total())
    for index, group in enumerate(order):
        empty_splits = [split for split in targets if split not in used_splits]
        if len(empty_splits) >= len(order) - index:
            best_split = empty_splits[0]
        else:
            deficits = {split: get_deficit(split, pending[group]) for split in targets}
            best_split = max(deficits, key=deficits.__getitem__)
        groups_by_split[best_split].append(group)
        used_splits.add(best_split)
        counts.update({(best_split, label): count for label, count in pending[group].items()})
    return groups_by_split
