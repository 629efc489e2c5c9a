"""The groups of rows that a caller says are probably of one class, such as tracks."""

from collections.abc import Hashable, Iterable

import numpy as np

from bfal_core.arrays import IndexArray

MAX_SAMPLED_ROWS = 16  # of each group


class RowGroups:
    """Groups the first len(`values`) rows by value. None, "" and NaN mean no group.

    Attributes:
        sizes: the row count of each group.
        grouped_rows: the rows that share their value with another, ordered by group.
    """

    def __init__(self, values: Iterable[Hashable]) -> None:
        index_by_value: dict[Hashable, int] = {}
        indices = [index_by_value.setdefault(value, len(index_by_value)) for value in values]
        # Only NaN is unequal to itself.
        is_missing = [value in (None, "") or value != value for value in index_by_value]
        # The last element stands for all later rows.
        self._indices = np.array([*indices, len(index_by_value)], np.int64)
        self.sizes = np.bincount(self._indices)
        is_ungrouped = (self.sizes < 2) | [*is_missing, True]
        self._indices[is_ungrouped.take(self._indices)] = -1
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self._indices >= 0))
        self.grouped_rows: IndexArray = rows.take(np.argsort(self.get_indices(rows), kind="stable"))
        self._sorted_indices = self.get_indices(self.grouped_rows)

    def get_indices(self, rows: IndexArray | list[int]) -> IndexArray:
        """Return the (m,) index of each row's group, or -1."""
        return self._indices.take(np.asarray(rows, np.int64), mode="clip")

    def sample_rows(self, indices: IndexArray) -> IndexArray:
        """Return a fixed random sample of the rows of each of the groups `indices`."""
        offsets = np.arange(MAX_SAMPLED_ROWS)
        positions = np.searchsorted(self._sorted_indices, indices)[:, None] + offsets
        return self.grouped_rows.take(positions[offsets < self.sizes.take(indices)[:, None]])


def check_row_groups(values: Iterable[Hashable], row_count: int) -> RowGroups:
    """Return the groups of `same_class`, which has one value for each row, or none at all."""
    listed = list(values) if np.iterable(values) and not isinstance(values, str) else None
    if listed is None or len(listed) not in (0, row_count):
        given = repr(values) if listed is None else f"{len(listed)} values"
        raise ValueError(f"same_class must have a value for each of {row_count} rows, got {given}")
    try:
        return RowGroups(listed)
    except TypeError as error:
        raise ValueError(f"same_class must have numbers, texts or None: {error}") from None
